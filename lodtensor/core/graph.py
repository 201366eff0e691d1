"""Recording ops as a graph of variables, and cutting Programs out of that graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lodtensor.core.active import Recording, recorder, watcher
from lodtensor.core.context import isolated
from lodtensor.core.op import Op
from lodtensor.core.operands import Results, listed
from lodtensor.core.parameter import latest
from lodtensor.core.program import Program
from lodtensor.core.snapshots import Snapshots
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.core.tracer import Tracer
from lodtensor.jit import sizes
from lodtensor.jit.plan import LIVE
from lodtensor.jit.sizes import user_line


@dataclass(eq=False)
class Call:
    """One use of an op."""

    op: Op
    operands: list[Variable]
    line: str
    results: list[Variable] = field(default_factory=list)


class Variable(Tracer):
    """A value in a graph: an input, or a result of a call. Compare variables with `is`."""

    trace: Recorder
    call: Call | None

    def __new__(cls, trace: Recorder, spec: Spec, call: Call | None = None) -> Variable:
        if spec.shape.count(None) > spec.levels:
            axes = enumerate(spec.shape)
            shape = (
                sizes.unknown() if n is None and not 0 < at <= spec.levels else n for at, n in axes
            )
            spec = spec._replace(shape=tuple(shape))
        self = super().__new__(cls, trace, spec)
        self.call = call
        return self

    @property
    def op(self) -> Op | None:
        return self.call.op if self.call else None

    @property
    def operands(self) -> list[Variable]:
        return self.call.operands if self.call else []


class Recorder(Recording):
    """Inside `with`, ops are recorded and not run. A repeated call is recorded once.

    The function that has the `with` must be `isolated`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[LoDTensor, Variable] = {}  # tensors from outside, and their stand-ins
        self.snapshots, self.conditions = Snapshots(), sizes.Conditions()
        self.latest_version = latest[0]
        self.random_calls: list[Call] = []
        self._results: dict[Hashable, Results] = {}

    def __enter__(self) -> Self:
        self._token = recorder.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        recorder.reset(self._token)
        self.conditions.is_open = False
        super().__exit__()
        if self.saw_values and (outer := recorder.get()):
            outer.saw_values = True

    def input(self, spec: Spec, is_parameter: bool = False, is_quantized: bool = False) -> Variable:
        variable = Variable(self, spec)
        variable.is_parameter, variable.is_quantized = is_parameter, is_quantized
        return variable

    def own(self, value: LoDTensor) -> Variable:
        """The variable for a value, which becomes a captured input if it is from outside."""
        if value.trace is self:
            self.snapshots.require_unchanged(value)
            return value  # type: ignore[return-value]
        if (value := self.snapshots.of(value)) not in self.captured:
            own = self.input(general_spec(value), value.is_parameter, value.is_quantized)
            self.captured.setdefault(value, own)
        return self.captured[value]

    def process(self, op: Op, inputs: Sequence[LoDTensor]) -> Results:
        if tape := watcher.get():  # a snapshot would hide them from it
            tape.refuse_strays(x for at, x in enumerate(inputs) if op.passes_gradient(at))
        operands = [self.own(value) for value in inputs]
        op = op.resized(self.conditions.adopted) if op.symbolic else op
        key = op.key, *map(id, operands)
        if op.is_random or key not in self._results:
            is_ours = Op.classes.get(type(op).__name__) is type(op)
            specs = op.infer(*operands if is_ours else map(self.in_numbers, operands))
            call = Call(op, operands, user_line())
            call.results = [Variable(self, spec, call) for spec in listed(specs)]
            self._results[key] = [*call.results] if type(specs) is list else call.results[0]
            if op.is_random:
                self.random_calls.append(call)
        result = self._results[key]
        return list(result) if type(result) is list else result

    def in_numbers(self, variable: Variable) -> Tracer:
        """For a user's own shape rule, which knows integers and None but no symbols."""
        return Tracer(self, without_symbols(variable.spec))

    def program(self, inputs: Sequence[Variable], outputs: Sequence[LoDTensor]) -> Program:
        """What was recorded. Captured tensors follow the inputs; random draws keep their order."""
        if tape := watcher.get():
            tape.refuse_strays(outputs)
        results = [self.own(value) for value in outputs]
        if arrays := [own for value, own in self.captured.items() if type(value) is LoDTensor]:
            # What follows from snapshots alone may be a view of one, which no caller may get.
            calls = ancestry(results)
            fixed = dependants(arrays, calls) - dependants(inputs, calls)
            results = [self.own(y.copy()) if y in fixed else y for y in results]
        draws = [call.results[0] for call in self.random_calls]
        return between([*inputs, *self.captured.values()], results, first=draws)


