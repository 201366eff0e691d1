"""The table of translations: for each ONNX op, a function whose signature describes it.

Parameters take the node's inputs in order, and its attributes by name, so an attribute that a
function does not name is refused. An input that is not annotated as a `LoDTensor` must be known
before the model runs. Unless it is annotated as `Known`, it arrives as Python numbers or sizes, as
an attribute does. That covers the ops whose attributes became inputs in a later opset. A parameter
called `node` gets the node itself.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from lodtensor.core.operands import listed
from lodtensor.core.tensor import wrap
from lodtensor.interop.onnx.known import Known, in_numbers
from lodtensor.interop.onnx.reading import Node

Result: TypeAlias = Any  # a tensor, or `Known` from a node that measures its input
F = TypeVar("F", bound=Callable[..., Result])


class Translation:
    def __init__(self, function: Callable[..., Result]) -> None:
        self.function, self.signature = function, inspect.signature(function)
        self.wants_node = "node" in self.signature.parameters
        self.static = {
            at: each.annotation == Known  # whether it takes the array itself
            for at, each in enumerate(self.signature.parameters.values())
            if each.kind == each.POSITIONAL_OR_KEYWORD and "LoDTensor" not in str(each.annotation)
        }

    def operand(self, at: int, known: Known | None) -> object:
        """A known input in the form that the function takes."""
        if known is None or self.static.get(at):
            return known
        return known.tolist() if at in self.static else wrap(in_numbers(known))

    def keywords(self, node: Node) -> dict[str, object]:
        return node.attributes | {"node": node} if self.wants_node else node.attributes

    def check(self, node: Node) -> None:
        """Refuse a node with an input or attribute that the function would not honour."""
        try:
            self.signature.bind(*node.inputs, **self.keywords(node))
        except TypeError as error:
            raise ValueError(f"The {node} is not supported: {error}.") from error

    def __call__(self, node: Node, inputs: Sequence[object]) -> dict[str, Result]:
        """The results by name."""
        results = listed(self.function(*inputs, **self.keywords(node)))
        if any(node.outputs[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are supported.")
        return {name: y for name, y in zip(node.outputs, results, strict=False) if name}


TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(kinds, Translation(function)))
        return function

    return register
