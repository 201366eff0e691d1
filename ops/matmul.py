"""Matrix products. Forward ones use our own tile, so a row's result is the same in any batch."""

import itertools
from collections.abc import Sequence
from typing import cast

import numpy as np

from lodtensor.core.op import Op, common
from lodtensor.core.parameter import derived
from lodtensor.core.quantized import NO_GRADIENT
from lodtensor.core.shapes import agree, broadcast_size, shapes_agree
from lodtensor.core.stepping import PerSequence, Stepping
from lodtensor.core.tensor import LoDTensor, Shape, Spec, TensorLike, wrap
from lodtensor.jit import arrays, products
from lodtensor.jit.arrays import Array, filled
from lodtensor.jit.cpu.int8 import MOST_DEPTH, PACKED, packed_depth
from lodtensor.jit.cpu.packing import padded_width
from lodtensor.jit.plan import Dims
from lodtensor.jit.planned import CannotLower
from lodtensor.jit.planner import Planner, broadcast_shape
from lodtensor.jit.sizes import Dim, user_line
from lodtensor.ops import reduce
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.levels import rows
from lodtensor.ops.rowwise import RowWiseOp, common_lod, own_axes, size_of
from lodtensor.ops.shape import Transposed, TransposeOp, drop_axis, insert_axis, transpose
from lodtensor.ops.values import as_floats, require_floats

# Below these, turning each row into integers costs about what the product would save.
LEAST_INT8_DEPTH, LEAST_INT8_WIDTH, LEAST_INT8_SIZE = 32, 32, 4096


def gains_from_int8(depth: Dim | None, width: Dim | None) -> bool:
    if not (isinstance(depth, int) and isinstance(width, int)):
        return False
    is_large = width >= LEAST_INT8_WIDTH and depth * width >= LEAST_INT8_SIZE
    return is_large and LEAST_INT8_DEPTH <= depth <= MOST_DEPTH


def _pack(weights: Array, transposed: bool, int8: bool) -> Array:
    matrix = products.swapped(weights) if transposed else weights
    return products.pack_int8(matrix) if int8 else products.pack(matrix)


def packed(weights: LoDTensor, transposed: bool, int8: bool = False) -> Array:
    """A matrix, or a stack of them as one, in the layout that products read.

    A parameter is packed only once.
    """

    def pack(weights: LoDTensor) -> Array:
        data = weights.data
        return _pack(data if data.ndim == 2 else products.as_rows(data), transposed, int8)

    return derived(("packed", transposed, int8), [weights], pack)


