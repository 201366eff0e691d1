"""The gradient of a step net, cut into what the two loops and the code after them compute."""

from __future__ import annotations

import functools
from typing import NamedTuple

from lodtensor.compiler.fusion.split import has_product, is_matrix
from lodtensor.compiler.patterns import call, is_function
from lodtensor.compiler.rewriting import (
    Graph,
    Replacement,
    Result,
    apply_rules,
    recorded,
    rewrite,
)
from lodtensor.core.context import isolated
from lodtensor.core.graph import (
    Recorder,
    Variable,
    ancestry,
    between,
    crossing,
    dependants,
    record,
)
from lodtensor.core.op import Op
from lodtensor.core.program import Program
from lodtensor.core.stepping import is_batched
from lodtensor.core.tape import Tape
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit.elementwise import ACTIVATIONS
from lodtensor.jit.sizes import as_dims
from lodtensor.ops.broadcast import RepeatOp, SumToOp
from lodtensor.ops.convolution import ConvOp
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.index import IndexOp
from lodtensor.ops.join import SplitOp
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.reduce import ReduceOp
from lodtensor.ops.sequence.pool import SequencePoolOp, sequence_pool
from lodtensor.ops.values import constant, zeros_like


class Backward(NamedTuple):
    """How to differentiate a recurrence.

    `saving` is its step net with `saved` more out-links after the others. `net` runs the other way.
    Its in-links are the recurrence's, the saved values, the replayed memories and the gradients of
    the out-links; its memories are the gradients of the memories; its last `totals` out-links are
    sums. `replay` is a step net that computes some memories again from the in-links and the saved
    values, and returns each as it was before the step. `after` reads the in-links, the saved
    values, the out-links of `net` and the shared values, and returns the gradients of the wanted
    in-links, contexts and shared values.
    """

    saving: Program
    saved: int
    net: Program
    totals: int
    after: Program
    replay: Program
    replayed: list[int]


def shared_zeros(like: LoDTensor, anchor: LoDTensor) -> LoDTensor:
    """Zeros in the shape of a dense batched value, which depend on nothing but the batch."""
    return RepeatOp()(constant(0, like.dtype, as_dims(like.shape[1:])), anchor)


@rewrite(lambda: call(Op))
def forget_unread(graph: Graph, found: Result[Op]) -> Replacement:
    """A value that only lends its shape need not be saved."""
    anchor, op = graph.inputs[0], found.op
    operands = [
        x
        if op.reads(at) or not is_batched(x) or x.levels or x is anchor
        else shared_zeros(x, anchor)
        for at, x in enumerate(found.operands)
    ]
    results: Replacement = op(*operands)
    return results


def _joint(op: RecurrentOp, wanted: tuple[bool, ...]) -> Program:
    """(inputs, gradients of outputs) -> (outputs, gradients of wanted inputs)."""
    net = op.step_net

    def step_and_gradient(*values: LoDTensor) -> list[LoDTensor]:
        inputs, d_outputs = values[: len(wanted)], values[len(wanted) :]
        with Tape() as tape:
            pairs = zip(inputs, wanted, strict=True)
            watched = [tape.watch(x) if is_wanted else x for x, is_wanted in pairs]
            outputs = net(*watched)
        found = zip(inputs, wanted, tape.pull_back(outputs, d_outputs, watched), strict=True)
        gradients = [zeros_like(x) if d is None else d for x, is_wanted, d in found if is_wanted]
        return [*map(tape.unwrap, outputs), *gradients]

    specs = [*net.input_specs, *(net.specs[name] for name in net.outputs)]
    return apply_rules(record(step_and_gradient, specs), [forget_unread])


def _is_costly(variable: Variable, is_resident: bool) -> bool:
    """Whether to save a value rather than compute it again. A ragged one would be quadratic."""
    op = variable.op
    if variable.levels or variable.dtype.kind != "f":
        return False
    if is_resident:  # it computes faster than memory could serve it, but for a pass over a matrix
        is_sum = isinstance(op, ReduceOp) and is_matrix(variable.operands[0])
        return is_sum and not is_matrix(variable)
    if is_matrix(variable) and isinstance(op, ElementwiseOp):
        return False
    if isinstance(op, SplitOp | IndexOp):
        return _is_costly(variable.operands[0], is_resident)
    if isinstance(op, ElementwiseOp):
        return op.function in ACTIVATIONS or op.function == "sqrt"
    return isinstance(op, MatMulOp | ConvOp | ReduceOp | SequencePoolOp)


def _narrowed(term: Variable, like: Variable) -> LoDTensor:
    """The terms of a product's gradient, summed as far as they can be within a step."""
    if term.levels or term.ndim < 4:
        return term
    aligned = ((1,) * term.ndim + like.shape)[1 - term.ndim :]
    axes = [at for at in range(1 - term.ndim, 0) if aligned[at] == 1 != term.shape[at]]
    return ReduceOp("sum", tuple(axes))(term) if axes else term


