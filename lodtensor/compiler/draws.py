"""Noticing that Python or NumPy drew a random number, which a trace would freeze."""

import os
import pickle
import random
import sys
import types
from collections.abc import Callable
from typing import TypeVar

import numpy as np

T = TypeVar("T")
GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)


def _state(generator: object) -> bytes:
    return b"" if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


class Generators:
    """The generators that a function can reach, and their states before it runs."""

    def __init__(self) -> None:
        self.states: dict[object, bytes] = {}
        self.may_seed = False  # whether it may also make one, or ask the system for random bytes
        self.has_seeded = False
        self.is_unsure = False  # whether a user's profiler kept us from finding that out

    def add(self, generator: object) -> None:
        self.states[generator] = _state(generator)
        self.may_seed |= isinstance(generator, random.SystemRandom)

    def have_moved(self) -> bool:
        return any(_state(generator) != state for generator, state in self.states.items())

    def listening(self, function: Callable[[], T]) -> T:
        """Call a function, and note if it takes a seed from the system, as no state shows that."""
        hook = sys.getprofile()
        outer = getattr(hook, "__self__", None)  # a step is traced inside its caller's trace
        self.is_unsure = self.may_seed and hook is not None and not isinstance(outer, Generators)
        if self.is_unsure or not self.may_seed:
            return function()
        try:
            sys.setprofile(self._hear)
            return function()
        finally:
            sys.setprofile(hook)
            if isinstance(outer, Generators):
                outer.has_seeded |= self.has_seeded

    def _hear(self, frame: types.FrameType, event: str, called: object) -> None:
        is_reseeding = event == "call" and frame.f_code is random.Random.seed.__code__
        if called is os.urandom or (is_reseeding and frame.f_locals["a"] is None):
            self.has_seeded = True
