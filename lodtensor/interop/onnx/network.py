"""A whole ONNX graph as a Model."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor
from lodtensor.interop.mapping import Untraceable
from lodtensor.interop.model import Feeds, Model, Network, Weights, conformed, leading_to
from lodtensor.interop.onnx import ragged
from lodtensor.interop.onnx.control import CONTROLS
from lodtensor.interop.onnx.evaluation import Evaluation, check_node, deciding
from lodtensor.interop.onnx.layers import liftable
from lodtensor.interop.onnx.limits import Limit, recording
from lodtensor.interop.onnx.reading import (
    Feed,
    Graph,
    ModelReader,
    Node,
    Source,
    kind_of,
    nested_graphs,
    wires,
)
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
        nodes: Sequence[Node],
        constants: dict[str, Array],
        inputs: dict[str, Feed],
        output_axes: dict[str, tuple[str, ...]],
        fetches: tuple[str, ...],
    ) -> None:
        self.nodes, self.constants, self.inputs = nodes, constants, inputs
        self.feeds, self.fetches, self.output_axes = tuple(inputs), fetches, output_axes
        self.tables: dict[str, Parameter] = {}
        self.placements: dict[object, list[ragged.Axes]] = {}
        needed = deciding(nodes, counts=True)
        self.decisive = {name for name in needed & inputs.keys() if _is_setting(inputs[name])}

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"tables": {}}

    def feed_spec(self, name: str) -> Spec:
        dtype, shape, _ = self.inputs[name]
        if shape is None:
            raise ValueError(f"The model gives no shape for its feed {name!r}.")
        return Spec(shape, dtype)

    def checked(self, name: str, value: TensorLike, batch_axis: int | None = None) -> LoDTensor:
        x, feed = as_tensor(value), self.inputs[name]
        dtype, shape = feed.dtype, x.shape if feed.shape is None else feed.shape
        if x.levels:
            if x.levels > 1 or not shape:
                raise ValueError(
                    f"The feed {name!r} has shape {x.shape}, but a ragged feed must have one LoD "
                    f"level, for the model's (batch, time, ...). It declares {feed.shape}."
                )
            is_batchless = ragged.ragged_axes(feed, x).batch is None
            shape = None, None, *shape[1 if is_batchless else 2 :]
        shape = tuple(None if at == batch_axis else n for at, n in enumerate(shape))
        x = conformed(name, x, Spec(shape, dtype, x.levels))
        return cast(x, dtype) if np.can_cast(x.dtype, dtype) else NarrowOp(dtype.name, name)(x)

    def outputs(self, weights: Weights, feeds: Feeds, fetch: tuple[str, ...]) -> list[LoDTensor]:
        if _has_ragged(feeds):
            return ragged.Batch(self, weights, feeds, fetch).at_once()
        own = {name: self.checked(name, x) for name, x in feeds.items() if isinstance(x, LoDTensor)}
        return self.evaluate(weights, {**feeds, **own}, fetch)

    def untraced(
        self, model: Model, feeds: Feeds, fetch: tuple[str, ...], reason: Untraceable
    ) -> list[LoDTensor]:
        if not _has_ragged(feeds):
            return self.outputs(model.weights, feeds, fetch)
        batch = ragged.Batch(self, model.weights, feeds, fetch)
        return batch.singly(functools.partial(model.run, fetch=fetch), self.placements)

    def evaluate(self, weights: Weights, feeds: Feeds, fetch: tuple[str, ...]) -> list[LoDTensor]:
        tensors = {name: x for name, x in feeds.items() if isinstance(x, LoDTensor)}
        if not all(has_example(size) for x in tensors.values() for size in sizes(x)):
            raise TypeError(
                "An ONNX model needs the shapes of its dense feeds. To export it, give it ragged "
                "ones, or use as_layer. In a compiled function, give sequence_pad a length."
            )
        nodes, needed = leading_to(fetch, self.nodes, wires)
        if unknown := needed.difference(weights, feeds, self.constants):
            raise ValueError(
                f"The model has no variables {sorted(unknown)}. Its outputs are {self.fetches}."
            )
        with recording(None):
            given = {n: self.checked(n, x).data for n, x in feeds.items() if n not in tensors}
        # At most, each element of the feeds meets each weight, or each other element.
        fed = _elements(tensors.values())
        limit = Limit(most(fed, 1) * most(fed, _elements(weights.values())))
        known, values = self.constants | given, {**weights, **tensors}
        evaluation = Evaluation(known, values, limit, self.tables, deciding(nodes))
        evaluation.run(nodes)
        limit.impose()
        return [evaluation.tensor(name) for name in fetch]


def _is_setting(feed: Feed) -> bool:
    """Whether a feed is declared so small that it may well take only a few values."""
    shape = feed.shape or ()
    return len(shape) < 2 and None not in shape and (feed.dtype.kind != "f" or shape in ((), (1,)))


def _has_ragged(feeds: Feeds) -> bool:
    return any(isinstance(x, LoDTensor) and x.levels for x in feeds.values())


def _elements(tensors: Iterable[LoDTensor]) -> Dim:
    return sum(product(sizes(each)) for each in tensors)


def _check_wiring(nodes: Iterable[Node], given: Iterable[str], wanted: Iterable[str]) -> None:
    written = set(given)
    for node in nodes:
        inputs, outputs = wires(node)
        if missing := set(inputs) - written:
            raise ValueError(f"The {node} reads {missing}, which nothing before it provides.")
        if not written.isdisjoint(outputs) or len(set(outputs)) != len(outputs):
            raise ValueError(f"The {node} writes {outputs}, but a variable is written only once.")
        check_node(node)
        for graph in node.graphs:
            _check_wiring(graph.nodes, [*graph.inputs, *graph.captured], graph.outputs)
        written.update(outputs)
    if missing := set(wanted) - written:
        raise ValueError(f"Nothing in the model provides its outputs {missing}.")


def _is_weight(value: Array) -> bool:
    return value.dtype.kind == "f" and value.ndim > 0


def _sharing_weights(node: Node, weights: dict[str, Parameter]) -> Node:
    """The node with the real arrays that its graphs store moved into `weights`."""

    def inner(own: Node, is_needed: bool) -> Node:
        value = own.attributes.get("value") if own.kind == "Constant" else None
        if value is None or is_needed or not _is_weight(value):
            return _sharing_weights(own, weights)
        name = f"{node.name}/{own.outputs[0]}"
        while name in weights:
            name += "'"
        weights[name] = Parameter(value)
        return own._replace(kind="Identity", inputs=(name,), attributes={})

    attributes = dict(node.attributes)
    for key, graph in attributes.items():
        if isinstance(graph, Graph):
            needed = deciding(graph.nodes)
            nodes = (inner(each, not needed.isdisjoint(each.outputs)) for each in graph.nodes)
            attributes[key] = graph._replace(nodes=tuple(nodes))
    return node._replace(attributes=attributes)


def load(source: Source) -> Model:
    """Open an ONNX model, from a path or a `ModelProto`.

    Its real initializers, scalars aside, become the weights. Ops that are not supported are all
    listed in one error.
    """
    reader = ModelReader(source)
    graph = reader.graph
    kinds = {kind_of(node) for graphs in nested_graphs(graph) for node in graphs[-1].node}
    if unsupported := sorted(kinds - TRANSLATIONS.keys() - CONTROLS.keys()):
        calls = " or ".join(f"lt.nn.{name}.from_onnx" for name in liftable(source))
        advice = f" To lift out a recurrent node alone, use {calls}." if calls else ""
        raise ValueError(f"The model has unsupported ONNX ops: {', '.join(unsupported)}.{advice}")
    stored = {tensor.name: reader.array(tensor) for tensor in graph.initializer}
    if len(stored) != len(graph.initializer) or graph.sparse_initializer:
        raise ValueError("The model's initializers must be dense, and have different names.")
    weights = {name: Parameter.owning(v) for name, v in stored.items() if _is_weight(v)}
    nodes = [_sharing_weights(reader.node(node), weights) for node in graph.node]
    feeds = {each.name: reader.feed(each) for each in graph.input if each.name not in stored}
    fetches = tuple(each.name for each in graph.output)
    _check_wiring(nodes, [*stored, *weights, *feeds], fetches)
    constants = {name: value for name, value in stored.items() if name not in weights}
    axes = {y.name: tuple(n.dim_param for n in y.type.tensor_type.shape.dim) for y in graph.output}
    return Model(OnnxNetwork(nodes, constants, feeds, axes, fetches), weights)
