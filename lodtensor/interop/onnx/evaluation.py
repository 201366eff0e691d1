"""Running nodes in order, inside a trace or not.

Constants, shapes, and all that follows from them alone are known: they are computed at once, and
only the other nodes become part of the program. In a trace, known arrays may hold symbols.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from lodtensor.core import devices
from lodtensor.core.active import recorder
from lodtensor.core.context import isolated
from lodtensor.core.parameter import Parameter
from lodtensor.core.snapshots import same_bits
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx import (  # noqa: F401
    arithmetic,
    attention,
    functions,
    indexing,
    norms,
    recurrent,
    symbolic,
)
from lodtensor.interop.onnx.known import Known, Sizes, in_numbers
from lodtensor.interop.onnx.limits import Bounded, Limit, recording
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.table import TRANSLATIONS
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import Dim
from lodtensor.ops.join import concat
from lodtensor.ops.values import constant

MEASURES = "Shape", "Size"


def gives_known(node: Node, known: Container[str]) -> bool:
    return node.kind in MEASURES or all(name in known for name in node.inputs if name)


def check_node(node: Node, known: Container[str]) -> None:
    """Refuse what can be refused with no shapes at hand."""
    translation = TRANSLATIONS[node.kind]
    translation.check(node)
    for at, name in enumerate(node.inputs):
        if name and name not in known and at in translation.static:
            raise ValueError(
                f"The input {name!r} of the {node} depends on the values of a feed or weight, but "
                "must follow from constants and shapes alone."
            )
    if node.kind in recurrent.KINDS:
        with blaming(node):
            recurrent.Recurrence(node.kind, **node.attributes)


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"In the {node}: {error}") from error


def _deciding(nodes: Sequence[Node]) -> set[str]:
    """The variables on whose values some shape, axis or bound depends."""
    names: set[str] = set()
    for node in reversed(nodes):
        passes_on = node.kind not in MEASURES and not names.isdisjoint(node.outputs)
        static = TRANSLATIONS[node.kind].static
        names.update(x for at, x in enumerate(node.inputs) if x and (passes_on or at in static))
    return names


class Evaluation:
    """`tables` keeps the known arrays that programs read, so that all traces share one copy."""

    def __init__(
        self,
        known: Mapping[str, Array],
        values: dict[str, LoDTensor],
        limit: Dim,
        tables: dict[str, Parameter],
    ) -> None:
        self.known: dict[str, Known] = dict(known)
        self.values, self.limit, self.tables = values, Limit(limit), tables

    @isolated
    def run(self, nodes: Sequence[Node]) -> None:
        deciding = _deciding(nodes)
        for node in nodes:
            with blaming(node):
                with recording(Bounded(self.limit, None)):
                    results = self.folded(node, not deciding.isdisjoint(node.outputs))
                if results is not None:
                    self.known.update(results)
                    continue
                inputs = [self.operand(node, at) for at in range(len(node.inputs))]
                with recording(Bounded(self.limit, recorder.get())):
                    self.values.update(TRANSLATIONS[node.kind](node, inputs))
        self.limit.impose()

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
            return translation(
                node, [self.known[name] if name in self.known else self.values[name]]
            )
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
        return translation.operand(at, self.known[name] if name else None)

    def tensor(self, name: str) -> LoDTensor:
        if name not in self.values:
            known = self.known[name]
            if isinstance(known, Sizes):
                pieces = [constant(item, known.dtype, (1,)) for item in known.items.flat]
                self.values[name] = concat(pieces).reshape(known.shape)
            elif known.size == 1 or (known.size and not known.view(f"u{known.itemsize}").any()):
                self.values[name] = constant(known.item(0), known.dtype, known.shape)
            else:
                self.values[name] = self.table(name, known)
        return self.values[name]

    def table(self, name: str, array: Array) -> Parameter:
        kept = self.tables.get(name)
        if kept is None or not same_bits(kept._data, array):
            kept = self.tables[name] = Parameter.owning(np.ascontiguousarray(array))
            devices.mark_constant(kept)
        return kept
