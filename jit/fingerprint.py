"""Telling functions apart by what numba would compile, alike in every process."""

import hashlib
import types
import uuid
from collections.abc import Iterator

import numba
import numpy as np
from numba.core import serialize

LITERALS = bool, int, float, str, bytes, types.NoneType, np.generic, np.dtype, numba.types.Type


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def fingerprint(function: object) -> str:
    """A digest of a function's code and of every value that compiling it would freeze."""
    return digest(repr(_described(function, {})))


def _described(value: object, seen: dict[object, int]) -> object:
    # A dispatcher and an intrinsic stand for the Python function that they were made of.
    value = getattr(value, "py_func", None) or getattr(value, "_defn", None) or value
    if isinstance(value, LITERALS):
        return repr(value)
    if isinstance(value, types.FunctionType):
        if value in seen:
            return seen[value]
        seen[value] = len(seen)
        return value.__module__, value.__qualname__, _described(_parts(value), seen)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _described(value.co_consts, seen)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, tuple | list):
        return getattr(value, "_fields", ()), [_described(each, seen) for each in value]
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    try:
        return hashlib.sha256(serialize.dumps(value)).digest()
    except Exception:  # whatever cannot be described equals nothing
        return uuid.uuid4()


def _parts(function: types.FunctionType) -> list[object]:
    code = function.__code__
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    # The cache's folder is named after our own sources and numba's version.
    if not str(function.__module__).startswith(("lodtensor.jit.", "numba.")):
        names = list(_names(code))
        values += [function.__globals__[name] for name in names if name in function.__globals__]
        for each in values:  # which grows, to reach package.module.constant
            if isinstance(each, types.ModuleType):
                members = [vars(each)[name] for name in names if name in vars(each)]
                values += [
                    member
                    for member in members
                    if not isinstance(member, types.ModuleType) or id(member) not in map(id, values)
                ]
    return [code, function.__defaults__, values]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
