"""The shape of a block, and what its threads need that plain numba code cannot say."""

from llvmlite import ir
from numba import cuda, int64, types, uint64

from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.machine import I32, intrinsic
from lodtensor.jit.cpu.simd import element_at
from lodtensor.jit.foreign import (
    Builder,
    Context,
    Native,
    NumbaType,
    Number,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)

THREADS = 256
WARP = 32
WHOLE_WARP = 0xFFFFFFFF
WIDE = 16  # the bytes of the widest load


@intrinsic
def pointer(typing: Typing, memory: NumbaType, index: NumbaType) -> Overload:
    """A pointer into an array, or past another pointer. Unlike a slice, it checks nothing."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return element_at(context, builder, memory, *values)

    return types.CPointer(memory.dtype)(memory, types.int64), lower


@intrinsic
def recast(typing: Typing, memory: NumbaType, index: NumbaType, element: NumbaType) -> Overload:
    """Like `pointer`, but the result points to another type of element."""
    kind = types.CPointer(element.instance_type)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        place = element_at(context, builder, memory, *values[:2])
        return builder.bitcast(place, context.get_value_type(kind))

    return kind(memory, types.int64, element), lower


@intrinsic
def load_four(typing: Typing, memory: NumbaType, index: NumbaType) -> Overload:
    """Four neighbouring elements in one wide load. The first must be aligned to `WIDE` bytes."""
    kind = types.UniTuple(memory.dtype, 4)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        vector = ir.VectorType(context.get_value_type(memory.dtype), 4)
        place = builder.bitcast(element_at(context, builder, memory, *values), vector.as_pointer())
        loaded = builder.load(place, align=WIDE)
        items = [builder.extract_element(loaded, I32(at)) for at in range(4)]
        return context.make_tuple(builder, kind, items)

    return kind(memory, types.int64), lower


@intrinsic
def store_four(typing: Typing, memory: NumbaType, index: NumbaType, four: NumbaType) -> Overload:
    """The inverse of `load_four`."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        vector = ir.VectorType(context.get_value_type(memory.dtype), 4)(ir.Undefined)
        for at in range(4):
            vector = builder.insert_element(vector, builder.extract_value(values[2], at), I32(at))
        place = element_at(context, builder, memory, *values[:2])
        builder.store(vector, builder.bitcast(place, vector.type.as_pointer()), align=WIDE)

    return types.void(memory, types.int64, types.UniTuple(memory.dtype, 4)), lower


@intrinsic
def sync_cluster(typing: Typing) -> Overload:
    """CUDA's barrier for the blocks of a cluster, which also makes their writes visible."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        code, kind = "barrier.cluster.arrive; barrier.cluster.wait;", ir.VoidType()
        builder.asm(ir.FunctionType(kind, []), code, "~{memory}", [], side_effect=True)

    return types.void(), lower


@intrinsic
def afresh(typing: Typing, value: NumbaType) -> Overload:
    """An int32 that the compiler cannot see through, so that it hoists nothing computed from it."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        kind = ir.FunctionType(values[0].type, [values[0].type])
        return builder.asm(kind, "mov.b32 $0, $1;", "=r,r", values, side_effect=True)

    return types.int32(types.int32), lower


@helper
def split(index: int, extent: int) -> tuple[int, int]:
    """`divmod`, without the work that negative numbers would need."""
    times = int64(uint64(index) // uint64(extent))
    return times, index - times * extent


@helper
def across(combine: Native, value: Number, count: int) -> Number:
    """Combine a value over each run of `count` threads. The whole warp must call this."""
    distance = count >> 1
    while distance:
        value = combine(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
        distance >>= 1
    return value
