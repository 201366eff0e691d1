"""Reversing, slicing and reshaping each sequence."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.lod import Offsets
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays, ranges
from lodtensor.jit.plan import Dims
from lodtensor.jit.sequence import move
from lodtensor.jit.sequence.layout import as_words
from lodtensor.ops.sequence import checks
from lodtensor.ops.shape import last_sizes


class SequenceReverseOp(Op):
    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_reverse")
        return x.spec

    def forward(self, x: LoDTensor) -> LoDTensor:
        offsets, out = x.lod[-1], arrays.empty(x.data, x.data.shape)
        move.reverse(offsets.shape[0] - 1, offsets, as_words(x.data), as_words(out))
        return wrap(out, x.lod)

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return common(SequenceReverseOp)(d_out)


def _one_each(values: LoDTensor, x: LoDTensor, name: str) -> Offsets:
    """An integer for each innermost sequence of x, from one for each or one for all."""
    if not values.data.ndim:
        return np.full(x.lod[-1].shape[0] - 1, arrays.to_host(values.data), np.int64)
    checks.check_one_each(values, x.lod, "sequence_slice", name, "x")
    return arrays.to_host(checks.as_int64(values, "sequence_slice", name))


class SequenceSliceOp(Op):
    indices = (1, 2)

    def infer(self, x: LoDTensor, start: LoDTensor, length: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_slice")
        checks.require_counts(start, "sequence_slice", "start")
        checks.require_counts(length, "sequence_slice", "length")
        return x.spec

    def forward(self, x: LoDTensor, start: LoDTensor, length: LoDTensor) -> LoDTensor:
        starts, counts = _one_each(start, x, "start"), _one_each(length, x, "length")
        data, count, sources = x.data, counts.shape[0], arrays.empty(counts, counts.shape)
        offsets = lods.computed(ranges.cut, count, x.lod[-1], starts, counts, sources)
        if (rows := offsets.item(-1)) == ranges.REFUSED:
            seq = ((starts < 0) | (counts < 0) | (counts > x.lengths() - starts)).argmax()
            raise IndexError(
                f"sequence_slice: sequence {seq} has {x.lengths()[seq]} rows, but start is "
                f"{starts[seq]} and length is {counts[seq]}. Neither may be negative, and "
                "their sum may be at most sequence_lengths(x)."
            )
        out = arrays.empty(data, (rows, *data.shape[1:]))
        move.copy_ranges(count, offsets, as_words(data), sources, as_words(out))
        return wrap(out, (*x.lod[:-1], offsets))

    def passes_gradient(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return common(SequenceSliceGradientOp)(d_out, *inputs[:2])


class SequenceSliceGradientOp(Op):
    """Zeros like x, with each sequence of d_out put in from its start."""

    indices = (2,)

    def infer(self, d_out: LoDTensor, x: LoDTensor, start: LoDTensor) -> Spec:
        return x.spec._replace(dtype=d_out.dtype)

    def forward(self, d_out: LoDTensor, x: LoDTensor, start: LoDTensor) -> LoDTensor:
        out, starts = arrays.empty(d_out.data, x.data.shape), _one_each(start, x, "start")
        words = as_words(d_out.data)
        move.surround(starts.shape[0], d_out.lod[-1], words, starts, x.lod[-1], as_words(out))
        return wrap(out, x.lod)

    def reads(self, index: int) -> bool:
        return index != 1


class SequenceReshapeOp(Op):
    row_shape: Dims

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_reshape")
        if min(self.row_shape, default=1) < 1:
            raise ValueError(
                f"sequence_reshape: row_shape is {self.row_shape}, but needs sizes > 0."
            )
        return checks.per_row(x, self.row_shape, x.dtype)

    def forward(self, x: LoDTensor) -> LoDTensor:
        data, width = x.data, math.prod(self.row_shape)
        ends = x.lod[-1] * math.prod(data.shape[1:])
        offsets = ends // width
        if (uneven := offsets * width != ends)[at := uneven.argmax()]:
            raise ValueError(
                f"sequence_reshape: sequence {at - 1} has {ends[at] - ends[at - 1]} elements, "
                f"which do not fill rows of shape {self.row_shape}. Pad or slice it first."
            )
        return wrap(data.reshape(-1, *self.row_shape), (*x.lod[:-1], lods.frozen(offsets)))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return SequenceReshapeOp(last_sizes(x, len(x.row_shape)))(d_out)


def sequence_reverse(x: TensorLike) -> LoDTensor:
    """The rows of each innermost sequence, last first. Shape and LoD stay.

    >>> sequence_reverse(lt.LoDTensor.from_sequences([[1, 2], [], [3]])).data.tolist()
    [2, 1, 3]
    """
    return common(SequenceReverseOp)(as_tensor(x))


def sequence_slice(x: TensorLike, start: TensorLike, length: TensorLike) -> LoDTensor:
    """`length` rows of each innermost sequence, from `start`: (B, None, D) -> (B, None, D).

    Each is one integer, or one for each sequence. A length may be 0; running past the end raises.

    >>> sequence_slice(lt.LoDTensor.from_sequences([[1, 2, 3], [4]]), 1, [2, 0]).data.tolist()
    [2, 3]
    """
    return common(SequenceSliceOp)(as_tensor(x), checks.as_counts(start), checks.as_counts(length))


def sequence_reshape(x: TensorLike, row_shape: int | Sequence[int]) -> LoDTensor:
    """Cut each sequence's elements into other rows: (B, None, D) -> (B, None, *row_shape).

    Every sequence must fill a whole number of them. Like `reshape`, this shares the data.

    >>> sequence_reshape(lt.LoDTensor.from_lengths(np.zeros((6, 2)), [2, 0, 4]), 4).lengths()
    array([1, 0, 2])
    """
    sizes = row_shape if isinstance(row_shape, Sequence) else [row_shape]
    return SequenceReshapeOp(tuple(map(operator.index, sizes)))(as_tensor(x))
