"""Splitting a stage into its form, which is compiled, and the words of its frame.

A form holds no size, no address and no number of the user's, so one serves every width.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.arena import whole_lines
from lodtensor.jit.cpu import target
from lodtensor.jit.plan import (
    LIVE,
    Buffer,
    Compute,
    DType,
    Fold,
    Load,
    Nest,
    Place,
    Stage,
    StatementOn,
    Store,
    View,
    views_of,
)
from lodtensor.jit.sizes import Dim, Size

# The first words of every frame: how many rows to take at a time, where to report a failure, and
# the address of the local values with the bytes that each share has there.
GROUP, FAILED, LOCALS, LOCAL_BYTES = range(4)
GROUP_BYTES = 16 * 1024
LONG_SUM = 4096  # float32 terms, beyond which they are added up in float64


class Word(NamedTuple):
    at: int


class Length(NamedTuple):
    """The length of the row's sequence, in the offsets that a word points to."""

    at: int


class Start(NamedTuple):
    """Where a resident step's view begins: some bytes past a word of the frame, or the scratch.

    `pitch` is the bytes for each row or sequence, and `shifts` for each index of each cut.
    """

    place: Place
    word: Word | None
    offset: int
    pitch: int | Word
    shifts: tuple[int, ...]


Amount: TypeAlias = Dim | Word | Length | Start | None  # how a form says a size or a place


class Access(NamedTuple):
    """A view. `kind` says what `start` holds: an "address", the first "count", or the number that
    all elements are, as a "real" or a "whole" one. Strides count elements; that of a row which the
    time loop picks counts bytes."""

    kind: str
    dtype: DType
    place: Place
    start: Word | Start
    strides: tuple[Dim | Word, ...]
    source: Word | None


class NestForm(NamedTuple):
    """Its last axis runs along the lanes, and `has_tail` unless it is known to fill them."""

    extents: tuple[Dim | Word | Length | None, ...]  # None for the rows
    reduced: tuple[int, ...]
    lanes: int
    has_tail: bool
    is_long: bool
    statements: tuple[StatementOn[Access], ...]
    chains: int = 1  # the partial results of a fold, which take its terms in turn


class StageForm(NamedTuple):
    is_in_scan: bool
    nests: tuple[NestForm, ...]


class Location(NamedTuple):
    """Where a view begins; in a scan also the bytes between its rows, and its source's offsets."""

    address: Dim
    pitch: Dim = 0
    source: Dim = 0


Locator: TypeAlias = Callable[[View], Location]


def word_of(number: float) -> int:
    """The bits of a float64 or an integer, as an int64."""
    if isinstance(number, float):
        return int(np.float64(number).view(np.int64))
    return (int(number) + 2**63) % 2**64 - 2**63


def number_in(buffer: Buffer) -> tuple[str, Dim]:
    """The kind and the word of the number that all of a buffer's elements are."""
    if isinstance(buffer.number, Size):
        return "whole", buffer.number
    number = np.array(buffer.number).astype(buffer.dtype).item()
    return "real" if buffer.dtype.kind == "f" else "whole", word_of(number)


def vector_lanes(nest: Nest) -> int:
    dtypes = [view.dtype for view in views_of(nest)]
    dtypes += [each.dtype for each in nest.statements if isinstance(each, Compute)]
    floats = [each for each in dtypes if each.kind == "f"]
    return target.VECTOR_BYTES // max(4, *(each.itemsize for each in floats or dtypes))


