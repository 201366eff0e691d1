"""Handing activations to PyTorch, whose saved-tensor hooks may move, pack or drop them."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import torch

from lodtensor.core.lod import LoD
from lodtensor.core.scope import Scope
from lodtensor.core.tensor import LoDTensor, Opaque, wrap
from lodtensor.interop.torch.data import array_of, tensor_of
from lodtensor.jit import arrays

T = TypeVar("T")
V = TypeVar("V")


class Slot(NamedTuple):
    """Stands for a tensor whose rows are among PyTorch's saved tensors."""

    at: int
    lod: LoD


def hooks_are_set() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class Replacing(Generic[T]):
    """Copies lists with each `kind` replaced, also in the scopes of an unfused loop."""

    def __init__(self, kind: type[T], by: Callable[[T], object]) -> None:
        self.kind, self.by = kind, by
        self.done: dict[int, object] = {}

    def __call__(self, value: V) -> V:
        if id(value) not in self.done:
            self.done[id(value)] = self.rebuilt(value)
        return cast(V, self.done[id(value)])

    def rebuilt(self, value: object) -> object:
        if type(value) is self.kind:
            return self.by(value)
        if isinstance(value, Opaque):
            return Opaque(self(value.value))
        if isinstance(value, Scope):
            return Scope({name: self(x) for name, x in value.variables.items()}, self(value.parent))
        return type(value)(map(self, value)) if isinstance(value, list) else value


def hollowed(values: list[list[LoDTensor]]) -> tuple[object, list[torch.Tensor]]:
    """The arguments of a call and what it found, without their rows, and those rows."""
    saved: list[torch.Tensor] = []
    # Under hooks, PyTorch lets the originals change, or frees them.
    borrowed = {arrays.memory_of(x.data) for x in values[0]}

    def save(x: LoDTensor) -> Slot:
        is_borrowed = arrays.memory_of(x.data) in borrowed
        saved.append(tensor_of(x.data.copy() if is_borrowed else x.data))
        return Slot(len(saved) - 1, x.lod)

    return Replacing(LoDTensor, save)(values), saved


def refilled(hollow: V, saved: Sequence[torch.Tensor]) -> V:
    return Replacing(Slot, lambda slot: wrap(array_of(saved[slot.at]), slot.lod))(hollow)
