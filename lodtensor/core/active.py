"""The traces that see an op even when none of its inputs is their tracer."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from threading import get_ident
from typing import TypeVar

from lodtensor.core.context import within
from lodtensor.core.operands import Results, listed
from lodtensor.core.tensor import LoDTensor, is_float
from lodtensor.core.trace import Trace
from lodtensor.jit.sizes import user_line

T = TypeVar("T")

# While this thread records a Program, every op goes into it, even one on constants alone.
recorder: ContextVar[Recording | None] = ContextVar("recorder", default=None)

# The tape whose parameters count as watched however the function reaches them.
watcher: ContextVar[Watching | None] = ContextVar("watcher", default=None)

# The same for all threads. A pool's worker has no `watcher`, and looks like any other thread.
open_tapes: set[weakref.ref[Watching]] = set()


class Recording(Trace):
    """What parameters know of a `Recorder`."""

    latest_version: int  # a parameter with a later one was made in this trace
    saw_values = False  # whether Python read a parameter, so that the graph depends on it


class Watching(Trace):
    """The part of a `Tape` that follows its parameters into closures and other threads."""

    def __init__(self) -> None:
        super().__init__()
        self.aliases: dict[LoDTensor, LoDTensor] = {}  # parameters, and what stands for them
        self.outer, self.thread = watcher.get(), get_ident()
        self.strays: dict[int, weakref.ref[LoDTensor]] = {}  # by id; see `note_strays`

    def standing_in(
        self, watched: Mapping[LoDTensor, LoDTensor], function: Callable[..., T], *arguments: object
    ) -> T:
        """Call a function in which ops on these parameters see their watched values."""
        outer = self.outer.aliases if self.outer else {}
        if not (watched or outer):
            return function(*arguments)
        self.aliases = {raw: watched.get(own, own) for raw, own in outer.items()} | dict(watched)
        reference = weakref.ref(self, open_tapes.discard)
        try:
            open_tapes.add(reference)
            return within(watcher, self, function, *arguments)
        finally:
            open_tapes.discard(reference)
            self.aliases = {}  # they refer back to the tape, which would keep every activation

    def note_strays(
        self, passes_gradient: Callable[[int], bool], inputs: Sequence[LoDTensor], result: Results
    ) -> None:
        """Mark what another thread computes from our parameters, in case it ends up here."""
        aliases = self.aliases if get_ident() != self.thread else ()
        strays = self.strays
        if not (aliases or strays):
            return
        for at, value in enumerate(inputs):
            if (value in aliases or id(value) in strays) and passes_gradient(at):
                for y in listed(result):
                    if y.trace is not self and is_float(y) and y not in aliases:
                        strays[id(y)] = weakref.ref(y, functools.partial(strays.pop, id(y)))
                return

    def refuse_strays(self, values: Iterable[LoDTensor]) -> None:
        if found := [value.spec for value in values if id(value) in self.strays]:
            raise RuntimeError(
                f"{user_line()}: a value of {found[0]} was computed on another thread from a "
                "parameter that it reached through a closure, so its gradient was not recorded. "
                "Hand that thread the model that the differentiated function receives as its "
                "argument, or use lt.stop_gradient on the value."
            )
