"""Handing out sequences and strips to resident kernels, and replaying states for a gradient."""

import functools

import numba

from lodtensor.jit import cache
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import walks
from lodtensor.jit.cpu.machine import (
    Words,
    call,
    copy_bytes,
    fetch_add,
    float_mode,
    flush_to_zero,
    observe,
    reserve,
    set_float_mode,
    words,
)
from lodtensor.jit.cpu.resident import form
from lodtensor.jit.cpu.resident.form import (
    IS_FIRST,
    IS_LAST,
    ROW,
    ROW_STEP,
    STEPS,
    WINDOW,
    WINDOW_STEP,
)
from lodtensor.jit.cpu.sharing import as_task, run_task
from lodtensor.jit.cpu.walks import BATCH, BOARD, CANCELLED, SCRATCH, THREADS, WORK

# The words of a job, after those of its walk. A thread claims a group of sequences at a time, and
# may have a kernel that runs a whole group abreast.
KERNEL, FRAME, STRIPS, GROUP, ABREAST = range(walks.WORDS, walks.WORDS + 5)
# The loop that it replays, if any: its kernel, the steps in a chunk, and the bytes of its states
# and of what it hands over for a step. Then where its scratch, chunk and checkpoints lie in a part.
REPLAY, REPLAY_FRAME, CHUNK, STATE_BYTES, STEP_BYTES = range(ABREAST + 1, ABREAST + 6)
REPLAY_AT, CHUNK_AT, CHECKPOINTS_AT = range(STEP_BYTES + 1, STEP_BYTES + 4)

MOST_LANES = 8
RUN_WORDS = form.SEQUENCE + MOST_LANES * form.SEQUENCE_WORDS


@helper
def aim(job: Words, run: Words, lane: int, turn: int) -> int:
    """Put a sequence into a lane, and return its steps."""
    at = lane * form.SEQUENCE_WORDS
    run[form.SEQUENCE + at], run[ROW + at], run[STEPS + at] = walks.sequence_at(job, turn)
    return run[STEPS + at]


@helper
def run_in_chunks(job: Words, run_at: int, part: int) -> None:
    """Keep the other loop's state at the start of each chunk. Then replay each, the last first."""
    run, chunk, size = words(run_at), job[CHUNK], job[STATE_BYTES]
    steps, back = run[STEPS], run[ROW_STEP]
    origin, chunks = run[ROW] + (steps - 1) * back, max(1, -(-steps // chunk))
    other, window, checkpoints = (
        part + job[REPLAY_AT],
        part + job[CHUNK_AT],
        part + job[CHECKPOINTS_AT],
    )
    for turn in range(2 * chunks - 1):
        at, is_early = min(turn, 2 * chunks - 2 - turn), turn < chunks - 1
        count = min(chunk, steps - at * chunk)
        if at and is_early:
            copy_bytes(checkpoints + at * size, other, size)
        elif at and turn >= chunks:
            copy_bytes(other, checkpoints + at * size, size)
        run[ROW], run[ROW_STEP], run[STEPS] = origin - at * chunk * back, -back, count
        run[WINDOW], run[WINDOW_STEP] = window, 0 if is_early else job[STEP_BYTES]
        run[IS_FIRST] = at == 0
        call(job[REPLAY], (job[REPLAY_FRAME], run_at, other))
        if not is_early:
            run[ROW], run[ROW_STEP] = run[ROW] - (count - 1) * back, back
            run[WINDOW], run[WINDOW_STEP] = window + (count - 1) * job[STEP_BYTES], -job[STEP_BYTES]
            run[IS_FIRST], run[IS_LAST] = at == chunks - 1, at == 0
            call(job[KERNEL], (job[FRAME], run_at, part))


def run_part(item: int, job_at: int) -> None:
    job, run_at = words(job_at), reserve(RUN_WORDS)
    run, part, group = words(run_at), walks.part_of(job, item), job[GROUP]
    run[ROW_STEP], run[IS_FIRST], run[IS_LAST] = walks.row_step(job), 1, 1
    while not observe(job[CANCELLED]):
        claimed = fetch_add(job[SCRATCH], 1)
        first, run[form.STRIP] = claimed // job[STRIPS] * group, claimed % job[STRIPS]
        last = min(first + group, job[BATCH])
        if first >= last:
            break
        is_abreast = job[ABREAST] != 0 and last - first > 2
        for lane in range(group if is_abreast else 0):
            is_abreast &= aim(job, run, lane, min(first + lane, last - 1)) > 0
        if is_abreast:
            call(job[ABREAST], (job[FRAME], run_at, part))
        for turn in range(first, first if is_abreast else last):
            aim(job, run, 0, turn)
            if job[REPLAY]:
                run_in_chunks(job, run_at, part)
            else:
                call(job[KERNEL], (job[FRAME], run_at, part))


_run_part = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **cache.OPTIONS)(run_part)


def run(job_at: int, start: int, stop: int) -> None:
    """A task of one item."""
    job = words(job_at)
    walks.begin(job)
    items = -(-job[BATCH] // job[GROUP]) * job[STRIPS]
    parts = min(job[THREADS], items, max(1, job[WORK] // walks.WORK_PER_THREAD))
    mode = float_mode()
    set_float_mode(mode | flush_to_zero())
    task, task_frame = as_task(_run_part, (job_at,))
    run_task(job[BOARD], parts, task, task_frame, parts)
    set_float_mode(mode)


@functools.cache
def address() -> int:
    return cache.compile_address(run, 3)
