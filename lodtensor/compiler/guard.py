"""A guard: one generated function that tells whether all that a trace read is still the same.

It walks from weakly held roots, so it keeps no model alive. A user's objects and keys enter it as
constants of its namespace, and never as source text.
"""

import functools
import types
import weakref
from collections.abc import Callable
from typing import NamedTuple

OnDeath = Callable[[object], object]


class Guard(NamedTuple):
    holds: Callable[[], bool]


@functools.lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...]) -> types.CodeType:
    body = "".join(f"        {line}\n" for line in lines)
    # An error means that an item, an attribute or a closure's variable is gone.
    source = f"def holds():\n    try:\n{body}        return True\n    except Exception:\n"
    module = compile(source + "        return False\n", "<guard>", "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))


class Checks:
    """A guard's source, as it is written. Arguments and results are Python expressions."""

    def __init__(self, on_death: OnDeath | None) -> None:
        """`on_death` is called when the guard can never hold again."""
        self.lines: list[str] = []
        self.constants: dict[str, object] = {}
        self.on_death = on_death

    def constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weak(self, value: object) -> str | None:
        """An expression for a value, which gives None once it is gone. Not every type has one."""
        if not type(value).__weakrefoffset__:
            return None
        return self.constant(weakref.ref(value, self.on_death)) + "()"

    def local(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def fail_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return False")

    def require(self, expression: str, value: object) -> None:
        self.fail_if(f"{expression} is not {self.constant(value)}")

    def require_equal(self, expression: str, value: object) -> None:
        self.fail_if(f"{expression} != {self.constant(value)}")

    def guard(self) -> Guard:
        code = _compiled(
            tuple(self.lines)
        ).replace()  # its own, as Python tunes it to the namespace
        return Guard(types.FunctionType(code, self.constants))
