"""The op that runs a lowered step net as one native loop."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from lodtensor.compiler.fusion.lower import Lowered, Refusal, lower
from lodtensor.compiler.passes.step import input_kinds
from lodtensor.compiler.rewriting import Graph
from lodtensor.core import devices
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder
from lodtensor.core.lazy import lazy
from lodtensor.core.parameter import derived
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, Spec, operators, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.runner import Runner, run_abreast
from lodtensor.ops.matmul import packed
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.recurrent.layout import merge_axes
from lodtensor.ops.rowwise import common_lod
from lodtensor.ops.values import cast


class Loop:
    """A lowered step net, ready to run on the arrays of one device."""

    def __init__(self, lowered: Lowered, device: str = "cpu") -> None:
        self.lowered, self.device = lowered, device

    @lazy
    def on_gpu(self) -> Loop:
        return Loop(self.lowered, "cuda")

    @lazy
    def runner(self) -> Any:
        if self.device == "cpu":
            return Runner(self.lowered.plan)
        from lodtensor.jit.cuda import runner

        return runner.Runner(self.lowered.plan)

    def constants(self, shared: Sequence[LoDTensor]) -> tuple[Array, ...]:
        """The last operands of a run, computed once for as long as the parameters last."""
        return derived(self, shared, self._prepare)

    def _prepare(self, *shared: LoDTensor) -> tuple[Array, ...]:
        lowered = self.lowered
        for each in shared if arrays.gpu_in_use else ():
            if each.device != self.device:
                raise devices.mixed("recurrence", f"a weight, {each.spec},", each.device, "x")
        values = [cast(each, lowered.plan.dtype) for each in lowered.constants(*shared)]
        values = [each.to(self.device) for each in values] if arrays.gpu_in_use else values
        return tuple(
            arrays.contiguous(value.data) if transposed is None else packed(value, transposed)
            for value, transposed in zip(values, lowered.packing, strict=True)
        )


Run = tuple[Any, tuple[Any, ...]]  # a runner and its arguments


def run_all(runs: Sequence[Run]) -> None:
    """Run loops on one device, of which none reads another's results."""
    if len(runs) != 2 or type(runs[0][0]) is not Runner or not run_abreast(runs):
        for runner, arguments in runs:
            runner.run(*arguments)


@functools.lru_cache(maxsize=512)
@isolated
def loop_for(net: Program, counts: tuple[int, int, int], totals: int) -> Any:
    """A Loop, or the Refusal that says why there is none."""
    op = RecurrentOp(net, *counts)
    with Recorder() as trace:
        lowered = lower(op, Graph.of(net, trace, input_kinds(op)), totals)
    return lowered if isinstance(lowered, Refusal) else Loop(lowered)


class FusedRecurrentOp(RecurrentOp):
    """A recurrence as one loop. Its last `totals` out-links are summed over each sequence."""

    totals: int = 0

    is_fused = True

    @lazy
    def loop(self) -> Any:
        return loop_for(self.step_net, self.counts, self.totals)

    def net_for(self, *inputs: LoDTensor) -> Program:
        if super().net_for(*inputs) != self.step_net:
            raise ValueError(f"{self} was built for {self.step_net.input_specs}.")
        if isinstance(self.loop, Refusal) or self.keep_scopes:
            raise ValueError("This step net cannot be fused; run it with RecurrentOp.")
        return self.step_net

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        specs = super().infer(*inputs)
        batch = self.layout(inputs[0]).batch(inputs[0])
        for at in range(self.outlinks - self.totals, self.outlinks):
            spec = self.step_net.specs[self.step_net.outputs[at]]
            specs[at] = spec._replace(shape=(batch, *spec.shape[1:]))
        return specs

    @lazy
    def result_rows(self) -> list[list[Any]]:
        """(shape of a row, levels) of the results for each step, for each total and at the end."""
        specs = [self.step_net.specs[name] for name in self.step_net.outputs]
        rows = [(spec.shape[spec.levels + 1 :], spec.levels) for spec in specs]
        steps = self.outlinks - self.totals
        return [rows[:steps], rows[steps : self.outlinks], rows[self.outlinks :]]

    def forward(self, *inputs: Any) -> list[LoDTensor]:
        results, (runner, arguments) = self.prepared(inputs)
        runner.run(*arguments)
        return results

    def prepared(self, inputs: Sequence[Any], into: Array = None) -> tuple[list[LoDTensor], Run]:
        """The results, and the run that fills them. The first out-link's rows may go `into`."""
        x, lowered = inputs[0], self.loop.lowered
        layout, dtype, like = self.layout(x), lowered.plan.dtype, x.data
        if self.inlinks > 1:
            self.check_steps(inputs[: self.inlinks], layout)
        source: Any = ()
        if lowered.source:
            source = common_lod([inputs[at] for at in lowered.source], "context")
        walk = layout.walk(x)
        outer, lod = layout.outer_data_shape(x), x.lod[: layout.levels]

        steps, totals, finals = self.result_rows
        count, operands, results = math.prod(outer), [], []
        if into is not None:
            operands, results, steps = [into], [wrap(into)], steps[1:]
        for row, _ in steps:
            operands.append(array := arrays.empty(like, (count, *row), dtype))
            results.append(wrap(array.reshape(outer + row) if len(outer) == 2 else array, lod))
        for row, levels in totals:
            rows = int(source[0][-1]) if levels else walk.batch
            operands.append(arrays.zeros(like, (rows, *row), dtype))
            results.append(wrap(operands[-1], source[:levels]))
        for row, _ in finals:
            operands.append(arrays.empty(like, (walk.batch, *row), dtype))
            results.append(wrap(operands[-1]))
        for boot in inputs[self.inlinks : self.inlinks + self.memories]:
            operands.append(arrays.contiguous(boot.data[None] if self.shared_boot else boot.data))
        for at in lowered.inputs:
            data = arrays.contiguous(inputs[at].data, dtype)
            is_stacked = len(outer) == 2 and at < self.inlinks
            operands.append(merge_axes(data) if is_stacked else data)
        loop = self.loop.on_gpu if arrays.on_gpu(like) else self.loop
        operands += loop.constants([inputs[at] for at in lowered.shared])
        return results, (loop.runner, (walk, self.reverse, tuple(operands), *source))

    def passes_gradient(self, index: int) -> bool:
        is_boot = self.inlinks <= index < self.inlinks + self.memories
        return is_boot or index in self.loop.lowered.inputs or index in self.loop.lowered.shared

    def expand(self, *inputs: LoDTensor) -> Any:
        if self.totals:
            raise TypeError("The gradient of a fused recurrence has no gradient of its own.")
        return operators["differentiable_loop"](self, inputs)
