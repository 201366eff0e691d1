"""Reshaping and transposing."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from lodtensor.core.op import common
from lodtensor.core.shapes import agree, as_size, has_sizes
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, Shape, TensorLike, as_tensor
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Dims
from lodtensor.jit.sizes import Dim, equal, is_unknown, least, may_hold, product, settled, user_line
from lodtensor.ops.rowwise import RowWiseOp, from_end, own_axes, row_axis, size_of
from lodtensor.ops.values import Mixed


class ReshapeOp(RowWiseOp):
    """Replace the last `axes` axes by `sizes`, of which one may be -1."""

    axes: int
    sizes: Dims

    only_moves = True

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, self.axes)
        return self.reshaped(x.shape)

    def reshaped(self, shape: Shape) -> Shape:
        kept, old = shape[: len(shape) - self.axes], shape[len(shape) - self.axes :]
        if not has_sizes(old) or any(map(is_unknown, old)):
            return *kept, *(None if size == -1 else size for size in self.sizes)
        total, known = product(old), product(size for size in self.sizes if size != -1)
        new = tuple(
            settled(total) // (1 if known == 0 else settled(known)) if size == -1 else size
            for size in self.sizes
        )
        is_sound = self.sizes.count(-1) < 2 and may_hold(least(0, *new), ">=")
        if not (is_sound and agree(product(new), total)):
            raise ValueError(f"reshape: {old} of shape {shape} cannot become {self.sizes}.")
        return *kept, *new

    def compute(self, x: Array) -> Array:
        kept = x.shape[: x.ndim - self.axes]
        if -1 not in self.sizes:
            return x.reshape(kept + self.sizes)
        known = product(size for size in self.sizes if size != -1)
        rest = product(x.shape[len(kept) :]) // (1 if known == 0 else known)
        return x.reshape(kept + tuple([rest if size == -1 else size for size in self.sizes]))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        if (sizes := last_sizes(x, self.axes)).count(-1) > 1:
            return ReshapeLikeOp()(d_out, x)
        return common(ReshapeOp, len(self.sizes), sizes)(d_out)


class ReshapeLikeOp(RowWiseOp):
    """x in the shape of `like`, for a trace that knows too few of its sizes."""

    def shape(self, x: LoDTensor, like: LoDTensor) -> Shape:
        return like.shape

    def compute(self, x: Array, like: Array) -> Array:
        return x.reshape(like.shape)

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor, like: LoDTensor
    ) -> LoDTensor:
        return self(d_out, x)


class TransposeOp(RowWiseOp):
    """Reorder the last axes; `order` holds negative axes."""

    order: tuple[int, ...]

    only_moves = True

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, len(self.order))
        if sorted(self.order) != list(range(-len(self.order), 0)):
            raise ValueError(f"transpose: the axes of shape {x.shape} must each appear once.")
        return tuple(x.shape[axis] for axis in self.all_axes(x.ndim))

    def all_axes(self, rank: int) -> tuple[int, ...]:
        return *range(rank - len(self.order)), *self.order

    def compute(self, x: Array) -> Array:
        return x.transpose(self.all_axes(x.ndim))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        inverse = tuple((np.argsort(self.order) - len(self.order)).tolist())
        return TransposeOp(inverse)(d_out)


def last_sizes(x: LoDTensor, axes: int) -> Dims:
    """The sizes of the last axes, with -1 for an unknown one."""
    shape = x.shape
    return tuple([-1 if n is None or is_unknown(n) else n for n in shape[len(shape) - axes :]])


def insert_axis(x: LoDTensor, axis: int) -> LoDTensor:
    """x with a new axis of size 1, which ends up at the negative index `axis`."""
    return common(ReshapeOp, -axis - 1, (1, *last_sizes(x, -axis - 1)))(x)


def drop_axis(x: LoDTensor, *axes: int) -> LoDTensor:
    """x without its axes of size 1 at these negative indices, which are in order."""
    sizes = enumerate(last_sizes(x, -axes[0]), axes[0])
    return common(ReshapeOp, -axes[0], tuple([n for axis, n in sizes if axis not in axes]))(x)


def with_axes(x: LoDTensor, rank: int) -> LoDTensor:
    """x with leading axes of size 1 added or dropped, so that it has `rank` of its own."""
    own = own_axes(x)
    sizes = (1,) * (rank - own) + last_sizes(x, min(own, rank))
    return x if own == rank else ReshapeOp(own, sizes)(x)


def _are_telling(sizes: Sequence[Dim | None]) -> bool:
    """Whether any size that is left open surely follows from the others."""
    is_open = any(size in (-1, None) or is_unknown(size) for size in sizes)
    return not is_open or all(type(size) is int and size != 0 for size in sizes)


def reshape(x: TensorLike, *shape: Dim | Sequence[Dim | None] | None) -> LoDTensor:
    """Reshape a dense tensor, or each row of a ragged one. One size may be -1.

    >>> reshape(lt.LoDTensor.from_lengths(np.zeros((5, 6)), [2, 3]), (2, -1)).shape
    (2, None, 2, 3)
    """
    x = as_tensor(x)
    sizes: Mixed = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
    if x.levels and None in sizes:  # the whole shape, as x.shape writes it
        sizes = sizes[x.ndim - own_axes(x) :]
    elif isinstance(x, PerSequence) and x.levels == 1 and tuple(sizes[:1]) == (-1,) and sizes[1:]:
        # In a step, a sub-sequence reads as an array, whose -1 then stands for its length.
        is_whole_row = has_sizes(row := x.row_shape) and product(sizes[1:]) == product(row)
        sizes = sizes[1:] if is_whole_row else sizes
    sizes, axes = [n if n is None or is_unknown(n) else as_size(n) for n in sizes], own_axes(x)
    # First axes that stay as they are may be empty or unknown, so they are left out of the count.
    while axes and sizes[1:] and sizes[0] == x.shape[-axes] and not _are_telling(sizes):
        sizes, axes = sizes[1:], axes - 1
    sizes = tuple(-1 if size is None or is_unknown(size) else size for size in sizes)
    if sizes.count(-1) > 1:
        raise ValueError(f"{user_line()}: reshape: only one of the sizes {shape} may be unknown.")
    return ReshapeOp(axes, sizes)(x)


class Transposed(NamedTuple):
    """The transpose of a step's (S, D) sub-sequence, which exists only to be multiplied."""

    matrix: LoDTensor

    def __matmul__(self, other: TensorLike) -> LoDTensor:
        return as_tensor(other).__rmatmul__(self)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> LoDTensor:
    """Reorder the axes, by default reversing them. Of a ragged tensor, only the row's can move."""
    x = as_tensor(x)
    if axes is None and isinstance(x, PerSequence) and x.levels == 1 and x.ndim == 2:
        return cast(LoDTensor, Transposed(x))  # to its one use, a product, it is a tensor
    axes = list(range(x.ndim)[::-1] if axes is None else axes)
    if len(axes) != x.ndim:
        raise ValueError(f"transpose: shape {x.shape} needs {x.ndim} axes, but got {axes}.")
    staying = next((at for at, axis in enumerate(axes) if axis % x.ndim != at), x.ndim)
    order = tuple(row_axis(x, axis, "transpose", "sequence_pad first") for axis in axes[staying:])
    return TransposeOp(order)(x) if order else x


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> LoDTensor:
    """Exchange two axes that are not ragged."""
    x = as_tensor(x)
    order, (a, b) = list(range(x.ndim)), (from_end(x, at, "swapaxes") for at in (axis1, axis2))
    order[a], order[b] = order[b], order[a]
    return transpose(x, order)


def squeeze(x: TensorLike, axis: int | Sequence[int] | None = None) -> LoDTensor:
    """Drop some axes of size 1, by default all that are not ragged."""
    x = as_tensor(x)
    if axis is None:
        axes = [at for at in range(-own_axes(x), 0) if equal(size_of(x, at), 1)]
    else:
        chosen = axis if isinstance(axis, Sequence) else [axis]
        axes = sorted({row_axis(x, each, "squeeze", "sequence_pool") for each in chosen})
    if not all(agree(x.shape[at], 1) for at in axes):
        raise ValueError(
            f"{user_line()}: squeeze: axis {axis} of shape {x.shape} is not of size 1."
        )
    return drop_axis(x, *axes) if axes else x


def ravel(x: LoDTensor) -> LoDTensor:
    """All elements on one axis, whatever their sequence."""
    return reshape(x.rows() if x.levels else x, -1)
