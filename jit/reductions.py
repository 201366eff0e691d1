"""Sums and extremes of dense arrays. No result's bits depend on the sizes of the other axes."""

import math
from collections.abc import Callable

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.simd import lanes, load, spread, store
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.math import add
from lodtensor.jit.planned import Planned
from lodtensor.jit.sequence import pool

CHUNK = 1024  # a longer sum is one of partial sums, which keeps it as accurate as NumPy's


@Kernel
def add_columns(run: int, offsets: Array, x: Array, out: Array) -> None:
    """Add up a run of rows four at a time. Unlike a pool's, the order is the same at any width."""
    width, start, stop = x.shape[1], offsets[run], offsets[run + 1]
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


def _in_chunks(kind: str, x: Array, count: int, terms: int, is_last: bool) -> Array:
    """Reduce each of `count` runs of `terms` rows to one row."""
    offsets = np.arange(0, len(x) + 1, terms)
    if terms > CHUNK:
        offsets = np.append(offsets[:-1, None] + np.arange(0, terms, CHUNK), len(x))
    out = np.empty((len(offsets) - 1, x.shape[1]), x.dtype)
    if kind == "sum" and not is_last:  # the width may count sequences
        add_columns(len(out), offsets, x, out)
    else:
        pool.FOLDS[kind](len(out), offsets, x, 0.0, out)
    return out if terms <= CHUNK else _in_chunks(kind, out, count, len(out) // count, is_last)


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
    places = planner.arange(count).reshape(count, *[1] * after)
    found = planner.array(np.where((x == extreme) | (x != x), places, 2**62))
    return planner.reduce("minimum", found, axes)


def _method(x: Array, name: str) -> Callable[..., Array]:
    method: Callable[..., Array] = getattr(x, name)
    return method


def reduce(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduce over some axes, given in order, which stay with size 1."""
    if type(x) is Planned:
        return _planned(kind, x, axes)
    if kind.startswith("arg"):
        return _method(x, kind)(axes[0], keepdims=True)
    if type(x) is np.ndarray and x.dtype.char in "efd" and x.size and kind in pool.FOLDS:
        if x.dtype.char == "e":
            return reduce(kind, x.astype(np.float32), axes).astype(x.dtype)
        first, last = axes[0] % x.ndim, axes[-1] % x.ndim + 1
        if last - first > len(axes):
            return reduce(kind, reduce(kind, x, axes[1:]), axes[:1])
        count, terms = math.prod(x.shape[:first]), math.prod(x.shape[first:last])
        out = _in_chunks(kind, x.reshape(count * terms, -1), count, terms, last == x.ndim)
        return out.reshape(x.shape[:first] + (1,) * len(axes) + x.shape[last:])
    if kind in ("max", "min"):
        return _method(x, kind)(axes, keepdims=True)
    # CuPy's order of summation follows the layout, so fix that.
    x = x.astype(x.dtype, order="C", copy=False)
    return _method(x, kind)(axes, None if x.dtype.kind == "f" else np.int64, keepdims=True)
