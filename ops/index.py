"""Indexing: `x[2]`, `x[1:]` and `x[order]` pick sequences; later axes pick within rows."""

import operator
from collections.abc import Sequence
from typing import cast

import numpy as np

from lodtensor.core.shapes import as_size, shapes_agree
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, Shape, as_tensor
from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import Dim, Size, user_line
from lodtensor.ops.picking import take_along_axis
from lodtensor.ops.rowwise import RowWiseOp, own_axes
from lodtensor.ops.select import select
from lodtensor.ops.sequence.lookup import embedding
from lodtensor.ops.shape import ReshapeOp, last_sizes, reshape
from lodtensor.ops.values import Mixed

# A key as attributes hold it: an integer, None for a new axis, or (start, stop, step).
Basic = Dim | tuple[Dim | None, Dim | None, int | None] | None
Key = tuple[Basic, ...]
Entry = Basic | LoDTensor
EVERYTHING = (None, None, None)


def numpy_key(key: Sequence[Entry]) -> tuple[Mixed, ...]:
    return ..., *(slice(*each) if isinstance(each, tuple) else each for each in key)


class IndexOp(RowWiseOp):
    """Basic indexing of the last axes."""

    index: Key

    only_moves = True

    def shape(self, x: LoDTensor) -> Shape:
        count = len(self.index) - self.index.count(None)
        self.require_axes(x, count)
        shape, given = list(x.shape[: x.ndim - count]), iter(x.shape[x.ndim - count :])
        for each in self.index:
            size = 1 if each is None else next(given)
            if each is None or isinstance(each, tuple):
                length = None
                if size is not None and not sizes.is_unknown(size):
                    length = sizes.slice_of(size, *each or EVERYTHING)[1]
                shape.append(size if each == EVERYTHING else length)
            elif size is not None and not sizes.may_hold(
                sizes.least(size + each, size - 1 - each), ">="
            ):
                raise IndexError(f"Index {each} is out of range for an axis of size {size}.")
        return tuple(shape)

    def compute(self, x: Array) -> Array:
        return x[numpy_key(self.index)]

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return UnindexOp(self.index)(d_out, x)


class UnindexOp(RowWiseOp):
    """Zeros in the shape of `like`, with x at the index."""

    index: Key

    def shape(self, x: LoDTensor, like: LoDTensor) -> Shape:
        return like.shape

    def compute(self, x: Array, like: Array) -> Array:
        out = arrays.zeros(x, like.shape)
        out[numpy_key(self.index)] = x
        return out

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return IndexOp(self.index)(d_out)


def indices_into(x: Array, axis: int, indices: Array) -> Array:
    """The indices on the device of x. A GPU would wrap those out of range, so they raise here."""
    if arrays.on_gpu(x):
        return arrays.beside(x, np.arange(x.shape[axis]).take(arrays.to_host(indices)))
    return indices


class TakeOp(RowWiseOp):
    """The entries at some indices along an axis, which the axes of the indices replace."""

    axis: int

    indices = (1,)

    def shape(self, x: LoDTensor, indices: LoDTensor) -> Shape:
        self.require_axes(x, -self.axis)
        return *x.shape[: self.axis], *indices.shape, *x.shape[x.ndim + self.axis + 1 :]

    def compute(self, x: Array, indices: Array) -> Array:
        return x.take(indices_into(x, self.axis, indices), self.axis)

    def is_weight(self, index: int) -> bool:
        return index == 1

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return UntakeOp(self.axis)(d_out, *inputs)


class UntakeOp(RowWiseOp):
    """Zeros in the shape of `like`, with x added at the indices."""

    axis: int

    indices, is_native, is_cheap = (2,), False, False

    def shape(self, x: LoDTensor, like: LoDTensor, indices: LoDTensor) -> Shape:
        return like.shape

    def compute(self, x: Array, like: Array, indices: Array) -> Array:
        out = arrays.zeros(x, like.shape)
        key = ..., arrays.beside(x, indices), *[slice(None)] * (-self.axis - 1)
        arrays.add_at(out, key, x)
        return out

    def reads(self, index: int) -> bool:
        return index != 1


