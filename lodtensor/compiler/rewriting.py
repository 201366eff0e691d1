"""Applying rules to a Program until none fires. Rules never touch the wiring themselves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeGuard, TypeVar, cast

from lodtensor.compiler.patterns import Pattern, matches, spelt
from lodtensor.core.context import isolated
from lodtensor.core.graph import Call, Recorder, Variable, ancestry, between
from lodtensor.core.op import Op
from lodtensor.core.operands import Results, listed
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor

Kind = TypeVar("Kind", bound=Op, covariant=True)

# For the results of one call, or for any variables. None declines.
Replacement: TypeAlias = Results | dict[Variable, LoDTensor] | None


class Result(Variable, Generic[Kind]):
    """The type of a variable that is known to come from an op of some kind."""

    call: Call
    op: Kind


def made_by(variable: Variable, *kinds: type[Kind]) -> TypeGuard[Result[Kind]]:
    return isinstance(variable.op, kinds)


def recorded(values: Iterable[LoDTensor]) -> list[Variable]:
    """What ops have given for variables, which is variables again."""
    return cast("list[Variable]", list(values))


class Graph:
    """The calls between some variables. While their trace is open, ops on them add to it.

    Each input has a bit mask, and the `kind` of a variable is the union of those it depends on.
    """

    def __init__(
        self,
        inputs: list[Variable],
        outputs: list[Variable],
        kinds: Sequence[int],
        draws: Sequence[Variable] = (),
    ) -> None:
        self.inputs, self.outputs, self.draws = inputs, outputs, draws
        self.calls = ancestry([*draws, *outputs], inputs)
        self._kinds = dict(zip(inputs, kinds, strict=True))
        self.readers: dict[Variable, list[Call | None]] = defaultdict(list)  # None is the caller
        self.lenders: set[Variable] = set()  # of which some call takes only the shape
        for call in self.calls:
            for at, operand in enumerate(call.operands):
                if call.op.reads(at):
                    self.readers[operand].append(call)
                else:
                    self.lenders.add(operand)
        for output in self.outputs:
            self.readers[output].append(None)

    @staticmethod
    def of(program: Program, trace: Recorder, kinds: Sequence[int] = ()) -> Graph:
        inputs = [trace.input(spec) for spec in program.input_specs]
        outputs = recorded(program(*inputs))
        draws = [call.results[0] for call in trace.random_calls]
        return Graph(inputs, outputs, kinds or [0] * len(inputs), draws)

    def kind(self, variable: Variable) -> int:
        for call in () if variable in self._kinds else ancestry([variable], self._kinds):
            kind = 0
            for operand in call.operands:
                kind |= self._kinds[operand]
            self._kinds.update(dict.fromkeys(call.results, kind))
        return self._kinds[variable]

    def is_private(self, *variables: Variable) -> bool:
        """Whether only one call reads each, so that replacing that call saves computing it."""
        return all(len(self.readers[variable]) == 1 for variable in variables)


class Rule(NamedTuple):
    pattern: Pattern
    replacement: Callable[..., Replacement]


def rewrite(spelling: Callable[..., Pattern]) -> Callable[[Callable[..., Replacement]], Rule]:
    """Make a rule of `replacement(graph, found, **wildcards)`."""
    return lambda replacement: Rule(spelt(spelling), replacement)


@isolated
def apply_rules(
    program: Program, rules: Sequence[Rule], kinds: Sequence[int] = (), log: list[str] | None = None
) -> Program:
    """Rewrite until nothing changes, earlier rules first. Repeated and dead ops go too."""
    while True:
        with Recorder() as trace:
            graph = Graph.of(program, trace, kinds)
            replaced: dict[Variable, Variable] = {}
            for rule in rules:
                if replaced := _sweep(graph, rule, log):
                    break
            program = between(graph.inputs, graph.outputs, graph.draws, replaced)
        if not replaced:
            return program


def _sweep(graph: Graph, rule: Rule, log: list[str] | None) -> dict[Variable, Variable]:
    replaced: dict[Variable, Variable] = {}
    for call in reversed(graph.calls):
        found = call.results[0]
        for bound in () if found in replaced else matches(rule.pattern, found, {}):
            new = rule.replacement(graph, found, **bound)
            if new is None:
                continue
            olds, news = (
                (new, new.values()) if isinstance(new, dict) else (call.results, listed(new))
            )
            pairs = zip(olds, recorded(news), strict=True)
            if changes := {old: each for old, each in pairs if old is not each}:
                replaced |= changes
                if log is not None:
                    log.append(rule.replacement.__name__)
                break
    return replaced
