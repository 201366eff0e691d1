"""From an untrusted file to plain arrays and nodes. Nothing else sees the `onnx` library."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lodtensor.core.tensor import Shape
from lodtensor.interop.extras import require
from lodtensor.interop.locations import permitted
from lodtensor.jit.arrays import Array

OLDEST_OPSET = 7  # before it, broadcasting followed other rules
DTYPES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64"},
    **{9: "bool", 11: "float64", 12: "uint32", 13: "uint64"},
    **{10: "float32", 16: "float32"},  # float16 and bfloat16 are widened
}
FLOAT16, BFLOAT16 = 10, 16

Proto: TypeAlias = Any  # one of the onnx package's messages
Attribute: TypeAlias = Any  # of the type that the op's schema gives it
Source: TypeAlias = str | os.PathLike[str] | Proto  # a path or a ModelProto


class Node(NamedTuple):
    """An absent input or output has the name ""."""

    kind: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Attribute]
    opset: int

    def __str__(self) -> str:
        return f"{self.kind} node {self.name!r}"

    @property
    def graphs(self) -> list[Graph]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)]


def wires(node: Node) -> tuple[list[str], list[str]]:
    """What a node reads, itself or in its graphs, and what it writes."""
    captured = [name for graph in node.graphs for name in graph.captured]
    return [*filter(None, node.inputs), *captured], list(filter(None, node.outputs))


class Graph(NamedTuple):
    """A branch or the body of a loop. Its initializers are Constant nodes."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    declared: tuple[Feed, ...]  # the types of its outputs

    @property
    def captured(self) -> list[str]:
        """The variables that it reads from the graphs around it."""
        reads, written = dict.fromkeys(self.outputs), set(self.inputs)
        for inputs, outputs in map(wires, self.nodes):
            reads.update(dict.fromkeys(inputs))
            written.update(outputs)
        return [name for name in reads if name not in written]


class Feed(NamedTuple):
    """An input's dtype, and its shape if the file gives one, with None for a size that may vary."""

    dtype: np.dtype
    shape: Shape | None
    names: tuple[str, ...] = ()  # of its axes


def dtype_of(code: int, who: str) -> np.dtype:
    if code not in DTYPES:
        raise ValueError(
            f"{who} has ONNX element type {code}, but must be bool, an integer of 8 bits or more, "
            "or a float of 16 bits or more."
        )
    return np.dtype(DTYPES[code])


def kind_of(node: Proto) -> str:
    """A node's op type, with its domain unless that is the standard one."""
    return str(node.op_type) if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def name_of(node: Proto) -> str:
    """A node's name, or else that of its first output."""
    return str(node.name or next(filter(None, node.output), ""))


def nested_graphs(graph: Proto, outer: tuple[Proto, ...] = ()) -> Iterator[tuple[Proto, ...]]:
    """The graph and each graph inside it, every one after those that enclose it."""
    yield *outer, graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from nested_graphs(inner, (*outer, graph))


