"""Whose a function, class or module is, by where its code lives, and what calling it may read."""

import functools
import os
import sys
import types

import numpy as np

from lodtensor.core.forms import is_written_in_python
from lodtensor.jit.sizes import PACKAGE

_STANDARD = os.path.dirname(os.__file__) + os.sep
_NUMPY = os.path.dirname(np.__file__) + os.sep
_IMMUTABLE_TYPE = 1 << 8

# The results of these libraries follow from their arguments, but for the members of `_READERS`.
_PURE = frozenset(
    """
    abc argparse array bisect builtins cmath collections collections_abc contextlib copy dataclasses
    decimal enum fractions functools heapq inspect itertools json logging lodtensor math numbers
    numpy operator pprint random re statistics string struct textwrap traceback types typing
    warnings
    """.split()  # noqa: SIM905
)
_READERS: tuple[object, ...] = (
    input,
    __import__,
    np.load,
    np.loadtxt,
    np.genfromtxt,
    np.fromfile,
    np.fromregex,
)
_READERS += (np.memmap, np.lib.format.open_memmap, np.datetime64)


@functools.lru_cache(maxsize=4096)
def _is_library_file(path: str) -> bool:
    if path.startswith((PACKAGE, _NUMPY, "<frozen ")) or path in ("built-in", "frozen"):
        return True
    folder = path.removeprefix(_STANDARD).partition(os.sep)[0]
    return path.startswith(_STANDARD) and folder not in ("site-packages", "dist-packages")


def library_of(value: object) -> str | None:
    """The module of lodtensor, NumPy or Python that defines a thing; None for anybody else's."""
    if isinstance(value, types.FunctionType):
        is_library = _is_library_file(value.__code__.co_filename)
        return value.__globals__.get("__name__") if is_library else None
    if isinstance(value, types.ModuleType):
        path = getattr(vars(value).get("__spec__"), "origin", None)
        return value.__name__ if path and _is_library_file(path) else None
    if not (isinstance(value, type) or (callable(value) and not is_written_in_python(type(value)))):
        return None
    name = str(getattr(value, "__module__", ""))
    found: object = sys.modules.get(name)
    if library_of(found) is None:
        return None
    if isinstance(value, type) and value.__flags__ & _IMMUTABLE_TYPE:
        return name
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    return name if found is value else None


def is_ours(value: object) -> bool:
    return (library_of(value) or "").partition(".")[0] == "lodtensor"


def is_pure(value: object, library: str) -> bool:
    """Whether a library's function or class leaves alone the clock, files and other threads."""
    is_reader = any(value is each for each in _READERS)
    return library.partition(".")[0].lstrip("_") in _PURE and not is_reader
