"""The functions of `jit.math` that NumPy lacks or is slow at, over whole arrays."""

import functools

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
