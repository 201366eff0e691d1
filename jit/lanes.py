"""Arithmetic on LLVM values, so that a formula is written once for scalars and for vectors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, overload

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.extending import lower_builtin, models, register_model, type_callable

from lodtensor.jit.foreign import (
    Builder,
    Context,
    LlvmType,
    Lowering,
    NumbaType,
    Number,
    Signature,
    Value,
    Values,
)


class Vector(types.Type):  # type: ignore[misc]
    """The numba type of one SIMD register full of floats."""

    def __init__(self, dtype: NumbaType, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.count))


def splat(builder: Builder, scalar: Value, count: int) -> Value:
    empty = ir.Constant(ir.VectorType(scalar.type, count), ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(ir.IntType(32), count)(None))


def mangled(llvm_type: LlvmType) -> str:
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{mangled(llvm_type.element)}"
    if isinstance(llvm_type, ir.IntType | ir.PointerType):
        return str(llvm_type) if isinstance(llvm_type, ir.IntType) else "p0"
    return "f32" if isinstance(llvm_type, ir.FloatType) else "f64"


def call_llvm(builder: Builder, name: str, result_type: LlvmType, *arguments: Value) -> Value:
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


class Lanes:
    """A float, or a vector of them, in the function being compiled. Operators emit instructions.

    Comparisons give 1 or 0. Nothing is contracted or reordered, so every lane computes the same
    bits as a scalar would.
    """

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder, self.value = builder, value
        self.info = np.finfo(np.float32 if mangled(value.type).endswith("f32") else np.float64)

    def of(self, other: Lanes | float) -> Lanes:
        return other if isinstance(other, Lanes) else self._wrap(self.value.type(float(other)))

    def _wrap(self, value: Value) -> Lanes:
        return Lanes(self.builder, value)

    def _call(self, name: str, *others: Lanes | float) -> Lanes:
        own = self.value.type
        values = [self.of(other).value for other in (self, *others)]
        return self._wrap(call_llvm(self.builder, f"llvm.{name}.{mangled(own)}", own, *values))

    def _compare(self, relation: str, other: Lanes | float) -> Lanes:
        holds = self.builder.fcmp_ordered(relation, self.value, self.of(other).value)
        return self._wrap(self.builder.select(holds, self.of(1).value, self.of(0).value))

    def _bits(self) -> Value:
        integer, own = ir.IntType(self.info.bits), self.value.type
        vector = isinstance(own, ir.VectorType)
        return self.builder.bitcast(
            self.value, ir.VectorType(integer, own.count) if vector else integer
        )

    def _from_bits(self, bits: Value) -> Lanes:
        return self._wrap(self.builder.bitcast(bits, self.value.type))

    def _sign_bit(self) -> Value:
        """Signs are spelt out in bits, because NVVM's old dialect lacks LLVM's own operations."""
        return self._bits().type(-(2 ** (self.info.bits - 1)))

    def _magnitude_bits(self) -> Value:
        return self._bits().type(2 ** (self.info.bits - 1) - 1)

    def __add__(self, other: Lanes | float) -> Lanes:
        return self._wrap(self.builder.fadd(self.value, self.of(other).value))

    def __sub__(self, other: Lanes | float) -> Lanes:
        return self._wrap(self.builder.fsub(self.value, self.of(other).value))

    def __mul__(self, other: Lanes | float) -> Lanes:
        return self._wrap(self.builder.fmul(self.value, self.of(other).value))

    def __truediv__(self, other: Lanes | float) -> Lanes:
        return self._wrap(self.builder.fdiv(self.value, self.of(other).value))

    def __neg__(self) -> Lanes:
        return self.of(-0.0) - self

    def __abs__(self) -> Lanes:
        return self._from_bits(self.builder.and_(self._bits(), self._magnitude_bits()))

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._compare("<", other)

    def __le__(self, other: Lanes | float) -> Lanes:
        return self._compare("<=", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._compare(">", other)

    def equals(self, other: Lanes | float) -> Lanes:
        return self._compare("==", other)

    def select(self, if_set: Lanes | float, if_zero: Lanes | float) -> Lanes:
        is_set = self.builder.fcmp_unordered("!=", self.value, self.of(0).value)
        return self._wrap(
            self.builder.select(is_set, self.of(if_set).value, self.of(if_zero).value)
        )

    def fma(self, factor: Lanes | float, term: Lanes | float) -> Lanes:
        return self._call("fmuladd", factor, term)

    def exact_fma(self, factor: Lanes | float, term: Lanes | float) -> Lanes:
        """Rounded once, even on a processor that has to do that in software."""
        return self._call("fma", factor, term)

    def converted(self, bits: int) -> Lanes:
        """As floats of so many bits."""
        if bits == self.info.bits:
            return self
        kind = ir.DoubleType() if bits == 64 else ir.FloatType()
        if isinstance(self.value.type, ir.VectorType):
            kind = ir.VectorType(kind, self.value.type.count)
        convert = self.builder.fpext if bits == 64 else self.builder.fptrunc
        return self._wrap(convert(self.value, kind))

    def library(self, name: str, *others: Lanes) -> Lanes:
        """A function of the device's C library, a lane at a time."""
        builder, values = self.builder, [each.value for each in (self, *others)]
        prefix = "__nv_" if builder.module.triple.startswith("nvptx") else ""
        name = prefix + name + ("f" if self.info.bits == 32 else "")
        if not isinstance(own := self.value.type, ir.VectorType):
            return self._wrap(call_llvm(builder, name, own, *values))
        result = own(ir.Undefined)
        for lane in map(ir.IntType(32), range(own.count)):
            scalars = [builder.extract_element(each, lane) for each in values]
            value = call_llvm(builder, name, own.element, *scalars)
            result = builder.insert_element(result, value, lane)
        return self._wrap(result)

    def rarely(self, if_set: Callable[[], Lanes], if_zero: Lanes) -> Lanes:
        """Like `select`, but `if_set` costs nothing unless a lane needs it."""
        builder, before = self.builder, self.builder.block
        is_needed = builder.fcmp_unordered("!=", self.value, self.of(0).value)
        if isinstance(is_needed.type, ir.VectorType):
            mask = builder.bitcast(is_needed, ir.IntType(is_needed.type.count))
            is_needed = builder.icmp_unsigned("!=", mask, mask.type(0))
        with builder.if_then(is_needed, likely=False):
            mended, inside = self.select(if_set(), if_zero), builder.block
        result = builder.phi(self.value.type)
        result.add_incoming(if_zero.value, before)
        result.add_incoming(mended.value, inside)
        return self._wrap(result)

    def sqrt(self) -> Lanes:
        return self._call("sqrt")

    def with_sign_of(self, other: Lanes) -> Lanes:
        sign = self.builder.and_(other._bits(), self._sign_bit())
        return self._from_bits(self.builder.or_(abs(self)._bits(), sign))

    def low_bits_to_exponent(self) -> Lanes:
        """The power of two whose exponent field is the low end of this value's mantissa."""
        bits = self._bits()
        shifted = self.builder.shl(bits, bits.type(self.info.nmant))
        return self._from_bits(shifted)

    def frexp(self) -> tuple[Lanes, Lanes]:
        """A positive normal number as a mantissa in [1, 2) and a biased exponent."""
        builder, bits, size = self.builder, self._bits(), self.info.nmant
        fraction = builder.and_(bits, bits.type(2**size - 1))
        mantissa = builder.bitcast(builder.or_(fraction, self.of(1)._bits()), self.value.type)
        field = builder.or_(builder.lshr(bits, bits.type(size)), self.of(2.0**size)._bits())
        return self._wrap(mantissa), self._wrap(builder.bitcast(field, self.value.type)) - 2.0**size


