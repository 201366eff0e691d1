"""Noticing when a function would no longer trace as it did.

A trace depends on everything the function can reach: its closure, its globals, and their items
and attributes. A guard remembers which objects those were, and what small arrays held. A function
that reaches anything else that can change, such as a generator, is traced again on every call.
"""

import dis
import enum
import functools
import logging
import operator
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from lodtensor.core import tree
from lodtensor.core.op import Tracer
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, Spec

MOST_READS = 2048  # beyond this, tracing again costs about as much as checking
MOST_BYTES = 2**21  # of arrays, likewise
LIBRARIES = {"lodtensor", "numpy", *sys.stdlib_module_names}
UNCHANGING = (
    *(*tree.PLAIN, complex, range, slice, enum.Enum, os.PathLike, types.EllipsisType),
    *(np.generic, np.dtype, np.ufunc, Parameter, Tracer, logging.Logger),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    type(vars(Spec)["shape"]),  # a field of a named tuple
)
CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
GLOBAL_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
# Ways to a global, and to a method, that do not show which one is meant.
INDIRECT = {"globals", "eval", "exec", "modules", "__globals__", "f_globals"}
BY_COMPUTED_NAME = {"getattr", "attrgetter", "methodcaller", "vars", "__dict__", "eval", "exec"}
MISSING = object()


class Immutable:
    """A base for objects that never change, so that a guard need not look inside them."""


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in LIBRARIES


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from names_in(inner)
        elif isinstance(inner, str):  # perhaps for getattr
            yield inner


