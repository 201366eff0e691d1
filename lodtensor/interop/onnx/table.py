"""The table of translations: for each ONNX op, a function whose signature describes it.

Parameters take the node's inputs in order, and its attributes by name, so an attribute that a
function does not name is refused. An input that is not annotated as a `LoDTensor` must be known
before the model runs, and arrives as Python numbers, as an attribute does. That covers the ops
whose attributes became inputs in a later opset. A parameter called `node` gets the node itself.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lodtensor.core.op import listed
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.reading import Node

F = TypeVar("F", bound=Callable[..., Any])


class Translation:
    def __init__(self, function: Callable[..., Any], reads_values: bool) -> None:
        self.function, self.signature = function, inspect.signature(function)
        self.reads_values = reads_values  # if so, all its inputs must be known
        self.wants_node = "node" in self.signature.parameters
        self.static = {
            at
            for at, each in enumerate(self.signature.parameters.values())
            if each.kind == each.POSITIONAL_OR_KEYWORD and "LoDTensor" not in str(each.annotation)
        }

    def keywords(self, node: Node) -> dict[str, Any]:
        return node.attributes | {"node": node} if self.wants_node else node.attributes

    def check(self, node: Node) -> None:
        """Refuse a node with an input or attribute that the function would not honour."""
        try:
            self.signature.bind(*node.inputs, **self.keywords(node))
        except TypeError as error:
            raise ValueError(f"The {node} is not supported: {error}.") from error

    def __call__(self, node: Node, inputs: Sequence[Any]) -> dict[str, LoDTensor]:
        results = listed(self.function(*inputs, **self.keywords(node)))
        if any(node.outputs[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are supported.")
        return {name: y for name, y in zip(node.outputs, results, strict=False) if name}


TRANSLATIONS: dict[str, Translation] = {}


def translates(*kinds: str, reads_values: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        TRANSLATIONS.update(dict.fromkeys(kinds, Translation(function, reads_values)))
        return function

    return register
