"""Arrow list arrays: a list is a level of the LoD, and a fixed-size list is an axis of the rows."""

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from lodtensor.core.lod import Offsets, lengths_of
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.extras import require
from lodtensor.jit.arrays import Array
from lodtensor.ops.recurrent.schedule import join

ArrowArray: TypeAlias = Any


def from_arrow(array: ArrowArray, levels: int | None = None) -> LoDTensor:
    """A (chunked, sliced, nested) list array, sharing its values unless there are several chunks.

    With `levels`, lists below that many are rows and must have equal lengths. Nulls are refused.
    A `fixed_shape_tensor` gives rows of its logical shape. Encoded values are decoded.
    """
    pa = require("pyarrow", "arrow")
    if isinstance(array, pa.ChunkedArray):
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.nulls(0, array.type)]
    elif isinstance(array, pa.Array):
        chunks = [array]
    else:
        raise TypeError(f"from_arrow needs one column, but got a {type(array).__name__}.")
    parts = [_from_array(pa, chunk) for chunk in chunks]
    return with_levels(join(parts) if len(parts) > 1 else parts[0], levels, "from_arrow")


def _decoded(pa: ModuleType, array: ArrowArray) -> ArrowArray:
    """The values that an encoding stands for. Its own count of nulls leaves theirs out."""
    if pa.types.is_dictionary(array.type):
        return _decoded(pa, array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        places = np.arange(array.offset, array.offset + len(array))
        runs = array.run_ends.to_numpy().searchsorted(places, "right")
        return _decoded(pa, array.values).take(runs)
    if isinstance(array, pa.ExtensionArray) and not isinstance(array, pa.FixedShapeTensorArray):
        return _decoded(pa, array.storage)
    return array


def _from_array(pa: ModuleType, array: ArrowArray) -> LoDTensor:
    lengths: list[Offsets] = []
    shape, order, depth = [len(array)], [0], 0  # the axes as stored, and as they are meant
    while True:
        array = _decoded(pa, array)
        if array.null_count:
            raise ValueError(
                f"from_arrow: there are {array.null_count} nulls at depth {depth}. "
                "Drop or fill them first."
            )
        if isinstance(array, pa.FixedShapeTensorArray):
            axes = array.type.permutation or range(len(array.type.shape))
            order += [len(shape) + axis for axis in axes]
            shape += array.type.shape
            array = array.storage
        elif pa.types.is_fixed_size_list(array.type):
            order.append(len(shape))
            shape.append(array.type.list_size)
        elif not hasattr(array, "value_lengths") or pa.types.is_map(array.type):
            break
        elif len(shape) > 1:
            raise TypeError("from_arrow: lists of varying length cannot lie in fixed-size ones.")
        else:
            lengths.append(_lengths(pa, array))
        array, depth = array.flatten(), depth + 1
        shape = shape if shape[1:] else [len(array)]
    data = _numbers(pa, array).reshape(shape).transpose(order)
    return LoDTensor.from_lengths(data, lengths) if lengths else LoDTensor(data)


def _lengths(pa: ModuleType, array: ArrowArray) -> Offsets:
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        return np.asarray(array.sizes.to_numpy())
    return lengths_of(array.offsets.to_numpy()) if len(array) else np.empty(0, np.int64)


def _numbers(pa: ModuleType, array: ArrowArray) -> Array:
    kind, types = array.type, pa.types
    if types.is_null(kind):
        return np.empty(0, np.float32)
    if not (types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind)):
        raise TypeError(f"from_arrow needs real numbers or booleans, but the values are {kind}.")
    return np.asarray(array.to_numpy(False))


def with_levels(x: LoDTensor, levels: int | None, who: str) -> LoDTensor:
    """x with `levels` levels: surplus ones become axes of its rows, or else axes become levels."""
    while levels is not None and x.levels < levels and (x.data.ndim > 1 or not len(x.data)):
        count, length, *row = (*x.data.shape, 0) if x.data.ndim == 1 else x.data.shape
        x = LoDTensor(x.data.reshape(count * length, *row), [*x.lod, np.arange(count + 1) * length])
    if levels is not None and not 0 <= levels <= x.levels:
        raise ValueError(f"{who}: levels is {levels}, but the data has {x.levels} levels of lists.")
    while levels is not None and x.levels > levels:
        widths = np.unique(x.lengths())
        if len(widths) > 1:
            raise ValueError(f"{who}: rows must have one width, but have {widths[:4].tolist()}.")
        shape = len(x.lengths()), int(widths.sum()), *x.data.shape[1:]
        x = LoDTensor(x.data.reshape(shape), x.lod[:-1])
    return x


def to_arrow(x: LoDTensor) -> ArrowArray:
    """A large-list array that shares the offsets, and the rows if they are contiguous numbers."""
    pa, data = require("pyarrow", "arrow"), np.ascontiguousarray(x.data)
    array = pa.array(data.reshape(-1))
    for axis in reversed(range(1, data.ndim)):
        kind, count = pa.list_(array.type, data.shape[axis]), int(np.prod(data.shape[:axis]))
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    for offsets in reversed(x.lod):
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array
