"""ONNX's arithmetic on integers, which is exact, keeps its dtype and rounds towards zero."""

import math
from typing import Any

import numpy as np

from lodtensor.core.tensor import LoDTensor, Shape
from lodtensor.interop.onnx.shapes import axes_of, sizes
from lodtensor.jit.arrays import Array
from lodtensor.ops import elementwise, reduce
from lodtensor.ops.elementwise import where
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.values import cast


class IntegerMatMulOp(RowWiseOp):
    """NumPy's a @ b."""

    def shape(self, a: LoDTensor, b: LoDTensor) -> Shape:
        if not (a.ndim and b.ndim and a.shape[-1] == b.shape[max(b.ndim - 2, 0)]):
            raise ValueError(f"cannot multiply shape {a.shape} by {b.shape}.")
        batch = np.broadcast_shapes(sizes(a)[:-2], sizes(b)[:-2])
        return *batch, *a.shape[-2:-1], *b.shape[1:][-1:]

    def dtype(self, a: LoDTensor, b: LoDTensor) -> np.dtype[Any]:
        return np.result_type(a.dtype, b.dtype)

    def compute(self, a: Array, b: Array) -> Array:
        return a @ b


def divide(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    floor = a // b
    return floor + ((floor < 0) & (a % b != 0))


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
    count = math.prod([shape[axis] for axis in axes_of(axes, x.ndim)] if axes else shape)
    rest = reduce.sum(x % count, axes, keepdims)
    floor = cast(reduce.sum(x // count, axes, keepdims) + rest // count, x.dtype)
    return floor + ((floor < 0) & (rest % count != 0))
