"""The rules that sequence ops share. The `require_` ones need only shapes, and suit a trace."""

import operator

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.lod import LoD
from lodtensor.core.tensor import LoDTensor, Shape, Spec, TensorLike, as_tensor
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.planned import Planned
from lodtensor.jit.scans import longest as longest
from lodtensor.jit.sizes import Size
from lodtensor.ops.values import FLOAT32, FLOAT64, as_floats, constant

INT64, UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def as_float(x: TensorLike) -> LoDTensor:
    x = as_tensor(x)
    return x if x.dtype is FLOAT32 or x.dtype is FLOAT64 else as_floats(x)[0]


def as_float_pair(a: TensorLike, b: TensorLike) -> list[LoDTensor]:
    a, b = as_tensor(a), as_tensor(b)
    is_ready = a.dtype is b.dtype and (a.dtype is FLOAT32 or a.dtype is FLOAT64)
    return [a, b] if is_ready else as_floats(a, b)


def as_counts(value: TensorLike) -> LoDTensor:
    """Integers as a tensor. A single one becomes a constant, which a trace need not capture."""
    return constant(value, INT64) if type(value) is int or type(value) is Size else as_tensor(value)


def as_number(value: object, who: str, name: str) -> float:
    """A Python number, as an op's attributes must be."""
    if type(value) is int or type(value) is float:
        return value
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        raise TypeError(f"{who}: {name} must be one number, but is a {type(value).__name__}.")
    return value


def require_ragged(x: LoDTensor, who: str, name: str = "x") -> int:
    """The number of levels, which must not be zero."""
    if not (levels := x.levels):
        raise ValueError(
            f"{who}: {name} is dense, with shape {x.shape}, but must hold sequences. "
            "Build it with LoDTensor.from_sequences or LoDTensor.from_lengths."
        )
    return levels


def require_level(x: LoDTensor, level: int, who: str, name: str) -> int:
    """A level of x, counted from the outermost."""
    levels = require_ragged(x, who, name)
    if not -levels <= operator.index(level) < levels:
        raise ValueError(
            f"{who}: level is {level}, but {name} has only the levels 0 to {levels - 1}."
        )
    return level % levels


def require_ids(ids: LoDTensor, who: str, name: str) -> np.dtype:
    """Their integer dtype. Where there are none, as in an all-empty batch, any dtype will do."""
    if ids.dtype.kind in "iu":
        return ids.dtype
    if ids.trace is None and ids.data.size:
        raise TypeError(
            f"{who}: {name} has dtype {ids.dtype}, but must be integers. Use .astype(np.int64)."
        )
    return INT64


def require_tokens(ids: LoDTensor, who: str, name: str) -> np.dtype:
    """Like `require_ids`, for sequences with one id in each row."""
    require_ragged(ids, who, name)
    if ids.row_shape:
        raise ValueError(
            f"{who}: {name} has rows of shape {ids.row_shape}, but needs one id in each row. "
            "For a column, use .reshape(())."
        )
    return require_ids(ids, who, name)


def require_counts(counts: LoDTensor, who: str, name: str) -> None:
    require_ids(counts, who, name)
    if counts.row_shape:
        raise ValueError(
            f"{who}: {name} has shape {counts.shape}, but needs one integer for each sequence."
        )


def require_holds(dtype: np.dtype, value: float, who: str) -> None:
    """Refuse a pad value that an integer dtype would change."""
    if value and dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= value <= high or value != int(value):
            raise ValueError(
                f"{who}: pad_value is {value}, which {dtype} cannot hold. "
                "Choose another, or convert x with .astype."
            )


def per_sequence(x: LoDTensor, row_shape: Shape, dtype: np.dtype) -> Spec:
    """The spec of one row for each innermost sequence of x, under its outer levels."""
    levels = x.levels
    return Spec(x.shape[:levels] + row_shape, dtype, levels - 1)


def per_row(x: LoDTensor, row_shape: Shape, dtype: np.dtype) -> Spec:
    """The spec of other rows under the LoD of x."""
    levels = x.levels
    return Spec(x.shape[: levels + 1] + row_shape, dtype, levels)


def as_int64(ids: LoDTensor, who: str, name: str) -> Array:
    """The ids as a flat array. A trace lets any dtype through, so it is checked again here."""
    data = ids.data
    if data.dtype is INT64 and data.ndim == 1:
        return data
    if data.dtype.kind not in "iu" and (planner := arrays.planner_of(data)):
        planner.check(data.size)
    else:
        require_ids(ids, who, name)
    return data.ravel().astype(INT64, copy=False)


def checked_ids(ids: LoDTensor, limit: int, who: str, name: str, reason: str) -> Array:
    """The ids as a flat int64 array, if all are below `limit` and none is negative."""
    flat = as_int64(ids, who, name)
    if type(flat) is Planned:
        flat.planner.require((flat >= 0) & (flat <= limit - 1))
    # Read as unsigned, a negative id is larger than any other.
    elif flat.size and not 0 <= int(flat[at := flat.view(UINT64).argmax()]) < limit:
        raise IndexError(
            f"{who}: {name} holds {int(ids.data.ravel()[at])} at position {int(at)}, but must "
            f"be in [0, {limit}), because {reason}."
        )
    return flat


def check_one_each(x: LoDTensor, lod: LoD, who: str, name: str, other: str) -> None:
    """x needs a row for each innermost sequence of a LoD, and its outer levels or none."""
    if not arrays.are_equal(x.data, x.data.shape[0], lod[-1].size - 1):
        raise ValueError(
            f"{who}: {name} has {len(x.data)} rows, but needs one for each of the "
            f"{len(lod[-1]) - 1} sequences of {other}."
        )
    if x.levels:
        lods.require_same(x.lod, lod[:-1], f"{who}: {name} and the outer levels of {other}")


def check_paired(a: LoD, b: LoD, who: str, first: str, second: str) -> None:
    """Two LoDs may differ only in the lengths of their innermost sequences."""
    if not arrays.are_equal(a[-1], a[-1].size, b[-1].size):
        raise ValueError(
            f"{who}: {first} has {len(a[-1]) - 1} sequences and {second} has {len(b[-1]) - 1}, "
            "but they must pair up one to one."
        )
    if len(a) > 1 or len(b) > 1:
        lods.require_same(a[:-1], b[:-1], f"{who}: the outer levels of {first} and {second}")
