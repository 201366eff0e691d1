"""Keeping the traces of a function for as long as they hold."""

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from lodtensor.compiler.guard import Guard
from lodtensor.core import tree
from lodtensor.core.graph import Recorder
from lodtensor.core.tensor import LoDTensor, wrap

T = TypeVar("T")
MOST_TRACES = 512  # dense input takes one for each shape


class Kept(NamedTuple):
    guard: Guard
    result: Any
    captured: list[LoDTensor]
    zeros: list[int]  # which of the captured tensors are zeros that the function made


def _account_for(captured: list[LoDTensor], guard: Guard) -> list[int]:
    """Blind the guard to a tensor that may be another next time, and return which are zeros.

    Of the arrays that a function makes itself, only zeros are common and surely no data.
    """
    zeros = []
    for at, each in enumerate(captured):
        if each.version is not None or guard.is_blind:
            continue
        if type(each) is not LoDTensor or each.device != "cpu":
            guard.is_blind = True
        elif not guard.covers(each.data):
            guard.is_blind = bool(each.levels or each.data.any())
            guard.watch_array(each.data)  # something out of sight may own it
            zeros.append(at)
    guard.is_blind |= guard.may_draw and bool(guard.arrays)
    return zeros


class Traces(Generic[T]):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.kept: dict[Hashable, Kept] = {}

    def get(
        self, structure: tree.Structure, details: Hashable, trace: Callable[[Recorder], T]
    ) -> tuple[T, list[LoDTensor]]:
        """What `trace` makes for such arguments, and the tensors that the function captured."""
        kept = self.kept.get((structure, details))
        if kept is not None and kept.guard.holds():
            return kept.result, _renewed(kept.captured, kept.zeros)
        with Recorder() as recording, explaining_numpy_calls():
            result = trace(recording)
        guard, captured = Guard(self.function, structure), list(recording.captured)
        guard.is_blind |= recording.saw_values
        zeros = _account_for(captured, guard)
        if len(self.kept) >= MOST_TRACES:
            self.kept.clear()
        if guard.is_blind:
            self.kept.pop((structure, details), None)
            return result, captured
        self.kept[structure, details] = Kept(guard, result, captured, zeros)
        return result, _renewed(captured, zeros)

    def guard(self, structure: tree.Structure, details: Hashable) -> Guard | None:
        """What tells whether the trace for such arguments still holds, if one is kept."""
        return self.kept.get((structure, details), [None])[0]


def _renewed(captured: list[LoDTensor], zeros: list[int]) -> list[LoDTensor]:
    """Each call gets its own zeros, since it may hand them to the caller."""
    captured = captured.copy()
    for at in zeros:
        captured[at] = wrap(captured[at].data.copy())
    return captured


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
