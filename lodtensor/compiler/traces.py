"""Keeping the traces of a function for as long as they hold."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from lodtensor.compiler.guard import Guard
from lodtensor.core import tree
from lodtensor.core.graph import Recorder
from lodtensor.core.tensor import LoDTensor

T = TypeVar("T")
MOST_TRACES = 512  # dense input takes one for each shape


class Kept(NamedTuple):
    guard: Guard
    result: Any
    captured: list[LoDTensor]


def _account_for(recording: Recorder, guard: Guard) -> None:
    """Give up if the recording holds a value that may be another next time, unseen."""
    if recording.saw_values:
        guard.give_up("reads a parameter's values in Python")
    for each in recording.captured:
        is_plain = type(each) is LoDTensor and each.device == "cpu"
        if each.version is not None or (is_plain and guard.covers(each.data)):
            continue
        # Of the arrays that a function makes, only a start of zeros is surely no data.
        is_start = is_plain and each in recording.starts and guard.names & {"zeros", "zeros_like"}
        if is_start and not each.data.any():
            guard.watch_array(each.data)  # something out of sight may own it
        else:
            guard.give_up(f"uses a tensor, {each.spec}, that is no argument and no parameter")


class Traces(Generic[T]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.kept: dict[Hashable, Kept] = {}
        self.warnings: list[str] = []  # for `explain`, which clears them first

    def get(
        self, structure: tree.Structure, details: Hashable, trace: Callable[[Recorder], T]
    ) -> tuple[T, list[LoDTensor]]:
        """What `trace` makes for such arguments, and the tensors that the function captured."""
        kept = self.kept.get((structure, details))
        if kept is not None and kept.guard.holds():
            return kept.result, kept.captured
        with Recorder() as recording, explaining_numpy_calls():
            result = trace(recording)
        guard, captured = Guard(self.function, structure), list(recording.captured)
        _account_for(recording, guard)
        if len(self.kept) >= MOST_TRACES:
            self.kept.clear()
        if guard.blind_spot:
            self.warnings = [f"traced on every call, as it {guard.blind_spot}"]
            self.kept.pop((structure, details), None)
        else:
            self.kept[structure, details] = Kept(guard, result, captured)
        return result, captured

    def guard(self, structure: tree.Structure, details: Hashable) -> Guard | None:
        """What tells whether the trace for such arguments still holds, if one is kept."""
        kept = self.kept.get((structure, details))
        return kept.guard if kept else None


def reduced(wrapper: Any, kind: type, *arguments: Any) -> Any:
    """How to pickle a decorated function: by its name if it has taken that, never its traces."""
    name = getattr(wrapper, "__qualname__", "")
    named: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        named = getattr(named, part, None)
    return name if named is wrapper else (kind, arguments)


@contextlib.contextmanager
def explaining_numpy_calls() -> Iterator[None]:
    """NumPy's own complaint about a tensor names neither the line nor the cure."""
    try:
        yield
    except TypeError as error:
        place = error.__traceback__
        while (
            place and place.tb_next and "numpy" not in place.tb_next.tb_frame.f_globals["__name__"]
        ):
            place = place.tb_next
        if place is None or "ufunc" not in str(error) or str(error).endswith("lt.tanh."):
            raise
        raise TypeError(
            f"{place.tb_frame.f_code.co_filename}, line {place.tb_lineno}: a NumPy ufunc cannot "
            "take a traced value. Use lodtensor's function of the same name, such as lt.tanh."
        ) from error
