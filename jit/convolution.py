"""Convolutions on whole arrays, channels last: a product or stage that reads windows in place.

`picks`, where given, is a table of rows: x is then (rows, D), and a window starts at each of them.
"""

import math
from typing import NamedTuple, cast

from lodtensor.jit import arrays, native, products, sizes, views
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.outer import outer
from lodtensor.jit.padding import A, Window, padded, windows
from lodtensor.jit.plan import (
    LIVE,
    Buffer,
    Compute,
    Convolution,
    Dims,
    Fold,
    Load,
    Statement,
    Store,
    View,
)
from lodtensor.jit.planned import CannotLower, Planned
from lodtensor.jit.planner import INT64, broadcast_shape

Padding = tuple[tuple[int, int], ...]


class Geometry(NamedTuple):
    """The weight is (*kernel, depth, groups * width)."""

    window: Window
    groups: int
    depth: int
    width: int

    @property
    def is_depthwise(self) -> bool:
        return self.depth == 1 and (self.groups > 1 or self.width == 1)

    @property
    def terms(self) -> int:
        """In the sum of each result."""
        return math.prod(self.window.kernel) * self.depth


def _by_group(g: Geometry, x: A) -> A:
    """(..., groups, *kernel, depth): the windows of each group's channels."""
    y, rows = cast(Array, windows(x, g.window)), x.ndim - 1
    y = y.reshape(*y.shape[:-1], g.groups, g.depth)
    return cast(A, y.transpose((*range(rows), y.ndim - 2, *range(rows, y.ndim - 2), y.ndim - 1)))


def _in_memory(g: Geometry, padding: Padding, x: Planned) -> Planned:
    x.planner.check(x.shape[-1] - g.groups * g.depth)
    x = padded(x, padding)
    x = Planned(x.planner, x.where._replace(shape=(*x.shape[:-1], g.groups * g.depth)))
    return x.planner.with_rows(x)


def _sum_of_products(
    x: Planned, other: Planned, reduced: range, picks: Planned | None, out: Planned
) -> None:
    """The sum of x * other over some axes, which `out` has with size 1. `picks` index axis 0."""
    statements: list[Statement] = []
    if picks is not None:
        offsets = x.planner.map("multiply", picks, x.where.strides[0])
        x, offsets = _first_of(x, 1), offsets.reshape(picks.size, *[1] * (x.ndim - 1))
    shape = broadcast_shape([x.shape, other.shape, *([] if picks is None else [offsets.shape])])
    if picks is not None:
        statements.append(Load(offsets.broadcast(shape).where))
    other = other.copy() if other.where.buffer.is_virtual else other
    at = len(statements)
    statements += [Load(x.broadcast(shape).where, 0 if at else None)]
    statements += [Load(other.broadcast(shape).where), Compute("multiply", (at, at + 1), x.dtype)]
    total = views.broadcast(out.where, shape)
    is_sum = any(shape[axis] != 1 for axis in reduced)
    last = Fold(total, at + 2, "add") if is_sum else Store(total, at + 2)
    x.planner.nest(shape, [*statements, last], reduced)


def _first_of(x: Planned, axes: int) -> Planned:
    """The first entry along some leading axes, which is not read unless there is one."""
    shape, strides = (1,) * axes + x.shape[axes:], (0,) * axes + x.where.strides[axes:]
    return Planned(x.planner, x.where._replace(shape=shape, strides=strides))


def _channels_last(g: Geometry, x: Planned) -> Planned:
    """(..., groups * width) -> (..., width, groups), so that the lanes run along the groups."""
    return x.reshape(*x.shape[:-1], g.groups, g.width).transpose((*range(x.ndim - 1), -1, -2))


def _with_taps(g: Geometry, x: Planned) -> Planned:
    """The rows of a depthwise result, with axes of size 1 where the windows have the kernel's."""
    return _channels_last(g, x[..., *[None] * len(g.window.kernel), :])


def _as_rows(x: Planned, axes: int) -> View:
    """The view with exactly `Convolution.ROW_AXES` in place of its first axes."""
    kept = [axis for axis in range(axes) if axis == 0 or x.shape[axis] != 1]
    if (missing := Convolution.ROW_AXES - len(kept)) < 0:
        raise CannotLower("it convolves an array of too many axes")
    view = views.with_axes(x.where, [*kept, *range(axes, x.ndim)])
    shape, strides = view.shape, view.strides
    return view._replace(
        shape=(*shape[:1], *[1] * missing, *shape[1:]),
        strides=(*strides[:1], *[0] * missing, *strides[1:]),
    )


