"""One trace of a function: for some tree of arguments, and all sizes that meet its conditions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from lodtensor.compiler.calls import ProgramOp
from lodtensor.compiler.executable import Executable
from lodtensor.compiler.source import Source
from lodtensor.core import tree
from lodtensor.core.forms import Tree
from lodtensor.core.graph import Recorder, Variable, record
from lodtensor.core.lazy import lazy
from lodtensor.core.operands import as_operands
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.jit import sizes
from lodtensor.jit.sizes import Size


def free_axes(value: LoDTensor) -> range:
    """The axes whose sizes a trace leaves open. A weight's and a ragged row's are its type."""
    return range(0 if value.is_parameter else 1 if value.levels else value.ndim)


def general_outline(values: Sequence[LoDTensor]) -> Hashable:
    """What a trace knows of its arguments. A parameter is one variable, wherever it appears."""
    firsts: dict[LoDTensor, int] = {}
    return tuple(
        [
            (x.outline, firsts.setdefault(x, at)) if x.is_parameter
            else (x.dtype, x.levels, x.row_shape if x.levels else x.ndim)
            for at, x in enumerate(values)
        ]
    )  # fmt: skip


class Specialisation:
    def __init__(
        self,
        function: Callable[..., object],
        structure: tree.Structure,
        values: Sequence[LoDTensor],
        trace: Recorder,
    ) -> None:
        """Trace `function` on the tuple that `structure` makes of the values."""
        conditions, inputs = trace.conditions, []
        seen: dict[LoDTensor | int, Variable] = {}
        for x in values:
            free = [
                conditions.new(size, is_free=x.levels > 0)
                for size in sizes.as_static(x.shape[: len(free_axes(x))])
            ]
            spec = x.spec._replace(shape=(*free, *x.shape[len(free) :]))
            inputs.append(trace.input(spec, x.is_parameter, x.is_quantized))
            seen.setdefault(x if x.is_parameter else len(inputs), inputs[-1])
        given = [seen[x if x.is_parameter else at] for at, x in enumerate(values, 1)]
        trace.snapshots.note_arguments(inputs, values)
        outputs, self.output = _flattened(function(*tree.unflatten(structure, given)))
        trace.snapshots.require_unchanged(*inputs)
        program = trace.program(inputs, _apart(as_operands(outputs), inputs))
        # From here on the symbols have no examples, so the passes can rely on none.
        plain = {name: sizes.symbol(name) for name in conditions.examples}

        def resolved(spec: Spec) -> Spec:
            return spec.resized(lambda size: sizes.substitute(sizes.settled(size), plain))

        self.program = record(program, map(resolved, program.input_specs))
        self.symbols, self.required = list(conditions.examples), list(conditions.required)
        is_parameter = [x.is_parameter for x in (*values, *trace.captured)]
        self.op = ProgramOp(self.program, tuple(is_parameter))
        self.entries: dict[Executable, Callable[..., object]] = {}  # see `compiler.entries`

    @lazy
    def _meets_conditions(self) -> Callable[..., bool]:
        return Source("False").function(self.symbols, " and ".join(self.required))

    def serves(self, values: Sequence[LoDTensor]) -> bool:
        """For arguments of the same general outline."""
        return not self.required or self._meets_conditions(
            *[size for x in values for size in x.shape[: len(free_axes(x))]]
        )


def _apart(outputs: list[LoDTensor], inputs: Sequence[LoDTensor]) -> list[LoDTensor]:
    """A repeated call is recorded once, but its results must not share their memory."""
    latest: dict[LoDTensor, LoDTensor] = {}
    given, results = set(inputs), []
    for each in outputs:
        is_computed = each.trace and each not in given and each.dtype.kind != "O"
        latest[each] = latest[each].copy() if is_computed and each in latest else each
        results.append(latest[each])
    return results


def _flattened(result: object) -> tuple[list[Tree], tree.Structure]:
    """A size among the results is a number like any other, and so a part of the structure."""
    leaves, structure = tree.flatten(result, numbers=(Size,))
    if Size not in map(type, leaves):
        return leaves, structure
    return tree.flatten(
        tree.unflatten(structure, [int(x) if type(x) is Size else x for x in leaves])
    )
