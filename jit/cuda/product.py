"""A block's share of a product in the time loop, for four slots at a time.

The slots' rows are first interleaved in shared memory. A thread then sums some of the terms of four
columns for all four slots, from two wide loads for each term. Those partial sums meet in shared
memory too.

Inner loops are `while` loops up to constants, since those over numba's `range` are not unrolled.
"""

import math
from typing import NamedTuple

from numba import cuda, int64, uint32

from lodtensor.jit.cache import helper
from lodtensor.jit.cuda.slots import COLUMNS
from lodtensor.jit.cuda.threads import THREADS, load_four, pointer, split, store_four
from lodtensor.jit.foreign import Number, Pointer

MOST_TERMS = 2048  # that are in shared memory at a time
SKEW = 2  # between a thread's four partial sums, so that their readers meet in no bank

# A pointer, the stride of its rows, and what picks a slot's row: a column of the table, which is
# then moved on by some rows, or with a column of -1 the slot itself.
Rows = tuple[Pointer, int, int, int]
Columns = tuple[int, int]
Four = tuple[Number, Number, Number, Number]
Sums = tuple[Four, Four, Four, Four]  # for each column, those of the slots


class Tiling(NamedTuple):
    """Each pass takes four columns for each of `groups`, and cuts each sum into `parts`."""

    depth: int
    terms: int
    passes: int
    groups: int
    parts: int

    @staticmethod
    def of(depth: int, share: int, threads: int) -> "Tiling":
        passes = -(-share // threads)
        groups, terms = -(-share // (4 * passes)), min(depth, MOST_TERMS)
        # With more parts, adding them up would take longer than computing one.
        return Tiling(depth, terms, passes, groups, min(threads // groups, math.isqrt(2 * terms)))

    @property
    def rows_size(self) -> int:
        return 4 * self.terms

    @property
    def sums_size(self) -> int:
        return 16 * (self.groups * self.parts + SKEW)


@helper
def own_columns(width: int, share: int, member: int) -> Columns:
    """The first of the columns that a member of a team computes, and how many. It may have none."""
    first = min(member * share, width)
    return first, min(share, width - first)


@helper
def copy_matrix(
    depth: int, columns: Columns, source: Pointer, pitch: int, target: Pointer, share: int
) -> None:
    first, count = columns
    at = int64(4 * uint32(cuda.threadIdx.x))
    while at < depth * share:
        row, col = split(at, share)
        store_four(target, at, load_four(source, row * pitch + (first + col if col < count else 0)))
        at += 4 * THREADS


@helper
def row_of(rows: Rows, table: Pointer, slot: int) -> Pointer:
    start, stride, column, moved = rows
    return pointer(start, stride * (slot if column < 0 else table[COLUMNS * slot + column] + moved))


@helper
def four_rows(rows: Rows, table: Pointer, slot: int, last: int) -> tuple[Pointer, ...]:
    """Slots past the last repeat it."""
    a, b = row_of(rows, table, slot), row_of(rows, table, min(slot + 1, last))
    return a, b, row_of(rows, table, min(slot + 2, last)), row_of(rows, table, min(slot + 3, last))


@helper
def across_rows(rows: tuple[Pointer, ...], at: int) -> Four:
    return rows[0][at], rows[1][at], rows[2][at], rows[3][at]


@helper
def plus(sums: Four, x: Four, w: Number) -> Four:
    return sums[0] + x[0] * w, sums[1] + x[1] * w, sums[2] + x[2] * w, sums[3] + x[3] * w


@helper
def accumulate(sums: Sums, x: Four, w: Four) -> Sums:
    a, b, c, d = sums
    return plus(a, x, w[0]), plus(b, x, w[1]), plus(c, x, w[2]), plus(d, x, w[3])


@helper
def stage_rows(x: tuple[Pointer, ...], step: int, top: int, height: int, staged: Pointer) -> None:
    thread, done = uint32(cuda.threadIdx.x), 0
    while done < height - height % THREADS:
        store_four(staged, 4 * (done + thread), across_rows(x, (top + done + thread) * step))
        done += THREADS
    if thread < height % THREADS:
        store_four(staged, 4 * (done + thread), across_rows(x, (top + done + thread) * step))


@helper
def add_terms(
    sums: Sums, x: Pointer, w: Pointer, pitch: int, height: int, part: int, parts: int
) -> Sums:
    """Every `parts`-th of the terms."""
    x, w, k = pointer(x, 4 * part), pointer(w, pitch * part), 0
    while k < height - height % parts:
        sums = accumulate(sums, load_four(x, 4 * k), load_four(w, pitch * k))
        k += parts
    if part < height % parts:
        sums = accumulate(sums, load_four(x, 4 * k), load_four(w, pitch * k))
    return sums


@helper
def partial_sums(
    x: tuple[Pointer, ...],
    step: int,
    weights: tuple[Pointer, int, int],
    tiling: tuple[int, int, int, int, int],
    spaces: tuple[Pointer, Pointer],
    zero: Number,
) -> None:
    (matrix, pitch, count), (staged, out) = weights, spaces
    depth, terms, _, groups, parts = tiling
    thread = uint32(cuda.threadIdx.x)
    part, col = thread // groups, 4 * (thread % groups)
    is_busy, zeros = part < parts and col < count, (zero, zero, zero, zero)
    sums = zeros, zeros, zeros, zeros
    for top in range(0, depth, terms):
        height = terms if depth % terms == 0 else min(terms, depth - top)
        if top:
            cuda.syncthreads()
        stage_rows(x, step, top, height, staged)
        cuda.syncthreads()
        if is_busy:
            own = pointer(matrix, top * pitch + col)
            sums = add_terms(sums, staged, own, pitch, height, part, parts)
    if is_busy:
        apart = 4 * (groups * parts + SKEW)
        store_four(out, 4 * thread, sums[0])
        store_four(out, 4 * thread + apart, sums[1])
        store_four(out, 4 * thread + 2 * apart, sums[2])
        store_four(out, 4 * thread + 3 * apart, sums[3])
    cuda.syncthreads()


@helper
def add_parts(total: Four, sums: Pointer, groups: int, parts: int) -> Four:
    part = 0
    while part < parts:
        a, b, c, d = load_four(sums, 4 * part * groups)
        total, part = (total[0] + a, total[1] + b, total[2] + c, total[3] + d), part + 1
    return total


@helper
def multiply(
    table: Pointer,
    live: int,
    ends: tuple[Rows, Rows, bool],
    x: tuple[Rows, int],
    weights: tuple[Pointer, int, Columns],
    tiling: tuple[int, int, int, int, int],
    spaces: tuple[Pointer, Pointer],
    zero: Number,
) -> None:
    """Some columns of out = start + x @ weights. The whole block must call this.

    `ends` is (out, start, whether there is a start), and x comes with the stride within a row.
    `weights` is the matrix from the first of the columns on, its pitch, and the columns.
    """
    (out, start, has_start), (matrix, pitch, (first, width)) = ends, weights
    passes, groups, parts = tiling[2:]
    thread, slot, last = uint32(cuda.threadIdx.x), 0, live - 1
    while slot < live:
        for left in range(0, 4 * groups * passes, 4 * groups):
            count = min(4 * groups, width - left)
            col, total = first + left + thread, (zero, zero, zero, zero)
            if has_start and thread < count:  # early, so that it has arrived when it is needed
                total = across_rows(four_rows(start, table, slot, last), col)
            rows, block = four_rows(x[0], table, slot, last), (pointer(matrix, left), pitch, count)
            partial_sums(rows, x[1], block, tiling, spaces, zero)
            if thread < count:
                at = thread % 4 * (groups * parts + SKEW) + thread // 4
                total = add_parts(total, pointer(spaces[1], 4 * at), groups, parts)
                targets = four_rows(out, table, slot, last)
                targets[3][col], targets[2][col] = total[3], total[2]
                targets[1][col], targets[0][col] = total[1], total[0]
        slot += 4
