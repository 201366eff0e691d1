"""Translations of the nodes with a sliding window. ONNX's channels come first, and ours last.

The transposes are views, and element-wise ops keep the order in memory, so no data moves for them.
"""

import math

import numpy as np

from lodtensor.core.graph import Variable
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.shapes import count_up, filled, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.jit.convolution import Padding
from lodtensor.jit.padding import Window
from lodtensor.jit.sizes import product
from lodtensor.ops import elementwise, reduce
from lodtensor.ops.convolution import ConvOp, transposed, weight_shape
from lodtensor.ops.join import concat
from lodtensor.ops.shape import TransposeOp, transpose
from lodtensor.ops.windows import WindowsOp, framed, pool

Ints = list[int] | None


def channels_last(x: LoDTensor) -> LoDTensor:
    if x.ndim < 2:
        raise ValueError(f"X has shape {x.shape}, but must be (batch, channels, ...).")
    if isinstance(x, Variable) and x.call and x.call.op.key == _to_front(x.ndim).key:
        return x.operands[0]
    return transpose(x, [0, *range(2, x.ndim), 1])


def _to_front(rank: int) -> TransposeOp:
    return TransposeOp((-1, *range(1 - rank, -1)))


def channels_first(x: LoDTensor) -> LoDTensor:
    return _to_front(x.ndim)(x) if x.ndim > 2 else x


