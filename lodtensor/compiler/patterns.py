"""Patterns, spelt like the expressions they find, and the one matcher for them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from lodtensor.core.graph import Variable
from lodtensor.core.op import Op
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.matmul import MatMulOp

Bindings = dict[str, Variable]
COMMUTATIVE = ("add", "multiply")


@dataclass(frozen=True, eq=False)
class Pattern:
    """With no `kind`, a wildcard. With no `operands`, any call of that kind of op.

    Calling a wildcard, as in `y(ConcatOp)`, both constrains it and binds it.
    """

    name: str | None = None
    kind: type[Op] | None = None
    operands: tuple[Pattern, ...] = ()
    attributes: dict[str, object] = field(default_factory=dict)
    choices: tuple[Pattern, ...] = ()

    def __call__(
        self, kind: type[Op] | Pattern, /, *operands: Pattern, **attributes: object
    ) -> Pattern:
        if isinstance(kind, Pattern):
            return Pattern(self.name, choices=(kind,))
        return Pattern(self.name, kind, operands, attributes)

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(choices=(self, other))

    def __add__(self, other: Pattern) -> Pattern:
        return function("add", self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return function("multiply", self, other)

    def __matmul__(self, other: Pattern) -> Pattern:
        return call(MatMulOp, self, other)


call = Pattern()
anything = Pattern()


def function(name: str, *operands: Pattern) -> Pattern:
    return call(ElementwiseOp, *operands, function=name)


def is_function(variable: Variable, name: str) -> bool:
    return isinstance(op := variable.op, ElementwiseOp) and op.function == name


def spelt(spelling: Callable[..., Pattern]) -> Pattern:
    """The pattern that a function builds from wildcards named after its parameters."""
    return spelling(*map(Pattern, inspect.signature(spelling).parameters))


def matches(pattern: Pattern, variable: Variable, bound: Bindings) -> Iterator[Bindings]:
    """Every way to extend the bindings so that the pattern stands for the variable."""
    if pattern.name is not None:
        if pattern.name in bound:
            yield from [bound] if bound[pattern.name] is variable else []
            return
        bound = bound | {pattern.name: variable}
    if pattern.choices:
        for choice in pattern.choices:
            yield from matches(choice, variable, bound)
    elif pattern.kind is None:
        yield bound
    elif _fits(pattern, variable.op):
        if not pattern.operands:
            yield bound
        for patterns, operands in _pairings(pattern, variable):
            yield from all_match(patterns, operands, bound)


def all_match(
    patterns: Sequence[Pattern], variables: Sequence[Variable], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in matches(patterns[0], variables[0], bound):
        yield from all_match(patterns[1:], variables[1:], extended)


def _fits(pattern: Pattern, op: Op | None) -> bool:
    return isinstance(op, pattern.kind or Op) and all(
        getattr(op, name) == value for name, value in pattern.attributes.items()
    )


def _pairings(
    pattern: Pattern, variable: Variable
) -> Iterator[tuple[list[Pattern], Sequence[Variable]]]:
    """Lists of patterns and operands to match. Sums and products match in any order and nesting."""
    name = pattern.attributes.get("function")
    patterns, operands = list(pattern.operands), variable.operands
    if isinstance(name, str) and name in COMMUTATIVE:
        patterns = _flattened(pattern, name)
        operands = operands if len(patterns) == 2 else terms(variable, name, most=len(patterns))
    if len(patterns) == len(operands):
        orders = itertools.permutations(operands) if name in COMMUTATIVE else [operands]
        yield from ((patterns, order) for order in orders)


def _flattened(pattern: Pattern, name: str) -> list[Pattern]:
    parts = []
    for each in pattern.operands:
        is_nested = each.name is None and each.attributes.get("function") == name
        parts += _flattened(each, name) if is_nested else [each]
    return parts


def terms(
    variable: Variable,
    name: str = "add",
    opens: Callable[[Variable], bool] = lambda _: True,
    most: int = 64,
) -> list[Variable]:
    """The operands of nested calls of one function, going only into those that `opens` allows."""
    found: list[Variable] = []
    stack = list(reversed(variable.operands))
    while stack:
        each = stack.pop()
        if is_function(each, name) and opens(each) and len(found) + len(stack) < most:
            stack += reversed(each.operands)
        else:
            found.append(each)
    return found
