"""Keeping Python's collector away from graphs that live for a moment.

A graph is thousands of objects in cycles. If collections run while it is built, it counts as old,
and only a walk over the whole process can free it.
"""

import functools
import gc
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_is_paused = [False]


def _resume() -> None:
    if _is_paused[0]:
        _is_paused[0] = False
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # the thread that paused it is not in the child


def uncollected(function: Callable[P, T]) -> Callable[P, T]:
    """The collector waits until the function returns."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            _is_paused[0] = True
            gc.disable()
            return function(*args, **kwargs)
        finally:
            _is_paused[0] = False
            gc.enable()

    return run
