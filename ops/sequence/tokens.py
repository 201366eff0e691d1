"""Filtering and comparing sequences of ids."""

import operator

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays, ranges
from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.sequence import move, tokens
from lodtensor.jit.sequence.layout import as_words
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import FLOAT64


def _filtered(kernel: Kernel, who: str, ids: LoDTensor, *arguments: Array | int) -> LoDTensor:
    flat, before = checks.as_int64(ids, who, "ids"), ids.lod[-1]
    kept, counts = arrays.empty(flat, flat.shape), arrays.empty(flat, (len(before) - 1,))
    kernel(len(counts), before, flat, *arguments, kept, counts)
    offsets = lods.computed(ranges.add_up, len(counts), arrays.to_host(counts), lods.LONGEST)
    out = arrays.empty(flat, (offsets.item(-1),))
    move.copy_ranges(len(counts), offsets, as_words(kept), before, as_words(out))
    if ids.dtype != out.dtype:
        out = out.astype(checks.require_ids(ids, who, "ids"))
    return wrap(out, (*ids.lod[:-1], offsets))


class SequenceEraseOp(Op):
    indices = (1,)

    def infer(self, ids: LoDTensor, erased: LoDTensor) -> Spec:
        checks.require_ids(erased, "sequence_erase", "tokens")
        return checks.per_row(ids, (), checks.require_tokens(ids, "sequence_erase", "ids"))

    def forward(self, ids: LoDTensor, erased: LoDTensor) -> LoDTensor:
        flat = checks.as_int64(erased, "sequence_erase", "tokens")
        if len(flat) > tokens.FEW:
            flat = flat.copy()
            flat.sort()
        return _filtered(tokens.erase, "sequence_erase", ids, flat)

    def is_weight(self, index: int) -> bool:
        return index == 1


class CTCAlignOp(Op):
    blank: int = 0
    merge_repeated: bool = True

    def infer(self, ids: LoDTensor) -> Spec:
        return checks.per_row(ids, (), checks.require_tokens(ids, "ctc_align", "ids"))

    def forward(self, ids: LoDTensor) -> LoDTensor:
        return _filtered(tokens.collapse, "ctc_align", ids, self.blank, self.merge_repeated)


class EditDistanceOp(Op):
    normalized: bool = False

    def infer(self, hypotheses: LoDTensor, references: LoDTensor) -> Spec:
        checks.require_tokens(hypotheses, "edit_distance", "hypotheses")
        checks.require_tokens(references, "edit_distance", "references")
        return checks.per_sequence(hypotheses, (), FLOAT64 if self.normalized else checks.INT64)

    def forward(self, hypotheses: LoDTensor, references: LoDTensor) -> LoDTensor:
        who = "edit_distance"
        checks.check_paired(hypotheses.lod, references.lod, who, "hypotheses", "references")
        a = checks.as_int64(hypotheses, who, "hypotheses")
        b = checks.as_int64(references, who, "references")
        count = len(references.lod[-1]) - 1
        costs, out = arrays.empty(b, b.shape), arrays.empty(b, (count,))
        operands = hypotheses.lod[-1], a, references.lod[-1], b
        tokens.edit_distance(count, *operands, costs, out, work=len(a) * len(b) // max(count, 1))
        if self.normalized:
            out = out / arrays.beside(out, np.maximum(references.lengths(), 1))
        return wrap(out, hypotheses.lod[:-1])


def sequence_erase(ids: TensorLike, tokens: TensorLike) -> LoDTensor:
    """Drop the ids that are among `tokens`: (B, None) -> (B, None). A sequence may become empty.

    >>> sequence_erase(lt.LoDTensor.from_sequences([[1, 2, 3], [2]]), [2]).lengths()
    array([2, 0])
    """
    erased = as_tensor(list(tokens) if isinstance(tokens, set | frozenset) else tokens)
    return common(SequenceEraseOp)(as_tensor(ids), erased)


def ctc_align(ids: TensorLike, blank: int = 0, merge_repeated: bool = True) -> LoDTensor:
    """Read a CTC path: merge runs of an id, then drop the blanks. (B, None) -> (B, None).

    Greedy decoding is `ctc_align(lt.argmax(logits))`. A path of blanks gives an empty sequence.

    >>> ctc_align(lt.LoDTensor.from_sequences([[1, 1, 0, 1, 2], [0]])).data.tolist()
    [1, 1, 2]
    """
    return common(CTCAlignOp, operator.index(blank), bool(merge_repeated))(as_tensor(ids))


def edit_distance(
    hypotheses: TensorLike, references: TensorLike, normalized: bool = False
) -> LoDTensor:
    """The Levenshtein distance of each pair of sequences of ids: (B, None) twice -> (B,).

    `normalized` divides by the length of the reference, or by 1 if that is empty.

    >>> a, b = lt.LoDTensor.from_sequences([[1, 2], []]), lt.LoDTensor.from_sequences([[2], [5]])
    >>> edit_distance(a, b).data.tolist()
    [1, 1]
    """
    return common(EditDistanceOp, bool(normalized))(as_tensor(hypotheses), as_tensor(references))
