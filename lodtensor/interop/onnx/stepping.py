"""The body of a Loop or a Scan as the step of a cell."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.survey import Immutable
from lodtensor.core.graph import Recorder, Variable, ancestry, between, crossing, dependants
from lodtensor.core.op import recorder
from lodtensor.core.program import Program
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.interop import mapping
from lodtensor.interop.mapping import Untraceable
from lodtensor.interop.model import leading_to
from lodtensor.interop.onnx.reading import Node, wires
from lodtensor.interop.onnx.shapes import expand, sizes
from lodtensor.jit.sizes import Dim, Size, settled
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import ConstantOp

if TYPE_CHECKING:
    from lodtensor.interop.onnx.evaluation import Evaluation

Tensors = list[LoDTensor]


class Body(Immutable):
    """A program from items, state, contexts and shared values to outputs and the next state."""

    def __init__(self, program: Program) -> None:
        self.program = program


@Cell
def run_body(
    p: tuple[Body, Tensors], items: Tensors, state: Tensors, contexts: Tensors
) -> tuple[Tensors, Tensors]:
    body, shared = p
    results = mapping.unrolled(body.program, [*items, *state, *contexts, *shared], 1)
    count = len(results) - len(state)
    return results[:count], results[count:]


def along_steps(
    scope: Evaluation,
    nodes: Sequence[Node],
    rows: Mapping[str, LoDTensor],
    starts: Mapping[str, LoDTensor],
    outputs: Sequence[str],
    next_state: Sequence[str],
) -> tuple[Tensors, Tensors]:
    """Run nodes for each entry of the first axis of `rows`: the stacked outputs and last state."""
    trace = recorder.get()
    assert isinstance(trace, Recorder)
    nodes = [each for each in nodes if not any(name in scope for name in each.outputs)]
    nodes, needed = leading_to([*outputs, *next_state], nodes, wires)
    rows = {name: x for name, x in rows.items() if name in needed} or dict([*rows.items()][:1])
    # The body is recorded on stand-ins, in the outer trace, which so learns of its conditions.
    outer = {name: x for name, x in scope.values.items() if name not in scope.known}
    given = {trace.input(x.spec, False, x.is_quantized): x for x in outer.values()}
    items = [trace.input(Spec(x.shape[1:], x.dtype)) for x in rows.values()]
    state = [trace.input(x.spec) for x in starts.values()]
    scope.values.clear()
    for name, variable in zip([*outer, *rows, *starts], [*given, *items, *state], strict=True):
        scope[name] = variable
    scope.run(nodes)
    results = [trace.own(scope.tensor(name)) for name in (*outputs, *next_state)]
    for before, after in zip(state, results[len(outputs) :], strict=True):
        if before.dtype != after.dtype or not shapes_agree(before.shape, after.shape):
            raise Untraceable("a loop carries a value whose shape changes")

    changing = dependants([*items, *state], ancestry(results))
    fixed = crossing(results, lambda x: x not in changing and not _is_literal(x))
    sources = crossing(fixed, lambda x: x.call is None)
    values = between(sources, fixed)(*[given.get(x, x) for x in sources])
    program = between([*items, *state, *fixed], results)
    if any(isinstance(op, RecurrentOp) for op in program.ops):
        raise Untraceable("it has a loop inside a loop")
    count = next(iter(rows.values())).shape[0]
    for y in (*items, *results[: len(outputs)]):
        scope.limit.check(y.spec._replace(shape=(count, *y.shape)))
    try:
        return _run(program, [*rows.values()], [*starts.values()], values)
    except TypeError as error:
        raise Untraceable("a loop's body picks by an index or has a weight that varies") from error


def _is_literal(x: Variable) -> bool:
    return isinstance(x.op, ConstantOp) and not x.op.symbolic


def _for_one_sequence(program: Program, batch: Size, items: int, state: int) -> Program | None:
    """The program for a batch of 1, if its results for one entry need no other entry."""
    specs = {name: spec.resized(settled) for name, spec in program.specs.items()}
    needing = *program.inputs[items : items + state], *program.outputs
    ops = []
    try:
        if any(specs[name].shape.count(batch) != 1 for name in needing):
            return None
        for name in program.inputs:
            axis = mapping.varying_axis(shape := specs[name].shape)
            if axis is not None and shape[axis] != batch:
                return None
        for op in program.ops:
            operands, results = ([specs[name] for name in each] for each in (op.inputs, op.outputs))
            if not mapping.treats_alike(op := op.resized(settled), operands, results):
                return None
            ops.append(mapping.for_one(op, operands, batch))
    except Untraceable:
        return None
    return Program(ops, program.inputs, program.outputs)


def _run(
    program: Program, rows: Tensors, starts: Tensors, fixed: Tensors
) -> tuple[Tensors, Tensors]:
    """Each entry of the batch axis is a sequence. If there is no such axis, all is one sequence."""
    shapes = [*map(sizes, starts), *(sizes(x)[1:] for x in rows)]
    batch: Dim = next((n for shape in shapes for n in shape if type(n) is Size), 1)
    if type(batch) is Size:
        for shape in (*shapes, *map(sizes, fixed)):  # widths are part of a step's type
            _ = [int(n) for n in shape if settled(n) != settled(batch)]
    batch = settled(batch)
    step = (
        _for_one_sequence(program, batch, len(rows), len(starts)) if type(batch) is Size else None
    )
    if step is None:
        _ = [int(n) for spec in program.specs.values() for n in spec.shape if n is not None]
        step, batch = (
            Program([op.resized(int) for op in program.ops], program.inputs, program.outputs),
            1,
        )

    def axis_in(shape: Sequence[Dim | None]) -> int | None:
        found = [at for at, n in enumerate(shape) if type(batch) is Size and settled(n) == batch]  # type: ignore[arg-type]
        return found[0] if found else None

    def spread(x: LoDTensor, first: int) -> LoDTensor:
        """With the sequences on a new axis `first`, and 1 where they were."""
        outer, own = sizes(x)[:first], sizes(x)[first:]
        if (axis := axis_in(own)) is None:
            x = x.reshape(*outer, 1, *own)
            return expand(x, [*outer, batch, *own]) if type(batch) is Size else x
        others = [at + first for at in range(len(own)) if at != axis]
        x = transpose(x, [*range(first), axis + first, *others])
        return x.reshape(*outer, batch, *own[:axis], 1, *own[axis + 1 :])

    def gathered(y: LoDTensor, name: str, first: int) -> LoDTensor:
        outer, own = sizes(y)[:first], sizes(y)[first + 1 :]
        if (axis := axis_in(program.specs[name].shape)) is None:
            return y.reshape(*outer, *own)
        order = [*range(first), *range(first + 1, first + len(own))]
        order.insert(first + axis, first)
        return transpose(y.reshape(*outer, batch, *own[:axis], *own[axis + 1 :]), order)

    is_own = [axis_in(x.shape) is not None for x in fixed]
    names = program.inputs[len(rows) + len(starts) :]
    places = sorted(range(len(fixed)), key=lambda at: not is_own[at])
    inputs = *program.inputs[: len(rows) + len(starts)], *(names[at] for at in places)
    contexts = [spread(fixed[at], 0) for at in places if is_own[at]]
    p = (
        Body(Program(step.ops, inputs, step.outputs)),
        [fixed[at] for at in places if not is_own[at]],
    )
    items, state = [spread(x, 1) for x in rows], [spread(x, 0) for x in starts]
    outputs, state = run_body(p, items, state, context=contexts)
    return (
        [gathered(y, name, 1) for y, name in zip(outputs, program.outputs, strict=False)],
        [
            gathered(y, name, 0)
            for y, name in zip(state, program.outputs[len(outputs) :], strict=True)
        ],
    )
