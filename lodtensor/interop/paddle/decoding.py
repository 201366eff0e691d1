"""Paddle's CRF, CTC and edit distance ops."""

import math

import numpy as np

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.paddle.layout import column, scalars
from lodtensor.interop.paddle.vocabulary import translates
from lodtensor.ops import reduce
from lodtensor.ops.elementwise import maximum, where
from lodtensor.ops.sequence import tokens
from lodtensor.ops.sequence.crf import crf_decode, crf_loss
from lodtensor.ops.sequence.ctc import ctc_loss
from lodtensor.ops.sequence.pad import sequence_lengths
from lodtensor.ops.values import FLOAT32, cast, stop_gradient, zeros_like


@translates("linear_chain_crf", "LogLikelihood")
def linear_chain_crf(Emission: LoDTensor, Transition: LoDTensor, Label: LoDTensor) -> LoDTensor:
    """Despite the slot's name, this is the negative log-likelihood."""
    return column(crf_loss(Emission, Transition, scalars(Label)))


@translates("crf_decoding", "ViterbiPath")
def crf_decoding(
    Emission: LoDTensor, Transition: LoDTensor, Label: LoDTensor | None = None
) -> LoDTensor:
    path = crf_decode(Emission, Transition)
    return column(path if Label is None else cast(path == scalars(Label), np.int64))


@translates("warpctc", "Loss")
def warpctc(
    Logits: LoDTensor, Label: LoDTensor, *, blank: int = 0, norm_by_times: bool = False
) -> LoDTensor:
    loss = ctc_loss(Logits, scalars(Label), blank)
    if norm_by_times:  # Paddle divides the gradient by the frames, and leaves the loss alone
        value, frames = stop_gradient(loss), maximum(sequence_lengths(Logits), 1)
        scale = cast(1 / cast(frames, FLOAT32), loss.dtype)  # in float32, whatever the loss is
        loss = value + where(value < math.inf, loss - value, 0.0) * scale
    return column(loss)


@translates("ctc_align", "Output")
def ctc_align(
    Input: LoDTensor, *, blank: int = 0, merge_repeated: bool = True, padding_value: int = 0
) -> LoDTensor:
    """`padding_value` fills up Paddle's padded form, and there is nothing to fill here."""
    return column(tokens.ctc_align(scalars(Input), blank, merge_repeated))


@translates("edit_distance", "Out", "SequenceNum")
def edit_distance(Hyps: LoDTensor, Refs: LoDTensor, *, normalized: bool = False) -> list[LoDTensor]:
    distances = tokens.edit_distance(scalars(Hyps), scalars(Refs), normalized)
    count = reduce.sum(zeros_like(sequence_lengths(Hyps)) + 1)
    return [column(cast(distances, np.float32)), count.reshape(1)]
