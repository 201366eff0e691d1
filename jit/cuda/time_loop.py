"""The whole recurrence as one kernel, generated from the instructions of a body.

A team of blocks takes a few sequences and runs them to their ends. It copies the step's weights to
shared memory once, and has as many members as that takes. A lone block waits for no other. Larger
teams meet at CUDA's barrier for a cooperative grid, so all of those take their steps together.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numba
import numpy as np
from numba import cuda

from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cuda import block, memory, scalars
from lodtensor.jit.cuda.block import SLOTS
from lodtensor.jit.cuda.launch import GpuKernel, pointer_to
from lodtensor.jit.cuda.nests import NestFunction
from lodtensor.jit.cuda.scalars import BOOL, INT64, literal, stored
from lodtensor.jit.cuda.scratch import WORD, Scratch, longest
from lodtensor.jit.cuda.source import define, function_source, indented
from lodtensor.jit.cuda.threads import THREADS, WIDE, afresh, pointer, recast
from lodtensor.jit.plan import (
    Buffer,
    Carry,
    DType,
    Nest,
    Place,
    Product,
    Stage,
    View,
    Walk,
    views_of,
)
from lodtensor.jit.sizes import Size

BLOCKS_PER_PROCESSOR = 8

# What picks a buffer's row: for this thread's own slot, and for all slots. Scratch goes by slot.
INDICES = {
    Place.WHOLE: ("0", "(0, 0, 0, 0)"),
    Place.ROW: ("row", "rows"),
    Place.SEQUENCE: ("seq", "seqs"),
}
BY_SLOT = "slot", "(0, 1, 2, 3)"


def longest_first(offsets: Array) -> Array:
    return np.argsort(offsets[:-1] - offsets[1:])


class TimeLoop:
    """`lengths` has the symbol of each source. `requires` says whether a run can fail."""

    def __init__(
        self,
        instructions: Sequence[Product | Stage],
        carries: Sequence[Carry] = (),
        lengths: Sequence[Size] = (),
    ) -> None:
        self.instructions, self.carries, self.lengths = instructions, carries, lengths
        used = (view.buffer for each in instructions for view in views_of(each))
        self.operands = {each.operand: each.dtype for each in used if each.operand is not None}
        self.operands |= {at: c.previous.dtype for c in carries for at in (c.boot, c.final)}
        self.scratch = Scratch(instructions, carries, lengths)
        self.is_cooperative = self.scratch.members > 1
        self.barrier = "grid.sync()" if self.is_cooperative else "cuda.syncthreads()"
        self.functions: dict[str, Callable[..., None]] = {}
        self.requires = False
        self.kernel = self.generate()

    def operand(self, position: int) -> tuple[str, str]:
        at = list(self.operands).index(position)
        return f"operand{at}", f"stride{at}"

    def rows_of(self, buffer: Buffer, parity: str = "parity") -> tuple[str, str]:
        """A pointer to a buffer's first row, and the distance between rows."""
        if buffer.operand is not None:
            return self.operand(buffer.operand)
        region = "ragged" if isinstance(buffer.size, Size) else "scratch"
        start, pitch = map(sizes.text, (self.scratch.starts[buffer], self.scratch.pitch(buffer)))
        base = f"recast({region}, {start}, {stored(buffer.dtype)})"
        if buffer.place in (Place.PREVIOUS, Place.NEXT):
            copy = parity if buffer.place is Place.PREVIOUS else f"(1 - {parity})"
            base = f"pointer({base}, {copy} * {SLOTS * buffer.size})"
        return base, f"({pitch})"

    def own_row(self, buffer: Buffer, parity: str = "parity") -> str:
        base, stride = self.rows_of(buffer, parity)
        is_cut = buffer.place is Place.SOURCE
        index = f"start{buffer.source}" if is_cut else INDICES.get(buffer.place, BY_SLOT)[0]
        return base if buffer.place is Place.WHOLE else f"pointer({base}, {stride} * {index})"

    def product(self, product: Product) -> Iterator[str]:
        depth, width = int(product.x.shape[1]), int(product.out.shape[1])
        matrix, pitch, share = self.own_row(product.weights.buffer), width, width
        if resident := self.scratch.resident.get(product.weights):
            matrix = f"recast(shared, {resident.start}, {product.out.dtype})"
            pitch, share = resident.pitch, resident.share
        out, x, start = map(
            self.for_all_slots, (product.out, product.x, product.start or product.out)
        )
        count = block.sharers(depth, max(share, 1))
        arguments = ["live", f"({out}, {start}, {product.start is not None})"]
        arguments += [x, str(product.x.strides[1])]
        arguments += [f"({matrix}, {resident is not None}, {pitch}, {depth}, {count})"]
        arguments += [f"own_columns({width}, {share}, member)", literal(0, product.out.dtype)]
        yield "if t < counts[0]:"
        yield f"    multiply({', '.join(arguments)})"

    def for_all_slots(self, view: View) -> str:
        base, stride = self.rows_of(view.buffer)
        indices = INDICES.get(view.buffer.place, BY_SLOT)[1]
        return f"(pointer({base}, {view.offset}), {stride}, {indices})"

    def nest(self, nest: Nest) -> Iterator[str]:
        own = NestFunction(nest)
        self.functions[own.function.__name__] = own.function
        self.requires |= own.requires
        arguments = ["lane", "group", *own.symbols]
        for view in own.views:
            row = self.own_row(view.buffer)
            is_own = view.dtype == view.buffer.dtype
            arguments.append(row if is_own else f"recast({row}, 0, {stored(view.dtype)})")
        yield "if t < count:"
        yield f"    {own.function.__name__}({', '.join(arguments + ['failed'] * own.requires)})"

    def step(self) -> Iterator[str]:
        # Keeping every view's address across steps would take more registers than there are.
        yield "slot, lane = afresh(slot), afresh(lane)"
        yield "row, parity = start + t * stride, t & 1"
        yield "rows, live = rows_at(t, stride, starts, counts)"
        read: set[Buffer] = set()  # since the last barrier
        written: set[Buffer] = set()
        for each in self.instructions:
            for part in [each] if isinstance(each, Product) else each.nests:
                reads, writes = ({v.buffer for v in own} for own in (part.reads, part.writes))
                if written & (reads | writes) or read & writes:
                    yield self.barrier
                    read, written = set(), set()
                read, written = read | reads, written | writes
                yield from self.product(part) if isinstance(part, Product) else self.nest(part)
        yield self.barrier

    def link(self, is_boot: bool) -> Iterator[str]:
        for each in self.carries:
            base, stride = self.operand(each.boot if is_boot else each.final)
            own = self.own_row(each.previous, "0" if is_boot else "(count & 1)")
            rows = f"pointer({base}, {stride} * seq)", own
            yield "if count >= 0:"
            pair = ", ".join(rows if is_boot else rows[::-1])
            yield f"    copy_row(lane, group, int32({each.previous.size}), {pair})"

    def tile(self) -> Iterator[str]:
        yield "seqs, starts, counts = sequences(walk, first)"
        yield "seq, start, count = sequence(walk, first, slot)"
        for at, length in enumerate(self.lengths):
            yield f"start{at} = source{at}[seq]"
            yield f"{length.text} = int32(source{at}[seq + 1] - start{at})"
        yield from self.link(is_boot=True)
        yield self.barrier
        # A team that has finished, or has no sequences, must still come to the grid's barriers.
        steps = "sequence(walk, done, 0)[2]" if self.is_cooperative else "counts[0]"
        yield f"for t in range({steps}):"
        yield from indented(self.step())
        yield from self.link(is_boot=False)

    def body(self) -> Iterator[str]:
        scratch = self.scratch
        members = scratch.members
        yield f"shared = cuda.shared.array(0, numba.uint64, alignment={WIDE})"
        yield f"own, member = int64(cuda.blockIdx.x // {members}), cuda.blockIdx.x % {members}"
        if self.is_cooperative:
            yield "grid = cuda.cg.this_grid()"
        region = "shared, 0" if scratch.is_shared else f"spill, own * {scratch.size}"
        yield f"scratch = pointer({region})"
        yield f"ragged = pointer(ragged_spill, own * ({sizes.text(scratch.ragged_size)}))"
        for view, (start, pitch, depth, width, share) in scratch.resident.items():
            target = f"recast(shared, {start}, {view.dtype})"
            columns, source = f"own_columns({width}, {share}, member)", self.own_row(view.buffer)
            yield f"copy_matrix({depth}, {width}, {columns}, {source}, {pitch}, {target})"
        yield "group = int32(THREADS // slots)"
        yield "slot, lane = int32(cuda.threadIdx.x // group), int32(cuda.threadIdx.x % group)"
        yield f"lane, group = int32(member * group + lane), int32({members} * group)"
        yield "walk = batch, slots, steps, spacing, stride, order, offsets"
        yield f"for done in range(0, batch, cuda.gridDim.x // {members} * slots):"
        yield "    first = done + own * slots"
        yield from indented(self.tile())

    def generate(self) -> GpuKernel:
        # Each is a pointer to a dtype, or else an int64.
        parameters: dict[str, DType | None]
        parameters = dict.fromkeys(["batch", "slots", "steps", "spacing", "stride"])
        parameters |= {"order": INT64, "offsets": INT64, "failed": INT64}
        parameters |= {"spill": WORD, "ragged_spill": WORD}
        for at, length in enumerate(self.lengths):
            parameters |= {f"source{at}": INT64, longest(length).text: None}
        for at, dtype in self.operands.items():
            parameters |= zip(self.operand(at), (stored(dtype), None), strict=True)
        source, kinds = function_source(parameters, self.body()), tuple(parameters.values())
        return _kernel(source, kinds, self.scratch.shared_bytes, **self.functions)

    def __call__(
        self,
        walk: Walk,
        reverse: bool,
        operands: Sequence[Array],
        sources: Sequence[Array],
        failed: Array,
    ) -> None:
        card, scratch = memory.card(), self.scratch
        # A sequence is fastest with a team to itself, so they share only when teams run short.
        teams = card.processors // scratch.members
        slots = 1 if walk.batch <= teams else 2 if walk.batch <= 2 * teams else SLOTS
        if not self.is_cooperative:  # a cooperative grid must surely be on the card all at once
            fitting = card.shared_bytes // max(scratch.shared_bytes, 1)
            teams *= min(fitting, BLOCKS_PER_PROCESSOR if scratch.is_shared else 2)
        teams = min(-(-walk.batch // slots), teams)

        steps, spacing = walk.steps, 1 if walk.time_major else walk.steps
        stride = (walk.batch if walk.time_major else 1) * (-1 if reverse else 1)
        order = offsets = memory.empty((0,), INT64)
        if walk.offsets is not None:
            order, offsets = (memory.mirrored(walk.offsets, f) for f in (longest_first, np.asarray))
            steps = -1
        values = [walk.batch, slots, steps, spacing, stride, order, offsets, failed]
        pairs = zip(self.lengths, sources, strict=True)
        most = {longest(length).text: int(np.diff(source).max()) for length, source in pairs}
        spills = 0 if scratch.is_shared else scratch.size, sizes.evaluate(scratch.ragged_size, most)
        values += [memory.empty((teams * size,), WORD) for size in spills]
        for source, length in zip(sources, most.values(), strict=True):
            values += [memory.mirrored(source), length]
        for array in map(operands.__getitem__, self.operands):
            values.append(array.view(stored(BOOL)) if array.dtype == BOOL else array)
            # An operand with a single row serves all indices.
            values.append(array.strides[0] // array.itemsize if len(array) > 1 else 0)
        self.kernel(teams * scratch.members, (THREADS, 1), values)


@functools.cache
def _kernel(
    source: str, kinds: tuple[DType | None, ...], shared_bytes: int, **nests: Callable[..., None]
) -> GpuKernel:
    names = "copy_matrix", "copy_row", "multiply", "own_columns", "rows_at", "sequence", "sequences"
    vocabulary = {name: getattr(block, name) for name in names} | scalars.VOCABULARY | nests
    vocabulary |= {"pointer": pointer, "recast": recast, "afresh": afresh}
    vocabulary |= {"numba": numba, "cuda": cuda, "THREADS": THREADS}
    signature = [numba.int64 if each is None else pointer_to(each) for each in kinds]
    return GpuKernel(define(source, vocabulary, repr(kinds)), signature, shared_bytes)
