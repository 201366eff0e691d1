"""Padding, cropping and sliding windows on dense arrays. In a plan, the sizes stay exact."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar, cast

import numpy as np

from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Dims
from lodtensor.jit.planned import Planned
from lodtensor.jit.sizes import Dim

A = TypeVar("A", bound=Array | Planned)


class Window(NamedTuple):
    """Each field has an entry for every axis along which it slides. The channels come after."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def counts(self, extents: Dims) -> Dims:
        """How many places it has along axes of these sizes."""
        axes = zip(extents, self.spans, self.stride, strict=True)
        return tuple((size - span + step) // step for size, span, step in axes)

    def extents(self, shape: Dims) -> Dims:
        return shape[-1 - len(self.kernel) : -1]


def part(x: Array, axis: int, first: Dim, count: Dim, step: int = 1) -> Array:
    """A slice of a negative axis that is known to lie within it."""
    if type(x) is not Planned:
        key = [slice(None)] * x.ndim
        key[axis] = slice(first, first + count * step, step)
        return x[tuple(key)]
    shape, strides = list(x.shape), list(x.where.strides)
    offset = x.where.offset + first * strides[axis]
    shape[axis], strides[axis] = count, 0 if count == 1 else strides[axis] * step
    view = x.where._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))
    return Planned(x.planner, view)


def framed(x: Array, before: Sequence[int], extents: Dims, fill: float, crops: bool) -> Array:
    """x, moved by `before` along the axes before its last, which get these sizes.

    The rest is `fill`. With `crops`, the caller knows that there is no rest.
    """
    axes = list(zip(range(-1 - len(before), -1), before, extents, strict=True))
    if crops:
        for axis, shift, size in axes:
            x = part(x, axis, -shift, size)
        return x
    inner = out = arrays.empty(x, (*x.shape[: axes[0][0]], *extents, x.shape[-1]))
    for axis, shift, size in axes:
        lead, first = sizes.least(max(shift, 0), size), max(-shift, 0)
        kept = sizes.most(0, sizes.least(x.shape[axis] - first, size - lead))
        if shift >= 0 and sizes.never_negative(size - shift - x.shape[axis]):
            lead, kept = shift, x.shape[axis]  # the very size, so that the copy fuses
        part(inner, axis, 0, lead)[...] = fill
        part(inner, axis, lead + kept, size - lead - kept)[...] = fill
        inner, x = part(inner, axis, lead, kept), part(x, axis, first, kept)
    inner[...] = x
    return out


def padded(x: A, padding: Sequence[tuple[int, int]], fill: float = 0) -> A:
    """More entries before and after the axes before the last, or with negative counts fewer."""
    extents = [n + sum(pair) for n, pair in zip(x.shape[-1 - len(padding) :], padding)]  # noqa: B905
    if planner := arrays.planner_of(x):
        planner.check(sizes.least(*extents), at_least=True)
    crops = max(map(max, padding)) <= 0
    before = [pair[0] for pair in padding]
    return cast(A, framed(cast(Array, x), before, tuple(extents), fill, crops))


def tap_of(x: Array, window: Window, tap: Sequence[int]) -> Array:
    """The entries that one place of the window passes over."""
    counts = window.counts(window.extents(x.shape))
    for at, place in enumerate(tap):
        x = part(x, at - len(tap) - 1, place * window.dilation[at], counts[at], window.stride[at])
    return x


def taps(window: Window) -> list[tuple[int, ...]]:
    return list(itertools.product(*map(range, window.kernel)))


def windows(x: A, window: Window) -> A:
    """(..., *extents, D) -> (..., *counts, *kernel, D). In a plan, that is a view."""
    first = tap_of(cast(Array, x), window, [0] * len(window.kernel))
    shape = *first.shape[:-1], *window.kernel, x.shape[-1]
    if not isinstance(x, Planned):
        pieces = [tap_of(cast(Array, x), window, tap) for tap in taps(window)]
        return cast(A, np.concatenate(pieces, -1).reshape(cast(tuple[int, ...], shape)))
    x.planner.check(sizes.least(*window.extents(first.shape)), at_least=True)
    axes = zip(window.kernel, window.dilation, window.extents(x.where.strides), strict=True)
    within = (0 if count == 1 else step * stride for count, step, stride in axes)
    view = cast(Planned, first).where
    strides = *view.strides[:-1], *within, x.where.strides[-1]
    return cast(A, Planned(x.planner, view._replace(shape=shape, strides=strides)))