@functools.lru_cache(maxsize=1024)
def globals_in(code: types.CodeType) -> frozenset[str]:
    """The globals that some code can read. `p["w"]` and `p.w` do not read one named w."""
    reads = (each for each in dis.get_instructions(code) if each.opname in GLOBAL_READS)
    inner = (globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    named = frozenset(names_in(code))
    return named if named & INDIRECT else frozenset(each.argval for each in reads).union(*inner)


def contents_of(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


def read_slot(member: Any, instance: Any) -> Any:
    try:
        return member.__get__(instance)
    except AttributeError:  # it is empty; `getattr` would go on to the user's `__getattr__`
        return MISSING


class Guard:
    """Build it just after tracing, from the function and the trees of its arguments."""

    def __init__(self, function: Callable[..., Any], structure: tree.Structure) -> None:
        self.reads: list[Callable[[], Any]] = []
        self.values: list[Any] = []
        self.arrays: list[Any] = []
        self.contents: list[Any] = []
        self.blind_spot = ""  # what the function does that may change unseen, if anything
        self.names: set[str] = set()  # of all that its code mentions
        self._pending = [function, *tree.fixed_parts(structure)]
        self._by_name: list[tuple[Any, set[str]]] = []  # namespaces, and their unwatched names
        self._explore()

    def give_up(self, reason: str) -> None:
        self.blind_spot = self.blind_spot or reason

    def watch_array(self, array: Any) -> None:
        self.arrays.append(array)
        if sum(each.nbytes for each in self.arrays) > MOST_BYTES:
            self.give_up(f"reaches more than {MOST_BYTES >> 20} MiB of plain arrays")
        else:
            self.contents.append(contents_of(array))

    def covers(self, array: Any) -> bool:
        """Whether an array is one of those that are watched, or a view of one."""
        return any(np.may_share_memory(array, own) for own in self.arrays)

    def holds(self) -> bool:
        if self.arrays and list(map(contents_of, self.arrays)) != self.contents:
            return False
        try:
            return all(map(operator.is_, map(operator.call, self.reads), self.values))
        except (ValueError, IndexError):  # a closure's variable or a list's item is gone
            return False

    def _explore(self) -> None:
        seen: dict[Any, Any] = {}
        while self._pending and not self.blind_spot:
            value = self._pending.pop()
            if id(value) not in seen and not isinstance(value, (*UNCHANGING, Immutable)):
                seen[id(value)] = value
                self._visit(value)
            if len(self.reads) > MOST_READS:
                self.give_up(f"reaches more than {MOST_READS} objects")
            for namespace, unwatched in () if self._pending else self._by_name:
                is_computed = type(namespace) is not dict and self.names & BY_COMPUTED_NAME
                named = set(unwatched) if is_computed else unwatched & self.names
                unwatched -= named
                self._watch_keys(namespace, named)
        if "random" in self.names:
            self.give_up("draws random numbers in Python")

    def _watch(self, read: Callable[..., Any], *arguments: Any) -> None:
        self.reads.append(functools.partial(read, *arguments))
        self.values.append(self.reads[-1]())
        self._pending += [] if self.values[-1] is MISSING else self.values[-1:]

    def _watch_keys(self, mapping: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            self._watch(mapping.get, key, MISSING)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.MethodType | types.BuiltinFunctionType):
            self._pending += [value.__self__, getattr(value, "__func__", None)]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self.watch_array(value)
        elif type(value) is LoDTensor:
            self._pending.append(value.data)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, functools.cached_property):
            self._pending.append(value.func)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            if not is_library(value.__module__):
                self._visit_class(value)
        elif is_library(type(value).__module__) and hasattr(value, "__wrapped__"):
            self._pending.append(value.__wrapped__)  # a cell, a compiled function, a static method
        elif isinstance(value, tuple | frozenset):
            self._pending += value
            self._visit_attributes(value)
        elif type(value) is set and len(value) <= MOST_READS:
            self._watch(value.__eq__, frozenset(value))
            self._pending += value
        elif isinstance(value, list | dict) and len(value) <= MOST_READS:
            self._watch(len, value)
            self._visit_attributes(value)
            for key in range(len(value)) if isinstance(value, list) else value:
                self._watch(
                    *((value.__getitem__, key) if isinstance(value, list) else (value.get, key))
                )
        elif not tree.is_leaf(value) and _is_plain(type(value)):
            self._visit_attributes(value)
        else:
            self.give_up(f"reaches a {type(value).__name__}, which cannot be watched")

    def _visit_attributes(self, instance: Any) -> None:
        kind = type(instance)
        if kind.__flags__ & _HEAP_TYPE:  # only then can `__class__` be assigned
            self._watch(type, instance)
        if kind.__dictoffset__:
            self._watch(vars, instance)
        for base in kind.__mro__:
            if issubclass(base, tree.Node) and is_library(base.__module__):
                continue  # our layers' slots only cache what follows from their attributes
            for name, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and name != "__dict__":
                    self._watch(read_slot, member, instance)

    def _visit_module(self, module: types.ModuleType) -> None:
        """Only the attributes that some code names can matter."""
        if module.__name__ in ("random", "numpy.random"):
            self.names.add("random")
        elif not is_library(module.__name__):
            self._by_name.append((vars(module), set(vars(module))))

    def _visit_class(self, kind: type) -> None:
        """A plain method matters only if some code names it, or if a library may call it."""
        own, is_called, methods = vars(kind), kind.__name__ in self.names, set[str]()
        bases = [base for base in kind.__mro__ if is_library(base.__module__)]
        self._watch(len, own)
        for name, member in own.items():
            if name.startswith("__") or name == "_abc_impl":
                is_method = callable(member) and name != "__repr__"  # a dataclass's keeps a set
                is_watched = is_method and (is_called or name not in CONSTRUCTORS)
                self._watch_keys(own, [name] if is_watched else [])
            elif isinstance(member, types.FunctionType) and not any(
                hasattr(b, name) for b in bases
            ):
                methods.add(name)
            else:
                self._watch_keys(own, [name])
        self._by_name.append((own, methods))
        self._pending += [*kind.__bases__, type(kind)]

    def _visit_function(self, function: types.FunctionType) -> None:
        for cell in function.__closure__ or ():
            if cell != types.CellType():  # an empty one equals only an empty one
                self._watch(getattr, cell, "cell_contents")
        self._pending += [function.__defaults__, function.__kwdefaults__]
        if not is_library(function.__globals__.get("__name__")):
            self.names.update(names_in(function.__code__))
            names = function.__globals__.keys() & globals_in(function.__code__)
            self._watch_keys(function.__globals__, names)
            self._watch(getattr, function, "__defaults__")
            imported = set(function.__code__.co_names) & sys.modules.keys()
            self._pending += [vars(function), *map(sys.modules.get, imported)]


def _is_plain(kind: type) -> bool:
    """Whether an instance keeps all its state in attributes, and none in native code."""
    return kind is types.SimpleNamespace or all(map(_is_written_in_python, kind.__mro__[:-1]))


def _is_written_in_python(kind: type) -> bool:
    """A native class is static, or allocates its own instances, or gives them no attributes."""
    allocates = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    has_attributes = bool(kind.__dictoffset__) or "__slots__" in vars(kind)
    return bool(kind.__flags__ & _HEAP_TYPE) and has_attributes and not allocates


_HEAP_TYPE = 1 << 9  # every class that Python code defined, and some native ones