class PackOp(Op):
    """A matrix in the layout that products read. As an op of its own, it can be folded."""

    transposed: bool = False
    int8: bool = False

    def infer(self, w: LoDTensor) -> Spec:
        depth, width = cast(Dims, w.shape[:-3:-1] if self.transposed else w.shape[-2:])
        depth, dtype = (packed_depth(depth), PACKED) if self.int8 else (depth, w.dtype)
        return Spec((*w.shape[:-2], depth, padded_width(width, dtype)), dtype)

    def lower(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        if self.int8:
            raise CannotLower("NumPy rounds its weights")
        return self.forward(*inputs)

    def forward(self, w: LoDTensor) -> LoDTensor:
        return wrap(_pack(w.data, self.transposed, self.int8))


class ProductOp(RowWiseOp):
    """`MatMulOp` with weights that are packed already."""

    width: Dim

    def shape(self, x: LoDTensor, *others: LoDTensor) -> Shape:
        return *x.shape[:-1], self.width

    def compute(self, x: Array, weights: Array, *start: Array) -> Array:
        return products.multiply(x, weights, self.width, *start)


class MatMulOp(RowWiseOp):
    """x @ w, or x @ w.T, added to an optional third input: a bias, or a tensor like the result."""

    transposed: bool = False
    int8: bool = False

    is_cheap = False

    def shape(self, x: LoDTensor, w: LoDTensor, *start: LoDTensor) -> Shape:
        matrix = w.shape[::-1] if self.transposed else w.shape
        if w.levels or len(matrix) != 2 or not own_axes(x) or not agree(x.shape[-1], matrix[0]):
            raise ValueError(
                f"{user_line()}: cannot multiply shape {x.shape} by {matrix}: the width of the "
                "rows must be the height of a dense matrix."
            )
        shape = *x.shape[:-1], matrix[1]
        for each in start:
            if not shapes_agree(each.shape, shape if each.ndim > 1 else shape[-1:]):
                raise ValueError(f"Cannot add shape {each.shape} to a product of shape {shape}.")
        return shape

    def dtype(self, *inputs: LoDTensor) -> np.dtype:
        dtype = require_floats("matmul", *inputs)
        depth = inputs[1].shape[self.transposed]
        if self.int8 and not (dtype == np.float32 and type(depth) is int and depth <= MOST_DEPTH):
            raise ValueError(
                f"An int8 product takes float32 rows of width up to {MOST_DEPTH}, not "
                f"{inputs[0].spec}."
            )
        return dtype

    def forward(self, x: LoDTensor, w: LoDTensor, *start: LoDTensor) -> LoDTensor:
        lod = common_lod((x, *start), "matmul") if start else x.lod
        width = w.data.shape[0 if self.transposed else 1]
        if start and start[0].levels != x.levels and start[0].ndim > 1:
            raise ValueError("matmul: a ragged product can only be added to a ragged tensor.")
        starts = [each.data for each in start]
        weights = packed(w, self.transposed, self.int8)
        return wrap(products.multiply(x.data, weights, width, *starts), lod)

    def for_quantized(self, x: LoDTensor, w: LoDTensor, *start: LoDTensor) -> Op:
        if self.int8 or not (w.is_quantized and w.ndim == 2):
            return self
        gains = gains_from_int8(*(w.shape[::-1] if self.transposed else w.shape))
        return common(MatMulOp, self.transposed, True) if gains else self

    def with_packing(self, x: LoDTensor, w: LoDTensor, *start: LoDTensor) -> LoDTensor:
        """The same result in two ops, of which the first needs only the weights."""
        width = size_of(w, 0 if self.transposed else 1)
        return ProductOp(width)(x, PackOp(self.transposed, self.int8)(w), *start)

    def keeps(self, index: int, wanted: Sequence[bool]) -> bool:
        return index < 2 and wanted[1 - index]

    def is_weight(self, index: int) -> bool:
        return index == 1

    def in_step(self, step: Stepping, x: LoDTensor, w: LoDTensor, *start: LoDTensor) -> LoDTensor:
        if start:  # the passes put the two together again, in the best order
            return self(x, w) + start[0]
        if step.owns(w):
            return _multiply_and_sum(x, transpose(w) if self.transposed else w)
        result: LoDTensor = super().in_step(step, x, w)
        return result

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        x, w = inputs[:2]
        if index < 2 and (self.int8 or w.is_quantized):
            raise TypeError(NO_GRADIENT)
        if index == 0:
            return common(MatMulOp, not self.transposed)(d_out, w)
        if index == 1:
            return common(OuterOp)(*((d_out, x) if self.transposed else (x, d_out)))
        return unbroadcast(d_out, inputs[2])


class BatchedMatMulOp(RowWiseOp):
    """a @ b for matrices in the last two axes. The axes before them broadcast."""

    is_cheap = False

    def shape(self, a: LoDTensor, b: LoDTensor) -> Shape:
        pairs = itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)
        batch = [broadcast_size(*pair) for pair in pairs][::-1]
        are_matrices = min(map(own_axes, (a, b))) >= 2 and (not a.levels or b.ndim <= own_axes(a))
        if -1 in batch or b.levels or not (are_matrices and agree(a.shape[-1], b.shape[-2])):
            raise ValueError(f"{user_line()}: cannot multiply shape {a.shape} by {b.shape}.")
        return *batch, a.shape[-2], b.shape[-1]

    def dtype(self, *inputs: LoDTensor) -> np.dtype:
        return require_floats("matmul", *inputs)

    def compute(self, a: Array, b: Array) -> Array:
        batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
        a, b = (x if x.shape[:-2] == batch else filled(x, batch + x.shape[-2:]) for x in (a, b))
        return products.multiply(a, products.pack(b), b.shape[-1])

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        a, b = inputs
        if index == 0:
            return unbroadcast(self(d_out, _swapped(b)), a)
        return unbroadcast(self(_swapped(rows(a)), rows(d_out)), b)


