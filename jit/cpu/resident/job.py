"""The job that the resident loop gets for a scan."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from lodtensor.jit import sizes
from lodtensor.jit.cpu import interpreter as vm
from lodtensor.jit.cpu import target
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.cpu.registers import Registers, content
from lodtensor.jit.cpu.resident import loop
from lodtensor.jit.cpu.resident.form import StepSplitter, is_few_numbers
from lodtensor.jit.cpu.resident.homes import bytes_of
from lodtensor.jit.cpu.resident.looped import strip_address
from lodtensor.jit.cpu.resident.phases import Phases, is_resident, phases_of
from lodtensor.jit.cpu.resident.strips import in_strips, work_of
from lodtensor.jit.cpu.resident.unrolled import unrolled_address
from lodtensor.jit.cpu.scans import STATEMENT_WORK, ScanJob
from lodtensor.jit.plan import Buffer, Instruction, Place, Scan, View
from lodtensor.jit.sizes import Dim

GROUP_WORK = 20_000  # in multiply-adds for each step, below which a thread claims several sequences
FEWEST_STEPS = 16  # in a chunk


def with_replays(instructions: Sequence[Instruction]) -> list[Instruction]:
    """A resident scan runs inside the next one, if that alone reads it and goes the other way."""
    readers = Counter(b for each in instructions for b in {view.buffer for view in each.reads})
    result: list[Instruction] = []
    for each in instructions:
        first = next((x for x in result if _can_replay(x, each, readers)), None)
        if isinstance(first, Scan) and isinstance(each, Scan):
            result.remove(first)
            each = replace(each, replayed=first)
        result.append(each)
    return result


def _can_replay(first: Instruction, second: Instruction, readers: Counter[Buffer]) -> bool:
    if not (isinstance(first, Scan) and isinstance(second, Scan)) or first.replayed:
        return False
    read = [view for view in first.writes if readers[view.buffer] or not view.buffer.is_temporary]
    places = {
        view: own.place for view, (_, own) in zip(first.writes, first.body.results, strict=True)
    }
    ways = [(x.batch, x.steps, x.offsets, x.time_major) for x in (first, second)]
    return (
        bool(read)
        and all(is_resident(each.body) for each in (first, second))
        and not is_few_numbers(phases_of(second.body))
        and (ways[0] == ways[1] and first.reverse != second.reverse)
        and all(
            places[view] is Place.ROW and view.buffer.is_temporary and readers[view.buffer] == 1
            and {each for each in second.reads if each.buffer is view.buffer} == {view}
            for view in read
        )
    )  # fmt: skip


def _linked(scan: Scan, first: Scan) -> tuple[list[Phases], list[Buffer]]:
    """The phases of both, in which what the first hands over is in the window."""
    links = {
        view: Buffer(view.dtype, own.size, Place.WINDOW)
        for view, (_, own) in zip(first.writes, first.body.results, strict=True)
        if own.place is Place.ROW
    }

    def linked(each: Scan) -> Phases:
        def move(view: View) -> View:
            at = view.buffer.operand
            return (
                view
                if at is None
                else view._replace(buffer=links.get(each.operands[at], view.buffer))
            )

        return phases_of(each.body).moved(move)

    return [linked(scan), linked(first)._replace(final=[])], list(links.values())


class ResidentJob(ScanJob):
    def __init__(self, scan: Scan, registers: Registers, address: Callable[[View], Dim]) -> None:
        super().__init__(scan, registers, address)
        first = scan.replayed
        parts, links = _linked(scan, first) if first else ([phases_of(scan.body)], [])
        self.is_unrolled = not first and is_few_numbers(parts[0])
        parts, cuts = (parts, 0) if self.is_unrolled else in_strips(parts)
        window, self.step_bytes = {}, 0
        reach = bytes_of(nest for each in parts for nest in each.step)
        for link in links:
            window[link], self.step_bytes = self.step_bytes, self.step_bytes + reach[link]
        failed = content(vm.BASE) + vm.FAILED * WORD
        self.splits = [
            StepSplitter(phases, cuts, ScanJob(each, registers, address).operand, window, failed)
            for phases, each in zip(parts, filter(None, (scan, first)), strict=False)
        ]
        self.strips = sizes.product(self.splits[0].form.strips)
        self.step_work = STATEMENT_WORK * sum(work_of(n, cuts) for each in parts for n in each.step)
        self.work = scan.rows * self.strips * self.step_work
        self.part_bytes = self.splits[0].bytes
        self.replay_words = self.plan_replay(self.splits[1]) if first else [0] * 8

    def plan_replay(self, split: StepSplitter) -> list[Dim]:
        chunk = max(FEWEST_STEPS, target.WEIGHT_CACHE_BYTES // self.step_bytes)
        longest = self.scan.rows if self.scan.offsets else self.scan.steps
        own_at = self.part_bytes
        chunk_at = own_at + split.bytes
        checkpoints_at = chunk_at + sizes.least(chunk, longest) * self.step_bytes
        self.part_bytes = self.registers.short(
            checkpoints_at + longest // chunk * split.state_bytes
        )
        kernel = strip_address(split.form), self.registers.frame(split.words)
        return [
            *kernel,
            chunk,
            split.state_bytes,
            self.step_bytes,
            own_at,
            chunk_at,
            checkpoints_at,
        ]

    @property
    def most_parts(self) -> Dim:
        return self.scan.batch * self.strips

    def words(self, scratch: Dim) -> list[Dim]:
        form, frame = self.splits[0].form, self.registers.frame(self.splits[0].words)
        if self.is_unrolled:
            group: Dim = min(loop.MOST_LANES, max(4, target.VECTOR_BYTES // WORD))
            kernel, abreast = unrolled_address(form, 1), unrolled_address(form, group)
        else:
            group = min(max(1, GROUP_WORK // self.step_work), loop.MOST_LANES)
            # Few sequences must not all go to one thread.
            group = sizes.most(1, sizes.least(group, self.scan.batch // 16))
            kernel, abreast = strip_address(form), 0
        return [
            *super().words(scratch),
            kernel,
            frame,
            self.strips,
            group,
            abreast,
            *self.replay_words,
        ]