def _entry(each: Mixed) -> Entry:
    """One entry of a key: as `Key` holds it, or a tensor of indices."""
    if each is None:
        return None
    if isinstance(each, slice):
        start, stop = (None if at is None else as_size(at) for at in (each.start, each.stop))
        return start, stop, None if each.step is None else operator.index(each.step)
    if isinstance(each, int | np.integer | Size):
        return as_size(each)
    indices = as_tensor(np.zeros(0, np.int64) if isinstance(each, list) and not each else each)
    if indices.dtype.kind == "f":
        raise IndexError(f"Indices must be integers or booleans, not {indices.dtype}.")
    return int(indices) if indices.trace is None and indices.shape == () else indices


def _as_positions(indices: LoDTensor, size: Dim | None) -> LoDTensor:
    if indices.dtype != bool:
        return indices
    if not shapes_agree(indices.shape, (size,)):
        raise IndexError(f"A mask of shape {indices.shape} does not fit an axis of size {size}.")
    return as_tensor(np.flatnonzero(indices.data))


def _entries(x: LoDTensor, key: object) -> list[Entry]:
    """The key with an entry for every axis."""
    given = key if isinstance(key, tuple) else (key,)
    missing = x.ndim - sum(each is not None and each is not ... for each in given)
    gaps = [at for at, each in enumerate(given) if each is ...]
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"Too many indices for shape {x.shape}.")
    gap = gaps[0] if gaps else len(given)
    return [*map(_entry, given[:gap]), *[EVERYTHING] * missing, *map(_entry, given[gap + 1 :])]


def _is_everything(entry: Entry) -> bool:
    return isinstance(entry, tuple) and entry == EVERYTHING


def index(x: LoDTensor, key: object) -> LoDTensor:
    entries = _entries(x, key)
    if entries and isinstance(first := entries[0], LoDTensor) and not x.levels:
        ids = _as_positions(first, x.shape[0])
        if ids.ndim != 1 or isinstance(ids, PerSequence):
            table = _index_rows(x, [EVERYTHING, *entries[1:]])
            return _take(table, ids, -table.ndim) if _in_step(table) else embedding(ids, table)
    if x.levels and not isinstance(x, PerSequence) and entries[0] is not None:
        first, entries[0] = entries[0], EVERYTHING
        if isinstance(first, int | Size):
            return index(select(x, first), numpy_key(entries[1:])[1:])
        if not _is_everything(first):
            x = select(x, first if isinstance(first, tuple) else _as_positions(first, x.shape[0]))
    outer = x.ndim - own_axes(x)
    if not all(map(_is_everything, entries[:outer])):
        raise IndexError(
            f"{user_line()}: the ragged axes of shape {x.shape} can only be indexed with ':'. Use "
            "sequence_slice, sequence_reverse, or sequence_pool with 'first' or 'last'."
        )
    return _index_rows(x, entries[outer:])


def _in_step(x: LoDTensor) -> bool:
    return isinstance(x, PerSequence) and not x.levels


def _take(x: LoDTensor, indices: LoDTensor, axis: int) -> LoDTensor:
    """In a step, each sequence has its own indices."""
    if x.levels or indices.levels or not (_in_step(x) or _in_step(indices)):
        return TakeOp(axis)(x, indices)
    after = last_sizes(x, -axis - 1)
    spread = reshape(indices, *[1] * (x.ndim + axis), -1, *[1] * len(after))
    shape = *last_sizes(indices, indices.ndim), *after
    return ReshapeOp(-axis, shape)(take_along_axis(x, spread, axis))


def _index_rows(x: LoDTensor, entries: list[Entry]) -> LoDTensor:
    tensors = {at: each for at, each in enumerate(entries) if isinstance(each, LoDTensor)}
    lists = [at for at, each in tensors.items() if each.ndim or each.dtype == bool]
    for at in lists:
        # NumPy would pair several lists up, and move their axis first if they are not adjacent.
        singles = (k for k, each in enumerate(entries) if isinstance(each, int | Size | LoDTensor))
        if lists[1:] or tensors[at].ndim != 1 or any(abs(k - at) > 1 for k in singles):
            raise IndexError("Index with one flat list at a time, as in x[rows][:, columns].")
    for at in reversed(tensors):
        axis = -sum(each is not None for each in entries[at:])
        x = _take(x, _as_positions(tensors[at], x.shape[axis]), axis)
        entries[at : at + 1] = [EVERYTHING] * (at in lists)
    while entries and _is_everything(entries[0]):
        entries = entries[1:]
    return IndexOp(cast(Key, tuple(entries)))(x) if entries else x
