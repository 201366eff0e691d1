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


class Prepared(NamedTuple):
    code: Code | Callable[..., bool]
    results: list[tuple[tuple[int, ...], DType]]
    symbols: tuple[int, ...]
    allocate: Callable[[tuple[int, ...], DType], Array]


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
    function: Function, setting: Hashable, device: str, kinds: tuple[tuple[Dims, DType], ...]
) -> tuple[Code | Callable[..., bool], list[Planned]]:
    planner = planner_for(device)
    results = list(function(setting, *[planner.operand(*each) for each in kinds]))
    for each in results:
        planner.result(each)
    plan = planner.finish(sizes.symbols(*(n for shape, _ in kinds for n in shape)))
    return (assemble if device == "cpu" else assemble_for_gpu)(plan), results


@functools.lru_cache(maxsize=4096)
def _prepared(
    function: Function, setting: Hashable, device: str, *kinds: tuple[tuple[int, ...], DType]
) -> Prepared:
    """Sizes that are equal share a symbol, so one plan serves all shapes that broadcast alike."""
    values = dict.fromkeys(size for shape, _ in kinds for size in shape if size != 1)
    named = {size: sizes.symbol(f"n{at}") for at, size in enumerate(values)}
    general = tuple((tuple(named.get(n, 1) for n in shape), dtype) for shape, dtype in kinds)
    code, results = _planned(function, setting, device, general)
    known = {symbol.text: size for size, symbol in named.items()}
    shapes = [(tuple(sizes.evaluate(n, known) for n in y.shape), y.dtype) for y in results]
    is_small = all(recycling.is_small(shape) for shape, _ in shapes)
    allocate = gpu().empty if device == "cuda" else np.empty if is_small else recycling.empty
    return Prepared(code, shapes, tuple(values), allocate)


def run(function: Function, setting: Hashable, *arrays: Array) -> list[Array]:
    """`function(setting, *arrays)`, for planned arrays, or real ones that are known to fit."""
    kinds, device = [], "cpu"
    for each in arrays:
        if type(each) is not np.ndarray:
            if type(each) is Planned:
                return list(function(setting, *map(each.planner.array, arrays)))
            device = "cuda"
        kinds.append((each.shape, each.dtype))
    code, shapes, symbols, allocate = _prepared(function, setting, device, *kinds)
    results = list(itertools.starmap(allocate, shapes))
    if isinstance(code, Code):
        operands = code.words, *arrays, *results, *symbols
        status = interpreter.entry()(operands, None, False)
        holds = not status or interpreter.persist(status, operands, code.wants_threads)
    else:
        holds = code(*arrays, *results, *symbols)
    if not holds:
        raise ValueError(f"The shapes {[each.shape for each in arrays]} do not fit each other.")
    return results
