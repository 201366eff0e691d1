"""Functions that are written as text, for numba to compile and for its simulator to run."""

import linecache
from collections.abc import Iterable, Mapping
from types import FunctionType

from lodtensor.jit import cache
from lodtensor.jit.foreign import Native


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def function_source(parameters: Iterable[str], lines: Iterable[str]) -> str:
    return "\n".join([f"def stage({', '.join(parameters)}):", *indented(lines)])


def define(source: str, vocabulary: Mapping[str, object], variant: str = "") -> Native:
    """The function that the source defines, named after it and whatever `variant` tells apart."""
    name = f"stage_{cache.digest(source + variant)}"
    file = f"<lodtensor {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"__name__": __name__, **vocabulary}
    exec(compile(source, file, "exec"), namespace)
    function = namespace["stage"]
    assert isinstance(function, FunctionType)
    function.__name__ = function.__qualname__ = name
    return function
