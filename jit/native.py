"""Running a function of planned arrays on real ones. This is how a single op takes the road."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array, gpu
from lodtensor.jit.cpu import interpreter, recycling
from lodtensor.jit.cpu.assembler import Code, assemble
from lodtensor.jit.plan import Dims, DType, Plan
from lodtensor.jit.planned import Planned
from lodtensor.jit.planner import Planner

# function(setting, *arrays) -> arrays
Function: TypeAlias = Callable[..., Sequence[Planned]]


_ALL, _FIRST = slice(None), slice(1)


class Prepared(NamedTuple):
    code: Code | Callable[..., bool]
    results: list[tuple[tuple[int, ...], DType]]
    symbols: tuple[int, ...]
    allocate: Callable[[tuple[int, ...], DType], Array]


# An array's shape and dtype, and the axes along which it only repeats.
Kind: TypeAlias = tuple[Dims, DType, tuple[int, ...]]


def planner_for(device: str) -> Planner:
    if device == "cpu":
        return Planner()
    from lodtensor.jit.cuda.planner import GpuPlanner

    return GpuPlanner()


def assemble_for_gpu(plan: Plan) -> Callable[..., bool]:
    from lodtensor.jit.cuda import assembler

    return assembler.assemble(plan)


@functools.lru_cache(maxsize=1024)
def _planned(
    function: Function, setting: Hashable, device: str, kinds: tuple[Kind, ...]
) -> tuple[Code | Callable[..., bool], list[Planned]]:
    planner, operands = planner_for(device), []
    for shape, dtype, repeats in kinds:
        stored = tuple(1 if axis in repeats else size for axis, size in enumerate(shape))
        operands.append(planner.operand(stored, dtype).broadcast(shape))
    results = list(function(setting, *operands))
    for each in results:
        planner.result(each)
    plan = planner.finish(sizes.symbols(*(n for kind in kinds for n in kind[0])))
    return (assemble if device == "cpu" else assemble_for_gpu)(plan), results


@functools.lru_cache(maxsize=4096)
def _prepared(
    function: Function,
    setting: Hashable,
    device: str,
    *kinds: tuple[tuple[int, ...], DType, tuple[int, ...]],
) -> Prepared:
    """Sizes that are equal share a symbol, so one plan serves all shapes that broadcast alike."""
    values = dict.fromkeys(size for kind in kinds for size in kind[0] if size != 1)
    named = {size: sizes.symbol(f"n{at}") for at, size in enumerate(values)}
    general = tuple((tuple(named.get(n, 1) for n in kind[0]), *kind[1:]) for kind in kinds)
    code, results = _planned(function, setting, device, general)
    known = {symbol.text: size for size, symbol in named.items()}
    shapes = [(tuple(sizes.evaluate(n, known) for n in y.shape), y.dtype) for y in results]
    is_small = all(recycling.is_small(shape) for shape, _ in shapes)
    allocate = gpu().empty if device == "cuda" else np.empty if is_small else recycling.aligned
    return Prepared(code, shapes, tuple(values), allocate)


def run(function: Function, setting: Hashable, *arrays: Array) -> list[Array]:
    """`function(setting, *arrays)`, for planned arrays, or real ones that are known to fit."""
    kinds, stored, device = [], [], "cpu"
    for each in arrays:
        if type(each) is not np.ndarray:
            if type(each) is Planned:
                return list(function(setting, *map(each.planner.array, arrays)))
            device = "cuda"
        shape = each.shape
        repeats: tuple[int, ...] = ()
        if 0 in (steps := each.strides):
            repeats = tuple([axis for axis, n in enumerate(shape) if n > 1 and not steps[axis]])
            each = each[tuple([_ALL if step else _FIRST for step in steps])]
        kinds.append((shape, each.dtype, repeats))
        stored.append(each)
    code, shapes, symbols, allocate = _prepared(function, setting, device, *kinds)
    results = list(itertools.starmap(allocate, shapes))
    if isinstance(code, Code):
        operands = code.words, *stored, *results, *symbols
        status = interpreter.entry()(operands, None, False)
        holds = not status or interpreter.persist(status, operands, code.wants_threads)
    else:
        holds = code(*stored, *results, *symbols)
    if not holds:
        raise ValueError(f"The shapes {[each.shape for each in arrays]} do not fit each other.")
    return results
