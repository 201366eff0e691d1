"""Rows and offsets to and from nested lists and padded arrays."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from lodtensor.core import lod as lods
from lodtensor.core.forms import Tree
from lodtensor.core.lod import LoD
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array


def join(sequences: Iterable[Tree], levels: int, dtype: DTypeLike | None) -> tuple[Array, LoD]:
    """Lay `levels` levels of lists end to end."""
    if levels < 1:
        raise ValueError(f"from_sequences: levels must be at least 1, not {levels}.")
    items, lod = list(sequences), []
    for depth in range(levels):
        try:
            lod.append(lods.from_counts(np.fromiter(map(len, items), np.int64, len(items))))
        except TypeError:
            raise TypeError(
                f"from_sequences: level {depth} holds something that is not a sequence. Pass "
                f"{levels} level(s) of lists around the rows, as in from_sequences([sequence])."
            ) from None
        if depth < levels - 1:
            items = [child for item in items for child in item]
    return _concatenate(items, dtype), tuple(lod)


def _concatenate(sequences: list[Tree], dtype: DTypeLike | None) -> Array:
    filled = [sequence for sequence in sequences if len(sequence)]
    if not filled:  # only now may an empty array say what its rows would look like
        empties = [np.asarray(arrays.to_host(s)) for s in sequences if hasattr(s, "dtype")]
        return np.array(max(empties, key=np.ndim, default=np.empty(0, np.float32)), dtype)
    try:
        if arrays.on_gpu(filled[0]):
            rows = np.concatenate([arrays.gpu().share(each) for each in filled])
            return rows.astype(dtype or rows.dtype, copy=False)
        return np.concatenate(filled if dtype is None else [np.asarray(s, dtype) for s in filled])
    except ValueError as error:
        raise ValueError(f"from_sequences: {_mismatch(sequences) or error}") from None


def _mismatch(sequences: list[Tree]) -> str | None:
    expected = None
    for seq, sequence in enumerate(sequences):
        try:
            shape = np.shape(sequence)
        except ValueError:
            return (
                f"the rows of sequence {seq} differ in length. For lists of lists, pass levels=2."
            )
        if shape[0] and expected is None:
            expected = shape[1:]
        if shape[0] and shape[1:] != expected:
            return (
                f"sequence {seq} has rows of shape {shape[1:]}, but earlier ones have {expected}. "
                "For lists of lists, pass levels=2."
            )
    return None


def cut(data: Array, lod: LoD) -> list[Tree]:
    """Nested lists of views of the rows."""
    items: Array | list[Tree] = data
    for offsets in reversed(lod):
        items = [items[start:stop] for start, stop in pairwise(offsets.tolist())]
    return list(items)


def real_places(lengths: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
    """Which entries of a (B, length) padded array hold real rows."""
    return np.arange(length) < lengths[:, None]


def pad(data: Array, lod: LoD, value: ArrayLike) -> Array:
    for offsets in reversed(lod):
        lengths = lods.lengths_of(offsets)
        places = real_places(lengths, int(lengths.max(initial=0)))
        padded = arrays.empty(data, places.shape + data.shape[1:])
        padded[...] = arrays.beside(data, np.full(np.shape(value), value, data.dtype))
        padded[arrays.beside(data, places)] = data
        data = padded
    return data


def unpad(padded: Array, lengths: ArrayLike) -> tuple[Array, LoD]:
    offsets = lods.from_lengths(lengths, "from_padded: lengths")
    counts = lods.lengths_of(offsets)
    if padded.ndim < 2 or len(padded) != len(counts) or counts.max(initial=0) > padded.shape[1]:
        raise ValueError(
            f"from_padded: {len(counts)} lengths of up to {counts.max(initial=0)} do not fit "
            f"(sequences, steps, ...) = {padded.shape}. For time-major data, pass "
            "batch_first=False."
        )
    return padded[arrays.beside(padded, real_places(counts, padded.shape[1]))], (offsets,)
