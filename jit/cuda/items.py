"""A `Kernel` on the GPU: its own body, with a row of a block's threads for each item."""

import functools
import types
from collections.abc import Callable, Sequence

import numba
import numpy as np
from numba import cuda
from numba.cuda.np.numpy_support import carray

from lodtensor.jit import arrays, cache
from lodtensor.jit.cpu import simd
from lodtensor.jit.cuda import memory, vectors
from lodtensor.jit.cuda.launch import GpuKernel, pointer_to
from lodtensor.jit.cuda.source import define, function_source
from lodtensor.jit.cuda.threads import THREADS, WARP
from lodtensor.jit.fingerprint import fingerprint
from lodtensor.jit.foreign import Argument, Native
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.sequence import move
from lodtensor.jit.sizes import Dim

_SHARED_NAMES = (
    "lanes load load_where store store_all spread keep fold_add fold_maximum fold_minimum "
    "lane_numbers leading_zeros rotated tiled flipped windows differing chosen prefetch span "
    "count_bits"
)
TWINS = {id(getattr(simd, name)): getattr(vectors, name) for name in _SHARED_NAMES.split()}
TWINS |= {id(simd): vectors, id(move.copy_each): vectors.copy_each}


def rebound(function: Native, replace: Callable[[object], object]) -> Native:
    """The same code, with `replace(value)` for each global that it reads."""
    own = function.__globals__
    changes = {name: replace(own[name]) for name in function.__code__.co_names if name in own}
    return types.FunctionType(function.__code__, own | changes, closure=function.__closure__)


@functools.cache
def ported(function: Native) -> Native:
    """A body or helper, with the GPU's vectors in it and in all that it calls."""

    def replace(value: object) -> object:
        if isinstance(value, types.FunctionType) and value in cache.helpers:
            return TWINS.get(id(value)) or ported(value)
        return TWINS.get(id(value)) or value

    return cache.helper(rebound(function, replace))


@functools.cache
def _kernel(body: Callable[..., None], kinds: tuple[tuple[np.dtype, int], ...]) -> GpuKernel:
    """`kinds` has each argument's dtype and rank, which is 0 for a number."""
    parameters, signature, values = ["count"], [numba.int64], []
    for at, (dtype, rank) in enumerate(kinds):
        sizes = [f"size{at}_{axis}" for axis in range(rank)]
        parameters += [f"a{at}", *sizes]
        signature += [pointer_to(dtype) if rank else numba.from_dtype(dtype), *[numba.int64] * rank]
        values.append(f"carray(a{at}, ({', '.join(sizes)},))" if rank else f"a{at}")
    lines = [
        "item = numba.int64(cuda.blockIdx.x) * cuda.blockDim.y + cuda.threadIdx.y",
        "if item < count:",
        f"    body(item, {', '.join(values)})",
    ]
    vocabulary = {"numba": numba, "cuda": cuda, "carray": carray, "body": ported(body)}
    source = function_source(parameters, lines)
    function = define(source, vocabulary, fingerprint(body))
    return GpuKernel(function, signature)


@functools.cache
def lane_count(width: int) -> int:
    """As many as divide a row, so that a column always falls to the same thread."""
    return max((n for n in range(1, min(width, THREADS) + 1) if width % n == 0), default=1)


def launch(kernel: Kernel, count: Dim, arguments: Sequence[Argument]) -> None:
    """Host arrays among the arguments, such as offsets, are copied over."""
    if not count:
        return
    kinds: list[tuple[np.dtype, int]] = []
    values: list[Argument] = [int(count)]
    held = []  # until the launch, so that no copy takes over the memory of another
    for value in arguments:
        if isinstance(value, bool | int | float | np.generic):
            # A fraction has the precision of the floats before it.
            is_fraction = isinstance(value, float)
            dtype = next(d for d, _ in kinds if d.kind == "f") if is_fraction else type(value)
            kinds.append((np.dtype(dtype), 0))
            values.append(value if isinstance(value, bool) else kinds[-1][0].type(value))
        else:
            array = memory.contiguous(value) if arrays.on_gpu(value) else memory.mirrored(value)
            kinds.append((array.dtype, array.ndim))
            values += [memory.address(array), *array.shape]
            held.append(array)
    lanes = 1
    if kernel.columns is not None:
        rows = arguments[kernel.columns]
        lanes = lane_count(rows.shape[-1] if rows.ndim > 1 else THREADS)
    # Small blocks spread a batch over more of the card.
    items = max(WARP // lanes, 1)
    _kernel(kernel.body, tuple(kinds))(-(-int(count) // items), (lanes, items), values)
