"""Rewrites that move work into and out of a recurrence."""

from lodtensor.compiler.fusion.hoist import CellOp
from lodtensor.compiler.fusion.loop import FusedRecurrentOp
from lodtensor.compiler.fusion.search import SearchOp
from lodtensor.compiler.passes.dense import is_projection
from lodtensor.compiler.patterns import call
from lodtensor.compiler.rewriting import Graph, Replacement, Result, made_by, rewrite
from lodtensor.core.graph import record
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.matmul import MatMulOp


@rewrite(lambda: call(CellOp))
def drop_unread_outlinks(graph: Graph, found: Result[CellOp]) -> Replacement:
    op, results, net = found.op, found.call.results, found.op.step_net
    is_used = [bool(graph.readers[each]) or each in graph.lenders for each in results]
    kept = [at for at in range(len(results)) if at >= op.outlinks or is_used[at]]
    if len(kept) == len(results):
        return None
    smaller = Program(net.ops, net.inputs, [net.outputs[at] for at in kept], net.specs)
    new = op.recast(CellOp, step_net=record(smaller, net.input_specs))(*found.operands)
    return {results[at]: result for at, result in zip(kept, new, strict=True)}


@rewrite(lambda: call(CellOp))
def project_in_loop(graph: Graph, found: Result[CellOp]) -> Replacement:
    """A projection that only the loop reads runs a window ahead of it, and stays in cache."""
    op, operands = found.op, found.operands
    for at, product in enumerate(operands[: op.inlinks]):
        if isinstance(product.op, MatMulOp) and is_projection(product):
            item = op.layout(operands[0]).item_spec(product)
            if graph.is_private(product) and len(item.shape) == 1 and not item.levels:
                return _with_projection(found, at)
    return None


def _with_projection(found: Result[CellOp], at: int) -> list[LoDTensor]:
    op, product, count = found.op, found.operands[at], len(found.operands)
    assert made_by(product, MatMulOp)
    x, *weights = product.operands

    def step(*values: LoDTensor) -> list[LoDTensor]:
        inputs = list(values[:count])
        inputs[at] = product.op(inputs[at], values[count])
        for bias in values[count + 1 :]:
            inputs[at] += bias
        return op.step_net(*inputs)

    specs = op.step_net.input_specs
    specs[at] = specs[at]._replace(shape=(specs[at].shape[0], x.shape[-1]))
    net = record(step, [*specs, *(each.spec for each in weights)])
    operands = [*found.operands[:at], x, *found.operands[at + 1 :], *weights]
    return op.recast(CellOp, step_net=net)(*operands)


@rewrite(lambda: call(CellOp))
def fuse_loop(graph: Graph, found: Result[CellOp]) -> Replacement:
    return found.op.expand(*found.operands)


@rewrite(lambda: call(FusedRecurrentOp))
def as_scan(graph: Graph, found: Result[FusedRecurrentOp]) -> Replacement:
    """Take out of the loop's op what only shared values go into, so that it can be folded."""
    return found.op.as_scan(*found.operands)


@rewrite(lambda: call(SearchOp, fuse=True))
def search_as_scan(graph: Graph, found: Result[SearchOp]) -> Replacement:
    is_fixed = [not graph.kind(each) for each in found.operands]
    return None if found.op.refusal else found.op.as_scan(*found.operands, is_fixed=is_fixed)
