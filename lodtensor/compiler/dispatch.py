"""The one road of a call: find its trace or make it, and run that as one op.

Cells, layers, loaded models and `compile` all come here.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from lodtensor.compiler.entries import MISS, entry_for
from lodtensor.compiler.origins import is_ours
from lodtensor.compiler.specialisation import Specialisation, general_outline
from lodtensor.compiler.traces import MOST_MISSES, Kept, Traces
from lodtensor.core import tree
from lodtensor.core.active import open_tapes, recorder
from lodtensor.core.forms import Tree
from lodtensor.core.gradients import HandOverOp
from lodtensor.core.operands import as_operands
from lodtensor.core.slow import warn_slow
from lodtensor.core.tape import Watched
from lodtensor.core.tensor import LoDTensor

MOST_ENTRIES, MOST_OWNERS = 4, 1024
T = TypeVar("T")
Entries = tuple[Callable[..., Tree], ...]


class Found(NamedTuple):
    """The trace for a call, with its inputs: the leaves of the arguments, then what it captured."""

    traced: Specialisation
    structure: tree.Branch
    inputs: list[LoDTensor]
    kept: Kept[Specialisation] | None


class Dispatcher:
    """`reader` is the function whose closure and globals the traces depend on."""

    def __init__(
        self,
        reader: Callable[..., object],
        warns: bool = True,
        kind: type[Specialisation] = Specialisation,
    ) -> None:
        self.kind = kind
        self.traces: Traces[Specialisation] = Traces(reader, warns=warns)
        # The entries that served last, and those of each module that came as the first argument.
        self.latest: Entries = ()
        self.by_owner: dict[int, Entries] = {}
        # For a user's subclass of a layer: its traces since one was last used again, by outline.
        self.unused: dict[type, Counter[Hashable]] = {}
        self.warned: set[type] = set()

    def __call__(self, function: Callable[..., T], *arguments: object) -> T:
        """`function(*arguments)`. The function and the number of arguments never change."""
        result: T
        for entry in self.by_owner.get(id(arguments[0]), self.latest):
            if (result := entry(*arguments)) is not MISS:
                self.traces.misses = 0
                if self.unused:
                    self.unused.pop(type(arguments[0]), None)
                return result
        if recorder.get() or (found := self.find(function, arguments)) is None:
            return function(*arguments)  # it becomes part of an outer trace
        traced, structure, inputs, kept = found
        result = tree.unflatten(traced.output, traced.op(*inputs))
        if kept and not open_tapes and all(x.trace is None for x in inputs):
            executable = traced.op.optimised.executable.beside(inputs)
            if executable not in traced.entries:
                traced.entries[executable] = entry_for(kept, structure, inputs)
            self.prefer(traced.entries[executable], arguments[0])
        return result

    def prefer(self, entry: Callable[..., object], owner: object) -> None:
        entries = self.by_owner.get(id(owner), self.latest)
        self.latest = entry, *[each for each in entries if each is not entry][: MOST_ENTRIES - 1]
        if isinstance(owner, tree.Node):
            if len(self.by_owner) >= MOST_OWNERS:
                self.by_owner.clear()
            self.by_owner[id(owner)] = self.latest

    def find(self, function: Callable[..., object], arguments: tuple[object, ...]) -> Found | None:
        """None if the function has to run as it is."""
        leaves, structure = tree.flatten(arguments)
        assert isinstance(structure, tuple)
        values = as_operands(leaves)
        if any(map(_is_recorded, values)):
            return None
        tracing = functools.partial(self.kind, function, structure, values)
        details = general_outline(values)
        traced, captured, kept = self.traces.get(structure, details, tracing, values)
        if isinstance(arguments[0], tree.Node):
            self.count_trace(type(arguments[0]), details)
        if any(map(_is_recorded, captured)) or _misses_a_gradient(traced, values, captured):
            return None
        return Found(traced, structure, values + captured, kept)

    def count_trace(self, owner: type, details: Hashable) -> None:
        """One function of ours serves all layers, so its `Traces` cannot tell whose fault it is."""
        if not self.traces.misses or is_ours(owner) or not is_ours(self.traces.function):
            self.unused.pop(owner, None)
            return
        counts = self.unused.setdefault(owner, Counter())
        counts[details] += 1
        if counts[details] == MOST_MISSES and owner not in self.warned:
            self.warned.add(owner)
            warn_slow(
                f"{owner.__name__} is traced on every call, as an attribute of it, or a variable "
                "that its methods use, keeps changing. Keep that in a module around the layer."
            )


def _is_recorded(value: LoDTensor) -> bool:
    while isinstance(value, Watched):
        value = value.value
    return value.trace is not None


def _misses_a_gradient(
    traced: Specialisation, given: list[LoDTensor], captured: list[LoDTensor]
) -> bool:
    """Whether it takes a gradient of a parameter that it also reaches as another variable."""
    is_shared = bool(captured) and not set(captured).isdisjoint(given)
    return is_shared and any(isinstance(op, HandOverOp) for op in traced.program.ops)
