"""Sizes that are not known while tracing: polynomials in symbols, and conditions on them.

A size in a trace usually has an example, which is its value in the call being traced. A question
that the polynomial cannot answer is answered for the example, and becomes a condition of the trace.
"""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
NUMPY = os.path.dirname(np.__file__) + os.sep


def user_line() -> str:
    """File and line of the innermost caller outside this library and NumPy."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((PACKAGE, NUMPY)):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def _user_asks() -> bool:
    """Users compare and hash the sizes of one call; the library, those of all calls."""
    return not sys._getframe(2).f_code.co_filename.startswith(PACKAGE)


class Atom:
    """A factor of a term: a symbol, or "//", "min" or "max" of two sizes. `text` is Python."""

    def __init__(self, text: str, function: str = "", arguments: tuple[Dim, ...] = ()) -> None:
        self.text, self.function, self.arguments = text, function, arguments
        self.conditions: Conditions | None = None
        # Kept here, since sizes share their parts and walking those again takes exponential time.
        self.leaves: list[Atom] = _leaves(*arguments) if function else [self]
        self.never_negative = (any if function == "max" else all)(map(never_negative, arguments))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Atom, (self.text, self.function, self.arguments)


Terms: TypeAlias = dict[tuple[Atom, ...], int]


def terms_of(size: Dim) -> Terms:
    return size.terms if isinstance(size, Size) else {(): int(size)}


def _sum_of(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> Dim:
    total: Terms = {}
    for atoms, factor in terms:
        total[atoms] = total.get(atoms, 0) + factor
    total = {atoms: factor for atoms, factor in sorted(total.items()) if factor}
    return Size(total) if any(total) else total.get((), 0)


def _as_number(function: Callable[..., object], is_swapped: bool = False) -> Callable[..., Any]:
    """A method that has no meaning for polynomials, and so fixes the size."""

    def method(self: Size, *others: object) -> object:
        if not all(isinstance(each, numbers.Number | np.ndarray | np.generic) for each in others):
            return NotImplemented
        return function(*others, int(self)) if is_swapped else function(int(self), *others)

    return method


def _both_ways(
    plain: Callable[..., object], symbolic: Callable[[Dim, Dim], object] | None = None
) -> list[Callable[..., Any]]:
    """An operator's method and its reflection. With integers, `symbolic` keeps the size free."""

    def way(is_swapped: bool) -> Callable[..., Any]:
        def method(self: Size, other: object) -> object:
            if symbolic is None or not isinstance(other, int | Size | np.integer):
                return _as_number(plain, is_swapped)(self, other)
            own = other if isinstance(other, Size) else int(other)
            a, b = (own, self) if is_swapped else (self, own)
            divides = plain in (operator.floordiv, operator.mod, divmod)
            if divides and _user_asks() and has_example(b) and not b:
                raise ZeroDivisionError("integer division or modulo by zero")
            return symbolic(a, b)

        return method

    return [way(False), way(True)]


def _add(a: Dim, b: Dim) -> Dim:
    return _sum_of([*terms_of(a).items(), *terms_of(b).items()])


def _multiply(a: Dim, b: Dim) -> Dim:
    pairs = itertools.product(terms_of(a).items(), terms_of(b).items())
    return _sum_of((tuple(sorted(x + y)), m * n) for (x, m), (y, n) in pairs)


