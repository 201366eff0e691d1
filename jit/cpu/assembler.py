"""From a plan to the interpreter's code: each instruction becomes a task, a frame and a call."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lodtensor.jit import sizes
from lodtensor.jit.arena import Arena
from lodtensor.jit.cpu import convolution, forms, matmul, threads, time_loop
from lodtensor.jit.cpu import interpreter as vm
from lodtensor.jit.cpu.forms import Location, StageSplitter, word_of
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.cpu.product import product_address
from lodtensor.jit.cpu.registers import Registers, content
from lodtensor.jit.cpu.resident import loop as resident
from lodtensor.jit.cpu.resident.job import ResidentJob, with_replays
from lodtensor.jit.cpu.resident.phases import is_resident
from lodtensor.jit.cpu.scans import STATEMENT_WORK, ScanJob, StagedJob
from lodtensor.jit.cpu.sharing import CHUNKS_PER_PART, WORK_PER_THREAD
from lodtensor.jit.cpu.stages import stage_address
from lodtensor.jit.cpu.tile import MOST_ROWS, PANEL_BYTES
from lodtensor.jit.plan import (
    Buffer,
    Check,
    Convolution,
    Instruction,
    Launch,
    Place,
    Plan,
    Product,
    Read,
    Scan,
    Stage,
    View,
    views_of,
)
from lodtensor.jit.planner import THREADS
from lodtensor.jit.relocation import summed_in_place
from lodtensor.jit.sizes import Dim, Size, least, most

WORK_PER_ELEMENT = 32  # multiply-adds that take as long as copying one element


class Code(NamedTuple):
    """What the interpreter runs, and whether any size makes it use threads."""

    words: NDArray[np.int64]
    wants_threads: bool


def assemble(plan: Plan) -> Code:
    return _Assembler(plan).code()


def in_turns(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    """Each instruction alone, but scans that need nothing of each other together."""
    scans: list[Instruction] = []
    for each in instructions:
        pending = {view.buffer for scan in scans for view in scan.writes}
        needs = [*each.reads, *(view for view in each.writes if view.buffer.is_rewritten)]
        if not pending.isdisjoint(view.buffer for view in needs):
            yield scans
            scans = []
        if isinstance(each, Scan) and not is_resident(each.body):
            scans.append(each)
        else:
            yield [each]
    yield from [scans] if scans else []


class _Assembler:
    def __init__(self, plan: Plan) -> None:
        self.turns = list(in_turns(with_replays(summed_in_place(plan.instructions))))
        self.registers = Registers(plan.ranks, plan.symbols)
        self.registers.read(THREADS.text, threads.COUNT.ctypes.data)
        self.arena = Arena(self.registers.short)
        self.threads: Dim = 1
        self.work: Dim = 0  # in multiply-adds

    def code(self) -> Code:
        used = [{v.buffer: 0 for each in turn for v in views_of(each)} for turn in self.turns]
        ends = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
        for at, turn in enumerate(self.turns):
            temporaries = [b for b in used[at] if b.is_temporary and b.place is Place.WHOLE]
            for each in temporaries:
                if each not in self.arena.offsets:
                    self.arena.take(each, each.size * each.dtype.itemsize)
            self.assemble(turn)
            for each in temporaries:
                if ends[each] == at:
                    self.arena.release(each)
        self.flush()
        return Code(self.registers.code(), self.threads != 1)

    def flush(self) -> None:
        self.registers.flush(self.arena.end, self.threads, self.work)

    def start_of(self, buffer: Buffer) -> Dim:
        if buffer.operand is None:
            address: Dim = content(vm.ARENA) + self.arena.offsets[buffer]
            return address
        return content(vm.FIRST_ARRAY + buffer.operand)

    def address(self, view: View) -> Dim:
        return self.start_of(view.buffer) + view.offset * view.dtype.itemsize

    def note(self, count: Dim, work: Dim) -> None:
        """What the run needs, if an instruction uses so many threads and multiply-adds."""
        self.threads = self.registers.short(most(self.threads, count))
        self.work = self.registers.short(self.work + work)

    def parts(self, items: Dim, elements: Dim) -> Dim:
        """How many threads pay for work that takes as long as copying some elements."""
        wanted = least(items, elements // WORK_PER_THREAD)
        is_alone = sizes.never_negative(1 - wanted)
        parts = 1 if is_alone else self.registers.short(most(1, least(THREADS, wanted)))
        self.note(parts, elements * WORK_PER_ELEMENT)
        return parts

    def assemble(self, turn: list[Instruction]) -> None:
        registers = self.registers
        match turn[0]:
            case Stage() as stage:
                self.stage(stage)
            case Convolution() as product:
                self.convolution(product)
            case Product() as product:
                self.product(product)
            case Launch() as launch:
                self.launch(launch)
            case Scan() as scan if is_resident(scan.body):
                self.scans([ResidentJob(scan, registers, self.address)], resident.address())
            case Scan():
                jobs = [
                    StagedJob(each, registers, self.address)
                    for each in turn
                    if isinstance(each, Scan)
                ]
                self.scans(jobs, time_loop.address())
            case Check(size, at_least):
                registers.operate(vm.CHECK, registers.of(size), registers.of(int(at_least)))
            case Read(symbol, view):
                address = self.address(view)
                self.flush()
                registers.read(symbol.text, address)

    def stage(self, stage: Stage) -> None:
        failed = content(vm.BASE) + vm.FAILED * WORD
        split = StageSplitter(stage, lambda view: Location(self.address(view)), failed)
        work = sum(sizes.product(nest.shape) * len(nest.statements) for nest in stage.nests)
        parts = self.parts(stage.rows, work // STATEMENT_WORK)
        shares = 1 + (parts - 1) * 2 * CHUNKS_PER_PART
        if (local_bytes := split.words[forms.LOCAL_BYTES]) != 0:
            split.words[forms.LOCALS] = content(vm.ARENA) + self.arena.take(
                stage, shares * local_bytes
            )
            self.arena.release(stage)
        frame = self.registers.frame([self.registers.frame(split.words), 0, stage.rows, shares])
        self.registers.call(stage_address(split.form), frame, shares, parts)

    def product(self, product: Product) -> None:
        (batch, rows, _), width = product.x.shape, product.out.shape[-1]
        size, words, steps = product.x.dtype.itemsize, list[Dim](), []
        for view in (product.out, product.x, product.weights, product.start):
            words += (
                [self.address(view), view.strides[-2] * size, 0, view.shape[-1]]
                if view
                else [0] * 4
            )
            steps.append(view.strides[0] * size if view else 0)
        blocks = batch * ((rows + matmul.BLOCK - 1) // matmul.BLOCK)
        pairs = most(1, width * size // (2 * PANEL_BYTES))
        parts = self.parts(blocks * pairs, batch * rows * product.cost // WORK_PER_ELEMENT)
        # Too few blocks would not divide evenly, so then each thread takes some columns of each.
        are_few = least(most(4 * parts - blocks, 0), 1)
        shares = self.registers.short(1 + are_few * (least(parts, pairs) - 1))
        task, x_step = product_address(product.weights.dtype), product.x.strides[-1] * size
        frame = [task, rows, shares, x_step, content(vm.CANCELLED), *words, *steps]
        self.registers.call(matmul.address(), self.registers.frame(frame), blocks * shares, parts)

    def convolution(self, each: Convolution) -> None:
        def locate(view: View) -> Location:
            return Location(self.address(view), view.strides[0] * view.dtype.itemsize)

        count, record = each.out.shape[0], self.registers.frame(convolution.record(each, locate))
        tiles = self.registers.short(count * convolution.rows_of(each) // MOST_ROWS)
        parts = self.parts(tiles, count * convolution.work_of(each) // WORK_PER_ELEMENT)
        shares = self.registers.short(parts * most(1, least(tiles // (parts * 8), CHUNKS_PER_PART)))
        frame = self.registers.frame([record, 0, count, shares])
        self.registers.call(convolution.address(each.x.dtype), frame, shares, parts)

    def launch(self, launch: Launch) -> None:
        """The frame is numba's tuple of the arguments."""
        words: list[Dim] = []
        examples: list[object] = []
        for each in launch.arguments:
            if isinstance(each, View):
                size, count = each.dtype.itemsize, sizes.product(each.shape)
                steps = [
                    sizes.product(each.shape[at + 1 :]) * size for at in range(len(each.shape))
                ]
                words += [0, 0, count, size, self.address(each), *each.shape, *steps]
                examples.append(np.empty((0,) * len(each.shape), each.dtype))
            else:
                words.append(each if isinstance(each, Size) else word_of(each))
                examples.append(0.0 if isinstance(each, float) else 0)
        work = launch.work
        if launch.scan:
            job = StagedJob(launch.scan, self.registers, self.address)
            scratch = self.arena.take(job, launch.scan.batch * (job.slot_bytes + job.window_bytes))
            words[0] = self.registers.frame(job.words(content(vm.ARENA) + scratch))
            work = job.work // WORK_PER_ELEMENT
            self.arena.release(job)
            self.note(job.threads, 0)
        task, parts = launch.kernel.task(examples), self.parts(launch.count, work)
        self.registers.call(task, self.registers.frame(words), launch.count, parts)

    def scans(self, jobs: Sequence[ScanJob], loop: int) -> None:
        words: list[Dim] = []
        for job in jobs:
            words += job.words(content(vm.ARENA) + self.arena.take(job, job.scratch_bytes))
            self.note(job.threads, job.work)
        for job in jobs:
            self.arena.release(job)
        self.registers.call(loop, self.registers.frame(words), len(jobs), 1)
