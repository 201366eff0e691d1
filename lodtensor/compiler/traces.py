"""Keeping the traces of a function for as long as they hold."""

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from lodtensor.compiler.guard import Guard
from lodtensor.compiler.origins import is_ours
from lodtensor.compiler.survey import Survey
from lodtensor.core import tree
from lodtensor.core.advice import explaining_numpy_calls
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder
from lodtensor.core.parameter import latest
from lodtensor.core.program import Program
from lodtensor.core.slow import warn_slow
from lodtensor.core.snapshots import same_bits
from lodtensor.core.tensor import LoDTensor, Opaque
from lodtensor.core.tracer import Tracer
from lodtensor.jit import arrays

MOST_TRACES = 512
MOST_MISSES = 8  # calls in a row, on tensors of the same shapes, that may need a trace unremarked

DRAWS = "draws random numbers in Python"
CAPTURES = "captures a value that is being traced or differentiated"
MEETS_OTHERS = "meets another Python value in an argument or a captured variable each time"
FIXES_A_SIZE = "needs a size that keeps changing as a Python number"
CHANGES = "changes something that it also reads"


class Traced(Protocol):
    @property
    def program(self) -> Program: ...

    def serves(self, values: Sequence[LoDTensor]) -> bool:
        """Whether the sizes of some arguments meet its conditions."""


T = TypeVar("T", bound=Traced)
Reference = Callable[[], Any]  # a tensor, unless the guard fails since it has died
Reduced = str | tuple[type, tuple[object, ...]]


class Kept(NamedTuple, Generic[T]):
    guard: Guard
    result: T
    references: list[Reference]  # to the captured tensors; weak ones to others' parameters

    def captured(self) -> list[LoDTensor] | None:
        """The tensors that the function captured, or None if the trace no longer holds."""
        values = [each() for each in self.references] if self.references else []
        return values if self.guard.holds() else None


def weakened(key: Hashable) -> Hashable:
    """An equal key that keeps no fixed part of a tree alive. A guard tells if an id is reused."""
    if type(key) is tuple:
        return tuple(map(weakened, key))
    return str(key) if type(key) is tree.Fixed else key


class Traces(Generic[T]):
    """With `is_step`, one run of the function stands for many, so they must all be alike."""

    def __init__(
        self, function: Callable[..., object], is_step: bool = False, warns: bool = True
    ) -> None:
        self.function, self.is_step, self.warns = function, is_step, warns
        self.kept: dict[Hashable, list[Kept[T]]] = {}  # which differ in their conditions
        self.warnings: list[str] = []  # for `explain`, which clears them first
        self.misses = 0  # whoever uses a kept trace sets this to 0
        self._last_details: Hashable = None
        self._warned: set[str] = set()
        self._repeats = False  # whether two traces of the step were seen to agree

    def get(
        self,
        structure: tree.Structure,
        details: Hashable,
        trace: Callable[[Recorder], T],
        values: Sequence[LoDTensor] = (),
    ) -> tuple[T, list[LoDTensor], Kept[T] | None]:
        """What `trace` makes for such arguments, the tensors that it captured, and its record."""
        others = self.kept.get((structure, details), [])
        for kept in others:
            if kept.result.serves(values):
                if (captured := kept.captured()) is not None:
                    self.misses = 0
                    return kept.result, captured, kept
                others = []
                break
        self.kept.pop(key := (weakened(structure), details), None)
        self.misses = self.misses + 1 if details == self._last_details else 1
        self._last_details = details
        run = _Run(self, structure, trace, functools.partial(self.kept.pop, key))
        cause = self._obstacle(run)
        if cause is CAPTURES and not self.is_step:  # it just becomes part of the outer trace
            return run.result, run.captured, None
        new = None
        if run.guard and not cause:
            if len(self.kept) >= MOST_TRACES:
                self.kept.clear()
            new = Kept(run.guard, run.result, run.references())
            self.kept[key] = [new, *others[: MOST_TRACES - 1]]
        if cause or (self.misses >= MOST_MISSES and not is_ours(self.function)):
            self._warn(
                cause or (FIXES_A_SIZE if others else MEETS_OTHERS if run.guard else CHANGES)
            )
        return run.result, run.captured, new

    def _obstacle(self, run: "_Run[T]") -> str:
        """Why no trace of the function can be kept, if there is such a reason."""
        survey, generators = run.survey, run.survey.generators
        own = [x for x in run.captured if type(x) is Opaque and x.value not in generators.states]
        draws = generators.have_moved() or (generators.has_seeded and not own)
        is_doubtful = survey.is_opaque or generators.is_unsure or not run.guard
        if not draws and (
            run.made_parameters or (self.is_step and is_doubtful and not self._repeats)
        ):
            draws = not run.repeats()
            self._repeats = not draws
        if draws and self.is_step:
            raise TypeError(
                f"{place_of(self.function)}: this step {DRAWS}, or reads something else that "
                "changes from one run to the next. A step runs once for all rows, so they would "
                "all get the same value. Draw an array beforehand and pass it as a part of x, or "
                "give the generator to lt.dropout or lt.bernoulli."
            )
        if draws:
            return DRAWS
        if own or generators.is_unsure:
            return "makes a random generator"
        if run.saw_values:
            return "reads a parameter's values in Python"
        if any(isinstance(each, Tracer) for each in run.captured):
            return CAPTURES
        return survey.blind_spot

    def _warn(self, cause: str) -> None:
        self.warnings = [f"traced on every call, as it {cause}"]
        # One function of ours serves many users' steps.
        if self.warns and (key := cause if is_ours(self.function) else "") not in self._warned:
            self._warned.add(key)
            warn_slow(
                f"{place_of(self.function)}: this function is {self.warnings[0]}. Do that outside "
                "the function, and pass the result in as an array or an lt.parameter."
            )


