"""If, Loop and Scan. A loop whose steps can be counted before it runs is a recurrence."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lodtensor.core.op import recorder
from lodtensor.core.shapes import agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.mapping import Untraceable
from lodtensor.interop.onnx.counting import Counting
from lodtensor.interop.onnx.known import Known
from lodtensor.interop.onnx.reading import Graph, Node
from lodtensor.interop.onnx.shapes import axis_of, count_up, filled, only_item, sizes
from lodtensor.interop.onnx.stepping import along_steps
from lodtensor.interop.onnx.symbolic import known_of
from lodtensor.ops.elementwise import where
from lodtensor.ops.join import stack
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import constant

if TYPE_CHECKING:
    from lodtensor.interop.onnx.evaluation import Evaluation

Value = Known | LoDTensor
# Both branches of an If may run unless one could raise for the values that it is not meant for.
RAISING = {"Div", "Gather", "GatherElements", "GatherND", "If", "Loop", "Mod", "Pow", "Scan"}
RAISING |= {"GRU", "LSTM", "RNN", "ReverseSequence", "Scatter", "ScatterElements", "ScatterND"}


def _results(scope: Evaluation, graph: Graph, inputs: Iterable[Value] = ()) -> list[Value]:
    inner = scope.inside(graph, dict(zip(graph.inputs, inputs, strict=True)))
    inner.run(graph.nodes)
    return list(map(inner.__getitem__, graph.outputs))


def _require_outputs(node: Node, count: int) -> None:
    if len(node.outputs) != count:
        raise ValueError(f"it has {len(node.outputs)} outputs, but its graph provides {count}.")


def choose(scope: Evaluation, node: Node) -> Sequence[Value]:
    (name,), branches = node.inputs, [node.attributes[f"{k}_branch"] for k in ("then", "else")]
    for branch in branches:
        _require_outputs(node, len(branch.outputs))
    may_raise = any(each.kind in RAISING for branch in branches for each in branch.nodes)
    if name in scope.known or recorder.get() is None or may_raise:
        return _results(scope, branches[not only_item(scope.needed(name))])
    unlike = Untraceable(f"the branches of its {node} differ in shape, and values choose one")
    try:
        pairs = [list(map(scope.as_tensor, _results(scope, branch))) for branch in branches]
    except ValueError:
        raise unlike from None
    if any(a.dtype != b.dtype or sizes(a) != sizes(b) for a, b in zip(*pairs, strict=True)):
        raise unlike
    return [where(scope.tensor(name).reshape(()), a, b) for a, b in zip(*pairs, strict=True)]


def _to_front(x: LoDTensor, axis: int) -> LoDTensor:
    axis = axis_of(axis, x.ndim)
    return transpose(x, [axis, *(at for at in range(x.ndim) if at != axis)])


def _from_front(x: LoDTensor, axis: int) -> LoDTensor:
    order = list(range(1, x.ndim))
    order.insert(axis_of(axis, x.ndim), 0)
    return transpose(x, order)


def _stacked(
    scope: Evaluation, node: Node, steps: list[list[Value]], count: int
) -> list[LoDTensor]:
    if not steps and count:  # only the file can say what a step would have given
        declared = node.attributes["body"].declared[-count:]
        return [
            filled(0, dtype, [0, *(n or 0 for n in shape or ())]) for dtype, shape, _ in declared
        ]
    return [stack(map(scope.as_tensor, each)) for each in zip(*steps, strict=True)]


def scan(scope: Evaluation, node: Node) -> Sequence[Value]:
    if node.opset < 9:
        raise ValueError("it has opset 8. Convert the model with onnx.version_converter.")
    options, body = node.attributes, node.attributes["body"]
    count = options["num_scan_inputs"]
    carried = len(node.inputs) - count
    _require_outputs(node, len(body.outputs))
    if not (
        count > 0 and 0 <= carried <= len(body.outputs) and len(body.inputs) == carried + count
    ):
        raise ValueError(f"its inputs do not fit its graph and num_scan_inputs={count}.")

    def layouts(side: str, length: int) -> Iterable[tuple[int, int]]:
        lists = (options.get(f"scan_{side}_{k}", [0] * length) for k in ("axes", "directions"))
        return zip(*lists, strict=True)

    state: Sequence[Value] = list(map(scope.tensor, node.inputs[:carried]))
    rows = []
    for name, (axis, backwards) in zip(node.inputs[carried:], layouts("input", count), strict=True):
        x = _to_front(scope.tensor(name), axis)
        rows.append(x[::-1] if backwards else x)
    if not all(agree(x.shape[0], rows[0].shape[0]) for x in rows):
        raise ValueError(f"its inputs of shapes {[x.shape for x in rows]} differ in length.")
    if recorder.get() is None:
        steps = []
        for t in range(len(rows[0])):
            results = _results(scope, body, [*state, *(x[t] for x in rows)])
            state = results[:carried]
            steps.append(results[carried:])
        outputs = _stacked(scope, node, steps, len(body.outputs) - carried)
    else:
        starts = dict(zip(body.inputs, map(scope.as_tensor, state), strict=False))
        items = dict(zip(body.inputs[carried:], rows, strict=True))
        wanted = body.outputs[carried:], body.outputs[:carried]
        outputs, state = along_steps(scope.inside(body, {}), body.nodes, items, starts, *wanted)
    pairs = zip(outputs, layouts("output", len(outputs)), strict=True)
    return [*state, *(_from_front(y[::-1] if back else y, axis) for y, (axis, back) in pairs)]


def loop(scope: Evaluation, node: Node) -> Sequence[Value]:
    body, (limit, goes_on, *starts) = node.attributes["body"], node.inputs
    if not len(body.inputs) == len(starts) + 2 <= len(body.outputs) + 1:
        raise ValueError(f"it carries {len(starts)} values, which does not fit its graph.")
    _require_outputs(node, len(body.outputs) - 1)
    if recorder.get() is not None:
        return _counted(scope, node)
    state: list[Value] = list(map(scope.__getitem__, starts))
    flag, steps = scope.needed(goes_on) if goes_on else np.array(True), list[list[Value]]()
    for t in range(only_item(scope.needed(limit))) if limit else itertools.count():
        if goes_on and not only_item(flag):
            break
        answer, *results = _results(scope, body, [np.array(t), flag, *state])
        flag, state = scope.numbers(answer), results[: len(starts)]
        if items := results[len(starts) :]:
            steps.append(items)
            for each in items:
                scope.limit.check(scope.as_tensor(each).spec._replace(shape=(t, *each.shape)))
    return [*state, *_stacked(scope, node, steps, len(node.outputs) - len(starts))]


def _counted(scope: Evaluation, node: Node) -> Sequence[Value]:
    """Exporters spell a recurrence with a counter, which picks each step's rows and ends it."""
    body, starts = node.attributes["body"], node.inputs[2:]
    counting = Counting(scope, node)
    count, inner = counting.steps(), counting.inner
    items: dict[str, LoDTensor] = {}
    for each in body.nodes:
        if (rows := counting.rows_picked_by(each)) is not None:
            x, axis, first = rows
            x = _to_front(x, axis)
            if sizes(x)[0] >= first + count:
                items[each.outputs[0]] = x[first : first + count]
    for name, (first, dtype) in counting.counters.items():
        items[name] = count_up(count, dtype) + constant(first, dtype)
    carried = dict(zip(body.inputs[2:], zip(starts, body.outputs[1:], strict=False), strict=True))
    changing = {k: v for k, v in carried.items() if k not in counting.counters and k not in inner}
    outputs, finals = along_steps(
        inner,
        [each for each in body.nodes if items.keys().isdisjoint(each.outputs)],
        items,
        {name: scope.tensor(start) for name, (start, _) in changing.items()},
        body.outputs[1 + len(starts) :],
        [after for _, after in changing.values()],
    )
    last: dict[str, Value] = dict(zip(changing, finals, strict=True))
    for name, (first, dtype) in counting.counters.items():
        last[name] = known_of(first + count, dtype)
    return [*(last[name] if name in last else inner[name] for name in carried), *outputs]


CONTROLS: dict[str, Callable[[Evaluation, Node], Sequence[Value]]] = {
    "If": choose,
    "Loop": loop,
    "Scan": scan,
}
