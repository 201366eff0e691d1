"""Trees of tensors: tuples, lists, dicts, named tuples, dataclasses, namespaces and modules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from lodtensor.core.tensor import LoDTensor

# A tree without its tensors. It is hashable: LEAF, a Fixed, or (type, keys, children).
Structure = Any
LEAF = None
LEAVES = (LoDTensor, np.ndarray, np.random.Generator)
PLAIN = (type(None), bool, int, float, str, bytes)


class Node:
    """A base for classes whose attributes are branches of a tree."""


class Fixed(str):
    """A part of a tree that is no tensor. Plain values compare by value, others by identity."""

    value: Any


def _fixed(value: Any) -> Fixed:
    part = Fixed(repr(value) if type(value) in PLAIN else id(value))
    part.value = value
    return part


# Floats are left out, since 0.0 equals -0.0.
_remembered = functools.lru_cache(maxsize=1024, typed=True)(_fixed)
_REMEMBERED = frozenset(PLAIN) - {float}


@functools.lru_cache(maxsize=1024)
def _is_leaf_type(kind: type) -> bool:
    return issubclass(kind, LEAVES) or hasattr(kind, "__array__")


def is_leaf(value: Any) -> bool:
    return _is_leaf_type(type(value))  # type: ignore[arg-type]


def flatten(tree: Any, numbers: tuple[type, ...] = ()) -> tuple[list[Any], Structure]:
    """The tensors of a tree, and the rest. Outside modules, the types in `numbers` count too."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, numbers)


def joined(parts: list[tuple[list[Any], Structure]]) -> tuple[list[Any], Structure]:
    """Flattened trees as one flattened tuple of them."""
    leaves = [leaf for own, _ in parts for leaf in own]
    return leaves, (tuple, None, tuple([structure for _, structure in parts]))


def branches(tree: Any) -> dict[Any, Any] | None:
    """The children of a branch by key, position or attribute; None for anything else."""
    if isinstance(tree, dict):
        return tree
    if isinstance(tree, (Node, SimpleNamespace)):
        return vars(tree)
    if isinstance(tree, (tuple, list)):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    if dataclasses.is_dataclass(type(tree)):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def build(kind: Any, children: dict[Any, Any]) -> Any:
    """The inverse of `branches`. No `__init__` runs."""
    if issubclass(kind, (tuple, list)):
        return kind(*children.values()) if hasattr(kind, "_fields") else kind(children.values())
    tree = kind.__new__(kind)
    if issubclass(kind, (dict, Node)):
        (vars(tree) if issubclass(kind, Node) else tree).update(children)
    else:
        for name, child in children.items():
            object.__setattr__(tree, name, child)
    return tree


def _flatten(tree: Any, leaves: list[Any], numbers: tuple[type, ...]) -> Structure:
    kind: Any = type(tree)
    if _is_leaf_type(kind) or kind in numbers:
        leaves.append(tree)
        return LEAF
    if kind is tuple or kind is list:
        return kind, None, tuple([_flatten(child, leaves, numbers) for child in tree])
    if kind in _REMEMBERED:
        return _remembered(tree)
    children = tree if kind is dict else None if kind is float else branches(tree)
    if children is None:
        return _fixed(tree)
    numbers = () if isinstance(tree, Node) else numbers
    keys = None if isinstance(tree, (tuple, list)) else tuple(children)
    parts: list[Structure] = []
    for child in children.values():
        if isinstance(child, LoDTensor):  # by far the most common child, so spare it a call
            leaves.append(child)
            parts.append(LEAF)
        else:
            parts.append(_flatten(child, leaves, numbers))
    return kind, keys, tuple(parts)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is LEAF:
        return next(leaves)
    if type(structure) is Fixed:
        return structure.value
    kind, keys, parts = structure
    children = [next(leaves) if part is LEAF else _unflatten(part, leaves) for part in parts]
    if kind is tuple or kind is list:
        return kind(children)
    return build(kind, dict(enumerate(children) if keys is None else zip(keys, children)))  # noqa: B905


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def walk(structure: Structure, path: str = "") -> Iterator[tuple[str, Structure]]:
    """Every leaf and fixed value in order, with its dotted path."""
    if structure is LEAF or type(structure) is Fixed:
        yield path, structure
        return
    kind, keys, parts = structure
    for key, branch in zip(keys or getattr(kind, "_fields", range(len(parts))), parts):  # noqa: B905
        yield from walk(branch, f"{path}.{key}" if path else str(key))


def fixed_parts(structure: Structure) -> Iterator[Any]:
    """The values that are no tensors, and the classes of the branches."""
    if type(structure) is Fixed:
        yield structure.value
    elif structure is not LEAF:
        yield structure[0]
        for branch in structure[2]:
            yield from fixed_parts(branch)


def paths(structure: Structure, root: str = "") -> list[str]:
    """The dotted path of each leaf."""
    return [path for path, part in walk(structure, root) if part is LEAF]


def leaves_like(structure: Structure, tree: Any, what: str) -> list[Any]:
    """The parts of `tree` that lie where `structure` has its leaves. Dicts match by key."""
    if structure is LEAF:
        return [tree]
    if type(structure) is Fixed:
        return []
    kind, keys, parts = structure
    try:
        if keys is None:
            children = list(tree) if isinstance(tree, tuple | list) else None
        elif isinstance(tree, dict):
            children = [tree[key] for key in keys] if len(tree) == len(keys) else None
        else:
            children = [getattr(tree, key) for key in keys]
    except (KeyError, AttributeError, TypeError):
        children = None
    if children is None or len(children) != len(parts):
        expected = f"{len(parts)} items" if keys is None else list(keys)
        found = f" of {len(tree)}" if isinstance(tree, tuple | list) else ""
        raise ValueError(
            f"{what} must be a {kind.__name__} of {expected}, but is a "
            f"{type(tree).__name__}{f' of {list(tree)}' if isinstance(tree, dict) else found}."
        )
    pairs = zip(parts, children, strict=True)
    return [leaf for branch, child in pairs for leaf in leaves_like(branch, child, what)]
