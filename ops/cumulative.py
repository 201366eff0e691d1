"""Running sums along an axis that is not ragged."""

from lodtensor.core.op import common
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Shape, TensorLike, as_tensor
from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.planner import INT64
from lodtensor.jit.sequence import running
from lodtensor.ops.margins import along, padded
from lodtensor.ops.rowwise import RowWiseOp, row_axis, size_of
from lodtensor.ops.shape import ravel
from lodtensor.ops.values import FLOAT64, as_floats, cast


class CumsumOp(RowWiseOp):
    axis: int
    reverse: bool = False

    is_cheap = False

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, -self.axis)
        return x.shape

    def compute(self, x: Array) -> Array:
        """Each run along the axis is a sequence."""
        count, length = sizes.product(x.shape[: self.axis]), x.shape[self.axis]
        width = sizes.product(x.shape[x.ndim + self.axis + 1 :])
        offsets, out = (
            arrays.count_up(x, count + 1) * length,
            arrays.empty(x, (count * length, width)),
        )
        totals = arrays.empty(x, (count, width), FLOAT64 if x.dtype.kind == "f" else INT64)
        running.cumsum(
            totals.shape[0], offsets, x.reshape(out.shape), int(self.reverse), totals, out
        )
        return out.reshape(x.shape)

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return common(CumsumOp, self.axis, not self.reverse)(d_out)

    def in_step(self, step: Stepping, x: LoDTensor) -> LoDTensor:
        """Sums over spans that double, since those fuse."""
        axis, order = self.axis, -1 if self.reverse else 1
        x = along(x, axis, None, None, order)
        for level in range(max(int(size_of(x, axis)) - 1, 0).bit_length()):
            x = x + padded(along(x, axis, 0, -(2**level)), axis, 2**level, 0)
        return along(x, axis, None, None, order)


def cumsum(x: TensorLike, axis: int | None = None) -> LoDTensor:
    """Each entry plus those before it on an axis, or in all elements. See also `sequence_cumsum`.

    >>> cumsum([[1, 2], [3, 4]], axis=1).data.tolist()
    [[1, 3], [3, 7]]
    """
    x = as_tensor(x)
    x = as_floats(x)[0] if x.dtype.kind == "f" else cast(x, INT64)
    x, axis = (ravel(x), -1) if axis is None else (x, axis)
    return common(CumsumOp, row_axis(x, axis, "cumsum", "sequence_cumsum"))(x)
