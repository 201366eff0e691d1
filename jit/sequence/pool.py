"""One row for each sequence."""

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.sharing import Span
from lodtensor.jit.cpu.simd import lanes, leading_zeros, load, prefetch, span, store
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel, columnwise
from lodtensor.jit.lanes import formula
from lodtensor.jit.sequence.columns import (
    BLOCK,
    WIDE,
    WIDE_BLOCK,
    ahead_of,
    fold_wide,
    itself,
    max_rows,
    min_rows,
    sum_rows,
)
from lodtensor.jit.sequence.move import AHEAD, POOLED, RAGGED, fill_words, past_single_rows

SUM, MAX, MIN = range(3)

# A NaN in x is what made the extreme NaN.
is_extreme = formula(lambda x, extreme: x.equals(x).select(x.equals(extreme), 1))


@helper
def pad_empty(first: int, stop: int, offsets: Array, pad: Number, out: Array) -> None:
    signs = 0
    for seq in range(first, stop):
        signs |= offsets.flat[seq + 1] - offsets.flat[seq] - 1
    for seq in range(first, stop if signs < 0 else first):
        if offsets.flat[seq + 1] == offsets.flat[seq]:
            fill_words(out, seq * out.shape[1], out.shape[1], pad)


@columnwise("x")
def add_up(seqs: Span, offsets: Array, x: Array, pad: float, out: Array) -> None:
    first, stop = past_single_rows(seqs, offsets, x, RAGGED, out, POOLED)
    sum_rows(itself, first, stop, offsets, (x, x), (out, out), out)
    pad_empty(first, stop, offsets, pad, out)


@columnwise("x")
def largest(seqs: Span, offsets: Array, x: Array, pad: float, out: Array) -> None:
    first, stop = past_single_rows(seqs, offsets, x, RAGGED, out, POOLED)
    max_rows(first, stop, offsets, x, out)
    pad_empty(first, stop, offsets, pad, out)


@columnwise("x")
def smallest(seqs: Span, offsets: Array, x: Array, pad: float, out: Array) -> None:
    first, stop = past_single_rows(seqs, offsets, x, RAGGED, out, POOLED)
    min_rows(first, stop, offsets, x, out)
    pad_empty(first, stop, offsets, pad, out)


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


@helper
def divisor_of(offsets: Array, seq: int, by_root: bool, x: Array) -> Number:
    count = x.dtype.type(max(offsets.flat[seq + 1] - offsets.flat[seq], 1))
    return math.sqrt(count) if by_root else count


@columnwise("x")
def divide(seqs: Span, offsets: Array, x: Array, by_root: bool, out: Array) -> None:
    """Divide each row by the length of its sequence or by the root of that, unless it is empty."""
    (first, stop), width = span(seqs), x.shape[1]
    if width == 1:
        for seq in range(first, stop):
            out.flat[seq] = x.flat[seq] / divisor_of(offsets, seq, by_root, x)
        return
    for seq in range(first, stop):
        divisor, at, end = divisor_of(offsets, seq, by_root, x), seq * width, (seq + 1) * width
        while at < end:
            store(out, at, end - at, load(x, at, end - at) / divisor)
            at += lanes(x)


@helper
def first_extreme(x: Array, at: int, stop: int, extreme: Number) -> int:
    """Where a range of numbers, which is not empty, first holds its extreme."""
    size = lanes(x)
    while True:
        prefetch(x, at + AHEAD * size)
        lane = leading_zeros(is_extreme(load(x, at, stop - at), extreme))
        if lane < size or stop - at <= size:
            place: int = min(at + lane, stop - 1)
            return place
        at += size


@columnwise("x")
def extreme_gradient(
    seqs: Span, offsets: Array, d_out: Array, extremes: Array, x: Array, unspent: Array, d_x: Array
) -> None:
    """Hand each column's gradient to the first row that holds its extreme, using it up.

    `unspent` is scratch like d_out.
    """
    first, last = past_single_rows(seqs, offsets, d_out, POOLED, d_x, RAGGED)
    width, size = x.shape[1], lanes(x)
    height = WIDE_BLOCK if width > WIDE else BLOCK
    ahead, limit = ahead_of(x, width), offsets.flat[last] * width
    for seq in range(first, last):
        start, stop = offsets.flat[seq] * width, offsets.flat[seq + 1] * width
        if width == 1:
            if start < stop:
                fill_words(d_x, start, stop - start, 0)
                d_x.flat[first_extreme(x, start, stop, extremes.flat[seq])] = d_out.flat[seq]
            continue
        block = start
        while block < stop:
            # A partial store is slow, so the last columns go first, and spill into the next row.
            end, col = min(block + height * width, stop), (width - 1) // size * size
            while col >= 0:
                own, left, at = seq * width + col, width - col, block + col
                gradient = load(d_out if block == start else unspent, own, left)
                wanted = load(extremes, own, left)
                while at < end:
                    prefetch(x, at + ahead)
                    prefetch(d_x, at + ahead)
                    hit = is_extreme(load(x, at, limit - at), wanted)
                    store(d_x, at, limit - at, math.where(hit, gradient, 0.0))
                    gradient, at = math.where(hit, 0.0, gradient), at + width
                if end < stop:
                    store(unspent, own, left, gradient)
                col -= size
            block = end


@columnwise("x")
def sum_copies(
    seq: int, offsets: Array, x: Array, copies: Array, sources: Array, out: Array
) -> None:
    """Add up the copies that `move.repeat_sequences` makes of a sequence of out."""
    width, both = x.shape[1], (x, x)
    start, stop = sources[copies[seq]] * width, sources[copies[seq + 1]] * width
    at, count = offsets[seq] * width, (offsets[seq + 1] - offsets[seq]) * width
    fold_wide(itself, math.add, 0.0, both, start, stop, count, (out, out), out, at)