@functools.lru_cache(maxsize=256)
@isolated
def derive(net: Program, counts: tuple[int, int, int], wanted: tuple[bool, ...]) -> Backward:
    """`counts` are those of in-links, memories and contexts; every memory must be `wanted`."""
    op = RecurrentOp(net, *counts)
    with Recorder() as trace:
        joint = _joint(op, wanted)
        return _Cut(op, Graph.of(joint, trace), wanted).backward()


class _Cut:
    def __init__(self, op: RecurrentOp, graph: Graph, wanted: tuple[bool, ...]) -> None:
        self.op, self.graph = op, graph
        self.inputs, self.d_outputs = graph.inputs[: len(wanted)], graph.inputs[len(wanted) :]
        count = len(self.d_outputs)
        self.outputs, found = graph.outputs[:count], iter(graph.outputs[count:])
        gradients = [next(found) if is_wanted else None for is_wanted in wanted]
        self.d_inlinks, self.d_memories, self.d_contexts, self.d_shared = (
            [each for each in role if each is not None] for role in op.roles(gradients)
        )
        self.is_gradient = dependants(self.d_outputs, graph.calls)
        is_dense = not any(each.levels for each in graph.inputs)
        self.is_resident = bool(op.memories) and is_dense and not has_product(graph)

    def sums(self) -> list[Variable]:
        """The sums over the batch, such as a bias's gradient, which the loop adds up instead."""
        calls = ancestry(self.d_shared)
        results = [each.results[0] for each in calls if isinstance(each.op, SumToOp)]
        return [each for each in results if is_batched(each.operands[0]) and not is_batched(each)]

    def sunk(self, in_loop: list[Variable]) -> set[Variable]:
        """Products that the loop does not wait for, which run on all rows at once after it."""
        needed = {result for each in ancestry(in_loop) for result in each.results}
        sunk: set[Variable] = set()
        for each in reversed(self.graph.calls):
            result = each.results[0]
            if result in needed or result.levels or result not in self.is_gradient:
                continue
            readers = [reader.results[0] for reader in self.graph.readers[result] if reader]
            is_last = all(reader in sunk for reader in readers)
            if is_last and (isinstance(each.op, MatMulOp) or self.adds_products(result)):
                sunk.add(result)
        return sunk

    def adds_products(self, variable: Variable) -> bool:
        operands = variable.operands if is_function(variable, "add") else []
        return any(isinstance(x.op, MatMulOp) or self.adds_products(x) for x in operands)

    def backward(self) -> Backward:
        op, sums = self.op, self.sums()
        inlinks, memories, contexts, shared = op.roles(self.inputs)
        terms = recorded(_narrowed(*each.operands) for each in sums)
        self.is_gradient.update(terms)
        ragged = [x for x in terms if x.levels]
        pooled = dict(zip(ragged, recorded(sequence_pool(x, "sum") for x in ragged), strict=True))
        self.is_gradient.update(pooled.values())
        totals = [*self.d_contexts, *(pooled.get(term, term) for term in terms)]
        sunk = self.sunk([*self.d_memories, *totals])

        # After the loop, a sum over the batch reads a total in place of its operand.
        summed = [total.trace.input(total.spec) for total in totals]
        pairs = zip(sums, summed[len(self.d_contexts) :], strict=True)
        of_totals = recorded(SumToOp()(total, each.operands[1]) for each, total in pairs)
        replaced = dict(zip(sums, of_totals, strict=True))
        reached = crossing(
            [*self.d_inlinks, *self.d_shared],
            lambda x: x in replaced or (is_batched(x) and x not in sunk),
        )
        given = {*inlinks, *contexts, *shared, *self.d_outputs}

        def is_saved(x: Variable) -> bool:
            is_forward = is_batched(x) and x not in self.is_gradient and x not in given
            return is_forward and (x.call is None or _is_costly(x, self.is_resident))

        per_row = [x for x in reached if x not in replaced]
        outlinks = [x for x in per_row if not (x in set(inlinks) or is_saved(x))]
        results = [*outlinks, *totals, *self.d_memories]
        # Matrices would take more memory than all else, and are quickly computed again.
        stored, nexts = set(crossing(results, is_saved)) - set(per_row), self.outputs[op.outlinks :]
        replayed = [
            at for at, x in enumerate(memories) if self.is_resident and is_matrix(x) and x in stored
        ]
        states, updated = ([own[at] for at in replayed] for own in (memories, nexts))
        saved = [
            x for x in crossing([*per_row, *results, *updated], is_saved) if x not in set(states)
        ]

        d_outlinks, d_finals = self.d_outputs[: op.outlinks], self.d_outputs[op.outlinks :]
        kept = [*self.outputs[: op.outlinks], *saved, *self.outputs[op.outlinks :]]
        return Backward(
            between(self.inputs, kept),
            len(saved),
            between(
                [*inlinks, *saved, *states, *d_outlinks, *d_finals, *contexts, *shared], results
            ),
            len(totals),
            between(
                [*inlinks, *saved, *outlinks, *summed, *shared],
                [*self.d_inlinks, *summed[: len(self.d_contexts)], *self.d_shared],
                replaced=replaced,
            ),
            between([*inlinks, *saved, *states, *contexts, *shared], [*states, *updated]),
            replayed,
        )
