"""Copying and repeating rows of machine words. The helpers index arrays as if they were flat."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.machine import address_of, copy_bytes, opaque
from lodtensor.jit.cpu.sharing import Span
from lodtensor.jit.cpu.simd import (
    flipped,
    keep,
    lanes,
    load,
    prefetch,
    rotated,
    span,
    spread,
    store,
    store_all,
    tiled,
)
from lodtensor.jit.cpu.target import VECTOR_BYTES
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import columnwise

# How many vectors ahead to ask for memory. Loops of ragged lengths throw the processor's own
# prefetcher off, and it then waits for each cache line.
AHEAD = 64
ROWS_AHEAD = 4  # likewise, of rows that are picked from here and there
LONG = 256  # vectors, from which on the processor and the C library do better by themselves
RUN = 256  # sequences whose lengths are compared at once
GROUP = 2048  # elements, which stay in the first cache between passes
POOLED, RAGGED = range(2)  # whether an array has a row for each sequence, or all their rows


@helper
def turn_of(times: int) -> int:
    """The 1 to count down by. For a few turns, an unrolled loop costs more than it saves."""
    turn: int = 1 if times == 1 else opaque(1)
    return turn


@helper
def copy_ends(
    x: Array,
    start: int,
    step: int,
    ahead: int,
    count: int,
    times: int,
    out: Array,
    at: int,
    piece: int,
) -> None:
    """`copy_each` for one to two pieces' worth of bytes. A constant size needs no call."""
    word = VECTOR_BYTES // lanes(x)
    rest, turn = count * word - piece, turn_of(times)
    while times > 0:
        prefetch(x, start + ahead)
        prefetch(out, at + AHEAD * lanes(x))
        target, source = address_of(out) + at * word, address_of(x) + start * word
        copy_bytes(target, source, piece)
        copy_bytes(target + rest, source + rest, piece)
        start, at, times = start + step, at + count, times - turn


@helper
def copy_vector(x: Array, start: int, ahead: int, out: Array, at: int) -> None:
    prefetch(x, start + ahead)
    prefetch(out, at + AHEAD * lanes(x))
    store_all(out, at, load(x, start, lanes(x)))


@helper
def copy_each(
    x: Array, start: int, step: int, ahead: int, count: int, times: int, out: Array, at: int
) -> None:
    """Put ranges of `count` words that lie `step` apart in x end to end.

    What lies `ahead` of each is likely to be read soon.
    """
    size, turn = lanes(x), turn_of(times)
    word = VECTOR_BYTES // size
    if count == 1:
        while times > 0:
            out.flat[at] = x.flat[start]
            start, at, times = start + step, at + 1, times - turn
    elif size <= count < LONG * size:
        while times > 0:
            copy_vector(x, start, ahead, out, at)
            done = size
            while done < count - size:
                copy_vector(x, start + done, ahead, out, at + done)
                done += opaque(size)
            copy_vector(x, start + count - size, ahead, out, at + count - size)
            start, at, times = start + step, at + count, times - turn
    elif count >= size or count * word < 8:
        while times > 0 and count:
            copy_bytes(address_of(out) + at * word, address_of(x) + start * word, count * word)
            start, at, times = start + step, at + count, times - turn
    elif count * word > 32:
        copy_ends(x, start, step, ahead, count, times, out, at, 32)
    elif count * word > 16:
        copy_ends(x, start, step, ahead, count, times, out, at, 16)
    else:
        copy_ends(x, start, step, ahead, count, times, out, at, 8)


@helper
def copy(x: Array, start: int, count: int, out: Array, at: int) -> None:
    """One of the ranges that a kernel reads from x in order."""
    copy_each(x, start, 0, AHEAD * lanes(x), count, 1, out, at)


@helper
def fill_words(out: Array, at: int, count: int, word: Number) -> None:
    size, stop, words = lanes(out), at + count, spread(out, word)
    prefetch(out, at + AHEAD * size)
    if count < size:
        store(out, at, count, words)
        return
    store_all(out, at, words)
    at += size - at % size
    while at < stop - size:
        if count < LONG * size:
            prefetch(out, at + AHEAD * size)
        store_all(out, at, words)
        at += size
    store_all(out, stop - size, words)


