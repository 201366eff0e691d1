"""Moving out of a step what the loop need not or cannot do, and fusing the rest if it can."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from lodtensor.compiler.fusion import training
from lodtensor.compiler.fusion.loop import FusedRecurrentOp
from lodtensor.compiler.fusion.lower import Lines, Refusal, lower
from lodtensor.compiler.fusion.split import Split, split_step
from lodtensor.compiler.passes import step
from lodtensor.compiler.passes.kinds import ROW, SEQUENCE, input_kinds
from lodtensor.compiler.rewriting import Graph, apply_rules
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, Variable, between, crossing
from lodtensor.core.lazy import lazy
from lodtensor.core.program import Program
from lodtensor.core.stepping import is_batched
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit.cpu.resident.phases import is_resident
from lodtensor.jit.plan import Product
from lodtensor.ops.recurrent import RecurrentOp


class Hoisted(NamedTuple):
    """A step net in two parts.

    `before` reads all items of the in-links at once, the contexts and the shared values. It
    returns further in-links, then further contexts, for `net`, which has `counts` in all.
    """

    before: Program
    net: Program
    counts: tuple[int, int, int]
    refusal: Refusal | None


def _cut(op: RecurrentOp, graph: Graph, per_row: set[Variable]) -> Hoisted:
    def is_invariant(x: Variable) -> bool:
        return x.call is not None and is_batched(x) and graph.kind(x) == SEQUENCE

    outside = crossing(graph.outputs, lambda x: x in per_row or is_invariant(x))
    rows, invariants = [x for x in outside if x in per_row], list(filter(is_invariant, outside))
    inlinks, memories, contexts, shared = op.roles(graph.inputs)
    inputs = [*inlinks, *rows, *memories, *contexts, *invariants, *shared]
    counts = op.inlinks + len(rows), op.memories, op.contexts + len(invariants)
    inner = RecurrentOp(between(inputs, graph.outputs), *counts)
    outcome = lower(inner, Graph(inputs, graph.outputs, input_kinds(inner)))
    before = between([*inlinks, *contexts, *shared], [*rows, *invariants])
    return Hoisted(
        before, inner.step_net, counts, outcome if isinstance(outcome, Refusal) else None
    )


@functools.lru_cache(maxsize=512)
@isolated
def hoisted(net: Program, counts: tuple[int, int, int]) -> Hoisted:
    op = RecurrentOp(net, *counts)
    kinds = input_kinds(op)
    with Recorder() as trace:
        graph = Graph.of(apply_rules(net, step.RULES, kinds), trace, kinds)
        movable = [call for call in graph.calls if graph.kind(call.results[0]) == ROW]
        # The loop does per-row work in cache, so move out only what it turns down.
        per_row: set[Variable] = set()
        while (refusal := (parts := _cut(op, graph, per_row)).refusal) is not None:
            if refusal.call is None or refusal.call not in movable:
                everything = {result for call in movable for result in call.results}
                return _cut(op, graph, everything)
            per_row.update(refusal.call.results)
        return parts


class CellOp(RecurrentOp):
    """A recurrence that runs in the fused loop if it can, and step by step otherwise."""

    @lazy
    def parts(self) -> tuple[Hoisted, RecurrentOp]:
        """The two parts of the step net, and the op that runs the second."""
        parts = hoisted(self.step_net, self.counts)
        inlinks, _, contexts = parts.counts
        kind = FusedRecurrentOp if parts.refusal is None else RecurrentOp
        inner = self.recast(kind, step_net=parts.net, inlinks=inlinks, contexts=contexts)
        return parts, inner.frozen()

    def expand(self, *inputs: LoDTensor) -> list[LoDTensor]:
        net = self.net_for(*inputs)
        op = self if net == self.step_net else self.recast(CellOp, step_net=net)
        return op.run_as_traced(*inputs)

    def run_as_traced(self, *inputs: LoDTensor) -> list[LoDTensor]:
        """The results, for inputs of the specs that the step net was traced with."""
        parts, loop = self.parts
        inner: Callable[..., list[LoDTensor]] = loop
        if parts.refusal is None and (split := split_step(parts.net, parts.counts)):
            inner = functools.partial(_run_in_parts, loop, split)
        if not parts.before.outputs:
            return inner(*inputs)
        inlinks, boots, contexts, shared = self.roles(inputs)
        layout, count = self.layout(inputs[0]), parts.counts[0] - self.inlinks
        self.check_batch(*inputs)
        moved = parts.before(*map(layout.items, inlinks), *contexts, *shared)
        rows = [layout.restore(each, inputs[0]) for each in moved[:count]]
        return inner(*inlinks, *rows, *boots, *contexts, *moved[count:], *shared)

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        return self.expand(*inputs)


def _run_in_parts(op: RecurrentOp, split: Split, *inputs: LoDTensor) -> list[LoDTensor]:
    (*rows,), boots, contexts, shared = op.roles(inputs)
    layout = op.layout(first := rows[0])
    finals: dict[int, LoDTensor] = {}
    op.check_batch(*inputs)
    for net, inlinks, memories, used in split.parts:
        given = [rows[at] for at in inlinks]
        if not (memories or used):
            rows += [layout.restore(y, first) for y in net(*map(layout.items, given), *shared)]
            continue
        counts = {"inlinks": len(inlinks), "memories": len(memories), "contexts": len(used)}
        part = op.recast(CellOp, step_net=net, **counts)
        given += [*(boots[at] for at in memories), *(contexts[at] for at in used)]
        results = part.run_as_traced(*given, *shared)
        rows += results[: part.outlinks]
        finals.update(zip(memories, results[part.outlinks :], strict=True))
    return [*(rows[at] for at in split.outlinks), *(finals[at] for at in range(op.memories))]


def report(op: RecurrentOp, backward: bool = True, lines: Lines | None = None) -> list[str]:
    """Whether a recurrence is fused, forward and backward, and if not, why."""
    parts = hoisted(op.step_net, op.counts)
    if parts.refusal is not None:
        return [f"not fused: {parts.refusal.located(lines or {})}"]
    if split := split_step(parts.net, parts.counts):
        loops = [RecurrentOp(p.net, *p.counts) for p in split.parts if p.memories]
        said = [line for each in loops for line in report(each, backward)]
        return [
            "what the state does not wait for runs outside the loop, on all rows at once",
            *said,
        ]
    fused = FusedRecurrentOp(parts.net, *parts.counts)
    said = [f"fused: {_outline(fused)}"]
    if backward:
        specs = enumerate(parts.net.input_specs)
        wanted = [spec.dtype.kind == "f" and fused.passes_gradient(at) for at, spec in specs]
        try:
            outcome = training.parts_of(fused, wanted)
        except TypeError as error:
            return [*said, f"it has no gradient: {error}"]
        if isinstance(outcome, Refusal):
            return [*said, f"its gradient runs step by step: {outcome}"]
        said.append(f"gradient fused: {_outline(training.backward_loop(fused, outcome))}")
    return said


def _outline(op: FusedRecurrentOp) -> str:
    body = op.lowered.body
    if is_resident(body):
        return "one kernel for each sequence"
    ahead, each_step = (
        ", ".join(
            f"{'int8 ' * each.is_int8}product {each.x.shape[-1]}x{each.out.shape[-1]}"
            if isinstance(each, Product)
            else "stage"
            for each in phase
        )
        for phase in (body.ahead, body.step)
    )
    return f"ahead [{ahead}], each step [{each_step}]"
