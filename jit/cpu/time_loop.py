"""The time loop. It knows no cell and no dtype, so it is compiled once.

Each thread has a few slots, and fills a free one with the longest sequence that nobody has
claimed. It plans a window of steps as a table of rows, runs the `ahead` instructions on the whole
table, and then the others step by step. Rows are read and written where they lie.
"""

import functools

import numba

from lodtensor.jit import cache
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import frame, walks
from lodtensor.jit.cpu.frame import ENTRY_BYTES, IS_FIRST, IS_LAST
from lodtensor.jit.cpu.machine import (
    WORD,
    Words,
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
from lodtensor.jit.cpu.tile import MOST_ROWS
from lodtensor.jit.cpu.walks import (
    BATCH,
    BOARD,
    CANCELLED,
    LONGEST,
    ROWS,
    SCRATCH,
    THREADS,
    WORK,
    WORK_PER_THREAD,
)
from lodtensor.jit.plan import Place

# The words of a job, after those of its walk: the addresses that bound its records of instructions
# ahead, of the step's, and of the carries; and its memory.
AHEAD, STEP, CARRIES, END = range(walks.WORDS, walks.WORDS + 4)
SLOT_BYTES, STATE_BYTES, WINDOW_BYTES, MOST_SLOTS, MOST_WINDOW, IS_HEAVY = range(END + 1, END + 7)
# These it works out for itself.
PARTS, HELPERS, SLOTS, WINDOW, JOB_WORDS = range(IS_HEAVY + 1, IS_HEAVY + 6)

# The record of an instruction. SHARES is the most that it can be cut into, or 0 for one a row.
TASK, VIEWS, COST, SHARES, X_STEP = range(5)
# That of a carry: its place in a slot's state, and the rows that it starts from and ends in.
OFFSET, BYTES, BOOT, BOOT_STRIDE, FINAL, FINAL_STRIDE = range(6)
RECORD_BYTES = 6 * WORD

# A running sequence: its slot, number, next row, steps left, and whether it is new.
RUN_WORDS = 5
SLOT, SEQ, ROW, LEFT, IS_NEW = range(RUN_WORDS)

SHARED_WORK = 60_000  # multiply-adds, from which one instruction is worth sharing

AT_SLOT, AT_PREVIOUS, AT_NEXT, AT_WINDOW, AT_ROW, AT_SEQUENCE = map(int, list(Place)[1:7])


@helper
def divide(job: Words, threads: int) -> None:
    """Choose how many threads take sequences, how many share one's instructions, and the slots.

    There are just enough slots for the others to finish while the longest sequence runs, so that
    every step has about as many rows to spread the cost of reading the weights over.
    """
    batch, work, rows, longest = job[BATCH], job[WORK], max(job[ROWS], 1), max(job[LONGEST], 1)
    parts, helpers = min(threads, max(1, work // WORK_PER_THREAD)), 1
    # With few rows each, threads would do better to keep a share of the weights in cache.
    if 10 * rows < longest * parts * (80 if job[IS_HEAVY] else 8) or batch < threads:
        parts, helpers = 1, threads if work > SHARED_WORK * max(longest, 4) else 1
    needed = -(-rows // (longest * parts))
    slots = -(-needed // -(-needed // job[MOST_SLOTS]))
    if batch >= 2 * parts * slots or parts == 1:
        slots = -(-slots // MOST_ROWS) * MOST_ROWS
    job[PARTS], job[HELPERS], job[SLOTS] = parts, helpers, min(slots, job[MOST_SLOTS])
    job[WINDOW] = job[SLOTS] if rows <= job[SLOTS] else job[MOST_WINDOW]


@helper
def admit(job: Words, runs: int, live: int) -> tuple[int, bool]:
    """Fill free slots. Returns how many are now live, and whether sequences remain."""
    batch = job[BATCH]
    while live < job[SLOTS]:
        first = fetch_add(job[SCRATCH], job[SLOTS] - live)
        last = min(first + job[SLOTS] - live, batch)
        for turn in range(first, last):
            seq, row, steps = walks.sequence_at(job, turn)
            if steps == 0:
                for at in range(job[CARRIES], job[END], RECORD_BYTES):
                    carry = words(at)
                    boot = carry[BOOT] + carry[BOOT_STRIDE] * seq
                    copy_bytes(carry[FINAL] + carry[FINAL_STRIDE] * seq, boot, carry[BYTES])
                continue
            run = words(runs + live * RUN_WORDS * WORD)
            run[SEQ], run[ROW], run[LEFT], run[IS_NEW] = seq, row, steps, 1
            live += 1
        if last == batch:
            return live, False
    return live, True


@helper
def plan_step(job: Words, runs: int, live: int, entries: int, window: int, parity: int) -> int:
    """Add an entry for each running sequence, and return how many go on afterwards."""
    stride, going_on = walks.row_step(job), 0
    for at in range(live):
        run, entry = words(runs + at * RUN_WORDS * WORD), words(entries + at * ENTRY_BYTES)
        slot = run[SLOT]  # two copies of the state, and then the other values
        entry[0], entry[AT_SLOT] = 0, slot + 2 * job[STATE_BYTES]
        entry[AT_PREVIOUS] = slot + parity * job[STATE_BYTES]
        entry[AT_NEXT] = slot + (1 - parity) * job[STATE_BYTES]
        entry[AT_WINDOW] = window + at * job[WINDOW_BYTES]
        entry[AT_ROW], entry[AT_SEQUENCE] = run[ROW], run[SEQ]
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
def link_carries(job: Words, table: int, count: int, flag: int) -> None:
    """Boot the states of sequences that start, or save those of sequences that end."""
    for row in range(count):
        entry = words(table + row * ENTRY_BYTES)
        for at in range(job[CARRIES], job[END] if entry[flag] else 0, RECORD_BYTES):
            carry, seq = words(at), entry[AT_SEQUENCE]
            if flag == IS_FIRST:
                boot = carry[BOOT] + carry[BOOT_STRIDE] * seq
                copy_bytes(entry[AT_PREVIOUS] + carry[OFFSET], boot, carry[BYTES])
            else:
                final = carry[FINAL] + carry[FINAL_STRIDE] * seq
                copy_bytes(final, entry[AT_NEXT] + carry[OFFSET], carry[BYTES])


@helper
def execute(job: Words, section: int, table: int, count: int, parity: int) -> None:
    """Run the instructions of one section on `count` rows."""
    task_frame = reserve(8)
    task = words(task_frame)
    task[frame.TABLE], task[frame.COUNT], task[frame.BACKWARDS] = table, count, parity
    for at in range(job[section], job[section + 1], RECORD_BYTES):
        record, shares = words(at), job[HELPERS]
        if shares > 1:
            shares = min(shares, record[SHARES] or count, 1 + record[COST] * count // SHARED_WORK)
        task[frame.VIEWS], task[frame.X_STEP] = record[VIEWS], record[X_STEP]
        task[frame.SHARES] = shares
        run_task(job[BOARD], shares, record[TASK], task_frame, shares)


def run_part(item: int, job_at: int, is_abreast: int) -> None:
    """One thread's part of a job, or if several run abreast, the whole of one of them."""
    job = words(job_at + is_abreast * item * JOB_WORDS * WORD)
    part, window, slots = 0 if is_abreast else item, job[WINDOW], job[SLOTS]
    runs = walks.part_of(job, part)
    table = runs + slots * RUN_WORDS * WORD
    counts = words(table + window * ENTRY_BYTES)
    values = table + window * (ENTRY_BYTES + WORD) + 63 & -64
    for slot in range(slots):
        own = values + window * job[WINDOW_BYTES] + slot * job[SLOT_BYTES]
        words(runs)[slot * RUN_WORDS + SLOT] = own
    live, remain, turn = 0, True, 0
    while (live or remain) and not observe(job[CANCELLED]):
        rows = steps = 0
        while True:
            if remain:
                live, remain = admit(job, runs, live)
            if live == 0 or rows + live > window:
                break
            counts[steps] = live
            entries, own = table + rows * ENTRY_BYTES, values + rows * job[WINDOW_BYTES]
            live = plan_step(job, runs, live, entries, own, (turn + steps) & 1)
            rows, steps = rows + counts[steps], steps + 1
        if rows:
            execute(job, AHEAD, table, rows, 0)
        entries = table
        for step in range(steps):
            link_carries(job, entries, counts[step], IS_FIRST)
            execute(job, STEP, entries, counts[step], turn & 1)
            link_carries(job, entries, counts[step], IS_LAST)
            entries, turn = entries + counts[step] * ENTRY_BYTES, turn + 1


_run_part = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **cache.OPTIONS)(run_part)


def run(jobs: int, start: int, stop: int) -> None:
    """A task whose items are jobs, of which none reads another's results."""
    end = jobs + stop * JOB_WORDS * WORD
    # Loops over a few sequences, which could hardly use more threads, get one each.
    is_abreast = stop > 1 and words(jobs)[THREADS] > 1
    for at in range(jobs, end, JOB_WORDS * WORD):
        job = words(at)
        walks.begin(job)
        is_abreast &= 0 < job[BATCH] <= MOST_ROWS and not job[IS_HEAVY]
        is_abreast &= job[WORK] >= WORK_PER_THREAD
    for at in range(jobs, end, JOB_WORDS * WORD):
        if words(at)[BATCH]:
            divide(words(at), 1 if is_abreast else words(at)[THREADS])
    mode = float_mode()
    set_float_mode(mode | flush_to_zero())  # subnormal numbers slow a fading state twentyfold
    for at in range(jobs, jobs + 1 if is_abreast else end, JOB_WORDS * WORD):
        job = words(at)
        items = stop if is_abreast else job[PARTS] if job[BATCH] else 0
        task, task_frame = as_task(_run_part, (at, 1 if is_abreast else 0))
        run_task(job[BOARD], min(items, job[THREADS]), task, task_frame, items)
    set_float_mode(mode)


@functools.cache
def address() -> int:
    return cache.compile_address(run, 3)
