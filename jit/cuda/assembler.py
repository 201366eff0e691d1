"""A plan as a Python function, which works out addresses and queues each instruction on the GPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.arena import Arena
from lodtensor.jit.cuda import blas, hoisting, memory
from lodtensor.jit.cuda.planner import SameOffsets
from lodtensor.jit.cuda.source import define, function_source
from lodtensor.jit.cuda.stages import StageKernel, threads_for
from lodtensor.jit.plan import (
    Buffer,
    Check,
    Instruction,
    Nest,
    Place,
    Plan,
    Product,
    Scan,
    Stage,
    View,
    views_of,
)
from lodtensor.jit.sizes import Dim, Size

MOST_STATEMENTS = 200  # in a kernel of several nests

Task: TypeAlias = Stage | Product | Scan | Check  # here a stage's nests are independent


def assemble(plan: Plan) -> Callable[..., bool]:
    """A function of the operands and the symbols, which says whether all checks held.

    Offsets are on the host, and all else on the GPU. It waits only if it checks values there.
    """
    return _Assembler(plan).function()


def _pieces(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    for each in instructions:
        for part in hoisting.hoisted(each) if isinstance(each, Scan) else [each]:
            if isinstance(part, Stage):
                yield from _on_all_rows(part).nests
            else:
                yield from blas.prepared(part) if isinstance(part, Product) else [part]


def _on_all_rows(stage: Stage) -> Stage:
    local = (view.buffer for view in stage.writes if view.buffer.place is Place.LOCAL)
    homes = {each: Buffer(each.dtype, each.size * stage.rows) for each in local}
    return stage.moved(lambda view: view._replace(buffer=homes.get(view.buffer, view.buffer)))


def _can_join(host: Stage, nest: Nest) -> bool:
    def meet(written: Sequence[View], used: Iterator[View]) -> bool:
        return not {view.buffer for view in written}.isdisjoint(view.buffer for view in used)

    is_small = sum(len(each.statements) for each in (*host.nests, nest)) <= MOST_STATEMENTS
    return is_small and not (meet(host.writes, views_of(nest)) or meet(nest.writes, views_of(host)))


def _tasks(plan: Plan) -> list[Task]:
    """A launch costs more than a small nest, so each joins the latest kernel that it can."""
    tasks: list[Task] = []
    for each in _pieces(plan.instructions):
        if not isinstance(each, Nest):
            assert isinstance(each, Product | Scan | Check)
            tasks.append(each)
            continue
        if tasks and isinstance(host := tasks[-1], Stage) and _can_join(host, each):
            host.nests.append(each)
        else:
            tasks.append(Stage([each]))
    return tasks


class _Assembler:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.arena = plan, Arena(self.short)
        self.names: dict[str, object] = {"array_equal": np.array_equal, "memory": memory}
        self.before: list[str] = []  # the lines that need no arena
        self.lines: list[str] = []
        self.addressed: set[int] = set()
        self.requires = False

    def function(self) -> Callable[..., bool]:
        tasks = _tasks(self.plan)
        used = [[v.buffer for v in views_of(each) if v.buffer.is_temporary] for each in tasks]
        last = {buffer: at for at, own in enumerate(used) for buffer in own}
        for at, task in enumerate(tasks):
            for each in used[at]:
                if each not in self.arena.offsets:
                    self.arena.take(each, each.size * each.dtype.itemsize)
            self.task(task)
            for each in dict.fromkeys(used[at]):
                if last[each] == at:
                    self.arena.release(each)
        if last:
            end = sizes.text(self.arena.end)
            self.before.append(f"arena = (held := memory.reserve({end})).ptr")
        flag = "memory.address(flag := memory.zeros((), 'int64'))" if self.requires else "0"
        holds = "not memory.download(flag)" if self.requires else "True"
        parameters = [*(f"x{at}" for at in range(len(self.plan.ranks))), *self.plan.symbols]
        lines = [*self.before, f"failed = {flag}", *self.lines, f"return {holds}"]
        return define(function_source(parameters, lines), self.names)

    def short(self, size: Dim) -> Dim:
        if not isinstance(size, Size):
            return size
        self.before.append(f"{(name := f'size{len(self.before)}')} = {size.text}")
        return sizes.symbol(name)

    def address(self, buffer: Buffer, offset: Dim = 0) -> str:
        offset *= buffer.dtype.itemsize
        if (at := buffer.operand) is None:
            return f"arena + {sizes.text(self.arena.offsets[buffer] + offset)}"
        if at not in self.addressed:
            self.before.append(f"at{at} = (x{at} := memory.contiguous(x{at})).data.ptr")
            self.addressed.add(at)
        return f"at{at}" + f" + {sizes.text(offset)}" * (offset != 0)

    def call(self, function: object, *arguments: str | Dim) -> None:
        self.names[name := f"task{len(self.names)}"] = function
        texts = (each if isinstance(each, str) else sizes.text(each) for each in arguments)
        self.lines.append(f"{name}({', '.join(texts)})")

    def task(self, task: Task) -> None:
        if isinstance(task, SameOffsets):
            a, b = (f"x{at}" for at in task.operands)
            self.before.append(f"if {a} is not {b} and not array_equal({a}, {b}): return False")
        elif isinstance(task, Check):
            relation = "<" if task.at_least else "!="
            self.before.append(f"if {sizes.text(task.size)} {relation} 0: return False")
        elif isinstance(task, Product):
            places = (self.address(v.buffer, v.offset) for v in (task.weights, task.x, task.out))
            self.call(blas.multiplier(task.out.dtype), *places, *blas.dimensions(task))
        elif isinstance(task, Scan):
            self.scan(task)
        else:
            kernel, threads = StageKernel(task.nests), sizes.most(*map(threads_for, task.nests))
            self.call(kernel, threads, *map(self.address, kernel.buffers), *kernel.sizes, "failed")
            self.requires |= kernel.requires

    def scan(self, scan: Scan) -> None:
        loop = hoisting.split_of(scan.body).loop
        assert loop
        offsets = scan.offsets and f"x{scan.offsets.buffer.operand}"
        sources = "".join(f"x{view.buffer.operand}, " for view, _ in scan.sources)
        walk = scan.batch, scan.steps, str(offsets), str(scan.time_major), str(scan.reverse)
        matrices = [scan.operands[at] for at in loop.operands]
        pairs = ((self.address(each.buffer, each.offset), each.strides[0]) for each in matrices)
        self.call(loop, *walk, f"({sources})", "failed", *(x for pair in pairs for x in pair))
        self.requires |= loop.requires
