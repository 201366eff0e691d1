"""Stored indices that step evenly. Exporters write windows and assignments to slices that way."""

import numpy as np
from numpy.typing import NDArray

from lodtensor.core.graph import Variable
from lodtensor.core.parameter import is_concrete
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.shapes import sizes
from lodtensor.jit.sizes import is_static
from lodtensor.ops.join import concat
from lodtensor.ops.margins import along
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import ConstantOp
from lodtensor.ops.windows import WindowsOp


def _stored(indices: LoDTensor) -> NDArray[np.int64] | None:
    """Their values if no feed can change them, and there are any."""
    values = indices._data if is_concrete(indices) else None
    if isinstance(indices, Variable) and isinstance(op := indices.op, ConstantOp):
        values = None if op.symbolic else np.full(sizes(indices), op.value)
    return None if values is None or not values.size else values.astype(np.int64)


def gathered(x: LoDTensor, indices: LoDTensor, axis: int) -> LoDTensor | None:
    """A Gather as a view, if it takes a slice or sliding windows."""
    at, size = _stored(indices), sizes(x)[axis]
    if at is None or at.ndim > 2 or not is_static([size]) or not 0 <= at.min() <= at.max() < size:
        return None
    grid = at.reshape(len(at), -1)
    first, (count, kernel) = int(grid[0, 0]), grid.shape
    stride = int(grid[1, 0]) - first if count > 1 else 1
    dilation = int(grid[0, 1]) - first if kernel > 1 else 1
    even = first + stride * np.arange(count)[:, None] + dilation * np.arange(kernel)
    if min(stride, dilation) < 1 or (grid != even).any():
        return None
    x = along(x, axis - x.ndim, first, int(grid[-1, -1]) + 1)
    if kernel == 1:
        y = along(x, axis - x.ndim, None, None, stride)
        return y if at.ndim == 1 else y[*[slice(None)] * (axis + 1), None]
    last = transpose(x, [*(each for each in range(x.ndim) if each != axis), axis])
    y = WindowsOp((kernel,), (stride,), (dilation,))(last[..., None])[..., 0]
    return transpose(y, [*range(axis), -2, -1, *range(axis, x.ndim - 1)])


def assigned(x: LoDTensor, indices: LoDTensor, updates: LoDTensor) -> LoDTensor | None:
    """A ScatterND as concatenations, if it fills a box in order."""
    if (at := _stored(indices)) is None or not is_static(shape := sizes(x)[: at.shape[-1]]):
        return None
    at = at.reshape(-1, len(shape))
    low, counts = at[0], (at[-1] - at[0] + 1).tolist()
    if min(*low, min(counts) - 1) < 0 or (at[-1] >= shape).any() or np.prod(counts) != len(at):
        return None
    if (at != low + np.indices(counts).reshape(len(shape), -1).T).any():
        return None
    return _replaced(x, updates.reshape(*counts, *sizes(x)[len(shape) :]), low.tolist(), -x.ndim)


def _replaced(x: LoDTensor, box: LoDTensor, corner: list[int], axis: int) -> LoDTensor:
    if not corner:
        return box
    start, stop = corner[0], corner[0] + sizes(box)[axis]
    before = [along(x, axis, 0, start)] if start else []
    after = [along(x, axis, stop, None)] if stop < sizes(x)[axis] else []
    middle = along(x, axis, start, stop) if before or after else x
    return concat([*before, _replaced(middle, box, corner[1:], axis + 1), *after], axis)
