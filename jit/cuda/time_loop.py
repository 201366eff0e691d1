"""The whole recurrence as one kernel, generated from a plan's instructions.

A block takes a few sequences and runs them to their ends, so blocks never wait for one another.
Its scratch lies in shared memory if that fits. If the step's weights fit too, the kernel is
persistent: it copies them there once. Otherwise it reads them through the cache at every step.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np
from numba import cuda

from lodtensor.jit import codegen
from lodtensor.jit.arrays import Array
from lodtensor.jit.codegen import indented
from lodtensor.jit.cuda import block, memory
from lodtensor.jit.cuda.block import SLOTS
from lodtensor.jit.cuda.launch import GpuKernel, pointer_to
from lodtensor.jit.cuda.stages import loop_function
from lodtensor.jit.cuda.threads import THREADS, WARP, afresh, pointer
from lodtensor.jit.plan import Buffer, Fold, Loop, Memory, Place, Product, Stage, View, Walk

BLOCKS_PER_PROCESSOR = 8
BANKS = 32  # of shared memory

NUMBERS = "batch", "slots", "steps", "spacing", "stride", "positions"
TABLES = "order", "offsets", "source"
# What picks a view's row: for this thread's own slot, and for all slots. Scratch goes by slot.
INDICES = {
    Place.SHARED: ("0", "(0, 0, 0, 0)"),
    Place.ROW: ("row", "rows"),
    Place.SEQUENCE: ("seq", "seqs"),
    Place.SOURCE: ("source_start", ""),
}
BY_SLOT = "slot", "(0, 1, 2, 3)"


def longest_first(offsets: Array) -> Array:
    return np.argsort(offsets[:-1] - offsets[1:])


class TimeLoop:
    def __init__(
        self, instructions: Sequence[Product | Stage], memories: Sequence[Memory], dtype: Any
    ) -> None:
        self.instructions, self.memories, self.dtype = instructions, memories, dtype
        used = [view.buffer for each in instructions for view in each.views]
        buffers = list(dict.fromkeys([*used, *(each.buffer for each in memories)]))
        given = [each.operand for each in buffers if each.operand is not None]
        ends = [at for each in memories for at in (each.boot, each.final)]
        self.operands = list(dict.fromkeys([*given, *ends]))
        self.ragged = [each for each in buffers if each.operand is None and each.ragged]
        self.lay_out([each for each in buffers if each.operand is None and not each.ragged])
        self.functions: dict[str, Any] = {}
        self.kernel = self.generate()

    def lay_out(self, scratch: list[Buffer]) -> None:
        """Decide what lies on the chip, and where. Sizes count elements."""
        room = memory.card().shared_bytes // self.dtype.itemsize
        sizes = [SLOTS * b.width * (2 if b.place is Place.PREVIOUS else 1) for b in scratch]
        self.starts = dict(zip(scratch, itertools.accumulate(sizes, initial=0), strict=False))
        self.scratch_size = sum(sizes)
        self.scratch_is_shared = self.scratch_size <= room
        self.resident: dict[Buffer, tuple[int, int, Product]] = {}  # the start and the pitch
        end = self.scratch_size
        for each in self.instructions:
            if isinstance(each, Product) and each.weights.buffer not in self.resident:
                width, count = each.out.width, block.sharers(each.x.width, each.out.width)
                # Threads that share a column read different rows, which must be in other banks.
                pitch = width + (BANKS // count - width) % BANKS
                self.resident[each.weights.buffer] = end, pitch, each
                end += each.x.width * pitch
        if end > room:
            self.resident, end = {}, self.scratch_size * self.scratch_is_shared
        self.shared_bytes = end * self.dtype.itemsize

    def operand(self, position: int) -> tuple[str, str]:
        at = self.operands.index(position)
        return f"operand{at}", f"stride{at}"

    def rows_of(self, view: View, parity: str = "parity") -> tuple[str, str]:
        """A pointer to the view in its buffer's first row, and the distance between rows."""
        buffer = view.buffer
        if buffer.operand is not None:
            base, stride = self.operand(buffer.operand)
            return f"pointer({base}, {view.offset})", stride
        if buffer.ragged:
            return f"pointer(ragged, {self.ragged.index(buffer) * SLOTS} * positions)", "positions"
        start = str(self.starts[buffer] + view.offset)
        if view.place in (Place.PREVIOUS, Place.NEXT):
            copy = parity if view.place is Place.PREVIOUS else f"(1 - {parity})"
            start += f" + {copy} * {SLOTS * buffer.width}"
        return f"pointer(scratch, {start})", str(buffer.width)

    def own_row(self, view: View, parity: str = "parity") -> str:
        base, stride = self.rows_of(view, parity)
        return f"pointer({base}, {stride} * {INDICES.get(view.place, BY_SLOT)[0]})"

    def all_rows(self, view: View) -> str:
        return f"({', '.join(self.rows_of(view))}, {INDICES.get(view.place, BY_SLOT)[1]})"

    def product(self, product: Product) -> Iterator[str]:
        depth, width = product.x.width, product.out.width
        matrix, pitch = self.rows_of(product.weights)[0], width
        if product.weights.buffer in self.resident:
            start, pitch, _ = self.resident[product.weights.buffer]
            matrix = f"pointer(shared, {start})"
        views = map(self.all_rows, (product.out, product.x, product.start or product.out))
        weights = f"({matrix}, {pitch}, {depth}, {width}, {block.sharers(depth, width)})"
        yield f"multiply(live, {', '.join(views)}, {product.start is not None}, {weights}, real(0))"

    def loop(self, loop: Loop) -> Iterator[str]:
        function = loop_function(loop, self.dtype)
        self.functions[function.__name__] = function
        views = ", ".join(
            f"{self.own_row(view)}, int32({view.width})" for view in Stage([loop]).views
        )
        folds = any(isinstance(each, Fold) for each in loop.statements)
        yield f"if t < count{' and lane < WARP' * folds}:"
        yield f"    {function.__name__}(lane, {'warp' if folds else 'group'}, length, {views})"

    def step(self) -> Iterator[str]:
        # Keeping every view's address across steps would take more registers than there are.
        yield "slot, lane = afresh(slot), afresh(lane)"
        yield "row, parity = start + t * stride, t & 1"
        yield "rows, live = rows_at(t, stride, starts, counts)"
        for each in self.instructions:
            parts = (
                [self.product(each)] if isinstance(each, Product) else map(self.loop, each.loops)
            )
            for lines in parts:
                yield from (*lines, "cuda.syncthreads()")

    def link(self, is_boot: bool) -> Iterator[str]:
        for each in self.memories:
            base, stride = self.operand(each.boot if is_boot else each.final)
            own = self.own_row(each.buffer.view, "0" if is_boot else "(count & 1)")
            rows = f"pointer({base}, {stride} * seq)", own
            yield "if count >= 0:"
            pair = ", ".join(rows if is_boot else rows[::-1])
            yield f"    copy_row(lane, group, int32({each.buffer.width}), {pair})"

    def tile(self) -> Iterator[str]:
        yield "seqs, starts, counts = sequences(walk, first)"
        yield "seq, start, count = sequence(walk, first, slot)"
        yield "source_start = source[seq] if positions else 0"
        yield "length = int32(source[seq + 1] - source_start if positions else 0)"
        yield from self.link(is_boot=True)
        yield "cuda.syncthreads()"
        yield "for t in range(counts[0]):"
        yield from indented(list(self.step()))
        yield from self.link(is_boot=False)

    def body(self) -> Iterator[str]:
        yield "shared, own = cuda.shared.array(0, real), numba.int64(cuda.blockIdx.x)"
        scratch = "shared, 0" if self.scratch_is_shared else f"spill, own * {self.scratch_size}"
        yield f"scratch = pointer({scratch})"
        yield f"ragged = pointer(ragged_spill, own * {len(self.ragged) * SLOTS} * positions)"
        for start, pitch, each in self.resident.values():
            matrix = f"{each.x.width}, {each.out.width}, {self.rows_of(each.weights)[0]}"
            yield f"copy_matrix({matrix}, {pitch}, pointer(shared, {start}))"
        yield "group, warp = int32(THREADS // slots), int32(WARP)"
        yield "slot, lane = int32(cuda.threadIdx.x // group), int32(cuda.threadIdx.x % group)"
        yield "walk = batch, slots, steps, spacing, stride, order, offsets"
        yield "for first in range(own * slots, batch, cuda.gridDim.x * slots):"
        yield from indented(list(self.tile()))

    def generate(self) -> GpuKernel:
        operands = [name for at in self.operands for name in self.operand(at)]
        parameters = [*NUMBERS, *TABLES, "spill", "ragged_spill", *operands]
        source = codegen.function_source(parameters, list(self.body()))
        return _kernel(source, self.dtype, len(self.operands), self.shared_bytes, **self.functions)

    def __call__(
        self, walk: Walk, reverse: bool, operands: Sequence[Array], source: Array | None = None
    ) -> None:
        card = memory.card()
        # A sequence is fastest with a block to itself, so they share only when blocks run short.
        slots = 1 if walk.batch <= card.processors else 2
        slots = SLOTS if walk.batch > 2 * card.processors else slots
        fitting = card.shared_bytes // max(self.shared_bytes, 1) if self.scratch_is_shared else 2
        blocks = min(-(-walk.batch // slots), card.processors * min(fitting, BLOCKS_PER_PROCESSOR))

        steps, spacing = walk.steps, 1 if walk.time_major else walk.steps
        stride = (walk.batch if walk.time_major else 1) * (-1 if reverse else 1)
        order = offsets = memory.empty((0,), np.int64)
        sources, positions = offsets, 0
        if walk.offsets is not None:
            order, offsets = (memory.mirrored(walk.offsets, f) for f in (longest_first, np.asarray))
            steps = -1
        if source is not None:
            sources, positions = memory.mirrored(source), int(np.diff(source).max())
        spills = 0 if self.scratch_is_shared else self.scratch_size
        values = [walk.batch, slots, steps, spacing, stride, positions, order, offsets, sources]
        for size in (spills, len(self.ragged) * SLOTS * positions):
            values.append(memory.empty((blocks * size,), self.dtype))
        for array in map(operands.__getitem__, self.operands):
            # An operand with a single row serves all indices.
            values += [array, array.strides[0] // array.itemsize if len(array) > 1 else 0]
        self.kernel(blocks, (THREADS, 1), values)


@functools.cache
def _kernel(source: str, dtype: Any, operands: int, shared_bytes: int, **stages: Any) -> GpuKernel:
    helpers = block.copy_matrix, block.copy_row, block.multiply
    helpers += block.rows_at, block.sequence, block.sequences  # type: ignore[assignment]
    vocabulary: dict[str, Any] = {function.__name__: function for function in helpers}
    vocabulary |= {
        "numba": numba,
        "int32": numba.int32,
        "cuda": cuda,
        "pointer": pointer,
        "afresh": afresh,
        **stages,
    }
    vocabulary |= {"real": numba.from_dtype(dtype), "THREADS": THREADS, "WARP": WARP}
    signature = [numba.int64] * len(NUMBERS) + [pointer_to(np.dtype(np.int64))] * len(TABLES)
    signature += [pointer_to(dtype)] * 2 + [pointer_to(dtype), numba.int64] * operands
    return GpuKernel(codegen.define(source, vocabulary, dtype.name), signature, shared_bytes)
