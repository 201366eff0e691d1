"""The functions of a stage, for every dtype, on LLVM scalars and vectors. They carry NumPy's names.

Floats go to `jit.math`. A boolean is one bit.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from lodtensor.jit import math
from lodtensor.jit.foreign import Builder, LlvmType, Value, Values
from lodtensor.jit.lanes import Lanes, call_llvm, mangled
from lodtensor.jit.plan import DType

RELATIONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
LOGIC = {"logical_and": "and_", "logical_or": "or_", "logical_not": "not_"}
ON_BOOLEANS = LOGIC | {"add": "or_", "maximum": "or_", "multiply": "and_", "minimum": "and_"}


def element_type(dtype: DType) -> LlvmType:
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def shaped_like(value: Value, element: LlvmType) -> LlvmType:
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def compare(builder: Builder, dtype: DType, relation: str, a: Value, b: Value) -> Value:
    if dtype.kind == "f":
        return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(
            relation, a, b
        )
    return (builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned)(relation, a, b)


def cast(builder: Builder, value: Value, source: DType, target: DType) -> Value:
    kind, is_signed = shaped_like(value, element_type(target)), source.kind == "i"
    if kind == value.type:
        return value
    if target.kind == "b":
        return compare(builder, source, "!=", value, value.type(None))
    is_wider = source.kind == "b" or target.itemsize > source.itemsize
    if source.kind == target.kind == "f":
        return (builder.fpext if is_wider else builder.fptrunc)(value, kind)
    if target.kind == "f":
        return (builder.sitofp if is_signed else builder.uitofp)(value, kind)
    if source.kind == "f":
        return _truncated(builder, value, target)
    return ((builder.sext if is_signed else builder.zext) if is_wider else builder.trunc)(
        value, kind
    )


def _truncated(builder: Builder, value: Value, target: DType) -> Value:
    """A NaN or a number out of range, which LLVM leaves undefined, gives what x86 does."""
    bits = 32 if np.can_cast(target, np.int32) else 64
    wide, kind = (shaped_like(value, ir.IntType(n)) for n in (bits, 8 * target.itemsize))
    size = call_llvm(builder, f"llvm.fabs.{mangled(value.type)}", value.type, value)
    fits = builder.fcmp_ordered("<", size, value.type(2.0 ** (bits - 1)))
    beyond = wide(-(2 ** (bits - 1)))
    if target == np.uint64:
        name = f"llvm.fptoui.sat.{mangled(wide)}.{mangled(value.type)}"
        beyond = call_llvm(builder, name, wide, value)
    whole = builder.select(fits, builder.fptosi(value, wide), beyond)
    return whole if kind == wide else builder.trunc(whole, kind)


def _smaller(builder: Builder, dtype: DType, a: Value, b: Value) -> Value:
    return builder.select(compare(builder, dtype, "<", a, b), a, b)


def _larger(builder: Builder, dtype: DType, a: Value, b: Value) -> Value:
    return builder.select(compare(builder, dtype, "<", a, b), b, a)


def _sign(builder: Builder, dtype: DType, x: Value) -> Value:
    return _larger(
        builder, dtype, _smaller(builder, dtype, x, x.type(1)), x.type(-(dtype.kind == "i"))
    )


def _divmod(builder: Builder, dtype: DType, a: Value, b: Value) -> tuple[Value, Value]:
    """Python's. Ops refuse a divisor of 0, but idle lanes hold it, and the processor would trap."""
    zero, one = a.type(0), a.type(1)
    divisor = builder.select(compare(builder, dtype, "==", b, zero), one, b)
    if dtype.kind == "u":
        return builder.udiv(a, divisor), builder.urem(a, divisor)
    negates = compare(builder, dtype, "==", b, a.type(-1))  # which traps for the lowest integer
    a, divisor = (
        builder.select(negates, builder.sub(zero, a), a),
        builder.select(negates, one, divisor),
    )
    times, rest = builder.sdiv(a, divisor), builder.srem(a, divisor)
    is_over = builder.and_(
        compare(builder, dtype, "!=", rest, zero),
        compare(builder, dtype, "<", builder.xor(rest, divisor), zero),
    )
    return (
        builder.select(is_over, builder.sub(times, one), times),
        builder.select(is_over, builder.add(rest, divisor), rest),
    )


def _power(builder: Builder, dtype: DType, base: Value, exponent: Value) -> Value:
    result = one = base.type(1)
    for bit in range(8 * dtype.itemsize):
        digit = builder.and_(builder.lshr(exponent, base.type(bit)), one)
        result = builder.select(
            compare(builder, dtype, "==", digit, one), builder.mul(result, base), result
        )
        base = builder.mul(base, base)
    return result


ON_INTEGERS: dict[str, Callable[..., Value]] = {
    "add": lambda builder, _, a, b: builder.add(a, b),
    "subtract": lambda builder, _, a, b: builder.sub(a, b),
    "multiply": lambda builder, _, a, b: builder.mul(a, b),
    "negative": lambda builder, _, x: builder.sub(x.type(0), x),
    "absolute": lambda builder, dtype, x: builder.mul(x, _sign(builder, dtype, x)),
    "floor_divide": lambda *arguments: _divmod(*arguments)[0],
    "remainder": lambda *arguments: _divmod(*arguments)[1],
    "power": _power,
    "sign": _sign,
    "minimum": _smaller,
    "maximum": _larger,
}


def is_supported(function: str, dtype: DType) -> bool:
    """Whether a stage has the function for arguments of this dtype."""
    if dtype.kind == "f" and dtype.char not in "fd":
        return False
    if function in ("cast", "where", *RELATIONS):
        return True
    if dtype.kind == "f":
        return function not in LOGIC and hasattr(math, function)
    return function in (ON_BOOLEANS if dtype.kind == "b" else ON_INTEGERS)


def apply(builder: Builder, function: str, dtype: DType, result: DType, *values: Values) -> Value:
    """`dtype` is that of the last argument."""
    if function == "cast":
        return cast(builder, values[0], dtype, result)
    if function == "where":
        return builder.select(*values)
    if function in RELATIONS:
        return compare(builder, dtype, RELATIONS[function], *values)
    if dtype.kind == "f":
        return getattr(math, function)(*(Lanes(builder, each) for each in values)).value
    if dtype.kind == "b":
        return getattr(builder, ON_BOOLEANS[function])(*values)
    return ON_INTEGERS[function](builder, dtype, *values)


def neutral(combine: str, dtype: DType) -> float:
    """The value that "add", "multiply", "maximum" or "minimum" ignores."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if dtype.kind == "f":
        return -np.inf if combine == "maximum" else np.inf
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combine == "maximum" else high