def without_symbols(spec: Spec) -> Spec:
    """The spec with each symbol fixed to its example, or else None."""
    return spec.resized(sizes.fixed).resized(lambda size: size if size == LIVE else None)


def general_spec(value: LoDTensor) -> Spec:
    """A value's spec, without the batch size if it is ragged."""
    spec = value.spec
    return Spec((None, *spec.shape[1:]), spec.dtype, spec.levels) if spec.levels else spec


Replacements = Mapping[Variable, Variable]
NONE: Replacements = {}


def _resolve(replaced: Replacements, variable: Variable) -> Variable:
    while variable in replaced:
        variable = replaced[variable]
    return variable


def ancestry(
    outputs: Iterable[Variable],
    inputs: Iterable[Variable] = (),
    replaced: Replacements = NONE,
) -> list[Call]:
    """The calls that lead from `inputs` to `outputs`, in an order in which they can run."""
    given, resolve = set(inputs), functools.partial(_resolve, replaced)
    order: dict[Call, None] = {}
    stack = [(resolve(variable), False) for variable in reversed(list(outputs))]
    while stack:
        variable, operands_done = stack.pop()
        call = variable.call
        if call is None or call in order or variable in given:
            continue
        if operands_done:
            order[call] = None
        else:
            stack.append((variable, True))
            stack += [(resolve(operand), False) for operand in reversed(call.operands)]
    return list(order)


def between(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    first: Sequence[Variable] = (),
    replaced: Replacements = NONE,
) -> Program:
    """The Program that computes `first`, then `outputs`, with some variables replaced."""
    resolve = functools.partial(_resolve, replaced)
    names = {variable: f"in{at}" for at, variable in enumerate(inputs)}
    specs = {f"in{at}": variable.spec for at, variable in enumerate(inputs)}
    ops = []
    for call in ancestry([*first, *outputs], inputs, replaced):
        written = [f"v{len(specs) - len(inputs) + at}" for at in range(len(call.results))]
        ops.append(call.op.wired([names[resolve(each)] for each in call.operands], written))
        for name, result in zip(written, call.results, strict=True):
            names.setdefault(result, name)
            specs[name] = result.spec
    input_names = [f"in{at}" for at in range(len(inputs))]
    return Program(ops, input_names, [names[resolve(each)] for each in outputs], specs)


@isolated
def record(
    function: Callable[..., Sequence[LoDTensor]],
    specs: Iterable[Spec],
    quantized: Container[int] = (),
) -> Program:
    """Trace a function that captures no tensors. `quantized` has the places of such weights."""
    with Recorder() as trace:
        inputs = [trace.input(spec, False, at in quantized) for at, spec in enumerate(specs)]
        return trace.program(inputs, function(*inputs))


def dependants(sources: Iterable[Variable], calls: Iterable[Call]) -> set[Variable]:
    """The sources, and every result of `calls` that is computed from one."""
    found = set(sources)
    for call in calls:
        if not found.isdisjoint(call.operands):
            found.update(call.results)
    return found


def crossing(outputs: Iterable[Variable], is_outside: Callable[[Variable], bool]) -> list[Variable]:
    """The outside variables that the outputs reach first, going backwards."""
    found: dict[Variable, None] = {}
    seen: set[Variable] = set()
    stack = list(outputs)[::-1]
    while stack:
        variable = stack.pop()
        if is_outside(variable):
            found[variable] = None
        elif variable not in seen:
            seen.add(variable)
            stack += reversed(variable.operands)
    return list(found)
