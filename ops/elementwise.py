"""Arithmetic, comparisons and activations, with broadcasting."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from lodtensor.core.shapes import broadcast_size
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Shape, TensorLike, as_tensor
from lodtensor.jit import elementwise
from lodtensor.jit.arrays import Array, all_hold
from lodtensor.jit.sizes import user_line
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.chain import arguments_read, in_one_pass
from lodtensor.ops.rowwise import RowWiseOp, own_axes
from lodtensor.ops.shape import with_axes
from lodtensor.ops.values import as_floats, cast, promoted, require_floats

# Functions with boolean results, and how many arguments they take.
LOGIC = {"logical_and": 2, "logical_or": 2, "logical_not": 1}
PREDICATES = {"less": 2, "less_equal": 2, "equal": 2, "not_equal": 2, **LOGIC}
DIVISIONS = {"floor_divide", "remainder"}
ON_FLOATS = {*elementwise.ACTIVATIONS, "divide", "sqrt", "gap", "sin", "cos", "tan", "arctan2"}
ON_FLOATS |= {"floor", "ceil", "rint"}
BOOL = np.dtype(bool)


class ElementwiseOp(RowWiseOp):
    """A function of `jit.math` or NumPy's of the same name, on each element."""

    function: str

    def shape(self, *inputs: LoDTensor) -> Shape:
        shape = inputs[0].shape
        for each in inputs[1:]:
            if (other := each.shape) != shape and other:
                shape = self.broadcast_shapes(shape, other)
        if row_axes := [own_axes(each) for each in inputs if each.levels]:
            self.require_row_shapes(inputs, row_axes)
        return shape

    def require_row_shapes(self, inputs: Sequence[LoDTensor], row_axes: list[int]) -> None:
        if any(own_axes(each) > min(row_axes) for each in inputs):
            raise ValueError(
                f"{user_line()}: {self}: a dense operand broadcasts against a ragged one's row "
                f"shape only, but the shapes are {' and '.join(str(x.shape) for x in inputs)}. "
                "To give each sequence its own value, use sequence_expand_as."
            )

    def broadcast_shapes(self, a: Shape, b: Shape) -> Shape:
        rank, shape = max(len(a), len(b)), []
        for m, n in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True):
            if (size := broadcast_size(m, n)) == -1:
                raise ValueError(
                    f"{user_line()}: {self}: shapes {a} and {b} do not broadcast. Ragged operands "
                    "must have the same LoD; to repeat a value per sequence, use "
                    "sequence_expand_as."
                )
            shape.append(size)
        return tuple(shape)

    def dtype(self, *inputs: LoDTensor) -> np.dtype:
        if len(inputs) != (PREDICATES.get(self.function) or len(GRADIENTS.get(self.function, ()))):
            raise ValueError(f"There is no function {self.function!r} of {len(inputs)} arguments.")
        if self.function in PREDICATES:
            return BOOL
        if self.function in ON_FLOATS:
            return require_floats(self, *inputs)
        dtype = np.result_type(*[each.dtype for each in inputs[-2:]])
        if dtype == BOOL and self.function in (*DIVISIONS, "power"):
            raise TypeError(f"{self} needs numbers, but got booleans. Use .astype.")
        return dtype

    def compute(self, *arrays: Array) -> Array:
        if arrays[-1].dtype.kind != "f":
            if self.function in DIVISIONS and not all_hold(lambda b: b != 0, arrays[1]):
                raise ZeroDivisionError(f"{user_line()}: {self}: an integer divisor is 0.")
            if self.function == "power" and not all_hold(lambda b: b >= 0, arrays[1]):
                raise ValueError(
                    f"{user_line()}: power: an integer has no negative integer power. Use .astype."
                )
        return elementwise.apply(self.function, *arrays)

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        rule = GRADIENTS[self.function][index]
        if rule is None:
            return super().gradient(index, d_out, out, *inputs)
        return unbroadcast(in_one_pass(rule, d_out, out, *inputs), inputs[index])

    def keeps(self, index: int, wanted: Sequence[bool]) -> bool:
        return self.function in GRADIENTS and index in _read_by_gradients(self.function, *wanted)

    def in_step(self, step: Stepping, *inputs: LoDTensor) -> LoDTensor:
        ragged = next((each for each in inputs if each.levels), None)
        rank = own_axes(ragged) if ragged is not None else max(each.ndim for each in inputs)
        operands = []
        for each in inputs:
            # One sequence's (1, D) may meet its (S, D), as in NumPy.
            fits = each.ndim <= rank or each.shape[: each.ndim - rank] == (1,) * (each.ndim - rank)
            if not each.levels and fits and (step.owns(each) or each.ndim > rank):
                each = with_axes(each, rank)
            operand = step.unwrap(each)
            if ragged is not None and step.owns(each) and not each.levels:
                operand = step.expand_to(operand, step.unwrap(ragged))
            operands.append(operand)
        return step.wrap(self(*operands))

    def __repr__(self) -> str:
        return self.function


