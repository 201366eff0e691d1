"""Rewrites of a step net, which separate what depends on the state and enlarge its products."""

from collections.abc import Sequence
from typing import TypeGuard

from lodtensor.compiler.passes import sums
from lodtensor.compiler.passes.kinds import SEQUENCE
from lodtensor.compiler.patterns import call, is_function, terms
from lodtensor.compiler.rewriting import Graph, Replacement, Result, rewrite
from lodtensor.core.graph import Variable
from lodtensor.core.stepping import is_batched
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit.sizes import as_dims
from lodtensor.ops.join import ConcatOp, SplitOp, concat, split
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.sequence.pool import SequenceExpandAsOp
from lodtensor.ops.shape import TransposeOp
from lodtensor.ops.values import constant


@rewrite(lambda x, w: x @ call(TransposeOp, w))
def absorb_transpose(
    graph: Graph, found: Result[MatMulOp], x: Variable, w: Variable
) -> Replacement:
    """Packing reads a matrix either way."""
    return MatMulOp(not found.op.transposed, found.op.int8)(x, w)


@rewrite(lambda joined, w: joined(ConcatOp, axis=-1) @ w)
def split_joined_product(
    graph: Graph, found: Result[MatMulOp], joined: Variable, w: Variable
) -> Replacement:
    """concat([x, h]) @ w is x @ w_x + h @ w_h, whose first term need not wait for the state."""
    pieces = joined.operands
    if len({graph.kind(piece) for piece in pieces}) == 1 and not joined.levels:
        return None
    sizes = as_dims([piece.shape[-1] for piece in pieces])
    weights = split(w, sizes, axis=int(found.op.transposed))
    products = [found.op(*pair) for pair in zip(pieces, weights, strict=True)]
    return sum(products[1:], products[0])


@rewrite(lambda expanded, x, like, w: expanded(SequenceExpandAsOp, x, like) @ w)
def multiply_before_expanding(
    graph: Graph,
    found: Result[MatMulOp],
    expanded: Result[SequenceExpandAsOp],
    x: Variable,
    like: Variable,
    w: Variable,
) -> Replacement:
    return expanded.op(found.op(x, w), like) if x.ndim > 1 else None


@rewrite(lambda a, b: a + b)
def chain_sum(graph: Graph, found: Variable, **_: Variable) -> Replacement:
    """Add what never changes first, and let each product start from the sum so far."""
    (reader, *others) = graph.readers[found] or [None]
    if found.dtype.kind != "f" or (reader and not others and is_function(reader.results[0], "add")):
        return None

    def is_product(term: Variable) -> TypeGuard[Result[MatMulOp]]:
        is_plain = isinstance(term.op, MatMulOp) and len(term.operands) == 2
        return is_plain and term.shape == found.shape and graph.is_private(term)

    def turn(term: Variable) -> tuple[int, int, bool]:
        kind = graph.kind(term)
        return 0 if kind <= SEQUENCE else 1 if is_product(term) else 2, kind, is_product(term)

    parts = sorted(terms(found, opens=graph.is_private), key=turn)
    total: LoDTensor = parts[0]
    for part in parts[1:]:
        fits = total.shape in (found.shape, found.shape[-1:]) and total.dtype == found.dtype
        total = part.op(*part.operands, total) if is_product(part) and fits else total + part
    return total


@rewrite(lambda: call(MatMulOp))
def merge_products(graph: Graph, found: Result[MatMulOp]) -> Replacement:
    """Products of one input, such as one per gate, become one product and a split."""
    x = found.operands[0]
    if graph.kind(x) <= SEQUENCE or x.levels:
        return None
    siblings = [
        reader.results[0]
        for reader in dict.fromkeys(graph.readers[x])
        if reader and reader.op.key == found.op.key and reader.operands[0] is x
    ]
    start = _start(found)
    if start is None or not is_batched(start):
        group = [each for each in siblings if (own := _start(each)) is None or not is_batched(own)]
        starts: Sequence[LoDTensor] = _joined_biases(group) if len(group) > 1 else []
    elif start.call and isinstance(start.op, SplitOp) and start.op.axis == -1:
        by_start = {_start(each): each for each in siblings}
        if not all(piece in by_start for piece in start.call.results):
            return None
        group, starts = [by_start[piece] for piece in start.call.results], start.operands[:1]
    else:
        return None
    if len(group) < 2:
        return None
    weights = concat([each.operands[1] for each in group], axis=int(not found.op.transposed))
    sizes = as_dims([each.shape[-1] for each in group])
    return dict(zip(group, split(found.op(x, weights, *starts), sizes), strict=True))


def _start(product: Variable) -> Variable | None:
    return product.operands[2] if len(product.operands) > 2 else None


def _joined_biases(products: list[Variable]) -> list[LoDTensor]:
    if all(_start(each) is None for each in products):
        return []
    biases = [
        constant(0, each.dtype, as_dims(each.shape[-1:])) if (own := _start(each)) is None else own
        for each in products
    ]
    return [concat(biases)]


NORMALISING = [absorb_transpose, split_joined_product, multiply_before_expanding]
RULES = [
    *NORMALISING,
    sums.narrow_product_as_sum,
    sums.several_rows_as_sum,
    sums.sum_as_products,
    sums.decay_the_key,
    chain_sum,
    merge_products,
    sums.small_product_as_sum,
]
