"""Lowering a step net to the body of a scan."""

from __future__ import annotations

import linecache
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

from lodtensor.compiler.passes.kinds import STATE
from lodtensor.compiler.rewriting import Graph, recorded
from lodtensor.core.active import recorder
from lodtensor.core.context import within
from lodtensor.core.graph import Call, Variable, ancestry, between
from lodtensor.core.operands import listed
from lodtensor.core.program import Program
from lodtensor.core.stepping import is_batched
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.jit import fusion, sizes, views
from lodtensor.jit.plan import LIVE, Body, Buffer, Carry, Dims, Place, Product, Stage
from lodtensor.jit.planned import CannotLower, Planned
from lodtensor.jit.planner import StepPlanner
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.convolution import ConvOp
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.values import ConstantOp

Lines: TypeAlias = Mapping[Hashable, str]  # where a step first calls each op, by its key


class Lowered(NamedTuple):
    """A body whose operands are the results, the boots, the `inputs` and the `constants`."""

    body: Body
    inputs: list[int]  # the in-links and contexts that it reads
    sources: list[list[int]]  # the ragged contexts, in groups that must share one LoD
    shared: list[int]  # the inputs of `constants`
    constants: Program


class Refusal(NamedTuple):
    """Why a step was not lowered, and the call to blame, if there is one."""

    reason: str
    call: Call | None

    def __str__(self) -> str:
        return f"{self.call.op} cannot be fused, as {self.reason}" if self.call else self.reason

    def located(self, lines: Lines) -> str:
        """With the user's own words, since the op may be part of the function that they called."""
        if self.call is None or not (place := lines.get(self.call.op.key)):
            return str(self)
        file, _, number = place.rpartition(", line ")
        source = linecache.getline(file, int(number)).strip()
        return f"{self} ({place}{': ' * bool(source)}{source})"


def lower(op: RecurrentOp, graph: Graph, totals: int = 0) -> Lowered | Refusal:
    """The body for the step net of `op`, whose last `totals` out-links are sums over the steps."""
    lowering = _StepLowering(op, graph, totals)
    try:
        return lowering.run()
    except (CannotLower, sizes.UnknownSize) as error:
        return Refusal(str(error), lowering.current)


def _ragged_groups(graph: Graph) -> list[set[Variable]]:
    """Ragged values that meet in the step, and so have one LoD."""
    groups = {each: {each} for each in graph.inputs if each.levels}
    for call in graph.calls:
        ragged = [each for each in (*call.operands, *call.results) if each.levels]
        if not isinstance(call.op, RepeatOp):  # it only counts the sequences
            group = set(ragged).union(*(groups.get(each, ()) for each in ragged))
            groups.update(dict.fromkeys(group, group))
    return list({id(group): group for group in groups.values()}.values())


