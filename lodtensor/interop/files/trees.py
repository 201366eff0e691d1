"""`save` and `load`: trees of tensors, layers and optimizers."""

from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import numpy as np

from lodtensor import nn
from lodtensor.compiler.survey import Immutable
from lodtensor.core import tree
from lodtensor.core.tensor import as_tensor
from lodtensor.interop.files.container import PathLike, Reader, Writer

JSON_VALUES = (type(None), bool, int, float, str)
TENSORS = ("array", "tensor", "parameter")
# The only classes that a file can make by itself.
CLASSES: dict[str, type] = {
    **{kind.__name__: kind for kind in (tuple, list, dict, OrderedDict, SimpleNamespace)},
    **{name: k for name, k in vars(nn).items() if isinstance(k, type) and issubclass(k, nn.Module)},
}
NO_TEMPLATE = object()


def save(path: PathLike, values: Any) -> None:
    """Write a tree of tensors, layers, optimizers, generators, numbers and strings, atomically."""
    writer = Writer()
    writer.write(path, "tree", _Describer(writer, values).describe(values, ""))


def _parameters(value: Any) -> set[Any]:
    """The parameters of a tree, except those that only an optimizer refers to."""
    if tree.is_leaf(value):
        return {value} if getattr(value, "is_parameter", False) else set()
    children = None if isinstance(value, nn.Optimizer) else tree.branches(value)
    return set().union(*map(_parameters, (children or {}).values()))


class _Describer:
    def __init__(self, writer: Writer, root: Any) -> None:
        self.writer, self.parameters = writer, _parameters(root)

    def describe(self, value: Any, path: str) -> Any:
        if type(value) in JSON_VALUES:
            return value
        if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
            return {"type": "generator", "state": value.bit_generator.state}
        if tree.is_leaf(value):
            return self.writer.add(path, value)
        if (children := tree.branches(value)) is not None:
            return self.describe_branch(value, children, path)
        if callable(value) or isinstance(value, Immutable | np.dtype):
            return {"type": "absent"}
        raise TypeError(f"save: {path or 'the value'} is a {type(value).__name__}, not data.")

    def describe_branch(self, value: Any, children: dict[Any, Any], path: str) -> Any:
        if any(type(key) not in (str, int) for key in children):
            raise TypeError(f"save: the keys of {path or 'a dict'} must be strings or integers.")
        # A copy of its model would come back as a stranger that the optimizer trains instead.
        is_apart = isinstance(value, nn.Optimizer) and _parameters(value.model) - self.parameters
        items = [
            {"type": "absent"} if is_apart and key == "model"
            else self.describe(child, f"{path}.{key}" if path else str(key))
            for key, child in children.items()
        ]  # fmt: skip
        kind = type(value)
        name = kind.__name__ if CLASSES.get(kind.__name__) is kind else f"user:{kind.__name__}"
        return {"type": "branch", "class": name, "keys": list(children), "items": items}


def load(path: PathLike, like: Any = NO_TEMPLATE) -> Any:
    """Read what `save` wrote. `like` is a tree of the same shape, and is not changed.

    It supplies what a file cannot hold: your own classes, functions such as a schedule, and the
    model of an optimizer that was saved without it.
    """
    reader = Reader(path, "tree")
    with reader.blaming_the_file():
        return _rebuild(reader, reader.content, like, "the file")


def _is_history(like: Any) -> bool:
    """Whether a template is a number or a list of them, whose type or length a run may change."""
    items = like if type(like) is list else [like]
    return all(isinstance(each, int | float | np.generic) for each in items)


def _rebuild(reader: Reader, node: Any, like: Any, path: str) -> Any:
    kind = node["type"] if isinstance(node, dict) else None
    if _is_history(like) and (kind == "branch") == isinstance(like, list):
        like = like if kind == "absent" else NO_TEMPLATE
    has_template = like is not NO_TEMPLATE
    if kind in TENSORS:
        value = reader.tensor(node)
        if has_template and not tree.is_leaf(like):
            raise ValueError(f"{path} is a tensor, but in like= it is {like!r}.")
        if getattr(like, "is_parameter", False):
            if value.shape != like.shape:
                raise ValueError(f"{path} has shape {value.shape}, but in like= {like.shape}.")
            return value if as_tensor(value).is_parameter else type(like)(value)
        return value
    if kind == "branch":
        return _rebuild_branch(reader, node, like, path)
    if kind == "generator":
        rng = np.random.default_rng()
        rng.bit_generator.state = node["state"]
        return rng
    if kind == "absent" and not has_template:
        raise ValueError(f"{path} is not stored in a file. Pass like= to supply it.")
    if kind not in (None, "absent") or (kind is None and has_template and tree.flatten(like)[0]):
        raise ValueError(f"{path} is {node!r}, which fits neither the format nor like=.")
    return like if kind else node


def _rebuild_branch(reader: Reader, node: Any, like: Any, path: str) -> Any:
    keys, templates = node["keys"], {}
    if like is NO_TEMPLATE:
        if node["class"] not in CLASSES:
            raise ValueError(f"{path} is of your class {node['class']}. Pass like= an instance.")
        kind = CLASSES[node["class"]]
    else:
        kind, templates = type(like), tree.branches(like) or {}
        if tree.branches(like) is None or templates.keys() != set(keys):
            raise ValueError(f"{path} holds {keys}, but in like= it holds {list(templates)}.")
    children = {
        key: _rebuild(reader, item, templates.get(key, NO_TEMPLATE), f"{path}: {key}")
        for key, item in zip(keys, node["items"], strict=True)
    }
    return tree.build(kind, {key: children[key] for key in templates or children})
