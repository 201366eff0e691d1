"""Matrix products on whole arrays."""

import functools
import math
from typing import Any

import numpy as np

from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import outer as cpu_outer
from lodtensor.jit.cpu import packing
from lodtensor.jit.cpu.runner import Runner
from lodtensor.jit.plan import Buffer, Place, Plan, Product, Walk


def as_rows(array: Array, axes: int = 1) -> Array:
    """An array as a contiguous matrix whose rows are its last `axes` axes."""
    split = array.ndim - axes
    shape = math.prod(array.shape[:split]), math.prod(array.shape[split:])
    return arrays.contiguous(array).reshape(shape)


def pack(weights: Array) -> Array:
    """A (depth, width) matrix in the layout that products read on its device."""
    return arrays.contiguous(weights) if arrays.on_gpu(weights) else packing.pack(weights)


def outer(x: Array, d: Array) -> Array:
    """x.T @ d: (N, K) and (N, M) -> (K, M)."""
    return arrays.gpu().multiply(x.T, d) if arrays.on_gpu(x) else cpu_outer.outer(x, d)


@functools.lru_cache(maxsize=256)
def _runner(depth: int, width: int, has_start: bool, dtype: np.dtype[Any]) -> Runner:
    out, x, start = (
        Buffer(w, Place.ROW, at).view for at, w in ((0, width), (1, depth), (3, width))
    )
    product = Product(out, x, Buffer(0, Place.SHARED, 2).view, start if has_start else None)
    return Runner(Plan(dtype, [product], [], []))


def multiply(x: Array, packed: Array, width: int, start: Array | None = None) -> Array:
    """start + x @ weights, where start is one row or has a row for each of x."""
    rows = as_rows(x)
    operands = (rows, packed) if start is None else (rows, packed, as_rows(start))
    if type(rows) is np.ndarray:
        out = arrays.empty(x, (len(rows), width))
        run = _runner(rows.shape[1], width, start is not None, x.dtype)
        run(Walk(len(rows)), False, (out, *operands))  # each row is a sequence of one step
    else:
        out = arrays.gpu().multiply(*operands)
    return out.reshape(*x.shape[:-1], width)
