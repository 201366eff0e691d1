"""Finding a hand-written attention LSTM, whatever its names and order, and packing its weights."""

import itertools
from collections.abc import Iterator

from lodtensor.compiler.attention import OPTIONAL, AttentionLSTMOp
from lodtensor.compiler.passes import step
from lodtensor.compiler.passes.kinds import input_kinds
from lodtensor.compiler.patterns import Bindings, Pattern, all_match, anything, call, function
from lodtensor.compiler.rewriting import (
    Graph,
    Replacement,
    Result,
    apply_rules,
    made_by,
    recorded,
    rewrite,
)
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, between
from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.join import concat
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.sequence.pool import SequenceExpandAsOp, SequencePoolOp
from lodtensor.ops.sequence.softmax import SequenceSoftmaxOp
from lodtensor.ops.shape import ReshapeOp, transpose

GATES = ("forget", "input", "output", "candidate")  # in the fused op's order
name = Pattern


def _reshaped(pattern: Pattern) -> Pattern:
    """Scores may be columns or plain vectors."""
    return pattern | call(ReshapeOp, pattern | call(ReshapeOp, pattern))


def _new_states() -> list[Pattern]:
    source, h, c = name("source"), name("h"), name("c")
    from_rows = _reshaped(name("from_rows")(source @ anything))
    from_cell, bias = _reshaped(name("from_cell")(c @ anything)), name(OPTIONAL[0])

    def each_row(pattern: Pattern) -> Pattern:
        return call(SequenceExpandAsOp, _reshaped(pattern), anything, kind="sum")

    biased = (from_rows + each_row(from_cell) + bias) | (from_rows + each_row(from_cell + bias))
    first = function("relu", biased | (from_rows + each_row(from_cell)))
    scaled = (first * name(OPTIONAL[1])) | call(MatMulOp, first, name(OPTIONAL[1]))
    scores = function("relu", (scaled + name(OPTIONAL[2])) | scaled) | first
    weights = _reshaped(call(SequenceSoftmaxOp, _reshaped(scores)))
    attended = name("attended")(SequencePoolOp, source * weights, kind="sum", pad_value=0)

    def gate(gate: str, activation: str) -> Pattern:
        products = name(f"{gate}_h")(h @ anything) + name(f"{gate}_a")(attended @ anything)
        return function(activation, products + name(f"{gate}_b"))

    new_c = gate("forget", "sigmoid") * c + gate("input", "sigmoid") * gate("candidate", "tanh")
    return [name("new_c")(new_c), gate("output", "sigmoid") * function("tanh", name("new_c"))]


NEW_STATES = _new_states()


def _readings(op: RecurrentOp, net: Graph) -> Iterator[tuple[tuple[int, ...], Bindings]]:
    """Each way to take the two memories as (h, c) such that the step is an attention LSTM's."""
    _, memories, (source,), _ = op.roles(net.inputs)
    new = net.outputs[op.outlinks :]
    for h, c in itertools.permutations(range(2)):
        bound = {"source": source, "h": memories[h], "c": memories[c]}
        for found in all_match(NEW_STATES, [new[c], new[h]], bound):
            yield (h, c), found


def _weights(found: Bindings) -> list[LoDTensor] | None:
    """The fused op's weights, or None if a term has another shape than it needs."""

    def matrix(product: str) -> LoDTensor:
        variable = found[product]
        assert made_by(variable, MatMulOp)
        return transpose(variable.operands[1]) if variable.op.transposed else variable.operands[1]

    units = found["h"].shape[1:]
    scalars = [found[each] for each in OPTIONAL if each in found]
    terms = [found[f"{gate}_{part}"].shape[-1:] for gate in GATES for part in "hab"]
    columns = [found[each].shape[-1:] for each in ("from_rows", "from_cell")]
    is_scalar = all(size == 1 for each in scalars for size in each.shape)
    if (
        found["c"].shape[1:] != units
        or set(terms) != {units}
        or set(columns) != {(1,)}
        or not is_scalar
    ):
        return None
    return [
        concat([matrix("from_rows"), matrix("from_cell")], axis=0),
        concat([concat([matrix(f"{gate}_{part}") for gate in GATES]) for part in "ha"], axis=0),
        concat([found[f"{gate}_b"] for gate in GATES]).reshape(1, -1),
        *(each.reshape(1, 1) for each in scalars),
    ]


@rewrite(lambda: call(RecurrentOp, memories=2, contexts=1, reverse=False, keep_scopes=False))
@isolated
def fuse_attention_lstm(graph: Graph, found: Result[RecurrentOp]) -> Replacement:
    op, x = found.op, found.operands[0]
    _, boots, (source,), shared = op.roles(found.operands)
    if source is not x or x.levels != 1 or x.ndim != 3 or getattr(op, "is_fused", False):
        return None
    if any(isinstance(each, MatMulOp) and each.int8 for each in op.step_net.ops):
        return None
    kinds = input_kinds(op)
    with Recorder() as trace:
        net = Graph.of(
            apply_rules(op.net_for(*found.operands), step.NORMALISING, kinds), trace, kinds
        )
        new = net.outputs[op.outlinks :]
        if not set(net.outputs) <= set(new) or any(each.dtype != x.dtype for each in new):
            return None
        order, bound = next(_readings(op, net), ((), {}))
        biases = [value for key, value in bound.items() if key.endswith("_b") or key in OPTIONAL]
        if not bound or any(map(net.kind, biases)) or not (weights := _weights(bound)):
            return None
        packing = between(op.roles(net.inputs)[3], recorded(weights))
    optional = tuple(each for each in OPTIONAL if each in bound)
    fused = AttentionLSTMOp(optional, shared_boot=op.shared_boot)
    results = fused(x, *(boots[at] for at in order), *packing(*shared))
    place = {new[memory]: at for at, memory in enumerate(order)}
    return [results[place[y] + 2 * (at >= op.outlinks)] for at, y in enumerate(net.outputs)]


@rewrite(lambda: call(AttentionLSTMOp))
def expand_attention_lstm(graph: Graph, found: Result[AttentionLSTMOp]) -> Replacement:
    """The op is a cell too, and so runs as one."""
    return found.op.expand(*found.operands)
