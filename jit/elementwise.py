"""Element-wise functions over whole arrays: our own where NumPy lacks them or is slow."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lodtensor.jit import arrays, math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import chains
from lodtensor.jit.cpu.simd import lanes, load, store
from lodtensor.jit.kernel import CHUNK, Kernel

COST = 4  # of one element, relative to copying it
# Below this many elements, NumPy has finished before a kernel starts.
FEW, FEW_CHOICES = 2**15, 2**11

# NumPy may give these another sign of zero, so they never go to it. The others have the same bits.
ALWAYS = {"maximum", "minimum", "sign", "gap"}
KERNELS = {
    "add",
    "subtract",
    "multiply",
    "divide",
    "negative",
    "absolute",
    "sqrt",
    "where",
    *ALWAYS,
}


@functools.cache
def kernel_for(name: str) -> Kernel:
    function = getattr(math, name)

    def body(chunk: int, x: Array, out: Array) -> None:
        stop = min(x.size, (chunk + 1) * CHUNK)
        for at in range(chunk * CHUNK, stop, lanes(x)):
            store(out, at, stop - at, function(load(x, at, stop - at)))

    return Kernel(body, columns="out")


def evaluate(name: str, x: Array) -> Array:
    """Apply a function of one float argument to every element, on any device."""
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


def _select(condition: Array, a: Array, b: Array) -> Array:
    """`np.where`, which is twenty times slower on conditions that it cannot predict."""
    out = arrays.empty(a, chains.layout(condition.shape, a.shape, b.shape).shape)
    sides = [x if x.size in (1, out.size) else np.broadcast_to(x, out.shape) for x in (a, b)]
    flags = condition if condition.size == out.size else np.broadcast_to(condition, out.shape)
    choose(-(-out.size // CHUNK), *[x.reshape(-1) for x in (flags, *sides, out)])
    return out


@functools.cache
def _compiled(name: str, count: int, dtype: np.dtype[Any]) -> Callable[..., Array]:
    """A function's kernel. It is built at once, so that no later, larger batch has to wait."""
    nothing = np.zeros(0, dtype)
    if name == "where":
        _select(np.zeros(0, bool), nothing, nothing)
        return _select
    run = functools.partial(chains.run, (chains.Step(name, tuple(range(count))),))
    run(*[nothing] * count)
    return run


def apply(name: str, *operands: Array) -> Array:
    """NumPy's function of this name."""
    flags, values = (operands[0], operands[1:]) if name == "where" else (None, operands)
    first, last = values[0], values[-1]
    are_floats = type(last) is np.ndarray and last.dtype.char in "fd" and first.dtype == last.dtype
    if are_floats and name in KERNELS and (flags is None or flags.dtype == bool):
        run = _compiled(name, len(operands), last.dtype)
        if flags is None:
            pays = (first.size >= FEW or last.size >= FEW) and chains.suits(operands)
        else:
            pays = flags.size >= FEW_CHOICES or last.size >= FEW_CHOICES
        if pays or name in ALWAYS:
            return run(*operands)
    if name == "gap":  # which NumPy and CuPy lack
        return np.subtract(*[np.where(first == last, 0, each) for each in operands])
    return getattr(np, name)(*operands)
