"""Writing a plan, an operation at a time. Each fills a buffer; `jit.fusion` then joins them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.jit import fusion, sizes, typed, views
from lodtensor.jit.cpu import int8
from lodtensor.jit.plan import (
    LIVE,
    Buffer,
    Check,
    Compute,
    Dims,
    Fold,
    Instruction,
    Launch,
    Load,
    Nest,
    Place,
    Plan,
    Product,
    Read,
    Require,
    Statement,
    Store,
    View,
)
from lodtensor.jit.planned import CannotLower, Operand, Planned, result_type
from lodtensor.jit.sizes import Dim, Size

if TYPE_CHECKING:
    from lodtensor.jit.kernel import Kernel

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
THREADS = sizes.symbol("threads")  # how many a run may use


class Planner:
    device = "cpu"

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.ranks: list[int] = []  # of the operands
        self.late: list[str] = []  # the symbols that depend on data
        self.fresh: set[Buffer] = set()  # what the current op has allocated, and so may write
        self._checked: set[tuple[Dim, bool]] = set()

    def emit(self, instruction: Instruction) -> None:
        self.instructions.append(instruction)

    def operand(self, shape: Dims, dtype: DTypeLike, total: Dim | None = None) -> Planned:
        """The next of the arrays that a run is given."""
        buffer = Buffer(np.dtype(dtype), sizes.product(shape), operand=len(self.ranks))
        self.ranks.append(len(shape))
        return Planned(self, views.dense(buffer, shape), total)

    def result(self, array: Planned) -> None:
        """Let the next operand receive an array."""
        self.operand(array.shape, array.dtype)[...] = array

    def buffer_for(self, shape: Dims, dtype: DTypeLike) -> Buffer:
        return Buffer(np.dtype(dtype), sizes.product(shape))

    def empty(self, shape: Dims, dtype: DTypeLike) -> Planned:
        self.fresh.add(buffer := self.buffer_for(shape, dtype))
        return Planned(self, views.dense(buffer, tuple(shape)))

    def empty_beside(self, sources: Sequence[Planned], shape: Dims, dtype: DTypeLike) -> Planned:
        """If in all sources some middle axis is the innermost in memory, so it is in this array.

        A transpose then costs nothing between two ops that both want that axis last.
        """
        inner = {at for each in sources if (at := views.inner_axis(each.where)) is not None}
        if len(inner) != 1 or not 0 < (axis := inner.pop()) < len(shape) - 1 or LIVE in shape:
            return self.empty(shape, dtype)
        out = self.empty((*shape[:axis], *shape[axis + 1 :], shape[axis]), dtype)
        return out.transpose([*range(axis), -1, *range(axis, len(shape) - 1)])

    def zeros(self, shape: Dims, dtype: DTypeLike) -> Planned:
        """Zeros that may be written to."""
        out = self.empty(shape, dtype)
        out[...], out.where.buffer.is_rewritten = 0, True
        return out

    def full(self, shape: Dims, value: float | Size, dtype: DTypeLike) -> Planned:
        buffer = Buffer(np.dtype(dtype), 1, number=value)
        return Planned(self, views.broadcast(views.dense(buffer, ()), tuple(shape)))

    def arange(self, count: Dim) -> Planned:
        return Planned(self, views.dense(Buffer(INT64, count, counts=True), (count,)))

    def array(self, value: Operand, dtype: DTypeLike | None = None) -> Planned:
        """A planned array as it is, or one number as a planned array."""
        if isinstance(value, Planned):
            return value
        if not isinstance(value, np.ndarray | np.generic):
            return self.full((), value, result_type([value]) if dtype is None else dtype)
        if value.size != 1:
            raise CannotLower("it reads an array that is no input")
        return self.full(value.shape, value.item(), value.dtype)

    def check(self, size: Dim, at_least: bool = False) -> None:
        """Go on as if a size were zero, or not negative. A run in which it is not fails."""
        is_evident = sizes.never_negative(size) if at_least else size == 0
        if not is_evident and (size, at_least) not in self._checked:
            self.emit(Check(size, at_least))
            self._checked.add((size, at_least))

    def require(self, flags: np.ndarray) -> None:
        """Likewise for values, which must all be true."""
        self.nest(flags.shape, [Load(self.array(flags).where), Require(0)])

    def require_same(self, a: Planned, b: Planned) -> None:
        """Likewise for two levels of offsets."""
        self.require(a == b)

    def longest(self, offsets: Planned) -> Dim:
        """The greatest length that some offsets give, or 0."""
        return self.greatest(self.array(offsets[1:] - offsets[:-1]))

    def greatest(self, counts: Planned) -> Size:
        return self.read(self.map("maximum", self.reduce("maximum", counts, [0]), 0))

    def read(self, value: Planned) -> Size:
        """A size that is the value of an int64."""
        self.late.append(f"late{len(self.late)}")
        symbol = sizes.symbol(self.late[-1])
        self.emit(Read(symbol, value.contiguous().where))
        return symbol

    def undo(self, count: int) -> None:
        """Keep only the first instructions."""
        del self.instructions[count:]
        self._checked = {(c.size, c.at_least) for c in self.instructions if isinstance(c, Check)}

    def nest(self, shape: Dims, statements: list[Statement], reduced: Sequence[int] = ()) -> None:
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        if isinstance(last := statements[-1], Store):
            axes.sort(key=lambda axis: axis > 0 and last.view.strides[axis] == 1)
        nest = Nest(
            tuple(shape[axis] for axis in axes),
            statements,
            tuple(at for at, axis in enumerate(axes) if axis in reduced),
        ).moved(lambda view: views.with_axes(view, axes))
        for view in (*nest.reads, *nest.writes):
            if not typed.is_supported("cast", view.dtype):
                raise CannotLower(f"it computes in {view.dtype}")
        if all(size != 0 or axis in reduced for axis, size in enumerate(shape)):
            self.emit(nest)

    def copy(self, value: Operand, out: Planned, combine: str | None = None) -> None:
        source = self.array(value, out.dtype).broadcast(out.shape)
        statements: list[Statement] = [Load(source.where)]
        if source.dtype != out.dtype:
            statements.append(Compute("cast", (0,), out.dtype))
        self.nest(out.shape, [*statements, Store(out.where, len(statements) - 1, combine)])

    def map(self, function: str, *operands: Operand) -> Planned:
        """An element-wise function, with broadcasting."""
        flags = operands[:1] if function == "where" else ()
        dtype = result_type(operands[len(flags) :])
        if not typed.is_supported(function, dtype):
            raise CannotLower(f"there is no native {function} of {dtype}")
        arrays = [self.array(each).astype(BOOL, copy=False) for each in flags]
        arrays += [self.array(x, dtype).astype(dtype, copy=False) for x in operands[len(flags) :]]
        shape = broadcast_shape([each.shape for each in arrays])
        whole = [each for each in arrays if each.shape == shape]
        out = self.empty_beside(whole, shape, BOOL if function in typed.RELATIONS else dtype)
        loads = [Load(each.broadcast(shape).where) for each in arrays]
        compute = Compute(function, tuple(range(len(loads))), out.dtype)
        self.nest(shape, [*loads, compute, Store(out.where, len(loads))])
        return out

    def reduce(self, combine: str, x: np.ndarray, axes: Sequence[int]) -> Planned:
        """ "add", "maximum" or "minimum" over some axes, which stay with size 1."""
        x = self.array(x)
        axes = [axis % x.ndim for axis in axes if x.shape[axis] != 1]
        if not axes:
            return x
        out = self.empty(tuple(1 if at in axes else n for at, n in enumerate(x.shape)), x.dtype)
        fold = Fold(views.broadcast(out.where, x.shape), 0, combine)
        self.nest(x.shape, [Load(x.where), fold], axes)
        return out

    def concatenate(self, arrays: Sequence[Planned], axis: int = 0) -> Planned:
        shape, axis = list(arrays[0].shape), axis % arrays[0].ndim
        shape[axis] = sum(each.shape[axis] for each in arrays)
        out = self.empty_beside(arrays, tuple(shape), result_type(arrays))
        offset: Dim = 0
        for each in arrays:
            shape[axis] = each.shape[axis]
            for own, size in zip(each.shape, shape, strict=True):
                self.check(own - size)
            strides = [0 if n == 1 else s for n, s in zip(shape, out.where.strides, strict=True)]
            piece = View(out.where.buffer, out.dtype, offset, tuple(shape), tuple(strides))
            self.copy(each, Planned(self, piece))
            offset += each.shape[axis] * out.where.strides[axis]
        return out

    def take(self, x: np.ndarray, indices: np.ndarray, axis: int) -> Planned:
        """NumPy's. An index out of range fails the run."""
        x, indices = self.array(x), self.array(indices)
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        spread = indices.reshape(*[1] * len(before), *indices.shape, *[1] * len(after))
        return self.gather(
            x.reshape(*before, *[1] * indices.ndim, size, *after), spread, -1 - len(after)
        )

    def gather(self, x: Planned, indices: Planned, axis: int) -> Planned:
        """x with one axis less, at which `indices` pick. Their axes broadcast with the others."""
        x = x.copy() if x.where.buffer.is_virtual else x
        size, stride = x.shape[axis], x.where.strides[axis]
        self.check(size - 1, at_least=True)
        at = indices.astype(INT64, copy=False)
        at = self.map("where", at < 0, self.map("add", at, size), at)
        fits = self.array((at >= 0) & self.map("less", at, size))
        self.require(fits)
        offsets = self.map("where", fits, self.map("multiply", at, stride), 0)
        first = Planned(self, views.with_axes(x.where, np.delete(range(x.ndim), axis).tolist()))
        out = self.empty(broadcast_shape([first.shape, offsets.shape]), x.dtype)
        loads = Load(offsets.broadcast(out.shape).where), Load(first.broadcast(out.shape).where, 0)
        self.nest(out.shape, [*loads, Store(out.where, 1)])
        return out

    def with_rows(self, x: Planned) -> Planned:
        """An array in memory, whose last axis is contiguous."""
        is_ready = x.where.strides[-1] == 1 or x.shape[-1] == 1
        return x if is_ready and not x.where.buffer.is_virtual else x.copy()

    def matrices(self, x: Planned, batch: Dims) -> Planned:
        """An array in the form that a product takes."""
        x = x.copy() if x.where.buffer.is_virtual else x
        return x.reshape(sizes.product(batch), sizes.product(x.shape[len(batch) : -1]), x.shape[-1])

    def multiply(
        self, x: Planned, packed: Planned, width: Dim, start: Planned | None = None
    ) -> Planned:
        """start + x @ weights. `packed` is one matrix, or has one for x's first axes."""
        batch, out = packed.shape[:-2], self.empty((*x.shape[:-1], width), x.dtype)
        depth = x.shape[-1]
        if packed.dtype == int8.PACKED:
            x, depth = self.with_rows(x), int8.packed_depth(depth)
        self.check(depth - packed.shape[-2])
        if start is not None:
            start = self.with_rows(start.broadcast(out.shape))
        weights = packed.contiguous().reshape(
            sizes.product(batch), sizes.product(packed.shape[-2:])
        )
        begun = None if start is None else self.matrices(start, batch).where
        self.emit(
            Product(
                self.matrices(out, batch).where, self.matrices(x, batch).where, weights.where, begun
            )
        )
        return out

    def launch(self, kernel: Kernel, count: Dim, arguments: Sequence[Operand], work: Dim) -> None:
        given = [self.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
        arrays = {at: each for at, each in enumerate(given) if isinstance(each, Planned)}
        written = [at for at, each in arrays.items() if each.where.buffer in self.fresh]
        values = [x.contiguous().where if isinstance(x, Planned) else x for x in given]
        work = sizes.most(work, *(each.size for each in arrays.values()))
        self.emit(Launch(kernel, count, values, written, work))

    def finish(self, symbols: Sequence[str]) -> Plan:
        return Plan(fusion.fused(self.unified()), self.ranks, list(symbols))

    def unified(self) -> list[Instruction]:
        """The instructions with one symbol for those that must be equal, so that more can fuse."""
        same: dict[str, Dim] = {}
        checks: list[Instruction] = []
        for each in self.instructions:
            if isinstance(each, Check) and set(self.late).isdisjoint(sizes.symbols(each.size)):
                checks.append(each)
                same = (
                    same if each.at_least else sizes.solved(sizes.substitute(each.size, same), same)
                )
        rest = [each for each in self.instructions if each not in checks]
        if not same:
            return checks + rest
        value = functools.cache(functools.partial(sizes.substitute, values=same))

        def move(view: View) -> View:
            view.buffer.size, shape = value(view.buffer.size), tuple(map(value, view.shape))
            strides = (
                0 if n == 1 else value(step) for n, step in zip(shape, view.strides, strict=True)
            )
            return view._replace(offset=value(view.offset), shape=shape, strides=tuple(strides))

        moved = [each.moved(move) for each in rest]
        for each in moved:
            if isinstance(each, Nest):
                each.shape = tuple(map(value, each.shape))
        return checks + moved


class StepPlanner(Planner):
    """Writes the body of a scan. Every result has a row for each live sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.place = Place.WINDOW

    def buffer_for(self, shape: Dims, dtype: DTypeLike) -> Buffer:
        if shape[:1] != (LIVE,) or not sizes.is_static(shape[2:]):
            raise CannotLower("it mixes the values of different sequences")
        return Buffer(np.dtype(dtype), sizes.product(shape[1:]), self.place)

    def emit(self, instruction: Instruction) -> None:
        is_row_wise = (
            isinstance(instruction, Nest)
            and instruction.shape[:1] == (LIVE,)
            and 0 not in instruction.reduced
        )
        if not (isinstance(instruction, Product) or is_row_wise):
            raise CannotLower("it has no fused form")
        super().emit(instruction)

    def matrices(self, x: Planned, batch: Dims) -> Planned:
        if batch or sizes.product(x.shape[1:-1]) != 1:
            raise CannotLower("it multiplies a matrix that changes from step to step")
        return (x.copy() if x.where.buffer.is_virtual else x).reshape(LIVE, x.shape[-1])


def broadcast_shape(shapes: Sequence[Dims]) -> Dims:
    """Where sizes differ and none is 1, a static one counts; the plan checks the others."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(min(each, key=lambda n: (n == 1, isinstance(n, Size))) for each in columns)