def _window(x: LoDTensor, kernel: list[int], strides: Ints, dilations: Ints) -> Window:
    rank = x.ndim - 2
    window = Window(*(tuple(each or [1] * rank) for each in (kernel, strides, dilations)))
    if not (1 <= len(kernel) <= 3 and all(len(each) == rank and min(each) > 0 for each in window)):
        raise ValueError(
            f"X has shape {x.shape}, which does not fit the kernel {kernel}, {strides=} and "
            f"{dilations=}. Each needs a positive entry for its 1 to 3 axes after the channels."
        )
    return window


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def _is_same(auto_pad: str) -> bool:
    if auto_pad not in (choices := ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")):
        raise ValueError(f"auto_pad is {auto_pad!r}, but must be one of {choices}.")
    return auto_pad.startswith("SAME")


def _padding(x: LoDTensor, window: Window, pads: Ints, auto_pad: str) -> Padding:
    rank = len(window.kernel)
    if _is_same(auto_pad):
        axes = zip(sizes(x)[2:], window.spans, window.stride, strict=True)
        totals = (max(span - 1 - int((n + step - 1) % step), 0) for n, span, step in axes)
        return tuple(_halves(total, auto_pad) for total in totals)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    if len(pads) != 2 * rank or min(pads) < 0:
        raise ValueError(f"pads is {pads}, but must be {2 * rank} counts.")
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _kernel(x: LoDTensor, w: LoDTensor, declared: Ints) -> list[int]:
    kernel = list(weight_shape(w)[2:])
    if w.ndim != x.ndim or (declared and declared != kernel):
        raise ValueError(f"W has shape {w.shape}, but X has {x.shape} and the kernel {declared}.")
    return kernel


@translates("Conv")
def convolution(
    x: LoDTensor,
    w: LoDTensor,
    bias: LoDTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> LoDTensor:
    window = _window(x, _kernel(x, w, kernel_shape), strides, dilations)
    if not shapes_agree(x.shape[1:2], (weight_shape(w)[1] * group,)):
        raise ValueError(f"X has shape {x.shape}, which does not fit W of {w.shape} in {group=}.")
    op = ConvOp(window.stride, window.dilation, group, _padding(x, window, pads, auto_pad))
    framed(channels_last(x), op.padding)  # unused, but the limit on the size of results sees it
    weights = transpose(w, [*range(2, w.ndim), 1, 0]), *([] if bias is None else [bias])
    return channels_first(op(channels_last(x), *weights))


@translates("ConvTranspose")
def transposed_convolution(
    x: LoDTensor,
    w: LoDTensor,
    bias: LoDTensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> LoDTensor:
    window = _window(x, kernel := _kernel(x, w, kernel_shape), strides, dilations)
    (depth, width), extras = weight_shape(w)[:2], output_padding or [0] * len(kernel)
    if group < 1 or depth % group or not shapes_agree(x.shape[1:2], (depth,)):
        raise ValueError(f"X has shape {x.shape}, which does not fit W of {w.shape} in {group=}.")
    if output_shape or _is_same(auto_pad):
        extents = sizes(x)[2:]
        wanted = output_shape or [n * s for n, s in zip(extents, window.stride, strict=True)]
        axes = zip(
            extents, window.stride, window.spans, extras, wanted[-len(kernel) :], strict=True
        )
        cuts = [_halves(int((n - 1) * s + k + e - size), auto_pad) for n, s, k, e, size in axes]
    else:
        cuts = list(_padding(x, window, pads, auto_pad))
    padding = tuple((a, b - extra) for (a, b), extra in zip(cuts, extras, strict=True))
    w = transpose(
        w.reshape(group, depth // group, width, *kernel), [*range(3, w.ndim + 1), 1, 0, 2]
    )
    weights = w.reshape(*kernel, depth // group, group * width), *([] if bias is None else [bias])
    op = ConvOp(window.stride, window.dilation, group, padding)
    return channels_first(transposed(op, channels_last(x), *weights))


@translates("CausalConvWithState")
def causal_convolution(
    x: LoDTensor,
    w: LoDTensor,
    bias: LoDTensor | None = None,
    state: LoDTensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[LoDTensor]:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"activation is {activation!r}, but must be 'none', 'silu' or 'swish'.")
    (span,) = _window(x, _kernel(x, w, None), None, [dilation]).spans
    shape = *sizes(x)[:2], span - 1
    if state is not None and not shapes_agree(state.shape, shape):
        raise ValueError(f"past_state has shape {state.shape}, but must have {shape}.")
    past = filled(0, x.dtype, shape) if state is None else state
    joined = channels_first(concat([channels_last(past), channels_last(x)], 1))
    y = convolution(joined, w, bias, dilations=[dilation], group=weight_shape(w)[0])
    last = joined[..., 1 - span :] if span > 1 else past
    return [y if activation == "none" else elementwise.silu(y), last]


@translates("AveragePool", "LpPool", "MaxPool")
def pooling(
    x: LoDTensor,
    *,
    node: Node,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> list[LoDTensor]:
    window = _window(x, kernel_shape, strides, dilations)
    given = padding = _padding(x, window, pads, auto_pad)
    if ceil_mode and auto_pad == "NOTSET":  # a last window may stick out, unless it begins after x
        axes = zip(given, window.stride, window.spans, strict=True)
        padding = tuple((a, min(b + step - 1, span - 1)) for (a, b), step, span in axes)
    rows = channels_last(x)
    if node.kind == "MaxPool":
        peaks = pool("max", rows, window, padding)
        if not any(node.outputs[1:]):
            return [channels_first(peaks)]
        places = channels_last(_positions(x, bool(storage_order)))
        return [channels_first(y) for y in (peaks, _first(peaks, rows, places, window, padding))]
    if node.kind == "LpPool":
        return [channels_first(pool("sum", abs(rows) ** p, window, padding) ** (1 / p))]
    # What `ceil_mode` adds does not count, as in PyTorch. With a dilation, ONNX's tests count it.
    counted = padding if max(window.dilation) > 1 else given
    counted = counted if count_include_pad else ((0, 0),) * len(given)
    outside = tuple((a - c, b - d) for (a, b), (c, d) in zip(padding, counted, strict=True))
    count: LoDTensor | int = math.prod(window.kernel)
    if any(map(any, outside)):
        extents = [n + sum(pair) for n, pair in zip(sizes(x)[2:], counted, strict=True)]
        count = pool("sum", filled(1, x.dtype, [*extents, 1]), window, outside)
    return [channels_first(pool("sum", rows, window, padding) / count)]


def _positions(x: LoDTensor, by_column: bool) -> LoDTensor:
    """The index of each element in the flat x."""
    order = [0, 1, *range(2, x.ndim)[:: -1 if by_column else 1]]
    return transpose(count_up(product(sizes(x))).reshape([sizes(x)[at] for at in order]), order)


def _first(
    peaks: LoDTensor, x: LoDTensor, places: LoDTensor, window: Window, padding: Padding
) -> LoDTensor:
    """The least of the places in each window that hold its peak."""
    windows, nowhere = WindowsOp(*window), np.iinfo(np.int64).max
    is_peak = windows(framed(x, padding)) == peaks[..., *[None] * len(padding), :]
    chosen = elementwise.where(is_peak, windows(framed(places, padding, nowhere)), nowhere)
    return reduce.amin(chosen, range(-1 - len(padding), -1))


@translates("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pooling(x: LoDTensor, *, node: Node, p: int = 2) -> LoDTensor:
    rows, axes = channels_last(x), range(1, x.ndim - 1)
    if node.kind == "GlobalLpPool":
        return channels_first(reduce.sum(abs(rows) ** p, axes, keepdims=True) ** (1 / p))
    combine = reduce.amax if node.kind == "GlobalMaxPool" else reduce.mean
    return channels_first(combine(rows, axes, keepdims=True))
