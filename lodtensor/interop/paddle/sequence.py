"""Paddle's ops that move, reduce and relabel sequences."""

import numpy as np

from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.paddle.layout import (
    column,
    dtype_of,
    is_one,
    matrix_dims,
    require_dims,
    scalars,
)
from lodtensor.interop.paddle.vocabulary import Integers, translates
from lodtensor.nn import convolution
from lodtensor.ops import levels
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.sequence import (
    concat,
    expand,
    lookup,
    pad,
    pool,
    rearrange,
    softmax,
    window,
)
from lodtensor.ops.sequence.checks import require_ragged
from lodtensor.ops.sequence.pad import sequence_lengths
from lodtensor.ops.sequence.tokens import sequence_erase as erased
from lodtensor.ops.values import zeros_like

POOLS = {
    "AVERAGE": "mean",
    "FIRST": "first",
    "LAST": "last",
    "MAX": "max",
    "SQRT": "sqrt",
    "SUM": "sum",
}


def _fixed(values: Integers) -> LoDTensor:
    """A list attribute as a tensor. A plain array could change, so no trace of it is kept."""
    return Parameter(np.array(values, np.int64))


def _length(size: int) -> int | None:
    return None if size < 0 else size


@translates("sequence_concat")
def sequence_concat(X: list[LoDTensor], *, axis: int = 0, level: int = 0) -> LoDTensor:
    return concat.sequence_concat(X, axis, level)


@translates("sequence_pool")
def sequence_pool(X: LoDTensor, *, pooltype: str = "AVERAGE", pad_value: float = 0) -> LoDTensor:
    if pooltype not in POOLS:
        raise ValueError(f"pooltype is {pooltype!r}, but must be one of {list(POOLS)}.")
    return pool.sequence_pool(X, POOLS[pooltype], pad_value)


@translates("sequence_softmax")
def sequence_softmax(X: LoDTensor) -> LoDTensor:
    return softmax.sequence_softmax(X)


@translates("sequence_expand")
def sequence_expand(X: LoDTensor, Y: LoDTensor, *, ref_level: int = -1) -> LoDTensor:
    expanded = expand.sequence_expand(X, Y, ref_level)
    return expanded if X.levels else expanded.rows()


@translates("sequence_expand_as")
def sequence_expand_as(X: LoDTensor, Y: LoDTensor) -> LoDTensor:
    return pool.sequence_expand_as(X.rows(), Y)


@translates("sequence_reverse", "Y")
def sequence_reverse(X: LoDTensor) -> LoDTensor:
    return rearrange.sequence_reverse(X)


@translates("sequence_slice")
def sequence_slice(X: LoDTensor, Offset: LoDTensor, Length: LoDTensor) -> LoDTensor:
    return rearrange.sequence_slice(X, scalars(Offset.rows()), scalars(Length.rows()))


@translates("sequence_pad", "Out", "Length")
def sequence_pad(X: LoDTensor, PadValue: LoDTensor, *, padded_length: int = -1) -> list[LoDTensor]:
    filler = PadValue.reshape(()) if PadValue.ndim == 1 and is_one(PadValue.shape[0]) else PadValue
    return [pad.sequence_pad(X, filler, _length(padded_length)), sequence_lengths(X)]


@translates("sequence_unpad")
def sequence_unpad(X: LoDTensor, Length: LoDTensor) -> LoDTensor:
    unpadded = pad.sequence_unpad(X.rows(), scalars(Length.rows()))
    return unpadded if unpadded.row_shape else column(unpadded)


@translates("sequence_reshape")
def sequence_reshape(X: LoDTensor, *, new_dim: int) -> LoDTensor:
    return rearrange.sequence_reshape(X, new_dim)


@translates("sequence_mask", "Y")
def sequence_mask(X: LoDTensor, *, maxlen: int = -1, out_dtype: int | str = "int64") -> LoDTensor:
    return pad.sequence_mask(X.rows(), _length(maxlen), dtype_of(out_dtype))


@translates("sequence_enumerate")
def sequence_enumerate(X: LoDTensor, *, win_size: int, pad_value: int = 0) -> LoDTensor:
    return window.sequence_enumerate(scalars(X), win_size, pad_value)


@translates("sequence_erase")
def sequence_erase(X: LoDTensor, *, tokens: Integers = ()) -> LoDTensor:
    return column(erased(scalars(X), _fixed(tokens)))


@translates("sequence_scatter")
def sequence_scatter(X: LoDTensor, Ids: LoDTensor, Updates: LoDTensor) -> LoDTensor:
    return lookup.sequence_scatter(X.rows(), scalars(Ids), scalars(Updates))


@translates("sequence_conv")
def sequence_conv(
    X: LoDTensor,
    Filter: LoDTensor,
    PaddingData: LoDTensor | None = None,
    *,
    contextLength: int,
    contextStart: int = 0,
    contextStride: int = 1,
    paddingTrainable: bool = False,
) -> LoDTensor:
    depth = require_ragged(X, "sequence_conv", "X")
    if contextStride != 1:
        raise ValueError(f"contextStride is {contextStride}, but only 1 is supported.")
    height, filters = matrix_dims("Filter", Filter)
    if contextLength < 1 or height % contextLength:
        raise ValueError(f"contextLength is {contextLength}, but Filter has {height} rows.")
    width = height // contextLength
    require_dims("X", X, (None, width), "Filter and contextLength need")
    weight = Filter.reshape(contextLength, width, filters)
    if not paddingTrainable:
        return convolution.sequence_conv(X, weight, contextStart)

    if PaddingData is None:
        raise ValueError("paddingTrainable needs the input slot 'PaddingData'.")
    before, after = max(0, -contextStart), max(0, contextStart + contextLength - 1)
    require_dims("PaddingData", PaddingData, (before + after, width), "the window needs")
    x = levels.drop_levels(X, depth - 1)
    lengths = sequence_lengths(x)

    def for_each_sequence(rows: LoDTensor) -> LoDTensor:
        return pad.sequence_unpad(RepeatOp()(rows, lengths), zeros_like(lengths) + len(rows))

    parts = for_each_sequence(PaddingData[:before]), x, for_each_sequence(PaddingData[before:])
    convolved = convolution.sequence_conv(concat.sequence_concat(parts), weight, contextStart)
    return levels.lod_reset(rearrange.sequence_slice(convolved, before, lengths), X)


@translates("row_conv")
def row_conv(X: LoDTensor, Filter: LoDTensor) -> LoDTensor:
    return window.row_conv(X, Filter)


@translates("lod_reset")
def lod_reset(
    X: LoDTensor, Y: LoDTensor | None = None, *, target_lod: Integers = (), append: bool = False
) -> LoDTensor:
    if Y is not None and Y.levels:
        if append:
            raise ValueError("append takes one level of offsets, but Y has a LoD of its own.")
        return levels.lod_reset(X, Y)
    if Y is None and not target_lod:
        raise ValueError("the new LoD must come from the slot 'Y' or the attribute 'target_lod'.")
    cut = levels.lod_reset(X, [_fixed(target_lod) if Y is None else Y.reshape(-1)])
    return levels.add_levels(cut, X, X.levels if append else 0)
