"""The time loop. It knows no cell and no dtype, so it is compiled once.

Each thread has a few slots, and fills a free one with the longest sequence that nobody has
claimed. It plans a window of steps as a table of rows, runs the `ahead` instructions on the whole
table, and then the others step by step. Rows are read and written where they lie.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba

from lodtensor.jit import cache
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import frame, sharing
from lodtensor.jit.cpu.frame import ENTRY_BYTES, IS_FIRST, IS_LAST, LENGTH, VIEW_WORDS
from lodtensor.jit.cpu.machine import (
    WORD,
    copy_bytes,
    fetch_add,
    float_mode,
    flush_to_zero,
    observe,
    reserve,
    set_float_mode,
    words,
)
from lodtensor.jit.cpu.sharing import as_task, run_task
from lodtensor.jit.plan import Place

# The code of a plan: these words, then records of RECORD words. The first six bound the records
# of buffers, views, instructions ahead, instructions of the step, and memories.
BUFFERS, VIEWS, AHEAD, STEP, MEMORIES, END, ITEM_BYTES = range(7)
RECORD = 4

# The words of a job. OPERANDS is a Python tuple of arrays, and those up to CODE are arrays or zero.
# TWIN holds the words of another job. It runs as the second of two parts, and this as the first.
OPERANDS, TWIN, OFFSETS, ORDER, SOURCE, SCRATCH, CODE, BOARD = range(8)
BATCH, STEPS, TIME_MAJOR, REVERSE = range(8, 12)
PARTS, HELPERS, SLOTS, WINDOW, PART_BYTES, SOURCE_BYTES = range(12, 18)
JOB_WORDS = 18

# The scratch area starts with the count of claimed sequences and a request to stop.
CLAIMED, CANCELLED = 0, 128
HEADER_BYTES = 256

# A running sequence: its slot, number, next row, steps left, whether it is new, and its source.
RUN_WORDS = 7
SLOT, SEQ, ROW, LEFT, IS_NEW, SOURCE_START, SOURCE_LENGTH = range(RUN_WORDS)

SHARED_WORK = 60_000  # multiply-adds from which one instruction is worth sharing

# CPython's and NumPy's stable layouts: a tuple's items; an array's data, shape and strides.
TUPLE_ITEMS = tuple.__basicsize__ // WORD
ARRAY_DATA, _, ARRAY_SHAPE, ARRAY_STRIDES = (object.__basicsize__ // WORD + at for at in range(4))

AT_SLOT, AT_PREVIOUS, AT_NEXT, AT_WINDOW, AT_ROW, AT_SEQUENCE, AT_SOURCE = map(int, list(Place)[1:])


@helper
def operand(job: Any, index: int) -> tuple[int, int]:
    """An operand's address and stride. One with a single row serves all indices."""
    array = words(words(job[OPERANDS])[TUPLE_ITEMS + index])
    is_single = words(array[ARRAY_SHAPE])[0] == 1
    return array[ARRAY_DATA], 0 if is_single else words(array[ARRAY_STRIDES])[0]


@helper
def lay_out(job: Any, room: int, buffers: Any, views: Any) -> None:
    """Give each scratch buffer its part of `room`, and work out where every view is."""
    code = words(job[CODE])
    for at in range(code[BUFFERS], code[VIEWS], RECORD):
        index, place, stride = code[at], code[at + 1], code[at + 2]
        if index >= 0:
            buffers[at], buffers[at + 1] = operand(job, index)
            continue
        stride = stride or job[SOURCE_BYTES]
        rows = (
            job[WINDOW] if place == AT_WINDOW else job[SLOTS] * (2 if place == AT_PREVIOUS else 1)
        )
        buffers[at], buffers[at + 1] = room, stride
        room += rows * stride
    for at in range(code[VIEWS], code[AHEAD], RECORD):
        buffer = code[at]
        views[at + frame.ADDRESS] = buffers[buffer] + code[at + 1] if buffer else 0
        views[at + frame.STRIDE] = buffers[buffer + 1] if buffer else 0
        views[at + frame.PLACE], views[at + frame.WIDTH] = code[at + 2], code[at + 3]


