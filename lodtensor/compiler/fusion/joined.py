"""Several fused loops that write side by side into one output."""

import itertools
from collections.abc import Iterator
from typing import Any

from lodtensor.compiler.fusion.loop import FusedRecurrentOp
from lodtensor.core import lod as lods
from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays


class JoinedLoopsOp(Op):
    """Reads each loop's inputs in turn. Returns their joined first results, then their others."""

    loops: tuple[FusedRecurrentOp, ...]

    is_fused = True

    def calls(self, inputs: tuple[LoDTensor, ...]) -> Iterator[tuple[FusedRecurrentOp, Any]]:
        remaining = iter(inputs)
        for loop in self.loops:
            yield loop, list(itertools.islice(remaining, len(loop.step_net.inputs)))

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        results: Any = [loop.infer(*own) for loop, own in self.calls(inputs)]
        first, width = results[0][0], sum(each[0].shape[-1] for each in results)
        if any(each[0].shape[:-1] != first.shape[:-1] for each in results) and not inputs[0].trace:
            raise ValueError(f"concat: shapes {[each[0].shape for each in results]} must agree.")
        joined = first._replace(shape=(*first.shape[:-1], width))
        return [joined, *(spec for each in results for spec in each[1:])]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        calls = list(self.calls(inputs))
        x, layout = inputs[0], self.loops[0].layout(inputs[0])
        for _, own in calls:
            lods.require_same(x.lod[: layout.levels], own[0].lod[: layout.levels], "concat")
        specs: Any = [loop.step_net.specs[loop.step_net.outputs[0]] for loop in self.loops]
        bounds = list(itertools.accumulate((spec.shape[-1] for spec in specs), initial=0))
        out = arrays.empty(x.data, (*layout.outer_data_shape(x), bounds[-1]), specs[0].dtype)
        rows, others = out.reshape(-1, bounds[-1]), []
        for (loop, own), (start, stop) in zip(calls, itertools.pairwise(bounds), strict=True):
            others += loop.forward(*own, into=rows[:, start:stop])[1:]
        return [wrap(out, x.lod[: layout.levels]), *others]

    @property
    def key(self) -> tuple[Any, ...]:
        return type(self), *(loop.key for loop in self.loops)
