"""The job that the time loop gets for a scan: its records, and the layout of its scratch."""

import functools
from collections.abc import Callable
from typing import cast

from lodtensor.jit import sizes
from lodtensor.jit.arena import whole_lines
from lodtensor.jit.cpu import convolution, target, time_loop, walks
from lodtensor.jit.cpu import interpreter as vm
from lodtensor.jit.cpu.forms import Location, StageSplitter
from lodtensor.jit.cpu.frame import ENTRY_BYTES
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.cpu.product import product_address
from lodtensor.jit.cpu.registers import Registers, content
from lodtensor.jit.cpu.stages import stage_address
from lodtensor.jit.cpu.tile import MOST_ROWS, PANEL_BYTES
from lodtensor.jit.plan import Buffer, Convolution, Place, Product, Scan, Stage, View, views_of
from lodtensor.jit.planner import THREADS
from lodtensor.jit.relocation import summed_in_place
from lodtensor.jit.sizes import Dim, least, most

STATEMENT_WORK = 4  # in multiply-adds
WINDOW_BYTES = 128 * 1024


def padded(size: Dim) -> Dim:
    """An odd number of cache lines, so that consecutive rows fall into different sets."""
    return (whole_lines(size) // (2 * target.CACHE_LINE) * 2 + 1) * target.CACHE_LINE


def work_of(instruction: Product | Stage) -> Dim:
    """For one row."""
    if isinstance(instruction, Convolution):
        return convolution.work_of(instruction)
    if isinstance(instruction, Product):
        return instruction.cost
    return STATEMENT_WORK * sum(
        most(sizes.product(nest.shape[1:]), 8) * len(nest.statements) for nest in instruction.nests
    )


class ScanJob:
    """What every loop over sequences is told."""

    work: Dim  # in multiply-adds
    part_bytes: Dim  # for each thread

    def __init__(self, scan: Scan, registers: Registers, address: Callable[[View], Dim]) -> None:
        self.scan, self.registers, self.address = scan, registers, address

    @property
    def most_parts(self) -> Dim:
        return self.scan.batch

    @property
    def scratch_bytes(self) -> Dim:
        parts = least(THREADS, self.most_parts)
        return walks.HEADER_BYTES + whole_lines(self.scan.batch * WORD) + parts * self.part_bytes

    @property
    def threads(self) -> Dim:
        """More than 1 if the loop might use more than 1."""
        return least(THREADS, self.work // (2 * time_loop.SHARED_WORK))

    def operand(self, at: int) -> tuple[Dim, Dim]:
        """Its address, and the bytes between its rows."""
        view = self.scan.operands[at]
        return self.address(view), view.strides[0] * view.dtype.itemsize

    def words(self, scratch: Dim) -> list[Dim]:
        scan = self.scan
        offsets = self.address(scan.offsets) if scan.offsets else 0
        return [
            *(scan.batch, scan.steps, scan.rows, offsets, int(scan.time_major), int(scan.reverse)),
            *(scratch, self.part_bytes, self.work),
            *(THREADS, content(vm.BOARD), content(vm.CANCELLED), 0),
        ]


class StagedJob(ScanJob):
    def __init__(self, scan: Scan, registers: Registers, address: Callable[[View], Dim]) -> None:
        super().__init__(scan, registers, address)
        body = scan.body
        self.instructions = cast("list[Product | Stage]", summed_in_place(body.ahead + body.step))
        pairs = list(zip(body.lengths, scan.sources, strict=True))
        self.lengths: dict[Dim, Dim] = {n: address(offsets) for n, (offsets, _) in pairs}
        self.longest = functools.partial(sizes.substitute, values={n.text: s[1] for n, s in pairs})
        self.offsets: dict[Buffer, Dim] = {}
        used = [view.buffer for each in self.instructions for view in views_of(each)]
        self.state_bytes = self.lay_out([each.previous for each in body.carries])
        self.offsets |= {each.next: self.offsets[each.previous] for each in body.carries}
        self.slot_bytes, self.window_bytes = (
            self.lay_out([each for each in dict.fromkeys(used) if each.place is place])
            for place in (Place.SLOT, Place.WINDOW)
        )
        self.slot_bytes = padded(self.slot_bytes + 2 * self.state_bytes)
        self.window_bytes = padded(self.window_bytes)
        self.work = scan.rows * self.longest(sum(map(work_of, self.instructions)))
        weights = [work_of(p) * p.x.dtype.itemsize for p in body.step if isinstance(p, Product)]
        self.is_heavy = sum(weights) > target.WEIGHT_CACHE_BYTES
        slots: Dim = 96 if self.is_heavy or not body.step else 48
        if not weights:
            # With no weights to spread over many rows, it is better that wide ones stay in cache.
            slots = least(most(WINDOW_BYTES // self.slot_bytes, 1), slots)
        window = least(most(WINDOW_BYTES // (self.window_bytes + ENTRY_BYTES), 48), 192)
        self.slots = registers.short(least(slots, scan.batch))
        self.window = most(self.slots, least(window // MOST_ROWS * MOST_ROWS, scan.rows))
        self.part_bytes = registers.short(
            whole_lines(
                self.slots * (self.slot_bytes + time_loop.RUN_WORDS * WORD)
                + self.window * (self.window_bytes + ENTRY_BYTES + WORD)
                + 3 * target.CACHE_LINE
            )
        )

    def lay_out(self, buffers: list[Buffer]) -> Dim:
        end: Dim = 0
        for each in buffers:
            self.offsets[each] = end
            end += whole_lines(self.longest(each.size) * each.dtype.itemsize)
        return self.registers.short(end)

    def locate(self, view: View) -> Location:
        buffer, offset = view.buffer, view.offset * view.dtype.itemsize
        if buffer.operand is None:
            return Location(self.offsets[buffer] + offset, 1)
        address, pitch = self.operand(buffer.operand)
        is_cut = buffer.place is Place.SOURCE
        source = self.address(self.scan.sources[buffer.source][0]) if is_cut else 0
        return Location(address + offset, 0 if buffer.place is Place.WHOLE else pitch, source)

    def record(self, each: Product | Stage) -> list[Dim]:
        cost = self.longest(work_of(each))
        if isinstance(each, Stage):
            failed = content(vm.BASE) + vm.FAILED * WORD
            split = StageSplitter(each, self.locate, failed, self.lengths)
            return [stage_address(split.form), self.registers.frame(split.words), cost, 0, 0, 0]
        if isinstance(each, Convolution):
            own = self.registers.frame(convolution.record(each, self.locate))
            return [convolution.address(each.x.dtype), own, cost, 0, 0, 0]
        words: list[Dim] = []
        for view in (each.out, each.x, each.weights, each.start):
            words += (
                [*self.locate(view)[:2], int(view.buffer.place), view.shape[-1]]
                if view
                else [0] * 4
            )
        size = each.x.dtype.itemsize
        shares = most(1, each.out.shape[-1] * size // (2 * PANEL_BYTES))
        views, x_step = self.registers.frame(words), each.x.strides[-1] * size
        return [product_address(each.weights.dtype), views, cost, shares, x_step, 0]

    def words(self, scratch: Dim) -> list[Dim]:
        body = self.scan.body
        records = [word for each in self.instructions for word in self.record(each)]
        for each in body.carries:
            size = each.previous.size * each.previous.dtype.itemsize
            ends = *self.operand(each.boot), *self.operand(each.final)
            records += [self.offsets[each.previous], size, *ends]
        first, count = self.registers.frame(records), len(self.instructions)
        bounds = 0, len(body.ahead), count, count + len(body.carries)
        words = [
            *super().words(scratch),
            *(first + at * time_loop.RECORD_BYTES for at in bounds),
            *(self.slot_bytes, self.state_bytes, self.window_bytes),
            *(self.slots, self.window, int(self.is_heavy)),
        ]
        return words + [0] * (time_loop.JOB_WORDS - len(words))
