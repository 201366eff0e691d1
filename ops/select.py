"""Picking outermost sequences from a batch."""

from typing import cast

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.lod import LoD, Offsets
from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays, ranges, sizes
from lodtensor.jit.sequence.lookup import sum_rows_by_id
from lodtensor.jit.sizes import Dim, Size

# One sequence, a slice as (start, stop, step), or None when the indices are an input.
Choice = Dim | tuple[Dim | None, ...] | None


def gather(lod: LoD, picked: Offsets) -> tuple[LoD, Offsets]:
    """The LoD of the picked outermost entries, and the indices of their rows."""
    levels = []
    for offsets in lod:
        starts = offsets.take(picked, 0)
        levels.append(lods.from_counts(offsets[1:].take(picked, 0) - starts))
        picked = arrays.empty(starts, (levels[-1].item(-1),))
        ranges.count_up(starts.shape[0], starts, levels[-1], picked)
    return tuple(levels), picked


def take(x: LoDTensor, picked: Offsets) -> LoDTensor:
    """The entries of a concrete tensor at indices that are known to be in range."""
    lod, rows = gather(x.lod, picked)
    return wrap(arrays.take_rows(x.data, rows), lod)


def locate(
    x: LoDTensor, choice: Choice, indices: LoDTensor | None = None
) -> tuple[LoD, slice | Offsets]:
    """The LoD of a choice of sequences, and their rows as a slice or as indices."""
    outermost = x.lod[0]
    count, planner = outermost.shape[0] - 1, arrays.planner_of(outermost)
    if isinstance(choice, tuple):
        step = cast("int | None", choice[2])
        first, length = sizes.slice_of(count, choice[0], choice[1], step)
        if step in (None, 1):
            first = sizes.least(first, count)
            return lods.window(x.lod, first, first + length)
        return gather(x.lod, arrays.count_up(outermost, length) * step + first)
    if choice is None:
        picked = arrays.to_host(cast(LoDTensor, indices).data)
    else:
        picked = planner.full((1,), choice, lods.INT64) if planner else np.array([choice])
    fits = (picked >= -count) & (picked < count)
    if planner:
        planner.require(fits)
    elif not fits.all():
        raise IndexError(f"Index {picked[~fits][0]} is out of range for {count} sequences.")
    if choice is None:
        return gather(x.lod, picked.astype(np.int64) % sizes.most(count, 1))
    first = choice + count * sizes.least(sizes.most(-choice, 0), 1)
    lod, rows = lods.window(x.lod, first, first + 1)
    return lod[1:], rows


class SelectOp(Op):
    choice: Choice = None

    indices = (1,)

    is_native = True

    def infer(self, x: LoDTensor, indices: LoDTensor | None = None) -> Spec:
        if not x.levels or (indices is not None and (indices.ndim != 1 or indices.levels)):
            raise IndexError("Sequences are picked from a ragged tensor by a flat list of indices.")
        if isinstance(self.choice, int | Size):
            return Spec(x.shape[1:], x.dtype, x.levels - 1)
        return x.spec._replace(shape=(None if indices is None else indices.shape[0], *x.shape[1:]))

    def forward(self, x: LoDTensor, *indices: LoDTensor) -> LoDTensor:
        lod, rows = locate(x, self.choice, *indices)
        return wrap(
            x.data[rows] if isinstance(rows, slice) else arrays.take_rows(x.data, rows), lod
        )

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return UnselectOp(self.choice)(d_out, *inputs)


class UnselectOp(Op):
    """Zeros in the shape of `like`, with x added to the chosen sequences."""

    choice: Choice = None

    indices = (2,)

    is_native = True

    def infer(self, x: LoDTensor, like: LoDTensor, *indices: LoDTensor) -> Spec:
        return like.spec._replace(dtype=x.dtype)

    def forward(self, x: LoDTensor, like: LoDTensor, *indices: LoDTensor) -> LoDTensor:
        rows = locate(like, self.choice, *indices)[1]
        if not isinstance(rows, slice):
            return wrap(sum_rows_by_id(rows, x.data, like.data.shape[0]), like.lod)
        out = arrays.zeros(x.data, like.data.shape)
        out[rows] = x.data
        return wrap(out, like.lod)

    def reads(self, index: int) -> bool:
        return index != 1


def select(x: LoDTensor, choice: Choice | LoDTensor) -> LoDTensor:
    if isinstance(choice, LoDTensor):
        return SelectOp()(x, choice)
    return SelectOp(choice)(x)