class StageSplitter:
    """`lengths` has the address of the offsets for each symbol that stands for a length."""

    def __init__(
        self, stage: Stage, locate: Locator, failed: Dim, lengths: dict[Dim, Dim] | None = None
    ) -> None:
        self.locate, self.lengths, self.is_in_scan = locate, lengths or {}, stage.rows == LIVE
        private = dict.fromkeys(v.buffer for v in stage.writes if v.buffer.place is Place.LOCAL)
        row_bytes = sum(each.size * each.dtype.itemsize for each in private)
        # Rows go in groups so that their reductions overlap in time, while all stay in cache.
        group: Dim = 8 if self.is_in_scan else 16 if stage.nests[1:] else 2**62
        group = sizes.most(1, sizes.least(64, GROUP_BYTES // row_bytes)) if private else group
        self.local_starts: dict[Buffer, Dim] = {}
        end: Dim = 0
        for each in private:
            self.local_starts[each] = end
            end += whole_lines(group * each.size * each.dtype.itemsize)
        self.words: list[Dim] = [group, failed, 0, end]
        self.accesses: dict[View, Access] = {}
        self.form = StageForm(self.is_in_scan, tuple(map(self.nest, stage.nests)))

    def word(self, value: Dim) -> Word:
        self.words.append(value)
        return Word(len(self.words) - 1)

    def nest(self, nest: Nest) -> NestForm:
        extents = tuple(
            None if axis == nest.row_axis
            else Length(self.word(self.lengths[size]).at) if size in self.lengths
            else self.word(size)
            for axis, size in enumerate(nest.shape)
        )  # fmt: skip
        lanes, last = self.lanes(nest), nest.shape[-1]
        has_tail = extents[-1] is None or not (isinstance(last, int) and last % lanes == 0)
        terms = sizes.product(nest.shape[axis] for axis in nest.reduced)
        is_long = terms > LONG_SUM if isinstance(terms, int) else not self.is_in_scan
        statements = nest.statements_on(self.access)
        # Extremes come out the same in any order, so a narrow column of them need not be one chain.
        combines = {each.combine for each in nest.statements if isinstance(each, Fold)}
        is_down = "add" not in combines and nest.reduced == (0,) and lanes == vector_lanes(nest)
        chains = 4 if is_down else 1
        return NestForm(extents, nest.reduced, lanes, has_tail, is_long, tuple(statements), chains)

    def lanes(self, nest: Nest) -> int:
        if self.is_in_scan and len(nest.shape) == 1:
            return 1
        lanes = vector_lanes(nest)
        last, loads = nest.shape[-1], (x for x in nest.statements if isinstance(x, Load))
        is_gather = any(x.index is not None and x.view.strides[-1] == 0 for x in loads)
        only_moves = all(isinstance(x, Load | Store) for x in nest.statements)
        if is_gather and only_moves and isinstance(last, int) and 4 * last <= lanes:
            return 1  # a vector's gather takes as long however few of its lanes count
        folds = sum(isinstance(each, Fold) for each in nest.statements)
        if folds and len(nest.shape) - 1 not in nest.reduced and len(nest.statements) < 24:
            # Each column is one chain of additions, so it takes several vectors to fill the time.
            wider = [n * lanes for n in (4, 2) if n * folds <= target.VECTOR_REGISTERS // 4]
            return next((n for n in wider if isinstance(last, int) and last % n == 0), lanes)
        return lanes

    def access(self, view: View) -> Access:
        if view not in self.accesses:
            self.accesses[view] = self.describe(view)
        return self.accesses[view]

    def describe(self, view: View) -> Access:
        buffer, kind, source = view.buffer, "address", None
        strides = [each if each in (0, 1) else None for each in view.strides]
        given = list(view.strides)
        if buffer.number is not None:
            kind, start = number_in(buffer)
        elif buffer.counts:
            kind, start = "count", view.offset
        elif buffer.place is Place.LOCAL:
            start = self.local_starts[buffer] + view.offset * view.dtype.itemsize
        else:
            start, pitch, offsets = self.locate(view)
            if buffer.place is not Place.WHOLE:
                strides[0], given[0] = None, pitch
            source = self.word(offsets) if buffer.place is Place.SOURCE else None
        pairs = zip(strides, given, strict=True)
        words = tuple(self.word(value) if known is None else int(known) for known, value in pairs)
        return Access(kind, view.dtype, buffer.place, self.word(start), words, source)
