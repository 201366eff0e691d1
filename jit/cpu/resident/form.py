"""Splitting a resident step into its form, which is compiled, and the words of its frame.

Unlike a stage's, this form holds the widths, since unrolling and strips depend on them.
"""

from collections.abc import Callable
from typing import NamedTuple

from lodtensor.jit import sizes, staging
from lodtensor.jit.cpu import forms, target
from lodtensor.jit.cpu.forms import Access, NestForm, Start, Word
from lodtensor.jit.cpu.resident.homes import lay_out
from lodtensor.jit.cpu.resident.phases import Phases, with_axes
from lodtensor.jit.cpu.resident.strips import CHAINS
from lodtensor.jit.plan import Buffer, Compute, Dims, Fold, Nest, Place, View
from lodtensor.jit.sizes import Dim

# The words of a run: which strip it is, the distance between the rows of its steps, whether it
# starts and ends its sequences, and the memory for replayed states, with the bytes for each step.
STRIP, ROW_STEP, IS_FIRST, IS_LAST, WINDOW, WINDOW_STEP = range(6)
# Then these for each sequence: its number, its first row and how many steps it takes.
SEQUENCE, ROW, STEPS = range(6, 9)
SEQUENCE_WORDS = 3

# In simple instructions: what LLVM compiles in about two seconds, and a trip through memory.
MOST_UNROLLED, NEST_COST = 6000, 15
SIMPLE = {"add", "subtract", "multiply", "divide", "negative", "where", "cast", "less", "equal"}


class StepForm(NamedTuple):
    strips: Dims  # along each cut
    boot: tuple[NestForm, ...]
    step: tuple[NestForm, ...]
    final: tuple[NestForm, ...]
    has_matrices: bool


def is_few_numbers(phases: Phases) -> bool:
    """Whether to give each element of each value its own instruction, rather than use vectors."""
    unrolled = sum(sizes.product(nest.shape) for nest in phases.carry)
    looped = 0
    for nest in phases.step:
        functions = [each.function for each in nest.statements if isinstance(each, Compute)]
        cost = sum(1 if name in SIMPLE else 20 for name in functions) + bool(nest.reduced)
        *outer, last = 1, *nest.shape
        unrolled += cost * sizes.product(nest.shape)
        looped += cost * sizes.product(outer) * -(-last // forms.vector_lanes(nest)) + NEST_COST
    return unrolled <= min(MOST_UNROLLED, 3 * looped)


def _lanes(nest: Nest) -> int:
    """A power of two. LLVM drops the vectors among them that a constant mask leaves empty."""
    if not nest.shape:
        return 1
    lanes, whole = forms.vector_lanes(nest), 1 << (nest.shape[-1] - 1).bit_length()
    folds = sum(isinstance(each, Fold) for each in nest.statements)
    if not folds or nest.reduced == (len(nest.shape) - 1,):
        return min(lanes, whole)
    # Each lane is one chain of additions, so it takes several vectors to fill the time.
    room = target.VECTOR_REGISTERS // (4 * folds)
    return whole if nest.shape[-1] <= room * lanes else lanes * (CHAINS if room >= CHAINS else 1)


class StepSplitter:
    """`operand` gives the address and pitch of one, and `window` the offsets of replayed states."""

    def __init__(
        self,
        phases: Phases,
        cuts: int,
        operand: Callable[[int], tuple[Dim, Dim]],
        window: dict[Buffer, int],
        failed: Dim,
    ) -> None:
        self.cuts, self.operand = cuts, operand
        self.offsets, self.state_bytes, self.bytes = lay_out(phases)
        self.offsets |= window
        self.words: list[Dim] = [0, failed]
        self.places: dict[tuple[Buffer, Dim], Word] = {}
        carry = [n for n in phases.carry if self.start(n.reads[0]) != self.start(n.writes[0])]
        boot, step, final = (
            tuple(map(self.nest, each)) for each in (phases.boot, phases.step + carry, phases.final)
        )
        has_matrices = any(sum(n > 1 for n in nest.shape[cuts:]) > 1 for nest in phases.carry)
        self.form = StepForm(phases.boot[0].shape[:cuts], boot, step, final, has_matrices)

    def word(self, buffer: Buffer, value: Dim) -> Word:
        if (buffer, value) not in self.places:
            self.places[buffer, value] = Word(len(self.words))
            self.words.append(value)
        return self.places[buffer, value]

    def nest(self, nest: Nest) -> NestForm:
        cuts = self.cuts
        nest = with_axes(nest, [at for at, size in enumerate(nest.shape) if at < cuts or size > 1])
        for axis in reversed(range(cuts, len(nest.shape) - 1)):
            nest = staging.merge(nest, axis) if staging.can_merge(nest, axis) else nest
        own = with_axes(nest, list(range(cuts, len(nest.shape))))
        lanes, terms = _lanes(own), sizes.product(own.shape[axis] for axis in own.reduced)
        has_tail = bool(own.shape) and own.shape[-1] % lanes != 0
        statements = tuple(nest.statements_on(self.access))
        # A sum down the columns that does little else would wait for its own additions.
        is_light = len(own.writes) == 1 and lanes <= CHAINS * forms.vector_lanes(own)
        chains = 2 if is_light and own.reduced[:1] < (len(own.shape) - 1,) and terms >= 32 else 1
        is_long = terms > forms.LONG_SUM
        return NestForm(own.shape, own.reduced, lanes, has_tail, is_long, statements, chains)

    def start(self, view: View) -> Start:
        buffer, word = view.buffer, None
        pitch: int | Word = 0
        unit = 1 if buffer.is_virtual else view.dtype.itemsize
        offset, place = view.offset * unit, buffer.place
        if buffer.number is not None:
            word, offset = self.word(buffer, forms.number_in(buffer)[1]), 0
        elif buffer.operand is not None:
            address, step = self.operand(buffer.operand)
            word, step = self.word(buffer, address), 0 if place is Place.WHOLE else step
            pitch = step if isinstance(step, int) else self.word(buffer, step)
        elif not buffer.counts:
            offset += self.offsets[buffer]
            place = place if place is Place.WINDOW else Place.SLOT
        return Start(place, word, offset, pitch, tuple(n * unit for n in view.strides[: self.cuts]))

    def access(self, view: View) -> Access:
        buffer = view.buffer
        kind = "count" if buffer.counts else "address"
        kind = kind if buffer.number is None else forms.number_in(buffer)[0]
        start = self.start(view)
        return Access(kind, view.dtype, start.place, start, view.strides[self.cuts :], None)
