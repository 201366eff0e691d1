"""A whole ONNX graph as a Model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor
from lodtensor.interop.model import Model, Network, conformed, leading_to
from lodtensor.interop.onnx.evaluation import Evaluation, check_node, gives_known
from lodtensor.interop.onnx.layers import liftable
from lodtensor.interop.onnx.reading import Feed, Node, Reader, kind_of, nested_graphs
from lodtensor.interop.onnx.shapes import sizes
from lodtensor.interop.onnx.table import TRANSLATIONS
from lodtensor.jit.arrays import Array, planner_of
from lodtensor.jit.sizes import Dim, has_example, most, product
from lodtensor.ops.values import CastOp, cast


class NarrowOp(CastOp):
    """A feed's integers in a narrower dtype. None may wrap around, as an id could into range."""

    feed: str

    def compute(self, x: Array) -> Array:
        narrow = super().compute(x)
        fits = (narrow.astype(x.dtype) == x) & ((narrow < 0) == (x < 0))
        if planner := planner_of(x):
            planner.require(fits)
        elif not fits.all():
            raise ValueError(
                f"The feed {self.feed!r} must fit {self.to}, but runs from {x.min()} to {x.max()}."
            )
        return narrow


class OnnxNetwork(Network):
    def __init__(
        self,
        nodes: list[Node],
        constants: dict[str, Array],
        inputs: dict[str, Feed],
        fetches: tuple[str, ...],
    ) -> None:
        self.nodes, self.constants, self.inputs = nodes, constants, inputs
        self.feeds, self.fetches = tuple(inputs), fetches
        self.tables: dict[str, Parameter] = {}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"tables": {}}

    def feed_spec(self, name: str) -> Spec:
        dtype, shape = self.inputs[name]
        if shape is None:
            raise ValueError(f"The model gives no shape for its feed {name!r}.")
        return Spec(shape, dtype)

    def checked(self, name: str, value: Any) -> LoDTensor:
        x, (dtype, shape) = as_tensor(value), self.inputs[name]
        if x.levels:
            raise ValueError(
                f"The feed {name!r} is ragged, but an ONNX graph takes padded arrays and lengths. "
                "Use .to_padded() and .lengths()."
            )
        x = conformed(name, x, Spec(x.shape if shape is None else shape, dtype))
        return cast(x, dtype) if np.can_cast(x.dtype, dtype) else NarrowOp(dtype.name, name)(x)

    def evaluate(
        self, weights: dict[str, LoDTensor], feeds: dict[str, LoDTensor], fetch: tuple[str, ...]
    ) -> list[LoDTensor]:
        if not all(has_example(size) for x in feeds.values() for size in sizes(x)):
            raise TypeError(
                "An ONNX model needs the shapes of its feeds, so it cannot be exported, nor take "
                "a size that depends on data. In a compiled function, give sequence_pad a length."
            )
        nodes, needed = leading_to(fetch, self.nodes, _wires)
        if unknown := needed.difference(weights, feeds, self.constants):
            raise ValueError(
                f"The model has no variables {sorted(unknown)}. Its outputs are {self.fetches}."
            )
        # At most, each element of the feeds meets each weight, or each other element.
        fed = _elements(feeds.values())
        limit = most(fed, 1) * most(fed, _elements(weights.values()))
        evaluation = Evaluation(self.constants, weights | feeds, limit, self.tables)
        evaluation.run(nodes)
        return [evaluation.tensor(name) for name in fetch]


def _wires(node: Node) -> tuple[list[str], list[str]]:
    """What a node reads and writes. An empty name stands for an absent input or output."""
    return list(filter(None, node.inputs)), list(filter(None, node.outputs))


def _elements(tensors: Iterable[LoDTensor]) -> Dim:
    return sum(product(sizes(each)) for each in tensors)


def _check_wiring(network: OnnxNetwork, weights: Iterable[str]) -> None:
    known = set(network.constants)
    written = {*known, *weights, *network.feeds}
    for node in network.nodes:
        inputs, outputs = _wires(node)
        if missing := set(inputs) - written:
            raise ValueError(f"The {node} reads {missing}, which nothing before it provides.")
        if not written.isdisjoint(outputs) or len(set(outputs)) != len(outputs):
            raise ValueError(f"The {node} writes {outputs}, but a variable is written only once.")
        check_node(node, known)
        known.update(outputs if gives_known(node, known) else ())
        written.update(outputs)
    if missing := set(network.fetches) - written:
        raise ValueError(f"Nothing in the model provides its outputs {missing}.")


def load(source: Any) -> Model:
    """Open an ONNX model, from a path or a `ModelProto`.

    Its real initializers, scalars aside, become the weights. Ops that are not supported are all
    listed in one error.
    """
    reader = Reader(source)
    graph = reader.graph
    kinds = {kind_of(node) for graphs in nested_graphs(graph) for node in graphs[-1].node}
    if unsupported := sorted(kinds - TRANSLATIONS.keys()):
        calls = " or ".join(f"lt.nn.{name}.from_onnx" for name in liftable(source))
        advice = f" To lift out a recurrent node alone, use {calls}." if calls else ""
        raise ValueError(f"The model has unsupported ONNX ops: {', '.join(unsupported)}.{advice}")
    stored = {tensor.name: reader.array(tensor) for tensor in graph.initializer}
    if len(stored) != len(graph.initializer) or graph.sparse_initializer:
        raise ValueError("The model's initializers must be dense, and have different names.")
    weights = {
        name: Parameter.owning(v) for name, v in stored.items() if v.dtype.kind == "f" and v.ndim
    }
    network = OnnxNetwork(
        [reader.node(node) for node in graph.node],
        {name: value for name, value in stored.items() if name not in weights},
        {each.name: reader.feed(each) for each in graph.input if each.name not in stored},
        tuple(each.name for each in graph.output),
    )
    _check_wiring(network, weights)
    return Model(network, weights)
