"""Running nodes in order, inside a trace or not.

Constants, shapes, and all that follows from them alone are known: they are computed at once, and
only the other nodes become part of the program. In a trace, known arrays may hold symbols.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from lodtensor.core import devices
from lodtensor.core.active import recorder
from lodtensor.core.context import isolated
from lodtensor.core.parameter import Parameter
from lodtensor.core.snapshots import same_bits
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.mapping import Untraceable
from lodtensor.interop.onnx import (  # noqa: F401
    arithmetic,
    attention,
    functions,
    indexing,
    norms,
    recurrent,
    symbolic,
)
from lodtensor.interop.onnx.control import CONTROLS, Value
from lodtensor.interop.onnx.known import Known, Sizes, in_numbers
from lodtensor.interop.onnx.limits import Bounded, Limit, recording
from lodtensor.interop.onnx.reading import Graph, Node
from lodtensor.interop.onnx.table import TRANSLATIONS
from lodtensor.jit.arrays import Array, to_host
from lodtensor.ops.join import concat
from lodtensor.ops.values import constant, stop_gradient

MEASURES = "Shape", "Size"


def gives_known(node: Node, known: Container[str]) -> bool:
    return node.kind in MEASURES or all(name in known for name in node.inputs if name)


def check_node(node: Node) -> None:
    """Refuse what can be refused with no shapes at hand."""
    if node.kind in TRANSLATIONS:
        TRANSLATIONS[node.kind].check(node)
    if node.kind in recurrent.KINDS:
        with blaming(node):
            recurrent.RecurrentAttributes(node.kind, **node.attributes)


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Untraceable:
        raise
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"In the {node}: {error}") from error


def deciding(nodes: Sequence[Node], wanted: Iterable[str] = (), counts: bool = False) -> set[str]:
    """The variables on whose values some shape, axis or branch depends, or with `counts` a Loop."""
    names = set(wanted)
    for node in reversed(nodes):
        passes_on = node.kind not in MEASURES and not names.isdisjoint(node.outputs)
        if node.kind in CONTROLS:
            for graph in node.graphs:
                pairs = zip(graph.outputs[::-1], node.outputs[::-1], strict=False)
                inner = deciding(graph.nodes, [y for y, name in pairs if name in names], counts)
                names.update(inner.intersection(graph.captured))
                pairs = zip(graph.inputs, node.inputs, strict=False)
                names.update(name for x, name in pairs if x in inner)
            static: Container[int] = range({"If": 1, "Loop": 2 * counts}.get(node.kind, 0))
            passes_on = False
        else:
            static = TRANSLATIONS[node.kind].static
        names.update(x for at, x in enumerate(node.inputs) if x and (passes_on or at in static))
    return names


class Evaluation:
    """`tables` keeps the known arrays that programs read, so that all traces share one copy."""

    def __init__(
        self,
        known: Mapping[str, Known],
        values: dict[str, LoDTensor],
        limit: Limit,
        tables: dict[str, Parameter],
        deciding: set[str],
    ) -> None:
        self.known, self.values, self.limit = dict(known), values, limit
        self.tables, self.deciding = tables, deciding
        self.writers: dict[str, Node] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.known or name in self.values

    def __getitem__(self, name: str) -> Value:
        return self.known[name] if name in self.known else self.values[name]

    def __setitem__(self, name: str, value: Value) -> None:
        if isinstance(value, LoDTensor):
            self.known.pop(name, None)
            self.values[name] = value
        else:
            self.values.pop(name, None)
            self.known[name] = value

    def inside(self, graph: Graph, inputs: Mapping[str, Value]) -> Evaluation:
        """The scope of a branch or a body."""
        wanted = graph.outputs if self.decides else ()
        inner = Evaluation({}, {}, self.limit, self.tables, deciding(graph.nodes, wanted))
        for name, value in ({name: self[name] for name in graph.captured} | dict(inputs)).items():
            inner[name] = value
        return inner

    decides = False  # whether a shape depends on the results of the node that is running

    @isolated
    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.decides = not self.deciding.isdisjoint(node.outputs)
            with blaming(node):
                for name, value in self.results(node).items():
                    self[name], self.writers[name] = value, node

    def results(self, node: Node) -> Mapping[str, Value]:
        if node.kind in CONTROLS:
            values = CONTROLS[node.kind](self, node)
            return {name: y for name, y in zip(node.outputs, values, strict=True) if name}
        with recording(Bounded(self.limit, None)):
            if (results := self.folded(node, self.decides)) is not None:
                return results
        inputs = [self.operand(node, at) for at in range(len(node.inputs))]
        with recording(Bounded(self.limit, recorder.get())):
            return TRANSLATIONS[node.kind](node, inputs)

    def needed(self, name: str) -> Known:
        """The value of a variable that says what the program is."""
        if name not in self.known and recorder.get() is not None:
            raise Untraceable(f"a shape, a count or a branch depends on the values of {name!r}")
        return self.numbers(self[name])

    @staticmethod
    def numbers(value: Value) -> Known:
        return to_host(stop_gradient(value).data) if isinstance(value, LoDTensor) else value

    def folded(self, node: Node, decides: bool) -> dict[str, Known] | None:
        """The results of a node, unless the program has to compute them.

        What cannot be done with symbols is left to the program too. Only if it `decides` a shape
        are the sizes fixed.
        """
        if not gives_known(node, self.known):
            return None
        translation = TRANSLATIONS[node.kind]
        if node.kind in MEASURES:
            (name,) = node.inputs
            return translation(node, [self[name]])
        inputs = [self.known[name] if name else None for name in node.inputs]
        if Sizes in map(type, inputs):
            is_avoidable = node.kind in symbolic.COMPARISONS and not decides
            results = None if is_avoidable else symbolic.computed(node, inputs)
            if results is not None or not decides:
                return results
            inputs = [x if x is None else in_numbers(x) for x in inputs]
        operands = [translation.operand(at, each) for at, each in enumerate(inputs)]
        return {name: y.data for name, y in translation(node, operands).items()}

    def operand(self, node: Node, at: int) -> object:
        translation, name = TRANSLATIONS[node.kind], node.inputs[at]
        if name and at not in translation.static:
            return self.tensor(name)
        return translation.operand(at, self.needed(name) if name else None)

    def tensor(self, name: str) -> LoDTensor:
        if name not in self.values:
            self.values[name] = self.as_tensor(self.known[name], name)
        return self.values[name]

    def as_tensor(self, value: Value, name: str = "") -> LoDTensor:
        if isinstance(value, LoDTensor):
            return value
        if isinstance(value, Sizes):
            pieces = [constant(item, value.dtype, (1,)) for item in value.items.flat]
            return concat(pieces).reshape(value.shape)
        if value.size == 1 or (value.size and not value.view(f"u{value.itemsize}").any()):
            return constant(value.item(0), value.dtype, value.shape)
        return self.table(name, value)

    def table(self, name: str, array: Array) -> Parameter:
        kept = self.tables.get(name)
        if kept is None or not same_bits(kept._data, array):
            kept = self.tables[name] = Parameter.owning(np.ascontiguousarray(array))
            devices.mark_constant(kept)
        return kept
