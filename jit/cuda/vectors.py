"""What `jit.cpu.simd` means on a GPU: a vector is one row of a block, with a thread per lane.

These threads never exchange values. A body that mixes its lanes is given only one, so that a
fold has nothing to do.
"""

import numba
from numba import cuda

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.foreign import Number


@helper
def lanes(memory: Array) -> Number:
    return numba.int64(cuda.blockDim.x)


@helper
def load(memory: Array, index: int, count: int) -> Number:
    lane = cuda.threadIdx.x
    return memory.flat[index + lane] if lane < count else memory.dtype.type(0)


@helper
def load_where(memory: Array, index: int, flag: Number) -> Number:
    return memory.flat[index + cuda.threadIdx.x] if flag else memory.dtype.type(0)


@helper
def store(memory: Array, index: int, count: int, value: Number) -> None:
    if cuda.threadIdx.x < count:
        store_all(memory, index, value)


@helper
def store_all(memory: Array, index: int, value: Number) -> None:
    memory.flat[index + cuda.threadIdx.x] = value


@helper
def spread(memory: Array, value: Number) -> Number:
    return memory.dtype.type(value)


@helper
def lane_numbers(memory: Array) -> Number:
    return memory.dtype.type(cuda.threadIdx.x)


@helper
def keep(value: Number, count: int, filler: Number) -> Number:
    return value


@helper
def fold_add(value: Number) -> Number:
    return value


fold_maximum = fold_minimum = fold_add


@helper
def leading_zeros(value: Number) -> int:
    return 0 if value else 1


@helper
def rotated(value: Number, n: int) -> Number:
    """A body turns its vectors only by whole rows, and here a vector is at most one."""
    return value


chosen = tiled = flipped = windows = rotated


@helper
def differing(a: Number, b: Number) -> int:
    return 1 if a != b else 0


@helper
def count_bits(bits: int) -> int:
    return bits & 1


@helper
def prefetch(memory: Array, index: int) -> None:
    pass


@helper
def span(item: int) -> tuple[int, int]:
    return item, item + 1


@helper
def copy_each(
    x: Array, start: int, step: int, ahead: int, count: int, times: int, out: Array, at: int
) -> None:
    """In place of `jit.sequence.move.copy_each`, which moves bytes."""
    for time in range(times):
        for done in range(cuda.threadIdx.x, count, cuda.blockDim.x):
            out.flat[at + time * count + done] = x.flat[start + time * step + done]
