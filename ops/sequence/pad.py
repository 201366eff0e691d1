"""To padded arrays and back, and the lengths and masks that go with them."""

import functools

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import as_size, shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays, ranges
from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence import move
from lodtensor.jit.sequence.layout import as_words, word_of
from lodtensor.jit.sizes import Dim, may_hold
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import cast, constant


@functools.cache
def _name_of(dtype: np.dtype) -> str:
    """NumPy works a name out anew each time, which takes as long as a small kernel."""
    return dtype.name


def _as_length(length: Dim | None, who: str) -> Dim | None:
    if length is not None and not may_hold(as_size(length), ">="):
        raise ValueError(
            f"{who}: length is {length}, but must be 0 or more, or None for the longest."
        )
    return None if length is None else as_size(length)


def _padded(x: LoDTensor, filler: Array, length: Dim) -> Array:
    data, offsets = x.data, x.lod[-1]
    count = offsets.shape[0] - 1
    out = arrays.empty(data, (count * length, *data.shape[1:]))
    move.pad(count, offsets, as_words(data), as_words(filler), length, as_words(out))
    return out.reshape(count, length, *data.shape[1:])


class SequenceLengthsOp(Op):
    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_lengths")
        return checks.per_sequence(x, (), checks.INT64)

    def forward(self, x: LoDTensor) -> LoDTensor:
        return wrap(lods.lengths_of(x.lod[-1]), x.lod[:-1])

    def reads(self, index: int) -> bool:
        return False


