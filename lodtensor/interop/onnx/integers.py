"""ONNX's arithmetic on integers, which is exact, keeps its dtype and rounds towards zero."""

import numpy as np

from lodtensor.core.shapes import agree
from lodtensor.core.tensor import LoDTensor, Shape
from lodtensor.interop.onnx.shapes import axes_of, broadcast_shapes, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.planned import Planned
from lodtensor.jit.sizes import product
from lodtensor.ops import elementwise, reduce
from lodtensor.ops.elementwise import where
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.values import cast


class IntegerMatMulOp(RowWiseOp):
    """NumPy's a @ b."""

    def shape(self, a: LoDTensor, b: LoDTensor) -> Shape:
        if not (a.ndim and b.ndim and agree(a.shape[-1], b.shape[max(b.ndim - 2, 0)])):
            raise ValueError(f"cannot multiply shape {a.shape} by {b.shape}.")
        batch = broadcast_shapes(sizes(a)[:-2], sizes(b)[:-2])
        return *batch, *a.shape[-2:-1], *b.shape[1:][-1:]

    def dtype(self, a: LoDTensor, b: LoDTensor) -> np.dtype:
        return np.result_type(a.dtype, b.dtype)

    def compute(self, a: Array, b: Array) -> Array:
        if type(a) is not Planned:
            return a @ b
        if b.ndim > 1:
            a, b = a[..., None], b[..., None, :, :] if a.ndim > 1 else b
        terms = a * b
        total: Array = terms.sum(terms.ndim - min(b.ndim, 2))
        return total


def divide(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    floor = a // b
    return floor + ((floor < 0) & (a % b != 0))


def modulo(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    """The remainder of `divide`, which has the sign of a."""
    rest = a % b
    return where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def power(base: LoDTensor, exponent: LoDTensor) -> LoDTensor:
    """The exponent may be real. Only a fraction goes through floats."""
    is_whole = exponent % 1 == 0
    count = cast(where(is_whole, abs(exponent), 0), np.int64)
    exact = elementwise.power(cast(base, np.int64), count)
    result = where((exponent < 0) & (abs(base) != 1), 0, exact)
    if exponent.dtype.kind == "f":
        real = elementwise.power(cast(base, np.float64), where(is_whole, 0, exponent))
        result = where(is_whole, result, cast(real, np.int64))
    return cast(result, base.dtype)


def mean(x: LoDTensor, axes: list[int] | None, keepdims: bool) -> LoDTensor:
    """Quotients and remainders are added up apart, so that no total overflows."""
    shape = sizes(x)
    count = product([shape[axis] for axis in axes_of(axes, x.ndim)] if axes else shape)
    rest = reduce.sum(x % count, axes, keepdims)
    floor = cast(reduce.sum(x // count, axes, keepdims) + rest // count, x.dtype)
    return floor + ((floor < 0) & (rest % count != 0))