class ModelReader:
    """A model, from a path or a `ModelProto`."""

    def __init__(self, source: Source) -> None:
        self.onnx = require("onnx", "onnx")
        self.path: Path | None = None
        if isinstance(source, self.onnx.ModelProto):
            model = source
        else:
            self.path = Path(os.fsdecode(source))
            model = self.parse(self.path)
        versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
        if not (versions and model.graph.output):
            raise ValueError("The ONNX model has no outputs or no opset. Is the file truncated?")
        self.graph, self.opset = model.graph, versions[0]
        newest = self.onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= self.opset <= newest:
            raise ValueError(
                f"The ONNX model has opset {self.opset}, but must have {OLDEST_OPSET} to {newest}. "
                "Convert it with onnx.version_converter, or upgrade the onnx package."
            )
        self.context = self.onnx.checker.C.CheckerContext()
        self.context.ir_version = self.onnx.IR_VERSION
        self.context.opset_imports = {"": self.opset, "ai.onnx": self.opset}

    def parse(self, path: Path) -> Proto:
        try:
            return self.onnx.ModelProto.FromString(path.read_bytes())
        except require("google.protobuf.message", "onnx").DecodeError as error:
            raise ValueError(f"{path} is truncated or is no ONNX model: {error}") from error

    def node(self, proto: Proto) -> Node:
        """A node that fits its op's schema."""
        names = tuple(proto.input), tuple(proto.output)
        node = Node(kind_of(proto), name_of(proto), *names, {}, self.opset)
        # The checker would look for external data, so it gets empty tensors.
        bare = self.onnx.NodeProto()
        bare.CopyFrom(proto)
        for attribute in bare.attribute:
            if attribute.HasField("t"):
                attribute.t.CopyFrom(self.onnx.TensorProto(data_type=1, dims=[0]))
            if attribute.HasField("g"):
                attribute.g.CopyFrom(self.onnx.GraphProto(name="checked apart"))
        try:
            self.onnx.checker.check_node(bare, self.context)
        except (self.onnx.checker.ValidationError, UnicodeDecodeError) as error:
            raise ValueError(f"The {node} is malformed: {error}") from error
        return node._replace(attributes={a.name: self.attribute(a, node) for a in proto.attribute})

    def attribute(self, proto: Proto, node: Node) -> Attribute:
        value = self.onnx.helper.get_attribute_value(proto)
        if isinstance(value, self.onnx.TensorProto):
            return self.array(value)
        if isinstance(value, self.onnx.GraphProto):
            return self.subgraph(value)
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, int | float | bytes) for item in items):
            raise ValueError(f"The attribute {proto.name!r} of the {node} is not supported.")
        items = [v.decode(errors="replace") if isinstance(v, bytes) else v for v in items]
        return items if isinstance(value, list) else items[0]

    def subgraph(self, proto: Proto) -> Graph:
        stored = [
            Node("Constant", each.name, (), (each.name,), {"value": self.array(each)}, self.opset)
            for each in proto.initializer
        ]
        return Graph(
            (*stored, *map(self.node, proto.node)),
            tuple(each.name for each in proto.input),
            tuple(each.name for each in proto.output),
            tuple(
                self.feed(y) if y.type.tensor_type.elem_type else Feed(np.dtype(np.float32), None)
                for y in proto.output
            ),
        )

    def feed(self, proto: Proto) -> Feed:
        tensor = proto.type.tensor_type
        sizes = tuple(
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
            for axis in tensor.shape.dim
        )
        dtype = dtype_of(tensor.elem_type, f"The input {proto.name!r}")
        names = tuple(str(axis.dim_param) for axis in tensor.shape.dim)
        return Feed(dtype, sizes if tensor.HasField("shape") else None, names)

    def array(self, proto: Proto) -> Array:
        who, shape = f"The tensor {proto.name!r}", tuple(proto.dims)
        dtype, count = dtype_of(proto.data_type, who), math.prod(shape)
        dtype = np.dtype(np.uint16) if proto.data_type in (FLOAT16, BFLOAT16) else dtype
        if min(shape, default=0) < 0 or proto.HasField("segment"):
            raise ValueError(f"{who} has the negative shape {shape}, or is stored in segments.")
        if proto.data_location == self.onnx.TensorProto.EXTERNAL:
            raw = self.external(proto, count * dtype.itemsize, who)
        elif proto.HasField("raw_data"):
            raw = proto.raw_data
        else:
            field = self.onnx.helper.tensor_dtype_to_field(proto.data_type)
            values = np.array(getattr(proto, field), np.uint64 if field == "uint64_data" else None)
            raw = values.astype(dtype.newbyteorder("<")).tobytes()
        if len(raw) != count * dtype.itemsize:
            raise ValueError(
                f"{who} claims to be {dtype} of shape {shape}, but holds {len(raw)} bytes."
            )
        stored = np.uint8 if dtype.kind == "b" else dtype.newbyteorder("<")
        array = np.frombuffer(raw, stored).reshape(shape).astype(dtype)
        if proto.data_type == BFLOAT16:  # the upper half of a float32
            return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return array.view(np.float16).astype(np.float32) if proto.data_type == FLOAT16 else array

    def external(self, proto: Proto, size: int, who: str) -> bytes:
        entries = {entry.key: str(entry.value) for entry in proto.external_data}
        location = entries.get("location", "")
        if self.path is None:
            raise ValueError(f"{who} is stored in {location!r}. Pass the model's path instead.")
        if (path := permitted(self.path, location)) is None or not os.path.isfile(path):
            raise ValueError(
                f"{who} is stored in {location!r}, which is no file inside the model's folder. If "
                "it is a link that you trust, put a copy of the file in its place."
            )
        offset, length = entries.get("offset", "0"), entries.get("length", str(size))
        available = path.stat().st_size
        if not offset.isdecimal() or length != str(size) or int(offset) + size > available:
            raise ValueError(
                f"{who} needs {size} bytes, and claims {length} from offset {offset} of "
                f"{location!r}, which has {available}."
            )
        with path.open("rb") as file:
            file.seek(int(offset))
            return file.read(size)
