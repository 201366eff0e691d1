"""A block's share of a product in the time loop, for four slots at a time.

The slots' rows are first interleaved in shared memory. A thread then sums some of the terms of four
columns for all four slots, and those partial sums meet in shared memory too. It keeps the weights
of its first terms in registers from step to step, and gets each of the others in one wide load.

Inner loops are `while` loops up to constants, since those over numba's `range` are not unrolled.
"""

import functools
import math
from typing import NamedTuple

from numba import cuda, int64, uint32

from lodtensor.jit.cache import helper
from lodtensor.jit.cuda.slots import COLUMNS
from lodtensor.jit.cuda.source import define, function_source
from lodtensor.jit.cuda.threads import THREADS, load_four, pointer, split, store_four
from lodtensor.jit.foreign import Native, Number, Pointer

MOST_TERMS = 2048  # of the rows that are in shared memory at a time
SKEW = 2  # between a thread's four partial sums, so that their readers meet in no bank


class Tiling(NamedTuple):
    """A pass takes four columns for each of `groups`, and cuts each sum into `parts`.

    The first `kept` rows of the weights lie in registers.
    """

    depth: int
    terms: int
    passes: int
    groups: int
    parts: int
    kept: int

    @staticmethod
    def of(depth: int, share: int, threads: int, room: int) -> "Tiling":
        """Each thread has `room` for so many terms in its registers."""
        passes = -(-share // (4 * threads))
        groups, terms = -(-share // (4 * passes)), min(depth, MOST_TERMS)
        # With more parts, adding them up would take longer than computing one.
        parts = min(threads // groups, math.isqrt(2 * terms))
        kept = min(room, terms // parts) * parts if passes == 1 else 0
        return Tiling(depth, terms, passes, groups, parts, kept)

    @property
    def rows_size(self) -> int:
        return 4 * self.terms

    @property
    def sums_size(self) -> int:
        return 16 * (self.groups * self.parts + SKEW)


# A pointer, the stride of its rows, and what picks a slot's row: a column of the table, which is
# then moved on by some rows, or with a column of -1 the slot itself.
Rows = tuple[Pointer, int, int, int]
Columns = tuple[int, int]
Four = tuple[Number, Number, Number, Number]
Sums = tuple[Four, Four, Four, Four]  # for each column, those of the slots
# What adds the kept terms, their weights, the other rows of the weights, and the pitch of those.
Weights = tuple[Native, tuple[Four, ...], Pointer, int]
Product = tuple[
    tuple[Rows, Rows, bool],  # out, start, and whether there is a start
    tuple[Rows, int],  # x, and the stride within its rows
    Weights,
    Columns,
    tuple[int, int, int, int, int, int],  # the `Tiling`
    tuple[Pointer, Pointer],  # room in shared memory for the rows, and for the partial sums
    Number,  # zero
]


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
def first_kept(source: Pointer, pitch: int, columns: Columns, groups: int, parts: int) -> Pointer:
    """Where the weights start that this thread keeps. An idle one gets any."""
    part, group = split(uint32(cuda.threadIdx.x), groups)
    is_busy = part < parts and 4 * group < columns[1]
    return pointer(source, part * pitch + columns[0] + 4 * group if is_busy else 0)


@helper
def plus(sums: Four, x: Four, w: Number) -> Four:
    return sums[0] + x[0] * w, sums[1] + x[1] * w, sums[2] + x[2] * w, sums[3] + x[3] * w


@helper
def accumulate(sums: Sums, x: Four, w: Four) -> Sums:
    a, b, c, d = sums
    return plus(a, x, w[0]), plus(b, x, w[1]), plus(c, x, w[2]), plus(d, x, w[3])


@functools.cache
def adder_of_kept(count: int) -> Native:
    """Spelt out, since only constants can index registers."""
    terms = [f"sums = accumulate(sums, load_four(x, {k} * step), w[{k}])" for k in range(count)]
    source = function_source(["sums", "x", "step", "w"], [*terms, "return sums"])
    return helper(define(source, {"accumulate": accumulate, "load_four": load_four}))


@helper
def add_terms(sums: Sums, x: Pointer, w: Pointer, pitch: int, count: int, own: Columns) -> Sums:
    """Of `count` terms, this thread's: one part of so many."""
    (part, parts), k = own, 0
    while k < count - count % parts:
        sums = accumulate(sums, load_four(x, 4 * k), load_four(w, pitch * k))
        k += parts
    if part < count % parts:
        sums = accumulate(sums, load_four(x, 4 * k), load_four(w, pitch * k))
    return sums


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
def stage_rows(x: tuple[Pointer, ...], step: int, top: int, height: int, staged: Pointer) -> None:
    thread, done = uint32(cuda.threadIdx.x), 0
    while done < height - height % THREADS:
        store_four(staged, 4 * (done + thread), across_rows(x, (top + done + thread) * step))
        done += THREADS
    if thread < height % THREADS:
        store_four(staged, 4 * (done + thread), across_rows(x, (top + done + thread) * step))


@helper
def store_sums(out: Pointer, at: int, sums: Four, is_single: bool) -> None:
    """For a single slot, the compiler can then drop all work on the others."""
    store_four(out, at, (sums[0], sums[0], sums[0], sums[0]) if is_single else sums)


@helper
def partial_sums(
    product: Product, x: tuple[Pointer, ...], left: int, count: int, is_single: bool
) -> None:
    """For `count` of the block's columns, from `left` on."""
    _, (_, step), (add_kept, in_registers, matrix, pitch), _, tiling, (staged, out), zero = product
    depth, terms, _, groups, parts, kept = tiling
    thread = uint32(cuda.threadIdx.x)
    part, group = split(thread, groups)
    is_busy, zeros = part < parts and 4 * group < count, (zero, zero, zero, zero)
    sums, own = (zeros, zeros, zeros, zeros), pointer(staged, 4 * part * is_busy)
    w, height = pointer(matrix, (part * pitch + left + 4 * group) * is_busy), terms - kept
    stage_rows(x, step, 0, terms, staged)
    cuda.syncthreads()
    if is_busy:
        sums = add_kept(sums, own, 4 * parts, in_registers)
        sums = add_terms(sums, pointer(own, 4 * kept), w, pitch, height, (part, parts))
    top = terms
    while top < depth:
        height = min(terms, depth - top)
        cuda.syncthreads()
        stage_rows(x, step, top, height, staged)
        cuda.syncthreads()
        if is_busy:
            rest = pointer(w, (top - kept) * pitch)
            sums = add_terms(sums, own, rest, pitch, height, (part, parts))
        top += terms
    if is_busy:
        apart = 4 * (groups * parts + SKEW)
        store_sums(out, 4 * thread, sums[0], is_single)
        store_sums(out, 4 * thread + apart, sums[1], is_single)
        store_sums(out, 4 * thread + 2 * apart, sums[2], is_single)
        store_sums(out, 4 * thread + 3 * apart, sums[3], is_single)
    cuda.syncthreads()


@helper
def finish(product: Product, out: tuple[Pointer, ...], col: int, total: Four) -> None:
    """Add a column's partial sums to what it starts from, and store it for each slot."""
    _, _, _, groups, parts, _ = product[4]
    group, place = split(col, 4)
    sums, part = pointer(product[5][1], 4 * (place * (groups * parts + SKEW) + group)), 0
    while part < parts:
        a, b, c, d = load_four(sums, 4 * part * groups)
        total, part = (total[0] + a, total[1] + b, total[2] + c, total[3] + d), part + 1
    out[3][col], out[2][col], out[1][col], out[0][col] = total[3], total[2], total[1], total[0]


@helper
def from_column(rows: Rows, col: int) -> Rows:
    return pointer(rows[0], col), rows[1], rows[2], rows[3]


@helper
def multiply_slots(table: Pointer, slot: int, last: int, product: Product, is_single: bool) -> None:
    (out, start, has_start), (x, _), _, (first, width), tiling, _, zero = product
    passes, groups = tiling[2:4]
    zeros, left = (zero, zero, zero, zero), 0
    while left < 4 * groups * passes:
        count, col = min(4 * groups, width - left), int64(uint32(cuda.threadIdx.x))
        starts = four_rows(from_column(start, first + left), table, slot, last)
        # A thread's first two are read early, so that they have arrived when they are needed.
        a = across_rows(starts, col) if has_start and col < count else zeros
        b = across_rows(starts, col + THREADS) if has_start and col + THREADS < count else zeros
        partial_sums(product, four_rows(x, table, slot, last), left, count, is_single)
        targets = four_rows(from_column(out, first + left), table, slot, last)
        while col < count:
            finish(product, targets, col, a)
            col, a = col + THREADS, b
            b = across_rows(starts, col + THREADS) if has_start and col + THREADS < count else zeros
        left += 4 * groups


@helper
def multiply(table: Pointer, live: int, product: Product) -> None:
    """Some columns of out = start + x @ weights. The whole block must call this."""
    if live == 1:
        multiply_slots(table, 0, 0, product, True)
    else:
        slot = 0
        while slot < live:
            multiply_slots(table, slot, live - 1, product, False)
            slot += 4
