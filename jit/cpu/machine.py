"""What kernels need from the machine and numba does not offer: addresses, atomics, modes."""

import sys
from collections.abc import Callable, MutableSequence

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from lodtensor.jit.foreign import (
    Builder,
    Context,
    Native,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)
from lodtensor.jit.lanes import call_llvm

I8, I32, I64, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.VoidType()
WORD = 8
Words = MutableSequence[int]  # what `words` gives

intrinsic: Callable[[Callable[..., Overload | None]], Native] = extending.intrinsic


def on_words(count: int, result: NumbaType = types.void) -> Signature:
    """The signature of an intrinsic whose arguments are all int64."""
    return result(*[types.int64] * count)


def word_at(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


def prefetch(builder: Builder, at: Value) -> None:
    """Ask for a line to be in the first cache. Any address will do."""
    at = builder.bitcast(at, I8.as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", VOID, at, I32(0), I32(3), I32(1))


def is_arm(builder: Builder) -> bool:
    return bool(builder.module.triple.startswith(("aarch64", "arm64")))


@intrinsic
def pointer(typing: Typing, address: NumbaType, dtype: NumbaType) -> Overload:
    """An address as a pointer to `dtype`, which can be indexed."""
    result = types.CPointer(dtype.instance_type)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, dtype), lower


@intrinsic
def words(typing: Typing, address: NumbaType) -> Overload:
    """An address as a pointer to int64."""
    return on_words(1, types.CPointer(types.int64)), lambda _, b, __, v: word_at(b, v[0])


@intrinsic
def address_of(typing: Typing, array: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, I64)

    return types.int64(array), lower


@intrinsic
def reserve(typing: Typing, count: NumbaType) -> Overload | None:
    """The address of a constant number of words on the stack, aligned to a cache line."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        room = cgutils.alloca_once(builder, I64, size=count.literal_value)
        room.align = 64
        return builder.ptrtoint(room, I64)

    return types.int64(count), lower


@intrinsic
def copy_bytes(typing: Typing, target: NumbaType, source: NumbaType, count: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        target, source = (builder.inttoptr(value, I8.as_pointer()) for value in values[:2])
        cgutils.raw_memcpy(builder, target, source, values[2], 1)

    return on_words(3), lower


@intrinsic
def opaque(typing: Typing, number: NumbaType) -> Overload:
    """A number, hidden from LLVM. A loop with such a step is not unrolled."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        nothing = ir.InlineAsm(ir.FunctionType(I64, [I64]), "", "=r,0")
        return builder.call(nothing, values, attrs=["readnone", "nounwind"])

    return on_words(1, types.int64), lower


@intrinsic
def call(typing: Typing, function: NumbaType, arguments: NumbaType) -> Overload:
    """Call the function at an address with a tuple of integers."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        target = builder.inttoptr(
            values[0], ir.FunctionType(VOID, [I64] * len(arguments)).as_pointer()
        )
        builder.call(target, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), lower


@intrinsic
def observe(typing: Typing, address: NumbaType) -> Overload:
    """Read a word that another thread publishes, and see all that it wrote before."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return builder.load_atomic(word_at(builder, values[0]), "acquire", WORD)

    return on_words(1, types.int64), lower


@intrinsic
def publish(typing: Typing, address: NumbaType, value: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        builder.store_atomic(values[1], word_at(builder, values[0]), "release", WORD)

    return on_words(2), lower


@intrinsic
def fetch_add(typing: Typing, address: NumbaType, amount: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return builder.atomic_rmw("add", word_at(builder, values[0]), values[1], "acq_rel")

    return on_words(2, types.int64), lower


@intrinsic
def swap_if(typing: Typing, address: NumbaType, expected: NumbaType, new: NumbaType) -> Overload:
    """Replace a word if it holds the expected value, and say whether it did."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        outcome = builder.cmpxchg(word_at(builder, values[0]), *values[1:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return on_words(3, types.boolean), lower


@intrinsic
def wait_a_moment(typing: Typing, attempt: NumbaType) -> Overload:
    """One turn of a spin loop. Now and then it offers the core to a thread that has work."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        if is_arm(builder):
            call_llvm(builder, "llvm.aarch64.hint", VOID, I32(1))
        else:
            call_llvm(builder, "llvm.x86.sse2.pause", VOID)
        with builder.if_then(builder.icmp_signed("==", builder.trunc(values[0], I8), I8(-1))):
            call_llvm(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)

    return on_words(1), lower


@intrinsic
def float_mode(typing: Typing) -> Overload:
    """This thread's floating-point control register."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        if is_arm(builder):
            return call_llvm(builder, "llvm.aarch64.get.fpcr", I64)
        register = cgutils.alloca_once(builder, I32)
        call_llvm(builder, "llvm.x86.sse.stmxcsr", VOID, builder.bitcast(register, I8.as_pointer()))
        return builder.zext(builder.load(register), I64)

    return on_words(0, types.int64), lower


@intrinsic
def set_float_mode(typing: Typing, mode: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        if is_arm(builder):
            call_llvm(builder, "llvm.aarch64.set.fpcr", VOID, values[0])
            return
        register = cgutils.alloca_once_value(builder, builder.trunc(values[0], I32))
        call_llvm(builder, "llvm.x86.sse.ldmxcsr", VOID, builder.bitcast(register, I8.as_pointer()))

    return on_words(1), lower


@intrinsic
def flush_to_zero(typing: Typing) -> Overload:
    """The bits of the control register that treat subnormal numbers as zero."""
    return on_words(0, types.int64), lambda _, b, __, ___: I64(1 << 24 if is_arm(b) else 0x8040)
