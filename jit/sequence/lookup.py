"""Reading and adding rows by id. The ids have been checked."""

import numpy as np

from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.simd import lanes, load, prefetch, store
from lodtensor.jit.kernel import Kernel, columnwise
from lodtensor.jit.sequence.layout import as_matrix, part_count
from lodtensor.jit.sequence.move import ROWS_AHEAD, copy, copy_each, fill_words
from lodtensor.jit.sizes import Dim, never_negative

CHUNK = 64  # ids in one item
# Every thread reads all the ids, which on the CPU pays only if the rows are at least this wide.
SHARED_WIDTH = 64


@columnwise("out")
def take_rows(chunk: int, ids: Array, table: Array, padding: int, out: Array) -> None:
    width, start, stop = table.shape[1], chunk * CHUNK, min((chunk + 1) * CHUNK, len(ids))
    if width == 1 and padding < 0:
        for row in range(start, stop):
            out.flat[row] = table.flat[ids.flat[row]]
        return
    for row in range(start, stop):
        own = ids.flat[row]
        if own == padding:
            fill_words(out, row * width, width, 0)
        else:
            ahead = (ids.flat[min(row + ROWS_AHEAD, len(ids) - 1)] - own) * width
            copy_each(table, own * width, 0, ahead, width, 1, out, row * width)


@columnwise("out")
def add_rows(part: int, parts: int, ids: Array, values: Array, out: Array) -> None:
    """out[ids[k]] += values[k], in order, for the ids in one part of out's rows."""
    height, width = out.shape
    low, high = height * part // parts, height * (part + 1) // parts
    for row in range(len(ids)):
        if not low <= ids[row] < high:
            continue
        if width == 1:
            out.flat[ids[row]] += values.flat[row]
            continue
        own, later = ids[row] * width, ids[min(row + ROWS_AHEAD, len(ids) - 1)] * width
        for col in range(0, width, lanes(out)):
            at, left = own + col, width - col
            prefetch(out, later + col)
            store(out, at, left, load(out, at, left) + load(values, row * width + col, left))


@Kernel
def scatter(seq: int, offsets: Array, ids: Array, updates: Array, x: Array, out: Array) -> None:
    """Row `seq` of x, with each of the sequence's updates added at its place."""
    size, width = x.shape[1], updates.shape[1]
    copy(x, seq * size, size, out, seq * size)
    for row in range(offsets[seq], offsets[seq + 1]):
        at = seq * size + ids.flat[row] * width
        if width == 1:
            out.flat[at] += updates.flat[row]
            continue
        for col in range(width):
            out.flat[at + col] += updates[row, col]


@columnwise("out")
def gather(seq: int, offsets: Array, ids: Array, x: Array, out: Array) -> None:
    """The places of row `seq` of x that the sequence's ids name."""
    size, width = x.shape[1], out.shape[1]
    start, stop = offsets.flat[seq], offsets.flat[seq + 1]
    if width == 1:
        for row in range(start, stop):
            out.flat[row] = x.flat[seq * size + ids.flat[row]]
        return
    for row in range(start, stop):
        copy(x, seq * size + ids.flat[row] * width, width, out, row * width)


def sum_rows_by_id(ids: Array, values: Array, height: Dim) -> Array:
    """`height` rows of zeros, with `values[k]` added to row `ids[k]`."""
    out = arrays.zeros(values, (height, *values.shape[1:]), "f8" if values.itemsize > 4 else "f4")
    terms = as_matrix(values).astype(out.dtype, copy=False)
    is_shared = never_negative(terms.shape[1] - SHARED_WIDTH) or arrays.on_gpu(terms)
    parts = part_count(height, terms) if is_shared else 1
    add_rows(parts, parts, ids.astype(np.int64, copy=False), terms, as_matrix(out))
    return out.astype(values.dtype, copy=False)
