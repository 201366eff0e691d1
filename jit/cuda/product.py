"""A block's share of a product in the time loop, for four slots at a time.

The slots' rows are first interleaved in shared memory. A thread then sums some of the terms of four
columns for all four slots, from two wide loads for each term. Those partial sums meet in shared
memory too.
"""

import math
from typing import NamedTuple

from numba import cuda

from lodtensor.jit.cache import helper
from lodtensor.jit.cuda.slots import COLUMNS
from lodtensor.jit.cuda.threads import THREADS, afresh, load_four, pointer, store_four
from lodtensor.jit.foreign import Number, Pointer

MOST_TERMS = 2048  # that are in shared memory at a time
SKEW = 2  # between a thread's four partial sums, so that their readers meet in no bank

# A pointer, the stride of its rows, and what picks a slot's row: a column of the table, which is
# then moved on by some rows, or with a column of -1 the slot itself.
Rows = tuple[Pointer, int, int, int]
Columns = tuple[int, int]
Four = tuple[Number, Number, Number, Number]


class Tiling(NamedTuple):
    """One pass takes four columns for each of `groups`, and cuts each sum into `parts`."""

    depth: int
    terms: int
    groups: int
    parts: int

    @staticmethod
    def of(depth: int, share: int, threads: int = THREADS) -> "Tiling":
        passes = -(-share // threads)
        groups, terms = -(-share // (4 * passes)), min(depth, MOST_TERMS)
        # With more parts, adding them up would take longer than computing one.
        return Tiling(depth, terms, groups, min(threads // groups, math.isqrt(2 * terms)))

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
    for at in range(4 * cuda.threadIdx.x, depth * share, 4 * THREADS):
        row, col = at // share, at % share
        store_four(target, at, load_four(source, row * pitch + (first + col if col < count else 0)))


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
def partial_sums(
    x: tuple[Pointer, ...],
    step: int,
    weights: tuple[Pointer, int, int],
    tiling: tuple[int, int, int, int],
    spaces: tuple[Pointer, Pointer],
    zero: Number,
) -> None:
    (matrix, pitch, count), (depth, terms, groups, parts), (staged, sums) = weights, tiling, spaces
    thread = afresh(cuda.threadIdx.x)
    part, col = thread // groups, 4 * (thread % groups)
    is_busy = part < parts and col < count
    a = b = c = d = zero, zero, zero, zero
    for top in range(0, depth, terms):
        height = min(terms, depth - top)
        if top:
            cuda.syncthreads()
        for k in range(thread, height, THREADS):
            store_four(staged, 4 * k, across_rows(x, (top + k) * step))
        cuda.syncthreads()
        if is_busy:
            for k in range(part, height, parts):
                own, w = load_four(staged, 4 * k), load_four(matrix, (top + k) * pitch + col)
                a, b = plus(a, own, w[0]), plus(b, own, w[1])
                c, d = plus(c, own, w[2]), plus(d, own, w[3])
    if is_busy:
        apart = 4 * (groups * parts + SKEW)
        store_four(sums, 4 * thread, a)
        store_four(sums, 4 * thread + apart, b)
        store_four(sums, 4 * thread + 2 * apart, c)
        store_four(sums, 4 * thread + 3 * apart, d)
    cuda.syncthreads()


@helper
def multiply(
    table: Pointer,
    live: int,
    ends: tuple[Rows, Rows, bool],
    x: tuple[Rows, int],
    weights: tuple[Pointer, int, Columns],
    tiling: tuple[int, int, int, int],
    spaces: tuple[Pointer, Pointer],
    zero: Number,
) -> None:
    """Some columns of out = start + x @ weights. The whole block must call this.

    `ends` is (out, start, whether there is a start), and x comes with the stride within a row.
    `weights` is the matrix from the first of the columns on, its pitch, and the columns.
    """
    (out, start, has_start), (matrix, pitch, (first, width)) = ends, weights
    groups, parts = tiling[2:]
    thread, last = afresh(cuda.threadIdx.x), live - 1
    for slot in range(0, live, 4):
        for left in range(0, width, 4 * groups):
            count = min(4 * groups, width - left)
            col, total = first + left + thread, (zero, zero, zero, zero)
            if has_start and thread < count:  # early, so that it has arrived when it is needed
                total = across_rows(four_rows(start, table, slot, last), col)
            rows, block = four_rows(x[0], table, slot, last), (pointer(matrix, left), pitch, count)
            partial_sums(rows, x[1], block, tiling, spaces, zero)
            if thread < count:
                at = thread % 4 * (groups * parts + SKEW) + thread // 4
                for part in range(parts):
                    own = load_four(spaces[1], 4 * (at + part * groups))
                    total = (
                        total[0] + own[0],
                        total[1] + own[1],
                        total[2] + own[2],
                        total[3] + own[3],
                    )
                targets = four_rows(out, table, slot, last)
                targets[3][col], targets[2][col] = total[3], total[2]
                targets[1][col], targets[0][col] = total[1], total[0]