class _StepLowering:
    def __init__(self, op: RecurrentOp, graph: Graph, totals: int) -> None:
        self.op, self.graph, self.totals = op, graph, totals
        self.given, self.contexts = set(graph.inputs), set(op.roles(graph.inputs)[2])
        self.planner = StepPlanner()
        self.current: Call | None = None
        self.values: dict[Variable, LoDTensor] = {}
        self.inputs: dict[Variable, Buffer] = {}
        self.constants: dict[Variable, Buffer] = {}
        self.groups = _ragged_groups(graph)
        self.sources: list[set[Variable]] = []  # the groups that are used

    def run(self) -> Lowered:
        graph, op, planner = self.graph, self.op, self.planner
        befores = op.roles(graph.inputs)[1]
        previous = [self.array(each, Place.PREVIOUS) for each in befores]
        self.values.update(zip(befores, map(wrap, previous), strict=True))
        calls = self.needed(graph.outputs)
        products = [c.results[0] for c in calls if isinstance(c.op, MatMulOp | ConvOp)]
        for call in self.needed([each for each in products if not graph.kind(each) & STATE]):
            self.lower(call)
        ahead, planner.instructions, planner.place = planner.instructions, [], Place.SLOT
        for call in calls:
            if call.results[0] not in self.values:
                self.lower(call)
        self.current = None
        results = [self.result(at, each) for at, each in enumerate(graph.outputs)]
        carries = []
        for at, before in enumerate(previous, op.outlinks):
            after = self.array(graph.outputs[at], Place.NEXT)
            after[...] = self.value(graph.outputs[at]).data
            carries.append(Carry(before.where.buffer, after.where.buffer, at + op.memories, at))
        # A step planner takes only products and nests, and fusion makes stages of the nests.
        phases = fusion.fused_in_turn([ahead, planner.instructions])
        first, second = cast("list[list[Product | Stage]]", phases)
        lengths = [self.length(at) for at in range(len(self.sources))]
        return self.finish(Body(first, second, carries, lengths, results))

    def needed(self, outputs: Sequence[Variable]) -> list[Call]:
        """The calls on batched values whose results the outputs read, in running order."""
        wanted, calls = set(outputs) - self.given, []
        for call in reversed(ancestry(outputs, self.given)):
            if is_batched(call.results[0]) and not wanted.isdisjoint(call.results):
                calls.append(call)
                read = (each for at, each in enumerate(call.operands) if call.op.reads(at))
                wanted.update(each for each in read if each not in self.given)
        return calls[::-1]

    @staticmethod
    def length(source: int) -> sizes.Size:
        return sizes.symbol(f"length{source}")

    def source(self, variable: Variable) -> int:
        group = next((each for each in self.groups if variable in each), set())
        given = group & self.given
        if not given or given - self.contexts or variable.levels > 1:
            raise CannotLower("it works on the step's sub-sequence")
        self.sources += [] if group in self.sources else [group]
        return self.sources.index(group)

    def shape(self, variable: Variable) -> Dims:
        """That of its array: a ragged value has an axis for its positions."""
        own = sizes.as_dims(variable.row_shape if is_batched(variable) else variable.shape)
        if not sizes.is_static(own) or 0 in own:
            raise CannotLower(f"a value of shape {variable.shape} has no fixed, non-zero width")
        positions = [self.length(self.source(variable))] if variable.levels else []
        return (LIVE, *positions, *own) if is_batched(variable) else own

    def array(self, variable: Variable, place: Place, operand: int | None = None) -> Planned:
        if variable.dtype.kind == "O":
            raise CannotLower("it draws random numbers for a sub-sequence")
        shape = self.shape(variable)
        size = sizes.product(shape if place is Place.WHOLE else shape[1:])
        source = self.source(variable) if variable.levels else 0
        buffer = Buffer(
            variable.dtype, size, Place.SOURCE if variable.levels else place, operand, source
        )
        return Planned(self.planner, views.dense(buffer, shape))

    def value(self, variable: Variable) -> LoDTensor:
        if variable in self.values:
            return self.values[variable]
        if isinstance(variable.op, ConstantOp):
            return variable.op.lower(self.planner)
        place = Place.SEQUENCE if variable in self.contexts else Place.ROW
        array = self.array(variable, place if is_batched(variable) else Place.WHOLE, operand=-1)
        (self.inputs if is_batched(variable) else self.constants)[variable] = array.where.buffer
        return self.values.setdefault(variable, wrap(array))

    def lower(self, call: Call) -> None:
        self.current, planner = call, self.planner
        op, operands = call.op, call.operands
        if isinstance(op, MatMulOp | ConvOp):
            (product,) = recorded([op.with_packing(*operands)])
            assert product.call is not None
            op, operands = product.call.op, product.operands
        inputs = [
            self.value(x) if op.reads(at) else self.outline(x, isinstance(op, RepeatOp))
            for at, x in enumerate(operands)
        ]
        is_ragged = any(each.levels for each in (*operands, *call.results))
        lowering = op.lower_positions if is_ragged else op.lower
        results = listed(within(recorder, None, lowering, planner, *inputs))
        self.values.update(zip(call.results, results, strict=True))

    def outline(self, variable: Variable, only_batch: bool) -> LoDTensor:
        """A stand-in for a value that lends only its shape."""
        shape = (LIVE,) if only_batch else self.shape(variable)
        return wrap(self.planner.full(shape, 0, variable.dtype))

    def result(self, at: int, variable: Variable) -> tuple[tuple[int, ...], Buffer]:
        is_step, is_final = at < self.op.outlinks - self.totals, at >= self.op.outlinks
        if is_step and variable.levels:
            raise CannotLower("a step's output is a sub-sequence")
        array = self.array(variable, Place.ROW if is_step else Place.SEQUENCE, at)
        array.where.buffer.is_rewritten = not (is_step or is_final)
        if not is_final:
            self.planner.copy(self.value(variable).data, array, None if is_step else "add")
        return sizes.as_static(variable.row_shape), array.where.buffer

    def finish(self, body: Body) -> Lowered:
        first = len(self.graph.outputs) + self.op.memories
        for at, buffer in enumerate([*self.inputs.values(), *self.constants.values()], first):
            buffer.operand = at
        position = {variable: at for at, variable in enumerate(self.graph.inputs)}
        constants = list(self.constants)
        used = {*constants, *(x for call in ancestry(constants) for x in call.operands)}
        shared = [variable for variable in self.graph.inputs if variable in used]
        return Lowered(
            body,
            [position[variable] for variable in self.inputs],
            [sorted(position[each] for each in group & self.given) for group in self.sources],
            [position[variable] for variable in shared],
            between(shared, constants),
        )
