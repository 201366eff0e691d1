"""Translations of the element-wise nodes that are a short formula, and of those along one axis."""

import functools
import math
import operator
from collections.abc import Callable

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.activations import ACTIVATIONS
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.shapes import axes_of, axis_of, count_up, flatten, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.jit.sizes import Dim, most
from lodtensor.ops import elementwise, margins, reduce
from lodtensor.ops.cumulative import CumsumOp
from lodtensor.ops.einsum import einsum
from lodtensor.ops.elementwise import arctan2, exp, expm1, log1p, sqrt, where
from lodtensor.ops.join import concat
from lodtensor.ops.values import cast, constant, zeros_like

ELU = ACTIVATIONS["Elu"].function


def _asinh(x: LoDTensor) -> LoDTensor:
    # The second branch keeps the square from overflowing.
    size = elementwise.minimum(abs(x), 1e9)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    far = elementwise.log(elementwise.maximum(abs(x), 1e9)) + math.log(2)
    return where(x < 0, -1.0, constant(1, x.dtype)) * where(size < 1e9, near, far)


FORMULAS: dict[str, Callable[..., LoDTensor]] = {
    "Acos": lambda x: arctan2(sqrt((1 - x) * (1 + x)), x),
    "Acosh": lambda x: log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)),
    "Asin": lambda x: arctan2(x, sqrt((1 - x) * (1 + x))),
    "Asinh": _asinh,
    "Atan": elementwise.arctan,
    "Atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "Ceil": elementwise.ceil,
    "Cos": elementwise.cos,
    "Cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "Expm1": expm1,
    "Floor": elementwise.floor,
    "IsNaN": lambda x: x != x,
    "Log1p": log1p,
    "Mean": lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    "Round": elementwise.around,
    "Sign": elementwise.sign,
    "Sin": elementwise.sin,
    "Sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "Tan": elementwise.tan,
    "Xor": operator.ne,
}


@translates(*FORMULAS)
def formula(*inputs: LoDTensor, node: Node) -> LoDTensor:
    return FORMULAS[node.kind](*inputs)


@translates("Celu")
def celu(x: LoDTensor, *, alpha: float = 1.0) -> LoDTensor:
    return where(x >= 0, x, alpha * expm1(elementwise.minimum(x, 0.0) / alpha))


@translates("Selu")
def selu(
    x: LoDTensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> LoDTensor:
    return gamma * ELU(x, alpha)


@translates("Swish")
def swish(x: LoDTensor, *, alpha: float = 1.0) -> LoDTensor:
    return x * elementwise.sigmoid(alpha * x)


@translates("Shrink")
def shrink(x: LoDTensor, *, bias: float = 0.0, lambd: float = 0.5) -> LoDTensor:
    return cast(where(x < -lambd, x + bias, where(x > lambd, x - bias, 0.0)), x.dtype)


@translates("IsInf")
def is_infinite(x: LoDTensor, *, detect_negative: int = 1, detect_positive: int = 1) -> LoDTensor:
    below, above = (x == -math.inf) & bool(detect_negative), (x == math.inf) & bool(detect_positive)
    return below | above


@translates("Einsum")
def contraction(*inputs: LoDTensor, equation: str) -> LoDTensor:
    return cast(einsum(equation.replace(" ", ""), *inputs), inputs[0].dtype)


def _places(x: LoDTensor, axis: int) -> LoDTensor:
    """Each element's position along a negative axis."""
    return count_up(sizes(x)[axis]).reshape(sizes(x)[axis], *[1] * (-1 - axis))


@translates("CumSum")
def running_sum(
    x: LoDTensor, axis: list[int] | int, *, exclusive: int = 0, reverse: int = 0
) -> LoDTensor:
    (axis,) = axis if isinstance(axis, list) else [axis]
    axis = axis_of(axis, x.ndim) - x.ndim
    terms = x if x.dtype.kind == "f" else cast(x, "int64")
    if exclusive:
        terms = margins.padded(terms, axis, *((0, 1) if reverse else (1, 0)))
        terms = margins.along(terms, axis, *((1, None) if reverse else (None, -1)))
    return cast(CumsumOp(axis, bool(reverse))(terms), x.dtype)


@translates("Hardmax")
def hardmax(x: LoDTensor, *, node: Node, axis: int | None = None) -> LoDTensor:
    rows, at = x, -1 if axis is None else axis_of(axis, x.ndim) - x.ndim
    if node.opset < 13:
        rows, at = flatten(x, axis=1 if axis is None else axis), -1
    return cast(_places(rows, at) == reduce.argmax(rows, at, True), x.dtype).reshape(sizes(x))


@translates("OneHot")
def one_hot(
    indices: LoDTensor, depth: list[Dim] | Dim, values: LoDTensor, *, axis: int = -1
) -> LoDTensor:
    (count,) = depth if isinstance(depth, list) else [depth]
    count, axis = int(count), axis_of(axis, indices.ndim + 1)
    ids = cast(indices, "int64")[*[slice(None)] * axis, None]
    classes = count_up(count).reshape(count, *[1] * (indices.ndim - axis))
    return where(where(ids < 0, ids + count, ids) == classes, values[1], values[0])


@translates("Trilu")
def triangle(x: LoDTensor, k: LoDTensor | None = None, *, upper: int = 1) -> LoDTensor:
    if x.ndim < 2:
        raise ValueError(f"the input has shape {x.shape}, but must hold matrices.")
    distance = _places(x, -1) - _places(x, -2) - (0 if k is None else k.reshape(()))
    return where(distance >= 0 if upper else distance <= 0, x, zeros_like(x))


@translates("Pad")
def pad(
    x: LoDTensor,
    pads: list[Dim],
    constant_value: LoDTensor | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> LoDTensor:
    chosen = list(range(x.ndim)) if axes is None else axes_of(axes, x.ndim)
    if len(pads) != 2 * len(chosen) or mode not in margins.MODES:
        raise ValueError(
            f"pads is {pads} and mode is {mode!r}, but there must be {2 * len(chosen)} pads, and "
            f"one of the modes {margins.MODES}."
        )
    fill = constant(value, x.dtype) if constant_value is None else constant_value.reshape(())
    for axis, before, after in zip(chosen, pads, pads[len(chosen) :], strict=False):
        axis -= x.ndim
        first, stop = -before if before < 0 else None, after if after < 0 else None
        widths, crops = (most(before, 0), most(after, 0)), (first, stop) != (None, None)
        if mode == "constant":  # a crop may reach into the other margin
            ends = [[margins.MarginOp(axis, n)(fill, x)] if n != 0 else [] for n in widths]
            x = concat([*ends[0], x, *ends[1]], axis)
        x = margins.along(x, axis, first, stop) if crops else x
        x = x if mode == "constant" else margins.padded(x, axis, *widths, mode)
    return x