def _convolved(
    setting: tuple[Geometry, Padding, bool], x: Planned, *given: Planned
) -> list[Planned]:
    (g, padding, has_picks), planner = setting, x.planner
    picks, (weights, *bias) = given[0] if has_picks else None, given[has_picks:]
    batch = x.shape[: -1 - len(padding)]
    if batch[:1] != (LIVE,):
        x = x.reshape(sizes.product(batch), *x.shape[len(batch) :])
    x = _in_memory(g, padding, x)
    x = x if picks is None else x[0]
    counts = g.window.counts(g.window.extents(x.shape)) if picks is None else picks.shape
    rows: Dims = *x.shape[: -1 - len(padding)], *counts
    out = planner.empty((*rows, g.groups * g.width), x.dtype)
    if g.is_depthwise:
        taps = range(len(rows), len(rows) + len(padding))
        factors = windows(x, g.window)[..., None, :], _channels_last(g, weights)[..., 0, :, :]
        _sum_of_products(*factors, taps, picks, _with_taps(g, out))
        out = planner.map("add", out, bias[0]) if bias else out
    else:
        shape = *rows, g.groups, g.width
        starts = [planner.with_rows(b).reshape(g.groups, g.width).broadcast(shape) for b in bias]
        own, terms, *start = (
            _as_rows(each, len(rows)) for each in (out.reshape(shape), _by_group(g, x), *starts)
        )
        packed = weights.contiguous().reshape(g.groups, weights.size // g.groups).where
        table = None if picks is None else picks.contiguous().where
        planner.emit(Convolution(own, terms, packed, start[0] if start else None, table))
    return [out.reshape(*batch, *counts, g.groups * g.width)]


def _unfolded(g: Geometry, padding: Padding, x: Array, picks: Array | None) -> tuple[Array, Dims]:
    """For cuBLAS, a copy of the windows as (groups, rows, terms), and the shape of the rows."""
    x = _by_group(g, padded(x, padding))
    x = x if picks is None else arrays.take_rows(x, picks)
    rows = x.shape[: -2 - len(padding)]
    return x.reshape(sizes.product(rows), g.groups, g.terms).transpose((1, 0, 2)), rows


def convolve(
    g: Geometry, padding: Padding, x: Array, picks: Array | None, weights: Array, *bias: Array
) -> Array:
    """The weights are a packed matrix for each group, unless the convolution is depthwise."""
    if not arrays.on_gpu(x):
        table = [] if picks is None else [picks]
        return native.run(_convolved, (g, padding, bool(table)), x, *table, weights, *bias)[0]
    x, rows = _unfolded(g, padding, x, picks)
    if g.is_depthwise:
        weights = weights.reshape(g.terms, g.groups, g.width).transpose((1, 0, 2))
    out = products.multiply(x, weights.reshape(g.groups, g.terms, weights.shape[-1]), g.width)
    out = out.transpose((1, 0, 2)).reshape(*rows, g.groups * g.width)
    return out + bias[0] if bias else out


def _correlated(
    setting: tuple[Geometry, Padding], x: Planned, d: Planned, picks: Planned | None = None
) -> list[Planned]:
    (g, padding), planner = setting, x.planner
    x, rows = _in_memory(g, padding, x).contiguous(), d.ndim - 1
    shape = *g.window.kernel, g.depth, g.groups * g.width
    if g.is_depthwise:
        out = planner.empty(shape, x.dtype)
        total = _channels_last(g, out)[*[None] * rows, ..., 0, :, :]
        terms = windows(x, g.window)[..., None, :]
        _sum_of_products(terms, _with_taps(g, d), range(rows), picks, total)
        return [out]
    # The windows of an array of indices say where those of x lie.
    indices = Planned(planner, views.dense(Buffer(INT64, x.size, counts=True), x.shape))
    places = _by_group(g, indices)
    runs = views.runs_of(views.with_axes(places.where, range(rows + 1, places.ndim)))
    is_adjacent = runs[-1][1] == 1
    run, runs = (runs[-1][0], runs[:-1]) if is_adjacent else (1, runs)
    counts, steps = zip(*runs, (1, 0), strict=True)
    jumps = Planned(planner, places.where._replace(shape=counts, strides=steps)).copy().ravel()
    if picks is None:
        starts = Planned(planner, views.with_axes(places.where, range(rows))).copy().ravel()
    else:
        starts = planner.map("multiply", picks, x.shape[-1])
    d = d.reshape(sizes.product(d.shape[:-1]), g.groups, g.width)
    planner.check(d.shape[0] - starts.size)
    pieces: list[Planned] = []
    for group in range(g.groups):
        table = starts, jumps + group * g.depth if group else jumps, run
        pieces.append(planner.array(outer(x.reshape(x.size, 1), d[:, group], table)))
    return [(planner.concatenate(pieces, 1) if pieces[1:] else pieces[0]).reshape(shape)]


def correlate(g: Geometry, padding: Padding, x: Array, picks: Array | None, d: Array) -> Array:
    """The gradient of the weight, given `d`, that of the result."""
    if not arrays.on_gpu(x):
        return native.run(_correlated, (g, padding), x, d, *([] if picks is None else [picks]))[0]
    x, _ = _unfolded(g, padding, x, picks)
    d = d.reshape(x.shape[1], g.groups, g.width).transpose((1, 0, 2))
    out = products.multiply(products.swapped(x), d, g.width).transpose((1, 0, 2))
    return arrays.contiguous(out).reshape(*g.window.kernel, g.depth, g.groups * g.width)