def _with_equal_ranks(operands: Sequence[LoDTensor]) -> list[LoDTensor]:
    rank = max(len(x.row_shape) for x in operands if x.levels)
    return [with_axes(x, rank) if x.levels else x for x in operands]


@functools.cache
def _read_by_gradients(function: str, *wanted: bool) -> set[int]:
    """The arguments whose values the wanted rules use."""
    rules = [
        rule for rule, asked in zip(GRADIENTS[function], wanted, strict=True) if asked and rule
    ]
    return {at - 2 for rule in rules for at in arguments_read(rule, 2 + len(wanted))}


@functools.cache
def _op_of(function: str) -> ElementwiseOp:
    return ElementwiseOp(function).frozen()


def _apply(function: str, *operands: LoDTensor) -> LoDTensor:
    # Ragged operands broadcast row against row, so their rows need equally many axes.
    rank = None
    for x in operands if len(operands) > 1 else ():
        if x.levels:
            own = len(x.row_shape)
            if rank is not None and own != rank:
                return _apply(function, *_with_equal_ranks(operands))
            rank = own
    return _op_of(function)(*operands)


def _arithmetic(function: str, doc: str = "") -> Callable[..., LoDTensor]:
    def call(*operands: TensorLike) -> LoDTensor:
        return _apply(function, *promoted(*operands))

    call.__name__ = call.__qualname__ = function
    call.__doc__ = doc
    return call


def _activation(function: str, doc: str) -> Callable[[TensorLike], LoDTensor]:
    def call(x: TensorLike) -> LoDTensor:
        return _apply(function, *as_floats(x))

    call.__name__ = call.__qualname__ = function
    call.__doc__ = doc
    return call


add, subtract, multiply, negative = map(_arithmetic, ("add", "subtract", "multiply", "negative"))
less, less_equal, equal, not_equal = map(_arithmetic, ("less", "less_equal", "equal", "not_equal"))
maximum = _arithmetic("maximum", "The larger of two values. A tie shares the gradient equally.")
minimum = _arithmetic("minimum", "The smaller of two values. A tie shares the gradient equally.")
absolute = _arithmetic("absolute", "The magnitude of each element.")
sign = _arithmetic("sign", "-1, 0 or 1.")
floor_divide = _arithmetic("floor_divide", "a // b, rounded down. Integers stay exact.")
remainder = _arithmetic("remainder", "a % b, which has the sign of b. Integers stay exact.")
gap = _arithmetic("gap", "a - b, which is 0 for equal infinities too.")
erf = _activation("erf", "The error function.")
exp = _activation("exp", "e to the power of each element.")
expm1 = _activation("expm1", "exp(x) - 1, accurate near zero.")
log = _activation("log", "The natural logarithm.")
log1p = _activation("log1p", "log(1 + x), accurate near zero.")
relu = _activation("relu", "max(x, 0), whose gradient at zero is zero.")
sigmoid = _activation("sigmoid", "1 / (1 + exp(-x)).")
softplus = _activation("softplus", "log(1 + exp(x)), without overflow.")
sqrt = _activation("sqrt", "The square root.")
tanh = _activation("tanh", "The hyperbolic tangent.")
sin = _activation("sin", "The sine of an angle in radians.")
cos = _activation("cos", "The cosine of an angle in radians.")
tan = _activation("tan", "The tangent of an angle in radians.")


ACTIVATIONS: dict[str, Callable[[TensorLike], LoDTensor]] = {
    "identity": as_tensor,
    "relu": relu,
    "sigmoid": sigmoid,
    "tanh": tanh,
}


def activation(name: str) -> Callable[[TensorLike], LoDTensor]:
    if name not in ACTIVATIONS:
        raise ValueError(f"There is no activation {name!r}; choose from {list(ACTIVATIONS)}.")
    return ACTIVATIONS[name]


def divide(a: TensorLike, b: TensorLike) -> LoDTensor:
    return _apply("divide", *as_floats(*promoted(a, b)))


