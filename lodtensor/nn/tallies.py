"""A subclass's counters and logs, which must not make its layer look new on every call."""

import functools
import re
import types
from typing import TypeVar, cast

from lodtensor.compiler.names import Names, names_in
from lodtensor.compiler.survey import BY_COMPUTED_NAME, CONSTRUCTORS, Survey
from lodtensor.core import tree
from lodtensor.core.forms import is_ours

T = TypeVar("T")

WEIGHT = re.compile(r".*_l\d+(_reverse)?")  # these are found by their endings


def _names_in_methods(kinds: list[type]) -> Names:
    names = Names()
    for name, member in (pair for kind in kinds for pair in vars(kind).items()):
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, types.FunctionType) and name not in CONSTRUCTORS:
            names.update(names_in(function.__code__))
    return names


@functools.lru_cache(maxsize=256)
def tallies_of(kind: type) -> frozenset[str]:
    """The attributes that a user's methods change, and that nothing in a layer's trace reads."""
    theirs = [base for base in kind.__mro__[:-1] if not is_ours(base)]
    if not (written := _names_in_methods(theirs).written):
        return frozenset()
    # Any member that our methods name may be traced, except those that lead to the trace.
    read = _names_in_methods([base for base in kind.__mro__ if is_ours(base)]).read
    read = read - {"run", "step", "explain"} | {"through_layers", "__getattr__", "__getattribute__"}
    while True:
        members = [x for base in theirs for name, x in vars(base).items() if name in read]
        survey = Survey(members, ignored={"__class__"})  # by which `super` leads to all methods
        if survey.is_opaque or survey.names.read & BY_COMPUTED_NAME:
            return frozenset()
        if survey.names.read <= read:
            unseen = written - read - survey.names.written
            return frozenset(name for name in unseen if not WEIGHT.fullmatch(name))
        read |= survey.names.read


def without_tallies(layer: T, tallies: frozenset[str]) -> T:
    children = tree.children_of(layer) or {}
    own = {name: child for name, child in children.items() if name not in tallies}
    return cast(T, tree.build(type(layer), own))
