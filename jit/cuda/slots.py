"""The table in a block's shared memory that says which sequence is in each slot of its team.

They come longest first, so the live ones are always the first slots.
"""

import numpy as np
from numba import cuda, int32, uint32

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cuda.threads import THREADS, WARP, pointer
from lodtensor.jit.foreign import Pointer

COLUMNS = 3  # the sequence's number, the row of its first step, and its length
NUMBER, FIRST, LENGTH = range(COLUMNS)

# With `steps` below zero, the schedule has the sequences. Otherwise they start `spacing` apart.
Walk = tuple[int, int, int, Pointer]  # steps, spacing, stride, schedule


def schedule_of(offsets: Array) -> Array:
    """The columns of the table for a whole batch."""
    order = np.argsort(shortfalls := offsets[:-1] - offsets[1:])
    return np.array([order, offsets[order], -shortfalls[order]]).T


@helper
def sequence(walk: Walk, rank: int) -> tuple[int, int, int]:
    """The columns for the longest sequence but `rank`."""
    steps, spacing, stride, schedule = walk
    number, row, at = rank, rank * spacing, COLUMNS * rank
    if steps < 0:
        number, row, steps = schedule[at + NUMBER], schedule[at + FIRST], schedule[at + LENGTH]
    return number, row - (steps - 1) * stride if stride < 0 else row, steps


@helper
def fill(table: Pointer, walk: Walk, rank: int, teams: int, count: int) -> None:
    """Teams take the sequences in turn, which evens their work. The whole block calls this."""
    cuda.syncthreads()
    slot = cuda.threadIdx.x
    if slot < count:
        entry = pointer(table, COLUMNS * slot)
        entry[NUMBER], entry[FIRST], entry[LENGTH] = sequence(walk, rank + slot * teams)
    cuda.syncthreads()


@helper
def still_live(table: Pointer, live: int, t: int) -> int:
    while live > 0 and table[COLUMNS * (live - 1) + LENGTH] <= t:
        live -= 1
    return live


@helper
def divided(members: int, thread: int, count: int) -> tuple[int, int, int]:
    """A team's warps, shared out over some slots: this thread's slot, lane and number of lanes."""
    warps = uint32(members * (THREADS // WARP)) // uint32(max(count, 1))
    lanes = uint32(warps * WARP)
    slot = uint32(thread) // lanes
    return int32(slot), int32(thread - slot * lanes), int32(lanes)


@helper
def copy_row(lane: int, lanes: int, width: int, source: Pointer, target: Pointer) -> None:
    while lane < width:
        target[lane] = source[lane]
        lane += lanes
