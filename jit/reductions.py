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
CHUNK = 1024  # a longer sum is one of partial sums, which keeps it as accurate as NumPy's


def _in_chunks(kind: str, x: Array, count: int, terms: int) -> Array:
    """Reduce each of `count` runs of `terms` rows to one row."""
    offsets = np.arange(0, len(x) + 1, terms)
    if terms > CHUNK:
        offsets = np.append(offsets[:-1, None] + np.arange(0, terms, CHUNK), len(x))
    (kernel, code), out = KERNELS[kind], np.empty((len(offsets) - 1, x.shape[1]), x.dtype)
    kernel(len(out), offsets, x, code, 0.0, out)
    return out if terms <= CHUNK else _in_chunks(kind, out, count, len(out) // count)


def reduce(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduce over some axes, given in order, which stay with size 1."""
    first, last = axes[0] % x.ndim, axes[-1] % x.ndim + 1
    if type(x) is np.ndarray and x.dtype.char in "fd" and x.size and last - first == len(axes):
        count, terms = math.prod(x.shape[:first]), math.prod(x.shape[first:last])
        out = _in_chunks(kind, x.reshape(count * terms, -1), count, terms)
        return out.reshape(x.shape[:first] + (1,) * len(axes) + x.shape[last:])
    if kind != "sum":
        return getattr(x, kind)(axes, keepdims=True)
    # NumPy's order of summation follows the layout, so fix that.
    x = x.astype(x.dtype, order="C", copy=False)
    return x.sum(axes, None if x.dtype.kind == "f" else np.int64, keepdims=True)
