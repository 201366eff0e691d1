"""Finding all that a function can read: its closure, its globals, and their items and attributes.

A survey is made before tracing. It writes the checks of a guard, notes the state of each random
generator, and says so if the function reaches something that could change unseen.
"""

import builtins
import enum
import functools
import gc
import logging
import os
import pathlib
import re
import sys
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lodtensor.compiler.draws import GENERATORS, Generators
from lodtensor.compiler.guard import Checks, OnDeath
from lodtensor.compiler.names import Names, names_in
from lodtensor.compiler.origins import is_ours, is_pure, library_of
from lodtensor.core import tree
from lodtensor.core.forms import is_written_in_python
from lodtensor.core.op import Op
from lodtensor.core.parameter import Parameter, is_concrete
from lodtensor.core.snapshots import SMALL, same_bits
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.core.tracer import Tracer

MOST_CHECKS = 4096  # beyond this, tracing again costs about as much as checking
MOST_ITEMS = 2048  # of one container
MOST_BYTES = 2**21  # of arrays, likewise
UNCHANGING = (
    *(*tree.PLAIN, complex, range, slice, enum.Enum, types.EllipsisType, types.CodeType),
    types.NotImplementedType,
    *(np.number, np.bool_, np.dtype, np.ufunc, logging.Logger, re.Pattern),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.GenericAlias),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    type(vars(Spec)["shape"]),  # a field of a named tuple
)
# A dataclass's `__repr__` keeps a set, and what makes the annotations holds the class's whole dict.
DESCRIBING = {"__repr__", "__annotate__", "__annotate_func__"}
CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
BY_COMPUTED_NAME = {"getattr", "attrgetter", "methodcaller", "vars", "__dict__", "eval", "exec"}
PATH_READERS = set(dir(pathlib.Path)) - set(dir(pathlib.PurePath))
MISSING = object()
EMPTY_CELL = types.CellType()  # it equals only an empty one
_CACHED = type(functools.cache(abs))
_HEAP_TYPE = 1 << 9  # every class that Python code defined, and some native ones


class Immutable:
    """A base for objects that never change, so that a guard need not look inside them."""


class Namespace(NamedTuple):
    """A module or class, of whose members only those matter that some code names."""

    owner: types.ModuleType | type
    local: str | None  # its `vars` in the guard; None for a library, which nobody edits
    unwatched: set[str]


def _read_slot(member: types.MemberDescriptorType, instance: object) -> object:
    try:
        return member.__get__(instance)
    except AttributeError:  # it is empty; `getattr` would go on to the user's `__getattr__`
        return MISSING


def _differs(a: object, b: object) -> bool:
    return type(a) is not type(b) or repr(a) != repr(b)  # as text, -0.0 differs from 0.0


def _is_atom(value: object) -> bool:
    """Whether identity says everything, and holding the value keeps nothing large alive."""
    if type(value) is tuple:
        return all(map(_is_atom, value))
    if isinstance(value, UNCHANGING):
        return True
    if isinstance(value, tree.Wrapper):
        return all(_is_atom(getattr(value, name)) for name in value.parts)
    return type(value) is object or (is_ours(value) and not _wrapped_by(value))


def _wrapped_by(value: object) -> list[object]:
    """What a library's function holds of its user's, as the result of `lt.grad` does."""
    cells = value.__closure__ or () if isinstance(value, types.FunctionType) else ()
    held = [cell.cell_contents for cell in cells if cell != EMPTY_CELL]
    return [x for x in held if callable(x) and not isinstance(x, Op)] if is_ours(value) else held


def _lasts(value: object) -> bool:
    """Whether a guard may hold a value strongly."""
    return _is_atom(value) or bool(library_of(value) and not _wrapped_by(value))


