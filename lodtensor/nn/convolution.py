"""Convolutions: of dense arrays, along sequences, and as a layer."""

import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lodtensor.compiler.compiled import Compiled
from lodtensor.core.shapes import agree
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.jit.convolution import Padding
from lodtensor.nn.module import Module, require_size, uniform
from lodtensor.ops.convolution import Convolving, ConvOp, transposed, weight_shape
from lodtensor.ops.sequence.convolution import SequenceConvOp
from lodtensor.ops.values import as_floats, cast

Tensor: TypeAlias = LoDTensor | ArrayLike
PerAxis: TypeAlias = int | Sequence[int]
Pads: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]


def _integer(value: object, name: str) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but is {value!r}.")
    return int(value)


def _each(value: object, count: int, name: str) -> list[object]:
    values = list(value) if isinstance(value, tuple | list | np.ndarray) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} is {value}, but must be one integer or have {count} entries.")
    return values


def _per_axis(value: object, count: int, name: str) -> tuple[int, ...]:
    return tuple([_integer(each, name) for each in _each(value, count, name)])


def _conv_op(
    who: str, weight: LoDTensor, stride: PerAxis, padding: Pads, dilation: PerAxis, groups: int
) -> ConvOp:
    kernel = weight_shape(weight)[:-2]
    if not 1 <= len(kernel) <= 3 or weight.levels:
        raise ValueError(
            f"{who}: weight has shape {weight.shape}, but must be (*kernel, D / groups, F), with "
            "a kernel of one to three axes."
        )
    steps = _per_axis(stride, len(kernel), f"{who}: stride")
    gaps = _per_axis(dilation, len(kernel), f"{who}: dilation")
    if isinstance(padding, str):
        if padding not in ("same", "valid") or (padding == "same" and max(steps) > 1):
            raise ValueError(
                f"{who}: padding is {padding!r}, but must be 'valid', 'same' with a stride of 1, "
                "an integer, or a (before, after) for each axis."
            )
        totals = [(k - 1) * gap * (padding == "same") for k, gap in zip(kernel, gaps, strict=True)]
        padding = [(total // 2, total - total // 2) for total in totals]
    name = f"{who}: padding"
    if len(kernel) == 1 and np.shape(padding) == (2,):  # the only axis's (before, after)
        padding = [padding]  # type: ignore[list-item]
    pads: Padding = tuple(_per_axis(each, 2, name) for each in _each(padding, len(kernel), name))  # type: ignore[misc]
    if min(map(min, pads)) < 0:
        raise ValueError(f"{name} is {padding}, but must not be negative. To crop, slice.")
    return ConvOp(steps, gaps, _integer(groups, f"{who}: groups"), pads)


@Compiled
def _conv(
    x: LoDTensor, weight: LoDTensor, stride: PerAxis, padding: Pads, dilation: PerAxis, groups: int
) -> LoDTensor:
    return _conv_op("conv", weight, stride, padding, dilation, groups)(*as_floats(x, weight))


def _setting(value: object) -> object:
    """An array of settings as numbers, which a trace does not take for an input."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def conv(
    x: Tensor,
    weight: Tensor,
    stride: PerAxis = 1,
    padding: Pads = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> LoDTensor:
    """Convolve as PyTorch does, but with channels last: (..., *extents, D) -> (..., *places, F).

    The weight is (*kernel, D / groups, F). `padding` is "same", "valid", a number of zeros, or for
    each axis a number or a (before, after). To convolve along sequences, see `sequence_conv`.

    >>> conv(np.ones((2, 8, 8, 3)), np.ones((3, 3, 3, 16)), stride=2, padding=1).shape
    (2, 4, 4, 16)
    """
    settings = map(_setting, (stride, padding, dilation, groups))
    return _conv(as_tensor(x), as_tensor(weight), *settings)


@Compiled
def _conv_transpose(x: LoDTensor, weight: LoDTensor, more: PerAxis, *settings: int) -> LoDTensor:
    op = _conv_op("conv_transpose", weight, *settings)
    extra = _per_axis(more, len(op.stride), "conv_transpose: output_padding")
    if min(extra) < 0:
        raise ValueError(f"conv_transpose: output_padding is {more}, but must not be negative.")
    op.padding = tuple((a, b - n) for (a, b), n in zip(op.padding, extra, strict=True))
    return transposed(op, *as_floats(x, weight))


def conv_transpose(
    x: Tensor,
    weight: Tensor,
    stride: PerAxis = 1,
    padding: Pads = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    output_padding: PerAxis = 0,
) -> LoDTensor:
    """Each place of x adds a window of x @ weight to the result, and they lie `stride` apart.

    Shapes are those of `conv`, so the weight is (*kernel, D / groups, F). As in PyTorch, `padding`
    is cut off both ends of the result, and `output_padding` is added to its end.

    >>> conv_transpose([[1.0], [10.0]], np.ones((3, 1, 1)), stride=2).data.ravel().tolist()
    [1.0, 1.0, 11.0, 10.0, 10.0]
    """
    settings = map(_setting, (output_padding, stride, padding, dilation, groups))
    return _conv_transpose(as_tensor(x), as_tensor(weight), *settings)


@Compiled
def _sequence_conv(
    x: LoDTensor, weight: LoDTensor, start: int | None, stride: int, dilation: int, groups: int
) -> LoDTensor:
    op = SequenceConvOp(
        _per_axis(stride, 1, "sequence_conv: stride"),
        _per_axis(dilation, 1, "sequence_conv: dilation"),
        _integer(groups, "sequence_conv: groups"),
        None if start is None else operator.index(start),
    )
    return op(*as_floats(x, weight))


def sequence_conv(
    x: Tensor,
    weight: Tensor,
    start: int | None = None,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
) -> LoDTensor:
    """Convolve along each sequence: (B, None, D) and a (K, D / groups, F) weight -> (B, None, F).

    out[t] is the sum over k of x[t * stride + start + k * dilation] @ weight[k], with zeros outside
    the sequence, for ceil(length / stride) rows. By default the window is centred, which with no
    dilation is a start of -(K // 2). A start of (1 - K) * dilation makes it causal.

    >>> x = lt.LoDTensor.from_sequences([[[1.0], [2.0]], [[4.0]]])
    >>> sequence_conv(x, np.ones((3, 1, 1))).data.tolist()
    [[3.0], [3.0], [4.0]]
    """
    settings = map(_setting, (start, stride, dilation, groups))
    return _sequence_conv(as_tensor(x), as_tensor(weight), *settings)


class Conv1d(Module):
    """A convolution along each sequence, with PyTorch's weights: (B, None, D) -> (B, None, F).

    There are ceil(length / stride) rows. Each window is centred as by PyTorch's padding="same", or
    with `causal` ends at its row. A `padding` that would give other lengths is refused. A dense x
    is (..., T, D).

    >>> Conv1d(4, 6, 3, stride=2)(lt.LoDTensor.from_lengths(np.ones((7, 4)), [5, 0, 2])).lengths()
    array([3, 0, 1])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | Literal["same"] = "same",
        dilation: int = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        causal: bool = False,
        dtype: DTypeLike = np.float32,
        rng: np.random.Generator | int | None = None,
    ) -> None:
        self.stride = require_size("stride", stride)
        self.dilation = require_size("dilation", dilation)
        self.groups, self.causal = require_size("groups", groups), bool(causal)
        for name, size in (("in_channels", in_channels), ("out_channels", out_channels)):
            if require_size(name, size) % groups:
                raise ValueError(f"{name} is {size}, but must be a multiple of groups={groups}.")
        shape = out_channels, in_channels // groups, require_size("kernel_size", kernel_size)
        reach = (kernel_size - 1) * dilation
        if padding != "same" and (causal or padding != reach / 2):
            raise ValueError(
                f"padding is {padding!r}, but a sequence always keeps ceil(length / stride) rows, "
                f"for which these windows take {reach} zeros in all. Leave padding out, and to "
                "put them all in front pass causal=True."
            )
        rng, fan = np.random.default_rng(rng), shape[1] * shape[2]
        self.weight = uniform(rng, shape, fan, dtype)
        self.bias = uniform(rng, shape[:1], fan, dtype) if bias else None

    def __call__(self, x: Tensor) -> LoDTensor:
        settings = self.stride, self.dilation, self.groups, self.causal
        return _conv1d(as_tensor(x), self.weight, self.bias, *settings)


@Compiled
def _conv1d(
    x: LoDTensor,
    weight: LoDTensor,
    bias: LoDTensor | None,
    stride: int,
    dilation: int,
    groups: int,
    causal: bool,
) -> LoDTensor:
    _, depth, size = weight_shape(weight)
    if x.ndim < 2 or not agree(x.shape[-1], depth * groups):
        raise ValueError(
            f"Conv1d: x has shape {x.shape}, but must end in in_channels={depth * groups}. Unlike "
            "in PyTorch, the channels come last."
        )
    reach = (size - 1) * dilation
    before, settings = reach if causal else reach // 2, ((stride,), (dilation,), groups)
    if x.levels:
        op: Convolving = SequenceConvOp(*settings, -before)
    else:
        op = ConvOp(*settings, ((before, reach - before),))
    return op(cast(x, weight.dtype), weight.transpose(), *([] if bias is None else [bias]))
