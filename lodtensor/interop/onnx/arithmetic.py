"""Translations of the nodes that compute: elementwise ops, products and reductions."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx import integers
from lodtensor.interop.onnx.activations import ACTIVATIONS
from lodtensor.interop.onnx.reading import Node, dtype_of
from lodtensor.interop.onnx.shapes import axes_of, axis_of, filled, flatten, number_in, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.jit.sizes import equal
from lodtensor.jit.typed import neutral
from lodtensor.nn import functions
from lodtensor.ops import elementwise, reduce
from lodtensor.ops.matmul import linear, matmul
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import cast, constant

FUNCTIONS: dict[str, Callable[..., LoDTensor]] = {
    "Abs": operator.abs,
    "Add": operator.add,
    "And": operator.and_,
    "Equal": operator.eq,
    "Erf": lambda x: cast(elementwise.erf(x), x.dtype),
    "Exp": elementwise.exp,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSwish": lambda x: x * ACTIVATIONS["HardSigmoid"].function(x, 1 / 6, 0.5),
    "Identity": lambda x: x,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": elementwise.log,
    "Max": lambda *xs: functools.reduce(elementwise.maximum, xs),
    "Min": lambda *xs: functools.reduce(elementwise.minimum, xs),
    "Mish": lambda x: x * elementwise.tanh(elementwise.softplus(x)),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "PRelu": ACTIVATIONS["LeakyRelu"].function,
    "Reciprocal": lambda x: 1 / x,
    "Sqrt": elementwise.sqrt,
    "Sub": operator.sub,
    "Sum": lambda *xs: functools.reduce(operator.add, xs),
    "Where": elementwise.where,
}
REDUCTIONS: dict[str, Callable[..., LoDTensor]] = {
    "ReduceL1": lambda x, *how: reduce.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: elementwise.sqrt(reduce.sum(x * x, *how)),
    "ReduceLogSum": lambda x, *how: elementwise.log(reduce.sum(x, *how)),
    "ReduceLogSumExp": reduce.logsumexp,
    "ReduceMax": reduce.amax,
    "ReduceMean": reduce.mean,
    "ReduceMin": reduce.amin,
    "ReduceProd": reduce.prod,
    "ReduceSum": reduce.sum,
    "ReduceSumSquare": lambda x, *how: reduce.sum(x * x, *how),
}
EXTREMES = {"ReduceLogSumExp": "maximum", "ReduceMax": "maximum", "ReduceMin": "minimum"}
HALF_DIGITS = {10: 11, 16: 8}  # the binary digits of float16 and bfloat16, by element type


@translates(*FUNCTIONS)
def function(*inputs: LoDTensor, node: Node) -> LoDTensor:
    return FUNCTIONS[node.kind](*inputs)


@translates(*ACTIVATIONS.keys() - {"Affine", "ScaledTanh"})
def activation(
    x: LoDTensor, *, node: Node, alpha: float | None = None, beta: float | None = None
) -> LoDTensor:
    apply, defaults = ACTIVATIONS[node.kind]
    pairs = zip((alpha, beta), defaults, strict=False)
    return apply(x, *(default if given is None else given for given, default in pairs))


@translates("Gelu")
def gelu(x: LoDTensor, *, approximate: str = "none") -> LoDTensor:
    if approximate == "none":
        return elementwise.gelu(x)
    if approximate != "tanh":
        raise ValueError(f"approximate is {approximate!r}, but must be 'none' or 'tanh'.")
    return x * elementwise.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@translates("Div")
def divide(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    return a / b if a.dtype.kind == "f" else integers.divide(a, b)


@translates("Mod")
def modulo(a: LoDTensor, b: LoDTensor, *, fmod: int = 0) -> LoDTensor:
    if not fmod:
        return a % b
    return elementwise.sign(a) * (abs(a) % abs(b)) if a.dtype.kind == "f" else integers.modulo(a, b)


@translates("Pow")
def power(base: LoDTensor, exponent: LoDTensor) -> LoDTensor:
    if base.dtype.kind != "f":
        return integers.power(base, exponent)
    number = number_in(exponent)
    return cast(elementwise.power(base, exponent if number is None else number), base.dtype)


@translates("Clip")
def clip(x: LoDTensor, min: LoDTensor | None = None, max: LoDTensor | None = None) -> LoDTensor:
    return elementwise.clip(x, min, max)


@translates("Cast")
def cast_to(x: LoDTensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> LoDTensor:
    """`saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    y = cast(x, dtype_of(to, "the result"))
    if to not in HALF_DIGITS:
        return y
    # It stays float32, with the digits that the narrow type would keep (Veltkamp's splitting).
    scaled = y * (2.0 ** (24 - HALF_DIGITS[to]) + 1)
    return elementwise.where(abs(scaled) < math.inf, scaled - (scaled - y), y)


@translates("CastLike")
def cast_like(x: LoDTensor, like: LoDTensor) -> LoDTensor:
    return cast(x, like.dtype)


@translates("Dropout")
def dropout(
    x: LoDTensor,
    ratio: LoDTensor | None = None,
    training_mode: bool = False,
    *,
    node: Node,
    seed: int = 0,
) -> list[LoDTensor]:
    if training_mode:
        raise ValueError("training_mode is not supported. Export the model in eval mode.")
    return [x, filled(True, bool if node.opset >= 10 else x.dtype, sizes(x))]


@translates("MatMul")
def product(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    return cast(matmul(a, b), a.dtype) if a.dtype.kind == "f" else integers.IntegerMatMulOp()(a, b)


@translates("Gemm")
def gemm(
    a: LoDTensor,
    b: LoDTensor,
    c: LoDTensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> LoDTensor:
    if b.ndim != 2:
        raise ValueError(f"B has shape {b.shape}, but must be a matrix.")
    a = transpose(a, [*range(a.ndim - 2), -1, -2]) if transA and a.ndim > 1 else a
    if a.dtype.kind == "f":
        y = (linear if transB else matmul)(a, b)
    else:
        y = product(a, transpose(b) if transB else b)
    y = _scaled(y, alpha)
    return cast(y if c is None or not beta else y + _scaled(c, beta), a.dtype)


def _scaled(x: LoDTensor, factor: float) -> LoDTensor:
    """A whole factor leaves integers exact."""
    if x.dtype.kind != "f" and factor.is_integer():
        return x * cast(constant(int(factor), np.int64), x.dtype)
    return x if factor == 1 else x * factor


@translates(*REDUCTIONS)
def reduction(
    x: LoDTensor,
    axes: list[int] | None = None,
    *,
    node: Node,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> LoDTensor:
    if not axes and noop_with_empty_axes:  # each element is reduced alone
        x, axes, keepdims = x[..., None], [-1], 0
    chosen, shape = axes_of(axes or list(range(x.ndim)), x.ndim), sizes(x)
    if node.kind in EXTREMES and any(equal(shape[axis], 0) for axis in chosen):
        kept = [
            1 if at in chosen else n for at, n in enumerate(shape) if keepdims or at not in chosen
        ]
        return filled(neutral(EXTREMES[node.kind], x.dtype), x.dtype, kept)
    if node.kind == "ReduceMean" and x.dtype.kind != "f":
        return integers.mean(x, axes or None, bool(keepdims))
    return cast(REDUCTIONS[node.kind](x, axes or None, bool(keepdims)), x.dtype)


@translates("ArgMax", "ArgMin")
def extreme_index(
    x: LoDTensor, *, node: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> LoDTensor:
    find = reduce.argmax if node.kind == "ArgMax" else reduce.argmin
    if not select_last_index:
        return find(x, axis, bool(keepdims))
    backwards = *[slice(None)] * axis_of(axis, x.ndim), slice(None, None, -1)
    return sizes(x)[axis] - 1 - find(x[backwards], axis, bool(keepdims))


@translates("Softmax", "LogSoftmax")
def softmax(x: LoDTensor, *, node: Node, axis: int | None = None) -> LoDTensor:
    normalise = functions.softmax if node.kind == "Softmax" else functions.log_softmax
    if node.opset >= 13:
        return normalise(x, -1 if axis is None else axis)
    return normalise(flatten(x, axis=1 if axis is None else axis)).reshape(x.shape)