def arctan2(y: TensorLike, x: TensorLike) -> LoDTensor:
    """The angle of the point (x, y), from -pi to pi."""
    return _apply("arctan2", *as_floats(*promoted(y, x)))


def arctan(x: TensorLike) -> LoDTensor:
    """The angle whose tangent is x."""
    return arctan2(x, 1.0)


def rsqrt(x: TensorLike) -> LoDTensor:
    """1 / sqrt(x)."""
    return in_one_pass(_rsqrt, *as_floats(x))


def _rsqrt(x: LoDTensor) -> LoDTensor:
    return 1 / sqrt(x)


def _whole(function: str, x: TensorLike) -> LoDTensor:
    x = as_tensor(x)
    return cast(_apply(function, *as_floats(x)), x.dtype) if x.dtype.kind == "f" else x


def floor(x: TensorLike) -> LoDTensor:
    """The largest whole number that is not above x, in the dtype of x."""
    return _whole("floor", x)


def ceil(x: TensorLike) -> LoDTensor:
    """The smallest whole number that is not below x, in the dtype of x."""
    return _whole("ceil", x)


def around(x: TensorLike, decimals: int = 0) -> LoDTensor:
    """The nearest number with so many decimals. A half goes to the even one, as in NumPy."""
    x = as_tensor(x)
    scale: int = 10 ** abs(operator.index(decimals))
    if x.dtype.kind != "f" and decimals < 0:
        times, twice_rest = x // scale, x % scale * 2
        return (times + (twice_rest + times % 2 > scale)) * scale
    if x.dtype.kind != "f" or not decimals:
        return _whole("rint", x)
    return _whole("rint", x * scale) / scale if decimals > 0 else _whole("rint", x / scale) * scale


def power(base: TensorLike, exponent: TensorLike) -> LoDTensor:
    """base ** exponent. Small whole and half exponents become products and roots."""
    if (type(exponent) is int or type(exponent) is float) and exponent in (
        0.5,
        1,
        2,
        3,
        4,
        -0.5,
        -1,
        -2,
    ):
        result = base = as_tensor(base) if exponent in (1, 2, 3, 4) else as_floats(base)[0]
        if type(exponent) is float:
            result = base = as_floats(base)[0]
        if exponent == -2:  # the gradient of 1 / (x * x) would pass through x ** -4
            return power(1 / base, 2)
        for _ in range(math.ceil(abs(exponent)) - 1):
            result = result * base
        result = sqrt(result) if abs(exponent) == 0.5 else result
        return result if exponent > 0 else 1 / result
    return _apply("power", *promoted(base, exponent))


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> LoDTensor:
    """a where the condition holds and b elsewhere. This is how a traced function branches."""
    return _apply("where", cast(condition, BOOL), *promoted(a, b))


def clip(x: TensorLike, low: TensorLike | None = None, high: TensorLike | None = None) -> LoDTensor:
    """x limited to [low, high]. On a limit, the gradient goes to x."""
    x = as_tensor(x)
    if low is not None and high is not None:
        return in_one_pass(_between, *promoted(x, low, high))
    return _at_most(_at_least(x, low), high)


def _at_least(x: LoDTensor, low: TensorLike | None) -> LoDTensor:
    return x if low is None else where(x < low, low, x)


def _at_most(x: LoDTensor, high: TensorLike | None) -> LoDTensor:
    return x if high is None else where(x > high, high, x)


def _between(x: LoDTensor, low: LoDTensor, high: LoDTensor) -> LoDTensor:
    return _at_most(_at_least(x, low), high)


def log_sigmoid(x: TensorLike) -> LoDTensor:
    """log(sigmoid(x)), without underflow."""
    return in_one_pass(_log_sigmoid, *as_floats(x))


def _log_sigmoid(x: LoDTensor) -> LoDTensor:
    return -softplus(-x)


def silu(x: TensorLike) -> LoDTensor:
    """x * sigmoid(x)."""
    return in_one_pass(_silu, *as_floats(x))


def _silu(x: LoDTensor) -> LoDTensor:
    return sigmoid(x) * x


def gelu(x: TensorLike) -> LoDTensor:
    """x times the probability that a standard normal value lies below it."""
    return in_one_pass(_gelu, *as_floats(x))


def _gelu(x: LoDTensor) -> LoDTensor:
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def lowered_by(x: LoDTensor, peak: LoDTensor) -> LoDTensor:
    return gap(x, where(peak == -math.inf, 0.0, peak))


