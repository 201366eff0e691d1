"""How each kind of branch of a tree is taken apart and put together, with no user's code run."""

from __future__ import annotations

import dataclasses
import enum
import functools
import logging
import types
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, TypeAlias

# Tensors in any nesting of containers and modules. Only the user knows which, so this is `Any`.
Tree: TypeAlias = Any
Children = dict[Tree, Tree]  # by key, position or attribute
Kind = type | types.FunctionType  # a class, or for a closure its `blank`

_attributes: Callable[[object], Children] = vars
_HEAP_TYPE = 1 << 9  # every class that Python code defined, and some native ones


class Node:
    """A base for classes whose attributes are branches of a tree."""


class Wrapper:
    """A base for decorators, which keep each argument of `__init__` under a name in `parts`."""

    parts: ClassVar[tuple[str, ...]] = ("function",)


@dataclasses.dataclass(frozen=True)
class Attribute:
    """The key of an attribute of something that also has items."""

    name: str

    def __str__(self) -> str:
        return self.name


class Form:
    """An object whose children are its attributes. `fill(empty(kind), read(tree))` is a copy.

    A container is always a branch, and anything else only while it reaches a tensor. What is not
    mutable has no `empty` form: that returns the kind, and `fill` makes the object.
    """

    is_mutable = True

    def __init__(self, kind: type) -> None:
        self.is_container = dataclasses.is_dataclass(kind) or issubclass(
            kind, (Node, types.SimpleNamespace, dict, list, tuple)
        )
        self.native: Any = next(base for base in kind.__mro__ if not is_written_in_python(base))
        self.has_dict = bool(kind.__dictoffset__)
        members = [
            (base, name, member)
            for base in reversed(kind.__mro__)
            if not is_ours(base)  # our slots only cache what follows from the attributes
            for name, member in vars(base).items()
        ]
        self.slots = {
            name: member
            for base, name, member in members
            if type(member) is types.MemberDescriptorType
            and ("__slots__" in vars(base) or base is defaultdict)
        }
        # A copy works these out again, and so from its own tensors.
        self.cached = {n for _, n, each in members if isinstance(each, functools.cached_property)}
        self.fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        self.is_vars = self.has_dict and not (self.slots or self.cached or self.fields)

    def read(self, tree: Tree) -> Children:
        if self.is_vars:
            return _attributes(tree)
        found = {f.name: getattr(tree, f.name) for f in self.fields if hasattr(tree, f.name)}
        for name, slot in self.slots.items():
            try:  # noqa: SIM105 (`suppress` is slower)
                found[name] = slot.__get__(tree)
            except AttributeError:
                pass
        own = vars(tree).items() if self.has_dict else ()
        return found | {name: value for name, value in own if name not in self.cached}

    def empty(self, kind: Tree) -> Tree:
        return self.native.__new__(kind) if self.is_mutable else kind

    def fill(self, tree: Tree, children: Children) -> Tree:
        if self.is_vars and "__dict__" not in children:
            _attributes(tree).update(children)
            return tree
        for name, child in children.items():
            if name in self.slots or name == "__dict__":
                object.__setattr__(tree, name, child)
            else:
                _attributes(tree)[name] = child
        return tree


class _Items(Form):
    """Items first, then attributes."""

    def items(self, tree: Tree) -> Children:
        keys = getattr(type(tree), "_fields", None) or range(self.native.__len__(tree))
        return dict(zip(keys, self.native.__iter__(tree), strict=True))

    def with_items(self, tree: Tree, items: Children) -> Tree:
        self.native.extend(tree, items.values())
        return tree

    def read(self, tree: Tree) -> Children:
        own = super().read(tree)
        own = {"__dict__": tree} if own is tree else own  # as after `self.__dict__ = self`
        return self.items(tree) | {Attribute(name): value for name, value in own.items()}

    def fill(self, tree: Tree, children: Children) -> Tree:
        items = {key: child for key, child in children.items() if type(key) is not Attribute}
        own = {key.name: child for key, child in children.items() if type(key) is Attribute}
        return super().fill(self.with_items(tree, items), own)


class _Dict(_Items):
    def items(self, tree: Tree) -> Children:
        return dict(self.native.items(tree))

    def with_items(self, tree: Tree, items: Children) -> Tree:
        for key, item in items.items():
            self.native.__setitem__(tree, key, item)
        return tree


class _Tuple(_Items):
    is_mutable = False

    def with_items(self, tree: Tree, items: Children) -> Tree:
        return self.native.__new__(tree, items.values())


