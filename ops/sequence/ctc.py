"""The loss of connectionist temporal classification."""

import operator

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import target
from lodtensor.jit.sequence import ctc
from lodtensor.jit.sequence.layout import part_count, whole_vectors
from lodtensor.jit.sizes import Dim
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import FLOAT64, require_floats

COST = 16  # of one state in one frame, relative to copying an element


def _forward_operands(
    logits: LoDTensor, labels: LoDTensor, blank: int, steps: Dim
) -> tuple[tuple[Dim, *tuple[Array | int, ...]], Dim]:
    """What the forward algorithm takes, with room for the scores of some steps, and its work."""
    data, offsets = logits.data, logits.lod[-1]
    classes = data.shape[1]
    checks.check_paired(logits.lod, labels.lod, "ctc_loss", "logits", "labels")
    if not 0 <= blank < classes:
        raise IndexError(f"ctc_loss: blank is {blank}, but must be a class in [0, {classes}).")
    ids = checks.checked_ids(labels, classes, "ctc_loss", "labels", "those are the classes")
    if len(ids) and (is_blank := ids == blank)[at := is_blank.argmax()]:
        raise ValueError(
            f"ctc_loss: labels holds the blank, {blank}, at position {int(at)}, but may hold only "
            "other classes. Number them around the blank, or pass another blank=."
        )
    states = 2 * checks.longest(lods.lengths_of(labels.lod[-1])) + 1
    span = whole_vectors(states + 2 * ctc.MARGIN + target.lanes(FLOAT64), FLOAT64)
    parts = part_count(len(offsets) - 1, data)
    totals = arrays.empty(data, (len(data), 2), FLOAT64)
    scores = arrays.empty(totals, (parts, steps, span))
    scratch = arrays.empty(totals, (parts, ctc.SCRATCH_ROWS, span))
    work = len(data) * (states * COST + classes)
    return (parts, offsets, data, labels.lod[-1], ids, blank, totals, scores, scratch), work


class CTCLossOp(Op):
    blank: int = 0

    def infer(self, logits: LoDTensor, labels: LoDTensor) -> Spec:
        checks.require_ragged(logits, "ctc_loss", "logits")
        checks.require_tokens(labels, "ctc_loss", "labels")
        if len(logits.row_shape) != 1:
            raise ValueError(
                f"ctc_loss: logits has shape {logits.shape}, but must be (B, None, C)."
            )
        return checks.per_sequence(logits, (), require_floats("ctc_loss", logits))

    def forward(self, logits: LoDTensor, labels: LoDTensor) -> LoDTensor:
        operands, work = _forward_operands(logits, labels, self.blank, steps=2)
        out = arrays.empty(logits.data, (len(logits.lod[-1]) - 1,))
        ctc.loss(*operands, out, work=work)
        return wrap(out, logits.lod[:-1])

    def passes_gradient(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return common(CTCLossGradientOp, self.blank)(d_out, *inputs)


class CTCLossGradientOp(Op):
    blank: int = 0

    def infer(self, d_out: LoDTensor, logits: LoDTensor, labels: LoDTensor) -> Spec:
        return logits.spec

    def forward(self, d_out: LoDTensor, logits: LoDTensor, labels: LoDTensor) -> LoDTensor:
        steps = checks.longest(logits.lengths()) + 1
        operands, work = _forward_operands(logits, labels, self.blank, steps)
        d_logits = arrays.empty(logits.data, logits.data.shape)
        ctc.loss_gradient(*operands, d_out.data, d_logits, work=work)
        return wrap(d_logits, logits.lod)


def ctc_loss(logits: TensorLike, labels: TensorLike, blank: int = 0) -> LoDTensor:
    """Each label's negative log-probability under CTC: (B, None, C) and (B, None) -> (B,).

    Softmax is applied to the logits, so log-probabilities serve too. A label that cannot be
    aligned to its frames costs inf, and passes no gradient. No frames and no label cost 0.

    >>> logits = lt.LoDTensor.from_lengths(np.zeros((3, 2)), [1, 2])
    >>> np.exp(-ctc_loss(logits, lt.LoDTensor.from_sequences([[1, 1], [1]])).data).round(6).tolist()
    [0.0, 0.75]
    """
    return common(CTCLossOp, operator.index(blank))(checks.as_float(logits), as_tensor(labels))
