"""Normalisations and losses. Each is a few equations on one row, fused forward and backward."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lodtensor.compiler.compiled import Compiled
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.jit import arrays
from lodtensor.jit.sizes import may_hold
from lodtensor.ops import reduce
from lodtensor.ops.elementwise import shares, sqrt, where
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.rowwise import (
    RowWiseOp,
    from_end,
    is_position_axis,
    own_axes,
    row_axis,
    shapes_agree,
)
from lodtensor.ops.sequence.softmax import sequence_softmax
from lodtensor.ops.shape import insert_axis
from lodtensor.ops.values import arange, as_floats, stop_gradient


def _feature_axis(x: LoDTensor, axis: int, who: str) -> int:
    if not own_axes(x):
        raise ValueError(
            f"{who}: shape {x.shape} has no axis of features. To work along sequences, see "
            "sequence_softmax and sequence_pool."
        )
    return row_axis(x, axis, who, "sequence_softmax")


@Compiled
def _softmax(x: LoDTensor, axis: int) -> LoDTensor:
    (x,) = as_floats(x)
    if is_position_axis(x, from_end(x, axis, "softmax")):
        return sequence_softmax(x)
    axis = _feature_axis(x, axis, "softmax")
    peak = reduce.amax(stop_gradient(x), axis, keepdims=True)
    return shares(x, peak, lambda weights: reduce.sum(weights, axis, keepdims=True))


@Compiled
def _log_softmax(x: LoDTensor, axis: int) -> LoDTensor:
    (x,) = as_floats(x)
    if not is_position_axis(x, from_end(x, axis, "log_softmax")):
        axis = _feature_axis(x, axis, "log_softmax")
    shifted, peak = reduce.below_peak(x, axis)
    return shifted - reduce.log_total(shifted, peak, axis)


def softmax(x: Any, axis: int = -1) -> LoDTensor:
    """exp(x) scaled to add up to 1 along an axis. -inf gets weight 0, even if all are -inf.

    Scores of +inf share the weight equally.

    >>> softmax(np.array([[0.0, 0.0], [1000.0, -np.inf]])).data
    array([[0.5, 0.5],
           [1. , 0. ]])
    """
    return _softmax(as_tensor(x), operator.index(axis))


def log_softmax(x: Any, axis: int = -1) -> LoDTensor:
    """log(softmax(x)), without underflow."""
    return _log_softmax(as_tensor(x), operator.index(axis))


@Compiled
def _layer_norm(
    x: LoDTensor, weight: LoDTensor | None, bias: LoDTensor | None, eps: float
) -> LoDTensor:
    (x,) = as_floats(x)
    _feature_axis(x, -1, "layer_norm")
    x = x - reduce.mean(x, -1, keepdims=True)
    x = x * (1 / sqrt(reduce.mean(x * x, -1, keepdims=True) + eps))
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> LoDTensor:
    """Bring the last axis to mean 0 and variance 1, then scale by weight and add bias."""
    weight, bias = (None if each is None else as_tensor(each) for each in (weight, bias))
    return _layer_norm(as_tensor(x), weight, bias, float(eps))


class LabelsOp(RowWiseOp):
    """Labels, checked against the logits and converted to their dtype."""

    is_cheap = False  # on a GPU, the check waits

    def shape(self, labels: LoDTensor, logits: LoDTensor) -> Any:
        if not logits.ndim or not shapes_agree(labels.shape, logits.shape[:-1]):
            raise ValueError(
                f"cross_entropy: logits of shape {logits.shape} need labels of shape "
                f"{logits.shape[:-1]}, but got {labels.shape}."
            )
        if not may_hold(2 ** np.finfo(logits.dtype).nmant - logits.shape[-1], ">="):
            raise ValueError(f"cross_entropy: {logits.shape[-1]} classes need float64 logits.")
        return labels.shape

    def dtype(self, labels: LoDTensor, logits: LoDTensor) -> np.dtype[Any]:
        return logits.dtype

    def compute(self, labels: Any, logits: Any) -> Any:
        classes = logits.shape[-1]
        if labels.dtype.kind not in "iub" and not arrays.are_equal(labels, labels.size, 0):
            raise TypeError(f"cross_entropy: labels must be integers, not {labels.dtype}.")
        values = labels.astype(logits.dtype)
        stray = (values < 0) | (values >= classes)
        if planner := arrays.planner_of(stray):
            planner.require(~stray)
        elif stray.any():
            raise ValueError(
                f"cross_entropy: label {labels[stray][0]} is out of range for {classes} classes."
            )
        return values

    def reads(self, index: int) -> bool:
        return index == 0

    def passes_gradient(self, index: int) -> bool:
        return False


@Compiled
def _cross_entropy(logits: LoDTensor, labels: LoDTensor, reduction: str) -> LoDTensor:
    (logits,) = as_floats(logits)
    label = LabelsOp()(_cut_like(labels, logits), logits)
    shifted, peak = reduce.below_peak(logits, -1)
    is_label = arange(logits.shape[-1], logits.dtype) == insert_axis(label, -1)
    picked = reduce.sum(where(is_label, shifted, 0.0), -1)
    return _reduced(reduce.log_total(shifted, peak, -1)[..., 0] - picked, reduction)


REDUCTIONS: dict[str, Callable[[LoDTensor], LoDTensor]] = {
    "mean": reduce.mean,
    "sum": reduce.sum,
    "none": as_tensor,
}


def _reduced(losses: LoDTensor, reduction: str) -> LoDTensor:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {list(REDUCTIONS)}.")
    return REDUCTIONS[reduction](losses)


def _cut_like(targets: Any, x: LoDTensor) -> LoDTensor:
    """Targets for a ragged x may also come as plain rows."""
    targets = as_tensor(targets)
    return lod_reset(targets, x) if x.levels and not targets.levels else targets


def cross_entropy(logits: Any, labels: Any, reduction: str = "mean") -> LoDTensor:
    """-log_softmax(logits)[label] for each row: (..., K) and (...). "none" keeps the LoD.

    >>> round(float(cross_entropy(np.zeros((3, 2)), [0, 1, 1])), 4)
    0.6931
    """
    return _cross_entropy(as_tensor(logits), as_tensor(labels), reduction)


def squared_error(predictions: Any, targets: Any, reduction: str = "mean") -> LoDTensor:
    """(predictions - targets) ** 2 for each element. The shapes must be equal."""
    predictions = as_tensor(predictions)
    targets = _cut_like(targets, predictions)
    if not shapes_agree(predictions.shape, targets.shape):
        raise ValueError(
            f"squared_error: predictions have shape {predictions.shape}, but targets have "
            f"{targets.shape}. Broadcasting them would compare every row with every other."
        )
    return _reduced((predictions - targets) ** 2, reduction)
