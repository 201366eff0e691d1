"""Running a function of planned arrays on real ones. This is how a single op takes the road."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import interpreter, recycling
from lodtensor.jit.cpu.assembler import Code, assemble
from lodtensor.jit.plan import Dims, DType
from lodtensor.jit.planned import Planned
from lodtensor.jit.planner import Planner

# function(setting, *arrays) -> arrays
Function: TypeAlias = Callable[..., Sequence[Planned]]


_ALL, _FIRST = slice(None), slice(1)


class Prepared(NamedTuple):
    code: Code
    results: list[tuple[tuple[int, ...], DType]]
    symbols: tuple[int, ...]
    allocate: Callable[[tuple[int, ...], DType], Array]


# An array's shape and dtype, and the axes along which it only repeats.
Kind: TypeAlias = tuple[Dims, DType, tuple[int, ...]]


@functools.lru_cache(maxsize=1024)
def _planned(
    function: Function, setting: Hashable, kinds: tuple[Kind, ...]
) -> tuple[Code, list[Planned]]:
    planner, operands = Planner(), []
    for shape, dtype, repeats in kinds:
        stored = tuple(1 if axis in repeats else size for axis, size in enumerate(shape))
        operands.append(planner.operand(stored, dtype).broadcast(shape))
    results = list(function(setting, *operands))
    for each in results:
        planner.result(each)
    return assemble(planner.finish(sizes.symbols(*(n for kind in kinds for n in kind[0])))), results


@functools.lru_cache(maxsize=4096)
def _prepared(
    function: Function, setting: Hashable, *kinds: tuple[tuple[int, ...], DType, tuple[int, ...]]
) -> Prepared:
    """Sizes that are equal share a symbol, so one plan serves all shapes that broadcast alike."""
    values = dict.fromkeys(size for kind in kinds for size in kind[0] if size != 1)
    named = {size: sizes.symbol(f"n{at}") for at, size in enumerate(values)}
    general = tuple((tuple(named.get(n, 1) for n in kind[0]), *kind[1:]) for kind in kinds)
    code, results = _planned(function, setting, general)
    known = {symbol.text: size for size, symbol in named.items()}
    shapes = [(tuple(sizes.evaluate(n, known) for n in y.shape), y.dtype) for y in results]
    is_small = all(recycling.is_small(shape) for shape, _ in shapes)
    return Prepared(code, shapes, tuple(values), np.empty if is_small else recycling.aligned)


def run(function: Function, setting: Hashable, *arrays: Array) -> list[Array]:
    """`function(setting, *arrays)`, for NumPy arrays that are known to fit, or planned ones."""
    kinds, stored = [], []
    for each in arrays:
        if type(each) is not np.ndarray:
            return list(function(setting, *map(cast(Planned, each).planner.array, arrays)))
        shape = each.shape
        repeats: tuple[int, ...] = ()
        if 0 in (steps := each.strides):
            repeats = tuple([axis for axis, n in enumerate(shape) if n > 1 and not steps[axis]])
            each = each[tuple([_ALL if step else _FIRST for step in steps])]
        kinds.append((shape, each.dtype, repeats))
        stored.append(each)
    (words, wants_threads), shapes, symbols, allocate = _prepared(function, setting, *kinds)
    results = list(itertools.starmap(allocate, shapes))
    operands = words, *stored, *results, *symbols
    status = interpreter.entry()(operands, None, False)
    if status and not interpreter.persist(status, operands, wants_threads):
        raise ValueError(f"The shapes {[each.shape for each in arrays]} do not fit each other.")
    return results
