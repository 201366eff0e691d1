"""The diagonals of matrices."""

from numpy.typing import DTypeLike

from lodtensor.core.shapes import as_size
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.jit import sizes
from lodtensor.jit.sizes import Dim, user_line
from lodtensor.ops import reduce
from lodtensor.ops.elementwise import where
from lodtensor.ops.margins import padded
from lodtensor.ops.rowwise import own_axes, row_axis, size_of
from lodtensor.ops.shape import ReshapeOp, insert_axis, transpose
from lodtensor.ops.values import arange, cast, constant, float_type


def diagonal(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> LoDTensor:
    """The entries whose index on `axis2` is `offset` more than on `axis1`, as the last axis."""
    x = as_tensor(x)
    pair = [row_axis(x, axis, "diagonal", "axis1=-2, axis2=-1") + x.ndim for axis in (axis1, axis2)]
    if pair[0] == pair[1]:
        raise ValueError(f"{user_line()}: diagonal: axis1 and axis2 are both {pair[0]}.")
    x = transpose(x, [axis for axis in range(x.ndim) if axis not in pair] + pair)
    x = x[..., max(-offset, 0) :, max(offset, 0) :] if offset else x
    count = int(sizes.least(size_of(x, -2), size_of(x, -1)))
    return ReshapeOp(2, (count * count,))(x[..., :count, :count])[..., :: count + 1]


def trace(x: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> LoDTensor:
    """The sum of a `diagonal`."""
    return reduce.sum(diagonal(x, offset, axis1, axis2), -1)


def diag(x: TensorLike, k: int = 0) -> LoDTensor:
    """A matrix with the vector x on diagonal k, or that diagonal of the matrix x.

    Of a ragged tensor, each row is taken in this way.

    >>> diag([1, 2]).data
    array([[1, 0],
           [0, 2]])
    """
    x = as_tensor(x)
    if own_axes(x) == 2:
        return diagonal(x, k, -2, -1)
    if own_axes(x) != 1:
        raise ValueError(
            f"{user_line()}: diag needs a vector or a matrix, but got shape {x.shape}. For a stack "
            "of matrices, use lt.diagonal."
        )
    x = padded(x, -1, 0, abs(k))
    values = insert_axis(x, -1 if k > 0 else -2)
    return where(eye(size_of(x, -1), k=k, dtype=bool), values, constant(0, x.dtype))


def eye(n: Dim, m: Dim | None = None, k: int = 0, dtype: DTypeLike | None = None) -> LoDTensor:
    """An (n, m) matrix with ones on diagonal k. In a step, its dtype defaults to the step's."""
    flags = insert_axis(arange(as_size(n)), -1) + k == arange(as_size(n if m is None else m))
    return cast(flags, float_type() if dtype is None else dtype)
