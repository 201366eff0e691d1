"""The one road of a call: find its trace or make it, and run that as one op.

Cells, layers, loaded models and `compile` all come here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from lodtensor.compiler.entries import MISS, entry_for
from lodtensor.compiler.specialisation import Specialisation, general_outline
from lodtensor.compiler.traces import Kept, Traces
from lodtensor.core import tree
from lodtensor.core.gradients import HandOverOp
from lodtensor.core.op import as_operands, open_tapes, recorder
from lodtensor.core.tape import Watched
from lodtensor.core.tensor import LoDTensor

MOST_ENTRIES, MOST_OWNERS = 4, 1024
Entries = tuple[Callable[..., object], ...]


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

    def __call__(self, function: Callable[..., Any], *arguments: object) -> Any:
        """`function(*arguments)`. The function and the number of arguments never change."""
        for entry in self.by_owner.get(id(arguments[0]), self.latest):
            if (result := entry(*arguments)) is not MISS:
                self.traces.misses = 0
                return result
        if recorder.get() or (found := self.find(function, arguments)) is None:
            return function(*arguments)  # it becomes part of an outer trace
        traced, structure, inputs, kept = found
        results = tree.unflatten(traced.output, traced.op(*inputs))
        if kept and not open_tapes and all(x.trace is None and x.device == "cpu" for x in inputs):
            traced.entry = traced.entry or entry_for(kept, structure, inputs)
            self.prefer(traced.entry, arguments[0])
        return results

    def prefer(self, entry: Callable[..., object], owner: object) -> None:
        entries = self.by_owner.get(id(owner), self.latest)
        self.latest = entry, *[each for each in entries if each is not entry][: MOST_ENTRIES - 1]
        if isinstance(owner, tree.Node):
            if len(self.by_owner) >= MOST_OWNERS:
                self.by_owner.clear()
            self.by_owner[id(owner)] = self.latest

    def find(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Found | None:
        """None if the function has to run as it is."""
        leaves, structure = tree.flatten(arguments)
        values = as_operands(leaves)
        if any(map(_is_recorded, values)):
            return None
        tracing = functools.partial(self.kind, function, structure, values)
        details = general_outline(values)
        traced, captured, kept = self.traces.get(structure, details, tracing, values)
        if any(map(_is_recorded, captured)) or _misses_a_gradient(traced, values, captured):
            return None
        return Found(traced, structure, values + captured, kept)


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
