"""Setting a context variable so that no Ctrl-C can leave it set.

An interrupt can land between `set` and `try`, or inside `finally`. `Context.run` restores the
caller's context in C, so a variable is only ever set in a copy of that.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
V = TypeVar("V")


def within(variable: ContextVar[V], value: V, function: Callable[..., T], *arguments: object) -> T:
    """Call a function with a variable set."""
    context = copy_context()
    context.run(variable.set, value)
    return context.run(function, *arguments)


def isolated(function: Callable[P, T]) -> Callable[P, T]:
    """For a function that sets a variable in its body, as `with Recorder()` does."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return copy_context().run(function, *args, **kwargs)

    return run
