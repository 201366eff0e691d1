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
from lodtensor.jit.plan import Dims
from lodtensor.jit.sequence import move
from lodtensor.jit.sequence.layout import as_words
from lodtensor.ops.join import ConcatOp
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import cast, promoted, zeros_like


def _starts(bounds: Sequence[Offsets], joined: Offsets) -> list[Offsets]:
    """Where each input's ranges go, within the `joined` ranges that are the sums of all."""
    starts = [joined[:-1]]
    for each in bounds[:-1]:
        starts.append(lods.lengths_of(each))
        starts[-1] += starts[-2]
    return starts


def _interleave(parts: Sequence[Array], bounds: Sequence[Offsets], joined: Offsets) -> Array:
    out = arrays.empty(parts[0], (joined.item(-1), *parts[0].shape[1:]))
    words = as_words(out)
    for at, starts in enumerate(_starts(bounds, joined)):
        move.copy_ranges(len(starts), bounds[at], as_words(parts[at]), bounds[at], words, starts)
    return out


class SequenceConcatOp(Op):
    """`axis` counts the axes of `.data`, so that 0 runs along the sequences of `level`."""

    axis: int = 0
    level: int = 0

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
        levels = first.levels
        level = self.level % levels
        outer = first.lod[: level + 1]
        bounds = [joined := outer[-1]]
        for at in range(1, len(inputs)):
            other = inputs[at].lod[: level + 1]
            checks.check_paired(outer, other, "sequence_concat", "xs[0]", f"xs[{at}]")
            bounds.append(other[-1])
            joined = lods.frozen(joined + other[-1])
        lod = [*outer[:-1], joined]
        for depth in range(level + 1, levels):
            lengths = _interleave([x.lengths(depth) for x in inputs], bounds, joined)
            lod.append(lods.from_counts(lengths))
            bounds = [x.lod[depth][each] for x, each in zip(inputs, bounds, strict=True)]
            joined = lod[-1][joined]
        return wrap(_interleave([each.data for each in inputs], bounds, joined), tuple(lod))

    def gradients(
        self, wanted: Sequence[bool], d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> Sequence[LoDTensor | None]:
        if across := self.across_rows(inputs[0]):
            return across.gradients(wanted, d_out, out, *inputs)
        return common(SequenceConcatGradientOp, self.level)(d_out, *inputs)


class SequenceConcatGradientOp(Op):
    """A concatenation, split back into tensors like the other inputs."""

    level: int = 0

    def infer(self, joined: LoDTensor, *likes: LoDTensor) -> list[Spec]:
        return [like.spec._replace(dtype=joined.dtype) for like in likes]

    def forward(self, joined: LoDTensor, *likes: LoDTensor) -> list[LoDTensor]:
        bounds = [lods.absolute(like.lod)[self.level] for like in likes]
        places = _starts(bounds, lods.absolute(joined.lod)[self.level])
        words, parts = as_words(joined.data), []
        for like, offsets, starts in zip(likes, bounds, places, strict=True):
            out = arrays.empty(joined.data, like.data.shape)
            move.copy_ranges(len(starts), offsets, words, starts, as_words(out), offsets)
            parts.append(wrap(out, like.lod))
        return parts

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
    parts = list(map(as_tensor, xs))
    if len({(x.dtype, x.row_shape if axis == 0 else ()) for x in parts}) > 1:
        parts = _in_one_form(parts)
    return common(SequenceConcatOp, operator.index(axis), operator.index(level))(*parts)
