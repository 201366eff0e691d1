"""Explicit vectors in numba code: loads, stores and reductions. `jit.math` computes on them.

`memory` is a pointer or a contiguous array, indexed as if it were flat. `count` is how many
elements remain: when they do not fill a vector, nothing past them is touched.
"""

import operator
from collections.abc import Callable, Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from lodtensor.jit import lanes as ir_lanes
from lodtensor.jit import math, typed
from lodtensor.jit.cpu import machine, target
from lodtensor.jit.cpu.machine import I8, I32, I64, VOID, intrinsic
from lodtensor.jit.foreign import (
    Builder,
    Context,
    LlvmType,
    Native,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)
from lodtensor.jit.lanes import Lanes, Vector, call_llvm, mangled
from lodtensor.jit.plan import DType


def vector_of(memory: NumbaType) -> Vector:
    return Vector(memory.dtype, target.VECTOR_BYTES * 8 // memory.dtype.bitwidth)


def element_at(
    context: Context, builder: Builder, kind: NumbaType, memory: Value, index: Value
) -> Value:
    if isinstance(kind, types.Array):
        memory = context.make_array(kind)(context, builder, memory).data
    return builder.gep(memory, [index])


def first_lanes(builder: Builder, count: Value, size: int) -> Value:
    """A mask of the lanes below `count`."""
    count = builder.select(builder.icmp_signed("<", count, I64(size)), count, I64(size))
    limit = ir_lanes.splat(builder, builder.trunc(count, I32), size)
    return builder.icmp_signed("<", ir.VectorType(I32, size)(list(range(size))), limit)


def stored_type(dtype: DType) -> LlvmType:
    return I8 if dtype.kind == "b" else typed.element_type(dtype)


def read(builder: Builder, at: Value, vector: LlvmType, mask: Value = None) -> Value:
    """An LLVM vector from a pointer, or from one for each lane. Lanes outside a mask are zero."""
    if isinstance(at.type, ir.VectorType):
        name = f"llvm.masked.gather.{mangled(vector)}.{mangled(at.type)}"
    elif mask is None:
        return builder.load(builder.bitcast(at, vector.as_pointer()), align=1)
    else:
        name = f"llvm.masked.load.{mangled(vector)}.p0"
        at = builder.bitcast(at, vector.as_pointer())
    mask = ir.VectorType(ir.IntType(1), vector.count)(1) if mask is None else mask
    return call_llvm(builder, name, vector, at, I32(1), mask, vector(None))


def write(builder: Builder, at: Value, value: Value, mask: Value = None) -> None:
    if isinstance(at.type, ir.VectorType):
        name = f"llvm.masked.scatter.{mangled(value.type)}.{mangled(at.type)}"
    elif mask is None:
        builder.store(value, builder.bitcast(at, value.type.as_pointer()), align=1)
        return
    else:
        name = f"llvm.masked.store.{mangled(value.type)}.p0"
        at = builder.bitcast(at, value.type.as_pointer())
    mask = ir.VectorType(ir.IntType(1), value.type.count)(1) if mask is None else mask
    call_llvm(builder, name, VOID, value, at, I32(1), mask)


def emit_load(builder: Builder, at: Value, vector: LlvmType, count: Value) -> Value:
    """The first `count` lanes of the LLVM vector at a pointer, then zeros."""
    result = cgutils.alloca_once(builder, vector)
    is_full = builder.icmp_signed(">=", count, I64(vector.count))
    with builder.if_else(is_full, likely=True) as (full, partial):
        with full:
            builder.store(read(builder, at, vector), result)
        with partial:
            mask = first_lanes(builder, count, vector.count)
            builder.store(read(builder, at, vector, mask), result)
    return builder.load(result)


def emit_store(builder: Builder, at: Value, value: Value, count: Value) -> None:
    is_full = builder.icmp_signed(">=", count, I64(value.type.count))
    with builder.if_else(is_full, likely=True) as (full, partial):
        with full:
            write(builder, at, value)
        with partial:
            write(builder, at, value, first_lanes(builder, count, value.type.count))


def folded(builder: Builder, total: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The lanes of an LLVM vector, combined into one number."""
    size = total.type.count
    for distance in (size >> level for level in range(1, size.bit_length())):
        order = ir.VectorType(I32, size)([lane ^ distance for lane in range(size)])
        total = combine(total, builder.shuffle_vector(total, total, order))
    return builder.extract_element(total, I32(0))


@intrinsic
def lanes(typing: Typing, memory: NumbaType) -> Overload:
    """How many of its elements fill a vector."""
    return types.int64(memory), lambda *_: I64(vector_of(memory).count)


@intrinsic
def load(typing: Typing, memory: NumbaType, index: NumbaType, count: NumbaType) -> Overload:
    """The vector that starts at `index`; lanes past `count` are zero."""
    vector = vector_of(memory)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        at = element_at(context, builder, memory, *values[:2])
        return emit_load(builder, at, context.get_value_type(vector), values[2])

    return vector(memory, types.int64, types.int64), lower


@intrinsic
def load_where(typing: Typing, memory: NumbaType, index: NumbaType, flags: NumbaType) -> Overload:
    """The lanes from `index` whose flags are not zero. The others are zero, and are not touched."""
    vector = vector_of(memory)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        at, kind = element_at(context, builder, memory, *values[:2]), values[2].type
        return read(builder, at, kind, builder.fcmp_unordered("!=", values[2], kind(None)))

    return vector(memory, types.int64, vector), lower


@intrinsic
def store(
    typing: Typing, memory: NumbaType, index: NumbaType, count: NumbaType, value: NumbaType
) -> Overload:
    vector = vector_of(memory)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        at = element_at(context, builder, memory, *values[:2])
        emit_store(builder, at, values[3], values[2])

    return types.void(memory, types.int64, types.int64, vector), lower


@intrinsic
def prefetch(typing: Typing, memory: NumbaType, index: NumbaType) -> Overload:
    """Ask for an element's cache line. The index may be out of range."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        machine.prefetch(builder, element_at(context, builder, memory, *values))

    return types.void(memory, types.int64), lower


@intrinsic
def span(typing: Typing, items: NumbaType) -> Overload:
    """The first of the items that a kernel's body is given at once, and the one after the last."""
    return items(items), lambda _, __, ___, values: values[0]


@intrinsic
def store_all(typing: Typing, memory: NumbaType, index: NumbaType, value: NumbaType) -> Overload:
    """Store a whole vector."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        at = element_at(context, builder, memory, *values[:2])
        builder.store(values[2], builder.bitcast(at, values[2].type.as_pointer()), align=1)

    return types.void(memory, types.int64, vector_of(memory)), lower


@intrinsic
def transpose_square(
    typing: Typing, source: NumbaType, target: NumbaType, places: NumbaType
) -> Overload:
    """Transpose as many rows as a vector has lanes, and as many of their columns.

    `places` is the index of the first row and the step to the next, in the source and the target.
    """

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        vector = context.get_value_type(vector_of(source))
        size, places = vector.count, cgutils.unpack_tuple(builder, values[2])

        def rows(kind: NumbaType, memory: Value, start: Value, step: Value) -> Iterator[Value]:
            for row in range(size):
                index = builder.add(start, builder.mul(step, I64(row)))
                at = element_at(context, builder, kind, memory, index)
                yield builder.bitcast(at, vector.as_pointer())

        square = [builder.load(at, align=1) for at in rows(source, values[0], *places[:2])]
        # Interleaving the two halves rotates the bits of each element's place by one.
        zipped = [lane // 2 + lane % 2 * size for lane in range(2 * size)]
        orders = [ir.VectorType(I32, size)(half) for half in (zipped[:size], zipped[size:])]
        for _ in range(size.bit_length() - 1):
            pairs = zip(square[: size // 2], square[size // 2 :], strict=True)
            square = [builder.shuffle_vector(a, b, order) for a, b in pairs for order in orders]
        for value, at in zip(square, rows(target, values[1], *places[2:]), strict=True):
            builder.store(value, at, align=1)

    return types.void(source, target, types.UniTuple(types.int64, 4)), lower


@intrinsic
def spread(typing: Typing, memory: NumbaType, value: NumbaType) -> Overload:
    """A number in every lane of a vector of `memory`'s type."""
    vector = vector_of(memory)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return ir_lanes.splat(builder, values[1], vector.count)

    return vector(memory, vector.dtype), lower


@intrinsic
def lane_numbers(typing: Typing, memory: NumbaType) -> Overload:
    """0, 1, 2... in a vector of `memory`'s type."""
    vector = vector_of(memory)
    numbers = list(range(vector.count))
    return vector(memory), lambda context, *_: context.get_value_type(vector)(numbers)


@intrinsic
def keep(typing: Typing, value: NumbaType, count: NumbaType, filler: NumbaType) -> Overload:
    """The first `count` lanes of a vector, then `filler`, a number or another vector."""
    is_number = filler != value

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        filled = ir_lanes.splat(builder, values[2], value.count) if is_number else values[2]
        return builder.select(first_lanes(builder, values[1], value.count), values[0], filled)

    return value(value, types.int64, value.dtype if is_number else value), lower


def permuted(builder: Builder, value: Value, places: Value) -> Value:
    """Lane i of an LLVM vector of integers gets lane `places[i]`."""
    if value.type.element == I32 and "avx2" in target.FEATURES:
        name = "avx512.permvar.si.512" if value.type.count == 16 else "avx2.permd"
        return call_llvm(builder, f"llvm.x86.{name}", value.type, value, places)
    result = value
    for lane in map(I32, range(value.type.count)):
        picked = builder.extract_element(value, builder.extract_element(places, lane))
        result = builder.insert_element(result, picked, lane)
    return result


def rearranging(source: Callable[[int, int, int], int], takes_bits: bool = False) -> Native:
    """An intrinsic of a vector and an n from 0 to its size, or with a bit for each lane.

    Each lane gets the value of the lane `source(lane, n, size)`.
    """

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        size, bits = signature.args[0].count, signature.args[0].dtype.bitwidth
        halves = 2 if bits == 64 else 1
        row = ir.VectorType(ir.IntType(bits // halves), size * halves)
        every = [divmod(place, halves) for place in range(row.count)]
        rows = [
            row([source(lane, n, size) % size * halves + half for lane, half in every])
            for n in range(2**size if takes_bits else size + 1)
        ]
        name = builder.module.get_unique_name("places")
        table = cgutils.global_constant(builder, name, ir.ArrayType(row, len(rows))(rows))
        places = builder.load(builder.gep(table, [I64(0), values[1]]))
        result = permuted(builder, builder.bitcast(values[0], row), places)
        return builder.bitcast(result, values[0].type)

    return intrinsic(lambda typing, value, n: (value(value, types.int64), lower))


rotated = rearranging(lambda lane, n, size: lane + n)
tiled = rearranging(lambda lane, n, size: lane % max(n, 1))  # the first n, over and over
flipped = rearranging(lambda lane, n, size: n - 1 - lane)  # the first n, last first
windows = rearranging(lambda lane, n, size: sum(divmod(lane, max(n, 1))))  # n from each lane on
chosen = rearranging(  # first those whose bits are set
    lambda lane, n, size: sorted(range(size), key=lambda at: ~n >> at & 1)[lane], takes_bits=True
)


@intrinsic
def leading_zeros(typing: Typing, value: NumbaType) -> Overload:
    """How many lanes of a vector come before the first that is not zero."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        flags = builder.fcmp_unordered("!=", values[0], values[0].type(None))
        bits = builder.bitcast(flags, ir.IntType(value.count))
        return builder.zext(builder.cttz(bits, ir.IntType(1)(0)), I64)

    return types.int64(value), lower


@intrinsic
def differing(typing: Typing, a: NumbaType, b: NumbaType) -> Overload:
    """A bit for each lane in which two vectors of int64 differ."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        flags = builder.icmp_signed("!=", *values)
        return builder.zext(builder.bitcast(flags, ir.IntType(a.count)), I64)

    return types.int64(a, a), lower


@intrinsic
def count_bits(typing: Typing, bits: NumbaType) -> Overload:
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


@intrinsic
def first(typing: Typing, value: NumbaType) -> Overload:
    return value.dtype(value), lambda _, b, __, v: b.extract_element(v[0], I32(0))


def folding(combine: Callable[[Lanes, Lanes], Lanes]) -> Native:
    """An intrinsic that combines the lanes of a vector into one number."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return folded(
            builder, values[0], lambda a, b: combine(Lanes(builder, a), Lanes(builder, b)).value
        )

    return intrinsic(lambda typing, value: (value.dtype(value), lower))


fold_add = folding(math.add)
fold_maximum = folding(math.maximum)
fold_minimum = folding(math.minimum)


def _binary_type(a: NumbaType, b: NumbaType) -> NumbaType | None:
    return a if isinstance(a, Vector) else b if isinstance(b, Vector) else None


for _name in ("add", "sub", "mul", "truediv"):
    _lowering = ir_lanes.lowering(getattr(operator, _name))
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        type_callable(_operator)(lambda context: _binary_type)
        for _operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(_operator, *_operands)(_lowering)
