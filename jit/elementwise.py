"""Element-wise functions over whole arrays. On the CPU, those of floats are stages."""

import functools
from collections.abc import Callable

import numpy as np

from lodtensor.jit import arrays, math, native, typed
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.simd import lanes, load, store
from lodtensor.jit.kernel import CHUNK, Kernel
from lodtensor.jit.planned import Planned

# The functions of one float whose formulas are ours on every device.
ACTIVATIONS = {"erf", "exp", "expm1", "log", "log1p", "relu", "sigmoid", "softplus", "tanh"}


@functools.cache
def gpu_kernel(name: str) -> Kernel:
    function = getattr(math, name)

    def body(chunk: int, x: Array, out: Array) -> None:
        stop = min(x.size, (chunk + 1) * CHUNK)
        for at in range(chunk * CHUNK, stop, lanes(x)):
            store(out, at, stop - at, function(load(x, at, stop - at)))

    return Kernel(body, columns="out")


def _mapped(name: str, *operands: Planned) -> list[Planned]:
    return [operands[0].planner.map(name, *operands)]


_is_supported = functools.cache(typed.is_supported)


def apply(name: str, *operands: Array) -> Array:
    """The function of this name in `jit.math` or NumPy, with broadcasting."""
    x = operands[-1]
    is_float = type(x) is np.ndarray and x.dtype.kind == "f" and _is_supported(name, x.dtype)
    if is_float or arrays.planner_of(*operands):
        return native.run(_mapped, name, *operands)[0]
    if name in ACTIVATIONS:
        out = arrays.empty(x, x.shape)
        gpu_kernel(name)(-(-x.size // CHUNK), x.reshape(-1), out.reshape(-1))
        return out
    if name == "gap":  # which NumPy and CuPy lack
        return np.subtract(*[np.where(operands[0] == x, 0, each) for each in operands])
    function: Callable[..., Array] = getattr(np, name)
    return function(*operands)
