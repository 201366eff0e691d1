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
    if arrays.device_of(weights) == "cuda":  # row by row, each aligned for wide loads
        *outer, width = weights.shape
        out = arrays.empty(weights, (*outer, packing.padded_width(width, weights.dtype)))
        out[..., :width] = weights
        return out
    is_transposed = not arrays.is_contiguous(weights) and arrays.is_contiguous(swapped(weights))
    return packing.pack(swapped(weights) if is_transposed else weights, is_transposed)


def pack_int8(matrix: Array) -> Array:
    """A (depth, width) matrix of float32, with a scale for each column."""
    return pack(int8.as_words(matrix).view(np.float32).T).view(int8.PACKED)


def _outer(_: None, x: Planned, d: Planned) -> list[Planned]:
    return [x.planner.multiply(x.T, d, d.shape[1])]  # on a GPU, any rows will do as packed ones


def outer(x: Array, d: Array) -> Array:
    """x.T @ d: (N, K) and (N, M) -> (K, M)."""
    return (
        native.run(_outer, None, x, d)[0]
        if arrays.device_of(x) == "cuda"
        else cpu_outer.outer(x, d)
    )


def _multiplied(width: int, x: Planned, packed: Planned, *start: Planned) -> list[Planned]:
    return [x.planner.multiply(x, packed, width, *start)]


def multiply(x: Array, packed: Array, width: Dim, *start: Array) -> Array:
    """start + x @ weights, where start is one row or has a row for each of x.

    `packed` is one matrix, or has one for each index of x's first axes.
    """
    return native.run(_multiplied, width, x, packed, *start)[0]
