"""Large arrays from memory that earlier ones have finished with.

The C library hands freed megabytes back to the system, and faulting their pages in again can take
longer than the kernel that fills them. These arrays also start on a cache line.
"""

import ctypes
import itertools
import math
import sys

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lodtensor.jit.cpu.target import CACHE_LINE

LEAST_BYTES, MOST_BYTES = 2**15, 2**25  # of one array
MOST_KEPT_BYTES = 2**27
MOST_OF_A_SIZE = 32

Block = tuple[NDArray[np.uint8], int]  # with the index of its first cache line
_blocks: dict[int, list[Block]] = {}  # by size


def _new_block(size: int) -> Block:
    block = np.empty(size + CACHE_LINE, np.uint8)
    return block, -ctypes.addressof(ctypes.c_char.from_buffer(block.data)) % CACHE_LINE


def _unused(kept: list[Block], references: int) -> Block | None:
    """Every view of a block holds it, as does a thread that is about to make one."""
    for block, start in kept[::-1]:
        if sys.getrefcount(block) == references:
            return block, start
    return None


_UNUSED = next(count for count in itertools.count() if _unused([_new_block(0)], count))


def _added_block(size: int) -> Block:
    if sum(each * len(own) for each, own in list(_blocks.items())) + size > MOST_KEPT_BYTES:
        clear()
    block, start = _new_block(size)
    _blocks[size] = [*_blocks.get(size, [])[1 - MOST_OF_A_SIZE :], (block, start)]
    return block, start


def fresh(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a cache line, and are never recycled."""
    block, start = _new_block(size)
    return block[start : start + size]


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line."""
    size = int(math.prod(shape)) * dtype.itemsize
    if not LEAST_BYTES <= size <= MOST_BYTES:
        return np.ndarray(shape, dtype, *_new_block(size))
    size += -size % (1 << size.bit_length() - 3)  # so that batches of similar lengths share blocks
    return np.ndarray(shape, dtype, *_unused(_blocks.get(size, []), _UNUSED) or _added_block(size))


def is_small(shape: tuple[int, ...]) -> bool:
    return math.prod(shape) < LEAST_BYTES // 4


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.empty`, but the array need not own its memory."""
    if is_small(shape):
        return np.empty(shape, dtype)
    return aligned(shape, np.dtype(dtype))


def copy(array: np.ndarray) -> np.ndarray:
    """A C-contiguous one."""
    out = empty(array.shape, array.dtype)
    out[...] = array
    return out


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    if not LEAST_BYTES <= math.prod(shape) * 4 <= MOST_BYTES:
        return np.zeros(shape, dtype)
    array = aligned(shape, np.dtype(dtype))
    array.fill(0)
    return array


def clear() -> None:
    _blocks.clear()
