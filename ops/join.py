"""Joining and splitting along an axis of the rows."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from lodtensor.core.op import Op, common
from lodtensor.core.shapes import agree, as_size, has_sizes, shapes_agree
from lodtensor.core.tensor import LoDTensor, Shape, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays, native
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Dims
from lodtensor.jit.planned import Planned
from lodtensor.jit.sizes import Dim, is_static, is_unknown, least, may_hold, user_line
from lodtensor.ops.rowwise import RowWiseOp, own_axes, row_axis
from lodtensor.ops.shape import insert_axis
from lodtensor.ops.values import promoted, zeros_like

MOST_PLANNED = 4  # pieces of an eager join, since each number of them needs a plan of its own


def resized(shape: Shape, axis: int, size: Dim | None) -> Shape:
    return *shape[:axis], size, *shape[len(shape) + axis + 1 :]


def _is_plain(x: Array) -> bool:
    return type(x) is np.ndarray and x.dtype.char in "fd" and x.flags.c_contiguous


def _joined(axis: int, *arrays: Planned) -> list[Planned]:
    return [arrays[0].planner.concatenate(arrays, axis)]


class ConcatOp(RowWiseOp):
    axis: int = -1

    only_moves = True

    def shape(self, *inputs: LoDTensor) -> Shape:
        first = inputs[0]
        self.require_axes(first, -self.axis)
        for each in inputs:
            others = resized(each.shape, self.axis, 0), resized(first.shape, self.axis, 0)
            if (each.levels, each.ndim) != (first.levels, first.ndim) or not shapes_agree(*others):
                raise ValueError(
                    f"{user_line()}: concat: shapes {first.shape} and {each.shape} must agree "
                    f"except on axis {self.axis}, and ragged operands must have the same LoD."
                )
        pieces = tuple([each.shape[self.axis] for each in inputs])
        return resized(first.shape, self.axis, sum(pieces) if has_sizes(pieces) else None)

    def dtype(self, *inputs: LoDTensor) -> np.dtype:
        return np.result_type(*[each.dtype for each in inputs])

    def compute(self, *arrays: Array) -> Array:
        if len(arrays) <= MOST_PLANNED and all(map(_is_plain, arrays)):
            return native.run(_joined, self.axis, *arrays)[0]
        return np.concatenate(arrays, self.axis)

    def gradients(
        self, wanted: Sequence[bool], d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> Sequence[LoDTensor | None]:
        pieces = tuple(each.shape[self.axis] for each in inputs)
        if not (has_sizes(pieces) and is_static(pieces)):
            return SplitOp((), self.axis)(d_out, *inputs)
        return SplitOp(pieces, self.axis)(d_out)


class SplitOp(Op):
    """Pieces of the given sizes along an axis, or else of the sizes of the other inputs."""

    sizes: Dims
    axis: int = -1

    is_native, is_cheap, lower_positions = True, True, Op.lower
    only_moves = True

    def infer(self, x: LoDTensor, *likes: LoDTensor) -> list[Spec]:
        sizes: Shape = self.sizes or tuple([like.shape[self.axis] for like in likes])
        total = x.shape[self.axis] if 0 < -self.axis <= own_axes(x) else -1
        if has_sizes(sizes) and not (agree(sum(sizes), total) and may_hold(least(*sizes), ">=")):
            raise ValueError(
                f"{user_line()}: split: axis {self.axis} of shape {x.shape} cannot be cut into "
                f"pieces of sizes {list(sizes)}."
            )
        return [x.spec._replace(shape=resized(x.shape, self.axis, size)) for size in sizes]

    def forward(self, x: LoDTensor, *likes: LoDTensor) -> list[LoDTensor]:
        sizes = self.sizes or [like.data.shape[self.axis] for like in likes]
        if not arrays.are_equal(x.data, sum(sizes), x.data.shape[self.axis]):
            raise ValueError(f"split: shape {x.shape} cannot be cut into sizes {list(sizes)}.")
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        after = (slice(None),) * (-self.axis - 1)
        # NumPy's stubs cannot follow a starred key.
        return [wrap(x.data[..., start:stop, *after], x.lod) for start, stop in bounds]  # type: ignore[arg-type]

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: list[LoDTensor | None], out: list[LoDTensor], *inputs: LoDTensor
    ) -> LoDTensor:
        pieces = [zeros_like(y) if d is None else d for d, y in zip(d_out, out, strict=True)]
        return ConcatOp(self.axis)(*pieces)


def concat(tensors: Iterable[TensorLike], axis: int = -1) -> LoDTensor:
    """Join tensors along an axis that is not ragged, by default the last.

    >>> concat([np.zeros((2, 3)), np.ones((2, 1))]).shape
    (2, 4)
    """
    parts = promoted(*_at_least_one(tensors, "concat"))
    axis = row_axis(parts[0], axis, "concat", "sequence_concat")
    return common(ConcatOp, axis)(*parts) if len(parts) > 1 else parts[0]


def stack(tensors: Iterable[TensorLike], axis: int = 0) -> LoDTensor:
    """Join tensors of one shape along a new axis."""
    parts = promoted(*_at_least_one(tensors, "stack"))
    rank = parts[0].ndim + 1
    if not -rank <= axis < rank or rank - axis % rank > own_axes(parts[0]) + 1:
        raise ValueError(f"stack: a new axis cannot go at {axis} in shape {parts[0].shape}.")
    axis = axis % rank - rank
    parts = [insert_axis(part, axis) for part in parts]
    return concat(parts, axis) if parts[1:] else parts[0]


def _at_least_one(tensors: Iterable[TensorLike], who: str) -> list[TensorLike]:
    if not (parts := list(tensors)):
        raise ValueError(f"{who} needs at least one tensor.")
    return parts


def split(x: TensorLike, pieces: int | Sequence[Dim], axis: int = -1) -> list[LoDTensor]:
    """Cut an axis, by default the last, into a number of equal pieces or into given sizes.

    >>> [piece.shape for piece in split(np.zeros((5, 6)), [4, 2])]
    [(5, 4), (5, 2)]
    """
    x = as_tensor(x)
    axis = row_axis(x, axis, "split", "sequence_slice, or index the batch")
    if isinstance(pieces, Sequence):
        return SplitOp(tuple(map(as_size, pieces)), axis)(x)
    size = x.shape[axis]
    if size is None or is_unknown(size) or pieces < 1 or not agree(size % pieces, 0):
        raise ValueError(
            f"{user_line()}: split: axis {axis} of shape {x.shape} does not divide into {pieces} "
            "equal pieces. Pass a list of sizes."
        )
    return SplitOp((size // int(pieces),) * pieces, axis)(x)
