"""Cutting a Program into native runs, and the ops between them that need Python."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple, cast

from lodtensor.core.lod import LoD
from lodtensor.core.op import Op
from lodtensor.core.operands import listed
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.jit import sizes, typed, views
from lodtensor.jit.plan import Buffer, Dims, DType, Plan, View
from lodtensor.jit.planned import CannotLower, Planned
from lodtensor.jit.planner import INT64, Planner
from lodtensor.jit.sizes import Dim


class Operand(NamedTuple):
    """The rows of a variable or one level of its offsets, or with no name an array to fill."""

    name: str | None
    level: int | None
    shape: Dims
    dtype: DType


class Result(NamedTuple):
    """A variable that is needed later: a view of an operand, under the offsets in others."""

    name: str
    operand: int
    view: View
    lod: tuple[int, ...]


class Run(NamedTuple):
    """One native call. Its plan takes the operands, and then the value of each of its symbols."""

    plan: Plan
    operands: list[Operand]
    results: list[Result]


class _SizeEscapes(Exception):
    """Python would have to make an array whose size only the run can tell. Names the op."""


def lower(program: Program) -> list[Run | Op]:
    in_python: set[Op] = set()
    while True:
        try:
            return list(_steps(program, in_python))
        except _SizeEscapes as error:
            in_python.add(error.args[0])


def _steps(program: Program, in_python: Container[Op]) -> Iterator[Run | Op]:
    """An op in Python goes before the current run or after it, so as not to end it."""
    uses = Counter(name for op in program.ops for name in op.inputs) + Counter(program.outputs)
    counter = itertools.count()
    run = _Lowering(program, counter)
    after: list[Op] = []
    for op in program.ops:
        is_waiting = any(name in each.outputs for each in after for name in op.inputs)
        may_lower = (op.is_native or type(op).lower is not Op.lower) and op not in in_python
        if may_lower and is_waiting:
            yield from run.finished(uses)
            yield from after
            run, after, is_waiting = _Lowering(program, counter), [], False
        if may_lower and run.add(op):
            uses.subtract(op.inputs)
        elif is_waiting or not run.made.isdisjoint(op.inputs) or (op.is_random and after):
            after.append(op)
        else:
            yield op
    yield from run.finished(uses)
    yield from after


class _Lowering:
    def __init__(self, program: Program, counter: Iterator[int]) -> None:
        self.program, self.counter, self.planner = program, counter, Planner()
        self.known = sizes.symbols(*program.sizes)
        self.values: dict[str, LoDTensor] = {}
        self.made: set[str] = set()
        self.operands: list[Operand] = []
        self.finders: dict[str, Op] = {}  # of the sizes that depend on data

    def size(self, size: Dim | None) -> Dim:
        """One from a spec, or a new symbol unless the program's inputs tell it."""
        if size is not None and set(self.known).issuperset(sizes.symbols(size)):
            return size
        return sizes.symbol(f"n{next(self.counter)}")

    def operand(self, each: Operand, total: Dim | None = None) -> Planned:
        self.operands.append(each)
        return self.planner.operand(each.shape, each.dtype, total)

    def value(self, name: str) -> LoDTensor:
        if name not in self.values:
            shape, dtype, levels = self.program.specs[name]
            if dtype.kind == "O":
                raise CannotLower("it reads an object")
            dims = tuple(map(self.size, shape))
            data = self.operand(Operand(name, None, dims[levels:], dtype))
            lod = [
                self.operand(Operand(name, level, (dims[level] + 1,), INT64), dims[level + 1])
                for level in range(levels)
            ]
            self.values[name] = wrap(data, cast(LoD, tuple(lod)))
        return self.values[name]

    def add(self, op: Op) -> bool:
        planner, count = self.planner, len(self.planner.instructions)
        try:
            planner.fresh.clear()
            results = listed(op.lower(planner, *map(self.value, op.inputs)))
            if not all(typed.is_supported("cast", y.dtype) for y in results):
                raise CannotLower("no stage could write its result")
        except (CannotLower, sizes.UnknownSize):
            planner.undo(count)
            return False
        self.values.update(zip(op.outputs, results, strict=True))
        self.made.update(op.outputs)
        self.finders = dict.fromkeys(planner.late, op) | self.finders
        return True

    def finished(self, uses: Counter[str]) -> list[Run]:
        homes: dict[Buffer, int] = {}
        results = [
            self.result(name, homes) for name in self.values if name in self.made and uses[name]
        ]
        given = sizes.symbols(*(size for each in self.operands for size in each.shape))
        plan = self.planner.finish(list(dict.fromkeys([*self.known, *given])))
        return [Run(plan, self.operands, results)] if results else []

    def result(self, name: str, homes: dict[Buffer, int]) -> Result:
        data, *lod = map(self.planner.array, (self.values[name].data, *self.values[name].lod))
        for symbol in sizes.symbols(*data.shape, *(level.total for level in lod)):
            if symbol in self.finders:
                raise _SizeEscapes(self.finders[symbol])
        view = data.where if self.is_view(name) else None
        at: int | None
        if view is None:
            at = len(self.operands)
            out = self.operand(Operand(None, None, data.shape, data.dtype))
            out[...], view = data, out.where
        elif (at := homes.get(view.buffer, view.buffer.operand)) is None:
            at = homes[view.buffer] = len(self.operands)
            whole = Planned(self.planner, views.in_memory_order(view))
            self.operand(Operand(None, None, whole.shape, whole.dtype))[...] = whole
        levels = (cast(int, level.where.buffer.operand) for level in lod)
        return Result(name, at, view, tuple(levels))

    def is_view(self, name: str) -> bool:
        """What is a view when run op by op is one here too, unless that would keep more alive."""
        view = self.planner.array(self.values[name].data).where
        if view.dtype != view.buffer.dtype or view.buffer.is_virtual:
            return False
        if views.is_whole(view):
            return True
        # Later runs want contiguous arrays. One of a fixed size may be a weight or a kept value.
        repeats = any(
            step == 0 and n != 1 for n, step in zip(view.shape, view.strides, strict=True)
        )
        if repeats or name not in self.program.outputs:
            return False
        if view.buffer.operand is None:
            return views.is_whole(views.in_memory_order(view))
        return type(view.buffer.size) is not int
