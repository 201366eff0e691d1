"""The views of an array that kernels take, so that few signatures serve all ranks and dtypes."""

import functools
import math

import numpy as np

from lodtensor.jit.arrays import Array, on_gpu, planner_of, thread_count
from lodtensor.jit.cpu import target
from lodtensor.jit.sizes import Dim, least, most

# Common dtypes are words as they are, and need no view. Others take the word of their size.
WORDS = {np.dtype(word).itemsize: np.dtype(word) for word in ("u1", "u2", "f4", "f8")}
INT64 = np.dtype(np.int64)
GPU_PARTS = 1024


def as_matrix(array: Array) -> Array:
    """(N, ...) -> (N, D)."""
    return array if array.ndim == 2 else array.reshape(array.shape[0], math.prod(array.shape[1:]))


def as_words(array: Array) -> Array:
    """(N, ...) of any dtype -> (N, D) machine words, for kernels that only move them."""
    dtype = array.dtype
    if dtype is not INT64 and dtype is not (word := WORDS[dtype.itemsize]):
        array = array.view(word)
    return array if array.ndim == 2 else as_matrix(array)


@functools.lru_cache(maxsize=256, typed=True)
def _word(value: float, sign: float, dtype: np.dtype) -> Array:
    return as_words(np.array([[value]], dtype))


def word_of(value: float, dtype: np.dtype) -> Array:
    """A number of a dtype as a (1, 1) array of words, which must not be changed."""
    return _word(value, math.copysign(1, value), dtype)  # as keys, 0.0 and -0.0 would be equal


def whole_vectors(count: int, dtype: np.dtype) -> int:
    """A count of elements, rounded up to fill vectors."""
    size = target.lanes(dtype)
    return (count + size - 1) // size * size


def part_count(items: Dim, beside: Array) -> Dim:
    """Into how many parts to split items, where each part needs scratch memory of its own."""
    parts = GPU_PARTS if on_gpu(beside) else thread_count(beside)
    return most(1, least(items, parts)) if planner_of(beside) else max(1, min(items, parts))
