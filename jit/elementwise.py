"""Element-wise functions over whole arrays: our own where NumPy lacks them or is slow."""

import functools

import numpy as np

from lodtensor.jit import arrays, math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.simd import lanes, load, store
from lodtensor.jit.kernel import Kernel

CHUNK = 4096
COST = 4  # of one element, relative to copying it


@functools.cache
def kernel_for(name: str) -> Kernel:
    function = getattr(math, name)

    def body(chunk: int, x: Array, out: Array) -> None:
        stop = min(x.size, (chunk + 1) * CHUNK)
        for at in range(chunk * CHUNK, stop, lanes(x)):
            store(out, at, stop - at, function(load(x, at, stop - at)))

    body.__qualname__ = name
    return Kernel(body, columns="out")


def evaluate(name: str, x: Array) -> Array:
    """Apply a function of one float argument to every element."""
    out = arrays.empty(x, x.shape)
    kernel_for(name)(-(-x.size // CHUNK), x.reshape(-1), out.reshape(-1), work=x.size * COST)
    return out


@Kernel
def choose(chunk: int, condition: Array, a: Array, b: Array, out: Array) -> None:
    """`a` and `b` have an element for each of `out`, or one for all."""
    start, stop = np.uint64(chunk * CHUNK), np.uint64(min(out.size, (chunk + 1) * CHUNK))
    whole_a, whole_b, only_a, only_b = a.size > 1, b.size > 1, a[0], b[0]
    for at in range(start, stop):
        # Reading both sides first leaves no branch to mispredict.
        if_true, if_false = a[at] if whole_a else only_a, b[at] if whole_b else only_b
        out[at] = if_true if condition[at] else if_false


def select(condition: Array, a: Array, b: Array) -> Array:
    """`np.where`, which is twenty times slower on conditions that it cannot predict."""
    is_plain = type(condition) is np.ndarray and condition.dtype == bool and a.dtype == b.dtype
    if not is_plain or condition.size < CHUNK or a.dtype.char not in "fd":
        return np.where(condition, a, b)
    out = arrays.empty(a, np.broadcast_shapes(condition.shape, a.shape, b.shape))
    flat = [
        (x if x.size in (1, out.size) else np.broadcast_to(x, out.shape)).reshape(-1)
        for x in (condition, a, b, out)
    ]
    choose(-(-out.size // CHUNK), *flat)
    return out


def in_numpy(name: str, x: Array, *others: Array) -> Array:
    """An arithmetic ufunc. A large result of the shape of an argument goes into recycled memory."""
    function, y = getattr(np, name), others[0] if others else x
    large, small = (x, y) if x.ndim >= y.ndim else (y, x)
    pays = large.size > CHUNK and x.dtype == y.dtype and x.dtype.kind == "f"
    if pays and large.shape[large.ndim - small.ndim :] == small.shape:
        return function(x, *others, out=arrays.empty(large, large.shape))
    return function(x, *others)