@helper
def admit(job: Any, runs: int, live: int) -> tuple[int, bool]:
    """Fill free slots. Returns how many are now live, and whether sequences remain."""
    code, batch = words(job[CODE]), job[BATCH]
    while live < job[SLOTS]:
        first = fetch_add(job[SCRATCH] + CLAIMED, job[SLOTS] - live)
        last = min(first + job[SLOTS] - live, batch)
        for claim in range(first, last):
            seq = words(job[ORDER])[claim] if job[ORDER] else claim
            steps, stride = job[STEPS], batch if job[TIME_MAJOR] else 1
            start = seq if job[TIME_MAJOR] else seq * steps
            if job[OFFSETS]:
                start = words(job[OFFSETS])[seq]
                steps = words(job[OFFSETS])[seq + 1] - start
            if steps == 0:
                for at in range(code[MEMORIES], code[END], RECORD):
                    boot, final = operand(job, code[at + 1]), operand(job, code[at + 2])
                    copy_bytes(final[0] + final[1] * seq, boot[0] + boot[1] * seq, code[at + 3])
                continue
            run = words(runs + live * RUN_WORDS * WORD)
            run[SEQ], run[LEFT], run[IS_NEW] = seq, steps, 1
            run[ROW] = start + (steps - 1) * stride if job[REVERSE] else start
            run[SOURCE_START] = words(job[SOURCE])[seq] if job[SOURCE] else 0
            run[SOURCE_LENGTH] = (
                words(job[SOURCE])[seq + 1] - run[SOURCE_START] if job[SOURCE] else 0
            )
            live += 1
        if last == batch:
            return live, False
    return live, True


@helper
def plan_step(job: Any, runs: int, live: int, table: int, rows: int, parity: int) -> int:
    """Add an entry for each running sequence, and return how many go on afterwards."""
    stride = (job[BATCH] if job[TIME_MAJOR] else 1) * (-1 if job[REVERSE] else 1)
    going_on = 0
    for at in range(live):
        run, entry = words(runs + at * RUN_WORDS * WORD), words(table + (rows + at) * ENTRY_BYTES)
        slot = run[SLOT]
        entry[0], entry[AT_SLOT], entry[AT_WINDOW] = 0, slot, rows + at
        entry[AT_PREVIOUS], entry[AT_NEXT] = 2 * slot + parity, 2 * slot + 1 - parity
        entry[AT_ROW], entry[AT_SEQUENCE] = run[ROW], run[SEQ]
        entry[AT_SOURCE], entry[LENGTH] = run[SOURCE_START], run[SOURCE_LENGTH]
        entry[IS_FIRST], entry[IS_LAST] = run[IS_NEW], run[LEFT] == 1
        run[ROW], run[LEFT], run[IS_NEW] = run[ROW] + stride, run[LEFT] - 1, 0
        if run[LEFT]:
            if going_on < at:  # swap, so that the finished one's slot is free for the next
                kept = words(runs + going_on * RUN_WORDS * WORD)
                for word in range(RUN_WORDS):
                    kept[word], run[word] = run[word], kept[word]
            going_on += 1
    return going_on


@helper
def link_memories(job: Any, buffers: Any, table: int, count: int, flag: int) -> None:
    """Boot the memories of sequences that start, or save those of sequences that end."""
    code = words(job[CODE])
    for row in range(count):
        entry = words(table + row * ENTRY_BYTES)
        for at in range(code[MEMORIES], code[END] if entry[flag] else 0, RECORD):
            is_boot, buffer = flag == IS_FIRST, code[at]
            address, stride = operand(job, code[at + (1 if is_boot else 2)])
            outer = address + stride * entry[AT_SEQUENCE]
            own = buffers[buffer] + buffers[buffer + 1] * entry[AT_PREVIOUS if is_boot else AT_NEXT]
            copy_bytes(own if is_boot else outer, outer if is_boot else own, code[at + 3])


