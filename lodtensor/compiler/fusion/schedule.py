"""Placing values into products, loops and buffers.

Element-wise values are lazy. Whatever must be written or reduced pulls its expression into the
earliest loop that can hold it, so a value passes through memory only if it crosses loops.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from lodtensor.jit.plan import (
    Buffer,
    Compute,
    Fold,
    Length,
    Load,
    Loop,
    Neutral,
    Place,
    Product,
    Stage,
    Store,
    View,
)

Extent = tuple[int, bool]  # the width, and whether there is a row of it for each source position


class Unfusable(Exception):
    """Why a step cannot run in the fused loop."""


@dataclass(eq=False)
class Value:
    """What one step of one sequence computes: a view, an expression of other values, or both."""

    width: int
    ragged: bool = False
    function: str | Neutral | Length | None = None  # None repeats the only argument
    arguments: tuple[Value, ...] = ()
    view: View | None = None
    written: int = -1  # where on the timeline the view is filled
    emitted: dict[int, int] = field(default_factory=dict)  # its statement in each loop that has it

    @property
    def extent(self) -> Extent:
        return self.width, self.ragged

    @property
    def is_matrix(self) -> bool:
        return self.ragged and self.width > 1


def viewed(view: View, written: int = -1) -> Value:
    return Value(view.width, view.buffer.ragged, view=view, written=written)


class Timeline:
    """Products and loops in running order: first those that run ahead, then the step's."""

    def __init__(self) -> None:
        self.items: list[Product | Loop] = []
        self.step_start: int | None = None

    def begin_step(self) -> None:
        self.step_start = len(self.items)

    def scratch(self, extent: Extent, at: int | None = None) -> View:
        """A buffer for something computed at a position, by default the end."""
        width, ragged = extent
        if ragged and width > 1:
            raise Unfusable("it would need a whole matrix for each sequence at each step")
        in_step = self.step_start is not None and (at is None or at >= self.step_start)
        return Buffer(width, Place.SLOT if in_step else Place.WINDOW, ragged=ragged).view

    def ready(self, value: Value, extent: Extent, seen: dict[Value, int]) -> int:
        """The first position at which a loop of this extent can use the value."""
        if value not in seen:
            if value.extent == extent and value.emitted and value.arguments and not value.is_matrix:
                seen[value] = min(value.emitted)
            elif value.view or (value.extent != extent and value.arguments):
                self.stored(value)
                seen[value] = value.written + 1
            else:
                inputs = (self.ready(each, extent, seen) for each in value.arguments)
                seen[value] = max(inputs, default=0)
        return seen[value]

    def loop_for(self, value: Value, extent: Extent, earliest: int = 0) -> tuple[int, int]:
        """Evaluate a value in the earliest loop that can: its position, and the statement."""
        earliest = max(earliest, self.ready(value, extent, {}), self.step_start or 0)
        for at in range(earliest, len(self.items)):
            item = self.items[at]
            if isinstance(item, Loop) and (item.width, item.ragged) == extent:
                return at, self.emit(value, at)
        self.items.append(Loop(*extent))
        return len(self.items) - 1, self.emit(value, len(self.items) - 1)

    def add(self, at: int, statement: Load | Compute | Neutral | Length | Store | Fold) -> int:
        loop = self.items[at]
        assert isinstance(loop, Loop)
        loop.statements.append(statement)
        return len(loop.statements) - 1

    def emit(self, value: Value, at: int) -> int:
        if at not in value.emitted:
            is_earlier = value.arguments and value.emitted and not value.is_matrix
            if value.view or is_earlier:
                index = self.add(at, Load(self.stored(value)))
            elif isinstance(value.function, Neutral | Length):
                index = self.add(at, value.function)
            else:
                arguments = tuple(self.emit(each, at) for each in value.arguments)
                function = value.function
                index = self.add(at, Compute(function, arguments)) if function else arguments[0]
            value.emitted[at] = index
        return value.emitted[at]

    def write(self, value: Value, view: View, combine: str | None = None, after: int = -1) -> int:
        """Store a value, or combine it with the view's. Returns where that happens."""
        extent = max(value.width, view.width), value.ragged or view.buffer.ragged
        at, statement = self.loop_for(value, extent, after + 1)
        self.add(at, Store(view, statement, combine))
        if value.view is None and combine is None and value.arguments and value.extent == extent:
            value.view, value.written = view, at
        return at

    def stored(self, value: Value) -> View:
        """Where a value is in memory; it is put there if it is nowhere yet."""
        if value.view is None:
            if value.emitted and value.arguments:
                at, statement = min(value.emitted.items())
            else:
                at, statement = self.loop_for(value, value.extent)
            value.view, value.written = self.scratch(value.extent, at), at
            self.add(at, Store(value.view, statement))
        return value.view

    def columns(self, value: Value, offset: int, width: int) -> Value:
        if width == value.width:
            return value
        if value.ragged:
            raise Unfusable("it cuts up the rows of a sub-sequence")
        return viewed(self.stored(value).columns(offset, width), value.written)

    def joined(self, pieces: list[Value], home: View | None) -> Value:
        width = sum(piece.width for piece in pieces)
        view = home or self.scratch((width, any(piece.ragged for piece in pieces)))
        if view.buffer.ragged:
            raise Unfusable("it joins the rows of sub-sequences")
        offset, written = 0, -1
        for piece in pieces:
            written = max(written, self.write(piece, view.columns(offset, piece.width)))
            offset += piece.width
        return viewed(view, written)

    def product(self, x: Value, weights: View, start: Value | None, out: View) -> Value:
        views = self.stored(x), self.stored(start) if start else None
        self.items.append(Product(out, views[0], weights, views[1]))
        return viewed(out, len(self.items) - 1)

    def fold_columns(self, value: Value, combine: str) -> Value:
        return value if value.width == 1 else self.fold(value, combine, (1, value.ragged))

    def fold_positions(self, value: Value, combine: str) -> Value:
        if not value.is_matrix:
            return self.fold(value, combine, (1, False))
        view = self.scratch((value.width, False))
        cleared = self.write(Value(value.width, function=Neutral(combine)), view)
        return viewed(view, self.write(value, view, combine, after=cleared))

    def fold(self, value: Value, combine: str, result: Extent) -> Value:
        at, statement = self.loop_for(value, value.extent)
        view = self.scratch(result, at)
        self.add(at, Fold(view, statement, combine))
        return viewed(view, at)

    def instructions(self) -> tuple[list[Product | Stage], list[Product | Stage]]:
        """What runs ahead and what runs in the step, with adjacent loops as stages."""
        phases: tuple[list[Product | Stage], list[Product | Stage]] = [], []
        for at, item in enumerate(self.items):
            phase = phases[at >= (self.step_start or 0)]
            if isinstance(item, Product):
                phase.append(item)
            elif phase and isinstance(phase[-1], Stage):
                phase[-1].loops.append(item)
            else:
                phase.append(Stage([item]))
        return phases
