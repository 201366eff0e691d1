"""Translations of the nodes that pick, place and sort values by index."""

import numpy as np

from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx import progressions
from lodtensor.interop.onnx.shapes import axis_of, count_up, number_in, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.jit import arrays, ordering
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Dims, DType
from lodtensor.jit.planner import INT64
from lodtensor.jit.sizes import Dim, product
from lodtensor.ops.elementwise import where
from lodtensor.ops.index import TakeOp
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.sequence.lookup import embedding
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import cast, constant, zeros_like


class OrderOp(RowWiseOp):
    """The indices that sort the last axis. Ties keep their order, and NaN is largest."""

    descending: bool

    is_cheap = False

    def dtype(self, x: LoDTensor) -> DType:
        return INT64

    def compute(self, x: Array) -> Array:
        rows = x.reshape(product(x.shape[:-1]), x.shape[-1])
        spare, order = (arrays.empty(x, rows.shape, INT64) for _ in range(2))
        ordering.sort_rows(rows.shape[0], rows, int(self.descending), spare, order)
        return order.reshape(x.shape)


class PutOp(RowWiseOp):
    """A vector with the entries at some indices replaced, or combined with updates in turn."""

    reduction: str = "none"

    indices = (1,)

    def compute(self, x: Array, indices: Array, updates: Array) -> Array:
        places = arrays.count_up(x, x.shape[0]).take(arrays.to_host(indices), 0)
        out = arrays.empty(x, x.shape)
        ordering.put(1, x, places, updates, ordering.REDUCTIONS.index(self.reduction), out)
        return out

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        _, indices, updates = inputs
        if self.reduction not in ("none", "add"):
            raise TypeError(f"A scatter with the reduction {self.reduction!r} has no gradient.")
        return TakeOp(-1)(d_out, indices) if index else self(d_out, indices, zeros_like(updates))


def _from_start(indices: LoDTensor, size: Dim) -> LoDTensor:
    """Indices that count from the start. Those out of range stay so, for their user to refuse."""
    at = cast(_integers(indices), INT64)
    return where((at < 0) & (at + size >= 0), at + size, at)


def _integers(indices: LoDTensor) -> LoDTensor:
    if indices.dtype.kind != "i":
        raise ValueError(f"the indices must be integers, not {indices.dtype}.")
    return indices


@translates("Gather")
def gather(x: LoDTensor, indices: LoDTensor, *, axis: int = 0) -> LoDTensor:
    axis, indices = axis_of(axis, x.ndim), _integers(indices)
    if (index := number_in(indices)) is not None:
        return x[*[slice(None)] * axis, index]
    if (view := progressions.gathered(x, indices, axis)) is not None:
        return view
    if (axis, x.ndim) == (0, 2):
        return embedding(_from_start(indices, sizes(x)[0]), x)
    return TakeOp(axis - x.ndim)(x, indices)


def _flat(x: LoDTensor, coordinates: list[LoDTensor], stray: Dim) -> LoDTensor:
    """A position in each of the first axes of x as one index, or `stray` if one is out of range."""
    flat, fits = constant(0, np.int64), constant(True, bool)
    for indices, size in zip(coordinates, sizes(x), strict=False):
        at = _from_start(indices, size)
        flat, fits = flat * size + at, fits & (at >= 0) & (at < size)
    return where(fits, flat, constant(stray, np.int64))


def _picked(x: LoDTensor, coordinates: list[LoDTensor]) -> LoDTensor:
    """x at a position in each of its first axes. The coordinates broadcast."""
    shape, count = sizes(x), len(coordinates)
    rows = x.reshape(product(shape[:count]), *shape[count:])
    return embedding(_flat(x, coordinates, -1), rows)  # which refuses -1


def _placed(x: LoDTensor, coordinates: list[LoDTensor], updates: LoDTensor, how: str) -> LoDTensor:
    """Likewise, x with the updates at those positions."""
    if how == "mean":
        wide = x.dtype if x.dtype.kind == "f" else INT64
        ones = [constant(1, wide, sizes(each)) for each in (x, updates)]
        total = _placed(cast(x, wide), coordinates, cast(updates, wide), "add")
        count = _placed(ones[0], coordinates, ones[1], "add")
        return cast(total / count if x.dtype.kind == "f" else total // count, x.dtype)
    if how not in ordering.REDUCTIONS:
        raise ValueError(f"reduction is {how!r}, but must be 'mean' or in {ordering.REDUCTIONS}.")
    shape, axes = sizes(x), len(coordinates)
    rows, width = _flat(x, coordinates, product(shape[:axes])), product(shape[axes:])
    places, size = rows[..., None] * width + count_up(width), product(sizes(updates))
    flat = x.reshape(product(shape)), places.reshape(size), updates.reshape(size)
    return PutOp(how)(*flat).reshape(shape)


def _along(axis: int, shape: Dims) -> LoDTensor:
    """Each element's own position in one axis."""
    return count_up(shape[axis]).reshape(shape[axis], *[1] * (len(shape) - axis - 1))


@translates("GatherND")
def gather_slices(x: LoDTensor, indices: LoDTensor, *, batch_dims: int = 0) -> LoDTensor:
    shape = sizes(indices)
    is_batch = 0 <= batch_dims < len(shape) and shapes_agree(
        shape[:batch_dims], x.shape[:batch_dims]
    )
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


@translates("Scatter", "ScatterElements")
def scatter(
    x: LoDTensor, indices: LoDTensor, updates: LoDTensor, *, axis: int = 0, reduction: str = "none"
) -> LoDTensor:
    axis, shape = axis_of(axis, x.ndim), sizes(_integers(indices))
    if len(shape) != x.ndim or updates.dtype != x.dtype or not shapes_agree(updates.shape, shape):
        raise ValueError(f"updates of {updates.spec} do not fit {x.spec} at {indices.spec}.")
    coordinates = [indices if at == axis else _along(at, shape) for at in range(x.ndim)]
    return _placed(x, coordinates, updates, reduction)


@translates("ScatterND")
def scatter_slices(
    x: LoDTensor, indices: LoDTensor, updates: LoDTensor, *, reduction: str = "none"
) -> LoDTensor:
    *batch, count = sizes(_integers(indices)) or (0,)
    fits = 0 < count <= x.ndim and shapes_agree(updates.shape, (*batch, *x.shape[int(count) :]))
    if not fits or updates.dtype != x.dtype:
        raise ValueError(f"updates of {updates.spec} do not fit {x.spec} at {indices.spec}.")
    if reduction == "none" and (joined := progressions.assigned(x, indices, updates)) is not None:
        return joined
    return _placed(x, [indices[..., axis] for axis in range(count)], updates, reduction)


@translates("TopK")
def top(
    x: LoDTensor, k: list[Dim] | Dim, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[LoDTensor]:
    """The result is always sorted, which is one of the orders that `sorted=0` allows."""
    axis = axis_of(axis, x.ndim)
    size, (count,) = sizes(x)[axis], k if isinstance(k, list) else [k]
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}, but there are {size} values.")
    swapped = list(range(x.ndim))
    swapped[axis], swapped[-1] = swapped[-1], axis
    order = transpose(OrderOp(bool(largest))(transpose(x, swapped))[..., :count], swapped)
    return [gather_elements(x, order, axis=axis), order]
