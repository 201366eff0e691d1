"""Ops on a window of rows that slides along each sequence."""

import math
import operator

from lodtensor.core.op import Op, common
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.sequence import window
from lodtensor.jit.sequence.layout import as_matrix, as_words, part_count, word_of
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import require_floats


class SequenceEnumerateOp(Op):
    """For each row t, the `size` rows from t + `start`, stacked."""

    size: int
    pad_value: float = 0
    start: int = 0

    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_enumerate")
        if self.size < 1:
            raise ValueError(f"sequence_enumerate: size is {self.size}, but must be at least 1.")
        checks.require_holds(x.dtype, self.pad_value, "sequence_enumerate")
        return checks.per_row(x, (self.size, *x.row_shape), x.dtype)

    def forward(self, x: LoDTensor) -> LoDTensor:
        data, offsets = x.data, x.lod[-1]
        out = arrays.empty(data, (data.shape[0], self.size, *data.shape[1:]))
        words = as_words(data), word_of(self.pad_value, data.dtype), as_words(out)
        window.unfold(offsets.shape[0] - 1, offsets, self.start, self.size, *words)
        return wrap(out, x.lod)

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return common(SequenceEnumerateGradientOp, self.start)(d_out)


class SequenceEnumerateGradientOp(Op):
    """For each row, the sum of its places in all windows."""

    start: int = 0

    is_native = True

    def infer(self, d_out: LoDTensor) -> Spec:
        return checks.per_row(d_out, d_out.row_shape[1:], require_floats(self, d_out))

    def forward(self, d_out: LoDTensor) -> LoDTensor:
        data, offsets = d_out.data, d_out.lod[-1]
        out = arrays.empty(data, (data.shape[0], *data.shape[2:]))
        matrices = as_matrix(data), as_matrix(out)
        window.fold(offsets.shape[0] - 1, offsets, self.start, data.shape[1], *matrices)
        return wrap(out, d_out.lod)


class RowConvOp(Op):
    """out[t] = the sum over k of x[t + k] * weight[k], or with `backwards` of x[t - k]."""

    backwards: bool = False

    is_native = True

    def infer(self, x: LoDTensor, weight: LoDTensor) -> Spec:
        checks.require_ragged(x, "row_conv")
        if weight.levels or not (weight.shape and shapes_agree(weight.row_shape, x.row_shape)):
            raise ValueError(
                f"row_conv: weight has shape {weight.shape}, but must be dense, with a row of "
                f"shape {x.row_shape} for each step of the window."
            )
        require_floats("row_conv", x, weight)
        return x.spec

    def forward(self, x: LoDTensor, weight: LoDTensor) -> LoDTensor:
        data, offsets = x.data, x.lod[-1]
        out, work = arrays.empty(data, data.shape), data.size * weight.data.shape[0]
        matrices = as_matrix(data), as_matrix(weight.data), as_matrix(out)
        window.row_conv(
            offsets.shape[0] - 1, offsets, -1 if self.backwards else 1, *matrices, work=work
        )
        return wrap(out, x.lod)

    def is_weight(self, index: int) -> bool:
        return index == 1

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        x, weight = inputs
        if index == 0:
            return common(RowConvOp, not self.backwards)(d_out, weight)
        early, late = (x, d_out) if self.backwards else (d_out, x)
        return common(RowConvGradientOp)(early, late, weight)


class RowConvGradientOp(Op):
    """out[k] = the sum over all rows t of early[t] * late[t + k], in the shape of `weight`."""

    def infer(self, early: LoDTensor, late: LoDTensor, weight: LoDTensor) -> Spec:
        return Spec(weight.shape, require_floats(self, early, late))

    def forward(self, early: LoDTensor, late: LoDTensor, weight: LoDTensor) -> LoDTensor:
        offsets, shape = late.lod[-1], weight.data.shape
        parts = part_count(offsets.shape[0] - 1, late.data)
        sums = arrays.zeros(late.data, (parts, shape[0], math.prod(shape[1:])))
        matrices = as_matrix(early.data), as_matrix(late.data)
        window.correlate(parts, offsets, *matrices, sums, work=late.data.size * shape[0])
        return wrap(sums.sum(axis=0).reshape(shape))

    def reads(self, index: int) -> bool:
        return index != 2


def sequence_enumerate(x: TensorLike, size: int, pad_value: float = 0, start: int = 0) -> LoDTensor:
    """For each row t, the `size` rows from t + `start`: (B, None, ...) -> (B, None, size, ...).

    Places outside the sequence hold `pad_value`.

    >>> sequence_enumerate(lt.LoDTensor.from_sequences([[1, 2], [3]]), 2).data.tolist()
    [[1, 2], [2, 0], [3, 0]]
    """
    pad_value = checks.as_number(pad_value, "sequence_enumerate", "pad_value")
    attributes = operator.index(size), pad_value, operator.index(start)
    is_usual = type(pad_value) is int  # as keys, 0.0 and -0.0 would be equal
    op = common(SequenceEnumerateOp, *attributes) if is_usual else SequenceEnumerateOp(*attributes)
    return op(as_tensor(x))


def row_conv(x: TensorLike, weight: TensorLike) -> LoDTensor:
    """Look ahead in each column: (B, None, D) and a (K, D) weight -> (B, None, D).

    out[t] is the sum over k of x[t + k] * weight[k], for the rows that the sequence has.

    >>> row_conv(lt.LoDTensor.from_sequences([[1.0, 2.0], [4.0]]), [1.0, 10.0]).data.tolist()
    [21.0, 2.0, 4.0]
    """
    return common(RowConvOp)(*checks.as_float_pair(x, weight))
