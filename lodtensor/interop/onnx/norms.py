"""Translations of the nodes that normalise."""

from collections.abc import Sequence

from lodtensor.core.graph import Variable
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.convolution import channels_first, channels_last
from lodtensor.interop.onnx.shapes import axes_of, axis_of, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.ops import reduce
from lodtensor.ops.convolution import ConvOp
from lodtensor.ops.elementwise import rsqrt, sqrt, where
from lodtensor.ops.values import cast


def _moments(x: LoDTensor, axes: Sequence[int]) -> tuple[LoDTensor, LoDTensor, LoDTensor]:
    """x less its mean, the mean, and the variance."""
    mean = reduce.mean(x, axes, keepdims=True)
    centred = x - mean
    return centred, mean, reduce.mean(centred * centred, axes, keepdims=True)


def _per_channel(x: LoDTensor, **vectors: LoDTensor) -> list[LoDTensor]:
    """For an x whose channels are last."""
    for name, each in vectors.items():
        if not shapes_agree(each.shape, x.shape[-1:]):
            raise ValueError(f"{name} has shape {each.shape}, but X has {x.shape[-1]} channels.")
    return [cast(each, x.dtype) for each in vectors.values()]


def _require_stash(stash_type: int) -> None:
    if stash_type != 1:
        raise ValueError(f"stash_type is {stash_type}, but must be 1.")


@translates("BatchNormalization")
def batch_norm(
    x: LoDTensor,
    scale: LoDTensor,
    bias: LoDTensor,
    mean: LoDTensor,
    variance: LoDTensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> LoDTensor:
    """It goes into the weights of a convolution before it, or else into the stage that reads it."""
    if training_mode or not spatial:
        raise ValueError("training_mode and spatial=0 are not supported. Export in eval mode.")
    rows = channels_last(x)
    scale, bias, mean, variance = _per_channel(rows, scale=scale, B=bias, mean=mean, var=variance)
    factor = scale * rsqrt(variance + epsilon)
    shift = bias - mean * factor
    if isinstance(rows, Variable) and isinstance(op := rows.op, ConvOp):
        source, weight, *start = rows.operands
        shift = shift + start[0] * factor if start else shift
        return channels_first(op(source, weight * factor, shift))
    return channels_first(rows * factor + shift)


@translates("InstanceNormalization")
def instance_norm(
    x: LoDTensor, scale: LoDTensor, bias: LoDTensor, *, epsilon: float = 1e-5
) -> LoDTensor:
    rows = channels_last(x)
    scale, bias = _per_channel(rows, scale=scale, B=bias)
    centred, _, variance = _moments(rows, range(1, x.ndim - 1))
    return channels_first(centred * (scale * rsqrt(variance + epsilon)) + bias)


@translates("GroupNormalization")
def group_norm(
    x: LoDTensor,
    scale: LoDTensor,
    bias: LoDTensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> LoDTensor:
    """Before opset 21, the scale and the bias had an entry for each group."""
    _require_stash(stash_type)
    rows = channels_last(x)
    grouped = rows.reshape(*sizes(rows)[:-1], num_groups, sizes(x)[1] // num_groups)
    centred, _, variance = _moments(grouped, [*range(1, x.ndim - 1), -1])
    scale, bias = (each.reshape(num_groups, -1) for each in (scale, bias))
    y = centred * (scale * rsqrt(variance + epsilon)) + bias
    return channels_first(y.reshape(sizes(rows)))


@translates("LayerNormalization")
def layer_norm(
    x: LoDTensor,
    scale: LoDTensor,
    bias: LoDTensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[LoDTensor]:
    _require_stash(stash_type)
    centred, mean, variance = _moments(x, range(axis_of(axis, x.ndim), x.ndim))
    y = centred * (factor := rsqrt(variance + epsilon)) * scale
    return [y if bias is None else y + bias, cast(mean, "float32"), cast(factor, "float32")]


@translates("RMSNormalization")
def rms_norm(
    x: LoDTensor, scale: LoDTensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> LoDTensor:
    _require_stash(stash_type)
    squares = reduce.mean(x * x, range(axis_of(axis, x.ndim), x.ndim), keepdims=True)
    return cast(x * rsqrt(squares + epsilon), scale.dtype) * scale


@translates("MeanVarianceNormalization")
def standardise(
    x: LoDTensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> LoDTensor:
    centred, _, variance = _moments(x, axes_of(list(axes or range(x.ndim)), x.ndim))
    return centred / (sqrt(variance) + epsilon)


@translates("LpNormalization")
def unit_length(x: LoDTensor, *, axis: int = -1, p: int = 2) -> LoDTensor:
    if p not in (1, 2):
        raise ValueError(f"p is {p}, but must be 1 or 2.")
    total = reduce.sum(abs(x) if p == 1 else x * x, axis, keepdims=True)
    total = where(total == 0, 1.0, total)
    return x / (total if p == 1 else sqrt(total))