def result_type(arguments: tuple[NumbaType, ...]) -> NumbaType | None:
    """A vector if there is one, else the narrowest float, so that literals widen nothing."""
    vectors = [each for each in arguments if isinstance(each, Vector)]
    floats = [each for each in arguments if isinstance(each, types.Float)]
    return vectors[0] if vectors else min(floats, key=lambda each: each.bitwidth, default=None)


def lowering(function: Callable[..., Lanes]) -> Lowering:
    """A numba lowering that runs `function` on its arguments as `Lanes`."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        result = signature.return_type

        def widened(value: Value, kind: NumbaType) -> Value:
            if kind == result or not isinstance(result, Vector):
                return context.cast(builder, value, kind, result)
            return splat(builder, context.cast(builder, value, kind, result.dtype), result.count)

        pairs = zip(values, signature.args, strict=True)
        return function(*(Lanes(builder, widened(*pair)) for pair in pairs)).value

    return lower


class Formula(Protocol):
    @overload
    def __call__(self, x: Lanes, /, *others: Lanes | float) -> Lanes: ...
    @overload
    def __call__(self, /, *numbers: Number) -> Number: ...


def formula(function: Callable[..., Lanes]) -> Formula:
    """Let kernels call a function of `Lanes` on floats and on vectors. It is always inlined."""
    typers = {
        1: lambda a: result_type((a,)),
        2: lambda a, b: result_type((a, b)),
        3: lambda a, b, c: result_type((a, b, c)),
    }
    type_callable(function)(lambda context: typers[function.__code__.co_argcount])
    lower_builtin(function, types.VarArg(types.Any))(lowering(function))
    return function
