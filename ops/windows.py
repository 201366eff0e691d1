"""Padding and sliding windows along the axes before the last, and the pools made of them."""

import math
from typing import cast

import numpy as np

from lodtensor.core.tensor import LoDTensor, Shape
from lodtensor.jit import arrays, padding, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.convolution import Padding
from lodtensor.jit.padding import Window
from lodtensor.jit.plan import Dims
from lodtensor.jit.planned import Planned
from lodtensor.jit.sizes import user_line
from lodtensor.ops import reduce
from lodtensor.ops.index import EVERYTHING, numpy_key
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.shape import ReshapeLikeOp


def padded_shape(shape: Shape, pads: Padding) -> Shape:
    first = len(shape) - 1 - len(pads)
    pairs = zip(shape[first:-1], pads, strict=True)
    extents = [None if n is None or sizes.is_unknown(n) else n + sum(pair) for n, pair in pairs]
    if not all(n is None or sizes.may_hold(n, ">=") for n in extents):
        raise ValueError(f"{user_line()}: padding {pads} takes more than shape {shape} has.")
    return *shape[:first], *extents, shape[-1]


def places_of(window: Window, shape: Shape, who: str) -> Shape:
    """The shape, less its channels, with the number of windows along each axis that they cover."""
    first, counts = len(shape) - 1 - len(window.kernel), []
    for size, *own in zip(shape[first:-1], *window, strict=True):
        single = Window(*[(each,) for each in own])
        counts.append(None if size is None or sizes.is_unknown(size) else single.counts((size,))[0])
    if not all(n is None or sizes.may_hold(n, ">=") for n in counts):
        raise ValueError(
            f"{user_line()}: {who}: the window spans {window.spans}, but x has only "
            f"{shape[first:-1]} there, padding included. Add padding."
        )
    return *shape[:first], *counts


class FrameOp(RowWiseOp):
    """x with a (before, after) of padding along each axis before the last. A negative one crops.

    A second input replaces the counts that come after: the result then has its sizes.
    """

    padding: Padding
    fill: float = 0

    def shape(self, x: LoDTensor, *like: LoDTensor) -> Shape:
        self.require_axes(x, len(self.padding) + 1)
        return like[0].shape if like else padded_shape(x.shape, self.padding)

    def compute(self, x: Array, *like: Array) -> Array:
        if not like:
            return padding.padded(x, self.padding, self.fill)
        before, extents = (
            [pair[0] for pair in self.padding],
            like[0].shape[-1 - len(self.padding) :],
        )
        # The counts that come after are at least the true ones.
        return padding.framed(x, before, extents[:-1], self.fill, max(map(max, self.padding)) <= 0)

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        x, *like = inputs
        return FrameOp(tuple((-a, 1 if like else -b) for a, b in self.padding))(d_out, x)


class WindowsOp(RowWiseOp):
    """(..., *extents, D) -> (..., *places, *kernel, D)."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def window(self) -> Window:
        return Window(self.kernel, self.stride, self.dilation)

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, len(self.kernel) + 1)
        if min(map(min, self.window)) < 1:
            raise ValueError(f"All sizes of a window must be at least 1, but it is {self.window}.")
        return *places_of(self.window, x.shape, "pool"), *self.kernel, x.shape[-1]

    def compute(self, x: Array) -> Array:
        return padding.windows(x, self.window)

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return OverlapOp(*self.window)(d_out, x)


class OverlapOp(RowWiseOp):
    """Zeros in the shape of `like`, with each window added where it lies."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    is_cheap = False

    def shape(self, x: LoDTensor, like: LoDTensor) -> Shape:
        return like.shape

    def compute(self, x: Array, like: Array) -> Array:
        out, window = arrays.zeros(x, like.shape), Window(self.kernel, self.stride, self.dilation)
        for tap in padding.taps(window):
            target, term = padding.tap_of(out, window, tap), x[numpy_key((*tap, EVERYTHING))]
            if isinstance(target, Planned):
                target.planner.copy(term, target, "add")
            else:
                target += term
        return out

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return WindowsOp(self.kernel, self.stride, self.dilation)(d_out)


class InterleaveOp(RowWiseOp):
    """(..., n, s, m, t, D) -> (..., n * s, m * t, D), for any number of such pairs."""

    pairs: int

    def merged(self, shape: Shape) -> Shape:
        first = len(shape) - 1 - 2 * self.pairs
        pairs = zip(shape[first:-1:2], shape[first + 1 :: 2], strict=True)
        extents = (
            None if n is None or step is None or sizes.is_unknown(n) else n * step
            for n, step in pairs
        )
        return *shape[:first], *extents, shape[-1]

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, 2 * self.pairs + 1)
        return self.merged(x.shape)

    def compute(self, x: Array) -> Array:
        return x.reshape(cast(Dims, self.merged(x.shape)))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return ReshapeLikeOp()(d_out, x)


def framed(x: LoDTensor, pads: Padding, fill: float = 0) -> LoDTensor:
    return FrameOp(pads, fill)(x) if any(map(any, pads)) else x


def pool(kind: str, x: LoDTensor, window: Window, pads: Padding) -> LoDTensor:
    """The "max" or the "sum" of each window, for each channel. Padding counts for nothing."""
    fill = 0 if kind == "sum" else -math.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    combine = reduce.sum if kind == "sum" else reduce.amax
    return combine(WindowsOp(*window)(framed(x, pads, fill)), range(-1 - len(pads), -1))
