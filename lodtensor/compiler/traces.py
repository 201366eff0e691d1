"""Keeping the traces of a function for as long as they hold."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from lodtensor.compiler.guard import Guard
from lodtensor.core import tree
from lodtensor.core.graph import Recorder
from lodtensor.core.tensor import LoDTensor

T = TypeVar("T")
MOST_TRACES = 64


class Traces(Generic[T]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.kept: dict[Hashable, tuple[Guard, T, list[LoDTensor]]] = {}

    def get(
        self, structure: tree.Structure, details: Hashable, trace: Callable[[Recorder], T]
    ) -> tuple[T, list[LoDTensor]]:
        """What `trace` makes for such arguments, and the tensors that the function captured."""
        entry = self.kept.get((structure, details))
        if entry is not None and entry[0].holds():
            return entry[1:]
        with Recorder() as recording, explaining_numpy_calls():
            result = trace(recording)
        guard, captured = Guard(self.function, structure), list(recording.captured)
        guard.is_blind |= recording.saw_values or any(each.version is None for each in captured)
        if len(self.kept) >= MOST_TRACES:
            self.kept.clear()
        if guard.is_blind:
            self.kept.pop((structure, details), None)
        else:
            self.kept[structure, details] = guard, result, captured
        return result, captured

    def guard(self, structure: tree.Structure, details: Hashable) -> Guard | None:
        """What tells whether the trace for such arguments still holds, if one is kept."""
        return self.kept.get((structure, details), [None])[0]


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
