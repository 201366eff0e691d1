"""The two walks that pooling and softmax are made of: folding rows into one, and mapping them.

Rows of width 1 go through the lanes together; wider ones give each column a lane. Either way the
order of operations depends only on the sequence's own shape.
"""

from math import inf

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import simd
from lodtensor.jit.cpu.simd import keep, lanes, load, spread, store
from lodtensor.jit.foreign import Native, Number

# Rows are folded a block at a time, which keeps them in cache and a long sum accurate.
BLOCK = 512
# Each wide row is a stream of its own to the prefetcher, which follows only a few.
WIDE_BLOCK = 4


@helper
def fold_four(
    combine: Native, unit: Number, x: Array, at: int, gap: int, stride: int, steps: int
) -> Number:
    """Four independent folds of whole vectors, `gap` apart, which fill the pipeline."""
    a = b = c = d = spread(x, unit)
    size = lanes(x)
    for _ in range(steps):
        a, b = combine(a, load(x, at, size)), combine(b, load(x, at + gap, size))
        c, d = combine(c, load(x, at + 2 * gap, size)), combine(d, load(x, at + 3 * gap, size))
        at += stride
    return a, b, c, d


@helper
def fold_numbers(combine: Native, unit: Number, x: Array, start: int, stop: int) -> Number:
    """A vector whose lanes together fold a range of numbers."""
    size, total = lanes(x), spread(x, unit)
    while stop - start >= 4 * size:
        steps = min(BLOCK, (stop - start) // (4 * size))
        a, b, c, d = fold_four(combine, unit, x, start, size, 4 * size, steps)
        total = combine(total, combine(combine(a, b), combine(c, d)))
        start += steps * 4 * size
    for at in range(start, stop, size):
        total = combine(total, keep(load(x, at, stop - at), stop - at, unit))
    return total


@helper
def merge(combine: Native, is_first: bool, out: Array, at: int, count: int, value: Number) -> None:
    store(out, at, count, value if is_first else combine(load(out, at, count), value))


@helper
def fold_rows(
    combine: Native,
    fold: Native,
    unit: Number,
    x: Array,
    start: int,
    rows: int,
    width: int,
    out: Array,
    at: int,
) -> None:
    """Fold rows from flat index `start` of x into the row at flat index `at` of out."""
    if width == 1:
        out.flat[at] = fold(fold_numbers(combine, unit, x, start, start + rows))
        return
    size = lanes(x)
    strips = width - width % (4 * size)
    height = WIDE_BLOCK if strips > 4 * size and rows <= BLOCK else BLOCK
    for done in range(0, max(rows, 1), height):
        block, steps = start + done * width, min(height, rows - done)
        for col in range(0, strips, 4 * size):
            a, b, c, d = fold_four(combine, unit, x, block + col, size, width, steps)
            merge(combine, done == 0, out, at + col, size, a)
            merge(combine, done == 0, out, at + col + size, size, b)
            merge(combine, done == 0, out, at + col + 2 * size, size, c)
            merge(combine, done == 0, out, at + col + 3 * size, size, d)
        for col in range(strips, width, size):
            even = odd = spread(x, unit)
            for row in range(0, steps - 1, 2):
                even = combine(even, load(x, block + row * width + col, width - col))
                odd = combine(odd, load(x, block + (row + 1) * width + col, width - col))
            if steps % 2:
                even = combine(even, load(x, block + (steps - 1) * width + col, width - col))
            merge(combine, done == 0, out, at + col, width - col, combine(even, odd))


@helper
def sum_rows(x: Array, start: int, rows: int, width: int, out: Array, at: int) -> None:
    fold_rows(math.add, simd.fold_add, 0.0, x, start, rows, width, out, at)


@helper
def max_rows(x: Array, start: int, rows: int, width: int, out: Array, at: int) -> None:
    fold_rows(math.maximum, simd.fold_maximum, -inf, x, start, rows, width, out, at)


@helper
def min_rows(x: Array, start: int, rows: int, width: int, out: Array, at: int) -> None:
    fold_rows(math.minimum, simd.fold_minimum, inf, x, start, rows, width, out, at)


@helper
def map_rows(
    function: Native, seq: int, offsets: Array, a: Array, b: Array, own: Array, out: Array
) -> None:
    """out[row] = function(a[row], b[row], own[seq]) for the rows of a sequence."""
    width, start, stop = out.shape[1], offsets[seq], offsets[seq + 1]
    if width == 1:
        for at in range(start, stop, lanes(out)):
            left = stop - at
            store(out, at, left, function(load(a, at, left), load(b, at, left), own.flat[seq]))
        return
    for row in range(start, stop):
        for col in range(0, width, lanes(out)):
            at, left = row * width + col, width - col
            shared = load(own, seq * width + col, left)
            store(out, at, left, function(load(a, at, left), load(b, at, left), shared))
