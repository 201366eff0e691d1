"""Reading, adding and ranking along one axis of whole arrays. Axes count from the end."""

import math

import numpy as np

from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.planner import INT64, StepPlanner
from lodtensor.jit.sequence import lookup


def _places(indices: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Where the indices point in a flat array of this shape."""
    outer, inner = shape[:axis], shape[len(shape) + axis + 1 :]
    above, below = (
        arrays.beside(indices, arrays.count_up(indices, math.prod(each))) for each in (outer, inner)
    )
    along = above.reshape(*outer, *[1] * -axis) * shape[axis] + indices % shape[axis]
    places: Array = along * math.prod(inner) + below.reshape(inner)
    return places


def take_along(x: Array, indices: Array, axis: int) -> Array:
    if planner := arrays.planner_of(x):
        spread = planner.array(x)[..., None, *[slice(None)] * -axis]
        return planner.gather(spread, planner.array(indices), axis)
    return x.ravel().take(_places(indices, x.shape, axis), 0)


def add_along(x: Array, indices: Array, axis: int, size: int) -> Array:
    """Zeros of this size along the axis, with x added at the indices."""
    after = [slice(None)] * (-axis - 1)
    if isinstance(planner := arrays.planner_of(x), StepPlanner):  # a stage cannot scatter
        along = planner.arange(size).reshape(size, *[1] * len(after))
        chosen = indices[..., None, *after]
        terms = np.where(
            np.where(chosen < 0, chosen + size, chosen) == along, x[..., None, *after], 0
        )
        return planner.array(terms).sum(terms.ndim + axis - 1)
    shape = *x.shape[:axis], size, *x.shape[x.ndim + axis + 1 :]
    places = arrays.filled(_places(indices, shape, axis), x.shape).ravel()
    return lookup.sum_rows_by_id(places, x.ravel(), math.prod(shape)).reshape(shape)


@Kernel
def rank(row: int, x: Array, out: Array) -> None:
    """Insert each entry among the best so far. Most are turned down by one comparison."""
    values, best, count = x[row], out[row], out.shape[1]
    for at in range(len(values) if count else 0):
        value, place = values[at], min(at, count)
        while place:
            other = values[best[place - 1]]
            if value <= other or other != other:
                break
            if place < count:
                best[place] = best[place - 1]
            place -= 1
        if place < count:
            best[place] = at


def top_indices(x: Array, count: int) -> Array:
    rows = math.prod(x.shape[:-1])
    out = arrays.empty(x, (rows, count), INT64)
    values = x.astype(np.float32) if x.dtype.char in "?e" else x
    rank(out.shape[0], values.reshape(rows, x.shape[-1]), out)
    return out.reshape(*x.shape[:-1], count)
