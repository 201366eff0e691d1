"""Picking entries along an axis by indices that differ from row to row."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.core.op import common
from lodtensor.core.shapes import as_size, broadcast_size
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Shape, TensorLike, as_tensor
from lodtensor.jit import arrays, picking, sizes, typed
from lodtensor.jit.arrays import Array
from lodtensor.jit.planner import INT64
from lodtensor.jit.sizes import user_line
from lodtensor.ops import reduce
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.elementwise import where
from lodtensor.ops.join import concat, resized
from lodtensor.ops.rowwise import RowWiseOp, own_axes, row_axis, size_of
from lodtensor.ops.shape import insert_axis, ravel, with_axes
from lodtensor.ops.values import arange, cast


class TakeAlongOp(RowWiseOp):
    """NumPy's `take_along_axis`, for int64 indices. The other axes broadcast."""

    axis: int

    is_cheap = False

    def shape(self, x: LoDTensor, indices: LoDTensor) -> Shape:
        longer = max(x.shape, indices.shape, key=len)
        own, other = ((1,) * (len(longer) - y.ndim) + y.shape for y in (x, indices))
        shape = tuple(map(broadcast_size, resized(own, self.axis, 1), other))
        if -1 in shape or -self.axis > min(map(own_axes, (x, indices))) or indices.dtype != INT64:
            raise ValueError(
                f"{user_line()}: take_along_axis: x has shape {x.shape} and indices have "
                f"{indices.shape}, but they must broadcast on all axes other than {self.axis}."
            )
        return shape

    def compute(self, x: Array, indices: Array) -> Array:
        size = x.shape[self.axis]
        if arrays.planner_of(x) is None and (stray := (indices < -size) | (indices >= size)).any():
            raise IndexError(
                f"{user_line()}: index {indices[stray][0]} is out of range for size {size}."
            )
        return picking.take_along(x, indices, self.axis)

    def in_step(self, step: Stepping, x: LoDTensor, indices: LoDTensor) -> LoDTensor:
        return step.wrap(self(step.unwrap(x), step.unwrap(indices)))

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return unbroadcast(common(AddAlongOp, self.axis)(d_out, *inputs), inputs[0])


class AddAlongOp(RowWiseOp):
    """Zeros that are as long as `like` along the axis, with x added at the indices."""

    axis: int

    def shape(self, x: LoDTensor, like: LoDTensor, indices: LoDTensor) -> Shape:
        return resized(x.shape, self.axis, like.shape[self.axis])

    def compute(self, x: Array, like: Array, indices: Array) -> Array:
        return picking.add_along(x, indices, self.axis, like.shape[self.axis])

    def reads(self, index: int) -> bool:
        return index != 1

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return common(TakeAlongOp, self.axis)(d_out, inputs[2])


def _as_indices(values: TensorLike, who: str) -> LoDTensor:
    if (indices := as_tensor(values)).dtype.kind not in "iu":
        raise TypeError(f"{user_line()}: {who} needs integers, not {indices.dtype}. Use .astype.")
    return cast(indices, INT64)


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> LoDTensor:
    """The entries of x at `indices` along an axis. The other axes broadcast.

    >>> take_along_axis([[10, 20], [30, 40]], [[1], [0]]).data.tolist()
    [[20], [30]]
    """
    x, indices = as_tensor(x), _as_indices(indices, "take_along_axis")
    x, axis = (ravel(x), -1) if axis is None else (x, axis)
    if x.ndim != indices.ndim:
        raise ValueError(
            f"{user_line()}: take_along_axis: x has shape {x.shape} and indices have "
            f"{indices.shape}, but both need as many axes. Add one as in indices[..., None]."
        )
    axis = row_axis(x, axis, "take_along_axis", "sequence_slice")
    if x.levels != indices.levels:  # the dense one is the same for all rows
        rank = min(map(own_axes, (x, indices)))
        x, indices = with_axes(x, rank), with_axes(indices, rank)
    return common(TakeAlongOp, axis)(x, indices)


class TopIndicesOp(RowWiseOp):
    """Where the k largest entries of the last axis are."""

    k: int

    is_cheap = False

    def shape(self, x: LoDTensor) -> Shape:
        if not own_axes(x) or self.k < 0 or not sizes.may_hold(size_of(x, -1) - self.k, ">="):
            raise ValueError(
                f"{user_line()}: top_k: k is {self.k}, but must be from 0 to the size of the last "
                f"axis of shape {x.shape}, which cannot be ragged."
            )
        return *x.shape[:-1], self.k

    def dtype(self, x: LoDTensor) -> np.dtype[np.generic]:
        return INT64

    def compute(self, x: Array) -> Array:
        return picking.top_indices(x, self.k)

    def passes_gradient(self, index: int) -> bool:
        return False

    def in_step(self, step: Stepping, x: LoDTensor) -> LoDTensor:
        """One round of reductions for each, since those fuse."""
        self.infer(x)
        places, lowest = arange(size_of(x, -1)), typed.neutral("maximum", x.dtype)
        is_free, found = places >= 0, []
        for _ in range(self.k):
            peak = reduce.amax(where(is_free, x, lowest), -1, keepdims=True)
            is_best = is_free & ((x == peak) | (x != x))
            found.append(reduce.amin(where(is_best, places, size_of(x, -1)), -1, keepdims=True))
            is_free = is_free & (places != found[-1])
        return concat(found) if found else cast(x[..., :0], INT64)


def top_k(x: TensorLike, k: int) -> tuple[LoDTensor, LoDTensor]:
    """The k largest entries of the last axis, largest first, and their indices.

    Of equal entries the first comes first, and NaN counts as the largest.

    >>> [each.data.tolist() for each in top_k([3.0, 9.0, 3.0], 2)]
    [[9.0, 3.0], [1, 0]]
    """
    indices = common(TopIndicesOp, operator.index(k))(x := as_tensor(x))
    return take_along_axis(x, indices), indices


def one_hot(ids: TensorLike, num_classes: int, dtype: DTypeLike = np.float32) -> LoDTensor:
    """A new last axis that is 1 at each id. As in JAX, an id out of range gives zeros."""
    if not sizes.may_hold(count := as_size(num_classes), ">="):
        raise ValueError(f"{user_line()}: one_hot: num_classes is {count}, but cannot be negative.")
    return cast(insert_axis(_as_indices(ids, "one_hot"), -1) == arange(count), dtype)
