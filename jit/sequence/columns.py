"""The two walks that pooling and softmax are made of: folding rows into one, and mapping them.

Each column has a lane, and narrow rows go through the lanes several at a time. Either way the
order of operations depends only on the sequence's own shape.

Both walks compute a `term(a, b, p, q)` for each element. `rows` is the pair of arrays that a and b
come from, and `own` the pair for p and q, which have a row for each sequence.
"""

from math import inf

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import simd
from lodtensor.jit.cpu.simd import keep, lanes, load, prefetch, rotated, spread, store, tiled
from lodtensor.jit.foreign import Native, Number
from lodtensor.jit.sequence.move import AHEAD

Pair = tuple[Array, Array]
Vectors = tuple[Number, Number]

# Rows are folded a block at a time, which keeps a long sum accurate.
BLOCK = 512
# Each wide row of a block is a stream of its own through the cache.
WIDE_BLOCK = 8
# From this many vectors on, a fold has four chains, which fill the pipeline.
CHAINED = 16


@helper
def itself(a: Number, b: Number, p: Number, q: Number) -> Number:
    return a


@helper
def ahead_of(x: Array, width: int) -> int:
    """How far ahead to ask for memory, which must be past the block."""
    distance: int = max(AHEAD * lanes(x), WIDE_BLOCK * width)
    return distance


@helper
def term_at(term: Native, rows: Pair, at: int, count: int, ahead: int, shared: Vectors) -> Number:
    prefetch(rows[0], at + ahead)
    return term(load(rows[0], at, count), load(rows[1], at, count), shared[0], shared[1])


@helper
def own_at(own: Pair, at: int, count: int) -> Vectors:
    return load(own[0], at, count), load(own[1], at, count)


@helper
def own_tiled(own: Pair, seq: int, width: int) -> Vectors:
    """The narrow rows of a sequence, beside each row in a vector."""
    if width == 1:
        return spread(own[0], own[0].flat[seq]), spread(own[1], own[1].flat[seq])
    p, q = own_at(own, seq * width, width)
    return tiled(p, width), tiled(q, width)


@helper
def fold_vectors(
    term: Native,
    combine: Native,
    unit: Number,
    rows: Pair,
    at: int,
    stop: int,
    step: int,
    shared: Vectors,
) -> Number:
    """Fold a range in vectors that begin `step` apart. The lanes past that are of no use."""
    size, total = lanes(rows[0]), spread(rows[0], unit)
    ahead = AHEAD * size
    while stop - at >= CHAINED * size:
        a = b = c = d = spread(rows[0], unit)
        end = min(at + 4 * BLOCK * step, stop - 4 * size)
        while at < end:
            a = combine(a, term_at(term, rows, at, size, ahead, shared))
            b = combine(b, term_at(term, rows, at + step, size, ahead, shared))
            c = combine(c, term_at(term, rows, at + 2 * step, size, ahead, shared))
            d = combine(d, term_at(term, rows, at + 3 * step, size, ahead, shared))
            at += 4 * step
        total = combine(total, combine(combine(a, b), combine(c, d)))
    while stop - at > size:
        total = combine(total, term_at(term, rows, at, size, ahead, shared))
        at += step
    last = term_at(term, rows, at, stop - at, ahead, shared)
    return combine(total, keep(last, stop - at, unit))


@helper
def fold_numbers(combine: Native, unit: Number, x: Array, start: int, stop: int) -> Number:
    """A vector whose lanes together fold a range of numbers."""
    return fold_vectors(itself, combine, unit, (x, x), start, stop, lanes(x), (0, 0))


