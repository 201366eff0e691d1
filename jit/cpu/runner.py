"""Running a Plan on the CPU: its code for the time loop, and how the work is divided."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import target, threads, time_loop
from lodtensor.jit.cpu.frame import ENTRY_BYTES
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.cpu.product import product_address
from lodtensor.jit.cpu.recycling import LEAST_BYTES, aligned
from lodtensor.jit.cpu.stages import stage_address
from lodtensor.jit.cpu.tile import MOST_ROWS, PANEL_BYTES
from lodtensor.jit.cpu.time_loop import RECORD
from lodtensor.jit.plan import Buffer, Place, Plan, Product, Stage, Walk

# Work is counted in multiply-adds.
WORK_PER_THREAD = 600_000
STATEMENT_WORK = 4
WINDOW_BYTES = 128 * 1024
BYTE = np.dtype(np.uint8)


def padded(size: int) -> int:
    """An odd number of cache lines, so that consecutive rows fall into different sets."""
    return (-(-size // target.CACHE_LINE) | 1) * target.CACHE_LINE


def work_of(instruction: Product | Stage, positions: int = 1) -> int:
    if isinstance(instruction, Product):
        return instruction.x.width * instruction.out.width
    return STATEMENT_WORK * sum(
        max(loop.width, 8) * len(loop.statements) * (positions if loop.ragged else 1)
        for loop in instruction.loops
    )


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.itemsize = plan.dtype.itemsize
        instructions = [*plan.ahead, *plan.step]
        used = [view.buffer for each in instructions for view in each.views]
        buffers = list(dict.fromkeys([*used, *(memory.buffer for memory in plan.memories)]))
        self.code = self.encode(plan, buffers)
        self.entry = time_loop.entry()
        threads.prepare()

        scratch = [buffer for buffer in buffers if buffer.operand is None]
        size = {place: sum(self.stride(b) for b in scratch if b.place is place) for place in Place}
        self.fixed_bytes = int(self.code[time_loop.AHEAD]) * WORD + target.CACHE_LINE
        self.slot_bytes = size[Place.SLOT] + 2 * size[Place.PREVIOUS] + time_loop.RUN_WORDS * WORD
        self.window_bytes = size[Place.WINDOW] + ENTRY_BYTES + WORD
        self.ragged_buffers = Counter(buffer.place for buffer in scratch if buffer.ragged)
        self.window = min(max(WINDOW_BYTES // self.window_bytes, 48), 192) // MOST_ROWS * MOST_ROWS

        self.row_work = sum(map(work_of, instructions))
        self.position_work = sum(work_of(each, 2) for each in instructions) - self.row_work
        step_weights = sum(work_of(each) for each in plan.step if isinstance(each, Product))
        self.is_heavy = step_weights * self.itemsize > target.WEIGHT_CACHE_BYTES
        self.size_up = functools.lru_cache(maxsize=256)(self._size_up)
        self.most_slots = 96 if self.is_heavy or not plan.step else 48
        if not any(isinstance(each, Product) for each in instructions):
            # With no weights to spread over many rows, it is better that wide ones stay in cache.
            self.most_slots = min(max(WINDOW_BYTES // self.slot_bytes, 1), 48)

    def stride(self, buffer: Buffer) -> int:
        return 0 if buffer.ragged else padded(buffer.width * self.itemsize)

    def encode(self, plan: Plan, buffers: list[Buffer]) -> Array:
        header = 2 * RECORD
        at = {buffer: header + index * RECORD for index, buffer in enumerate(buffers)}
        instructions = [*plan.ahead, *plan.step]
        buffer_records = [  # whose last word is spare
            (-1 if each.operand is None else each.operand, each.place, self.stride(each), 0)
            for each in buffers
        ]
        views: list[tuple[int, ...]] = []
        tasks = []
        for each in instructions:
            first_view = header + (len(buffers) + len(views)) * RECORD
            views += [
                (at[v.buffer], v.offset * self.itemsize, v.place, v.width) for v in each.views
            ]
            if isinstance(each, Product):
                views += [] if each.start else [(0, 0, 0, 0)]
                shares = max(1, each.out.width * self.itemsize // (2 * PANEL_BYTES))
                tasks.append((product_address(plan.dtype), first_view, work_of(each), shares))
            else:
                tasks.append((stage_address(each, plan.dtype), first_view, work_of(each), 0))
        memories = [
            (at[each.buffer], each.boot, each.final, each.buffer.width * self.itemsize)
            for each in plan.memories
        ]
        ahead, step = tasks[: len(plan.ahead)], tasks[len(plan.ahead) :]
        sections: list[list[Any]] = [buffer_records, views, ahead, step, memories]
        bounds = np.cumsum([header, *(len(section) * RECORD for section in sections)])
        records = [word for section in sections for record in section for word in record]
        return np.array([*bounds, self.itemsize, 0, *records], np.int64)

    def divide(self, batch: int, rows: int, longest: int, work: int, count: int) -> tuple[int, ...]:
        """(threads that take sequences, threads that share one's instructions, slots of each).

        There are just enough slots for the others to finish while the longest sequence runs, so
        that every step has about as many rows to spread the cost of reading the weights over.
        """
        parts = min(count, max(1, work // WORK_PER_THREAD))
        abreast = rows / longest
        # With few rows each, threads would do better to keep a share of the weights in cache.
        if abreast < parts * (8 if self.is_heavy else 0.8) or batch < count:
            pays = min(work / longest, work / 4) > time_loop.SHARED_WORK
            parts, helpers = 1, count if pays else 1
        else:
            helpers = 1
        needed = -(-rows // (longest * parts))
        slots = -(-needed // -(-needed // self.most_slots))
        if batch >= 2 * parts * slots or parts == 1:
            slots = -(-slots // MOST_ROWS) * MOST_ROWS
        return parts, helpers, min(slots, batch)

    def _size_up(
        self, batch: int, rows: int, longest: int, positions: int | None, count: int
    ) -> tuple[int, int, int, tuple[int, ...]]:
        """The work, the threads and scratch bytes that it takes, and the last words of its job."""
        work, source_bytes = rows * self.row_work, 0
        slot_bytes, window_bytes = self.slot_bytes, self.window_bytes
        if positions is not None:
            work += rows * positions * self.position_work
            source_bytes = padded(positions * self.itemsize)
            slot_bytes += self.ragged_buffers[Place.SLOT] * source_bytes
            window_bytes += self.ragged_buffers[Place.WINDOW] * source_bytes
        parts, helpers, slots = self.divide(batch, rows or 1, longest or 1, work, count)
        window = slots if rows <= slots else max(slots, min(self.window, rows))
        part_bytes = ((self.fixed_bytes + slots * slot_bytes + window * window_bytes) | 127) + 1
        words = parts, helpers, slots, window, part_bytes, source_bytes
        return work, parts * helpers, time_loop.HEADER_BYTES + parts * part_bytes, words

    def job(
        self, most: int, walk: Walk, reverse: bool, operands: Any, source: Array | None = None
    ) -> tuple[int, tuple[int, ...], tuple[Any, ...]]:
        """For up to `most` threads: the work, the job's words, and the objects that they name."""
        batch, longest, offsets, time_major = walk
        rows, order = batch * longest, None
        if offsets is not None:
            rows = longest = offsets.item(-1)
            if batch > 1:
                shortfalls = offsets[:-1] - offsets[1:]
                order = shortfalls.argsort()
                longest = -shortfalls.item(order.item(0))
        positions = None if source is None else int((source[1:] - source[:-1]).max())
        work, count, size, words = self.size_up(batch, rows, longest, positions, most)
        scratch = np.empty(size, BYTE) if size < LEAST_BYTES else aligned((size,), BYTE)
        settings = (
            id(operands),
            0,  # no twin
            0 if offsets is None else id(offsets),
            0 if order is None else id(order),
            0 if source is None else id(source),
            id(scratch),
            id(self.code),
            threads.board_for(count) if count > 1 else 0,
            batch,
            longest,
            time_major,
            reverse,
            *words,
        )
        return work, settings, (scratch, operands, offsets, order, source, self)

    def run(
        self, walk: Walk, reverse: bool, operands: tuple[Array, ...], source: Array | None = None
    ) -> None:
        """Fill in the outputs among `operands`, all of which must have contiguous rows."""
        if walk[0] == 0:
            return
        work, settings, owned = self.job(threads.get_num_threads(), walk, reverse, operands, source)
        if work < threads.INTERRUPTIBLE_WORK:
            self.entry(settings)
        else:  # the thread keeps alive what the job names
            _interruptibly(lambda: (self.entry(settings), owned), owned[0])


def run_abreast(runs: Sequence[tuple[Runner, tuple[Any, ...]]]) -> bool:
    """Give two independent loops over few sequences a thread each. False if they were not run."""
    if threads.get_num_threads() < 2:
        return False
    for runner, (walk, *_) in runs:
        if runner.is_heavy or not 0 < walk.batch <= MOST_ROWS:
            return False
    # The jobs own what their words point to, so they must outlive the native call.
    jobs = [runner.job(1, *arguments) for runner, arguments in runs]
    (work, words, _), (twin_work, twin_words, _) = jobs
    if work + twin_work >= threads.INTERRUPTIBLE_WORK:
        return False
    entry = time_loop.entry()
    if min(work, twin_work) < WORK_PER_THREAD:
        entry(words)
        entry(twin_words)
    else:
        both, twin = list(words), np.array(twin_words, np.int64)
        both[time_loop.TWIN], both[time_loop.PARTS] = id(twin), 2
        both[time_loop.BOARD] = threads.board_for(2)
        entry(tuple(both))
    return True


def _interruptibly(job: Callable[[], object], scratch: Array) -> None:
    """Let another thread make a long native call, so that this one can see Ctrl-C."""
    done = threading.Event()

    def run() -> None:
        job()
        done.set()

    thread = threading.Thread(target=run, name="lodtensor-long")
    try:
        thread.start()
        done.wait()
    finally:
        while thread.is_alive() and not done.is_set():
            scratch[time_loop.CANCELLED] = 1
            done.wait(0.001)
