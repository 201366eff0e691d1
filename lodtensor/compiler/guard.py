"""A guard: one generated function that tells whether all that a trace read is still the same.

It walks from weakly held roots, so it keeps no model alive.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from lodtensor.compiler.source import Source

OnDeath = Callable[[object], object]


class Guard(NamedTuple):
    holds: Callable[[], bool]


class Checks(Source):
    def __init__(self, on_death: OnDeath | None) -> None:
        """`on_death` is called when the guard can never hold again."""
        super().__init__(failure="False")
        self.on_death = on_death

    def weak(self, value: object) -> str | None:
        """An expression for a value, which gives None once it is gone. Not every type has one."""
        if not type(value).__weakrefoffset__:
            return None
        return self.constant(weakref.ref(value, self.on_death)) + "()"

    def guard(self) -> Guard:
        self.fail_on_errors()
        return Guard(self.function([], "True"))
