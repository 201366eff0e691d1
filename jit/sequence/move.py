"""Copying and repeating rows of machine words. The helpers index arrays as if they were flat."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.machine import address_of, copy_bytes
from lodtensor.jit.cpu.simd import lanes, spread, store_all
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import columnwise


@helper
def copy_both_ends(target: int, source: int, size: int, piece: int) -> None:
    """Copy one to two pieces' worth of bytes. A constant size needs no call and no loop."""
    copy_bytes(target, source, piece)
    copy_bytes(target + size - piece, source + size - piece, piece)


@helper
def copy(x: Array, start: int, count: int, out: Array, at: int) -> None:
    if count == 1:
        out.flat[at] = x.flat[start]
        return
    size = count * x.itemsize
    target, source = address_of(out) + at * x.itemsize, address_of(x) + start * x.itemsize
    if not 8 <= size <= 128:
        copy_bytes(target, source, size)
    elif size > 64:
        copy_both_ends(target, source, size, 64)
    elif size > 32:
        copy_both_ends(target, source, size, 32)
    elif size > 16:
        copy_both_ends(target, source, size, 16)
    else:
        copy_both_ends(target, source, size, 8)


@helper
def fill_words(out: Array, at: int, count: int, word: Number) -> None:
    size, stop = lanes(out), at + count
    if count < size:
        for place in range(size):  # a constant bound unrolls, with no set-up for a long loop
            if place < count:
                out.flat[at + place] = word
        return
    words = spread(out, word)
    while at < stop - size:
        store_all(out, at, words)
        at += size
    store_all(out, stop - size, words)


@helper
def repeat(x: Array, start: int, count: int, times: int, out: Array, at: int) -> None:
    if count != 1:
        for time in range(times):
            copy(x, start, count, out, at + time * count)
    elif times == 1:
        out.flat[at] = x.flat[start]
    elif times:
        fill_words(out, at, times, x.flat[start])


@helper
def fill(filler: Array, start: int, stop: int, out: Array) -> None:
    """Fill a range of rows with one row, or with one word."""
    width = out.shape[1]
    times = (stop - start) * (width if filler.size == 1 else 1)
    repeat(filler, 0, filler.size, times, out, start * width)


@columnwise("out")
def copy_ranges(
    seq: int, offsets: Array, x: Array, sources: Array, out: Array, targets: Array
) -> None:
    """Copy as many rows as the sequence has, from row `sources[seq]` to row `targets[seq]`."""
    width = x.shape[1]
    count = offsets[seq + 1] - offsets[seq]
    copy(x, sources[seq] * width, count * width, out, targets[seq] * width)


@columnwise("out")
def surround(
    seq: int, offsets: Array, x: Array, filler: Array, targets: Array, bounds: Array, out: Array
) -> None:
    """Copy a sequence to row `targets[seq]`, and fill what is left of its `bounds`."""
    width, start = x.shape[1], targets[seq]
    stop = start + offsets[seq + 1] - offsets[seq]
    fill(filler, bounds[seq], start, out)
    copy(x, offsets[seq] * width, (stop - start) * width, out, start * width)
    fill(filler, stop, bounds[seq + 1], out)


@columnwise("out")
def repeat_rows(seq: int, offsets: Array, x: Array, out: Array) -> None:
    """Fill a sequence of out with row `seq` of x."""
    width = x.shape[1]
    repeat(x, seq * width, width, offsets[seq + 1] - offsets[seq], out, offsets[seq] * width)


@columnwise("out")
def repeat_sequences(seq: int, offsets: Array, x: Array, bounds: Array, out: Array) -> None:
    """Fill the rows within `bounds` with copies of a sequence."""
    width, length = x.shape[1], offsets[seq + 1] - offsets[seq]
    if length:
        times = (bounds[seq + 1] - bounds[seq]) // length
        repeat(x, offsets[seq] * width, length * width, times, out, bounds[seq] * width)


@columnwise("out")
def take_end(seq: int, offsets: Array, x: Array, last: bool, filler: Array, out: Array) -> None:
    """The first or last row of a sequence, or the filler if there is none."""
    width, start, stop = x.shape[1], offsets[seq], offsets[seq + 1]
    if start == stop:
        fill(filler, seq, seq + 1, out)
    else:
        copy(x, (stop - 1 if last else start) * width, width, out, seq * width)


@columnwise("out")
def put_end(seq: int, offsets: Array, x: Array, last: bool, out: Array) -> None:
    """Zeros, but for row `seq` of x in the first or last row of the sequence."""
    width, start, stop = x.shape[1], offsets[seq], offsets[seq + 1]
    if start < stop:
        fill_words(out, (start if last else start + 1) * width, (stop - start - 1) * width, 0)
        copy(x, seq * width, width, out, (stop - 1 if last else start) * width)


@columnwise("out")
def reverse(seq: int, offsets: Array, x: Array, out: Array) -> None:
    width, start, last = x.shape[1], offsets[seq], offsets[seq + 1] - 1
    if start == last:
        copy(x, start * width, width, out, start * width)
    elif width == 1:
        for t in range(last + 1 - start):
            out.flat[start + t] = x.flat[last - t]
    else:
        for t in range(last + 1 - start):
            copy(x, (last - t) * width, width, out, (start + t) * width)


@columnwise("out")
def mask(seq: int, lengths: Array, one: Array, out: Array) -> None:
    """Put ones at the start of a row of zeros."""
    width = out.shape[1]
    repeat(one, 0, 1, min(lengths[seq], width), out, seq * width)
