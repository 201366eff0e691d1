"""The whole recurrence as one kernel, generated from the instructions of a body.

A block takes a few sequences and runs them to their ends, so blocks never wait for one another.
If the step's weights fit in shared memory, the kernel is persistent: it copies them there once.
Otherwise it reads them through the cache at every step.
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
from lodtensor.jit.cuda.threads import THREADS, afresh, pointer, recast
from lodtensor.jit.plan import Buffer, Carry, DType, Nest, Place, Product, Stage, Walk, views_of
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
        depth, width, dtype = product.x.shape[1], product.out.shape[1], product.out.dtype
        matrix, pitch = self.own_row(product.weights.buffer), width
        if resident := self.scratch.resident.get(product.weights):
            matrix, pitch = f"recast(shared, {resident.start}, {dtype})", resident.pitch
        arguments = ["live"]
        for view in (product.out, product.x, product.start or product.out):
            base, stride = self.rows_of(view.buffer)
            indices = INDICES.get(view.buffer.place, BY_SLOT)[1]
            arguments.append(f"(pointer({base}, {view.offset}), {stride}, {indices})")
        count = block.sharers(int(depth), int(width))
        arguments += [str(product.x.strides[1]), str(product.start is not None)]
        arguments += [f"({matrix}, {pitch}, {depth}, {width}, {count})", literal(0, dtype)]
        yield f"multiply({', '.join(arguments)})"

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
                    yield "cuda.syncthreads()"
                    read, written = set(), set()
                read, written = read | reads, written | writes
                yield from self.product(part) if isinstance(part, Product) else self.nest(part)
        yield "cuda.syncthreads()"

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
        yield "cuda.syncthreads()"
        yield "for t in range(counts[0]):"
        yield from indented(self.step())
        yield from self.link(is_boot=False)

    def body(self) -> Iterator[str]:
        scratch = self.scratch
        yield "shared, own = cuda.shared.array(0, numba.uint64), int64(cuda.blockIdx.x)"
        region = "shared, 0" if scratch.is_shared else f"spill, own * {scratch.size}"
        yield f"scratch = pointer({region})"
        yield f"ragged = pointer(ragged_spill, own * ({sizes.text(scratch.ragged_size)}))"
        for view, (start, pitch, depth, width) in scratch.resident.items():
            target = f"recast(shared, {start}, {view.dtype})"
            yield f"copy_matrix({depth}, {width}, {self.own_row(view.buffer)}, {pitch}, {target})"
        yield "group = int32(THREADS // slots)"
        yield "slot, lane = int32(cuda.threadIdx.x // group), int32(cuda.threadIdx.x % group)"
        yield "walk = batch, slots, steps, spacing, stride, order, offsets"
        yield "for first in range(own * slots, batch, cuda.gridDim.x * slots):"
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
        # A sequence is fastest with a block to itself, so they share only when blocks run short.
        slots = 1 if walk.batch <= card.processors else 2
        slots = SLOTS if walk.batch > 2 * card.processors else slots
        fitting = card.shared_bytes // max(scratch.shared_bytes, 1) if scratch.is_shared else 2
        blocks = min(-(-walk.batch // slots), card.processors * min(fitting, BLOCKS_PER_PROCESSOR))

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
        values += [memory.empty((blocks * size,), WORD) for size in spills]
        for source, length in zip(sources, most.values(), strict=True):
            values += [memory.mirrored(source), length]
        for array in map(operands.__getitem__, self.operands):
            values.append(array.view(stored(BOOL)) if array.dtype == BOOL else array)
            # An operand with a single row serves all indices.
            values.append(array.strides[0] // array.itemsize if len(array) > 1 else 0)
        self.kernel(blocks, (THREADS, 1), values)


@functools.cache
def _kernel(
    source: str, kinds: tuple[DType | None, ...], shared_bytes: int, **nests: Callable[..., None]
) -> GpuKernel:
    names = "copy_matrix", "copy_row", "multiply", "rows_at", "sequence", "sequences"
    vocabulary = {name: getattr(block, name) for name in names} | scalars.VOCABULARY | nests
    vocabulary |= {"pointer": pointer, "recast": recast, "afresh": afresh}
    vocabulary |= {"numba": numba, "cuda": cuda, "THREADS": THREADS}
    signature = [numba.int64 if each is None else pointer_to(each) for each in kinds]
    return GpuKernel(define(source, vocabulary, repr(kinds)), signature, shared_bytes)
