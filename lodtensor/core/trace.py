"""The base of all that intercept ops: recording, differentiating and stepping."""

import itertools
from collections.abc import Callable
from typing import Self

_depths = itertools.count()


class Trace:
    """Intercepts the ops on its tracers. The trace that began last is asked first."""

    # A subclass's method, which takes an op and its inputs and returns the op's results.
    process: Callable[..., object]

    def __init__(self) -> None:
        self.depth = next(_depths)
        self.is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_open = False
