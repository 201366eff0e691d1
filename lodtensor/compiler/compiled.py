"""`compile`: trace a function to a Program, rewrite it, and run that."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from lodtensor.compiler.fusion.hoist import CellOp, report
from lodtensor.compiler.passes import attention, dense, loops, step, tables
from lodtensor.compiler.passes.constants import fold_constants
from lodtensor.compiler.rewriting import apply_rules
from lodtensor.compiler.traces import MOST_TRACES, Traces, reduced
from lodtensor.core import tree
from lodtensor.core.graph import Recorder, general_spec
from lodtensor.core.op import as_operands, recorder, watcher
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor

RULES = [
    step.absorb_transpose,
    dense.fuse_bias,
    attention.fuse_attention_lstm,
    loops.drop_unread_outlinks,
    loops.project_in_loop,
    tables.project_table_of_loop,
    tables.project_table,
    dense.fuse_activation,
]
LAST_RULES = [loops.fuse_loop, loops.join_directions]


class Optimised(NamedTuple):
    program: Program
    fired: list[str]  # the name of a rule for each time it fired
    cells: list[CellOp]


@functools.lru_cache(maxsize=MOST_TRACES)
def optimise(program: Program, is_parameter: tuple[bool, ...]) -> Optimised:
    """Run all passes on a traced program, knowing which of its inputs are parameters."""
    kinds, fired = [int(not each) for each in is_parameter], list[str]()
    program = apply_rules(program, RULES, kinds, fired)
    cells = [op for op in program.ops if isinstance(op, CellOp)]
    program = apply_rules(program, LAST_RULES, kinds, fired)
    return Optimised(fold_constants(program, kinds), fired, cells)


class Traced(NamedTuple):
    program: Program
    output: tree.Structure
    arguments: int  # how many of the program's inputs are arguments, and not captured


class Compiled(tree.Wrapper):
    """A function that runs as an optimised Program. See `compile`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.traces: Traces[Traced] = Traces(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if recorder.get() is None:
            traced, inputs = self.trace(*args, **kwargs)
            if traced is not None and not _has_aliases(traced, inputs):
                return tree.unflatten(traced.output, _optimised(traced, inputs).program(*inputs))
        return self.function(*args, **kwargs)  # it becomes part of an outer trace or gradient

    def trace(self, *args: Any, **kwargs: Any) -> tuple[Any, list[LoDTensor]]:
        """The function as it was written, and its inputs; None if any of them is itself traced."""
        leaves, structure = tree.flatten((args, kwargs))
        values = as_operands(leaves)
        if any([value.trace for value in values]):  # noqa: C419 (a generator is slower)
            return None, values
        # A parameter is one variable, wherever it appears.
        firsts: dict[LoDTensor, int] = {}
        sources = [
            firsts.setdefault(v, at) if v.is_parameter else None for at, v in enumerate(values)
        ]

        def record(trace: Recorder) -> Traced:
            inputs = [trace.input(general_spec(value), value.is_parameter) for value in values]
            seen = [
                own if at is None else inputs[at] for own, at in zip(inputs, sources, strict=True)
            ]
            args, kwargs = tree.unflatten(structure, seen)
            trace.snapshots.note_arguments(inputs, values)
            outputs, output = tree.flatten(self.function(*args, **kwargs))
            trace.snapshots.require_unchanged(*inputs)
            return Traced(trace.program(inputs, as_operands(outputs)), output, len(inputs))

        # The outline of a dense value is its spec, and quicker to make.
        details = *[general_spec(v) if v.levels else v.outline for v in values], *sources
        traced, captured = self.traces.get(structure, details, record)
        return None if any(value.trace for value in captured) else traced, values + captured

    def program(self, *args: Any, **kwargs: Any) -> Program:
        """The optimised Program for these arguments."""
        return _optimised(*self.trace(*args, **kwargs)).program

    def explain(self, *args: Any, **kwargs: Any) -> str:
        """The program before and after the passes, what was fused, and what was not and why."""
        self.traces.warnings = []
        traced, inputs = self.trace(*args, **kwargs)
        program, fired, cells = _optimised(traced, inputs)
        rewrites = ", ".join(f"{name} x{count}" for name, count in Counter(fired).items())
        lines = ["Before:", str(traced.program), "", "After:", str(program), ""]
        lines.append(f"Rewrites: {rewrites or 'none'}")
        lines += [f"{op} {report(op, backward=False)[0]}" for op in cells]
        return "\n".join(lines + self.traces.warnings)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, it takes its module as the first argument."""
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> Any:
        return reduced(self, Compiled, self.function)


def _has_aliases(traced: Traced, inputs: list[LoDTensor]) -> bool:
    """Whether a parameter is also known by a way that a gradient of the program would miss."""
    if (tape := watcher.get()) and not tape.aliases.keys().isdisjoint(inputs):
        return True
    captured = inputs[traced.arguments :]
    return bool(captured) and not set(captured).isdisjoint(inputs[: traced.arguments])


def _optimised(traced: Traced, inputs: list[LoDTensor]) -> Optimised:
    return optimise(traced.program, tuple([value.is_parameter for value in inputs]))


def compile(function: Callable[..., Any]) -> Compiled:
    """Trace a function of tensors, fuse its ops and fold its constants.

    One trace serves all lengths and all sizes of a ragged batch. Whatever the function captures
    is read on every call. Python's side effects happen only while tracing.

    >>> w = lt.parameter(np.eye(2))
    >>> fast = compile(lambda x: lt.relu(x @ w + 1))
    >>> fast(np.array([[1.0, -2.0]])).data
    array([[2., 0.]])
    """
    return Compiled(function)