def _divide(a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, int):
        if b < 0:
            return -a // -b
        whole = _sum_of((atoms, n // b) for atoms, n in terms_of(a).items() if n % b == 0)
        if whole != 0:
            return whole + (a - whole * b) // b
    return _of_atom(Atom(f"(({text(a)}) // (({text(b)}) or 1))", "//", (a, b)))


class Size:
    """A size that differs from call to call. It computes and compares like an integer."""

    __slots__ = ("terms", "text")
    __array_priority__ = 1

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.text = " + ".join(
            "*".join([str(factor)] * (factor != 1 or not atoms) + [each.text for each in atoms])
            for atoms, factor in terms.items()
        )

    __add__, __radd__ = _both_ways(operator.add, _add)
    __mul__, __rmul__ = _both_ways(operator.mul, _multiply)
    __sub__, __rsub__ = _both_ways(operator.sub, lambda a, b: a + -b)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, _divide)
    __mod__, __rmod__ = _both_ways(operator.mod, lambda a, b: a - _divide(a, b) * b)
    __divmod__, __rdivmod__ = _both_ways(divmod, lambda a, b: (a // b, a % b))
    __ge__, __le__ = _both_ways(operator.ge, lambda a, b: _decide(a - b, ">="))
    __gt__, __lt__ = _both_ways(operator.gt, lambda a, b: _decide(a - b - 1, ">="))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __round__, bit_length = _as_number(round), _as_number(int.bit_length)

    def __pos__(self) -> Size:
        return self

    __ceil__ = __floor__ = __trunc__ = __pos__

    def __abs__(self) -> Dim:
        return most(self, -self)

    def __invert__(self) -> Dim:
        return _add(-self, -1)

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Size) and self.text == other.text:
            return True
        if not isinstance(other, numbers.Number):
            return NotImplemented
        if not isinstance(other, numbers.Integral):
            return _user_asks() and bool(operator.eq(int(self), other))
        return _user_asks() and _decide(self - other, "==")

    def __hash__(self) -> int:
        return hash(int(self) if _user_asks() and has_example(self) else self.text)

    def __bool__(self) -> bool:
        return not _decide(self, "==")

    def __index__(self) -> int:
        """The example, which the trace then serves alone."""
        conditions = _conditions(self)
        size = substitute(self, conditions.bound) if conditions else self
        if isinstance(size, int):
            return size
        if conditions is None or not conditions.free.isdisjoint(symbols(size)):
            raise _not_known()
        conditions.decide(size - example(size), "==")
        return example(size)

    def __float__(self) -> float:
        return float(int(self))

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> NDArray[np.int64]:
        return np.array(int(self), dtype)

    def __format__(self, layout: str) -> str:
        return format(int(self), layout) if _user_asks() and has_example(self) else repr(self)

    def __repr__(self) -> str:
        """Messages show the size that the user passed."""
        if has_example(self):
            return repr(fixed(self) if _user_asks() and type(fixed(self)) is int else example(self))
        return "None" if is_unknown(self) else self.text


numbers.Integral.register(Size)

Dim: TypeAlias = int | Size
Values: TypeAlias = Mapping[str, Dim]  # by the names of symbols


def _of_atom(atom: Atom) -> Size:
    return Size({(atom,): 1})


def symbol(name: str) -> Size:
    """A size with no example. `name` is an identifier."""
    return _of_atom(Atom(name))


_unknowns = itertools.count()


def unknown() -> Size:
    """A size that depends on data, or that an export leaves free."""
    return symbol(f"unknown{next(_unknowns)}")


def is_unknown(size: Dim | None) -> bool:
    return type(size) is Size and "unknown" in size.text


def text(size: Dim) -> str:
    """A Python expression in the names of the symbols."""
    return size.text if isinstance(size, Size) else str(int(size))


def _leaves(*sizes: Dim | None) -> list[Atom]:
    """The symbols. Two traces may each have one of the same name."""
    terms = (atoms for size in sizes if isinstance(size, Size) for atoms in size.terms)
    found = (leaf for atoms in terms for atom in atoms for leaf in atom.leaves)
    return list({(leaf.text, leaf.conditions): leaf for leaf in found}.values())


def symbols(*sizes: Dim | None) -> list[str]:
    return list(dict.fromkeys(atom.text for atom in _leaves(*sizes)))


def is_static(shape: Iterable[Dim | None]) -> bool:
    return all(type(size) is int for size in shape)


def as_static(shape: Sequence[object]) -> tuple[int, ...]:
    """A shape of which the caller knows that it `is_static`."""
    return cast("tuple[int, ...]", tuple(shape))


def as_dims(shape: Sequence[Dim | None]) -> tuple[Dim, ...]:
    """A shape of which the caller knows that no axis is ragged."""
    return cast("tuple[Dim, ...]", tuple(shape))


def substitute(size: Dim, values: Values) -> Dim:
    """The size with some symbols replaced, all at once."""
    if not (isinstance(size, Size) and values):
        return size

    done: dict[Atom, Dim] = {}

    def of_atom(atom: Atom) -> Dim:
        if not any(leaf.text in values for leaf in atom.leaves):
            return _of_atom(atom)
        if atom.function and atom not in done:
            done[atom] = FUNCTIONS[atom.function](*map(of_size, atom.arguments))
        return done[atom] if atom.function else values[atom.text]

    def of_size(own: Dim) -> Dim:
        return sum(factor * product(map(of_atom, atoms)) for atoms, factor in terms_of(own).items())

    return of_size(size)


def evaluate(size: Dim, values: Mapping[str, int]) -> int:
    return operator.index(substitute(size, values))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if that is a polynomial."""
    if b == 0:
        return None
    (divisors, divisor), *others = terms_of(b).items()
    if others:
        leading = max(terms_of(b).items(), key=lambda term: len(term[0]))
        parts = (
            exact_quotient(_sum_of([term]), _sum_of([leading])) for term in terms_of(a).items()
        )
        guess = sum(part for part in parts if part is not None)
        return guess if guess * b == a else None
    quotient = []
    for atoms, factor in terms_of(a).items() if a != 0 else ():
        rest = list(atoms)
        for atom in divisors:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % divisor:
            return None
        quotient.append((tuple(rest), factor // divisor))
    return _sum_of(quotient)


def never_negative(size: Dim) -> bool:
    """Whether that follows from no symbol being negative."""
    terms = terms_of(size).items()
    doubtful = [
        (atoms, n) for atoms, n in terms if n < 0 or not all(x.never_negative for x in atoms)
    ]
    if len(doubtful) != 1 or len(terms) == 1:
        return not doubtful
    # One term may take away what the others are known to cover, as in n - n // 2.
    ((atoms, factor),) = doubtful
    if factor > 0 or len(atoms) != 1 or not (atom := atoms[0]).never_negative:
        return False
    bounds = {"min": atom.arguments, "//": atom.arguments[:1]}.get(atom.function, ())
    rests = (terms_of(size + factor * (each - _of_atom(atom))).items() for each in bounds)
    return any(all(n >= 0 and all(x.never_negative for x in xs) for xs, n in r) for r in rests)


def _choices(function: str, size: Dim) -> list[Dim]:
    """Sizes whose "min" or "max" this one is: max(a, b) - 1 is that of a - 1 and b - 1."""
    varying = [(atoms, factor) for atoms, factor in terms_of(size).items() if atoms]
    match varying:
        case [((atom,), 1)] if atom.function == function:
            return [each + terms_of(size).get((), 0) for each in atom.arguments]
    return [size]


def _extreme(function: str, a: Dim, b: Dim) -> Dim:
    def is_beaten(own: Dim, other: Dim) -> bool:
        return never_negative(own - other if function == "min" else other - own)

    for own, other in ((a, b), (b, a)):
        if is_beaten(own, other):
            return other
    for own, other in ((a, b), (b, a)):
        choices = _choices(function, own)
        if len(left := [each for each in choices if not is_beaten(each, other)]) < len(choices):
            return functools.reduce(FUNCTIONS[function], left, other)
    a, b = sorted((a, b), key=text)
    return _of_atom(Atom(f"{function}({text(a)}, {text(b)})", function, (a, b)))


def least(*sizes: Dim) -> Dim:
    """`min`, with no condition."""
    return min(sizes) if is_static(sizes) else functools.reduce(FUNCTIONS["min"], sizes)


def most(*sizes: Dim) -> Dim:
    """`max`, with no condition."""
    return max(sizes) if is_static(sizes) else functools.reduce(FUNCTIONS["max"], sizes)


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "//": lambda a, b: a if b == 0 else a // b,
    "min": functools.partial(_extreme, "min"),
    "max": functools.partial(_extreme, "max"),
}


def product(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def slice_of(size: Dim, start: Dim | None, stop: Dim | None, step: int | None) -> tuple[Dim, Dim]:
    """The first index of a slice of an axis, which means nothing if it is empty, and its length."""
    step = 1 if step is None else step
    if is_static(each for each in (size, start, stop) if each is not None) or step == 0:
        chosen = range(size)[start:stop:step]
        return chosen.start, len(chosen)
    if start is None and stop is None and abs(step) == 1:  # even of a size like n - 2
        return 0 if step > 0 else size - 1, size
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def places(bound: Dim | None, limit: Dim) -> list[Dim]:
        """Where a bound points, and the end of the axis that it may lie beyond."""
        if bound is None:
            return [limit]
        if isinstance(bound, int) and abs(bound) >= 2**62:  # ONNX's way to say "the end"
            return [high if bound > 0 else low]
        # The flag is 1 or 0. So n - 1 counts from the end only when n is 0.
        flag = 1 if never_negative(-1 - bound) else least(most(-bound, 0), 1)
        return [bound + flag * size, limit]

    firsts, lasts = (
        places(start, low if step > 0 else high),
        places(stop, high if step > 0 else low),
    )
    spans = [last - first if step > 0 else first - last for first in firsts for last in lasts]
    first = most(*firsts) if step > 0 else least(*firsts)
    return first, (most(least(*spans), 0) + abs(step) - 1) // abs(step)


class Conditions:
    """The symbols of one trace, and what it has assumed of them."""

    def __init__(self) -> None:
        self.examples: dict[str, int] = {}
        self.free: set[str] = set()  # which must not be fixed, as they change all the time
        self.bound: dict[str, Dim] = {}  # which turned out to follow from the others
        self.required: dict[str, None] = {}  # as Python expressions
        self.is_open = True

    def new(self, example: int, is_free: bool = False) -> Size:
        atom = Atom(f"s{len(self.examples)}")
        atom.conditions, self.examples[atom.text] = self, example
        self.free.update([atom.text] * is_free)
        return _of_atom(atom)

    def adopted(self, size: Size) -> Dim:
        """A size for an op's attribute. That of an outer trace cannot vary in this one."""
        is_foreign = _conditions(size) not in (None, self)
        return int(size) if is_foreign or is_unknown(size) else size

    def decide(self, size: Dim, relation: str) -> bool:
        """Whether the example of a size is "==" or ">=" zero. From now on, it must stay so."""
        size = substitute(size, self.bound)
        if (answer := _evident(size, relation)) is not None:
            return answer
        answer = bool(_evident(evaluate(size, self.examples), relation))
        self.required[f"{'' if answer else 'not '}{text(size)} {relation} 0"] = None
        if answer and relation == "==":
            self.bound = solved(size, self.bound)
        return answer


def solved(zero: Dim, values: Values) -> dict[str, Dim]:
    """The values, and one for the latest symbol that follows from a size being zero."""
    for name in sorted(symbols(zero), key=lambda name: (len(name), name), reverse=True):
        factor = terms_of(zero).get((Atom(name),), 0)
        rest = zero - factor * symbol(name)
        value = exact_quotient(-rest, factor)
        # What is said of a symbol holds of its value, such as that it is not negative.
        if value is not None and name not in symbols(rest) and never_negative(value):
            return {n: substitute(v, {name: value}) for n, v in values.items()} | {name: value}
    return dict(values)


def _conditions(size: Dim) -> Conditions | None:
    """Those of the open trace that has an example for every symbol, if there is one."""
    found = {atom.conditions for atom in _leaves(size)}
    conditions = found.pop() if len(found) == 1 else None
    return conditions if conditions and conditions.is_open else None


def has_example(size: Dim) -> bool:
    return isinstance(size, int) or _conditions(size) is not None


def example(size: Dim) -> int:
    """The value in the call being traced, which commits the trace to nothing."""
    conditions = _conditions(size)
    return evaluate(size, conditions.examples if conditions else {})


def _evident(size: Dim, relation: str) -> bool | None:
    if never_negative(-size - 1):
        return False
    if relation == ">=":
        return never_negative(size) or None
    return size == 0 or (False if never_negative(size - 1) else None)


def _decide(size: Dim, relation: str) -> bool:
    if (answer := _evident(size, relation)) is not None:
        return answer
    if (conditions := _conditions(size)) is None:
        raise _not_known()
    return conditions.decide(size, relation)


class UnknownSize(TypeError):
    """Something needs the value of a size that has none."""


def _not_known() -> UnknownSize:
    return UnknownSize(
        f"{user_line()}: a trace serves all batches and lengths, so this size is not known. "
        "Use -1 in reshape, lt.mean, lt.zeros_like or lt.sequence_lengths."
    )


def settled(size: Dim) -> Dim:
    """The size in as few symbols as the conditions so far allow."""
    conditions = _conditions(size)
    return substitute(size, conditions.bound) if conditions else size


def fixed(size: Dim) -> Dim:
    """The size as a number if its trace may fix it, as a width has to be."""
    conditions = _conditions(size := settled(size))
    return int(size) if conditions and conditions.free.isdisjoint(symbols(size)) else size


def equal(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal in this call, as a user would ask."""
    return a == b or _decide(a - b, "==")


def may_hold(size: Dim, relation: str) -> bool:
    """For a requirement that a size be "==" or ">=" zero. With no example, the run will tell."""
    return _decide(size, relation) if has_example(size) else _evident(size, relation) is not False
