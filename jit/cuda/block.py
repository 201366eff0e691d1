"""What the time loop is made of, besides nests. A block runs up to `SLOTS` sequences abreast.

They come longest first, so the live ones are always the first slots. A view is given as
(pointer, stride, indices), where the indices pick a row for each slot.
"""

from numba import cuda

from lodtensor.jit import math
from lodtensor.jit.cache import helper
from lodtensor.jit.cuda.threads import THREADS, WARP, across, pointer
from lodtensor.jit.foreign import Number, Pointer

SLOTS = 4  # `sequences`, `rows_at` and `multiply` spell each one out, to keep them in registers
MOST_SHARERS = 8  # threads that sum one column of a narrow product

Slots = tuple[int, int, int, int]  # a number for each
Walk = tuple[int, int, int, int, int, Pointer, Pointer]
Weights = tuple[Pointer, int, int, int, int]


@helper
def sequence(walk: Walk, first: int, slot: int) -> tuple[int, int, int]:
    """The number, first row and length of the sequence in a slot. A spare slot has length -1."""
    batch, slots, steps, spacing, stride, order, offsets = walk
    is_spare = slot >= slots or first + slot >= batch
    seq = first if is_spare else first + slot
    row = seq * spacing
    if steps < 0:
        seq = order[seq]
        row = offsets[seq]
        steps = offsets[seq + 1] - row
    return seq, row - (steps - 1) * stride if stride < 0 else row, -1 if is_spare else steps


@helper
def sequences(walk: Walk, first: int) -> tuple[Slots, Slots, Slots]:
    """The numbers, the first rows and the lengths of all slots."""
    a, b = sequence(walk, first, 0), sequence(walk, first, 1)
    c, d = sequence(walk, first, 2), sequence(walk, first, 3)
    return (a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1]), (a[2], b[2], c[2], d[2])


@helper
def rows_at(t: int, stride: int, starts: Slots, lengths: Slots) -> tuple[Slots, int]:
    """Each slot's row at a step, and how many are live. The others repeat the first one's."""
    a, moved = starts[0] + t * stride, t * stride
    b = starts[1] + moved if t < lengths[1] else a
    c = starts[2] + moved if t < lengths[2] else a
    d = starts[3] + moved if t < lengths[3] else a
    return (a, b, c, d), 1 + (t < lengths[1]) + (t < lengths[2]) + (t < lengths[3])


@helper
def copy_row(lane: int, step: int, width: int, source: Pointer, target: Pointer) -> None:
    for col in range(lane, width, step):
        target[col] = source[col]


@helper
def copy_matrix(depth: int, width: int, source: Pointer, pitch: int, target: Pointer) -> None:
    for at in range(cuda.threadIdx.x, depth * width, THREADS):
        target[at // width * pitch + at % width] = source[at]


@helper
def sharers(depth: int, width: int) -> int:
    """How many threads split each column's sum, so that a narrow product fills the block."""
    count = 1
    while 2 * count <= min(MOST_SHARERS, WARP, THREADS // width) and depth % (2 * count) == 0:
        count *= 2
    return count


@helper
def row_of(view: tuple[Pointer, int], index: int) -> Pointer:
    return pointer(view[0], view[1] * index)


@helper
def finish(out: Pointer, start: Pointer, has_start: bool, col: int, total: Number) -> None:
    out[col] = start[col] + total if has_start else total


@helper
def multiply(
    live: int,
    out: Pointer,
    x: Pointer,
    start: Pointer,
    step: int,
    has_start: bool,
    weights: Weights,
    zero: Number,
) -> None:
    """out = start + x @ weights for the live slots, reading each weight once for all of them.

    `step` is the stride of a row of x.
    """
    matrix, pitch, depth, width, count = weights
    part, own = cuda.threadIdx.x % count, cuda.threadIdx.x // count
    x0, x1 = row_of(x, x[2][0]), row_of(x, x[2][1])
    x2, x3 = row_of(x, x[2][2]), row_of(x, x[2][3])
    for first in range(0, width, THREADS // count):
        col = min(first + own, width - 1)  # a thread past the edge still joins in the shuffles
        a = b = c = d = zero
        if live == 1:
            for turn in range(depth // count):
                k = turn * count + part
                a += x0[k * step] * matrix[k * pitch + col]
        else:
            for turn in range(depth // count):
                k = turn * count + part
                weight = matrix[k * pitch + col]
                a, b = a + x0[k * step] * weight, b + x1[k * step] * weight
                c, d = c + x2[k * step] * weight, d + x3[k * step] * weight
            b = across(math.add, b, count)
            c, d = across(math.add, c, count), across(math.add, d, count)
        a = across(math.add, a, count)
        if part == 0 and first + own < width:
            finish(row_of(out, out[2][0]), row_of(start, start[2][0]), has_start, col, a)
            if live > 1:
                finish(row_of(out, out[2][1]), row_of(start, start[2][1]), has_start, col, b)
            if live > 2:
                finish(row_of(out, out[2][2]), row_of(start, start[2][2]), has_start, col, c)
            if live > 3:
                finish(row_of(out, out[2][3]), row_of(start, start[2][3]), has_start, col, d)
