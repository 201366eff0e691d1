"""Losses. Each is a few equations on one row, fused forward and backward."""

import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from lodtensor.compiler.compiled import Compiled
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Shape, TensorLike, as_tensor
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import may_hold
from lodtensor.ops import reduce
from lodtensor.ops.elementwise import softplus, where
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.rowwise import RowWiseOp, size_of
from lodtensor.ops.shape import insert_axis
from lodtensor.ops.values import arange, as_floats, cast


class LabelsOp(RowWiseOp):
    """Labels, checked against the logits and converted to their dtype. Ignored ones become -1."""

    ignore_index: int | None = None

    is_cheap = False  # on a GPU, the check waits

    def shape(self, labels: LoDTensor, logits: LoDTensor) -> Shape:
        if not logits.ndim or not shapes_agree(labels.shape, logits.shape[:-1]):
            raise ValueError(
                f"cross_entropy: logits of shape {logits.shape} need labels of shape "
                f"{logits.shape[:-1]}, but got {labels.shape}. Soft targets must be floats."
            )
        if not may_hold(2 ** np.finfo(logits.dtype).nmant - size_of(logits, -1), ">="):
            raise ValueError(f"cross_entropy: {logits.shape[-1]} classes need float64 logits.")
        return labels.shape

    def dtype(self, labels: LoDTensor, logits: LoDTensor) -> np.dtype:
        return logits.dtype

    def compute(self, labels: Array, logits: Array) -> Array:
        classes = logits.shape[-1]
        if labels.dtype.kind not in "iub" and not arrays.are_equal(labels, labels.size, 0):
            raise TypeError(f"cross_entropy: labels must be integers, not {labels.dtype}.")
        values = labels.astype(logits.dtype)
        stray = (values < 0) | (values >= classes)
        if self.ignore_index is not None:
            is_ignored = labels.astype(np.int64, copy=False) == self.ignore_index
            values, stray = np.where(is_ignored, -1, values), stray & ~is_ignored
        if planner := arrays.planner_of(stray):
            planner.require(~stray)
        elif stray.any():
            raise ValueError(
                f"cross_entropy: label {labels[stray][0]} is out of range for {classes} classes. "
                "To leave such rows out, pass ignore_index=."
            )
        return values

    def reads(self, index: int) -> bool:
        return index == 0

    def passes_gradient(self, index: int) -> bool:
        return False

    def __repr__(self) -> str:
        return "cross_entropy"


@Compiled
def _cross_entropy(
    logits: LoDTensor,
    labels: LoDTensor,
    reduction: str,
    ignore_index: int | None,
    weight: LoDTensor | None,
    smoothing: float,
) -> LoDTensor:
    (logits,) = as_floats(logits)
    labels = _cut_like(labels, logits)
    is_soft = labels.dtype.kind == "f" and labels.ndim == logits.ndim > 0
    if is_soft:
        _require_alike("cross_entropy", "logits", logits, labels)
        if ignore_index is not None:
            raise ValueError("cross_entropy: ignore_index needs integer labels, not soft targets.")
    else:
        labels = LabelsOp(ignore_index)(labels, logits)
    if weight is not None and not shapes_agree(weight.shape, logits.shape[-1:]):
        raise ValueError(
            f"cross_entropy: weight has shape {weight.shape}, but needs one number for each "
            f"class: {logits.shape[-1:]}."
        )
    shifted, peak = reduce.below_peak(logits, -1)
    log_total = reduce.log_total(shifted, peak, -1)
    costs, count = log_total - shifted, None
    weight = None if weight is None else cast(weight, logits.dtype)
    if is_soft:
        costs = where((labels == 0) & (costs == np.inf), 0.0, costs)
        losses = reduce.sum(_weighted(costs, weight) * cast(labels, logits.dtype), -1)
    else:
        is_label = arange(size_of(logits, -1), logits.dtype) == insert_axis(labels, -1)
        losses = log_total[..., 0] - reduce.sum(where(is_label, shifted, 0.0), -1)
        if weight is not None:
            count = reduce.sum(where(is_label, weight, 0.0), -1)
            losses *= count
    if smoothing:
        losses = losses * (1 - smoothing) + reduce.mean(_weighted(costs, weight), -1) * smoothing
    if ignore_index is not None:
        losses = where(labels < 0, 0.0, losses)
        count = cast(labels >= 0, logits.dtype) if count is None else count
    if count is not None and reduction == "mean":
        return reduce.sum(losses) / reduce.sum(count)
    return _reduced(losses, reduction)


def _weighted(x: LoDTensor, weight: LoDTensor | None) -> LoDTensor:
    return x if weight is None else x * cast(weight, x.dtype)


