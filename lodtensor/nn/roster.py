"""Which parameters an optimizer trains, as its model gains, loses and replaces them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lodtensor.core import hidden, tree
from lodtensor.core.parameter import Parameter, is_concrete
from lodtensor.core.sparse import SparseRows
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.nn.buckets import Bucket, Trained, bucketed
from lodtensor.nn.module import named_leaves

if TYPE_CHECKING:
    from lodtensor.nn.optimizers import Optimizer


class Roster:
    """The trained leaves of a model. Making one brings the optimizer's state in line with them.

    State follows its parameter, and a new parameter starts afresh. If the optimizer was loaded or
    given another model, state goes by name.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        leaves: list[tree.Leaf],
        structure: tree.Structure,
        last: Roster | None,
        moments: int | None = None,
    ) -> None:
        self.model, self.leaves, self.structure = optimizer.model, leaves, structure
        named = named_leaves(leaves, structure, type(optimizer).__name__)
        self.names = list(named)
        if last is None or last.model is not self.model:
            last = self
        old_names: dict[int, list[str]] = {}
        for name, leaf in zip(last.names, last.leaves, strict=True):
            old_names.setdefault(id(leaf), []).append(name)
        # What takes the place of a frozen parameter is frozen, unless that one has only moved.
        was_frozen = set(optimizer.frozen)
        vacated = was_frozen.difference(*[old_names.get(id(leaf), ()) for leaf in leaves])
        frozen = {
            id(leaf)
            for name, leaf in named.items()
            if was_frozen.intersection(old_names.get(id(leaf), vacated & {name}))
        }
        if moments is None:
            moments = len(next(iter(optimizer.moments.values())))
        trained: dict[int, Trained] = {}
        for at, (name, leaf) in enumerate(named.items()):
            if id(leaf) in trained:
                trained[id(leaf)].places.append(at)
            elif id(leaf) not in frozen and _is_trained(name, leaf):
                known = [each for each in old_names.get(id(leaf), ()) if each in optimizer.moments]
                state = _state(optimizer, known[0], leaf) if known else _new_state(leaf, moments)
                trained[id(leaf)] = Trained(leaf, name, [at], *state)
        if not trained:
            raise ValueError("The model has no parameters to train.")
        self.trained = list(trained.values())
        self.frozen = tuple(name for name, leaf in named.items() if id(leaf) in frozen)
        vars(optimizer)["frozen"] = self.frozen
        self._publish(optimizer)
        self._kinds: list[type] = []
        self._buckets: list[Bucket] = []

    def _publish(self, optimizer: Optimizer) -> None:
        optimizer.moments = {each.name: each.moments for each in self.trained}
        optimizer.counts = {each.name: each.updates[0] for each in self.trained}
        self._state = _arrays_of(optimizer)

    def holds(
        self, optimizer: Optimizer, leaves: list[tree.Leaf], structure: tree.Structure
    ) -> bool:
        state = _arrays_of(optimizer)
        return (
            optimizer.model is self.model
            and optimizer.frozen == self.frozen
            and structure == self.structure
            and len(state) == len(self._state)
            and all(map(operator.is_, leaves + state, self.leaves + self._state))
        )

    def buckets(
        self, optimizer: Optimizer, gradients: Sequence[LoDTensor | None], may_share: bool
    ) -> list[Bucket]:
        """For the parameters that have a gradient. A sparse one has a bucket to itself."""
        kinds: list[type] = list(map(type, gradients))
        if kinds != self._kinds or not all(map(Bucket.holds, self._buckets)):
            self._kinds = []
            self._buckets = bucketed(
                (at, each, may_share and not isinstance(gradients[at], SparseRows))
                for at, each in enumerate(self.trained)
                if gradients[at] is not None
            )
            self._publish(optimizer)
            self._kinds = kinds
        return self._buckets


def _arrays_of(optimizer: Optimizer) -> list[Array]:
    return [*itertools.chain.from_iterable(optimizer.moments.values()), *optimizer.counts.values()]


def _is_trained(name: str, leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    kind = getattr(dtype, "kind", "f") if dtype is not None else "i"
    if kind != "f" and not (kind == "O" and list(hidden.parameters([leaf]))):
        return False
    if not is_concrete(leaf):
        raise TypeError(
            f"{name or 'The model'} is a plain array, which an optimizer cannot update. "
            "Wrap it in lt.parameter, or list it in frozen=."
        )
    if leaf.is_quantized:
        raise TypeError(
            f"{name or 'The model'} is quantised, so an optimizer cannot update it. Train the "
            "float32 model, or keep the quantised part out of the optimizer's."
        )
    if leaf.dtype.char not in "fd":
        raise TypeError(
            f"{name or 'The model'} is {leaf.dtype}, but an optimizer needs float32 or "
            "float64. Convert it, or list it in frozen=."
        )
    return True


def _new_state(parameter: Parameter, moments: int) -> tuple[list[Array], list[Array]]:
    data = parameter.data
    return [arrays.zeros(data, data.shape) for _ in range(moments)], [np.zeros((), np.int64)]


def _state(
    optimizer: Optimizer, name: str, parameter: Parameter
) -> tuple[list[Array], list[Array]]:
    moments = optimizer.moments[name]
    if found := [each.shape for each in moments if each.shape != parameter.shape]:
        raise ValueError(
            f"{name} has shape {parameter.shape}, but the optimizer's state for it has "
            f"{found[0]}. Make a new optimizer for this model."
        )
    fitted = [each.astype(parameter.dtype, order="C", copy=False) for each in moments]
    return fitted, [optimizer.counts[name]]
