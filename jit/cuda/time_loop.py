"""The whole recurrence as one kernel, generated from the instructions of a body.

A team of blocks takes some sequences and runs them to their ends. It copies the step's weights to
shared memory once, and has as many members as that takes. A lone block waits for no other, and a
small team is a cluster, with a barrier of its own. Larger teams meet at the barrier of a
cooperative grid, so all of those take their steps together.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numba
import numpy as np
from numba import cuda

from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cuda import memory, product, scalars, slots, threads
from lodtensor.jit.cuda.launch import GpuKernel, pointer_to
from lodtensor.jit.cuda.nests import NestFunction
from lodtensor.jit.cuda.scalars import INT64, literal, stored
from lodtensor.jit.cuda.scratch import WORD, Scratch, longest
from lodtensor.jit.cuda.slots import COLUMNS, FIRST, LENGTH, NUMBER
from lodtensor.jit.cuda.source import define, function_source, indented
from lodtensor.jit.cuda.threads import THREADS, WIDE
from lodtensor.jit.plan import Buffer, Carry, DType, Nest, Place, Product, Stage, View, views_of
from lodtensor.jit.sizes import Size

# What picks a buffer's row: for this thread's own slot, and for a product. Scratch goes by slot.
INDICES = {
    Place.WHOLE: ("0", "-1, 0"),
    Place.ROW: ("row", f"{FIRST}, t * stride"),
    Place.SEQUENCE: ("seq", f"{NUMBER}, 0"),
}
BY_SLOT = "slot", "-1, 0"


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
        self.is_cooperative = self.scratch.members > 1 and not self.scratch.is_cluster
        self.barrier = "sync_cluster()" if self.scratch.is_cluster else "cuda.syncthreads()"
        self.barrier = "grid.sync()" if self.is_cooperative else self.barrier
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
            base = f"pointer({base}, {copy} * {self.scratch.slots * buffer.size})"
        return base, f"({pitch})"

    def own_row(self, buffer: Buffer, parity: str = "parity") -> str:
        base, stride = self.rows_of(buffer, parity)
        is_cut = buffer.place is Place.SOURCE
        index = f"start{buffer.source}" if is_cut else INDICES.get(buffer.place, BY_SLOT)[0]
        return base if buffer.place is Place.WHOLE else f"pointer({base}, {stride} * {index})"

    def product(self, product: Product) -> Iterator[str]:
        scratch, dtype = self.scratch, product.out.dtype
        share = scratch.shares[product.weights]
        columns = f"own_columns({share.width}, {share.columns}, member)"
        matrix, pitch = self.matrix(product.weights)
        if share.start is None:
            matrix = f"pointer({matrix}, {columns}[0])"
        else:
            matrix, pitch = f"recast(shared, {share.start}, {dtype})", share.columns
        views = product.out, product.x, product.start or product.out
        out, x, start = map(self.for_product, views)
        arguments = ["table, live", f"({out}, {start}, {product.start is not None})"]
        arguments += [f"({x}, {product.x.strides[1]})", f"({matrix}, {pitch}, {columns})"]
        spaces = (f"recast(shared, {at}, {dtype})" for at in (scratch.staged, scratch.sums))
        arguments += [str(tuple(share.tiling)), f"({', '.join(spaces)})", literal(0, dtype)]
        yield f"multiply({', '.join(arguments)})"

    def matrix(self, weights: View) -> tuple[str, int]:
        """A packed matrix in global memory, and its pitch."""
        depth = self.scratch.shares[weights].tiling.depth
        return self.own_row(weights.buffer), int(weights.shape[-1]) // depth

    def for_product(self, view: View) -> str:
        base, stride = self.rows_of(view.buffer)
        index = INDICES.get(view.buffer.place, BY_SLOT)[1]
        stride = "0" if view.buffer.place is Place.WHOLE else stride
        return f"(pointer({base}, {view.offset}), {stride}, {index})"

    def nest(self, nest: Nest) -> Iterator[str]:
        own = NestFunction(nest)
        self.functions[own.function.__name__] = own.function
        self.requires |= own.requires
        arguments = ["lane", "lanes", *own.symbols]
        for view in own.views:
            row = self.own_row(view.buffer)
            is_own = view.dtype == view.buffer.dtype
            arguments.append(row if is_own else f"recast({row}, 0, {stored(view.dtype)})")
        yield "if slot < live:"
        yield f"    {own.function.__name__}({', '.join(arguments + ['failed'] * own.requires)})"

    def own_slot(self, count: str) -> Iterator[str]:
        """Share the team's threads out over the first slots, and look this thread's one up."""
        yield f"slot, lane, lanes = divided({self.scratch.members}, thread, {count})"
        yield f"entry = pointer(table, {COLUMNS} * (slot if slot < {count} else 0))"
        yield f"seq = entry[{NUMBER}] if slot < {count} else 0"

    def stretch(self) -> Iterator[str]:
        """The steps until the next sequence ends."""
        yield "live = still_live(table, live, t)"
        yield from self.own_slot("live")
        for at, length in enumerate(self.lengths):
            yield f"start{at} = source{at}[seq]"
            yield f"{length.text} = int32(source{at}[seq + 1] - start{at})"
        yield f"row = entry[{FIRST}] + t * stride"
        yield f"until = table[{COLUMNS} * (live - 1) + {LENGTH}] if live else end"
        yield "while t < until:"
        yield from indented(self.step())
        yield "    t, row = t + 1, row + stride"

    def step(self) -> Iterator[str]:
        # Keeping every view's address across steps would take more registers than there are.
        yield "slot, lane, parity = afresh(slot), afresh(lane), t & 1"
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
        yield from self.own_slot("count")
        for each in self.carries:
            base, stride = self.operand(each.boot if is_boot else each.final)
            own = self.own_row(each.previous, "0" if is_boot else f"(entry[{LENGTH}] & 1)")
            rows = f"pointer({base}, {stride} * seq)", own
            yield "if slot < count:"
            pair = ", ".join(rows if is_boot else rows[::-1])
            yield f"    copy_row(lane, lanes, int32({each.previous.size}), {pair})"

    def round(self) -> Iterator[str]:
        yield "live = count = min(slots, (batch - done - own + teams - 1) // teams)"
        yield "fill(table, walk, done + own, teams, count)"
        yield from self.link(is_boot=True)
        yield self.barrier
        # A team that has finished, or has no sequences, must still come to the grid's barriers.
        own = f"table[{LENGTH}] * (count > 0)"
        steps = "sequence(walk, done)[2]" if self.is_cooperative else own
        yield f"t, end = 0, {steps}"
        yield "while t < end:"
        yield from indented(self.stretch())
        yield from self.link(is_boot=False)
        yield self.barrier

    def body(self) -> Iterator[str]:
        scratch = self.scratch
        members = scratch.members
        yield f"shared = cuda.shared.array(0, numba.uint64, alignment={WIDE})"
        yield f"own, member = int64(cuda.blockIdx.x // {members}), cuda.blockIdx.x % {members}"
        yield f"teams, table = int64(cuda.gridDim.x // {members}), recast(shared, 0, int64)"
        yield "thread = int32(member * THREADS + cuda.threadIdx.x)"
        if self.is_cooperative:
            yield "grid = cuda.cg.this_grid()"
        region = f"shared, {scratch.first}" if scratch.is_shared else f"spill, own * {scratch.size}"
        yield f"scratch = pointer({region})"
        yield f"ragged = pointer(ragged_spill, own * ({sizes.text(scratch.ragged_size)}))"
        for view, (start, share, width, tiling) in scratch.shares.items():
            if start is not None:
                source, pitch = self.matrix(view)
                columns = f"own_columns({width}, {share}, member)"
                target = f"recast(shared, {start}, {view.dtype}), {share}"
                yield f"copy_matrix({tiling.depth}, {columns}, {source}, {pitch}, {target})"
        yield "walk = steps, spacing, stride, schedule"
        yield "for done in range(0, batch, teams * slots):"
        yield from indented(self.round())

    def generate(self) -> GpuKernel:
        # Each is a pointer to a dtype, or else an int64.
        parameters: dict[str, DType | None]
        parameters = dict.fromkeys(["batch", "slots", "steps", "spacing", "stride"])
        parameters |= {"schedule": INT64, "failed": INT64}
        parameters |= {"spill": WORD, "ragged_spill": WORD}
        for at, length in enumerate(self.lengths):
            parameters |= {f"source{at}": INT64, longest(length).text: None}
        for at, dtype in self.operands.items():
            parameters |= zip(self.operand(at), (stored(dtype), None), strict=True)
        source, kinds = function_source(parameters, self.body()), tuple(parameters.values())
        cluster = self.scratch.members if self.scratch.is_cluster else None
        return _kernel(source, kinds, self.scratch.shared_bytes, cluster, **self.functions)

    def __call__(
        self,
        batch: int,
        steps: int,
        offsets: Array | None,
        time_major: bool,
        reverse: bool,
        sources: Sequence[Array],
        failed: int,
        *operands: int,
    ) -> None:
        """Offsets are on the host. Each of `self.operands` comes as its address and its stride."""
        if not batch:
            return
        scratch, members = self.scratch, self.scratch.members
        most_teams = self.kernel.widest_grid // (members if self.is_cooperative else 1)
        # A sequence is fastest with a team to itself, so they share only when teams run short.
        apart = min(memory.card().processors // members, most_teams)
        count = min(-(-batch // apart), scratch.slots)
        teams = min(-(-batch // count), most_teams)

        stride = (batch if time_major else 1) * (-1 if reverse else 1)
        values = [batch, count, steps, 1 if time_major else steps, stride, 0, failed, 0, 0]
        if offsets is not None:
            schedule = memory.mirrored(offsets, slots.schedule_of)
            values[2], values[5] = -1, memory.address(schedule)
        cuts, most = [memory.mirrored(each) for each in sources], {}
        for length, source, cut in zip(self.lengths, sources, cuts, strict=True):
            most[longest(length).text] = extent = int(np.diff(source).max())
            values += [memory.address(cut), extent]
        if sources or not scratch.is_shared:
            fixed = 0 if scratch.is_shared else teams * scratch.size * WORD.itemsize
            ragged = teams * sizes.evaluate(scratch.ragged_size, most) * WORD.itemsize
            spill = memory.reserve(fixed + ragged)
            values[7:9] = spill.ptr, spill.ptr + fixed
        grid = teams * members if self.is_cooperative else teams
        self.kernel(grid, (THREADS, 1), [*values, *operands])


@functools.cache
def _kernel(
    source: str,
    kinds: tuple[DType | None, ...],
    shared_bytes: int,
    cluster: int | None,
    **nests: Callable[..., None],
) -> GpuKernel:
    vocabulary = vars(product) | vars(slots) | vars(threads) | scalars.VOCABULARY | nests
    vocabulary |= {"numba": numba, "cuda": cuda}
    signature = [numba.int64 if each is None else pointer_to(each) for each in kinds]
    return GpuKernel(define(source, vocabulary, repr(kinds)), signature, shared_bytes, cluster)
