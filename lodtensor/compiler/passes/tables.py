"""Folding a projection into the embedding table that it reads."""

from collections.abc import Sequence

from lodtensor.compiler.fusion.hoist import CellOp
from lodtensor.compiler.passes import step
from lodtensor.compiler.passes.dense import is_projection
from lodtensor.compiler.passes.kinds import input_kinds
from lodtensor.compiler.patterns import call
from lodtensor.compiler.rewriting import (
    Graph,
    Replacement,
    Result,
    apply_rules,
    made_by,
    rewrite,
)
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, Variable, between
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit.sizes import Dim, as_dims
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.sequence.lookup import EmbeddingOp

# The wider table is kept for as long as the parameters are, and takes a moment to compute.
MOST_TABLE_BYTES = 96 * 2**20
# Below this depth, reading wider rows from memory costs about as much as multiplying.
LEAST_DEPTH = 16


def _pays(graph: Graph, rows: Variable, width: Dim | None) -> bool:
    if not isinstance(rows.op, EmbeddingOp):
        return False
    table = rows.operands[1]
    if not all(each and isinstance(each.op, MatMulOp | CellOp) for each in graph.readers[rows]):
        return False  # the rows themselves are needed, as they are for a gradient
    if graph.kind(table) or table.ndim != 2:
        return False
    height, depth, columns = as_dims((*table.shape, width))
    size = height * columns * table.dtype.itemsize
    return bool(depth >= LEAST_DEPTH and size <= MOST_TABLE_BYTES)


def _looked_up(rows: Variable, product: MatMulOp, weights: Sequence[LoDTensor]) -> LoDTensor:
    assert made_by(rows, EmbeddingOp)
    ids, table = rows.operands
    if rows.op.padding_idx is None:
        return rows.op(ids, product(table, *weights))
    projected = rows.op(ids, product(table, weights[0]))  # a padding row is zero before the bias
    return sum(weights[1:], projected)


@rewrite(lambda: call(MatMulOp))
def project_table(graph: Graph, found: Result[MatMulOp]) -> Replacement:
    rows, *weights = found.operands
    is_fixed = is_projection(found) and not any(map(graph.kind, weights))
    pays = is_fixed and _pays(graph, rows, found.shape[-1])
    return _looked_up(rows, found.op, weights) if pays else None


@rewrite(lambda: call(CellOp))
@isolated
def project_table_of_loop(graph: Graph, found: Result[CellOp]) -> Replacement:
    """The same, where the projection is the only use that a step makes of its input."""
    op, operands = found.op, list(found.operands)
    shared = op.roles(operands)[3]
    if not _pays(graph, operands[0], 0) or any(map(graph.kind, shared)):
        return None
    kinds = input_kinds(op)
    with Recorder() as trace:
        net = Graph.of(apply_rules(op.step_net, step.RULES, kinds), trace, kinds)
    x = net.inputs[0]
    use, *others = net.readers[x] or [None]
    if others or use is None or not isinstance(use.op, MatMulOp) or x in net.lenders:
        return None
    (product,), weights = use.results, use.operands[1:]
    if (
        x.ndim != 2
        or any(map(net.kind, weights))
        or not _pays(graph, operands[0], product.shape[-1])
    ):
        return None
    outer_weights = between(op.roles(net.inputs)[3], weights)(*shared)
    rows = _looked_up(operands[0], use.op, outer_weights)
    shorter = between([product, *net.inputs[1:]], net.outputs)
    return op.recast(CellOp, step_net=shorter)(rows, *operands[1:])
