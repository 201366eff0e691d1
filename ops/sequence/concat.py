"""Joining the sequences of several batches, one to one."""

import operator
import typing
from collections.abc import Iterable, Sequence

from lodtensor.core import lod as lods
from lodtensor.core.lod import Offsets
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.plan import Dims
from lodtensor.jit.sequence import move
from lodtensor.jit.sequence.layout import as_words
from lodtensor.ops.join import ConcatOp
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import cast, promoted, zeros_like


def _in_pairs(
    kernel: Kernel, parts: Sequence[Array], bounds: Sequence[Offsets], joined: Offsets, whole: Array
) -> None:
    """Move the parts' ranges to or from the `joined` ranges of the whole, two parts at a time."""
    count, starts, words = joined.shape[0] - 1, joined, as_words(whole)
    for at in range(0, len(parts), 2):
        if at:
            starts = starts[:count] + lods.lengths_of(bounds[at - 2] + bounds[at - 1])
        first = bounds[at], as_words(parts[at])
        if at + 1 < len(parts):
            second = bounds[at + 1], as_words(parts[at + 1])
        else:
            second = arrays.zeros(joined, joined.shape), first[1]
        kernel(count, *first, *second, starts, words)


def _interleave(parts: Sequence[Array], bounds: Sequence[Offsets], joined: Offsets) -> Array:
    out = arrays.empty(parts[0], (joined.item(-1), *parts[0].shape[1:]))
    _in_pairs(move.interleave, parts, bounds, joined, out)
    return out


class SequenceConcatOp(Op):
    """`axis` counts the axes of `.data`, so that 0 runs along the sequences of `level`."""

    axis: int = 0
    level: int = 0

    is_native = True

    def across_rows(self, x: LoDTensor) -> ConcatOp | None:
        """The op that does the job if the axis is one of a row's."""
        if self.axis == 0:
            return None
        rank = len(x.row_shape) + 1
        if not -rank <= self.axis < rank:
            raise ValueError(
                f"sequence_concat: axis is {self.axis}, but rows of shape {x.row_shape} allow 0 "
                f"(along the sequences) to {rank - 1}."
            )
        return ConcatOp(self.axis % rank - rank) if self.axis % rank else None

    def infer(self, *inputs: LoDTensor) -> Spec:
        if not inputs:
            raise ValueError("sequence_concat: xs is empty, but needs at least one tensor.")
        first = inputs[0]
        checks.require_level(first, self.level, "sequence_concat", "xs[0]")
        if across := self.across_rows(first):
            return across.infer(*inputs)
        for at, each in enumerate(inputs[1:], 1):
            is_alike = each.levels == first.levels and each.dtype == first.dtype
            if not (is_alike and shapes_agree(each.row_shape, first.row_shape)):
                raise ValueError(
                    f"sequence_concat: xs[{at}] is {each.spec} and xs[0] is {first.spec}, but "
                    "they need the same number of levels, row shape and dtype."
                )
        return first.spec

    def forward(self, *inputs: LoDTensor) -> LoDTensor:
        first = inputs[0]
        if across := self.across_rows(first):
            return across.forward(*inputs)
        lod = first.lod
        level = self.level % len(lod)
        outer, parts = lod[: level + 1], [first.data]
        bounds = [joined := lod[level]]
        for at in range(1, len(inputs)):
            other = inputs[at].lod[: level + 1]
            checks.check_paired(outer, other, "sequence_concat", "xs[0]", f"xs[{at}]")
            bounds.append(other[level])
            parts.append(inputs[at].data)
            joined = lods.frozen(joined + other[level])
        levels = (*lod[:level], joined)
        for depth in range(level + 1, len(lod)):
            lengths = _interleave([x.lengths(depth) for x in inputs], bounds, joined)
            levels += (lods.from_counts(lengths),)
            bounds = [x.lod[depth].take(each, 0) for x, each in zip(inputs, bounds, strict=True)]
            joined = lods.frozen(levels[-1].take(joined, 0))
        return wrap(_interleave(parts, bounds, joined), levels)

    def gradients(
        self, wanted: Sequence[bool], d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> Sequence[LoDTensor | None]:
        if across := self.across_rows(inputs[0]):
            return across.gradients(wanted, d_out, out, *inputs)
        return common(SequenceConcatGradientOp, self.level)(d_out, *inputs)


class SequenceConcatGradientOp(Op):
    """A concatenation, split back into tensors like the other inputs."""

    level: int = 0

    is_native = True

    def infer(self, joined: LoDTensor, *likes: LoDTensor) -> list[Spec]:
        return [like.spec._replace(dtype=joined.dtype) for like in likes]

    def forward(self, joined: LoDTensor, *likes: LoDTensor) -> list[LoDTensor]:
        bounds = [lods.absolute(like.lod)[self.level] for like in likes]
        parts = [arrays.empty(joined.data, like.data.shape) for like in likes]
        _in_pairs(move.separate, parts, bounds, lods.absolute(joined.lod)[self.level], joined.data)
        return [wrap(part, like.lod) for part, like in zip(parts, likes, strict=True)]

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: list[LoDTensor | None], out: list[LoDTensor], *inputs: LoDTensor
    ) -> LoDTensor:
        parts = [zeros_like(y) if d is None else d for d, y in zip(d_out, out, strict=True)]
        return SequenceConcatOp(0, self.level)(*parts)


def _in_one_form(parts: list[LoDTensor]) -> list[LoDTensor]:
    """The parts in one dtype. One that has no rows has no say in that, nor in the row shape."""
    is_void = [x.trace is None and x.levels > 0 and x.data.shape == (0,) for x in parts]
    if all(is_void):
        return promoted(*parts)
    full = promoted(*[x for x, void in zip(parts, is_void, strict=True) if not void])
    shape = typing.cast(Dims, (0, *full[0].row_shape))
    dtype, rest = full[0].dtype, iter(full)
    return [
        cast(wrap(x.data.reshape(shape), x.lod), dtype) if void else next(rest)
        for x, void in zip(parts, is_void, strict=True)
    ]


def sequence_concat(xs: Iterable[TensorLike], axis: int = 0, level: int = 0) -> LoDTensor:
    """Join matching sequences: (B, None, D) each -> (B, None, D).

    With `axis=0`, each sequence of `level` (0 is outermost) gets the children of `xs[0]`, then
    those of `xs[1]`, and so on; the levels above must be equal. Another axis is one of `.data`:
    it joins the rows side by side, and the LoDs must be equal.

    >>> a, b = lt.LoDTensor.from_sequences([[1], []]), lt.LoDTensor.from_sequences([[2], [3]])
    >>> sequence_concat([a, b]).to_sequences()
    [array([1, 2]), array([3])]
    """
    if isinstance(axis, LoDTensor):
        raise TypeError("sequence_concat takes its tensors in one list: sequence_concat([a, b]).")
    parts = list(map(as_tensor, xs))
    for x in parts[1:]:
        if x.dtype != parts[0].dtype or (axis == 0 and x.row_shape != parts[0].row_shape):
            parts = _in_one_form(parts)
            break
    return common(SequenceConcatOp, operator.index(axis), operator.index(level))(*parts)
