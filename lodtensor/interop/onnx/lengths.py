"""The sizes in a trace of one sequence, as functions of the lengths of a ragged batch."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

from lodtensor.compiler.source import Source
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.mapping import Untraceable
from lodtensor.jit import sizes
from lodtensor.jit.planner import INT64
from lodtensor.jit.sizes import Atom, Conditions, Dim, Size
from lodtensor.ops.elementwise import maximum, minimum
from lodtensor.ops.values import constant

EXAMPLE = 61  # the length that is traced
LONGEST = 2**24 - 1
TRIED = *range(1, 1026), *(2**power + odd for power in range(11, 24) for odd in (0, 1)), LONGEST
FUNCTIONS: dict[str, Callable[[LoDTensor, LoDTensor], LoDTensor]] = {
    "//": operator.floordiv,
    "min": minimum,
    "max": maximum,
}


class Lengths:
    """`served` has the lengths that meet the trace's conditions. Each symbol is a feed's length."""

    def __init__(self, conditions: Conditions, lengths: Sequence[LoDTensor]) -> None:
        names = list(conditions.examples)
        self.lengths = dict(zip(names, lengths, strict=True))
        bound = {name: sizes.text(conditions.bound.get(name, sizes.symbol(name))) for name in names}
        if not set(bound.values()) <= set(names):
            raise Untraceable("it fixes the length, or computes a shape through real numbers")
        self.leaders, holds = (
            bound,
            Source("False").function(names, " and ".join(conditions.required) or "True"),
        )
        groups = list(dict.fromkeys(bound.values()))

        def point(group: str | None, length: int) -> dict[str, int]:
            return {name: length if group in (None, bound[name]) else EXAMPLE for name in names}

        moved = [None, *groups] if groups[1:] else [None]
        failing = [n for n in TRIED if not all(holds(*point(g, n).values()) for g in moved)]
        low = max((n + 1 for n in failing if n < EXAMPLE), default=1)
        high = max(n for n in TRIED if n < min((k for k in failing if k > EXAMPLE), default=2**24))
        if high - low < 8:
            raise Untraceable("its shapes depend on the length in an irregular way")
        self.served = range(low, high + 1)
        probes = *range(low, low + 8), EXAMPLE, high - 1, high
        self.points = [point(group, n) for group in moved for n in probes]
        self.lines: dict[tuple[int, ...], Size] = {}
        self.formulas: dict[Size, Dim] = {}  # for each of those symbols

    def simplest(self, size: Dim) -> Dim:
        """A number, or a multiple of a symbol that all sizes share which grow alike."""
        if type(size) is not Size:
            return size
        if sizes.is_unknown(size):
            raise Untraceable("it has a size that depends on values")
        return self._simplest(size)

    @functools.cached_property
    def _simplest(self) -> Callable[[Size], Dim]:
        @functools.cache
        def find(size: Size) -> Dim:
            values = [sizes.evaluate(size, point) for point in self.points]
            if len(set(values)) == 1:
                return values[0]
            factor = math.gcd(*values)
            key = tuple(each // factor for each in values)
            line = self.lines.setdefault(key, sizes.symbol(f"line{len(self.lines)}"))
            self.formulas.setdefault(line, size // factor)
            return sizes.product((factor, line))

        return find

    def of_each(self, size: Dim) -> LoDTensor:
        """A size's value for each sequence: (B,), or one number."""

        def of_atom(atom: Atom) -> LoDTensor:
            if not atom.function:
                return self.lengths[atom.text]
            return FUNCTIONS[atom.function](*map(self.of_each, atom.arguments))

        terms = sizes.terms_of(size).items()
        parts = (math.prod(map(of_atom, atoms), start=constant(n, INT64)) for atoms, n in terms)
        return sum(parts, constant(0, INT64))
