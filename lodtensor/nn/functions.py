"""Normalisations. Each is a few equations on one row, fused forward and backward."""

import operator
from collections.abc import Sequence

from lodtensor.compiler.compiled import Compiled
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.ops import reduce
from lodtensor.ops.elementwise import rsqrt, shares, sqrt
from lodtensor.ops.rowwise import (
    from_end,
    is_position_axis,
    own_axes,
    row_axis,
)
from lodtensor.ops.sequence.softmax import sequence_softmax
from lodtensor.ops.values import as_floats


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
    peak = reduce.peak_of(x, axis)
    return shares(x, peak, lambda weights: reduce.sum(weights, axis, keepdims=True))


@Compiled
def _log_softmax(x: LoDTensor, axis: int) -> LoDTensor:
    (x,) = as_floats(x)
    if not is_position_axis(x, from_end(x, axis, "log_softmax")):
        axis = _feature_axis(x, axis, "log_softmax")
    shifted, peak = reduce.below_peak(x, axis)
    return shifted - reduce.log_total(shifted, peak, axis)


def softmax(x: TensorLike, axis: int = -1) -> LoDTensor:
    """exp(x) scaled to add up to 1 along an axis. -inf gets weight 0, even if all are -inf.

    Scores of +inf share the weight equally.

    >>> softmax(np.array([[0.0, 0.0], [1000.0, -np.inf]])).data
    array([[0.5, 0.5],
           [1. , 0. ]])
    """
    return _softmax(as_tensor(x), operator.index(axis))


def log_softmax(x: TensorLike, axis: int = -1) -> LoDTensor:
    """log(softmax(x)), without underflow."""
    return _log_softmax(as_tensor(x), operator.index(axis))


_logsumexp = Compiled(reduce.logsumexp)


def logsumexp(x: TensorLike, axis: reduce.Axes = None, keepdims: bool = False) -> LoDTensor:
    """log(sum(exp(x))), without overflow. Its gradient is the softmax, also of infinities."""
    if axis is not None:
        axis = tuple(map(operator.index, axis if isinstance(axis, Sequence) else [axis]))
    return _logsumexp(as_tensor(x), axis, bool(keepdims))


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


def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> LoDTensor:
    """Bring the last axis to mean 0 and variance 1, then scale by weight and add bias."""
    weight, bias = (None if each is None else as_tensor(each) for each in (weight, bias))
    return _layer_norm(as_tensor(x), weight, bias, float(eps))


@Compiled
def _rms_norm(x: LoDTensor, weight: LoDTensor | None, eps: float) -> LoDTensor:
    (x,) = as_floats(x)
    _feature_axis(x, -1, "rms_norm")
    x = x * rsqrt(reduce.mean(x * x, -1, keepdims=True) + eps)
    return x if weight is None else x * weight


def rms_norm(x: TensorLike, weight: TensorLike | None = None, eps: float = 1e-6) -> LoDTensor:
    """Bring the last axis to a mean square of 1, then scale by weight."""
    return _rms_norm(as_tensor(x), None if weight is None else as_tensor(weight), float(eps))
