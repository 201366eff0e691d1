"""Finding out how often a Loop runs, and which of its values merely count or never change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.mapping import Untraceable
from lodtensor.interop.onnx.reading import Node, dtype_of, wires
from lodtensor.interop.onnx.shapes import LARGEST_INT32, only_item
from lodtensor.jit.plan import DType
from lodtensor.jit.planner import INT64
from lodtensor.jit.sizes import Dim, least, most

if TYPE_CHECKING:
    from lodtensor.interop.onnx.evaluation import Evaluation

# For each comparison: whether the smaller side comes second, and by how much it may be larger.
ORDERS = {"Less": (0, 0), "LessOrEqual": (0, 1), "Greater": (1, 0), "GreaterOrEqual": (1, 1)}
EXACT_IN_FLOAT32 = 2**24


class Line(NamedTuple):
    """A whole number that is `start + slope * step`."""

    start: Dim
    slope: int = 0


class Counting:
    """`inner` is the scope of the body, with the values that all steps share."""

    def __init__(self, scope: Evaluation, node: Node) -> None:
        self.scope, self.node, body = scope, node, node.attributes["body"]
        self.writers: Mapping[str, Node] = {
            name: each for each in body.nodes for name in each.outputs
        }
        self.inner = scope.inside(body, {body.inputs[1]: np.array(True)})
        self.counters: dict[str, tuple[Dim, DType]] = {body.inputs[0]: (0, INT64)}
        carried = list(zip(body.inputs[2:], node.inputs[2:], body.outputs[1:], strict=False))
        for name, start, after in carried:
            if self.origin(after) == name:
                self.inner[name] = scope[start]
        self.inner.run(
            each for each in body.nodes if all(name in self.inner for name in wires(each)[0])
        )
        for name, start, after in carried:
            first = scope.known.get(start)
            if first is not None and first.dtype.kind == "i" and not first.shape:
                others = dict(self.counters)
                self.counters = {name: (0, first.dtype)}
                is_counter = self.line(after) == Line(1, 1)
                self.counters = (
                    others | {name: (only_item(first), first.dtype)} if is_counter else others
                )

    def origin(self, name: str) -> str:
        while (node := self.writers.get(name)) and node.kind == "Identity":
            (name,) = node.inputs
        return name

    def writer(self, name: str) -> Node | None:
        """In the body, or before the loop."""
        return self.writers.get(name) or self.scope.writers.get(name)

    def line(self, name: str, depth: int = 8) -> Line | None:
        if name in self.counters:
            return Line(self.counters[name][0], 1)
        known = self.inner.known.get(name, self.scope.known.get(name))
        if known is not None:
            number = only_item(known) if np.prod(known.shape) == 1 else None
            if isinstance(number, float):
                return Line(int(number)) if number.is_integer() else None
            return None if number is None else Line(number)
        node = self.writer(name)
        if not (depth and node and node.kind in ("Add", "Cast", "Identity")):
            return None
        lines = [line for each in node.inputs if (line := self.line(each, depth - 1))]
        if len(lines) != len(node.inputs):
            return None
        if node.kind == "Cast":
            dtype = dtype_of(node.attributes["to"], "the result")
            is_wide = dtype.itemsize >= 4 and node.attributes["to"] not in (10, 16)
            if not (is_wide and 0 <= lines[0].start < EXACT_IN_FLOAT32):
                return None
        return Line(sum(each.start for each in lines), sum(each.slope for each in lines))

    def first_failure(self, name: str, depth: int = 8) -> Dim:
        """The first step at which a condition is false."""
        if (line := self.line(name)) is not None and not line.slope:
            return LARGEST_INT32 if line.start else 0
        node = self.writer(name) if depth else None
        if node and node.kind in ("And", "Identity"):
            return _earliest(*(self.first_failure(each, depth - 1) for each in node.inputs))
        if node and node.kind in ORDERS:
            is_swapped, slack = ORDERS[node.kind]
            low, high = map(self.line, node.inputs[:: -1 if is_swapped else 1])
            if low and high and low.slope - high.slope in (0, 1):
                room = high.start - low.start + slack
                if low.slope == high.slope:
                    return LARGEST_INT32 if room > 0 else 0
                return room if room >= 0 else 0
        raise Untraceable(f"values decide how often its {self.node} runs")

    def steps(self) -> Dim:
        (limit, goes_on), counts = self.node.inputs[:2], list[Dim]()
        if limit:
            counts.append(most(only_item(self.scope.needed(limit)), 0))
        if goes_on:
            is_entered = self.first_failure(goes_on)
            last = self.first_failure(self.node.attributes["body"].outputs[0])
            counts.append(last + 1 if is_entered else 0)
        if (count := _earliest(*counts)) >= LARGEST_INT32:
            raise Untraceable(f"its {self.node} has no end")
        return count

    def rows_picked_by(self, node: Node) -> tuple[LoDTensor, int, Dim] | None:
        """If a node takes the next entry of a tensor at each step: it, the axis and the first."""
        if node.kind != "Gather" or node.inputs[0] not in self.inner:
            return None
        counter = self.counters.get(self.origin(node.inputs[1]))
        if counter is None or counter[0] < 0:
            return None
        return self.inner.tensor(node.inputs[0]), node.attributes.get("axis", 0), counter[0]


def _earliest(*steps: Dim) -> Dim:
    """The least, with no symbol for a bound that stands for "never"."""
    finite = [each for each in steps if type(each) is not int or each < LARGEST_INT32]
    return least(*finite) if finite else LARGEST_INT32
