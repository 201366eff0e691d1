"""Rewrites of a step net between products and sums, so that every spelling runs the better way."""

from __future__ import annotations

import itertools

from lodtensor.compiler.passes.kinds import SEQUENCE, STATE
from lodtensor.compiler.patterns import call
from lodtensor.compiler.rewriting import Graph, Replacement, Result, rewrite
from lodtensor.core.graph import Variable, ancestry
from lodtensor.core.stepping import is_batched
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit import sizes
from lodtensor.jit.sizes import as_dims, as_static
from lodtensor.ops import reduce
from lodtensor.ops.join import split, stack
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.reduce import ReduceOp
from lodtensor.ops.shape import ReshapeOp, TransposeOp, insert_axis, transpose

SMALL = 8  # the rows and columns of a matrix that would leave the tile almost empty
MOST_PRODUCTS = 32


def _is_small(product: Variable) -> bool:
    shape = product.operands[1].shape
    return sizes.is_static(shape) and max(as_static(shape)) <= SMALL


def _as_sum(product: Variable, op: MatMulOp) -> LoDTensor:
    x, w, *start = product.operands
    total = reduce.sum(insert_axis(x, -1) * (transpose(w) if op.transposed else w), -2)
    return sum(start, total)


@rewrite(lambda x, w: x @ w)
def narrow_product_as_sum(graph: Graph, found: Variable, x: Variable, w: Variable) -> Replacement:
    """One column would leave the tile almost empty, and a sum also works on a ragged x."""
    if found.shape[-1] != 1 or graph.kind(x) <= SEQUENCE:
        return None
    return reduce.sum(x * ReshapeOp(2, (-1,))(w), -1, keepdims=True)


@rewrite(lambda: call(MatMulOp))
def several_rows_as_sum(graph: Graph, found: Result[MatMulOp]) -> Replacement:
    """A product in the loop takes one row of each sequence. See `sum_as_products` for the rest."""
    is_in_loop = graph.kind(found) & STATE and not found.levels
    return (
        _as_sum(found, found.op)
        if is_in_loop and sizes.product(as_dims(found.shape[1:-1])) != 1
        else None
    )


@rewrite(lambda: call(MatMulOp))
def small_product_as_sum(graph: Graph, found: Result[MatMulOp]) -> Replacement:
    """With no other product between two states, a sequence can then run on its own."""
    states = sum(graph.kind(each) == STATE for each in graph.inputs)
    if not (states and graph.kind(found) > SEQUENCE and _is_small(found)) or found.op.int8:
        return None
    calls = ancestry(graph.outputs[-states:])
    products = [each.results[0] for each in calls if isinstance(each.op, MatMulOp)]
    are_small = all(_is_small(each) for each in products if graph.kind(each) & STATE)
    return (
        _as_sum(found, found.op) if are_small and not any(x.levels for x in graph.inputs) else None
    )


@rewrite(
    lambda terms, matrix, scaled, state, decay, key: call(
        ReduceOp,
        terms(matrix(scaled(state * decay) | call(ReshapeOp, scaled(state * decay))) * key),
        kind="sum",
    )
)
def decay_the_key(
    graph: Graph, found: Result[ReduceOp], state: Variable, decay: Variable, **bound: Variable
) -> Replacement:
    """The delta rule reads a decayed state. With a decayed key instead, that need not be stored."""
    terms, matrix, scaled, key = (bound[name] for name in ("terms", "matrix", "scaled", "key"))
    is_state = state.call is None and graph.kind(state) == STATE and state.shape == scaled.shape
    old, new = ([size for size in each.shape[1:] if size != 1] for each in (state, matrix))
    if not is_state or old != new or matrix.shape != terms.shape or graph.is_private(scaled):
        return None
    aligned = ((1,) * state.ndim + decay.shape)[1 - state.ndim :]
    own = (size for size, whole in zip(aligned, state.shape[1:], strict=True) if whole != 1)
    shape = tuple(1 if size == 1 else next(own) for size in matrix.shape[1:])
    decayed = key * ReshapeOp(decay.ndim - is_batched(decay), as_dims(shape))(decay)
    if decayed.shape != key.shape or key.shape == terms.shape:
        return None
    return found.op(ReshapeOp(state.ndim - 1, as_dims(matrix.shape[1:]))(state) * decayed)


@rewrite(lambda terms, x, w: call(ReduceOp, terms(x * w), kind="sum"))
def sum_as_products(
    graph: Graph, found: Result[ReduceOp], terms: Variable, x: Variable, w: Variable
) -> Replacement:
    """A sum against shared weights is a product for each head, and for each row of a head."""
    shape, rank = as_dims(terms.shape[1:]), terms.ndim - 1
    is_plain = not terms.levels and sizes.is_static(shape) and terms.dtype.kind == "f"
    if not (is_plain and is_batched(x) and graph.kind(x) > SEQUENCE and graph.is_private(terms)):
        return None
    if is_batched(w) or x.ndim != terms.ndim or x.dtype != w.dtype:
        return None
    own = {x: as_dims(x.shape[1:]), w: as_dims((1,) * rank + w.shape)[-rank:]}
    groups: list[list[int]] = [[], [], [], []]
    heads, rows, depth, columns = groups
    for axis in range(-rank, 0):
        in_x, in_w = (own[each][axis] == shape[axis] for each in (x, w))
        if axis in found.op.axes and not (in_x and in_w):
            return None
        (
            depth
            if axis in found.op.axes
            else heads
            if in_x and in_w
            else rows
            if in_x
            else columns
        ).append(axis)
    head_count, row_count, height, width = (
        int(sizes.product(shape[at] for at in each)) for each in groups
    )
    count = head_count * row_count
    if min(height, width) < 4 or max(height, width) <= SMALL or count > MOST_PRODUCTS:
        return None

    def pieces(value: Variable, order: list[int], count: int, *sizes: int) -> list[LoDTensor]:
        full = ReshapeOp(value.ndim - is_batched(value), own[value])(value)
        whole = ReshapeOp(rank, (count * sizes[0], *sizes[1:]))(TransposeOp(tuple(order))(full))
        return split(whole, count, -len(sizes))

    xs = pieces(x, [*heads, *rows, *depth, *columns], count, height)
    ws = pieces(w, [*heads, *rows, *depth, *columns], head_count, height, width)
    products = [MatMulOp()(each, ws[at // row_count]) for at, each in enumerate(xs)]
    order = list(itertools.chain(*groups))
    joined = ReshapeOp(2, as_dims([found.shape[axis] for axis in order]))(stack(products, -2))
    return TransposeOp(tuple(order.index(axis) - rank for axis in range(-rank, 0)))(joined)
