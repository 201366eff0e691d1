"""Convolutions of dense arrays, channels last. Their transposes and gradients are convolutions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar, cast

from lodtensor.core.graph import without_symbols
from lodtensor.core.op import Op
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import convolution, products, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.convolution import Geometry, Padding
from lodtensor.jit.padding import Window
from lodtensor.jit.sizes import user_line
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.matmul import MatMulOp, PackOp, gains_from_int8
from lodtensor.ops.rowwise import common_lod, own_axes
from lodtensor.ops.shape import ReshapeOp, TransposeOp
from lodtensor.ops.values import require_floats
from lodtensor.ops.windows import FrameOp, InterleaveOp, WindowsOp, framed, padded_shape, places_of

Steps = tuple[int, ...]
W = TypeVar("W", LoDTensor, Array)


def weight_shape(w: LoDTensor) -> tuple[int, ...]:
    """A kernel and its channels are part of a trace's type, as widths are."""
    return cast("tuple[int, ...]", without_symbols(w.spec).shape)  # `infer` refuses any other


def _by_group(g: Geometry, w: W) -> W:
    """The matrix of each group, for a tensor or an array."""
    if g.groups == 1:
        return w.reshape(g.terms, g.width)
    return w.reshape(g.terms, g.groups, g.width).transpose((1, 0, 2))


