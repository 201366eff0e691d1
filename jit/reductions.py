"""Sums and extremes of dense arrays, at which the pooling kernels are faster than NumPy."""

import math

import numpy as np

from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence import pool

KERNELS = {
    "sum": (pool.add_up, pool.SUM),
    "max": (pool.extreme, pool.MAX),
    "min": (pool.extreme, pool.MIN),
}
MOST_TERMS = 2**22  # beyond this, NumPy's pairwise sum is the more accurate


def reduce(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduce over some axes, given in order, which stay with size 1."""
    first, last = axes[0] % x.ndim, axes[-1] % x.ndim + 1
    before, after = x.shape[:first], x.shape[last:]
    terms, is_float = math.prod(x.shape[first:last]), x.dtype.char in "fd"
    is_block = last - first == len(axes) and x.size and terms <= MOST_TERMS
    if type(x) is np.ndarray and is_float and is_block:
        (kernel, code), count = KERNELS[kind], math.prod(before)
        out = np.empty((count, math.prod(after)), x.dtype)
        offsets = np.arange(0, count * terms + 1, terms)
        kernel(count, offsets, x.reshape(count * terms, -1), code, 0.0, out)
        return out.reshape(before + (1,) * len(axes) + after)
    if kind != "sum":
        return getattr(x, kind)(axes, keepdims=True)
    # NumPy's order of summation follows the layout, so fix that.
    x = x.astype(x.dtype, order="C", copy=False)
    return x.sum(axes, None if x.dtype.kind == "f" else np.int64, keepdims=True)
