"""What some code does with names, read from its bytecode."""

import dis
import functools
import itertools
import types
from collections import defaultdict
from dataclasses import dataclass, field

_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"}
_LOADS = {*_GLOBALS, *_ATTRIBUTES, "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_STORES = {"STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"}
# Ways to a global that do not show which one is meant.
_INDIRECT = {"globals", "eval", "exec", "modules", "__globals__", "f_globals"}


@dataclass
class Names:
    """Variables, attributes and strings alike, since a string may be given to `getattr`."""

    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)  # as by `a.b = 1`, `a.b += 1` or `a.append(1)`
    whole: set[str] = field(default_factory=set)  # read for more than one of their attributes
    attributes: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    globals: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)

    def update(self, other: "Names") -> None:
        self.read |= other.read
        self.written |= other.written
        self.whole |= other.whole
        self.globals |= other.globals
        self.imports |= other.imports
        for name, attributes in other.attributes.items():
            self.attributes[name] |= attributes

    def read_from(self, name: str | None) -> set[str]:
        """The attributes that may be read from what goes by a name."""
        is_direct = name in self.attributes and name not in self.whole
        return self.attributes[name] if name and is_direct else self.read


def _start(step: dis.Instruction) -> tuple[int | None, int | None] | None:
    at = step.positions
    return (at.lineno, at.col_offset) if at and at.col_offset is not None else None


def _tallies(steps: list[dis.Instruction]) -> set[tuple[int | None, int | None] | None]:
    """Where the statements start that only add to something. Their target starts there too."""
    appends = {_start(s) for s in steps if s.opname in _ATTRIBUTES and s.argval == "append"}
    pairs = itertools.pairwise(steps)
    unused = {_start(a) for a, b in pairs if (a.opname, b.opname) == ("CALL", "POP_TOP")}
    in_place = {_start(s) for s in steps if s.opname == "BINARY_OP" and s.argrepr == "+="}
    return (appends & unused | in_place) - {None}


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    names, tallies = Names(), _tallies(steps)
    for step, after in itertools.pairwise(steps):
        kind, name = step.opname, step.argval
        if kind in _LOADS:
            (names.written if _start(step) in tallies else names.read).add(name)
            if after.opname in _ATTRIBUTES:
                names.attributes[name].add(after.argval)
            else:
                names.whole.add(name)
            if kind in _GLOBALS:
                names.globals.add(name)
        elif kind in _STORES:
            names.written.add(name)
        elif kind == "IMPORT_NAME":
            names.imports.update((name, name.partition(".")[0]))
    strings = {step.argval for step in steps if step.opname == "IMPORT_FROM"}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names.update(names_in(constant))
        else:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            strings.update(item for item in items if isinstance(item, str))
    names.read |= strings
    names.whole |= strings
    if names.read & _INDIRECT:
        names.globals |= names.read
    return names