class Convolving(Op):
    """What dense and ragged convolutions share. Inputs are x, a weight and perhaps a bias."""

    stride: Steps
    dilation: Steps
    groups: int

    name: ClassVar[str]
    layout: ClassVar[str]  # the shapes that x and the weight must have

    def geometry(self, w: LoDTensor) -> Geometry:
        *kernel, depth, filters = weight_shape(w)
        window = Window(tuple(kernel), self.stride, self.dilation)
        return Geometry(window, self.groups, depth, filters // self.groups)

    def spec(self, g: Geometry, x: LoDTensor) -> Spec:
        raise NotImplementedError

    def convolve(self, g: Geometry, x: LoDTensor, weights: Array, *bias: Array) -> LoDTensor:
        raise NotImplementedError

    def correlate(self, g: Geometry, x: LoDTensor, d_out: LoDTensor) -> Array:
        raise NotImplementedError

    def transposed(self, d_out: LoDTensor, w: LoDTensor, x: LoDTensor) -> LoDTensor:
        raise NotImplementedError

    def has_axes(self, x: LoDTensor) -> bool:
        raise NotImplementedError

    def unfolded(self, g: Geometry, x: LoDTensor) -> LoDTensor | None:
        """The windows as (..., *kernel, D), if ops can say that."""
        raise NotImplementedError

    def infer(self, x: LoDTensor, w: LoDTensor, *bias: LoDTensor) -> Spec:
        for name in ("stride", "dilation", "groups"):
            value = getattr(self, name)
            if min(value if isinstance(value, tuple) else [value]) < 1:
                raise ValueError(f"{self.name}: {name} is {value}, but must be at least 1.")
        shape = weight_shape(w)
        is_sound = len(shape) - 2 == len(self.stride) == len(self.dilation) and self.has_axes(x)
        if not (
            is_sound
            and sizes.is_static(shape)
            and min(shape) > 0
            and shape[-1] % self.groups == 0
            and agree(x.shape[-1], shape[-2] * self.groups)
        ):
            raise ValueError(
                f"{user_line()}: {self.name}: x has shape {x.shape} and weight {shape}, but they "
                f"must be {self.layout}"
                + (f" D and F must be multiples of groups={self.groups}." * (self.groups > 1))
            )
        if not all(shapes_agree(each.shape, shape[-1:]) for each in bias):
            raise ValueError(f"{self.name}: bias has shape {bias[0].shape}, not {shape[-1:]}.")
        require_floats(self.name, x, w, *bias)
        return self.spec(self.geometry(w), x)

    def forward(self, x: LoDTensor, w: LoDTensor, *bias: LoDTensor) -> LoDTensor:
        g = self.geometry(w)
        weights = w.data if g.is_depthwise else products.pack(_by_group(g, w.data))
        return self.convolve(g, x, weights, *[each.data for each in bias])

    def with_packing(self, x: LoDTensor, w: LoDTensor, *bias: LoDTensor) -> LoDTensor:
        """The same result in several ops, of which all but the last need only the weights."""
        g = self.geometry(w)
        weights = w if g.is_depthwise else PackOp()(_by_group(g, w))
        return PackedConvOp(self.wired((), ()), g)(x, weights, *bias)

    def for_quantized(
        self, x: LoDTensor, w: LoDTensor, *bias: LoDTensor
    ) -> Callable[..., LoDTensor]:
        """Each window is rounded with a scale of its own, so in int8 they do get copied."""
        self.infer(x, w, *bias)
        g = self.geometry(w)
        gains = w.is_quantized and g.groups == 1 and gains_from_int8(g.terms, g.width)
        if not gains or (windows := self.unfolded(g, x)) is None:
            return self
        rows = ReshapeOp(w.ndim - 1, (g.terms,))(windows)
        return lambda *_: MatMulOp()(rows, _by_group(g, w), *bias)

    def is_weight(self, index: int) -> bool:
        return index > 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        x, w = inputs[:2]
        if index == 0:
            return self.transposed(d_out, w, x)
        if index == 1:
            return CorrelateOp(self.wired((), ()), self.geometry(w))(x, d_out)
        return unbroadcast(d_out, inputs[2])


class PackedConvOp(Op):
    """A convolution whose weights are laid out already."""

    op: Convolving
    geometry: Geometry

    is_native = True

    def infer(self, x: LoDTensor, *weights: LoDTensor) -> Spec:
        return self.op.spec(self.geometry, x)

    def forward(self, x: LoDTensor, *weights: LoDTensor) -> LoDTensor:
        return self.op.convolve(self.geometry, x, *[each.data for each in weights])


class CorrelateOp(Op):
    """The gradient of a convolution's weight, from x and the gradient of the result."""

    op: Convolving
    geometry: Geometry

    is_native = True

    def infer(self, x: LoDTensor, d_out: LoDTensor) -> Spec:
        window, groups, depth, width = self.geometry
        return Spec((*window.kernel, depth, groups * width), require_floats(self, x, d_out))

    def forward(self, x: LoDTensor, d_out: LoDTensor) -> LoDTensor:
        return wrap(self.op.correlate(self.geometry, x, d_out))

    def gradient(self, index: int, d_w: LoDTensor, out: LoDTensor, *inputs: LoDTensor) -> LoDTensor:
        x, d_out = inputs
        return self.op(x, d_w) if index else self.op.transposed(d_out, d_w, x)


class ConvOp(Convolving):
    """`padding` has a (before, after) for each axis of the kernel. A negative one crops."""

    padding: Padding

    name = "conv"
    layout = (
        "(..., *extents, D) and (*kernel, D / groups, F), with channels last and no size of the "
        "weight 0. To convolve along sequences, use sequence_conv."
    )

    def has_axes(self, x: LoDTensor) -> bool:
        return own_axes(x) > len(self.stride) == len(self.padding)

    def unfolded(self, g: Geometry, x: LoDTensor) -> LoDTensor:
        return WindowsOp(*g.window)(framed(x, self.padding))

    def spec(self, g: Geometry, x: LoDTensor) -> Spec:
        places = places_of(g.window, padded_shape(x.shape, self.padding), self.name)
        return x.spec._replace(shape=(*places, g.groups * g.width))

    def convolve(self, g: Geometry, x: LoDTensor, weights: Array, *bias: Array) -> LoDTensor:
        return wrap(convolution.convolve(g, self.padding, x.data, None, weights, *bias), x.lod)

    def correlate(self, g: Geometry, x: LoDTensor, d_out: LoDTensor) -> Array:
        common_lod((x, d_out), self.name)
        return convolution.correlate(g, self.padding, x.data, None, d_out.data)

    def transposed(self, d_out: LoDTensor, w: LoDTensor, x: LoDTensor) -> LoDTensor:
        # A stride may have left entries at the end unread.
        pads = [(a, b - step + 1) for (a, b), step in zip(self.padding, self.stride, strict=True)]
        op = dataclasses.replace(self, padding=tuple(pads))
        return FrameOp(((0, 0),) * len(pads))(transposed(op, d_out, swapped(w, self.groups)), x)


def swapped(w: LoDTensor, groups: int) -> LoDTensor:
    """(*kernel, D / groups, F) -> (*kernel, F / groups, D)."""
    *_, depth, filters = weight_shape(w)
    w = TransposeOp((-1, -2, -3))(ReshapeOp(1, (groups, filters // groups))(w))
    return ReshapeOp(2, (groups * depth,))(w)


def flipped(w: LoDTensor) -> LoDTensor:
    return w[(slice(None, None, -1),) * (w.ndim - 2)]


def transposed(op: ConvOp, x: LoDTensor, w: LoDTensor, *bias: LoDTensor) -> LoDTensor:
    """Each entry of x adds a window of x @ w to the result, from which `op.padding` is cut off.

    The results that lie `stride` apart come from a convolution with some of the taps. So all are
    one convolution with that many times the filters, and no zero is put between the entries of x.
    """
    ones = (1,) * len(op.stride)
    ConvOp(op.stride, op.dilation, op.groups, tuple((2**30, 0) for _ in ones)).infer(x, w, *bias)
    *kernel, depth, filters = weight_shape(w)
    dilation, pads, crops = [], [], []
    w = w.reshape(*kernel, depth * filters)
    for axis, (step, gap, (before, after)) in enumerate(
        zip(op.stride, op.dilation, op.padding, strict=True)
    ):
        span = (kernel[axis] - 1) * gap + 1
        if step > 1:
            kernel[axis] = -(-span // step)
            w, gap = _spread(w, axis, gap, kernel[axis] * step), 1
        reach = (kernel[axis] - 1) * gap
        # In full, there would be (n + reach) * step results. Whole steps need not be computed.
        after += (reach + 1) * step - span
        dilation.append(gap)
        pads.append((reach - before // step, reach - after // step))
        crops.append((-(before % step), -(after % step)))
    conv = ConvOp(ones, tuple(dilation), op.groups, tuple(pads))
    if op.stride == ones:
        return conv(x, flipped(w.reshape(*kernel, depth, filters)), *bias)
    rank, group = len(ones), (op.groups, filters // op.groups)
    w = w.reshape(*_interleaved(kernel, op.stride), depth, *group)
    taps, phases = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    w = w.transpose((*taps, -3, -2, *phases, -1)).reshape(*kernel, depth, -1)
    y = ReshapeOp(1, (group[0], *op.stride, group[1]))(conv(x, flipped(w)))
    order = _interleaved(range(-2 * rank - 2, -rank - 2), range(-rank - 1, -1))
    y = ReshapeOp(2, (filters,))(TransposeOp((*order, -rank - 2, -1))(y))
    y = framed(InterleaveOp(rank)(y), tuple(crops))
    return y + bias[0] if bias else y


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _spread(w: LoDTensor, axis: int, gap: int, size: int) -> LoDTensor:
    """The taps along an axis `gap` apart, with zeros between and after them up to a size."""
    shape = weight_shape(w)
    before, after = shape[: axis + 1], shape[axis + 1 :]
    w = framed(w.reshape(*before, 1, -1), ((0, gap - 1),))
    w = framed(w.reshape(*before[:-1], before[-1] * gap, -1), ((0, size - before[-1] * gap),))
    return w.reshape(*before[:-1], size, *after)