class _Deque(_Items):
    def read(self, tree: Tree) -> Children:
        return super().read(tree) | {Attribute("maxlen"): tree.maxlen}

    def fill(self, tree: Tree, children: Children) -> Tree:
        rest = dict(children)
        deque.__init__(tree, (), rest.pop(Attribute("maxlen")))
        return super().fill(tree, rest)


class _Partial(Form):
    is_mutable = False

    def read(self, tree: Tree) -> Children:
        return {"func": tree.func, "args": tree.args, "keywords": tree.keywords} | vars(tree)

    def fill(self, tree: Tree, children: Children) -> Tree:
        own = dict(children)
        made = self.native.__new__(tree, own.pop("func"), *own.pop("args"), **own.pop("keywords"))
        return super().fill(made, own)


class _Method(Form):
    is_mutable = False

    def read(self, tree: Tree) -> Children:
        return {"__func__": tree.__func__, "__self__": tree.__self__}

    def fill(self, tree: Tree, children: Children) -> Tree:
        return types.MethodType(children["__func__"], children["__self__"])


class _Wrapper(Form):
    is_mutable = False

    def read(self, tree: Tree) -> Children:
        return {name: getattr(tree, name) for name in tree.parts}

    def fill(self, tree: Tree, children: Children) -> Tree:
        return tree(**children)


class _Function(Form):
    """The variables of a closure, then its defaults and attributes."""

    def read(self, tree: Tree) -> Children:
        found: Children = {}
        if tree.__closure__:
            cells = zip(tree.__code__.co_freevars, tree.__closure__, strict=True)
            found = {name: cell.cell_contents for name, cell in cells if cell != _EMPTY_CELL}
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            if value := getattr(tree, name):
                found[name] = value
        return found

    def empty(self, kind: Tree) -> Tree:
        return _with_empty_cells(kind.__code__, kind.__globals__)

    def fill(self, tree: Tree, children: Children) -> Tree:
        cells = dict(zip(tree.__code__.co_freevars, tree.__closure__ or (), strict=True))
        for name, child in children.items():
            if name in cells:
                cells[name].cell_contents = child
            else:
                setattr(tree, name, child)
        return tree


_EMPTY_CELL = types.CellType()  # it equals only an empty one
_FORMS: dict[type, type[Form]] = {
    dict: _Dict,
    list: _Items,
    tuple: _Tuple,
    deque: _Deque,
    functools.partial: _Partial,
    types.MethodType: _Method,
    types.FunctionType: _Function,
    Wrapper: _Wrapper,
    Node: Form,
    types.SimpleNamespace: Form,
}


def _with_empty_cells(code: types.CodeType, names: dict[str, object]) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, names, closure=cells)


class _Namespace:
    """A function's globals, as a key."""

    def __init__(self, names: dict[str, object]) -> None:
        self.names = names

    def __hash__(self) -> int:
        return id(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Namespace) and other.names is self.names


@functools.lru_cache(maxsize=1024)
def _blank(code: types.CodeType, namespace: _Namespace) -> types.FunctionType:
    return _with_empty_cells(code, namespace.names)


def blank(function: types.FunctionType) -> types.FunctionType:
    """One function for all closures of the same code and globals, which holds nothing of theirs."""
    return _blank(function.__code__, _Namespace(function.__globals__))


def is_ours(kind: Kind) -> bool:
    return str(kind.__module__).partition(".")[0] == "lodtensor"


def is_written_in_python(kind: type) -> bool:
    """A native class is static, or allocates or calls natively, or gives no attributes."""
    allocates = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    calls = getattr(vars(kind).get("__call__"), "__objclass__", None) is kind  # Cython's functions
    has_attributes = bool(kind.__dictoffset__) or "__slots__" in vars(kind)
    return bool(kind.__flags__ & _HEAP_TYPE) and has_attributes and not (allocates or calls)


@functools.lru_cache(maxsize=1024)
def _form_of(kind: Hashable) -> Form | None:
    """None where an object has state that cannot be copied, or is never part of a model."""
    if not isinstance(kind, type):
        return form_of(types.FunctionType)
    for base, form in _FORMS.items():
        if issubclass(kind, base):
            return form(kind)
    if dataclasses.is_dataclass(kind):
        return Form(kind)
    # An object that frees something when it goes would free it for its copies too.
    if is_ours(kind) or issubclass(kind, (enum.Enum, logging.Logger)) or hasattr(kind, "__del__"):
        return None
    is_plain = kind is not object and all(map(is_written_in_python, kind.__mro__[:-1]))
    return Form(kind) if is_plain else None


form_of: Callable[[Kind], Form | None] = _form_of  # mypy doubts that a class is hashable


def form_of_branch(kind: Kind) -> Form:
    if (form := form_of(kind)) is None:
        raise TypeError(f"{kind} is not a branch of a tree.")
    return form