def shares(x: LoDTensor, peak: LoDTensor, add_up: Callable[[LoDTensor], LoDTensor]) -> LoDTensor:
    """The softmax, given the largest of x and the sum along the same axis."""
    weights = exp(lowered_by(x, peak))
    return weights * (1 / (add_up(weights) + (peak == -math.inf)))


def _if_greater(d: LoDTensor, a: LoDTensor, b: LoDTensor) -> LoDTensor:
    return where(a > b, d, where(a == b, d * 0.5, 0.0))


def _product_over(a: LoDTensor, b: LoDTensor, divisor: LoDTensor) -> LoDTensor:
    """a * b / divisor. A small divisor takes the smaller factor, so nothing overflows early."""
    a_first = (abs(a) < abs(b)) == (abs(divisor) < 1)
    return where(a_first, a, b) / divisor * where(a_first, b, a)


def _turning(d: LoDTensor, a: LoDTensor, b: LoDTensor) -> LoDTensor:
    """d * a / (a**2 + b**2), scaled so that the squares neither overflow nor vanish."""
    size = maximum(abs(a), abs(b))
    a, b = a / size, b / size
    return d * a / ((a * a + b * b) * size)


# For each function, one rule per argument: (d_out, out, *arguments) -> gradient.
GRADIENTS: dict[str, list[Callable[..., LoDTensor] | None]] = {
    "add": [lambda d, y, a, b: d, lambda d, y, a, b: d],
    "subtract": [lambda d, y, a, b: d, lambda d, y, a, b: -d],
    "gap": [lambda d, y, a, b: d, lambda d, y, a, b: -d],
    "multiply": [lambda d, y, a, b: d * b, lambda d, y, a, b: d * a],
    "divide": [lambda d, y, a, b: d / b, lambda d, y, a, b: -_product_over(d, y, b)],
    "floor_divide": [lambda d, y, a, b: d * 0.0, lambda d, y, a, b: d * 0.0],
    "remainder": [lambda d, y, a, b: d, lambda d, y, a, b: -d * floor_divide(a, b)],
    "power": [
        lambda d, y, a, b: d * b * power(a, where(b == 0, 0.0, b - 1)),
        lambda d, y, a, b: d * y * log(where(a == 0, 1.0, a)),
    ],
    "maximum": [lambda d, y, a, b: _if_greater(d, a, b), lambda d, y, a, b: _if_greater(d, b, a)],
    "minimum": [lambda d, y, a, b: _if_greater(d, b, a), lambda d, y, a, b: _if_greater(d, a, b)],
    "where": [None, lambda d, y, c, a, b: where(c, d, 0.0), lambda d, y, c, a, b: where(c, 0.0, d)],
    "negative": [lambda d, y, x: -d],
    "absolute": [lambda d, y, x: d * sign(x)],
    "sign": [lambda d, y, x: d * 0.0],
    "sqrt": [lambda d, y, x: d * 0.5 / y],
    "erf": [lambda d, y, x: d * exp(-(x * x)) * (2 / math.sqrt(math.pi))],
    "exp": [lambda d, y, x: d * y],
    "expm1": [lambda d, y, x: d * exp(x)],
    "log": [lambda d, y, x: d / x],
    "log1p": [lambda d, y, x: d / (x + 1)],
    "relu": [lambda d, y, x: where(y > 0, d, 0.0)],
    "sigmoid": [lambda d, y, x: d * (y * (1 - y))],
    "softplus": [lambda d, y, x: d * sigmoid(x)],
    "sin": [lambda d, y, x: d * cos(x)],
    "cos": [lambda d, y, x: -d * sin(x)],
    "tan": [lambda d, y, x: d * (1 + y * y)],
    "arctan2": [lambda d, y, a, b: _turning(d, b, a), lambda d, y, a, b: -_turning(d, a, b)],
    **{name: [lambda d, y, x: d * 0.0] for name in ("floor", "ceil", "rint")},
    "tanh": [lambda d, y, x: d * (1 - y * y)],
}


def _logic(function: str) -> Callable[..., LoDTensor]:
    def call(*operands: TensorLike) -> LoDTensor:
        tensors = promoted(*operands)
        if tensors[0].dtype != BOOL:
            raise TypeError(f"&, | and ~ need booleans, but got {tensors[0].dtype}. Compare first.")
        return _apply(function, *tensors)

    return call


logical_and, logical_or, logical_not = map(_logic, LOGIC)
