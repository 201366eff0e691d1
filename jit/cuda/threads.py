"""The shape of a block, and what its threads need that plain numba code cannot say."""

from typing import Any

from llvmlite import ir
from numba import cuda, types

from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.machine import intrinsic
from lodtensor.jit.cpu.simd import element_at

THREADS = 256
WARP = 32
WHOLE_WARP = 0xFFFFFFFF


@intrinsic
def pointer(typing: Any, memory: Any, index: Any) -> Any:
    """A pointer into an array, or past another pointer. Unlike a slice, it checks nothing."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return element_at(context, builder, memory, *values)

    return types.CPointer(memory.dtype)(memory, types.int64), lower


@intrinsic
def recast(typing: Any, memory: Any, index: Any, element: Any) -> Any:
    """Like `pointer`, but the result points to another type of element."""
    kind = types.CPointer(element.instance_type)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = element_at(context, builder, memory, *values[:2])
        return builder.bitcast(place, context.get_value_type(kind))

    return kind(memory, types.int64, element), lower


@intrinsic
def afresh(typing: Any, value: Any) -> Any:
    """An int32 that the compiler cannot see through, so that it hoists nothing computed from it."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(values[0].type, [values[0].type])
        return builder.asm(kind, "mov.b32 $0, $1;", "=r,r", values, side_effect=True)

    return types.int32(types.int32), lower


@helper
def across(combine: Any, value: Any, count: int) -> Any:
    """Combine a value over each run of `count` threads. The whole warp must call this."""
    distance = count >> 1
    while distance:
        value = combine(value, cuda.shfl_xor_sync(WHOLE_WARP, value, distance))
        distance >>= 1
    return value