@helper
def repeat(x: Array, start: int, count: int, times: int, out: Array, at: int, limit: int) -> None:
    """Put copies of a range end to end, in as few stores as the cache has lines for them.

    A partial store is slow, so it may write on as far as `limit`.
    """
    size, stop = lanes(x), at + times * count
    if count == 1:
        fill_words(out, at, times, x.flat[start])
    elif at < stop and count <= size:
        words, step = tiled(load(x, start, count), count), size - size % count
        while at < stop:
            prefetch(out, at + AHEAD * size)
            store(out, at, limit - at, words)
            at += step
    elif at < stop:
        head, tail = load(x, start, size), load(x, start + count - size, size)
        store_all(out, at, head)
        done = size - at % size
        at += done
        while at < stop - size:
            over = done + size - count
            if over <= 0:
                store_all(out, at, load(x, start + done, size))
                done += size
            else:
                store_all(out, at, rotated(keep(head, over, tail), over))
                done = over
            at += size
        store_all(out, stop - size, tail)


@helper
def fill(filler: Array, start: int, stop: int, out: Array) -> None:
    """Fill a range of rows with one row, or with one word."""
    width = out.shape[1]
    times = (stop - start) * (width if filler.size == 1 else 1)
    repeat(filler, 0, filler.size, times, out, start * width, stop * width)


