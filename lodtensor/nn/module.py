"""Module: a tree of parameters with a `__call__`."""

import operator
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Self, SupportsIndex, cast

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.core import hidden, tree
from lodtensor.core.forms import Tree, form_of_branch
from lodtensor.core.parameter import Parameter, is_concrete
from lodtensor.core.quantized import Quantized
from lodtensor.core.tensor import LoDTensor, as_array, as_tensor
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.interrupts import uninterrupted

Seed = int | np.random.Generator | None  # of first weights
Generator = np.random.Generator | None  # for the draws of one call


class Module(tree.Node):
    """Set parameters and other modules as attributes in `__init__`, and define `__call__`.

    The gradient of a module is a module of the same class that holds gradients.
    """

    def _tensors(self) -> dict[str, Tree]:
        named = named_leaves(*tree.flatten(self), type(self).__name__).items()
        return {name: leaf for name, leaf in named if not isinstance(leaf, np.random.Generator)}

    def parameters(self) -> dict[str, Parameter]:
        """The parameters by dotted name, those of inner modules included."""
        return {name: leaf for name, leaf in self._tensors().items() if isinstance(leaf, Parameter)}

    def state_dict(self) -> dict[str, Array]:
        """A NumPy copy of every tensor, by dotted name."""
        return {name: np.array(as_tensor(x).to("cpu")) for name, x in self._tensors().items()}

    def to(self, device: str) -> Self:
        """Move every tensor to "cpu" or "cuda", in place, and return the module."""
        for each in self._tensors().values():  # it raises if a parameter would be left behind
            if isinstance(each, Quantized):
                each.to(device)  # it refuses a GPU, before anything has moved
        return cast(Self, _moved(self, device, {}))

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        """Copy values into every tensor. If anything does not fit, nothing changes."""
        own, who = self._tensors(), type(self).__name__
        given = {id(own[name]) for name in own.keys() & state.keys()}
        own = {name: x for name, x in own.items() if name in state or id(x) not in given}
        missing, unknown = own.keys() - state.keys(), state.keys() - own.keys()
        if missing or unknown:
            problems = {"is missing": missing, "has unknown keys": unknown}
            found = " and ".join(
                f"{text} {sorted(keys)}" for text, keys in problems.items() if keys
            )
            raise ValueError(f"{who}: the state dict {found}.")
        values = {name: weights_of(state[name]) for name in own}
        for name, target in own.items():
            if type(target) is np.ndarray and not target.flags.writeable:
                raise ValueError(f"{who}: {name} is a read-only array, so nothing can load it.")
            if values[name].shape != target.shape:
                raise ValueError(
                    f"{who}: {name} has shape {values[name].shape} in the state dict, but must "
                    f"be {target.shape}."
                )
            values[name] = values[name].astype(target.dtype, casting="same_kind", copy=False)
        with uninterrupted():
            for name, target in own.items():
                if is_concrete(target):
                    target.assign(values[name])
                else:
                    data = as_tensor(target).data
                    data[...] = arrays.beside(data, values[name])

    def __getstate__(self) -> object:
        form = form_of_branch(type(self))
        slots = {name: value for name, value in form.read(self).items() if name in form.slots}
        return (vars(self), slots) if slots else vars(self)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if not isinstance(value, LoDTensor | np.ndarray | type(None))
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def named_leaves(leaves: list[Tree], structure: tree.Structure, who: str) -> dict[str, Tree]:
    """A model's leaves by dotted name. It raises if that would leave a parameter out."""
    hidden.require_none(structure, leaves, who)
    names = tree.paths(structure)
    if len(set(names)) != len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"{who}: two tensors have the one dotted name {twice}. Rename a key.")
    return dict(zip(names, leaves, strict=True))


def chosen_leaves(named: Mapping[str, object], frozen: object) -> set[int]:
    """The ids of the leaves that `frozen` holds or names."""
    is_listing = type(frozen) in (list, tuple) or isinstance(frozen, Set | Iterator)
    parts = list(cast(Iterable[object], frozen)) if is_listing else [frozen]
    spared, outline = tree.flatten(parts)
    others = list(tree.fixed_parts(outline))
    spared += hidden.parameters(others)
    # A string inside a module is one of its settings, not a name.
    names = [each for each in (parts if spared else others) if isinstance(each, str)]
    found = {id(each) for each in spared + [named.get(name) for name in names]}
    if found - set(map(id, named.values())) or frozen is True:
        raise ValueError(
            "frozen must hold parameters or modules of the model, or its parameters' full names "
            f"as in {reprlib.repr(list(named))}, not {parts!r}."
        )
    return found


def _moved(value: Tree, device: str, seen: dict[int, object]) -> Tree:
    """Parameters and modules stay the objects that they are, since others may hold them too."""
    if is_concrete(value):
        if (moved := value.to(device)) is not value:
            value.adopt(cast(Array, moved.data.base))
        return value
    if isinstance(value, LoDTensor):
        return value.to(device)
    if isinstance(value, np.ndarray) or arrays.on_gpu(value):
        is_counter = not value.ndim and value.dtype.kind != "f"  # which only the host reads
        return value if is_counter else arrays.to_device(value, device)
    children = tree.branches(value)
    if children is None or id(value) in seen:
        return value
    seen[id(value)] = value
    changed = {key: _moved(child, device, seen) for key, child in children.items()}
    del seen[id(value)]
    if all(changed[key] is child for key, child in children.items()):
        return value
    if isinstance(value, tree.Node) and not isinstance(value, dict | list | tuple):
        for name, child in changed.items():
            setattr(value, name, child)
        return value
    return tree.build(tree.kind_of(value), changed)


def weights_of(value: Tree) -> Array:
    """A NumPy array from any library. Floats that NumPy lacks, such as bfloat16, become float32."""
    is_narrow = any(name in str(getattr(value, "dtype", "")) for name in ("bfloat16", "float8"))
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        value = value.float() if is_narrow else value
    elif is_narrow:
        value = np.asarray(value).astype(np.float32)
    return arrays.to_host(as_array(value))


def with_width(x: LoDTensor, width: int) -> LoDTensor:
    """Empty lists have none."""
    is_void = x.levels and x.trace is None and not x.row_shape and not x.data.size
    return LoDTensor(x.data.reshape(0, width), x.lod) if is_void else x


def require_size(name: str, size: int, least: int = 1) -> int:
    if not isinstance(size, SupportsIndex):
        raise TypeError(f"{name} must be one integer, not {size!r}.")
    if isinstance(size, bool) or operator.index(size) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {size!r}.")
    return int(size)


def require_dtype(dtype: DTypeLike) -> np.dtype:
    if dtype is None or np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, not {dtype}.")
    return np.dtype(dtype)


def uniform(
    rng: np.random.Generator, shape: tuple[int, ...], fan: float, dtype: DTypeLike
) -> Parameter:
    """PyTorch's default for weights: uniform within 1 / sqrt(fan)."""
    return Parameter.owning(
        rng.uniform(-(fan**-0.5), fan**-0.5, shape).astype(require_dtype(dtype))
    )
