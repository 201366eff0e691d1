"""Arrow list arrays: a list is a level of the LoD, and a fixed-size list is an axis of the rows."""

from typing import Any

import numpy as np

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.extras import require
from lodtensor.ops.recurrent.schedule import join


def from_arrow(array: Any, levels: int | None = None) -> LoDTensor:
    """A (chunked, sliced, nested) list array, sharing its values unless there are several chunks.

    With `levels`, lists below that many are rows and must have equal lengths. Nulls are refused.
    """
    pa = require("pyarrow", "arrow")
    if isinstance(array, pa.ChunkedArray):
        chunks = [chunk for chunk in array.chunks if len(chunk)] or [pa.array([], array.type)]
    elif isinstance(array, pa.Array):
        chunks = [array]
    else:
        raise TypeError(f"from_arrow needs one column, but got a {type(array).__name__}.")
    parts = [_from_array(pa, chunk) for chunk in chunks]
    return with_levels(join(parts) if len(parts) > 1 else parts[0], levels, "from_arrow")


def _from_array(pa: Any, array: Any) -> LoDTensor:
    lengths: list[Any] = []
    shape = [len(array)]
    while True:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        if array.null_count:
            raise ValueError(
                f"from_arrow: there are {array.null_count} nulls at depth "
                f"{len(lengths) + len(shape) - 1}. Drop or fill them first."
            )
        if pa.types.is_fixed_size_list(array.type):
            shape.append(array.type.list_size)
        elif not hasattr(array, "value_lengths"):
            break
        elif len(shape) > 1:
            raise TypeError("from_arrow: lists of varying length cannot lie in fixed-size ones.")
        else:
            lengths.append(array.value_lengths().to_numpy())
            shape = [int(lengths[-1].sum())]
        array = array.flatten()
    data = np.empty(0, np.float32) if pa.types.is_null(array.type) else array.to_numpy(False)
    data = data.reshape(shape)
    return LoDTensor.from_lengths(data, lengths) if lengths else LoDTensor(data)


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


def to_arrow(x: LoDTensor) -> Any:
    """A large-list array that shares the offsets, and the rows if they are contiguous numbers."""
    pa, data = require("pyarrow", "arrow"), np.ascontiguousarray(x.data)
    array = pa.array(data.reshape(-1))
    for axis in reversed(range(1, data.ndim)):
        kind, count = pa.list_(array.type, data.shape[axis]), int(np.prod(data.shape[:axis]))
        array = pa.Array.from_buffers(kind, count, [None], children=[array])
    for offsets in reversed(x.lod):
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array
