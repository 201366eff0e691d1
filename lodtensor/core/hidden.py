"""Finding parameters that a tree refers to but does not hold, so that none is lost unnoticed."""

import dis
import functools
import gc
import logging
import types
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from lodtensor.core import tree
from lodtensor.core.forms import is_ours
from lodtensor.core.parameter import Parameter, is_concrete

_PASSED_OVER = (
    *(*tree.PLAIN, np.generic, np.dtype, np.ufunc, logging.Logger),
    *(types.ModuleType, types.FrameType, types.CodeType),
)
_METHODS = (types.FunctionType, property, classmethod, staticmethod, tree.Wrapper)


def parameters(values: Iterable[object]) -> Iterator[Parameter]:
    """All that the values lead to, also through sets, class attributes and a function's globals."""
    pending, seen = list(values), {}
    home = None  # a library's functions lead to its caches, so only one module's are followed
    while pending:
        value = pending.pop()
        if isinstance(value, _PASSED_OVER) or id(value) in seen or tree.is_flat(value):
            continue
        seen[id(value)] = value
        if is_concrete(value):
            yield value
        elif isinstance(value, type):
            own = (vars(base) for base in value.__mro__[:-1] if not is_ours(base))
            named = (each for names in own for each in names.items() if each[0][:2] != "__")
            pending += [each for name, each in named if not isinstance(each, _METHODS)]
        elif isinstance(value, np.ndarray):
            pending += list(value.flat) if value.dtype == object else []
        elif (children := tree.children_of(value)) is not None:
            pending += [type(value), *children.values()]
            if isinstance(value, types.FunctionType) and not is_ours(value):
                names = home = value.__globals__ if home is None else home
                if names is value.__globals__:
                    pending += map(names.get, _globals_in(value.__code__))
        elif not is_ours(type(value)):
            pending += gc.get_referents(value)


@functools.lru_cache(maxsize=1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    inner = (_globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(own).union(*inner)


def _outside(structure: tree.Structure, known: set[int]) -> bool:
    parts = {id(each): each for each in tree.fixed_parts(structure) if type(each) not in tree.PLAIN}
    suspects = (
        each
        for each in parts.values()
        if not (isinstance(each, type) and (is_ours(each) or each.__module__ == "builtins"))
    )
    return any(id(found) not in known for each in suspects for found in parameters([each]))


def require_none(structure: tree.Structure, known: Sequence[object], who: str) -> None:
    """Raise if what is no tensor in a tree leads to a parameter other than the known ones."""
    if structure is tree.LEAF:
        return
    if any(getattr(leaf, "trace", None) for leaf in known):
        return  # beside their stand-ins, a copy's own parameters would seem unknown
    ids = set(map(id, known))
    if not _outside(structure, ids):
        return
    # A branch comes before its children, so the last one is the innermost.
    path, part = [each for each in tree.walk(structure) if _outside(each[1], ids)][-1]
    value = next(tree.fixed_parts(part))
    how = f"is a {type(value).__name__} that holds a parameter"
    if isinstance(part, tuple) and list(parameters(part[1] or ())):
        how = "has a parameter in a key"
    elif isinstance(value, type):
        how = f"has a parameter in its class {value.__name__}"
    elif callable(value):
        how = "reaches a parameter through a global or a class"
    raise TypeError(
        f"{who}: {path or 'the tree'} {how}, where it cannot be trained, saved or replaced. "
        "Keep the parameter in an instance's attribute, a list or a dict, and use it from there."
    )