@helper
def execute(job: Any, views: int, section: int, table: int, count: int, parity: int) -> None:
    """Run the instructions of one section on `count` rows."""
    code, task_frame = words(job[CODE]), reserve(8)
    task = words(task_frame)
    task[frame.TABLE], task[frame.COUNT] = table, count
    task[frame.BACKWARDS], task[frame.X_STEP] = parity, code[ITEM_BYTES]
    for at in range(code[section], code[section + 1], RECORD):
        function, first_view, work, most_shares = code[at], code[at + 1], code[at + 2], code[at + 3]
        shares = min(job[HELPERS], most_shares or count, 1 + work * count // SHARED_WORK)
        task[frame.VIEWS], task[frame.SHARES] = views + first_view * WORD, shares
        run_task(job[BOARD], shares, function, task_frame, shares)


def run_part(part: int, job_at: int) -> None:
    if part and words(job_at)[TWIN]:
        part, job_at = 0, words(job_at)[TWIN]
    job = words(job_at)
    code, window = words(job[CODE]), job[WINDOW]
    # Buffers and views are kept at the same positions as their records in the code.
    places = job[SCRATCH] + HEADER_BYTES + part * job[PART_BYTES]
    runs = places + code[AHEAD] * WORD
    table = runs + job[SLOTS] * RUN_WORDS * WORD
    counts = words(table + window * ENTRY_BYTES)
    lay_out(job, (table + window * (ENTRY_BYTES + WORD) + 63) & -64, words(places), words(places))
    for slot in range(job[SLOTS]):
        words(runs)[slot * RUN_WORDS + SLOT] = slot
    live, remain, turn = 0, True, 0
    while (live or remain) and not observe(job[SCRATCH] + CANCELLED):
        rows = steps = 0
        while True:
            if remain:
                live, remain = admit(job, runs, live)
            if live == 0 or rows + live > window:
                break
            counts[steps] = live
            live = plan_step(job, runs, live, table, rows, (turn + steps) & 1)
            rows, steps = rows + counts[steps], steps + 1
        if rows:
            execute(job, places, AHEAD, table, rows, 0)
        entries = table
        for step in range(steps):
            link_memories(job, words(places), entries, counts[step], IS_FIRST)
            execute(job, places, STEP, entries, counts[step], turn & 1)
            link_memories(job, words(places), entries, counts[step], IS_LAST)
            entries, turn = entries + counts[step] * ENTRY_BYTES, turn + 1


_run_part = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **cache.OPTIONS)(run_part)


@helper
def begin(job: Any) -> None:
    for word in range(TWIN, CODE + 1):
        job[word] = words(job[word])[ARRAY_DATA] if job[word] else 0
    words(job[SCRATCH] + CLAIMED)[0] = words(job[SCRATCH] + CANCELLED)[0] = 0


def run(settings: Any) -> None:
    """Run a job, given as a tuple in which Python objects appear as their `id`."""
    job_at = reserve(JOB_WORDS)
    job = words(job_at)
    for word in range(JOB_WORDS):
        job[word] = settings[word]
    begin(job)
    if job[TWIN]:
        begin(words(job[TWIN]))
    demand = job[BOARD] + sharing.DEMAND * WORD
    if job[HELPERS] > 1:
        fetch_add(demand, 1)
    mode = float_mode()
    set_float_mode(mode | flush_to_zero())  # subnormal numbers slow a fading state twentyfold
    task, task_frame = as_task(_run_part, (job_at,))
    run_task(job[BOARD], job[PARTS], task, task_frame, job[PARTS])
    set_float_mode(mode)
    if job[HELPERS] > 1:
        fetch_add(demand, -1)


@functools.cache
def entry() -> Callable[[tuple[int, ...]], None]:
    assert VIEW_WORDS == RECORD
    return cache.compile_entry(run, numba.types.UniTuple(numba.int64, JOB_WORDS))
