"""Translations of the nodes that pick, place and sort values by index."""

import math
from typing import Any

import numpy as np

from lodtensor.core.tensor import LoDTensor, Shape
from lodtensor.interop.onnx.shapes import axis_of, count_up, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.jit.arrays import Array
from lodtensor.ops.elementwise import where
from lodtensor.ops.index import TakeOp, indices_into
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.sequence import embedding
from lodtensor.ops.values import constant, zeros_like


class FromStartOp(RowWiseOp):
    """Indices that count from the start. Those out of range stay so, for their user to refuse."""

    size: int

    def dtype(self, indices: LoDTensor) -> np.dtype[Any]:
        return np.dtype(np.int64)

    def compute(self, indices: Array) -> Array:
        at = indices.astype(np.int64, copy=False)
        return np.where((at < 0) & (at >= -self.size), at + self.size, at)


class OrderOp(RowWiseOp):
    """The indices of a vector's first values when sorted. Ties keep their order; NaN is largest."""

    count: int
    descending: bool

    def shape(self, x: LoDTensor) -> Shape:
        return (self.count,)

    def dtype(self, x: LoDTensor) -> np.dtype[Any]:
        return np.dtype(np.int64)

    def compute(self, x: Array) -> Array:
        if self.descending:
            return len(x) - 1 - np.argsort(x[::-1], kind="stable")[::-1][: self.count]
        return np.argsort(x, kind="stable")[: self.count]


class PutOp(RowWiseOp):
    """A vector with the entries at some distinct indices replaced."""

    indices = (1,)

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        out = x.copy()
        out[indices_into(x, 0, indices)] = updates
        return out

    def gradient(self, index: int, d_out: LoDTensor, out: Any, *inputs: LoDTensor) -> LoDTensor:
        _, indices, updates = inputs
        return TakeOp(-1)(d_out, indices) if index else self(d_out, indices, zeros_like(updates))


def _integers(indices: LoDTensor) -> LoDTensor:
    if indices.dtype.kind != "i":
        raise ValueError(f"the indices must be integers, not {indices.dtype}.")
    return indices


@translates("Gather")
def gather(x: LoDTensor, indices: LoDTensor, *, axis: int = 0) -> LoDTensor:
    axis, indices = axis_of(axis, x.ndim), _integers(indices)
    if (axis, x.ndim) == (0, 2):
        return embedding(FromStartOp(len(x))(indices), x)
    return TakeOp(axis - x.ndim)(x, indices)


def _picked(x: LoDTensor, coordinates: list[LoDTensor]) -> LoDTensor:
    """x at a position in each of its first axes. The coordinates broadcast."""
    shape, count = sizes(x), len(coordinates)
    flat, fits = constant(0, np.int64), constant(True, bool)
    for indices, size in zip(coordinates, shape, strict=False):
        at = FromStartOp(size)(_integers(indices))
        flat, fits = flat * size + at, fits & (at >= 0) & (at < size)
    rows = x.reshape(math.prod(shape[:count]), *shape[count:])
    return embedding(where(fits, flat, -1), rows)  # which refuses -1


def _along(axis: int, shape: tuple[int, ...]) -> LoDTensor:
    """Each element's own position in one axis."""
    return count_up(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))


@translates("GatherND")
def gather_slices(x: LoDTensor, indices: LoDTensor, *, batch_dims: int = 0) -> LoDTensor:
    shape = sizes(indices)
    is_batch = 0 <= batch_dims < len(shape) and shape[:batch_dims] == x.shape[:batch_dims]
    if not (is_batch and 0 < shape[-1] <= x.ndim - batch_dims):
        raise ValueError(f"indices of shape {shape} do not fit {x.shape} with {batch_dims=}.")
    batch = [_along(axis, shape[:-1]) for axis in range(batch_dims)]
    return _picked(x, [*batch, *(indices[..., axis] for axis in range(shape[-1]))])


@translates("GatherElements")
def gather_elements(x: LoDTensor, indices: LoDTensor, *, axis: int = 0) -> LoDTensor:
    axis, shape = axis_of(axis, x.ndim), sizes(indices)
    if len(shape) != x.ndim:
        raise ValueError(f"indices of shape {shape} need as many axes as {x.shape}.")
    return _picked(x, [indices if at == axis else _along(at, shape) for at in range(x.ndim)])


def _require_flat(x: LoDTensor, axis: int) -> int:
    """PyTorch sorts a batch's lengths to pack it, and inverts that order. Nothing else is taken."""
    if x.ndim != 1 or axis not in (0, -1):
        raise ValueError(f"only vectors are supported, not axis {axis} of shape {x.shape}.")
    return sizes(x)[0]


@translates("Scatter", "ScatterElements")
def scatter(
    x: LoDTensor, indices: LoDTensor, updates: LoDTensor, *, axis: int = 0, reduction: str = "none"
) -> LoDTensor:
    _require_flat(x, axis)
    if reduction != "none":
        raise ValueError(f"reduction is {reduction!r}, but only 'none' is supported.")
    if _integers(indices).ndim != 1 or (updates.shape, updates.dtype) != (indices.shape, x.dtype):
        raise ValueError(f"updates of {updates.spec} do not fit {x.spec} at {indices.spec}.")
    return PutOp()(x, indices, updates)


@translates("TopK")
def top(
    x: LoDTensor, k: list[int] | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[LoDTensor]:
    """The result is always sorted, which is one of the orders that `sorted=0` allows."""
    size, (count,) = _require_flat(x, axis), k if isinstance(k, list) else [k]
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}, but there are {size} values.")
    order = OrderOp(count, bool(largest))(x)
    return [TakeOp(-1)(x, order), order]