def _swapped(x: LoDTensor) -> LoDTensor:
    return common(TransposeOp, (-1, -2))(x)


class OuterOp(Op):
    """a.T @ b over all rows."""

    is_native = True

    def infer(self, a: LoDTensor, b: LoDTensor) -> Spec:
        if not shapes_agree(a.shape[:-1], b.shape[:-1]):
            raise ValueError(f"OuterOp: shapes {a.shape} and {b.shape} have different rows.")
        return Spec((a.shape[-1], b.shape[-1]), require_floats(self, a, b))

    def forward(self, a: LoDTensor, b: LoDTensor) -> LoDTensor:
        common_lod((a, b), self)
        x, d = products.as_rows(a.data), products.as_rows(b.data)
        if not arrays.are_equal(x, x.shape[0], d.shape[0]):
            raise ValueError(f"OuterOp: shapes {a.shape} and {b.shape} have different rows.")
        return wrap(products.outer(x, d))

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, a: LoDTensor, b: LoDTensor
    ) -> LoDTensor:
        return MatMulOp(True)(b, d_out) if index == 0 else MatMulOp()(a, d_out)


def _multiply_and_sum(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    """A product whose right side differs from row to row, so that there is nothing to pack."""
    if not (a.ndim and b.ndim and agree(a.shape[-1], b.shape[max(b.ndim - 2, 0)])):
        raise ValueError(f"{user_line()}: cannot multiply shape {a.shape} by {b.shape}.")
    if b.ndim == 1:
        return reduce.sum(a * b, -1)
    b = insert_axis(b, -3) if a.ndim > 1 and b.ndim > 2 else b
    return reduce.sum(insert_axis(a, -1) * b, -2)


def _as_vector(x: TensorLike | Transposed) -> TensorLike:
    if isinstance(x, Transposed) or np.ndim(x) != 1:
        raise ValueError(f"{user_line()}: a sub-sequence's transpose multiplies only a vector.")
    return x


def matmul(a: TensorLike | Transposed, b: TensorLike | Transposed) -> LoDTensor:
    """a @ b as in NumPy. A ragged a keeps its LoD.

    >>> matmul(lt.LoDTensor.from_lengths(np.ones((3, 2)), [1, 2]), np.ones((2, 5))).shape
    (2, None, 5)
    """
    if isinstance(a, Transposed):
        return matmul(_as_vector(b), a.matrix)
    if isinstance(b, Transposed):
        return matmul(b.matrix, _as_vector(a))
    a, b = as_floats(a, b)
    if isinstance(b, PerSequence):
        if b.ndim == 1 and a.ndim == 2 and not (isinstance(a, PerSequence) or b.levels):
            return MatMulOp(transposed=True)(b, a)
        return _multiply_and_sum(a, b)
    if b.ndim == 1:
        return drop_axis(MatMulOp()(a, insert_axis(b, -1)), -1)
    if b.ndim == 2 or b.levels:
        return common(MatMulOp)(a, b)
    if isinstance(a, PerSequence) or own_axes(a) < 2:
        return _multiply_and_sum(a, b)
    return common(BatchedMatMulOp)(a, b)


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> LoDTensor:
    """x @ weight.T + bias, for a weight of shape (outputs, inputs) as PyTorch keeps it."""
    operands = as_floats(x, weight) if bias is None else as_floats(x, weight, bias)
    return common(MatMulOp, True)(*operands)
