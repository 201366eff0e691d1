"""Several fused loops that write side by side into one output."""

import itertools
from typing import Any

from lodtensor.compiler.fusion.loop import FusedRecurrentOp, run_all
from lodtensor.core.lazy import lazy
from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays


def _slices(sizes: list[int]) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


class JoinedLoopsOp(Op):
    """Reads each loop's inputs in turn. Returns their joined first results, then their others."""

    loops: tuple[FusedRecurrentOp, ...]

    is_fused = True

    @lazy
    def parts(self) -> list[tuple[FusedRecurrentOp, slice, slice]]:
        """Each loop, its part of the inputs, and its columns of the output."""
        nets: Any = [loop.step_net for loop in self.loops]
        counts = [len(net.inputs) for net in nets]
        widths = [net.specs[net.outputs[0]].shape[-1] for net in nets]
        return list(zip(self.loops, _slices(counts), _slices(widths), strict=True))

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        results: Any = [loop.infer(*inputs[own]) for loop, own, _ in self.parts]
        first, width = results[0][0], sum(each[0].shape[-1] for each in results)
        if any(each[0].shape[:-1] != first.shape[:-1] for each in results) and not inputs[0].trace:
            raise ValueError(f"concat: shapes {[each[0].shape for each in results]} must agree.")
        joined = first._replace(shape=(*first.shape[:-1], width))
        return [joined, *(spec for each in results for spec in each[1:])]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        x, first, width = inputs[0], self.loops[0], self.parts[-1][2].stop
        layout, others = first.layout(x), []
        first.check_steps([inputs[own.start] for _, own, _ in self.parts], layout)
        shape = *layout.outer_data_shape(x), width
        out = arrays.empty(x.data, shape, first.loop.lowered.plan.dtype)
        rows, runs = out.reshape(-1, width), []
        for loop, own, columns in self.parts:
            results, run = loop.prepared(inputs[own], into=rows[:, columns])
            others += results[1:]
            runs.append(run)
        run_all(runs)
        return [wrap(out, x.lod[: layout.levels]), *others]

    @property
    def key(self) -> tuple[Any, ...]:
        return type(self), *(loop.key for loop in self.loops)
