"""Matrix products on whole arrays."""

import math

import numpy as np

from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import matmul, packing
from lodtensor.jit.cpu import outer as cpu_outer


def as_rows(array: Array) -> Array:
    """An array as a contiguous matrix whose rows are its last axis."""
    array = arrays.contiguous(array)
    return array if array.ndim == 2 else array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def pack(weights: Array) -> Array:
    """A (depth, width) matrix in the layout that products read on its device."""
    return arrays.contiguous(weights) if arrays.on_gpu(weights) else packing.pack(weights)


def outer(x: Array, d: Array) -> Array:
    """x.T @ d: (N, K) and (N, M) -> (K, M)."""
    return arrays.gpu().multiply(x.T, d) if arrays.on_gpu(x) else cpu_outer.outer(x, d)


def multiply(x: Array, packed: Array, width: int, start: Array | None = None) -> Array:
    """start + x @ weights, where start is one row or has a row for each of x."""
    rows, start = as_rows(x), None if start is None else as_rows(start)
    if type(rows) is np.ndarray:
        out = arrays.empty(x, (len(rows), width))
        matmul.multiply(rows, packed, start, out)
    else:
        out = arrays.gpu().multiply(rows, packed, start)
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], width)
