"""One row for each sequence."""

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import fold_add, lanes, load, store
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel, columnwise
from lodtensor.jit.lanes import formula
from lodtensor.jit.sequence.columns import max_rows, min_rows, sum_rows
from lodtensor.jit.sequence.move import copy, fill_words

SUM, MEAN, SQRT, MAX, MIN = range(5)

# A NaN in x is what made the extreme NaN.
is_extreme = formula(lambda x, extreme: x.equals(x).select(x.equals(extreme), 1))


@helper
def fill_row(out: Array, row: int, value: Number) -> None:
    fill_words(out, row * out.shape[1], out.shape[1], value)


@helper
def divide_row(kind: int, length: int, x: Array, row: int, out: Array) -> None:
    width, count = x.shape[1], x.dtype.type(length)
    divisor = math.sqrt(count) if kind == SQRT else count
    if width == 1:
        out.flat[row] = x.flat[row] / divisor
        return
    for col in range(0, width, lanes(x)):
        at = row * width + col
        store(out, at, width - col, load(x, at, width - col) / divisor)


@columnwise("x")
def add_up(seq: int, offsets: Array, x: Array, kind: int, pad: float, out: Array) -> None:
    width, length = x.shape[1], offsets[seq + 1] - offsets[seq]
    if length == 0:
        fill_row(out, seq, pad)
    elif length == 1:
        copy(x, offsets[seq] * width, width, out, seq * width)
    else:
        sum_rows(x, offsets[seq] * width, length, width, out, seq * width)
        if kind != SUM:
            divide_row(kind, length, out, seq, out)


@columnwise("x")
def extreme(seq: int, offsets: Array, x: Array, kind: int, pad: float, out: Array) -> None:
    width, length = x.shape[1], offsets[seq + 1] - offsets[seq]
    if length == 0:
        fill_row(out, seq, pad)
    elif length == 1:
        copy(x, offsets[seq] * width, width, out, seq * width)
    elif kind == MAX:
        max_rows(x, offsets[seq] * width, length, width, out, seq * width)
    else:
        min_rows(x, offsets[seq] * width, length, width, out, seq * width)


@Kernel
def pool_integers(seq: int, offsets: Array, x: Array, kind: int, pad: Number, out: Array) -> None:
    start, stop = offsets[seq], offsets[seq + 1]
    for col in range(x.shape[1]):
        out[seq, col] = x[start, col] if start < stop else pad
    for row in range(start + 1, stop):
        for col in range(x.shape[1]):
            value = out.dtype.type(x[row, col])
            if kind == SUM:
                out[seq, col] += value
            elif (value > out[seq, col]) == (kind == MAX):
                out[seq, col] = value


@columnwise("x")
def divide(seq: int, offsets: Array, x: Array, kind: int, out: Array) -> None:
    """Divide row `seq` as a pool of this kind divides its sum."""
    divide_row(kind, offsets[seq + 1] - offsets[seq], x, seq, out)


@helper
def first_extreme(x: Array, start: int, stop: int, extreme: Number) -> int:
    """Where a range of numbers, which is not empty, first holds its extreme."""
    size = lanes(x)
    while stop - start > size and not fold_add(is_extreme(load(x, start, size), extreme)):
        start += size
    while start < stop - 1 and not is_extreme(x.flat[start], extreme):
        start += 1
    return start


@columnwise("x")
def extreme_gradient(
    seq: int, offsets: Array, d_out: Array, extremes: Array, x: Array, unspent: Array, d_x: Array
) -> None:
    """Hand each column's gradient to the first row that holds its extreme, using it up.

    `unspent` is scratch like d_out, with rows of whole vectors.
    """
    width, start, stop, size = x.shape[1], offsets[seq], offsets[seq + 1], lanes(x)
    if width == 1:
        if stop - start == 1:
            d_x.flat[start] = d_out.flat[seq]
        elif start < stop:
            fill_words(d_x, start, stop - start, 0)
            d_x.flat[first_extreme(x, start, stop, extremes.flat[seq])] = d_out.flat[seq]
        return
    own = seq * unspent.shape[1]
    for col in range(0, width, size):
        store(unspent, own + col, size, load(d_out, seq * width + col, width - col))
    for row in range(start, stop):
        for col in range(0, width, size):
            # A partial store is slow, so a row may spill into the next, which is written later.
            at, room = row * width + col, (stop - row) * width - col
            hit = is_extreme(load(x, at, room), load(extremes, seq * width + col, width - col))
            gradient = load(unspent, own + col, size)
            store(d_x, at, room, math.where(hit, gradient, 0.0))
            store(unspent, own + col, size, math.where(hit, 0.0, gradient))


@columnwise("x")
def sum_copies(seq: int, offsets: Array, x: Array, bounds: Array, out: Array) -> None:
    """Add up the copies of a sequence of out that fill the rows of x within `bounds`."""
    width, length = x.shape[1], offsets[seq + 1] - offsets[seq]
    if length:
        times = (bounds[seq + 1] - bounds[seq]) // length
        sum_rows(x, bounds[seq] * width, times, length * width, out, offsets[seq] * width)