@helper
def group_end(offsets: Array, width: int, first: int, stop: int) -> int:
    """Where the sequences from `first` on have about a `GROUP` of elements."""
    end = first + 1
    while end < stop and (offsets.flat[end] - offsets.flat[first]) * width < GROUP:
        end = min(end + 1 + (end - first) // 2, stop)
    return end


@helper
def single_rows(offsets: Array, first: int, stop: int) -> int:
    """Where the sequences from `first` stop having one row each, as a step of many streams has."""
    while stop - first >= RUN and offsets.flat[first + RUN] - offsets.flat[first] == RUN:
        lead, differences = offsets.flat[first] - first, 0
        for seq in range(first, first + RUN):
            differences |= offsets.flat[seq] - seq ^ lead
        if differences:
            break
        first += RUN
    return first


@helper
def past_single_rows(
    seqs: Span, offsets: Array, x: Array, x_form: int, out: Array, out_form: int
) -> tuple[int, int]:
    """Copy the `single_rows` at the start of a span, and return the rest of it."""
    (first, stop), width = span(seqs), x.shape[1]
    rest, row = single_rows(offsets, first, stop), offsets.flat[first]
    start, at = row if x_form == RAGGED else first, row if out_form == RAGGED else first
    copy(x, start * width, (rest - first) * width, out, at * width)
    return rest, stop


@columnwise("out")
def copy_ranges(seq: int, offsets: Array, x: Array, sources: Array, out: Array) -> None:
    """Fill a sequence of out with the rows of x from `sources[seq]` on."""
    width, start = x.shape[1], offsets.flat[seq]
    copy(x, sources.flat[seq] * width, (offsets.flat[seq + 1] - start) * width, out, start * width)


@columnwise("out")
def interleave(
    seq: int, a_offsets: Array, a: Array, b_offsets: Array, b: Array, targets: Array, out: Array
) -> None:
    """Copy a sequence of a to row `targets[seq]`, and that of b behind it."""
    width = out.shape[1]
    start, at = a_offsets.flat[seq] * width, targets.flat[seq] * width
    count = a_offsets.flat[seq + 1] * width - start
    copy(a, start, count, out, at)
    start = b_offsets.flat[seq] * width
    copy(b, start, b_offsets.flat[seq + 1] * width - start, out, at + count)


@columnwise("x")
def separate(
    seq: int, a_offsets: Array, a: Array, b_offsets: Array, b: Array, sources: Array, x: Array
) -> None:
    """The inverse of `interleave`."""
    width = x.shape[1]
    at, start = a_offsets.flat[seq] * width, sources.flat[seq] * width
    count = a_offsets.flat[seq + 1] * width - at
    copy(x, start, count, a, at)
    at = b_offsets.flat[seq] * width
    copy(x, start + count, b_offsets.flat[seq + 1] * width - at, b, at)


@columnwise("out")
def surround(seq: int, offsets: Array, x: Array, starts: Array, bounds: Array, out: Array) -> None:
    """Fill the rows within `bounds` with zeros, but for a sequence from `starts[seq]` on."""
    width = x.shape[1]
    at, count = (bounds[seq] + starts[seq]) * width, (offsets[seq + 1] - offsets[seq]) * width
    fill_words(out, bounds[seq] * width, starts[seq] * width, 0)
    copy(x, offsets[seq] * width, count, out, at)
    fill_words(out, at + count, bounds[seq + 1] * width - at - count, 0)


@columnwise("out")
def pad(seq: int, offsets: Array, x: Array, filler: Array, length: int, out: Array) -> None:
    width, count = x.shape[1], offsets[seq + 1] - offsets[seq]
    copy(x, offsets[seq] * width, count * width, out, seq * length * width)
    fill(filler, seq * length + count, (seq + 1) * length, out)


@columnwise("out")
def unpad(seq: int, offsets: Array, x: Array, length: int, out: Array) -> None:
    width, start = x.shape[1], offsets.flat[seq]
    count, ahead = (offsets.flat[seq + 1] - start) * width, 2 * length * width
    copy_each(x, seq * length * width, 0, ahead, count, 1, out, start * width)


@columnwise("out")
def repeat_rows(seqs: Span, offsets: Array, x: Array, out: Array) -> None:
    """Fill each sequence of out with its row of x."""
    (first, stop), width = past_single_rows(seqs, offsets, x, POOLED, out, RAGGED), x.shape[1]
    for seq in range(first, stop):
        start, limit = offsets.flat[seq], offsets.flat[stop] * width
        repeat(x, seq * width, width, offsets.flat[seq + 1] - start, out, start * width, limit)


@columnwise("out")
def repeat_sequences(
    seq: int, offsets: Array, x: Array, copies: Array, targets: Array, out: Array
) -> None:
    """Copy a sequence to the rows `targets[copies[seq] : copies[seq + 1]]`, which are adjacent."""
    width, start = x.shape[1], offsets[seq]
    count, times = (offsets[seq + 1] - start) * width, copies[seq + 1] - copies[seq]
    at = targets[copies[seq]] * width
    copy_each(x, start * width, 0, AHEAD * lanes(x), count, times, out, at)


@columnwise("out")
def take_end(seqs: Span, offsets: Array, x: Array, last: int, filler: Array, out: Array) -> None:
    """The first or last row of each sequence, or the filler if there is none."""
    (first, stop), width = span(seqs), x.shape[1]
    if width == 1:
        for seq in range(first, stop):
            is_empty = offsets.flat[seq] == offsets.flat[seq + 1]
            out.flat[seq] = filler.flat[0] if is_empty else x.flat[offsets.flat[seq + last] - last]
        return
    for seq in range(first, stop):
        if offsets.flat[seq] == offsets.flat[seq + 1]:
            fill_words(out, seq * width, width, filler.flat[0])
        else:
            row, later = offsets.flat[seq + last], offsets.flat[min(seq + last + ROWS_AHEAD, stop)]
            copy_each(x, (row - last) * width, 0, (later - row) * width, width, 1, out, seq * width)


@columnwise("out")
def put_end(seqs: Span, offsets: Array, x: Array, last: int, out: Array) -> None:
    """Zeros, but for row `seq` of x in the first or last row of each sequence."""
    (first, stop), width = span(seqs), x.shape[1]
    while first < stop:
        start, end = offsets.flat[first], group_end(offsets, width, first, stop)
        fill_words(out, start * width, (offsets.flat[end] - start) * width, 0)
        for seq in range(first, end):
            if offsets.flat[seq] < offsets.flat[seq + 1]:
                copy(x, seq * width, width, out, (offsets.flat[seq + last] - last) * width)
        first = end


@helper
def reverse_words(x: Array, start: int, count: int, out: Array) -> None:
    size, at, is_short = lanes(x), start, count < AHEAD * lanes(x)
    while count > size:
        count -= size
        if is_short:
            prefetch(x, at + AHEAD * size)
        store_all(out, at, flipped(load(x, start + count, size), size))
        at += size
    prefetch(x, at + AHEAD * size)
    store(out, at, count, flipped(load(x, start, count), count))


@columnwise("out")
def reverse(seqs: Span, offsets: Array, x: Array, out: Array) -> None:
    (first, stop), width = past_single_rows(seqs, offsets, x, RAGGED, out, RAGGED), x.shape[1]
    for seq in range(first, stop):
        start, length = offsets.flat[seq], offsets.flat[seq + 1] - offsets.flat[seq]
        if width == 1:
            reverse_words(x, start, length, out)
        else:
            last, ahead = (start + length - 1) * width, AHEAD * lanes(x)
            ahead = -ahead if length * width > 4 * ahead else ahead
            copy_each(x, last, -width, ahead, width, length, out, start * width)


@columnwise("out")
def mask(seq: int, lengths: Array, one: Array, out: Array) -> None:
    """Put ones at the start of a row of zeros."""
    width = out.shape[1]
    fill_words(out, seq * width, min(lengths[seq], width), one.flat[0])
