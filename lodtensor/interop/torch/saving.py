"""Handing a tape's activations to PyTorch, whose saved-tensor hooks may move, pack or drop them."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import torch

from lodtensor.core.lod import LoD
from lodtensor.core.scope import Scope
from lodtensor.core.tape import Record
from lodtensor.core.tensor import LoDTensor, Opaque, wrap
from lodtensor.interop.torch.data import array_of, tensor_of

T = TypeVar("T")
V = TypeVar("V")


class Slot(NamedTuple):
    """Stands for a tensor whose rows are among PyTorch's saved tensors."""

    at: int
    lod: LoD


def hooks_are_set() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


class Replacing(Generic[T]):
    """Copies records with each `kind` replaced, also in the scopes of an unfused loop."""

    def __init__(self, kind: type[T], by: Callable[[T], object]) -> None:
        self.kind, self.by = kind, by
        self.done: dict[int, object] = {}

    def within(self, records: list[Record]) -> list[Record]:
        return [r._replace(inputs=list(map(self, r.inputs)), out=self(r.out)) for r in records]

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


def hollowed(records: list[Record]) -> tuple[list[Record], list[torch.Tensor]]:
    """The records without their rows, and those rows."""
    saved: list[torch.Tensor] = []

    def save(x: LoDTensor) -> Slot:
        saved.append(tensor_of(x.data))
        return Slot(len(saved) - 1, x.lod)

    return Replacing(LoDTensor, save).within(records), saved


def refilled(records: list[Record], saved: Sequence[torch.Tensor]) -> list[Record]:
    return Replacing(Slot, lambda slot: wrap(array_of(saved[slot.at]), slot.lod)).within(records)
