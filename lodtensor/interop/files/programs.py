"""A traced Program as JSON. Reading traces it again, so every op checks its own inputs."""

import importlib
import math

import numpy as np

from lodtensor.core.graph import record, without_symbols
from lodtensor.core.op import Op
from lodtensor.core.program import Program
from lodtensor.core.tensor import Spec
from lodtensor.interop.files.container import Json
from lodtensor.jit.plan import LIVE

# The names and attributes of these ops are part of the format.
OPS = frozenset(
    """
    AddLevelsOp AttentionLSTMOp BatchedMatMulOp
    BroadcastOp CRFDecodeOp CRFLossOp CTCAlignOp CTCLossOp CastOp CellOp
    ClassesOp ConcatOp ConstantOp CountOp DropLevelsOp EditDistanceOp ElementwiseOp EmbeddingOp
    IndexOp LabelsOp MatMulOp MergeAxesOp OffsetsOp RecurrentOp ReduceOp RepeatOp ReshapeOp
    RowConvOp SelectOp SequenceConcatOp SequenceEnumerateOp SequenceEraseOp SequenceExpandAsOp
    SequenceExpandOp SequenceLengthsOp SequenceMaskOp SequencePadOp SequencePoolOp SequenceReshapeOp
    SequenceReverseOp SequenceScatterOp SequenceSliceOp SequenceSoftmaxOp SequenceUnpadOp SplitOp
    CumsumOp CustomGradientOp MarginOp SameLoDOp TakeAlongOp TopIndicesOp
    ConvOp FrameOp InterleaveOp SequenceConvOp WindowsOp
    StopGradientOp HandOverOp MappedOp SumToOp TakeOp TransposeOp UnmergeAxesOp ZerosLikeOp
    SequenceAttentionOp SequenceCumsumOp SequencePositionsOp SearchOp
    IntegerMatMulOp NarrowOp OrderOp PutOp RequireOp
    """.split()  # noqa: SIM905
)


def _classes() -> dict[str, type[Op]]:
    importlib.import_module("lodtensor.interop.onnx")  # it has ops, and is kept out of start-up
    return {name: Op.classes[name] for name in OPS}


def describe(program: Program) -> dict[str, Json]:
    kinds = set(map(type, program.ops)) - set(_classes().values())
    if foreign := {kind.__name__ for kind in kinds}:
        raise TypeError(
            f"export: a file cannot hold {sorted(foreign)}. Export a forward pass that draws no "
            "random numbers and uses only lodtensor's functions."
        )
    inputs = [
        {"name": name, "dtype": spec.dtype.name, "levels": spec.levels}
        | {"shape": ["batch" if size == LIVE else size for size in without_symbols(spec).shape]}
        for name, spec in zip(program.inputs, program.input_specs, strict=True)
    ]
    ops = [
        {"op": type(op).__name__, "inputs": op.inputs, "outputs": op.outputs}
        | {"attributes": {name: _encoded(value) for name, value in op.attributes.items()}}
        for op in program.ops
    ]
    return {"inputs": inputs, "ops": ops, "outputs": program.outputs}


def _encoded(value: object) -> Json:
    return describe(value) if isinstance(value, Program) else value


def read(description: dict[str, Json], most_elements: int) -> Program:
    """`most_elements` bounds the part of any value's size that the file fixes."""
    if unknown := {each["op"] for each in description["ops"]} - OPS:
        raise ValueError(f"it uses the unsupported ops {sorted(unknown)}.")
    is_loaded = all(each["op"] in Op.classes for each in description["ops"])
    classes = Op.classes if is_loaded else _classes()
    ops = [
        classes[each["op"]](
            **{name: _decoded(value, most_elements) for name, value in each["attributes"].items()}
        ).wired(each["inputs"], each["outputs"])
        for each in description["ops"]
    ]
    names = [each["name"] for each in description["inputs"]]
    program = record(Program(ops, names, description["outputs"]), map(_spec, description["inputs"]))
    for spec in program.specs.values():
        sizes = [size for size in without_symbols(spec).shape if size not in (None, LIVE)]
        is_sound = all(type(size) is int and size >= 0 for size in sizes)
        if not is_sound or spec.dtype.kind not in "biuf" or math.prod(sizes) > most_elements:
            raise ValueError(f"it claims a value of {spec}, which its weights cannot explain.")
    return program


def _decoded(value: Json, most_elements: int) -> Json:
    if isinstance(value, dict):
        return read(value, most_elements)
    return tuple(_decoded(each, most_elements) for each in value) if type(value) is list else value


def _spec(description: dict[str, Json]) -> Spec:
    shape = tuple(LIVE if size == "batch" else size for size in description["shape"])
    levels = description["levels"]
    if type(levels) is not int or shape[1 : levels + 1] != (None,) * levels or levels < 0:
        raise ValueError(f"shape {shape} cannot have {levels} levels.")
    return Spec(shape, np.dtype(description["dtype"]), levels)