class Survey:
    """Variables and attributes in `ignored` are left out, unless they hold weights."""

    def __init__(
        self, roots: Iterable[object], on_death: OnDeath | None = None, ignored: Container[str] = ()
    ) -> None:
        self.checks, self.ignored = Checks(on_death), ignored
        self.names, self.generators = Names(), Generators()
        self.blind_spot = ""  # what the function does that may change unseen, if anything
        self.is_opaque = False  # whether that is code of unknown effect, and not just too much data
        self.parameters: list[Parameter] = []
        self._bytes, self._has_path = 0, False
        self._seen: dict[int, tuple[str, object]] = {}  # by id: its local in the guard, and itself
        self._aliases: dict[int, set[str | None]] = {}  # by id: the names that it was found under
        self._pending: list[tuple[str, object]] = []
        self._namespaces: list[Namespace] = []
        for root in roots:
            self._root(root)
        self._explore()

    @property
    def write_only(self) -> set[str]:
        """Names such as that of a counter or a log, which a trace may change but cannot feel."""
        return self.names.written - self.names.read

    def give_up(self, reason: str, is_opaque: bool = False) -> None:
        self.blind_spot, self.is_opaque = self.blind_spot or reason, self.is_opaque or is_opaque

    def _explore(self) -> None:
        while self._pending:
            while self._pending and len(self.checks.lines) <= MOST_CHECKS:
                self._visit(*self._pending.pop())
            if self._pending:
                return self.give_up("reaches too many objects to watch", is_opaque=True)
            for namespace in self._namespaces:
                self._watch_named(namespace)
        if self._has_path and self.names.read & PATH_READERS:
            self.give_up("may read a file", is_opaque=True)

    def _root(self, value: object, name: str | None = None) -> None:
        """Take in a value that cannot be replaced by another."""
        self._aliases.setdefault(id(value), set()).add(name)
        if id(value) in self._seen:
            return
        if not _lasts(value) and (weak := self.checks.weak(value)):
            self.checks.fail_if(f"{(local := self.checks.local(weak))} is None")
            self._enter(local, value)
        else:
            self._enter(self.checks.constant(value), value)

    def _watch(self, expression: str, value: object, name: str | None = None) -> None:
        """Take in a value, and check that an expression still gives it or its like."""
        checks = self.checks
        if name in self.ignored and not (is_concrete(value) or isinstance(value, tree.Node)):
            return
        if type(value) in (int, *tree.FLOATS, str):
            own, differs = checks.constant(value), checks.constant(_differs)
            return checks.fail_if(f"(new := {expression}) is not {own} and {differs}(new, {own})")
        if _lasts(value) or isinstance(value, GENERATORS):
            checks.require(expression, value)
            return self._root(value, name)
        self._aliases.setdefault(id(value), set()).add(name)
        if id(value) in self._seen:
            return checks.fail_if(f"{expression} is not {self._seen[id(value)][0]}")
        local = checks.local(expression)
        has_identity = not isinstance(value, np.ndarray | types.MethodType | set)
        if has_identity and (weak := checks.weak(value)):
            checks.fail_if(f"{local} is not {weak} or {local} is None")
        elif not type(value).__flags__ & _HEAP_TYPE:  # other types are watched with the attributes
            checks.require(f"type({local})", type(value))
        self._enter(local, value)

    def _enter(self, local: str, value: object) -> None:
        self._seen[id(value)] = local, value
        if not _is_atom(value):
            self._pending.append((local, value))

    def _watch_attributes(self, local: str, value: object, *names: str) -> None:
        for name in names:
            self._watch(f"{local}.{name}", getattr(value, name))

    def _watch_key(self, local: str, mapping: Mapping[str, object], key: str) -> None:
        constant = self.checks.constant
        if key in mapping:
            self._watch(f"{local}[{constant(key)}]", mapping[key], key)
        elif key not in self.ignored:
            self.checks.fail_if(f"{constant(key)} in {local}")

    def _visit(self, local: str, value: Any) -> None:
        kind, checks = type(value), self.checks
        if is_concrete(value):
            self.parameters.append(value)
        elif isinstance(value, Tracer | Immutable) or value is sys.stdout or value is sys.stderr:
            pass
        elif isinstance(value, types.ModuleType):
            own = None if library_of(value) else checks.local(f"{local}.__dict__")
            self._namespaces.append(Namespace(value, own, set(vars(value))))
        elif library := library_of(value):
            self._visit_library(value, library)
        elif kind is types.FunctionType:
            self._visit_function(local, value)
        elif isinstance(value, type):
            self._visit_class(local, value)
        elif kind is types.MethodType:
            self._watch_attributes(local, value, "__self__", "__func__")
        elif kind is types.BuiltinFunctionType and not isinstance(
            value.__self__, types.ModuleType | None
        ):
            self._watch_attributes(local, value, "__self__", "__name__")
        elif kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self._visit_array(local, value)
        elif kind is LoDTensor:
            self._watch_attributes(local, value, "_data")
        elif isinstance(value, GENERATORS):
            self.generators.add(value)
        elif value is os.environ:
            checks.require_equal(f"{local}._data", dict(vars(value)["_data"]))
        elif isinstance(value, pathlib.PurePath):
            checks.require_equal(local, value)
            self._has_path = True
        elif isinstance(value, tree.Wrapper):
            self._watch_attributes(local, value, *value.parts)
        elif kind is property:
            self._watch_attributes(local, value, "fget")
        elif kind is functools.cached_property:
            self._watch_attributes(local, value, "func")
        elif kind in (staticmethod, classmethod):
            self._watch_attributes(local, value, "__func__")
        elif kind is _CACHED:
            self._visit_cache(local, value)
        else:
            self._visit_object(local, value)

    def _visit_array(self, local: str, array: np.ndarray) -> None:
        checks = self.checks
        self._bytes += array.nbytes
        if self._bytes > MOST_BYTES:
            self.give_up(f"reaches more than {MOST_BYTES >> 20} MiB of plain arrays")
        elif array.nbytes > SMALL:
            same, copy = checks.constant(same_bits), checks.constant(np.array(array))
            checks.fail_if(f"not {same}({local}, {copy})")
        else:
            contents = array.shape, array.dtype, array.tobytes()
            checks.require_equal(f"({local}.shape, {local}.dtype, {local}.tobytes())", contents)

    def _visit_object(self, local: str, value: object) -> None:
        kind, checks = type(value), self.checks
        if isinstance(value, tuple | list | dict | set | frozenset):
            if len(value) > MOST_ITEMS:
                return self.give_up(f"reaches a {kind.__name__} of more than {MOST_ITEMS} items")
            self._visit_items(local, value)
        elif isinstance(value, functools.partial):
            self._watch_attributes(local, value, "func", "args", "keywords")
        elif tree.is_leaf(value) or not _is_plain(kind):
            return self.give_up(f"reaches a {kind.__name__}, which cannot be watched", True)
        if kind.__flags__ & _HEAP_TYPE:  # only then can `__class__` be assigned
            self._watch(f"type({local})", kind)
        if kind.__dictoffset__:
            own = checks.local(f"{local}.__dict__")
            checks.require_equal(f"len({own})", len(attributes := vars(value).copy()))
            for name in attributes:
                self._watch_key(own, attributes, name)
        for base in kind.__mro__:
            if "__slots__" not in vars(base) or (issubclass(base, tree.Node) and is_ours(base)):
                continue  # our layers' slots only cache what follows from their attributes
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType):
                    read = f"{checks.constant(_read_slot)}({checks.constant(slot)}, {local})"
                    self._watch(read, _read_slot(slot, value), name)

    def _visit_items(self, local: str, value: Any) -> None:
        checks = self.checks
        if isinstance(value, set | frozenset):
            checks.require_equal(local, frozenset(value))
            keys = list(value)
        elif isinstance(value, dict):
            checks.require_equal(f"[*{local}]", keys := [*value])
            read = f"{local}[{{}}]" if type(value) is dict else f"dict.get({local}, {{}})"
            for key, item in list(dict.items(value)):
                self._watch(read.format(checks.constant(key)), item)
            if factory := getattr(type(value), "default_factory", None):
                self._watch(f"{local}.default_factory", factory.__get__(value))
        else:
            base, keys = "list" if isinstance(value, list) else "tuple", []
            items = list((list if base == "list" else tuple).__iter__(value))
            if type(value) not in (list, tuple):
                local = checks.local(f"[*{base}.__iter__({local})]")
            checks.require_equal(f"len({local})", len(items))
            for at, item in enumerate(items):
                self._watch(f"{local}[{at}]", item)
        for key in keys:
            if not _is_atom(key):
                self._root(key)

    def _visit_cache(self, local: str, function: Any) -> None:
        """What `functools.cache` hands out may be changed in place, or be made anew."""
        self._root(function.__wrapped__)
        self.checks.require_equal(f"{local}.cache_info()[1:]", function.cache_info()[1:])
        for held in gc.get_referents(function):
            if held is not vars(function) and not callable(held):
                for each in list(held.values()) if type(held) is dict else [held]:
                    if type(each).__name__ != "_lru_list_elem":
                        self._root(each)

    def _visit_library(self, value: Any, library: str) -> None:
        if value is os.getenv:
            self._root(os.environ)
        elif not is_pure(value, library):
            self.give_up(f"uses {library}.{value.__name__}, which cannot be watched", True)
        elif library == "random" or library.startswith("numpy.random"):
            self.generators.may_seed = True
            if not isinstance(value, type):
                self.generators.add(vars(np.random.mtrand)["_rand"])  # as `np.random.sample` uses
        for each in _wrapped_by(value):
            self._root(each)

    def _visit_function(self, local: str, function: types.FunctionType) -> None:
        checks, code = self.checks, function.__code__
        self.names.update(names := names_in(code))
        self._watch_attributes(local, function, "__code__", "__defaults__", "__kwdefaults__")
        self._watch_attributes(local, function, "__dict__")
        for at, cell in enumerate(function.__closure__ or ()):
            own = f"{local}.__closure__[{at}]"
            if cell == EMPTY_CELL:
                checks.require_equal(own, EMPTY_CELL)
            else:
                self._watch(f"{own}.cell_contents", cell.cell_contents, code.co_freevars[at])
        own = checks.local(f"{local}.__globals__") if names.globals else ""
        for name in sorted(names.globals):
            self._watch_key(own, function.__globals__, name)
            if name not in function.__globals__ and name in vars(builtins):
                self._root(vars(builtins)[name])
        package = function.__globals__.get("__package__")
        for name in sorted(names.imports):
            relative = [f"{package}.{name}".rstrip(".")] if package else []
            for each in name, *relative:
                self._watch(
                    f"{checks.constant(sys.modules)}.get({checks.constant(each)})",
                    sys.modules.get(each),
                )

    def _visit_class(self, local: str, kind: type) -> None:
        """A plain method matters only if some code names it, or if a library may call it."""
        members, methods = vars(kind), set[str]()
        if kind.__flags__ & _HEAP_TYPE == 0 or isinstance(
            members.get("__new__"), types.BuiltinFunctionType
        ):
            return self.give_up(f"reaches the native class {kind.__name__}", is_opaque=True)
        bases = [base for base in kind.__mro__ if library_of(base)]
        own = self.checks.local(f"{local}.__dict__")
        self.checks.require_equal(f"len({own})", len(members))
        for name, member in list(members.items()):
            if name in CONSTRUCTORS:
                methods.add(name)
            elif name.startswith("__") or name == "_abc_impl":
                if callable(member) and name not in DESCRIBING:
                    self._watch_key(own, members, name)
            elif type(member) is types.FunctionType and not any(hasattr(b, name) for b in bases):
                methods.add(name)
            else:
                self._watch_key(own, members, name)
        self._namespaces.append(Namespace(kind, own, methods))
        for base in *kind.__bases__, type(kind):
            self._root(base)

    def _watch_named(self, namespace: Namespace) -> None:
        (owner, local, unwatched), read = namespace, self.names.read
        aliases = self._aliases[id(owner)]
        if isinstance(owner, type):
            named = unwatched & read
            if not read.isdisjoint({owner.__name__, *aliases}):
                named |= unwatched & CONSTRUCTORS
            if read & BY_COMPUTED_NAME:
                named |= unwatched - CONSTRUCTORS
        else:
            named = unwatched & set[str]().union(*map(self.names.read_from, aliases))
            if local and read & BY_COMPUTED_NAME and not self.names.whole.isdisjoint(aliases):
                named |= {name for name in unwatched if not name.startswith("__")}
            named |= unwatched & {"__getattr__"} if local else set()
        unwatched -= named
        for name in sorted(named):
            if local:
                self._watch_key(local, vars(owner), name)
            else:
                self._root(vars(owner)[name], name)


def _is_plain(kind: type) -> bool:
    """Whether an instance keeps all its state in attributes, and none in native code."""
    return kind is types.SimpleNamespace or all(map(is_written_in_python, kind.__mro__[:-1]))
