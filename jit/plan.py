"""A fused loop as data: its buffers, products and stages. Each device runs this description.

The loop visits the rows of each sequence in turn. Instructions in `ahead` do not depend on the
state, so they run for a window of steps at once; those in `step` then run one step at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from lodtensor.jit.arrays import Array


class Place(IntEnum):
    """What picks the row of a buffer that belongs to one step of one sequence."""

    SHARED = 0  # nothing: there is one row for all
    SLOT = 1  # the slot that the sequence occupies while it runs
    PREVIOUS = 2  # the copy of a memory that this step reads
    NEXT = 3  # the copy that it writes
    WINDOW = 4  # the position in the window
    ROW = 5  # the row of the LoD
    SEQUENCE = 6  # the number of the sequence
    SOURCE = 7  # the first row of the sequence's own part of a ragged context


@dataclass(eq=False)
class Buffer:
    """One of the loop's operands, by position, or with no operand a scratch area.

    A ragged buffer has `width` values for each position of the sequence's source.
    """

    width: int
    place: Place
    operand: int | None = None
    ragged: bool = False

    @property
    def view(self) -> View:
        return View(self, self.place, 0, self.width)


@dataclass(frozen=True)
class View:
    """Some adjacent columns of a buffer."""

    buffer: Buffer
    place: Place
    offset: int
    width: int

    def columns(self, offset: int, width: int) -> View:
        return replace(self, offset=self.offset + offset, width=width)


@dataclass
class Product:
    """out = start + x @ weights, summed in depth order. The weights are a packed operand."""

    out: View
    x: View
    weights: View
    start: View | None

    @property
    def views(self) -> list[View]:
        return [self.out, self.x, self.weights, *([self.start] if self.start else [])]


class Load(NamedTuple):
    view: View


class Compute(NamedTuple):
    """A function of `jit.math`, on the values of earlier statements."""

    function: str
    arguments: tuple[int, ...]


class Neutral(NamedTuple):
    """The value that `combine` ignores: zero for "add"."""

    combine: str


class Length(NamedTuple):
    """The number of positions in the source."""


class Store(NamedTuple):
    """Write a value, or `combine` it with what is there."""

    view: View
    value: int
    combine: str | None = None


class Fold(NamedTuple):
    """Combine a value over the innermost extent of the loop, and write the one result."""

    view: View
    value: int
    combine: str


Statement = Load | Compute | Neutral | Length | Store | Fold


@dataclass
class Loop:
    """Statements for each column, and if `ragged` for each position of the source.

    A statement's value is named by its index. Views of width 1 are broadcast.
    """

    width: int
    ragged: bool
    statements: list[Statement] = field(default_factory=list)


@dataclass
class Stage:
    """Loops that run one after another on each row."""

    loops: list[Loop]

    @property
    def views(self) -> list[View]:
        statements = [each for loop in self.loops for each in loop.statements]
        return list(dict.fromkeys(s.view for s in statements if isinstance(s, Load | Store | Fold)))


class Memory(NamedTuple):
    """A buffer carried from step to step, and the operands that it starts from and ends in."""

    buffer: Buffer
    boot: int
    final: int


@dataclass(eq=False)
class Plan:
    dtype: np.dtype[Any]
    ahead: list[Product | Stage]
    step: list[Product | Stage]
    memories: list[Memory]


class Walk(NamedTuple):
    """Where the steps of each sequence lie among the rows.

    With no `offsets`, all `batch` sequences have `steps` steps, and lie one after another or,
    if `time_major`, interleaved.
    """

    batch: int
    steps: int = 1
    offsets: Array | None = None
    time_major: bool = False
