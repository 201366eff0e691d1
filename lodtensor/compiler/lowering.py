"""Cutting a Program into native runs, and the ops between them that need Python."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Container, Iterator, Set
from typing import NamedTuple, cast

from lodtensor.core.lod import LoD
from lodtensor.core.op import Op
from lodtensor.core.operands import listed
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.jit import native, sizes, typed, views
from lodtensor.jit.plan import Buffer, Dims, DType, Plan, View
from lodtensor.jit.planned import CannotLower, Planned
from lodtensor.jit.planner import INT64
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
    is_whole: bool  # which the view cannot tell once the plan has merged its symbols
    lod: tuple[int, ...]


class Run(NamedTuple):
    """One native call. Its plan takes the operands, and then the value of each of its symbols."""

    plan: Plan
    operands: list[Operand]
    results: list[Result]


class _SizeEscapes(Exception):
    """Python would have to make an array whose size only the run can tell. Names the op."""


def lower(program: Program, on_gpu: Set[str] = frozenset()) -> list[Run | Op]:
    """`on_gpu` names the inputs that are there. If there are any, so are all runs."""
    in_python: set[Op] = set()
    while True:
        places = Placement(program, on_gpu)
        try:
            return places.pruned(list(_steps(program, in_python, places)))
        except _SizeEscapes as error:
            in_python.add(error.args[0])


class Placement:
    """Which variables are on the GPU. As op by op, what is made of numbers alone is on the host."""

    def __init__(self, program: Program, on_gpu: Set[str]) -> None:
        self.program, self.on_gpu = program, set(on_gpu)
        self.device = "cuda" if on_gpu else "cpu"
        self.recipes: dict[str, Op] = {}  # for those numbers, which each run makes for itself

    def suits(self, op: Op) -> bool:
        """Whether the op may join a run."""
        if not self.on_gpu:
            return True
        places = [name in self.on_gpu for name in op.inputs]
        return any(places) and all(x for at, x in enumerate(places) if at in op.indices)

    def note(self, op: Op, is_lowered: bool) -> None:
        if not self.on_gpu:
            return
        if is_lowered or any(x in self.on_gpu and op.reads(at) for at, x in enumerate(op.inputs)):
            self.on_gpu.update(op.outputs)
        elif _can_lower(op) and not op.is_random and all(x in self.recipes for x in op.inputs):
            self.recipes.update(dict.fromkeys(op.outputs, op))

    def pruned(self, steps: list[Run | Op]) -> list[Run | Op]:
        """Without the recipes that only runs use."""
        wanted, kept = set[str | None](self.program.outputs), []
        for step in reversed(steps):
            if isinstance(step, Run):
                wanted.update(each.name for each in step.operands)
            elif step in self.recipes.values() and wanted.isdisjoint(step.outputs):
                continue
            else:
                wanted.update(step.inputs)
            kept.append(step)
        return kept[::-1]


def _can_lower(op: Op) -> bool:
    return op.is_native or type(op).lower is not Op.lower


def _steps(program: Program, in_python: Container[Op], places: Placement) -> Iterator[Run | Op]:
    """An op in Python goes before the current run or after it, so as not to end it."""
    uses = Counter(name for op in program.ops for name in op.inputs) + Counter(program.outputs)
    counter = itertools.count()
    run = _Lowering(program, counter, places)
    after: list[Op] = []
    for op in program.ops:
        is_waiting = any(name in each.outputs for each in after for name in op.inputs)
        may_lower = _can_lower(op) and op not in in_python and places.suits(op)
        if may_lower and is_waiting:
            yield from run.finished(uses)
            yield from after
            run, after, is_waiting = _Lowering(program, counter, places), [], False
        places.note(op, is_lowered := may_lower and run.add(op))
        if is_lowered:
            uses.subtract(op.inputs)
        elif is_waiting or not run.made.isdisjoint(op.inputs) or (op.is_random and after):
            after.append(op)
        else:
            yield op
    yield from run.finished(uses)
    yield from after


class _Lowering:
    def __init__(self, program: Program, counter: Iterator[int], places: Placement) -> None:
        self.program, self.counter, self.recipes = program, counter, places.recipes
        self.planner = native.planner_for(places.device)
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
        if op := self.recipes.get(name):
            with contextlib.suppress(CannotLower, sizes.UnknownSize):
                results: list[LoDTensor] = listed(op.lower(self.planner, *map(self.value, op.inputs)))
                return results[op.outputs.index(name)]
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
        return Result(name, at, view, views.is_whole(view), tuple(levels))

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
        if repeats or name not in self.program.outputs or self.planner.device != "cpu":
            return False
        if view.buffer.operand is None:
            return views.is_whole(views.in_memory_order(view))
        return type(view.buffer.size) is not int
