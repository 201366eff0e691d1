"""The ops that run a lowered step net as one native loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

from lodtensor.compiler.executable import Executable
from lodtensor.compiler.fusion.lower import Lowered, Refusal, lower
from lodtensor.compiler.passes.constants import fold_constants
from lodtensor.compiler.passes.kinds import input_kinds
from lodtensor.compiler.rewriting import Graph
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, record
from lodtensor.core.lazy import lazy
from lodtensor.core.op import Op
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays, scans, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Place
from lodtensor.jit.planner import Planner
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.rowwise import common_lod

if TYPE_CHECKING:
    from lodtensor.compiler.fusion.search import SearchOp

Loop: TypeAlias = "FusedRecurrentOp | ScanOp | SearchOp"


@functools.lru_cache(maxsize=512)
@isolated
def lowered_step(net: Program, counts: tuple[int, int, int], totals: int) -> Lowered | Refusal:
    op = RecurrentOp(net, *counts)
    with Recorder() as trace:
        return lower(op, Graph.of(net, trace, input_kinds(op)), totals)


def single(op: Op) -> Program:
    """A program of just this op, which each kind of `Loop` keeps for `alone`."""
    return Program([op.wired((), ())])


class FusedRecurrentOp(RecurrentOp):
    """A recurrence as one loop. Its last `totals` out-links are summed over each sequence."""

    totals: int = 0

    is_fused = True
    single = lazy(single)

    @lazy
    def outcome(self) -> Lowered | Refusal:
        return lowered_step(self.step_net, self.counts, self.totals)

    @property
    def lowered(self) -> Lowered:
        if isinstance(self.outcome, Refusal) or self.keep_scopes:
            raise ValueError("This step net cannot be fused; run it with RecurrentOp.")
        return self.outcome

    def net_for(self, *inputs: LoDTensor) -> Program:
        if not self.lowered or super().net_for(*inputs) != self.step_net:
            raise ValueError(f"{self} was built for {self.step_net.input_specs}.")
        return self.step_net

    def result_specs(self, net: Program, x: LoDTensor) -> list[Spec]:
        specs, batch = super().result_specs(net, x), self.layout(x).batch(x)
        for at in range(self.outlinks - self.totals, self.outlinks):
            spec = net.specs[net.outputs[at]]
            specs[at] = spec._replace(shape=(batch, *spec.shape[1:]))
        return specs

    def as_scan(self, *inputs: LoDTensor) -> list[LoDTensor]:
        """The same results from ops that prepare the shared values, and then the loop alone."""
        constants = self.lowered.constants(*[inputs[at] for at in self.lowered.shared])
        return ScanOp(self)(*inputs[: sum(self.counts)], *constants)

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        results = alone(self, inputs)
        # Step by step, the input that failed a check says why.
        return super().forward(*inputs) if results is None else results

    def general_spec(self, index: int, x: LoDTensor) -> Spec:
        """Without the numbers of sequences and steps."""
        is_shared = self.shared_boot and self.inlinks <= index < self.inlinks + self.memories
        axes = self.layout(x).axes if index < self.inlinks and not x.levels else int(not is_shared)
        return x.spec._replace(shape=(*[None] * axes, *x.shape[axes:]))

    def passes_gradient(self, index: int) -> bool:
        is_boot = self.inlinks <= index < self.inlinks + self.memories
        return is_boot or index in self.lowered.inputs or index in self.lowered.shared

    def expand(self, *inputs: LoDTensor) -> list[LoDTensor]:
        if self.totals:
            raise TypeError("The gradient of a fused recurrence has no gradient of its own.")
        # Imported late, since the loop that saves values is a subclass of this one.
        from lodtensor.compiler.fusion.training import differentiable_loop

        return differentiable_loop(self, inputs)


def alone(op: Loop, inputs: Sequence[LoDTensor]) -> list[LoDTensor] | None:
    """On its own, a loop is a program of one op. None if one of its checks fails."""
    own = sum(op.counts)
    specs = tuple(op.general_spec(at, x) if at < own else x.spec for at, x in enumerate(inputs))
    is_parameter = tuple(x.version is not None for x in inputs)
    results = _alone(op.single, specs, is_parameter).attempt(inputs)
    return None if results is None else list(results)


@functools.lru_cache(maxsize=256)
def _alone(program: Program, specs: tuple[Spec, ...], is_parameter: tuple[bool, ...]) -> Executable:
    """The op comes in a Program, since those compare by what they compute."""
    op = cast(Loop, program.ops[0])
    kinds = [int(at < sum(op.counts) or not each) for at, each in enumerate(is_parameter)]
    return Executable(fold_constants(record(op.as_scan, specs), kinds), is_parameter)


def _as_matrix(array: Array, rows: int) -> Array:
    """An array with its first axes as rows."""
    shape = sizes.product(array.shape[:rows]), sizes.product(array.shape[rows:])
    return array.reshape(shape)


class ScanOp(Op):
    """The loop of a recurrence. In place of the shared values, it reads its body's constants."""

    loop: FusedRecurrentOp

    is_fused = True
    single = lazy(single)

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        return self.loop.result_specs(self.loop.step_net, inputs[0])

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.loop.counts

    def general_spec(self, index: int, x: LoDTensor) -> Spec:
        return self.loop.general_spec(index, x)

    def as_scan(self, *inputs: LoDTensor) -> list[LoDTensor]:
        return self(*inputs)

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        if (results := alone(self, inputs)) is None:
            raise IndexError("An id or an index in a cell's step is out of range.")
        return results

    def lower(self, planner: Planner, *inputs: LoDTensor) -> list[LoDTensor]:
        loop, lowered, x = self.loop, self.loop.lowered, inputs[0]
        layout, (inlinks, boots, contexts, constants) = loop.layout(x), loop.roles(inputs)
        walk, outer = layout.walk(x), layout.outer_data_shape(x)
        loop.check_steps(inlinks, layout)
        # These are the sizes that were unknown.
        pairs = [
            (each.shape[0], walk.batch)
            for each in (*boots[loop.shared_boot * len(boots) :], *contexts)
        ]
        pairs += [
            pair
            for each in inlinks
            for pair in zip(layout.outer_data_shape(each), outer, strict=True)
        ]
        if not all(arrays.are_equal(x.data, *sizes.as_dims(pair)) for pair in pairs):
            loop.check_batch(*inputs)
        sources = [common_lod([inputs[at] for at in group], "context") for group in lowered.sources]
        given = [
            *(_as_matrix(each.data, 0 if loop.shared_boot else 1) for each in boots),
            *(
                _as_matrix(inputs[at].data, len(outer) if at < loop.inlinks else 1)
                for at in lowered.inputs
            ),
            *(_as_matrix(each.data, 0) for each in constants),
        ]
        found = scans.run(
            lowered.body, walk, loop.reverse, x.data, given, [lod[0] for lod in sources]
        )
        results = []
        for data, (shape, buffer) in zip(found, lowered.body.results, strict=True):
            if buffer.place is Place.ROW:
                results.append(wrap(data.reshape(outer + shape), x.lod[: layout.levels]))
            else:
                results.append(
                    wrap(data, sources[buffer.source] if buffer.place is Place.SOURCE else ())
                )
        return results

    def input_name(self, index: int) -> str:
        return self.loop.input_name(index)

    def __repr__(self) -> str:
        return f"ScanOp({self.loop})"
