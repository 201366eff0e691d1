"""`save` and `load`: trees of tensors, layers and optimizers."""

import os
from collections import OrderedDict
from collections.abc import Hashable
from types import FunctionType, SimpleNamespace
from typing import cast

import numpy as np

from lodtensor import nn
from lodtensor.core import hidden, tree
from lodtensor.core.forms import Attribute, Children, Kind, Tree, form_of_branch, is_ours
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.interop.files.container import Json, PathLike, Reader, Writer
from lodtensor.interop.model import Network
from lodtensor.jit.arrays import Array

JSON_VALUES = (type(None), bool, int, *tree.FLOATS, str)
TENSORS = ("array", "tensor", "parameter")
# The only classes that a file can make by itself.
CLASSES: dict[str, type] = {
    **{kind.__name__: kind for kind in (tuple, list, dict, OrderedDict, SimpleNamespace)},
    **{name: k for name, k in vars(nn).items() if isinstance(k, type) and issubclass(k, nn.Module)},
}
NO_TEMPLATE = object()
ABSENT = {"type": "absent"}


def save(path: PathLike, values: Tree) -> None:
    """Write a tree of tensors, layers, optimizers, generators, numbers and strings, atomically."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            f"save: the path comes first, but got a {type(path).__name__}. "
            "Write lt.save(path, values)."
        )
    leaves, structure = tree.flatten(values)
    hidden.require_none(structure, leaves, "save")
    writer = Writer()
    writer.write(path, "tree", _Describer(writer, values).describe(values, "", True))


def _parameters(root: object) -> set[Parameter]:
    """The parameters of a tree, except those that only an optimizer's `model` leads to."""
    found, pending, seen = set(), [root], {}
    while pending:
        if isinstance(value := pending.pop(), Parameter):
            found.add(value)
        elif id(value) not in seen and not isinstance(value, nn.Optimizer):
            seen[id(value)] = value
            pending += (tree.branches(value) or {}).values()
    return found


def _stored_children(value: object) -> Children | None:
    """A file also keeps objects that hold only NumPy's arrays, though a tree does not open them."""
    children = tree.branches(value)
    is_object = children is None and not isinstance(value, FunctionType)
    holds_arrays = is_object and tree.reaches_tensor(value, tree.LEAVES)
    return tree.children_of(value) if holds_arrays else children


class _Describer:
    def __init__(self, writer: Writer, root: object) -> None:
        self.writer, self.parameters = writer, _parameters(root)
        self.numbered: dict[int, tuple[int, object]] = {}  # generators and mutable branches

    def number(self, value: object) -> int:
        return self.numbered.setdefault(id(value), (len(self.numbered), value))[0]

    def describe(self, value: Tree, path: str, is_data: bool) -> Json:
        """Where something need not be data, `like=` supplies what cannot be stored."""
        if type(value) in JSON_VALUES:
            return value
        if id(value) in self.numbered:
            return {"type": "again", "number": self.numbered[id(value)][0]}
        if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
            state = value.bit_generator.state
            return {"type": "generator", "state": state, "number": self.number(value)}
        if tree.is_leaf(value):
            return self.writer.add(path, value)
        if (children := _stored_children(value)) is not None:
            return self.describe_branch(value, children, path, is_data)
        if callable(value) or isinstance(value, Network | np.dtype) or not is_data:
            return ABSENT
        raise TypeError(f"save: {path or 'the value'} is a {type(value).__name__}, not data.")

    def describe_branch(self, value: Tree, children: Children, path: str, is_data: bool) -> Json:
        if any(type(key) not in (str, int, Attribute) for key in children):
            if not (is_data or tree.reaches_tensor(value, tree.LEAVES)):
                return ABSENT
            raise TypeError(f"save: the keys of {path or 'a dict'} must be strings or integers.")
        kind, form = type(value), form_of_branch(type(value))
        name = kind.__name__ if CLASSES.get(kind.__name__) is kind else f"user:{kind.__name__}"
        node: dict[str, Json] = {"type": "branch", "class": name}
        if form.is_mutable:
            node["number"] = self.number(value)
        node["keys"] = [[key.name] if type(key) is Attribute else key for key in children]
        node["items"] = [
            ABSENT
            if self.is_left_out(value, key, child)
            else self.describe(child, tree.inside(path, key), is_data and _is_data(value, key))
            for key, child in children.items()
        ]
        return node

    def is_left_out(self, owner: object, key: Hashable, child: object) -> bool:
        if isinstance(owner, nn.Optimizer) and key == "model":
            # A copy of its model would come back as a stranger that the optimizer trains instead.
            return bool(_parameters(child) - self.parameters)
        is_captured = isinstance(owner, FunctionType) and type(child) not in JSON_VALUES
        return is_captured and not tree.reaches_tensor(child, tree.LEAVES)


