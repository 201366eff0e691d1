"""Sums and extremes of dense arrays. No result's bits depend on the sizes of the other axes."""

import functools
import math
from collections.abc import Callable

import numpy as np

from lodtensor.jit import native, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import recycling
from lodtensor.jit.cpu.simd import lanes, load, spread, store
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.math import add
from lodtensor.jit.planned import Planned
from lodtensor.jit.planner import StepPlanner

Shape = tuple[int, ...]

NO_PLACE = 2**31 - 1
CHUNK = 1024  # a longer sum is one of partial sums, which keeps it as accurate as NumPy's


@Kernel
def add_columns(run: int, terms: int, x: Array, out: Array) -> None:
    """Add up a chunk of one of the runs of `terms` rows, in the same order at any width."""
    width, (whole, chunk) = x.shape[1], divmod(run, (terms + CHUNK - 1) // CHUNK)
    start = whole * terms + chunk * CHUNK
    stop = min(start + CHUNK, (whole + 1) * terms)
    # Wide rows are read as a few streams; a narrow column's total stays in a register.
    height = 4 if width > 4 * lanes(x) else CHUNK
    for top in range(start, stop, height):
        bottom = min(top + height, stop)
        fours = bottom - (bottom - top) % 4
        for col in range(0, width, lanes(x)):
            n = width - col
            total = spread(x, 0.0) if top == start else load(out, run * width + col, n)
            for row in range(top, fours, 4):
                at = row * width + col
                upper = add(load(x, at, n), load(x, at + width, n))
                lower = add(load(x, at + 2 * width, n), load(x, at + 3 * width, n))
                total = add(total, add(upper, lower))
            for row in range(fours, bottom):
                total = add(total, load(x, row * width + col, n))
            store(out, run * width + col, n, total)


def _column_sums(x: Array, count: int, terms: int) -> Array:
    """One row for each of `count` runs of `terms` rows."""
    chunks = -(-terms // CHUNK)
    out = recycling.empty((count * chunks, x.shape[1]), x.dtype)
    add_columns(len(out), terms, x, out)
    return out if chunks == 1 else _column_sums(out, count, chunks)


def _over_axis_1(kind: str, x: Planned) -> list[Planned]:
    return [_planned(kind, x, (1,))]


def _in_chunks(kind: str, x: Planned) -> list[Planned]:
    """Likewise, but threads can share the axis, and a walk down a column stays in cache."""
    count, terms, *width = x.shape
    size = 32 if width else 128
    chunks = terms // size
    partial = _planned(kind, x[:, : chunks * size].reshape(count, chunks, size, *width), (2,))
    pieces = partial.reshape(count, chunks, *width), x[:, chunks * size :]
    return _over_axis_1(kind, x.planner.concatenate(pieces, 1))


def _planned(kind: str, x: Planned, axes: tuple[int, ...]) -> Planned:
    planner = x.planner
    if kind in ("sum", "prod"):
        return planner.reduce(
            "add" if kind == "sum" else "multiply",
            x if x.dtype.kind == "f" else x.astype(np.int64),
            axes,
        )
    planner.check(sizes.least(*(x.shape[axis] for axis in axes)) - 1, at_least=True)
    extreme = planner.reduce("maximum" if kind.endswith("max") else "minimum", x, axes)
    if not kind.startswith("arg"):
        return extreme
    count, after = x.shape[axes[0]], x.ndim - 1 - axes[0] % x.ndim
    # Positions of 32 bits fill the same lanes as the values. In a step they always suffice.
    if not isinstance(planner, StepPlanner):
        planner.check(NO_PLACE - count, at_least=True)
    places = planner.arange(count).reshape(count, *[1] * after).broadcast(x.shape).astype(np.int32)
    found = planner.array(np.where((x == extreme) | (x != x), places, NO_PLACE))
    return planner.reduce("minimum", found, axes).astype(np.int64)


def _method(x: Array, name: str) -> Callable[..., Array]:
    method: Callable[..., Array] = getattr(x, name)
    return method


@functools.lru_cache(maxsize=1024)
def _runs(shape: Shape, axes: Shape) -> tuple[Shape, Shape] | None:
    """(count, terms), then the width if other axes follow, and the result's shape.

    None unless the axes are neighbours.
    """
    first, last = axes[0] % len(shape), axes[-1] % len(shape) + 1
    if last - first > len(axes):
        return None
    runs = tuple(map(math.prod, (shape[:first], shape[first:last], shape[last:])))
    return runs[: 2 + (last < len(shape))], shape[:first] + (1,) * len(axes) + shape[last:]


def reduce(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduce over some axes, given in order, which stay with size 1."""
    if type(x) is Planned:
        return _planned(kind, x, axes)
    if kind in ("argmax", "argmin"):
        return _method(x, kind)(axes[0], keepdims=True)
    if type(x) is np.ndarray and x.dtype.char in "efd" and x.size and kind != "prod":
        if x.dtype.char == "e":
            return reduce(kind, x.astype(np.float32), axes).astype(x.dtype)
        if (found := _runs(x.shape, axes)) is None:
            return reduce(kind, reduce(kind, x, axes[1:]), axes[:1])
        runs, shape = found
        if kind == "sum" and len(runs) == 3:  # the width may count sequences
            return _column_sums(x.reshape(-1, runs[2]), *runs[:2]).reshape(shape)
        plan = _in_chunks if runs[1] > 4 * CHUNK else _over_axis_1
        return native.run(plan, kind, x.reshape(runs))[0].reshape(shape)
    if kind in ("max", "min"):
        return _method(x, kind)(axes, keepdims=True)
    # CuPy's order of summation follows the layout, so fix that.
    x = x.astype(x.dtype, order="C", copy=False)
    return _method(x, kind)(axes, None if x.dtype.kind == "f" else np.int64, keepdims=True)


def peak(x: Array, axes: tuple[int, ...]) -> Array:
    """The largest float over some axes, which is -inf where they are empty."""
    if type(x) is Planned:
        return x.planner.reduce("maximum", x, axes)
    return reduce("max", x, axes) if x.size else reduce("sum", x, axes) - math.inf
