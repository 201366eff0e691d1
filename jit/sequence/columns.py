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
from lodtensor.jit.cpu.simd import (
    keep,
    lane_numbers,
    lanes,
    load,
    load_where,
    prefetch,
    rotated,
    spread,
    store,
    tiled,
)
from lodtensor.jit.foreign import Native, Number
from lodtensor.jit.sequence.move import AHEAD

Pair = tuple[Array, Array]
Vectors = tuple[Number, Number]

# Rows are folded a block at a time, which keeps a long sum accurate.
BLOCK = 512
# Each wide row of a block is a stream of its own through the cache.
WIDE, WIDE_BLOCK = 64, 8
# From this many vectors on, a fold has four chains, which fill the pipeline.
CHAINED = 32


@helper
def itself(a: Number, b: Number, p: Number, q: Number) -> Number:
    return a


@helper
def ahead_of(x: Array, width: int) -> int:
    """How far ahead to ask for memory: past the block, unless its rows are streams of their own."""
    near: int = AHEAD * lanes(x)
    return near if width > 2 * near else max(near, WIDE_BLOCK * width)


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
def term_within(
    term: Native, unit: Number, rows: Pair, at: int, lead: int, left: Number, shared: Vectors
) -> Number:
    """The terms from `at + lead` on, as far as `left` from `at`. No branch depends on that."""
    a, b = rows
    prefetch(a, at + lead + AHEAD * lanes(a))
    flags = math.less(lane_numbers(a) + spread(a, lead), left)
    terms = term(
        load_where(a, at + lead, flags), load_where(b, at + lead, flags), shared[0], shared[1]
    )
    return math.where(flags, terms, unit)


@helper
def fold_bulk(
    term: Native,
    combine: Native,
    unit: Number,
    rows: Pair,
    at: int,
    stop: int,
    step: int,
    shared: Vectors,
) -> tuple[Number, int]:
    """Fold most of a long range, in vectors that begin `step` apart. Says where the rest begins."""
    x = rows[0]
    size, total, ahead = lanes(x), spread(x, unit), AHEAD * lanes(x)
    while stop - at > CHAINED * size:
        a = b = c = d = spread(x, unit)
        end = min(at + 4 * BLOCK * step, stop - 4 * size)
        while at < end:
            a = combine(a, term_at(term, rows, at, size, ahead, shared))
            b = combine(b, term_at(term, rows, at + step, size, ahead, shared))
            c = combine(c, term_at(term, rows, at + 2 * step, size, ahead, shared))
            d = combine(d, term_at(term, rows, at + 3 * step, size, ahead, shared))
            at += 4 * step
        total = combine(total, combine(combine(a, b), combine(c, d)))
    return total, at


@helper
def fold_column(
    term: Native, combine: Native, unit: Number, rows: Pair, start: int, stop: int, shared: Vectors
) -> Number:
    """A vector whose lanes together fold a range of rows of width 1."""
    size = lanes(rows[0])
    total, at = fold_bulk(term, combine, unit, rows, start, stop, size, shared)
    while stop - at > size:
        total = combine(total, term_at(term, rows, at, size, AHEAD * size, shared))
        at += size
    last = term_at(term, rows, at, stop - at, AHEAD * size, shared)
    return combine(total, keep(last, stop - at, unit))


@helper
def fold_numbers(combine: Native, unit: Number, x: Array, start: int, stop: int) -> Number:
    return fold_column(itself, combine, unit, (x, x), start, stop, (0, 0))


@helper
def fold_narrow(
    term: Native,
    combine: Native,
    unit: Number,
    rows: Pair,
    start: int,
    stop: int,
    width: int,
    step: int,
    shared: Vectors,
) -> Number:
    """A vector that begins with the fold of a range of rows, which fit into `step` lanes."""
    total, at = fold_bulk(term, combine, unit, rows, start, stop, step, shared)
    while at < stop:  # the fewer the turns, the more often the last is predicted
        left = spread(rows[0], stop - at)
        a = term_within(term, unit, rows, at, 0, left, shared)
        b = term_within(term, unit, rows, at, step, left, shared)
        c = term_within(term, unit, rows, at, 2 * step, left, shared)
        d = term_within(term, unit, rows, at, 3 * step, left, shared)
        total, at = combine(total, combine(combine(a, b), combine(c, d))), at + 4 * step
    while width < step:
        total = combine(total, keep(rotated(total, width), step - width, unit))
        width *= 2
    return total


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
    height = WIDE_BLOCK if width > WIDE and is_short else BLOCK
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
    elif width > 1:
        step = size - size % width
        for seq in range(first, stop):
            start, end = offsets.flat[seq] * width, offsets.flat[seq + 1] * width
            shared = own_tiled(own, seq, width)
            total = fold_narrow(term, combine, unit, rows, start, end, width, step, shared)
            store(out, seq * width, width, total)
    elif width:
        for seq in range(first, stop):
            start, end, shared = offsets.flat[seq], offsets.flat[seq + 1], own_tiled(own, seq, 1)
            out.flat[seq] = fold(fold_column(term, combine, unit, rows, start, end, shared))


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
    height = WIDE_BLOCK if width > WIDE else BLOCK * (size // max(width, 1) or 1)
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
