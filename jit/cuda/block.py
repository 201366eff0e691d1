"""What the time loop is made of, besides nests. A block runs up to `SLOTS` sequences abreast.

They come longest first, so the live ones are always the first slots. A view is given as
(pointer, stride, indices), where the indices pick a row for each slot.
"""

from numba import cuda

from lodtensor.jit import math
from lodtensor.jit.cache import helper
from lodtensor.jit.cuda.threads import THREADS, WARP, across, afresh, load_four, pointer
from lodtensor.jit.foreign import Number, Pointer

SLOTS = 4  # `sequences`, `rows_at` and `multiply` spell each one out, to keep them in registers
FEWEST_TERMS = 8  # that a thread sums, as shuffles would cost more than fewer do

Slots = tuple[int, int, int, int]  # a number for each
Walk = tuple[int, int, int, int, int, Pointer, Pointer]
Weights = tuple[Pointer, bool, int, int, int]
Rows = tuple[Pointer, int, Slots]
Ends = tuple[Rows, Rows, bool]
Columns = tuple[int, int]
Four = tuple[Number, Number, Number, Number]


@helper
def sequence(walk: Walk, first: int, slot: int) -> tuple[int, int, int]:
    """The number, first row and length of the sequence in a slot. A spare slot has length -1."""
    batch, slots, steps, spacing, stride, order, offsets = walk
    is_spare = slot >= slots or first + slot >= batch
    seq = min(first, batch - 1) if is_spare else first + slot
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
def own_columns(width: int, share: int, member: int) -> Columns:
    """The first of the columns that a member of a team computes, and how many. It may have none."""
    first = min(member * share, width)
    return first, min(share, width - first)


@helper
def copy_matrix(
    depth: int, width: int, columns: Columns, source: Pointer, pitch: int, target: Pointer
) -> None:
    first, count = columns
    for at in range(cuda.threadIdx.x, depth * count, THREADS):
        target[at // count * pitch + at % count] = source[at // count * width + first + at % count]


@helper
def sharers(depth: int, width: int) -> int:
    """How many threads split each column's sum, so that a narrow product fills the block."""
    count = 1
    while 2 * count <= min(WARP, THREADS // ((width + 3) // 4), depth // FEWEST_TERMS):
        count *= 2
    return count


@helper
def row_of(view: Rows, slot: int, first: int) -> Pointer:
    return pointer(view[0], view[1] * view[2][slot] + first)


@helper
def four(matrix: Pointer, at: int, last: int, is_resident: bool) -> Four:
    """Four weights of a row, which ends at `at + last`. Resident rows are aligned and padded."""
    if is_resident:
        return load_four(matrix, at)  # type: ignore[no-any-return]
    b, c, d = at + min(1, last), at + min(2, last), at + min(3, last)
    return matrix[at], matrix[b], matrix[c], matrix[d]


@helper
def plus(sums: Four, x: Number, w: Four) -> Four:
    return sums[0] + x * w[0], sums[1] + x * w[1], sums[2] + x * w[2], sums[3] + x * w[3]


@helper
def finish(ends: Ends, slot: int, col: int, sums: Four, count: int, stored: int) -> None:
    """Add up the sums of `count` threads, and store some columns. The whole warp must call this."""
    out, start, has_start = ends
    target, source = row_of(out, slot, col), row_of(start, slot, col)
    a, b = across(math.add, sums[0], count), across(math.add, sums[1], count)
    c, d = across(math.add, sums[2], count), across(math.add, sums[3], count)
    if stored > 0:
        target[0] = source[0] + a if has_start else a
    if stored > 1:
        target[1] = source[1] + b if has_start else b
    if stored > 2:
        target[2] = source[2] + c if has_start else c
    if stored > 3:
        target[3] = source[3] + d if has_start else d


@helper
def multiply(
    live: int, ends: Ends, x: Rows, step: int, weights: Weights, columns: Columns, zero: Number
) -> None:
    """Some columns of out = start + x @ weights, reading each weight once for all live slots.

    `ends` is (out, start, whether there is a start), and `step` the stride of a row of x. The
    matrix begins at the first of the columns. A thread takes four, so that it loads less for each.
    """
    matrix, is_resident, pitch, depth, count = weights
    first, width = columns
    thread = afresh(cuda.threadIdx.x)
    part, own = thread % count, 4 * (thread // count)
    x0, x1, x2, x3 = row_of(x, 0, 0), row_of(x, 1, 0), row_of(x, 2, 0), row_of(x, 3, 0)
    for done in range(0, width, 4 * THREADS // count):
        col, stored = done + own, width - done - own
        terms = depth if stored > 0 else 0  # a thread past the edge still joins in the shuffles
        a = b = c = d = zero, zero, zero, zero
        if live == 1:
            for k in range(part, terms, count):
                a = plus(a, x0[k * step], four(matrix, k * pitch + col, stored - 1, is_resident))
        else:
            for k in range(part, terms, count):
                w = four(matrix, k * pitch + col, stored - 1, is_resident)
                a, b = plus(a, x0[k * step], w), plus(b, x1[k * step], w)
                c, d = plus(c, x2[k * step], w), plus(d, x3[k * step], w)
        col, stored = first + min(col, width), stored if part == 0 else 0
        finish(ends, 0, col, a, count, stored)
        if live > 1:
            finish(ends, 1, col, b, count, stored)
        if live > 2:
            finish(ends, 2, col, c, count, stored)
        if live > 3:
            finish(ends, 3, col, d, count, stored)
