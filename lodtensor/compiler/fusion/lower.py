"""Lowering a step net to a Plan."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lodtensor.compiler.fusion import translate
from lodtensor.compiler.fusion.schedule import Timeline, Unfusable, Value, viewed
from lodtensor.compiler.fusion.translate import row_shape, width
from lodtensor.compiler.passes.step import STATE
from lodtensor.compiler.rewriting import Graph
from lodtensor.core.graph import Call, Variable, ancestry, between
from lodtensor.core.op import listed
from lodtensor.core.program import Program
from lodtensor.core.stepping import is_batched
from lodtensor.jit.plan import Buffer, Memory, Place, Plan, View
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.values import FLOAT32, FLOAT64


class Lowered(NamedTuple):
    """A plan whose operands are the results, the boots, the `inputs` and the `constants`."""

    plan: Plan
    inputs: list[int]  # the in-links and contexts that the plan reads
    source: list[int]  # the ragged contexts, which must share one LoD
    shared: list[int]  # the inputs of `constants`
    constants: Program
    packing: list[bool | None]  # for each constant that is a product's weights: is it transposed?


class Refusal(NamedTuple):
    """Why a step was not lowered, and the call to blame, if there is one."""

    reason: str
    call: Call | None

    def __str__(self) -> str:
        return f"{self.call.op} cannot be fused, as {self.reason}" if self.call else self.reason


def lower(op: RecurrentOp, graph: Graph, totals: int = 0) -> Lowered | Refusal:
    """The plan for the step net of `op`, whose last `totals` out-links are sums over the steps."""
    lowering = _Lowering(op, graph, totals)
    try:
        return lowering.run()
    except Unfusable as error:
        return Refusal(str(error), lowering.current)


class _Lowering:
    def __init__(self, op: RecurrentOp, graph: Graph, totals: int) -> None:
        self.op, self.graph, self.totals = op, graph, totals
        self.given = set(graph.inputs)
        self.timeline = Timeline()
        self.current: Call | None = None
        self.values: dict[Variable, Value] = {}
        self.homes: dict[Variable, list[View]] = defaultdict(list)  # where results must go
        self.sums: dict[Variable, list[View]] = defaultdict(list)  # and what they are added to
        self.inputs: dict[Variable, Buffer] = {}
        self.constants: dict[tuple[Variable, bool | None], Buffer] = {}
        floats = [each.dtype for each in graph.outputs if each.dtype.kind == "f"]
        self.dtype = floats[0] if floats else FLOAT32

    def run(self) -> Lowered:
        graph = self.graph
        for each in graph.outputs:
            if each.dtype != self.dtype or self.dtype not in (FLOAT32, FLOAT64):
                raise Unfusable("outputs and state must be all float32 or all float64")
        self.bind_results()
        memories = self.bind_memories()
        calls = self.needed(graph.outputs)
        products = [c.results[0] for c in calls if isinstance(c.op, MatMulOp)]
        ahead = self.needed([each for each in products if not graph.kind(each) & STATE])
        for call in ahead:
            self.translate(call)
        self.timeline.begin_step()
        for call in calls:
            if call.results[0] not in self.values:
                self.translate(call)
        self.current = None
        for variable in [*self.homes, *self.sums]:
            self.go_home(variable)
        return self.finish(Plan(self.dtype, *self.timeline.instructions(), memories), calls)

    def needed(self, outputs: Sequence[Variable]) -> list[Call]:
        """The calls on batched values whose results the outputs read, in running order."""
        wanted, calls = set(outputs) - self.given, []
        for call in reversed(ancestry(outputs, self.given)):
            if is_batched(call.results[0]) and not wanted.isdisjoint(call.results):
                calls.append(call)
                read = (each for at, each in enumerate(call.operands) if call.op.reads(at))
                wanted.update(each for each in read if each not in self.given)
        return calls[::-1]

    def bind_results(self) -> None:
        for at, variable in enumerate(self.graph.outputs[: self.op.outlinks]):
            if at >= self.op.outlinks - self.totals:
                place = Place.SOURCE if variable.levels else Place.SEQUENCE
                self.sums[variable].append(
                    Buffer(width(variable), place, at, variable.levels > 0).view
                )
            elif variable.levels:
                raise Unfusable("a step's output is a sub-sequence")
            else:
                self.homes[variable].append(Buffer(width(variable), Place.ROW, at).view)

    def bind_memories(self) -> list[Memory]:
        memories, op = [], self.op
        for at, before in enumerate(op.roles(self.graph.inputs)[1], op.outlinks):
            buffer = Buffer(width(before), Place.PREVIOUS)
            self.values[before] = viewed(buffer.view)
            self.homes[self.graph.outputs[at]].append(View(buffer, Place.NEXT, 0, buffer.width))
            memories.append(Memory(buffer, boot=at + op.memories, final=at))
        return memories

    def constant(self, variable: Variable, transposed: bool | None = None) -> View:
        if variable.dtype.kind == "O":
            raise Unfusable("it draws random numbers for a sub-sequence")
        buffer = Buffer(width(variable), Place.SHARED)
        return self.constants.setdefault((variable, transposed), buffer).view

    def value(self, variable: Variable) -> Value:
        if variable not in self.values:
            if is_batched(variable):
                self.values[variable] = viewed(self.input(variable))
            else:
                self.values[variable] = viewed(self.constant(variable))
        return self.values[variable]

    def input(self, variable: Variable) -> View:
        if variable.dtype not in (self.dtype, np.dtype(bool)):
            raise Unfusable(f"it reads {variable.dtype} values in a step of {self.dtype}")
        is_context = variable in set(self.op.roles(self.graph.inputs)[2])
        if variable.levels and not is_context:
            raise Unfusable("it works on the step's sub-sequence")
        place = Place.SOURCE if variable.levels else Place.SEQUENCE if is_context else Place.ROW
        self.inputs[variable] = Buffer(width(variable), place, ragged=variable.levels > 0)
        return self.inputs[variable].view

    def home(self, variable: Variable) -> View | None:
        """Take one of the places that a result must go to. Memories change only in the step."""
        for view in self.homes.get(variable, ()):
            if self.timeline.step_start is not None or view.place is Place.ROW:
                self.homes[variable].remove(view)
                return view
        return None

    def go_home(self, variable: Variable) -> None:
        while view := self.home(variable):
            self.timeline.write(self.value(variable), view)
        for view in () if self.timeline.step_start is None else self.sums.pop(variable, ()):
            self.timeline.write(self.value(variable), view, "add")

    def translate(self, call: Call) -> None:
        self.current, op, result = call, call.op, call.results[0]
        if result.dtype.kind == "f" and result.dtype != self.dtype:
            raise Unfusable(f"it computes in {result.dtype} in a step of {self.dtype}")
        if isinstance(op, MatMulOp):
            values: Any = self.product(call, op)
        elif type(op) in translate.RULES or isinstance(op, translate.JOINING):
            read = [self.value(x) if op.reads(at) else None for at, x in enumerate(call.operands)]
            if isinstance(op, translate.JOINING):
                pieces = translate.pieces(call, *read)
                values = self.timeline.joined(pieces, self.home(result)) if pieces[1:] else pieces
            else:
                values = translate.RULES[type(op)](self.timeline, call, *read)
        else:
            raise Unfusable("it has no fused form")
        for variable, value in zip(call.results, listed(values), strict=True):
            self.values[variable] = value
            self.go_home(variable)

    def product(self, call: Call, op: MatMulOp) -> Value:
        (x, weights, *start), result = call.operands, call.results[0]
        if x.levels or math.prod(row_shape(x)[:-1]) != 1:
            raise Unfusable("it multiplies a matrix that changes from step to step")
        values = self.value(x), self.constant(weights, op.transposed)
        begun = self.value(start[0]) if start else None
        out = self.home(result)
        # Adding in place halves the traffic, if nothing else wants the sum so far.
        if begun and isinstance(start[0].op, MatMulOp) and self.graph.is_private(start[0]):
            out = out or (
                begun.view if is_batched(start[0]) and start[0] not in self.given else None
            )
        out = out or self.timeline.scratch((width(result), False))
        return self.timeline.product(*values, begun, out)

    def source(self, calls: list[Call]) -> set[Variable]:
        """The ragged contexts, which must all meet in the step and so have one LoD."""
        groups: dict[Variable, set[Variable]] = {}
        for call in ancestry([call.results[0] for call in calls], self.given):
            if isinstance(call.op, RepeatOp):  # it only counts the sequences
                continue
            ragged = [each for each in (*call.operands, *call.results) if each.levels]
            group = set(ragged).union(*(groups.get(each, ()) for each in ragged))
            groups.update(dict.fromkeys(group, group))
        contexts = groups.keys() & set(self.op.roles(self.graph.inputs)[2])
        others = [each for each in groups if each in self.given]
        if len({id(group) for group in groups.values()}) > 1 or len(others) > len(contexts):
            raise Unfusable("it attends over several unrelated sub-sequences")
        return contexts

    def finish(self, plan: Plan, calls: list[Call]) -> Lowered:
        first = len(self.graph.outputs) + self.op.memories
        for at, buffer in enumerate([*self.inputs.values(), *self.constants.values()], first):
            buffer.operand = at
        position = {variable: at for at, variable in enumerate(self.graph.inputs)}
        constants = [variable for variable, _ in self.constants]
        used = {*constants, *(x for call in ancestry(constants) for x in call.operands)}
        shared = [variable for variable in self.graph.inputs if variable in used]
        return Lowered(
            plan,
            [position[variable] for variable in self.inputs],
            sorted(position[variable] for variable in self.source(calls)),
            [position[variable] for variable in shared],
            between(shared, constants),
            [transposed for _, transposed in self.constants],
        )
