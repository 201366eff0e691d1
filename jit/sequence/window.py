"""Windows that slide along each sequence."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.sharing import Span
from lodtensor.jit.cpu.simd import (
    fold_add,
    keep,
    lanes,
    load,
    prefetch,
    span,
    spread,
    store,
    windows,
)
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel, columnwise
from lodtensor.jit.sequence.columns import BLOCK
from lodtensor.jit.sequence.move import AHEAD, copy, copy_each, fill_words


@helper
def unfold_words(
    x: Array,
    first: int,
    stop: int,
    size: int,
    count: int,
    filler: Number,
    out: Array,
    at: int,
    end: int,
    limit: int,
) -> None:
    """Fill out from `at` to `end` with windows, `count` at a time, spilling up to `limit`."""
    while at < end:
        prefetch(out, at + AHEAD * lanes(x))
        first = min(first, stop)
        words = keep(load(x, first, x.size - first), stop - first, filler)
        store(out, at, limit - at, windows(words, size))
        first, at = first + count, at + count * size


@columnwise("x")
def unfold(
    seqs: Span, offsets: Array, shift: int, size: int, x: Array, filler: Array, out: Array
) -> None:
    (low, high), width = span(seqs), x.shape[1]
    count, word, limit = size * width, filler.flat[0], offsets[high] * size
    abreast = lanes(x) // size if width == 1 and size < lanes(x) else 0
    for seq in range(low, high):
        start, stop = offsets.flat[seq], offsets.flat[seq + 1]
        row = start
        while row < stop:
            first, at = row + shift, row * count
            if abreast and start <= first:
                unfold_words(x, first, stop, size, abreast, word, out, at, stop * size, limit)
                row = stop
            elif start <= first <= stop - size:
                whole = min(stop - size - first + 1, stop - row)
                copy_each(x, first * width, width, AHEAD * lanes(x), count, whole, out, at)
                row += whole
            else:
                before = min(max(start - first, 0), size) * width
                end = max(min(stop - first, size) * width, before)
                fill_words(out, at, count, word)
                copy(x, first * width + before, end - before, out, at + before)
                row += 1


@columnwise("out")
def fold(seq: int, offsets: Array, shift: int, size: int, x: Array, out: Array) -> None:
    """The transpose of `unfold`: a row is place k of the window of row - shift - k."""
    width, start, stop = out.shape[1], offsets[seq], offsets[seq + 1]
    for row in range(start, stop):
        low, high = max(row - shift - stop + 1, 0), min(row - shift - start + 1, size)
        if width == 1:
            number = out.dtype.type(0)
            for k in range(low, high):
                number += x.flat[(row - shift - k) * size + k]
            out.flat[row] = number
            continue
        for col in range(0, width, lanes(out)):
            total = spread(out, 0.0)
            for k in range(low, high):
                total += load(x, ((row - shift - k) * size + k) * width + col, width - col)
            store(out, row * width + col, width - col, total)


@Kernel
def count_windows(seq: int, offsets: Array, stride: int, out: Array) -> None:
    out[seq] = (offsets[seq + 1] - offsets[seq] + stride - 1) // stride


@columnwise("out")
def set_apart(
    seq: int,
    offsets: Array,
    bounds: Array,
    gap: int,
    shift: int,
    stride: int,
    x: Array,
    out: Array,
    picks: Array,
) -> None:
    """Copy a sequence behind `gap` rows of zeros, and note the row where each window starts.

    `bounds` are the offsets of the windows. The last sequence has zeros after it too.
    """
    width, first, count = x.shape[1], offsets[seq], offsets[seq + 1] - offsets[seq]
    start = first + (seq + 1) * gap
    fill_words(out, (start - gap) * width, gap * width, 0)
    copy(x, first * width, count * width, out, start * width)
    if seq == len(offsets) - 2:
        fill_words(out, (start + count) * width, gap * width, 0)
    for t in range(bounds[seq + 1] - bounds[seq]):
        picks[bounds[seq] + t] = start + shift + t * stride


@columnwise("out")
def spread_rows(seq: int, offsets: Array, bounds: Array, stride: int, x: Array, out: Array) -> None:
    """Fill the rows within `bounds` with those of a sequence, `stride` apart, and zeros between."""
    width = x.shape[1]
    for t in range(offsets[seq + 1] - offsets[seq]):
        row = bounds[seq] + t * stride
        copy(x, (offsets[seq] + t) * width, width, out, row * width)
        fill_words(out, (row + 1) * width, (min(stride, bounds[seq + 1] - row) - 1) * width, 0)


@columnwise("x")
def row_conv(seq: int, offsets: Array, step: int, x: Array, weight: Array, out: Array) -> None:
    """out[row] = the sum over k of x[row + k * step] * weight[k], where step is 1 or -1."""
    width, start, stop = x.shape[1], offsets[seq], offsets[seq + 1]
    if width == 1 and step > 0:
        for row in range(start, stop, lanes(x)):
            total = spread(x, 0.0)
            for k in range(min(len(weight), stop - row)):
                left = stop - row - k
                total += keep(load(x, row + k, left) * weight.flat[k], left, 0.0)
            store(out, row, stop - row, total)
        return
    for row in range(start, stop):
        taps = min(len(weight), stop - row if step > 0 else row - start + 1)
        if width == 1:
            number = out.dtype.type(0)
            for k in range(taps):
                number += x.flat[row + k * step] * weight.flat[k]
            out.flat[row] = number
            continue
        for col in range(0, width, lanes(x)):
            total, left, at = spread(x, 0.0), width - col, row * width + col
            prefetch(x, at + len(weight) * width + AHEAD * lanes(x))
            prefetch(out, at + AHEAD * lanes(x))
            place, own = at, col
            while own < taps * width:
                total += load(x, place, left) * load(weight, own, left)
                place, own = place + step * width, own + width
            store(out, at, left, total)


@columnwise("late")
def correlate(part: int, offsets: Array, early: Array, late: Array, sums: Array) -> None:
    """sums[part, k] += early[row] * late[row + k], over one part of the sequences."""
    parts, size, width = sums.shape
    count = len(offsets) - 1
    for seq in range(count * part // parts, count * (part + 1) // parts):
        for block in range(offsets[seq], offsets[seq + 1], BLOCK):
            for k in range(size):
                stop, at = min(block + BLOCK, offsets[seq + 1] - k), (part * size + k) * width
                if width == 1:
                    total = spread(late, 0.0)
                    for row in range(block, stop, lanes(late)):
                        total += load(early, row, stop - row) * load(late, row + k, stop - row)
                    sums.flat[at] += fold_add(total)
                    continue
                for col in range(0, width, lanes(late)):
                    total, left = spread(late, 0.0), width - col
                    for place in range(block * width + col, stop * width, width):
                        total += load(early, place, left) * load(late, place + k * width, left)
                    store(sums, at + col, left, load(sums, at + col, left) + total)
