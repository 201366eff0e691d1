"""Paddle's view of a tensor: axis 0 runs over rows, the LoD is a label, and ids are columns."""

import numpy as np

from lodtensor.core.graph import Variable
from lodtensor.core.shapes import has_sizes, shapes_agree
from lodtensor.core.tensor import LoDTensor, Shape
from lodtensor.jit.sizes import Dim, equal, fixed, has_example
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.sequence.lookup import EmbeddingOp
from lodtensor.ops.shape import drop_axis, insert_axis

DTYPE_NAMES = {
    **dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"])),
    20: "uint8",
    21: "int8",
}


def dtype_of(code: int | str) -> np.dtype:
    """The dtype for one of Paddle's codes, or for its NumPy name."""
    name = DTYPE_NAMES.get(code) if isinstance(code, int) else code
    if name not in DTYPE_NAMES.values():
        raise ValueError(f"the data type {code!r} is not supported. These are: {DTYPE_NAMES}.")
    return np.dtype(name)


def dims(x: LoDTensor) -> Shape:
    """The shape of the data, with None for the number of rows of a ragged tensor."""
    return (None, *x.row_shape) if x.levels else x.shape


def require_dims(slot: str, x: LoDTensor, expected: Shape, reason: str) -> None:
    if not shapes_agree(dims(x), expected):
        raise ValueError(f"{slot} has shape {show(dims(x))}, but {reason} {show(expected)}.")


def show(shape: Shape) -> str:
    return f"[{', '.join('-1' if size is None else str(size) for size in shape)}]"


def matrix_dims(slot: str, x: LoDTensor) -> tuple[Dim, Dim]:
    """The sizes of a weight matrix."""
    shape = dims(x)
    if len(shape) != 2 or not (has_sizes(shape) and all(shape)):
        raise ValueError(f"{slot} has shape {show(shape)}, but must be a dense matrix.")
    return fixed(shape[0]), fixed(shape[1])


def is_one(size: Dim | None) -> bool:
    """For a trace, this becomes a condition."""
    return size is not None and has_example(size) and equal(size, 1)


def is_column(x: LoDTensor) -> bool:
    return bool(x.row_shape) and is_one(x.row_shape[-1])


def scalars(x: LoDTensor) -> LoDTensor:
    """A column [N, 1] as [N]. Scalar rows pass as they are."""
    return drop_axis(x, -1) if is_column(x) else x


def column(x: LoDTensor) -> LoDTensor:
    return insert_axis(x, -1)


def with_lod_of(first: LoDTensor, x: LoDTensor) -> LoDTensor:
    """x under the LoD of an op's first input, whatever its own was."""
    # An op that changes nothing would still hide a recurrence from the passes.
    is_same = x.levels == first.levels and _lod_source(x) is _lod_source(first)
    return x if is_same else lod_reset(x, first)


def _lod_source(x: LoDTensor) -> LoDTensor:
    """The earliest value of a trace that is known to have the LoD of x."""
    while isinstance(x, Variable) and isinstance(x.op, RowWiseOp | RecurrentOp | EmbeddingOp):
        if not x.levels or x.operands[0].levels != x.levels:
            break
        x = x.operands[0]
    return x
