"""Sorting the rows of a matrix, and placing values by index."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.kernel import Kernel

REDUCTIONS = "none", "add", "mul", "max", "min"
REPLACE, ADD, MULTIPLY, LARGER, SMALLER = range(5)


@helper
def _is_less(a: float, b: float) -> bool:
    return a < b or (a == a and b != b)


@Kernel
def sort_rows(row: int, x: Array, descending: int, spare: Array, order: Array) -> None:
    """The indices that sort a row, by merging. Ties keep their order, and NaN is largest."""
    size, run = x.shape[1], 1
    for at in range(size):
        order[row, at] = at
    while run < size:
        for start in range(0, size, 2 * run):
            middle, stop = min(start + run, size), min(start + 2 * run, size)
            left, right = start, middle
            for at in range(start, stop):
                takes_right = left == middle
                if left < middle and right < stop:
                    a, b = x[row, order[row, left]], x[row, order[row, right]]
                    takes_right = _is_less(a, b) if descending else _is_less(b, a)
                spare[row, at] = order[row, right if takes_right else left]
                left, right = left + 1 - takes_right, right + takes_right
        for at in range(size):
            order[row, at] = spare[row, at]
        run *= 2


@Kernel
def put(_: int, x: Array, indices: Array, updates: Array, reduction: int, out: Array) -> None:
    """A copy of a vector, with updates at indices that are known to be in range."""
    for at in range(len(x)):
        out[at] = x[at]
    for at in range(len(indices)):
        place, new = indices[at], updates[at]
        if reduction == ADD:
            out[place] += new
        elif reduction == MULTIPLY:
            out[place] *= new
        elif (
            reduction == REPLACE
            or new != new
            or (new > out[place] if reduction == LARGER else new < out[place])
        ):
            out[place] = new
