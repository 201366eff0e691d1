"""Lifting one recurrent node out of a model, as a layer."""

from __future__ import annotations

import contextlib

from lodtensor import nn
from lodtensor.core.forms import Tree
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.interop.onnx.evaluation import Evaluation, blaming, check_node
from lodtensor.interop.onnx.known import in_numbers
from lodtensor.interop.onnx.limits import Limit
from lodtensor.interop.onnx.reading import (
    ModelReader,
    Node,
    Proto,
    Source,
    kind_of,
    name_of,
    nested_graphs,
)
from lodtensor.interop.onnx.recurrent import RecurrentAttributes
from lodtensor.interop.onnx.table import TRANSLATIONS
from lodtensor.jit.arrays import Array
from lodtensor.nn.stack import RecurrentLayer

NODE_KINDS = {nn.LSTM: "LSTM", nn.PeepholeLSTM: "LSTM", nn.GRU: "GRU", nn.RNN: "RNN"}
NONLINEARITIES = {("Tanh",): "tanh", ("Relu",): "relu", ("Sigmoid",): "sigmoid"}


class Stored:
    """The values that follow from a file alone, as seen from the innermost of nested graphs."""

    def __init__(self, reader: ModelReader, graphs: tuple[Proto, ...]) -> None:
        self.reader = reader
        self.tensors = {each.name: each for graph in graphs for each in graph.initializer}
        self.nodes = [node for graph in graphs for node in graph.node]

    def get(self, name: str) -> Array | None:
        needed, protos = {name}, []
        for proto in reversed(self.nodes):
            if not needed.isdisjoint(proto.output):
                needed = needed.difference(proto.output).union(filter(None, proto.input))
                protos.append(proto)
        if needed - self.tensors.keys() or any(kind_of(p) not in TRANSLATIONS for p in protos):
            return None
        known = {each: self.reader.array(self.tensors[each]) for each in needed}
        limit = Limit(sum(each.size for each in known.values()))
        evaluation = Evaluation(known, {}, limit, {}, set())
        for node in map(self.reader.node, reversed(protos)):
            check_node(node)
            evaluation.run([node])
        return in_numbers(evaluation.known[name])

    def weight(self, name: str) -> LoDTensor:
        if (value := self.get(name)) is None:
            raise ValueError(f"{name!r} is not stored, nor made of stored values by supported ops.")
        return wrap(value)


def _find(reader: ModelReader, kind: str, choice: str | int | None) -> tuple[Node, Stored]:
    found = [
        (node, graphs)
        for graphs in nested_graphs(reader.graph)
        for node in graphs[-1].node
        if kind_of(node) == kind
    ]
    names = [name_of(node) for node, _ in found]
    chosen = [each for at, each in enumerate(found) if choice in (None, at, names[at])]
    if len(chosen) != 1:
        raise ValueError(
            f"from_onnx: node={choice!r} matches {len(chosen)} of the model's {kind} nodes, which "
            f"are {names}. Pass the name or the position of one."
        )
    return reader.node(chosen[0][0]), Stored(reader, chosen[0][1])


def _options(kind: str, spec: RecurrentAttributes) -> dict[str, Tree]:
    """The layer's arguments, if it can express the node."""
    options: dict[str, Tree] = {"batch_first": spec.batch_first}
    used = {each for direction in spec.activations for each in direction}
    usual = [(name,) for name in spec.kind.activations]
    is_expressed = all(direction == usual for direction in spec.activations)
    if kind == "RNN" and len(used) == 1 and used <= NONLINEARITIES.keys():
        options["nonlinearity"], is_expressed = NONLINEARITIES[used.pop()], True
    if kind == "GRU":
        options["reset_after"] = spec.linear_before_reset
    beyond = {
        "activations": not is_expressed,
        "clip": spec.clip is not None,
        "direction": spec.reverses == [True],
        "input_forget": spec.input_forget,
    }
    if refused := [name for name, is_beyond in beyond.items() if is_beyond]:
        raise ValueError(f"a layer cannot express its {', '.join(refused)}. Use lt.load_model.")
    return options


def layer_from_onnx(
    layer: type[RecurrentLayer], source: Source, choice: str | int | None = None
) -> RecurrentLayer:
    """A layer of the given class, with the weights and options of one node of a model."""
    base = next((each for each in layer.__mro__ if each in NODE_KINDS), None)
    if base is None or getattr(layer, "cell", None) is not getattr(base, "cell", None):
        raise TypeError(f"ONNX has no node for {layer.__name__}; it has LSTM, GRU and RNN.")
    node, stored = _find(ModelReader(source), NODE_KINDS[base], choice)
    _, w, r, bias, _, h, c, peepholes = (*node.inputs, *[""] * 8)[:8]
    with blaming(node):
        spec = RecurrentAttributes(node.kind, **node.attributes)
        options = _options(node.kind, spec)
        if bool(peepholes) != (base is nn.PeepholeLSTM):
            fit = "has peepholes; use PeepholeLSTM" if peepholes else "has no peepholes; use LSTM"
            raise ValueError(f"it {fit}.from_onnx.")
        for name in filter(None, (h, c)):
            if (start := stored.get(name)) is not None and start.any():
                raise ValueError(f"a layer cannot keep its start {name!r}. Use lt.load_model.")
        optional = [stored.weight(name) if name else None for name in (bias, peepholes)]
        directions = spec.weights(stored.weight(w), stored.weight(r), *optional)
    suffixes = zip(("_l0", "_l0_reverse"), directions, strict=False)
    state = {name + suffix: value for suffix, own in suffixes for name, value in own.items()}
    return layer.from_state_dict(state, **options)


def liftable(source: Source) -> list[str]:
    """The names of the layers whose `from_onnx` takes some node of a model."""
    graphs = nested_graphs(ModelReader(source).graph)
    kinds = [kind_of(node) for each in graphs for node in each[-1].node]
    found = []
    for layer, kind in NODE_KINDS.items():
        for at in range(kinds.count(kind)):
            with contextlib.suppress(ValueError):
                layer_from_onnx(layer, source, at)
                found.append(layer.__name__)
                break
    return found
