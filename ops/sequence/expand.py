"""Repeating whole sequences."""

import operator

from lodtensor.core import lod as lods
from lodtensor.core.lod import Offsets
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence import move, pool
from lodtensor.jit.sequence.layout import as_matrix, as_words
from lodtensor.ops.sequence import checks
from lodtensor.ops.sequence.pool import sequence_expand_as
from lodtensor.ops.values import require_floats


def _repeat(values: Array, offsets: Offsets, times: Offsets) -> Array:
    """Each range of values, `times` over."""
    bounds = lods.from_counts(lods.lengths_of(offsets) * times)
    out = arrays.empty(values, (bounds.item(-1), *values.shape[1:]))
    move.repeat_sequences(len(times), offsets, as_words(values), bounds, as_words(out))
    return out


class SequenceExpandOp(Op):
    """Each outermost entry of the ragged x, as often as a sequence of `like` has children."""

    level: int = -1

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        checks.require_level(like, self.level, "sequence_expand", "like")
        return Spec((None, *x.shape[1:]), x.dtype, checks.require_ragged(x, "sequence_expand"))

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        times = like.lengths(self.level)
        if len(times) != len(x.lod[0]) - 1:
            raise ValueError(
                f"sequence_expand: x has {len(x)} sequences, but needs one for each of the "
                f"{len(times)} at level {self.level} of like. To repeat rows, use "
                "sequence_expand_as."
            )
        bounds, lod = x.lod[0], [lods.from_counts(x.lengths(0).repeat(times))]
        for offsets in x.lod[1:]:
            lod.append(lods.from_counts(_repeat(lods.lengths_of(offsets), bounds, times)))
            bounds = offsets[bounds]
        return wrap(_repeat(x.data, bounds, times), tuple(lod))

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
        offsets, times = x.absolute_lod()[0], like.lengths(self.level)
        bounds = lods.from_counts(lods.lengths_of(offsets) * times)
        out = arrays.empty(d_out.data, x.data.shape)
        pool.sum_copies(len(times), offsets, as_matrix(d_out.data), bounds, as_matrix(out))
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