class _Run(Generic[T]):
    """One trace of a function, and what was seen before and after it."""

    def __init__(
        self,
        traces: Traces[T],
        structure: tree.Structure,
        trace: Callable[[Recorder], T],
        on_death: Callable[[object], object],
    ) -> None:
        roots = [traces.function, *tree.fixed_parts(structure)]
        self.survey = survey = Survey(roots, on_death)
        self.trace, surveys, version = trace, [survey], latest[0]
        if survey.write_only and not survey.blind_spot:
            surveys.append(Survey(roots, on_death, ignored=survey.write_only))
        survey.generators.may_seed |= survey.is_opaque and traces.is_step
        # Code out of sight, as in a worker thread, may use these with no op being recorded.
        self.presumed = survey.parameters if survey.is_opaque and not traces.is_step else []
        self.result, recording = survey.generators.listening(self.record)
        self.captured, self.saw_values = list(recording.captured), recording.saw_values
        self.made_parameters = any(
            x.version is not None and x.version > version
            for x in set(self.captured).difference(survey.parameters)
        )
        # None if something changed meanwhile, since the trace may have read it before or after.
        guards = (each.checks.guard() for each in surveys)
        self.guard = next((guard for guard in guards if guard.holds()), None)

    @isolated
    def record(self) -> tuple[T, Recorder]:
        with Recorder() as recording, explaining_numpy_calls():
            for parameter in self.presumed:
                recording.own(parameter)
            return self.trace(recording), recording

    def repeats(self) -> bool:
        """Whether a second trace is like the first."""
        result, recording = self.record()
        pairs = zip(self.captured, recording.captured, strict=False)
        return result.program == self.result.program and all(
            a is b
            or a.trace
            or type(a) is Opaque
            or same_bits(arrays.to_host(a._data), arrays.to_host(b._data))
            for a, b in pairs
        )

    def references(self) -> list[Reference]:
        watched = set(self.survey.parameters)
        return [
            weakref.ref(x) if x in watched else itertools.repeat(x).__next__ for x in self.captured
        ]


def place_of(function: Callable[..., object]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else type(function).__name__


def reduced(wrapper: object, kind: type, *arguments: object) -> Reduced:
    """How to pickle a decorated function: by its name if it has taken that, never its traces."""
    name = getattr(wrapper, "__qualname__", "")
    named: object = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        named = getattr(named, part, None)
    return name if named is wrapper else (kind, arguments)
