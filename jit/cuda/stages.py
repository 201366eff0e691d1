"""Each loop of a stage as a device function, which some threads run on one row together."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lodtensor.jit import cache, codegen, math
from lodtensor.jit.cache import helper
from lodtensor.jit.cuda import vectors
from lodtensor.jit.cuda.threads import WARP, across
from lodtensor.jit.plan import Loop, Stage


@helper
def load(row: Any, index: int, count: int) -> Any:
    return row[index]


@helper
def store(row: Any, index: int, count: int, value: Any) -> None:
    row[index] = value


@helper
def fold_add(value: Any) -> Any:
    return across(math.add, value, WARP)


@helper
def fold_maximum(value: Any) -> Any:
    return across(math.maximum, value, WARP)


@helper
def fold_minimum(value: Any) -> Any:
    return across(math.minimum, value, WARP)


@functools.cache
def _vocabulary(dtype: np.dtype[Any]) -> dict[str, Any]:
    real = numba.from_dtype(dtype)

    @helper
    def spread(row: Any, value: Any) -> Any:
        return real(value)

    functions = load, store, spread, vectors.keep, fold_add, fold_maximum, fold_minimum
    return {function.__name__: function for function in functions}


def loop_function(loop: Loop, dtype: np.dtype[Any]) -> Callable[..., None]:
    """`function(LANE, STEP, length, p0, width0, ...)`. One that folds needs exactly one warp."""
    stage = Stage([loop])
    parameters = [f"p{at}, width{at}" for at in range(len(stage.views))]
    (lines,) = codegen.loop_sources(stage, lanes=1)
    return _defined(codegen.function_source(["LANE, STEP, length", *parameters], lines), dtype)


@functools.cache
def _defined(source: str, dtype: np.dtype[Any]) -> Callable[..., None]:
    return cache.helper(codegen.define(source, _vocabulary(dtype), dtype.name))
