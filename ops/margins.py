"""Padding the axes that are not ragged."""

from collections.abc import Sequence

import numpy as np

from lodtensor.core.shapes import as_size
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Shape, TensorLike, as_tensor
from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array, filled
from lodtensor.jit.sizes import Dim, user_line
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.join import concat, resized
from lodtensor.ops.rowwise import RowWiseOp, own_axes, row_axis, size_of
from lodtensor.ops.values import constant

MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


class MarginOp(RowWiseOp):
    """x, repeated to the shape that `like` would have with this width along the axis."""

    axis: int
    width: Dim

    def shape(self, x: LoDTensor, like: LoDTensor) -> Shape:
        self.require_axes(like, -self.axis)
        return resized(like.shape, self.axis, self.width)

    def compute(self, x: Array, like: Array) -> Array:
        return filled(
            x, (*like.shape[: self.axis], self.width, *like.shape[like.ndim + self.axis + 1 :])
        )

    def reads(self, index: int) -> bool:
        return index == 0

    def in_step(self, step: Stepping, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        return step.wrap(self(step.unwrap(x), step.batch(like)))

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return unbroadcast(d_out, inputs[0])


def along(x: LoDTensor, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> LoDTensor:
    return x[..., start:stop:step, *[slice(None)] * (-axis - 1)]


def _before(x: LoDTensor, axis: int, width: Dim, mode: str) -> LoDTensor:
    """The margin before x, in a mode that repeats its entries."""
    if not sizes.may_hold(size_of(x, axis) - 1, ">="):
        raise ValueError(f"{user_line()}: pad: mode {mode!r} cannot extend the empty {x.shape}.")
    if mode == "edge" or sizes.equal(size_of(x, axis), 1):
        return MarginOp(axis, width)(along(x, axis, 0, 1), x)
    mirrored = along(x, axis, None, None, -1)
    if mode == "reflect":
        period = [along(x, axis, 0, -1), along(mirrored, axis, 0, -1)]
    else:
        period = [x, mirrored] if mode == "symmetric" else [x]
    margin = period[-1] if size_of(period[-1], axis) >= width else concat(period, axis)
    while size_of(margin, axis) < width:
        margin = concat([margin, margin], axis)
    return along(margin, axis, size_of(margin, axis) - width, None)


def padded(
    x: LoDTensor,
    axis: int,
    before: Dim,
    after: Dim,
    mode: str = "constant",
    fills: Sequence[float] = (0, 0),
) -> LoDTensor:
    def margin(width: Dim, side: int) -> list[LoDTensor]:
        if width == 0:
            return []
        if mode == "constant":
            return [MarginOp(axis, width)(constant(fills[side], x.dtype), x)]
        if not side:
            return [_before(x, axis, width, mode)]
        return [
            along(_before(along(x, axis, None, None, -1), axis, width, mode), axis, None, None, -1)
        ]

    return concat([*margin(before, 0), x, *margin(after, 1)], axis)


def _pairs(values: object, x: LoDTensor, name: str) -> list[list[int]]:
    """(before, after) for each of the last axes."""
    given = np.array(values, object)
    count = x.ndim if given.ndim == 2 and len(given) == x.ndim else own_axes(x)
    try:
        return [list(pair) for pair in np.broadcast_to(given, (count, 2))]
    except ValueError:
        raise ValueError(
            f"{user_line()}: pad: {name} is {values}, but must be a number, (before, after), or "
            f"such a pair for each axis of shape {x.shape}."
        ) from None


def pad(
    x: TensorLike,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: float | Sequence[float] | Sequence[Sequence[float]] = 0,
) -> LoDTensor:
    """NumPy's, in the modes "constant", "edge", "reflect", "symmetric" and "wrap".

    Of a ragged tensor, each row is padded.

    >>> pad([1, 2], (2, 1)).data
    array([0, 0, 1, 2, 0])
    """
    x = as_tensor(x)
    if mode not in MODES:
        raise ValueError(f"{user_line()}: pad: mode is {mode!r}, but must be one of {MODES}.")
    widths, fills = _pairs(pad_width, x, "pad_width"), _pairs(constant_values, x, "constant_values")
    for axis, pair in enumerate(widths, -len(widths)):
        before, after = map(as_size, pair)
        if not sizes.may_hold(sizes.least(before, after), ">="):
            raise ValueError(
                f"{user_line()}: pad: pad_width {pad_width} is negative. Slice instead."
            )
        if (before, after) != (0, 0):
            row_axis(x, axis, "pad", "(0, 0) for it, or sequence_concat")
            x = padded(x, axis, before, after, mode, np.array(fills[axis], x.dtype).tolist())
    return x
