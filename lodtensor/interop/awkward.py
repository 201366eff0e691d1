"""Awkward arrays: `var` is a level of the LoD, and a fixed size below it is an axis of the rows."""

from typing import Any

import numpy as np

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.arrow import with_levels
from lodtensor.interop.extras import require


def from_awkward(array: Any, levels: int | None = None) -> LoDTensor:
    """Nested lists of numbers, sharing their values if those lie in order. None is refused.

    With `levels`, lists below that many are rows and must have equal lengths.
    """
    ak = require("awkward", "awkward")
    layout, lod = array.layout if isinstance(array, ak.Array) else ak.to_layout(array), []
    while True:
        if not (layout.is_list or layout.is_numpy):
            layout = layout.to_packed()
        if layout.is_option:
            if missing := int(np.count_nonzero(layout.mask_as_bool(valid_when=False))):
                raise ValueError(f"from_awkward: {missing} entries are None. Drop or fill them.")
            layout = layout.project()
        elif layout.is_record or layout.is_union or layout.parameter("__array__"):
            raise TypeError(f"from_awkward needs lists of numbers, but got {ak.type(array)}.")
        elif layout.purelist_isregular:
            break
        else:
            layout = layout.to_ListOffsetArray64(start_at_zero=True)
            lod.append(np.asarray(layout.offsets.data))
            layout = layout.content[: lod[-1][-1]]
    is_plain = layout.is_numpy and type(layout.data) is np.ndarray
    data = layout.data if is_plain else ak.to_numpy(layout, allow_missing=False)
    return with_levels(LoDTensor(data, lod), levels, "from_awkward")


def to_awkward(x: LoDTensor) -> Any:
    """An array that shares the rows and the offsets."""
    ak = require("awkward", "awkward")
    layout = ak.contents.NumpyArray(x.data)
    for offsets in reversed(x.lod):
        layout = ak.contents.ListOffsetArray(ak.index.Index64(offsets), layout)
    return ak.Array(layout)
