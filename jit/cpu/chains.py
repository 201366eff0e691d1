"""Several functions of `jit.math` in one pass over arrays that broadcast."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import recycling
from lodtensor.jit.cpu.simd import lanes, load, spread, store
from lodtensor.jit.kernel import CHUNK, Kernel
from lodtensor.jit.lanes import Lanes, formula

MOST_OPERANDS = 3


class Step(NamedTuple):
    """A function or a number. The operands are values 0 to 2, and each step adds the next one."""

    function: str | float
    arguments: tuple[int, ...] = ()


class Layout(NamedTuple):
    """A result as a matrix. Each operand is such a matrix too, or one row, column or number."""

    shape: tuple[int, ...]
    matrix: tuple[int, int]
    operands: list[tuple[int, int]] | None  # None if they broadcast in any other way


@functools.lru_cache(maxsize=1024)
def layout(*shapes: tuple[int, ...]) -> Layout:
    shape = np.broadcast_shapes(*shapes)
    aligned = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    for cut in range(len(shape) + 1):
        rows, width = prod(shape[:cut]), prod(shape[cut:])
        matrices = [(prod(each[:cut]), prod(each[cut:])) for each in aligned]
        if all(m in (1, rows) and n in (1, width) for m, n in matrices):
            return Layout(shape, (rows, width), matrices)
    return Layout(shape, (1, prod(shape)), None)


def suits(operands: Sequence[Array]) -> bool:
    """Whether the kernel can read the operands where they lie."""
    for each in operands:
        if not each.flags.c_contiguous:
            return False
    return layout(*[each.shape for each in operands]).operands is not None


@helper
def read(x: Array, row: int, col: int, count: int) -> Any:
    start = row * x.shape[1] if len(x) > 1 else 0
    return load(x, start + col, count) if x.shape[1] > 1 else spread(x, x.flat[start])


@functools.cache
def kernel_for(steps: tuple[Step, ...]) -> Kernel:
    @formula
    def chain(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        values = [a, b, c]
        for function, arguments in steps:
            if isinstance(function, str):
                values.append(getattr(math, function)(*[values[at] for at in arguments]))
            else:
                values.append(a.of(function))
        return values[-1]

    def body(item: int, height: int, pieces: int, a: Array, b: Array, c: Array, out: Array) -> None:
        """One piece of the columns of `height` rows."""
        (rows, width), (block, piece) = out.shape, divmod(item, pieces)
        stop = min(width, (piece + 1) * CHUNK)
        for row in range(block * height, min(rows, (block + 1) * height)):
            for col in range(piece * CHUNK, stop, lanes(out)):
                n = stop - col
                value = chain(read(a, row, col, n), read(b, row, col, n), read(c, row, col, n))
                store(out, row * width + col, n, value)

    return Kernel(body)


def run(steps: tuple[Step, ...], *operands: Array) -> Array:
    """The value of the last step, for operands of one float dtype."""
    shape, (rows, width), matrices = layout(*[each.shape for each in operands])
    if matrices is None:
        return run(steps, *np.broadcast_arrays(*operands))
    out = recycling.empty((rows, width), operands[0].dtype)
    # No step reads an operand that is missing, so any array can stand in for it.
    a, b, c = (*map(np.ndarray.reshape, operands, matrices), out, out)[:MOST_OPERANDS]
    height, pieces = CHUNK // (width + 1) + 1, -(-width // CHUNK)
    kernel_for(steps)(-(-rows // height) * pieces, height, pieces, a, b, c, out)
    return out.reshape(shape)