def _require_alike(who: str, name: str, x: LoDTensor, targets: LoDTensor) -> None:
    if not shapes_agree(x.shape, targets.shape):
        advice = (
            "Broadcasting them would compare every row with every other."
            if targets.ndim
            else f"For one target everywhere, pass lt.zeros_like({name}) + target."
        )
        raise ValueError(
            f"{who}: {name} have shape {x.shape}, but targets have {targets.shape}. {advice}"
        )


REDUCTIONS: dict[str, Callable[[LoDTensor], LoDTensor]] = {
    "mean": reduce.mean,
    "sum": reduce.sum,
    "none": as_tensor,
}


def _reduced(losses: LoDTensor, reduction: str) -> LoDTensor:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}, but must be one of {list(REDUCTIONS)}.")
    return REDUCTIONS[reduction](losses)


def _cut_like(targets: TensorLike, x: LoDTensor) -> LoDTensor:
    """Targets for a ragged x may also come as plain rows."""
    targets = as_tensor(targets)
    return lod_reset(targets, x) if x.levels and targets.ndim and not targets.levels else targets


def cross_entropy(
    logits: LoDTensor | ArrayLike,
    labels: LoDTensor | ArrayLike,
    reduction: str = "mean",
    *,
    ignore_index: int | None = None,
    weight: LoDTensor | ArrayLike | None = None,
    label_smoothing: float = 0.0,
) -> LoDTensor:
    """-log_softmax(logits)[label] for each row: (..., K) and (...). "none" keeps the LoD.

    Floats of shape (..., K) in place of the labels are soft targets. The keywords are PyTorch's:
    rows labelled `ignore_index` cost nothing, `weight` has a factor for each class, and
    `label_smoothing` is the share of each target that is spread over all classes. With integer
    labels, "mean" divides by the weights of the rows that count, so it is NaN if none does.

    >>> round(float(cross_entropy(np.zeros((3, 2)), [0, 1, -100], ignore_index=-100)), 4)
    0.6931
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"cross_entropy: label_smoothing is {label_smoothing}, but must be in [0, 1]."
        )
    return _cross_entropy(
        as_tensor(logits),
        as_tensor(labels),
        reduction,
        None if ignore_index is None else operator.index(ignore_index),
        None if weight is None else as_tensor(weight),
        float(label_smoothing),
    )


@Compiled
def _binary_cross_entropy(
    logits: LoDTensor,
    targets: LoDTensor,
    reduction: str,
    weight: LoDTensor | None,
    pos_weight: LoDTensor | None,
) -> LoDTensor:
    (logits,) = as_floats(logits)
    targets = cast(_cut_like(targets, logits), logits.dtype)
    _require_alike("binary_cross_entropy", "logits", logits, targets)
    losses = _weighted(targets, pos_weight) * softplus(-logits) + (1 - targets) * softplus(logits)
    losses = _weighted(losses, weight)
    if losses.ndim != logits.ndim or not shapes_agree(losses.shape, logits.shape):
        raise ValueError(
            f"binary_cross_entropy: the weights widen logits of shape {logits.shape} to "
            f"{losses.shape}. They must broadcast to the logits."
        )
    return _reduced(losses, reduction)


def binary_cross_entropy(
    logits: LoDTensor | ArrayLike,
    targets: LoDTensor | ArrayLike,
    reduction: str = "mean",
    *,
    weight: LoDTensor | ArrayLike | None = None,
    pos_weight: LoDTensor | ArrayLike | None = None,
) -> LoDTensor:
    """The loss of sigmoid(logits) against targets from 0 to 1 of the same shape, for each element.

    As in PyTorch's `binary_cross_entropy_with_logits`, `weight` scales each loss, and `pos_weight`
    its positive term.

    >>> round(float(binary_cross_entropy([0.0, 50.0], [0, 1], "sum")), 4)
    0.6931
    """
    weights = (None if each is None else as_tensor(each) for each in (weight, pos_weight))
    return _binary_cross_entropy(as_tensor(logits), as_tensor(targets), reduction, *weights)


@Compiled
def _squared_error(predictions: LoDTensor, targets: LoDTensor, reduction: str) -> LoDTensor:
    targets = _cut_like(targets, predictions)
    _require_alike("squared_error", "predictions", predictions, targets)
    return _reduced((predictions - targets) ** 2, reduction)


def squared_error(
    predictions: TensorLike, targets: TensorLike, reduction: str = "mean"
) -> LoDTensor:
    """(predictions - targets) ** 2 for each element. The shapes must be equal."""
    return _squared_error(as_tensor(predictions), as_tensor(targets), reduction)
