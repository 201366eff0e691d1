"""Trees of tensors.

Tuples, lists, dicts, dataclasses, namespaces and modules are branches, with their subclasses and
all their attributes. So is any other object, closure or method for as long as it reaches a tensor.

A `Structure` is a tree without its tensors. It is hashable, and one of:

- `LEAF`: a tensor, an array or a generator.
- A `Fixed`: any other value, which a copy of the tree shares.
- A `Back`: the mutable branch that lies so many mutable branches further out, 0 for the nearest.
- A branch, as the tuple (kind, keys, parts), with a Structure in `parts` for each child.
  - For exactly a tuple or a list, `keys` is None.
  - Otherwise, with `form = form_of(kind)`, the children are `form.read(tree)`, whose keys are
    `keys` in order, and a copy is `form.fill(form.empty(kind), children)`. For exactly a dict the
    children are the dict itself, and for most modules `vars(tree)`: see `Form.is_vars`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FunctionType
from typing import TypeAlias

import numpy as np

from lodtensor.core.forms import Attribute, Children, Kind, Tree, blank, form_of
from lodtensor.core.forms import Node as Node
from lodtensor.core.forms import Wrapper as Wrapper
from lodtensor.core.tensor import LoDTensor, TensorLike

Leaf: TypeAlias = "TensorLike | np.random.Generator"

LEAF = None
LEAVES = (LoDTensor, np.ndarray, np.random.Generator)
FLOATS = float, np.float64  # NumPy's is a subclass, and what `1 / np.sqrt(3)` gives
PLAIN = (type(None), bool, int, *FLOATS, str, bytes)
_PLAIN = frozenset(PLAIN)
_NAMES = _PLAIN | {Attribute}
_MISSING = object()


class Fixed(str):
    """A part of a tree that is no tensor. Plain values compare by value, others by identity."""

    value: Tree


class Back(int):
    """A way back to a branch that encloses this place, as from a closure to its module."""


Branch: TypeAlias = "tuple[Kind, tuple[Hashable, ...] | None, tuple[Structure, ...]]"
Structure: TypeAlias = "Branch | Fixed | Back | None"
Enclosing: TypeAlias = "tuple[object, Enclosing] | None"  # mutable branches, the nearest first


def _fixed(value: object) -> Fixed:
    part = Fixed(repr(value) if type(value) in _PLAIN else f"@{id(value)}")
    part.value = value
    return part


# Floats are left out, since 0.0 equals -0.0.
_remembered = functools.lru_cache(maxsize=1024, typed=True)(_fixed)
_REMEMBERED = _PLAIN.difference(FLOATS)


@functools.lru_cache(maxsize=1024)
def _is_leaf_type(kind: type) -> bool:
    return issubclass(kind, LEAVES) or (hasattr(kind, "__array__") and kind not in _PLAIN)


def is_leaf(value: object) -> bool:
    return _is_leaf_type(type(value))  # type: ignore[arg-type]


def flatten(tree: object, numbers: tuple[type, ...] = ()) -> tuple[list[Tree], Structure]:
    """The tensors of a tree, and the rest. In containers but modules, `numbers` count too."""
    leaves: list[Tree] = []
    return leaves, _flatten(tree, leaves, numbers, None)


def joined(parts: list[tuple[list[Tree], Structure]]) -> tuple[list[Tree], Branch]:
    """Flattened trees as one flattened tuple of them."""
    leaves = [leaf for own, _ in parts for leaf in own]
    return leaves, (tuple, None, tuple([structure for _, structure in parts]))


def children_of(value: object) -> Children | None:
    """What an object holds, be it a branch or not; None if it cannot be taken apart."""
    form = form_of(type(value))
    return None if form is None or is_leaf(value) else form.read(value)


def branches(tree: object) -> Children | None:
    """The children of a branch by key, position or attribute; None for anything else."""
    form = form_of(type(tree))
    return children_of(tree) if form and (form.is_container or reaches_tensor(tree)) else None


def reaches_tensor(value: object, tensors: tuple[type, ...] = (LoDTensor,)) -> bool:
    pending: list[Tree] = [value]
    seen = {}
    while pending:
        kind: Tree = type(value := pending.pop())
        if issubclass(kind, tensors):
            return True
        if id(value) not in seen and (form := form_of(kind)) and not is_flat(value):
            seen[id(value)] = value
            held = value if kind in (list, tuple, dict) else form.read(value)
            pending += held.values() if isinstance(held, dict) else held
    return False


def is_flat(value: Tree) -> bool:
    """A quick way past a container of plain values, such as a vocabulary."""
    if type(value) is dict:
        return _PLAIN.issuperset(map(type, value.values()))
    return type(value) in (list, tuple, set, frozenset) and _PLAIN.issuperset(map(type, value))


def kind_of(tree: object) -> Kind:
    return blank(tree) if isinstance(tree, FunctionType) else type(tree)


def build(kind: Kind, children: Children) -> Tree:
    """The inverse of `branches`. No `__init__` runs."""
    form: Tree = form_of(kind)
    return form.fill(form.empty(kind), children)


def _flatten(
    tree: Tree, leaves: list[Tree], numbers: tuple[type, ...], above: Enclosing
) -> Structure:
    kind: Tree = type(tree)
    if kind is tuple:
        return kind, None, _parts(tree, leaves, numbers, above)
    if _is_leaf_type(kind) or kind in numbers:
        leaves.append(tree)
        return LEAF
    if kind in _PLAIN:
        if kind is np.float64 and float in numbers:
            return _flatten(float(tree), leaves, numbers, above)
        return _remembered(tree) if kind in _REMEMBERED else _fixed(tree)
    outer, steps = above, 0
    while outer:
        if outer[0] is tree:
            return Back(steps)
        outer, steps = outer[1], steps + 1
    if kind is list:
        return kind, None, _parts(tree, leaves, numbers, (tree, above))
    if kind is dict:
        return kind, tuple(tree), _parts(tree.values(), leaves, numbers, (tree, above))
    form = form_of(kind)
    if form is None or not (form.is_container or reaches_tensor(tree)):
        return _fixed(tree)
    children, above = form.read(tree), (tree, above) if form.is_mutable else above
    if form.is_container:
        numbers = () if isinstance(tree, Node) else numbers
        return kind, tuple(children), _parts(children.values(), leaves, numbers, above)
    # A copy shares whatever holds no tensor, such as a log, NumPy's ids or a closure's constants.
    parts = [
        _flatten(child, leaves, (), above)
        if (kind is not FunctionType and _is_real(child)) or reaches_tensor(child)
        else _fixed(child)
        for child in children.values()
    ]
    return kind_of(tree), tuple(children), tuple(parts)


def _is_real(value: object) -> bool:
    return is_leaf(value) and getattr(getattr(value, "dtype", None), "kind", "f") == "f"


def _parts(
    children: Iterable[Tree], leaves: list[Tree], numbers: tuple[type, ...], above: Enclosing
) -> tuple[Structure, ...]:
    parts: list[Structure] = []
    for child in children:
        if isinstance(child, LoDTensor):  # by far the most common children, so spare them a call
            leaves.append(child)
            parts.append(LEAF)
        elif type(child) in _REMEMBERED and not numbers:
            parts.append(_remembered(child))
        else:
            parts.append(_flatten(child, leaves, numbers, above))
    return tuple(parts)


def unflatten(structure: Structure, leaves: Iterable[Tree]) -> Tree:
    return _unflatten(structure, iter(leaves), None)


def _unflatten(structure: Tree, leaves: Iterator[Tree], above: Tree) -> Tree:
    if structure is LEAF:
        return next(leaves)
    if type(structure) is Fixed:
        return structure.value
    if type(structure) is Back:
        for _ in range(structure):
            above = above[1]
        return above[0]
    kind, keys, parts = structure
    if kind is tuple:
        return tuple([next(leaves) if p is LEAF else _unflatten(p, leaves, above) for p in parts])
    form: Tree = None if kind is list or kind is dict else form_of(kind)
    tree = form.empty(kind) if form else kind()
    above = above if form and not form.is_mutable else (tree, above)
    children = [next(leaves) if p is LEAF else _unflatten(p, leaves, above) for p in parts]
    if kind is list:
        tree += children
    elif kind is dict:
        tree.update(zip(keys, children))  # noqa: B905
    else:
        return form.fill(tree, dict(zip(keys, children)))  # noqa: B905
    return tree


def rebuilt(structure: Structure, tree: object, leaves: Iterable[Tree]) -> Tree:
    """`unflatten`, but with the tree's own cells and compiled functions that hold only parameters.

    A copy of one would have to be traced again.
    """
    if structure is LEAF:
        return next(iter(leaves))
    kept: list[Tree] = []
    return unflatten(_keeping_wrappers(structure, tree, iter(leaves), kept), kept)


def _keeping_wrappers(
    structure: Structure, tree: Tree, leaves: Iterator[Tree], kept: list[Tree]
) -> Structure:
    if not isinstance(structure, tuple):
        kept += [next(leaves)] if structure is LEAF else []
        return structure
    if isinstance(tree, Wrapper) and all(
        getattr(leaf, "is_parameter", False) for leaf in flatten(tree)[0]
    ):
        for _ in paths(structure):
            next(leaves)
        return _fixed(tree)
    kind, keys, parts = structure
    pairs = zip(parts, (children_of(tree) or {}).values(), strict=True)
    return kind, keys, tuple([_keeping_wrappers(*pair, leaves, kept) for pair in pairs])


def map_leaves(function: Callable[[Tree], Tree], tree: object) -> Tree:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def inside(path: str, key: Hashable) -> str:
    return f"{path}.{key}" if path else str(key)


def walk(structure: Structure, path: str = "") -> Iterator[tuple[str, Structure]]:
    """Every part in order, a branch before its children, with its dotted path."""
    yield path, structure
    if isinstance(structure, tuple):
        _, keys, parts = structure
        for key, part in zip(keys or range(len(parts)), parts, strict=True):
            yield from walk(part, inside(path, key))


def fixed_parts(structure: Structure) -> Iterator[Tree]:
    """The values that are no tensors, the kinds of the branches, and keys that are objects."""
    if isinstance(structure, Fixed):
        yield structure.value
    elif isinstance(structure, tuple):
        yield structure[0]
        if structure[1] and not _NAMES.issuperset(map(type, structure[1])):
            yield from (key for key in structure[1] if type(key) not in _NAMES)
        for part in structure[2]:
            yield from fixed_parts(part)


def paths(structure: Structure, root: str = "") -> list[str]:
    """The dotted path of each leaf."""
    return [path for path, part in walk(structure, root) if part is LEAF]


def leaves_like(structure: Structure, tree: object, what: str) -> list[Tree]:
    """The parts of `tree` that lie where `structure` has its leaves. Dicts match by key."""
    found: list[Tree] = []
    _gather(structure, tree, found, what, ())
    return found


def _gather(
    structure: Structure, tree: Tree, found: list[Tree], what: str, path: tuple[Hashable, ...]
) -> None:
    if not isinstance(structure, tuple):
        found += [tree] if structure is LEAF else []
        return
    kind, keys, parts = structure
    children = _children_like(structure, tree)
    if children is None:
        expected = f"{len(parts)} items" if keys is None else list(map(str, keys))
        held = None if isinstance(tree, tuple | list) else children_of(tree)
        size = f" of {len(tree)}" if isinstance(tree, tuple | list) else ""
        place = f" at {'.'.join(map(str, path))}" if path else ""
        raise ValueError(
            f"{what}{place} must be a {kind.__name__} of {expected}, but is a "
            f"{type(tree).__name__}{f' of {list(map(str, held))}' if held else size}."
        )
    for key, part, child in zip(keys or range(len(parts)), parts, children):  # noqa: B905
        if part is LEAF:
            found.append(child)
        elif type(part) is tuple and child is not _MISSING:
            _gather(part, child, found, what, (*path, key))


def _children_like(branch: Branch, tree: Tree) -> Iterable[Tree] | None:
    """Any sequence can stand for another, and a dict for an object. Only tensors must be there."""
    kind, keys, parts = branch
    if keys is None:
        return tree if isinstance(tree, tuple | list) and len(tree) == len(parts) else None
    held = tree if type(tree) is dict else children_of(tree)
    if held is None or tuple(held) == keys:
        return None if held is None else held.values()
    items = [key for key in keys if type(key) is not Attribute]
    if isinstance(tree, dict | tuple | list) and len(tree) != len(items):
        return None
    if isinstance(kind, type) and issubclass(kind, tuple | list) and isinstance(tree, tuple | list):
        held = held | dict(zip(items, tree, strict=True))
    for key, part in zip(keys, parts, strict=True):
        if key not in held and (paths(part) or (isinstance(tree, dict) and key in items)):
            return None
    if any(reaches_tensor(held[key]) for key in held.keys() - keys):
        return None
    return [held.get(key, _MISSING) for key in keys]