class SequencePadOp(Op):
    length: int | None = None

    is_native = True

    def infer(self, x: LoDTensor, pad_value: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_pad")
        row, shape = x.row_shape, pad_value.shape
        if (
            pad_value.dtype != x.dtype
            or pad_value.levels
            or (shape and not shapes_agree(shape, row))
        ):
            raise ValueError(
                f"sequence_pad: pad_value is {pad_value.spec}, but must be one number or one row "
                f"of shape {row}, in {x.dtype}."
            )
        return checks.per_sequence(x, (self.length, *row), x.dtype)

    def forward(self, x: LoDTensor, pad_value: LoDTensor) -> LoDTensor:
        lengths = lods.lengths_of(x.lod[-1])
        length = checks.longest(lengths) if self.length is None else self.length
        if planner := arrays.planner_of(lengths):
            planner.require(lengths <= length)
        elif self.length is not None and (longest := checks.longest(lengths)) > length:
            raise ValueError(
                f"sequence_pad: length is {self.length}, but sequence {lengths.argmax()} has "
                f"{longest} rows. Pass None for the longest, or cut with sequence_slice first."
            )
        return wrap(_padded(x, pad_value.data[None], length), x.lod[:-1])

    def is_weight(self, index: int) -> bool:
        return index == 1

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        if index == 1:
            raise TypeError("sequence_pad has no gradient for pad_value. Use lt.stop_gradient.")
        return common(SequenceUnpadOp)(d_out, common(SequenceLengthsOp)(inputs[0]))


class SequenceUnpadOp(Op):
    indices = (1,)

    is_native = True

    def infer(self, padded: LoDTensor, lengths: LoDTensor) -> Spec:
        checks.require_counts(lengths, "sequence_unpad", "lengths")
        if not (padded.row_shape and lengths.shape):
            raise ValueError(
                f"sequence_unpad: padded has shape {padded.shape} and lengths {lengths.shape}, "
                "but they must be (B, T, ...) and (B,)."
            )
        outer = padded.shape[: padded.levels + 1]
        return Spec((*outer, None, *padded.row_shape[1:]), padded.dtype, padded.levels + 1)

    def forward(self, padded: LoDTensor, lengths: LoDTensor) -> LoDTensor:
        data, who = padded.data, "sequence_unpad"
        count, length, *row = data.shape
        if not arrays.are_equal(data, lengths.data.shape[0], count):
            raise ValueError(
                f"{who}: lengths has {len(lengths.data)} entries, but needs one for each of the "
                f"{count} padded sequences."
            )
        if lengths.levels:
            lods.require_same(padded.lod, lengths.lod, f"{who}: padded and lengths")
        counts = arrays.to_host(checks.as_int64(lengths, who, "lengths"))
        offsets = lods.computed(ranges.add_up, count, counts, length)
        if (rows := offsets.item(-1)) == ranges.REFUSED:
            checks.checked_ids(
                lengths, length + 1, who, "lengths", "none can exceed the padded length"
            )
        out, words = arrays.empty(data, (rows, *row)), as_words(data.reshape(count * length, *row))
        move.unpad(count, offsets, words, length, as_words(out))
        return wrap(out, (*padded.lod, offsets))

    def passes_gradient(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return common(SequenceUnpadGradientOp)(d_out, inputs[0])


class SequenceUnpadGradientOp(Op):
    """d_out, filled up with zeros to the shape of `padded`."""

    is_native = True

    def infer(self, d_out: LoDTensor, padded: LoDTensor) -> Spec:
        return padded.spec._replace(dtype=d_out.dtype)

    def forward(self, d_out: LoDTensor, padded: LoDTensor) -> LoDTensor:
        zero = word_of(0, d_out.dtype)
        return wrap(_padded(d_out, zero, padded.data.shape[1]), padded.lod)

    def reads(self, index: int) -> bool:
        return index == 0


class SequenceMaskOp(Op):
    length: int | None = None
    dtype: str = "bool"

    def infer(self, lengths: LoDTensor) -> Spec:
        checks.require_ids(lengths, "sequence_mask", "lengths")
        if (dtype := np.dtype(self.dtype)).kind not in "biuf":
            raise TypeError(f"sequence_mask: dtype is {dtype}, but must be a real number or bool.")
        return Spec((*lengths.shape, self.length), dtype, lengths.levels)

    def forward(self, lengths: LoDTensor) -> LoDTensor:
        reason = "a length cannot be negative"
        flat = checks.checked_ids(lengths, 2**63, "sequence_mask", "lengths", reason)
        length = checks.longest(flat) if self.length is None else self.length
        out = arrays.zeros(flat, (flat.shape[0], length), self.dtype)
        move.mask(flat.shape[0], flat, word_of(1, out.dtype), as_words(out))
        return wrap(out.reshape(*lengths.data.shape, length), lengths.lod)

    def passes_gradient(self, index: int) -> bool:
        return False


def sequence_lengths(x: TensorLike) -> LoDTensor:
    """The length of each innermost sequence: (B, None, D) -> (B,). It can be traced.

    >>> sequence_lengths(lt.LoDTensor.from_sequences([[1, 2], []])).data.tolist()
    [2, 0]
    """
    return common(SequenceLengthsOp)(as_tensor(x))


def sequence_pad(x: TensorLike, pad_value: TensorLike = 0, length: Dim | None = None) -> LoDTensor:
    """Fill each innermost sequence up at its end: (B, None, D) -> (B, length, D).

    `pad_value` is a number or one row. `length` is by default the longest; a shorter one raises.

    >>> sequence_pad(lt.LoDTensor.from_sequences([[1, 2], [], [3]]), -1).data.tolist()
    [[1, 2], [-1, -1], [3, -1]]
    """
    x = as_tensor(x)
    if isinstance(pad_value, int | float):
        checks.require_holds(x.dtype, pad_value, "sequence_pad")
        filler = constant(pad_value, x.dtype)
    else:
        filler = cast(pad_value, x.dtype)
    return common(SequencePadOp, _as_length(length, "sequence_pad"))(x, filler)


def sequence_unpad(padded: TensorLike, lengths: TensorLike) -> LoDTensor:
    """The first `lengths[seq]` rows of each sequence: (B, T, D) -> (B, None, D).

    If `padded` is ragged, the new level goes below its own.

    >>> sequence_unpad(np.array([[1, 2], [3, 4]]), [0, 1]).to_sequences()
    [array([], dtype=int64), array([3])]
    """
    return common(SequenceUnpadOp)(as_tensor(padded), as_tensor(lengths))


def sequence_mask(
    lengths: TensorLike, length: int | None = None, dtype: DTypeLike = bool
) -> LoDTensor:
    """Which places of a padded batch are real: (B,) -> (B, length), and alike for any shape.

    `length` is by default the longest; a shorter one cuts the mask off.

    >>> sequence_mask([2, 0]).data.tolist()
    [[True, True], [False, False]]
    """
    op = common(SequenceMaskOp, _as_length(length, "sequence_mask"), _name_of(np.dtype(dtype)))
    return op(as_tensor(lengths))
