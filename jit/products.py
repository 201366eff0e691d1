"""Matrix products on whole arrays."""

import numpy as np

from lodtensor.jit import arrays, native, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import int8, packing
from lodtensor.jit.cpu import outer as cpu_outer
from lodtensor.jit.planned import Planned
from lodtensor.jit.sizes import Dim


def as_rows(array: Array) -> Array:
    """An array as a contiguous matrix whose rows are its last axis."""
    array = arrays.contiguous(array)
    if array.ndim == 2:
        return array
    return array.reshape(sizes.product(array.shape[:-1]), array.shape[-1])


def swapped(matrices: Array) -> Array:
    return matrices.transpose((*range(matrices.ndim - 2), -1, -2))


def pack(weights: Array) -> Array:
    """(..., depth, width) matrices in the layout that products read on their device."""
    if arrays.on_gpu(weights):
        return arrays.contiguous(weights)
    is_transposed = not arrays.is_contiguous(weights) and arrays.is_contiguous(swapped(weights))
    return packing.pack(swapped(weights) if is_transposed else weights, is_transposed)


def pack_int8(matrix: Array) -> Array:
    """A (depth, width) matrix of float32, with a scale for each column."""
    return pack(int8.as_words(matrix).view(np.float32).T).view(int8.PACKED)


def outer(x: Array, d: Array) -> Array:
    """x.T @ d: (N, K) and (N, M) -> (K, M)."""
    return arrays.gpu().multiply(x.T, d) if arrays.on_gpu(x) else cpu_outer.outer(x, d)


def _multiplied(width: int, x: Planned, packed: Planned, *start: Planned) -> list[Planned]:
    return [x.planner.multiply(x, packed, width, *start)]


def multiply(x: Array, packed: Array, width: Dim, *start: Array) -> Array:
    """start + x @ weights, where start is one row or has a row for each of x.

    `packed` is one matrix, or has one for each index of x's first axes.
    """
    if type(x) is np.ndarray or not arrays.on_gpu(x):
        return native.run(_multiplied, width, x, packed, *start)[0]
    if packed.ndim > 2:
        return arrays.gpu().multiply(x, packed)
    out = arrays.gpu().multiply(as_rows(x), packed, *map(as_rows, start))
    return out.reshape(*x.shape[:-1], width)
