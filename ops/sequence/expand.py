"""Repeating whole sequences."""

import operator

from lodtensor.core import lod as lods
from lodtensor.core.lod import Offsets
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays, ranges
from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence import move, pool
from lodtensor.jit.sequence.layout import as_matrix, as_words
from lodtensor.ops.sequence import checks
from lodtensor.ops.sequence.pool import sequence_expand_as
from lodtensor.ops.values import require_floats


def _repeated(offsets: Offsets, copies: Offsets) -> Offsets:
    return lods.computed(ranges.repeat, copies.item(-1), offsets, copies)


def _repeat(values: Array, offsets: Offsets, copies: Offsets, targets: Offsets) -> Array:
    """Each range of values, as often as a range of `copies` is long."""
    out = arrays.empty(values, (targets.item(-1), *values.shape[1:]))
    count = offsets.shape[0] - 1
    move.repeat_sequences(count, offsets, as_words(values), copies, targets, as_words(out))
    return out


class SequenceExpandOp(Op):
    """Each outermost entry of the ragged x, as often as a sequence of `like` has children."""

    level: int = -1

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        checks.require_level(like, self.level, "sequence_expand", "like")
        return Spec((None, *x.shape[1:]), x.dtype, checks.require_ragged(x, "sequence_expand"))

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        bounds, copies = x.lod[0], like.lod[self.level]
        if not arrays.are_equal(bounds, bounds.size, copies.size):
            raise ValueError(
                f"sequence_expand: x has {len(bounds) - 1} sequences, but needs one for each of "
                f"the {len(copies) - 1} at level {self.level} of like. To repeat rows, use "
                "sequence_expand_as."
            )
        lod = [targets := _repeated(bounds, copies)]
        for offsets in x.lod[1:]:
            lod.append(lods.from_counts(_repeat(lods.lengths_of(offsets), bounds, copies, targets)))
            bounds = offsets.take(bounds, 0)
            targets = _repeated(bounds, copies)
        return wrap(_repeat(x.data, bounds, copies, targets), tuple(lod))

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return common(SequenceExpandGradientOp, self.level)(d_out, *inputs)


class SequenceExpandGradientOp(Op):
    """The sum over the copies of each entry of x."""

    level: int = -1

    def infer(self, d_out: LoDTensor, x: LoDTensor, like: LoDTensor) -> Spec:
        return x.spec._replace(dtype=require_floats(self, d_out))

    def forward(self, d_out: LoDTensor, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        offsets, copies = x.absolute_lod()[0], like.lod[self.level]
        out, sources = arrays.empty(d_out.data, x.data.shape), d_out.absolute_lod()[0]
        count = offsets.shape[0] - 1
        pool.sum_copies(count, offsets, as_matrix(d_out.data), copies, sources, as_matrix(out))
        return wrap(out, x.lod)

    def reads(self, index: int) -> bool:
        return index == 0


def sequence_expand(x: TensorLike, like: TensorLike, level: int = -1) -> LoDTensor:
    """Repeat entry `seq` of x as often as sequence `seq` at `level` of `like` has children.

    A dense x, (B, D), gives (B, None, D) under the LoD of `like`, as `sequence_expand_as` does.
    Of a ragged x, each copy of an outermost sequence is a sequence of its own, as a beam needs.

    >>> like = lt.LoDTensor.from_lengths(np.zeros(2), [2, 0])
    >>> sequence_expand(lt.LoDTensor.from_sequences([[1, 2], [3]]), like).to_sequences()
    [array([1, 2]), array([1, 2])]
    """
    x = as_tensor(x)
    if not x.levels:
        return sequence_expand_as(x, like, level)
    return common(SequenceExpandOp, operator.index(level))(x, as_tensor(like))
