"""A program as data: buffers, views of them, and the instructions that fill them.

A plan has four kinds of work: a `Product` on the tile, a `Stage` of loop nests, the `Launch` of a
hand-written kernel, and a `Scan`, whose body is products and stages again. Sizes may be symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.sizes import Dim, Size

if TYPE_CHECKING:
    from lodtensor.jit.arrays import Array
    from lodtensor.jit.kernel import Kernel

DType: TypeAlias = np.dtype
Dims: TypeAlias = tuple[Dim, ...]
V = TypeVar("V")  # a `View`, or what a backend puts in its place

# The number of sequences that are running, which is the first axis of a value in a step.
LIVE = sizes.symbol("B")


class Place(IntEnum):
    """In a scan, what picks the row of a buffer that belongs to one step of one sequence."""

    WHOLE = 0  # nothing: the buffer is one array
    SLOT = 1  # the slot that the sequence occupies while it runs
    PREVIOUS = 2  # the copy of a state that this step reads
    NEXT = 3  # the copy that it writes
    WINDOW = 4  # the position in the window
    ROW = 5  # the row of the LoD
    SEQUENCE = 6  # the number of the sequence
    SOURCE = 7  # the first row of the sequence's own part of a ragged context
    LOCAL = 8  # outside a scan: the row among the few that a stage works on at a time


@dataclass(eq=False)
class Buffer:
    """An operand of a plan or a scan, by position, or else a temporary.

    `size` counts elements: all of them, or those of one row if it has a place.
    """

    dtype: DType
    size: Dim
    place: Place = Place.WHOLE
    operand: int | None = None
    source: int = 0  # which of a scan's sources cuts a buffer of that place
    is_rewritten: bool = False  # otherwise each element is written once
    # These two need no memory: every element is one number, or is its own index.
    number: float | Size | None = None
    counts: bool = False

    @property
    def is_virtual(self) -> bool:
        return self.counts or self.number is not None

    @property
    def is_temporary(self) -> bool:
        is_state = self.place in (Place.PREVIOUS, Place.NEXT)
        return self.operand is None and not (is_state or self.is_virtual)


class View(NamedTuple):
    """An array in a buffer. The offset and the strides count elements."""

    buffer: Buffer
    dtype: DType
    offset: Dim
    shape: Dims
    strides: Dims


Mover: TypeAlias = Callable[[View], View]


class Load(NamedTuple, Generic[V]):
    """An element of a view. To gather, `index` is a value that is added to its offset."""

    view: V
    index: int | None = None  # type: ignore[assignment]  # hides the method of tuples


class Compute(NamedTuple):
    """A function of `jit.typed`, on the values of earlier statements."""

    function: str
    arguments: tuple[int, ...]
    dtype: DType


class Store(NamedTuple, Generic[V]):
    """Write a value, or `combine` it with what is there."""

    view: V
    value: int
    combine: str | None = None


class Fold(NamedTuple, Generic[V]):
    """Combine a value over the reduced axes, along which the view has stride 0."""

    view: V
    value: int
    combine: str


class Require(NamedTuple):
    """Fail the run unless a value is true."""

    value: int


StatementOn: TypeAlias = Load[V] | Compute | Store[V] | Fold[V] | Require
Statement: TypeAlias = StatementOn[View]


def inputs_of(statement: StatementOn[V]) -> tuple[int, ...]:
    if isinstance(statement, Load):
        return () if statement.index is None else (statement.index,)
    return statement.arguments if isinstance(statement, Compute) else (statement.value,)


def _with_view(each: Statement, move: Callable[[View], V]) -> StatementOn[V]:
    if isinstance(each, Load):
        return Load(move(each.view), each.index)
    if isinstance(each, Store):
        return Store(move(each.view), each.value, each.combine)
    return Fold(move(each.view), each.value, each.combine) if isinstance(each, Fold) else each


@dataclass(eq=False)
class Nest:
    """Statements for each index of a shape, which all views have. A value is named by position."""

    shape: Dims
    statements: list[Statement]
    reduced: tuple[int, ...] = ()

    @property
    def reads(self) -> list[View]:
        return [each.view for each in self.statements if isinstance(each, Load)]

    @property
    def writes(self) -> list[View]:
        return [each.view for each in self.statements if isinstance(each, Store | Fold)]

    @property
    def row_axis(self) -> int:
        return min(set(range(len(self.shape))) - set(self.reduced))

    def statements_on(self, move: Callable[[View], V]) -> list[StatementOn[V]]:
        return [_with_view(each, move) for each in self.statements]

    def moved(self, move: Mover) -> Nest:
        return replace(self, statements=self.statements_on(move))


@dataclass(eq=False)
class Stage:
    """Nests with the same rows. It runs them all on a few rows, and then goes on to the next."""

    nests: list[Nest]

    @property
    def reads(self) -> list[View]:
        return [view for nest in self.nests for view in nest.reads]

    @property
    def writes(self) -> list[View]:
        return [view for nest in self.nests for view in nest.writes]

    @property
    def rows(self) -> Dim:
        return self.nests[0].shape[self.nests[0].row_axis]

    def moved(self, move: Mover) -> Stage:
        return Stage([nest.moved(move) for nest in self.nests])


@dataclass(eq=False)
class Product:
    """out = start + x @ weights, summed in depth order.

    The others are (batch, rows, columns), and `weights` has a packed matrix for each of the batch.
    In a scan, they are (live, columns), with one matrix for all.
    Weights that are packed as integers make it an int8 product.
    """

    out: View
    x: View
    weights: View
    start: View | None

    @property
    def is_int8(self) -> bool:
        return self.weights.dtype.kind == "i"

    @property
    def cost(self) -> Dim:
        """For one row, in multiply-adds of floats."""
        return self.x.shape[-1] * self.out.shape[-1] // (4 if self.is_int8 else 1)

    @property
    def reads(self) -> list[View]:
        return [self.x, self.weights, *([self.start] if self.start else [])]

    @property
    def writes(self) -> list[View]:
        return [self.out]

    def moved(self, move: Mover) -> Product:
        start = self.start and move(self.start)
        return Product(move(self.out), move(self.x), move(self.weights), start)


@dataclass(eq=False)
class Convolution(Product):
    """A product whose rows are windows, which overlap in memory.

    `out` and `start` are (*rows, groups, columns), x is (*rows, groups, *terms), and `weights` has
    a packed matrix for each group. `picks` is a table of indices into x's first axis, one for each
    index of the result's. In a scan, the first axis is the live sequences.
    """

    picks: View | None

    ROW_AXES = 4

    @property
    def reads(self) -> list[View]:
        return [*super().reads, *([self.picks] if self.picks else [])]

    def moved(self, move: Mover) -> Convolution:
        return Convolution(*(view and move(view) for view in vars(self).values()))


@dataclass(eq=False)
class Launch:
    """A kernel on `count` items. Its arrays are contiguous, and it writes those in `written`.

    A kernel that decides the steps of a `scan` itself gets its job's address as first argument.
    The job's scratch has a slot and a row of the window for each of the scan's batch.
    """

    kernel: Kernel
    count: Dim
    arguments: list[View | Dim | float]
    written: list[int]
    work: Dim
    scan: Scan | None = None

    @property
    def reads(self) -> list[View]:
        own = [each for each in self.arguments if isinstance(each, View)]
        return own + (self.scan.reads if self.scan else [])

    @property
    def writes(self) -> list[View]:
        own = [each for at in self.written if isinstance(each := self.arguments[at], View)]
        return own + (self.scan.writes if self.scan else [])

    def moved(self, move: Mover) -> Launch:
        arguments = [move(each) if isinstance(each, View) else each for each in self.arguments]
        return replace(self, arguments=arguments, scan=self.scan and self.scan.moved(move))


class Carry(NamedTuple):
    """A state that goes from step to step, and the operands that it starts from and ends in."""

    previous: Buffer
    next: Buffer
    boot: int
    final: int


@dataclass(eq=False)
class Body:
    """One step of a scan. Its first operands are its results, of these shapes, dtypes and places.

    `ahead` does not depend on the state, so it runs for a window of steps at once. `lengths` has a
    symbol for each source, which stands for the length of a sequence's own part of it.
    """

    ahead: list[Product | Stage]
    step: list[Product | Stage]
    carries: list[Carry]
    lengths: list[Size]
    results: list[tuple[tuple[int, ...], Buffer]]

    @property
    def parted(self) -> set[int]:
        """The operands of which a sequence reads or writes several rows, which must be adjacent."""
        cut = (each.operand for each in self.buffers if each.place is Place.SOURCE)
        return {at for at in cut if at is not None}

    @property
    def buffers(self) -> list[Buffer]:
        used = [view.buffer for each in (*self.ahead, *self.step) for view in views_of(each)]
        return list(dict.fromkeys([*used, *(b for c in self.carries for b in c[:2])]))


class Walk(NamedTuple):
    """Where the steps of each sequence lie among the rows.

    With no `offsets`, all `batch` sequences have `steps` steps, and lie one after another or,
    if `time_major`, interleaved.
    """

    batch: int
    steps: int = 1
    offsets: Array | None = None
    time_major: bool = False


@dataclass(eq=False)
class Scan:
    """The time loop. Each operand is a matrix with a row for its place, or with one for all."""

    body: Body
    operands: list[View]
    batch: Dim
    steps: Dim  # of each sequence, if there are no offsets
    rows: Dim
    offsets: View | None
    sources: list[tuple[View, Dim]]  # the offsets of each, and its greatest length
    time_major: bool
    reverse: bool
    replayed: Scan | None = None  # whose results only this one reads, and gets a chunk at a time

    @property
    def reads(self) -> list[View]:
        offsets = [self.offsets, *(view for view, _ in self.sources)]
        own = [*self.operands[len(self.body.results) :], *filter(None, offsets)]
        if self.replayed is None:
            return own
        return [view for view in own if view not in self.replayed.writes] + self.replayed.reads

    @property
    def writes(self) -> list[View]:
        return self.operands[: len(self.body.results)]

    @property
    def parted(self) -> list[View]:
        return [self.operands[at] for at in self.body.parted]

    def moved(self, move: Mover) -> Scan:
        return replace(
            self,
            operands=list(map(move, self.operands)),
            offsets=self.offsets and move(self.offsets),
            sources=[(move(view), longest) for view, longest in self.sources],
        )


@dataclass(eq=False)
class Check:
    """Fail the run unless a size is zero, or with `at_least` is not negative."""

    size: Dim
    at_least: bool = False
    reads: ClassVar[Sequence[View]] = ()
    writes: ClassVar[Sequence[View]] = ()

    def moved(self, move: Mover) -> Check:
        return self


@dataclass(eq=False)
class Read:
    """Give a symbol the value of an int64 that earlier instructions computed."""

    symbol: Size
    view: View
    writes: ClassVar[Sequence[View]] = ()

    @property
    def reads(self) -> list[View]:
        return [self.view]

    def moved(self, move: Mover) -> Read:
        return Read(self.symbol, move(self.view))


# Nests stand alone only until `jit.fusion` has gathered them into stages.
Instruction: TypeAlias = Nest | Stage | Product | Launch | Scan | Check | Read


def views_of(instruction: Instruction) -> Iterator[View]:
    yield from instruction.reads
    yield from instruction.writes


@dataclass(eq=False)
class Plan:
    """A run takes C-contiguous arrays of these ranks, and then a value for each symbol."""

    instructions: list[Instruction]
    ranks: list[int]
    symbols: list[str]