@helper
def fold_wide(
    term: Native,
    combine: Native,
    unit: Number,
    rows: Pair,
    start: int,
    stop: int,
    width: int,
    own: Pair,
    out: Array,
    at: int,
) -> None:
    """Fold a range of rows, two vectors across at a time, into the row at index `at` of out."""
    size, block = lanes(out), start
    is_short = stop - start <= BLOCK * width
    height = WIDE_BLOCK if width > 4 * size and is_short else BLOCK
    ahead = ahead_of(out, width)
    while True:
        end, col = min(block + height * width, stop), 0
        while col < width:
            left, place = width - col, block + col
            near, far = own_at(own, at + col, left), own_at(own, at + col + size, left - size)
            a = b = spread(out, unit)
            while place < end:
                a = combine(a, term_at(term, rows, place, left, ahead, near))
                b = combine(b, term_at(term, rows, place + size, left - size, ahead, far))
                place += width
            if block != start:
                a = combine(load(out, at + col, left), a)
                b = combine(load(out, at + col + size, left - size), b)
            store(out, at + col, left, a)
            store(out, at + col + size, left - size, b)
            col += 2 * size
        if end == stop:
            return
        block = end


@helper
def fold_rows(
    term: Native,
    combine: Native,
    fold: Native,
    unit: Number,
    first: int,
    stop: int,
    offsets: Array,
    rows: Pair,
    own: Pair,
    out: Array,
) -> None:
    """out[seq] = the fold of the terms of its rows, for the sequences from `first` to `stop`."""
    width, size = out.shape[1], lanes(out)
    if width > size:
        for seq in range(first, stop):
            start, end = offsets.flat[seq] * width, offsets.flat[seq + 1] * width
            fold_wide(term, combine, unit, rows, start, end, width, own, out, seq * width)
    elif width:
        step = size - size % width
        for seq in range(first, stop):
            start, end = offsets.flat[seq] * width, offsets.flat[seq + 1] * width
            shared = own_tiled(own, seq, width)
            total = fold_vectors(term, combine, unit, rows, start, end, step, shared)
            if width == 1:
                out.flat[seq] = fold(total)
                continue
            distance = width
            while distance < step:
                total = combine(total, keep(rotated(total, distance), step - distance, unit))
                distance *= 2
            store(out, seq * width, width, total)


@helper
def sum_rows(
    term: Native, first: int, stop: int, offsets: Array, rows: Pair, own: Pair, out: Array
) -> None:
    """It starts from -0.0, so that the sum of one row is that row."""
    fold_rows(term, math.add, simd.fold_add, -0.0, first, stop, offsets, rows, own, out)


@helper
def max_rows(first: int, stop: int, offsets: Array, x: Array, out: Array) -> None:
    rows, own = (x, x), (out, out)
    fold_rows(itself, math.maximum, simd.fold_maximum, -inf, first, stop, offsets, rows, own, out)


@helper
def min_rows(first: int, stop: int, offsets: Array, x: Array, out: Array) -> None:
    rows, own = (x, x), (out, out)
    fold_rows(itself, math.minimum, simd.fold_minimum, inf, first, stop, offsets, rows, own, out)


@helper
def map_rows(
    term: Native, first: int, stop: int, offsets: Array, rows: Pair, own: Pair, out: Array
) -> None:
    """out[row] = its term, for the sequences from `first` to `stop`.

    A partial store is slow, so the last columns go first, and spill into rows that come later.
    """
    width, size = out.shape[1], lanes(out)
    step, limit = size - size % max(width, 1) if width < size else width, offsets.flat[stop] * width
    ahead, last_col = ahead_of(out, width), (width - 1) // size * size
    height = WIDE_BLOCK if width > 4 * size else BLOCK * (size // max(width, 1) or 1)
    for seq in range(first, stop):
        block, after = offsets.flat[seq] * width, offsets.flat[seq + 1] * width
        while block < after:
            end, col = min(block + height * width, after), last_col
            while col >= 0:
                at = block + col
                if width < size:
                    shared = own_tiled(own, seq, width)
                else:
                    shared = own_at(own, seq * width + col, width - col)
                while at < end:
                    prefetch(out, at + ahead)
                    store(out, at, limit - at, term_at(term, rows, at, limit - at, ahead, shared))
                    at += step
                col -= size
            block = end
