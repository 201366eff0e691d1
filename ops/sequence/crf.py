"""The linear-chain conditional random field: its loss, and its best path."""

from collections.abc import Sequence

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence import crf
from lodtensor.jit.sequence.layout import part_count, whole_vectors
from lodtensor.jit.sizes import Dim
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import FLOAT64, require_floats


def _require_scores(who: str, emissions: LoDTensor, transitions: LoDTensor) -> np.dtype:
    checks.require_ragged(emissions, who, "emissions")
    row = emissions.row_shape
    if len(row) != 1 or row == (0,):
        raise ValueError(
            f"{who}: emissions has shape {emissions.shape}, but must be (B, None, K) for K tags."
        )
    expected = (None if row[0] is None else row[0] + 2, row[0])
    if transitions.levels or not shapes_agree(transitions.shape, expected):
        raise ValueError(
            f"{who}: transitions has shape {transitions.shape}, but must be {expected}: a row of "
            "start scores, a row of end scores, then the scores [from, to]."
        )
    return require_floats(who, emissions, transitions)


def _moves(transitions: Array) -> Array:
    height, tags = transitions.shape
    moves = arrays.empty(transitions, (height, whole_vectors(tags, FLOAT64)), FLOAT64)
    crf.widen(height, transitions, moves)
    return moves


def _work(emissions: Array) -> int:
    tags: int = emissions.shape[1]
    return emissions.size * (8 + tags // 4)


def _forward_operands(
    emissions: LoDTensor, transitions: LoDTensor, labels: LoDTensor, steps: Dim
) -> tuple[Dim, *tuple[Array, ...]]:
    """What the forward algorithm takes, with room for the scores of some steps."""
    data, offsets = emissions.data, emissions.lod[-1]
    lods.require_same(emissions.lod, labels.lod, "crf_loss: emissions and labels")
    tags = checks.checked_ids(labels, data.shape[1], "crf_loss", "labels", "those are the tags")
    moves, parts = _moves(transitions.data), part_count(offsets.shape[0] - 1, data)
    span = moves.shape[1]
    ceilings, factors = arrays.empty(moves, (span,)), arrays.empty(moves, (data.shape[1], span))
    crf.exponentiate(1, moves, ceilings, factors)
    scores = arrays.empty(moves, (parts, steps, span))
    scratch = arrays.empty(moves, (parts, crf.SCRATCH_ROWS, span))
    return parts, offsets, data, tags, moves, ceilings, factors, scores, scratch


class CRFLossOp(Op):
    is_native = True

    def infer(self, emissions: LoDTensor, transitions: LoDTensor, labels: LoDTensor) -> Spec:
        dtype = _require_scores("crf_loss", emissions, transitions)
        checks.require_tokens(labels, "crf_loss", "labels")
        return checks.per_sequence(emissions, (), dtype)

    def forward(self, emissions: LoDTensor, transitions: LoDTensor, labels: LoDTensor) -> LoDTensor:
        operands = _forward_operands(emissions, transitions, labels, steps=2)
        out = arrays.empty(emissions.data, (emissions.lod[-1].shape[0] - 1,))
        crf.loss(*operands, out, work=_work(emissions.data))
        return wrap(out, emissions.lod[:-1])

    def is_weight(self, index: int) -> bool:
        return index == 1

    def passes_gradient(self, index: int) -> bool:
        return index != 2

    def gradients(
        self, wanted: Sequence[bool], d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> Sequence[LoDTensor | None]:
        return [*common(CRFLossGradientOp)(d_out, *inputs), None]


class CRFLossGradientOp(Op):
    """The gradients of the emissions and of the transitions."""

    is_native = True

    def infer(self, d_out: LoDTensor, *inputs: LoDTensor) -> list[Spec]:
        return [inputs[0].spec, inputs[1].spec]

    def forward(
        self, d_out: LoDTensor, emissions: LoDTensor, transitions: LoDTensor, labels: LoDTensor
    ) -> list[LoDTensor]:
        data, (height, tags) = emissions.data, transitions.data.shape
        operands = _forward_operands(
            emissions, transitions, labels, checks.longest(emissions.lengths())
        )
        d_emissions = arrays.zeros(data, data.shape)
        d_moves = arrays.zeros(data, (operands[0], height, whole_vectors(tags, FLOAT64)), FLOAT64)
        crf.loss_gradient(*operands, d_out.data, d_emissions, d_moves, work=_work(data))
        d_transitions = d_moves.sum(axis=0)[:, :tags].astype(data.dtype)
        return [wrap(d_emissions, emissions.lod), wrap(d_transitions)]


class CRFDecodeOp(Op):
    is_native = True

    def infer(self, emissions: LoDTensor, transitions: LoDTensor) -> Spec:
        _require_scores("crf_decode", emissions, transitions)
        return checks.per_row(emissions, (), checks.INT64)

    def forward(self, emissions: LoDTensor, transitions: LoDTensor) -> LoDTensor:
        data, offsets, moves = emissions.data, emissions.lod[-1], _moves(transitions.data)
        parts = part_count(offsets.shape[0] - 1, data)
        scores = arrays.empty(moves, (parts, checks.longest(emissions.lengths()), moves.shape[1]))
        out = arrays.empty(data, (data.shape[0],), checks.INT64)
        crf.decode(parts, offsets, data, moves, scores, out, work=_work(data))
        return wrap(out, emissions.lod)

    def is_weight(self, index: int) -> bool:
        return index == 1


def crf_loss(emissions: TensorLike, transitions: TensorLike, labels: TensorLike) -> LoDTensor:
    """Each sequence's negative log-likelihood: (B, None, K), (K + 2, K) and (B, None) -> (B,).

    The rows of `transitions` are the start scores, the end scores, then the scores [from, to].
    A score of -inf forbids: labels that use one cost inf, and pass no gradient. An empty
    sequence costs 0.

    >>> emissions = lt.LoDTensor.from_lengths(np.zeros((2, 2)), [2, 0])
    >>> labels = lt.LoDTensor.from_sequences([[0, 1], []])
    >>> np.exp(crf_loss(emissions, np.zeros((4, 2)), labels).data).round(6).tolist()
    [4.0, 1.0]
    """
    return common(CRFLossOp)(*checks.as_float_pair(emissions, transitions), as_tensor(labels))


def crf_decode(emissions: TensorLike, transitions: TensorLike) -> LoDTensor:
    """The tags of each sequence's best path: (B, None, K) and (K + 2, K) -> (B, None).

    `transitions` is as for `crf_loss`. Ties go to the lowest tag, from the last step backwards.

    >>> emissions = lt.LoDTensor.from_sequences([[[0.0, 1.0], [0.0, 0.0]]])
    >>> crf_decode(emissions, np.zeros((4, 2))).data.tolist()
    [1, 0]
    """
    return common(CRFDecodeOp)(*checks.as_float_pair(emissions, transitions))