def _is_data(owner: object, key: Hashable) -> bool:
    """Whether a child is what a container is for, and not some object's equipment."""
    form = form_of_branch(type(owner))
    is_extra = type(key) is Attribute or (form.fields and key not in [f.name for f in form.fields])
    return form.is_container and not is_extra


def load(path: PathLike, like: Tree = NO_TEMPLATE) -> Tree:
    """Read what `save` wrote. `like` is a tree of the same shape, and is not changed.

    It supplies what a file cannot hold: your own classes, functions such as a schedule, and the
    model of an optimizer that was saved without it.
    """
    reader = Reader(path, "tree")
    with reader.blaming_the_file():
        first = _Builder(reader)
        result = first.rebuild(reader.content, like, "the file")
        if not first.supplied:
            return result
        # What `like` supplies must use the loaded parameters, and only now are all of them known.
        return _Builder(reader, first.loaded).rebuild(reader.content, like, "the file")


def _is_history(like: object) -> bool:
    """Whether a template is a number or a list of them, whose type or length a run may change."""
    items = like if type(like) is list else [like]
    return all(isinstance(each, int | float | np.generic) for each in items)


class _Builder:
    def __init__(self, reader: Reader, loaded: dict[int, Parameter] | None = None) -> None:
        self.reader, self.is_final = reader, loaded is not None
        self.loaded = loaded or {}  # by the id of the template's parameter
        self.numbered: dict[int, object] = {}
        self.copies: dict[int, object] = {}  # by the id of the template's branch
        self.supplied = False  # whether a part of the template that has parameters was taken

    def rebuild(self, node: Json, like: Tree, path: str) -> Tree:
        kind = node["type"] if isinstance(node, dict) else None
        if kind == "array" and type(like) is np.float64:  # as 0.1.0 stored it
            return self.reader.tensor(node)[()]
        if _is_history(like) and (kind == "branch") == isinstance(like, list):
            like = like if kind == "absent" else NO_TEMPLATE
        has_template = like is not NO_TEMPLATE
        if kind in TENSORS:
            return self.tensor(node, like, path)
        if kind == "branch":
            return self.branch(node, like, path)
        if kind == "again":
            return self.numbered[node["number"]]
        if kind == "generator":
            rng = self.numbered[node.get("number")] = np.random.default_rng()
            rng.bit_generator.state = node["state"]
            return rng
        if kind == "absent":
            if not has_template:
                raise ValueError(f"{path} is not stored in a file. Pass like= to supply it.")
            return self.taken(like, path)
        if kind is not None or (has_template and tree.flatten(like)[0]):
            raise ValueError(f"{path} is {node!r}, which fits neither the format nor like=.")
        is_schedule = callable(like) and type(node) in (int, float)
        return like if is_schedule else node

    def tensor(self, node: Json, like: object, path: str) -> LoDTensor | Array:
        value = self.reader.tensor(node)
        if like is not NO_TEMPLATE and not tree.is_leaf(like):
            raise ValueError(f"{path} is a tensor, but in like= it is {like!r}.")
        if isinstance(like, Parameter):
            if value.shape != like.shape:
                raise ValueError(f"{path} has shape {value.shape}, but in like= {like.shape}.")
            if not as_tensor(value).is_parameter:
                value = self.reader.tensor(node | {"type": "parameter"})
            self.loaded[id(like)] = cast(Parameter, value)
        return value

    def branch(self, node: Json, like: Tree, path: str) -> Tree:
        keys = [Attribute(key[0]) if type(key) is list else key for key in node["keys"]]
        items = dict(zip(keys, node["items"], strict=True))
        if like is NO_TEMPLATE:
            if node["class"] not in CLASSES:
                raise ValueError(
                    f"{path} is of your class {node['class']}. Pass like= an instance."
                )
            kind: Kind = CLASSES[node["class"]]
            templates = {}
        else:
            kind, templates = tree.kind_of(like), self.templates(like, items, path)
        form = form_of_branch(kind)
        result = form.empty(kind)
        if form.is_mutable:
            self.numbered[node.get("number")] = self.copies[id(like)] = result
        is_optimizer = isinstance(result, nn.Optimizer)
        children = {}
        for key in templates | items:
            item, template = items.get(key, ABSENT), templates.get(key, NO_TEMPLATE)
            if is_optimizer and key == "model" and item == ABSENT and template is not NO_TEMPLATE:
                children[key] = self.taken(template, None)
            elif is_optimizer and key == "lr" and item == ABSENT and callable(template):
                children[key] = template  # it may name the model, as for its width
            else:
                children[key] = self.rebuild(item, template, f"{path}: {key}")
        if is_optimizer and self.reader.version == 1:
            children |= _state_since_version_1(children)
        return form.fill(result, children)

    def templates(self, like: object, items: dict[Hashable, Json], path: str) -> Children:
        held = tree.children_of(like)
        templates = dict(held or {})
        lacking, extra = items.keys() - templates.keys(), templates.keys() - items.keys()
        # An instance may have a value of its own where another has its class's.
        lacking = {key for key in lacking if not _has_default(type(like), key)}
        if self.reader.version == 1 and held is not None:
            if isinstance(like, nn.Optimizer):
                del templates["counts"], templates["frozen"]
            own = vars(like) if isinstance(like, tree.Node | SimpleNamespace) else {}
            extra = {key for key in extra & templates.keys() if key in own or _is_stored(like, key)}
        for key in [key for key in extra if _has_default(type(like), key)]:
            extra.remove(key)
            del templates[key]
        if held is None or lacking or extra:
            raise ValueError(
                f"{path} holds {_names(items)}, but in like= it holds {_names(held or {})}."
            )
        return templates

    def taken(self, like: Tree, path: str | None) -> Tree:
        """A part of the template, with the loaded parameters, and given a path no others."""
        reached = list(hidden.parameters([like]))
        self.supplied |= bool(reached)
        if not (self.is_final and reached):
            return like
        replaced = [each for each in reached if id(each) in self.loaded]
        result = self.rebound(like) if replaced else like
        left = {id(each) for each in hidden.parameters([result])}
        if left & self.loaded.keys() or (path and left & set(map(id, reached))):
            raise ValueError(
                f"{path or 'the model'} is not stored in the file, and in like= it uses parameters "
                "that the loaded ones cannot replace. Save the model again if it is from 0.1.0, "
                "and let its functions reach parameters through arguments or closures, not globals."
            )
        return result

    def rebound(self, like: object) -> object:
        if isinstance(like, LoDTensor):
            return self.loaded.get(id(like), like)
        if id(like) in self.copies or not tree.reaches_tensor(like):
            return self.copies.get(id(like), like)
        form = form_of_branch(kind := tree.kind_of(like))
        result = form.empty(kind)
        if form.is_mutable:
            self.copies[id(like)] = result
        return form.fill(result, {key: self.rebound(x) for key, x in form.read(like).items()})


def _names(children: Children) -> list[Hashable]:
    return [key.name if type(key) is Attribute else key for key in children]


def _has_default(kind: type, key: Hashable) -> bool:
    is_name = type(key) is Attribute or not issubclass(kind, dict | list | tuple)
    return is_name and not is_ours(kind) and type(getattr(kind, str(key), kind)) in JSON_VALUES


def _is_stored(like: object, key: Hashable) -> bool:
    """Whether format 1 has a container's child. It left slots and further attributes out."""
    return _is_data(like, key) and not isinstance(like, tree.Node)


def _state_since_version_1(optimizer: Children) -> Children:
    """Format 1 has one count for all parameters, and no moments for the frozen ones."""
    leaves, structure = tree.flatten(optimizer["model"])
    named = dict(zip(tree.paths(structure), leaves, strict=True))
    trained = {id(named.get(name)) for name in optimizer["moments"]}
    return {
        "frozen": tuple(name for name, leaf in named.items() if id(leaf) not in trained),
        "counts": {name: np.array(optimizer["steps"]) for name in optimizer["moments"]},
    }
