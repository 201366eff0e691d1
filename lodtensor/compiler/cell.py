"""`cell`: a step function, run along whole batches of sequences."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodtensor.compiler.fusion.hoist import CellOp, report
from lodtensor.compiler.step_net import NeedsWiderState, Signature, StepNet, trace_step
from lodtensor.compiler.traces import Kept, Traces, reduced, weakened
from lodtensor.core import tree
from lodtensor.core.graph import general_spec
from lodtensor.core.op import as_operands, outline_of, recorder
from lodtensor.core.stepping import PerSequence, Stepping
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor
from lodtensor.ops.elementwise import where
from lodtensor.ops.levels import add_levels
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.recurrent.layout import Layout
from lodtensor.ops.values import FLOAT64, cast, default_float, float_type

NUMBERS = (int, float)
MOST_KNOWN = 256


class Application(NamedTuple):
    """A cell's op for some arguments, its inputs, and the structure of (output, state)."""

    op: RecurrentOp
    inputs: list[LoDTensor]
    structure: tree.Structure

    def run(self) -> Any:
        op = run = self.op
        # A trace keeps the op whole for the passes, unless it would then repeat random draws.
        if type(op) is CellOp and (recorder.get() is None or op.is_random):
            run = op.run_as_traced  # type: ignore[assignment]
        return tree.unflatten(self.structure, run(*self.inputs))


class Known(NamedTuple):
    """What `Cell.apply` found for arguments of the same outlines. `dtypes` are the state's."""

    kept: Kept[StepNet]
    op: RecurrentOp
    dtypes: list[Any]
    structure: tree.Structure


class Cell(tree.Wrapper):
    """A step function as a recurrence. See `cell`."""

    parts = ("function", "fuse")

    def __init__(self, function: Callable[..., Any], fuse: bool = True) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.fuse = function, fuse
        self.traces: Traces[StepNet] = Traces(function, is_step=True)
        self.known: dict[Hashable, Known] = {}

    def __call__(
        self,
        p: Any,
        x: Any,
        state: Any = None,
        *,
        init: Any = None,
        context: Any = None,
        reset: Any = None,
        reverse: bool = False,
        level: int = -1,
        batch_first: bool = False,
    ) -> tuple[Any, Any]:
        """Run along every sequence of x. Returns the outputs, cut like x, and the last state.

        x is ragged, or dense (T, B, ...), or with `batch_first` (B, T, ...). `state` has a row for
        each sequence; `init` is one start for all. `context` has an entry for each sequence.
        `reset` has a flag for each row of x, and goes back to `init` before the flagged ones.
        `level=0` on nested input steps over sub-sequences.
        """
        step = _outer_step(x)
        if step is None:
            dense = "batch_major" if batch_first else "time_major"
            return self.apply(p, x, state, init, context, reset, dense, level, reverse).run()
        # Inside another cell's step, x is one sequence: run all of that step's at once.
        x, context, reset = (_batched(step, each) for each in (x, context, reset))
        first = tree.flatten(x)[0][0]
        outer = Layout.of(first, "batch_major", level).levels - 1
        if state is not None or _outer_step(init) is not None:
            state = _batched(step, init if state is None else state)
        result = self.apply(p, x, state, init, context, reset, "batch_major", level, reverse).run()
        last = tree.map_leaves(lambda leaf: add_levels(leaf, first, max(outer, 0)), result[1])
        return tree.map_leaves(step.wrap, (result[0], last))

    def step(
        self,
        p: Any,
        x: Any,
        state: Any = None,
        *,
        init: Any = None,
        context: Any = None,
        reset: Any = None,
    ) -> tuple[Any, Any]:
        """One step for each row of a dense x of shape (B, ...): for streams and for generation."""
        if _outer_step((x, state, context)) is None:
            if any(as_tensor(leaf).levels for leaf in tree.flatten(x)[0]):
                raise ValueError("step: x must be dense (B, ...). For sequences, call the cell.")
            return self.apply(p, x, state, init, context, reset, "step").run()
        state = init if state is None else state
        if reset is not None:
            leaves, structure = tree.flatten(state)
            pairs = zip(tree.leaves_like(structure, init, "init"), leaves, strict=True)
            state = tree.unflatten(structure, [where(reset, *pair) for pair in pairs])
        return self.function(p, x, state, *(() if context is None else (context,)))

    def explain(self, p: Any, x: Any, state: Any = None, **options: Any) -> str:
        """For the arguments of a call: the step net, and how it is fused or why it is not."""
        options.pop("batch_first", None)  # the step net is the same
        self.traces.warnings = []
        op = self.apply(p, x, state, **options).op
        lines = report(op) if self.fuse else ["not fused: fuse=False"]
        return "\n".join([str(op.step_net), *lines, *self.traces.warnings])

    def apply(
        self,
        p: Any,
        x: Any,
        state: Any = None,
        init: Any = None,
        context: Any = None,
        reset: Any = None,
        dense_layout: str = "time_major",
        level: int = -1,
        reverse: bool = False,
    ) -> Application:
        """Trace the step for these arguments, and make the op without running it."""
        if init is None and (state is None or reset is not None):
            raise TypeError(
                "reset= goes back to init=, which is missing."
                if reset is not None
                else "A cell needs a start: init= for all sequences alike, or a state for each."
            )
        parts = [
            tree.flatten(p),
            tree.flatten(x),
            tree.flatten(init if state is None else state, NUMBERS),
            *([] if context is None else [tree.flatten(context)]),
        ]
        structure = tree.joined(parts)[1]
        shared, inlinks, boots, *rest = [as_operands(part[0]) for part in parts]
        contexts = rest[0] if rest else []
        adapting = _adapting(parts[2][0], shared if state is None else ())
        outlines = (*map(outline_of, (*shared, *inlinks, *boots, *contexts)),)
        options = state is None, reset is None, dense_layout, level, bool(reverse), adapting
        key = structure, outlines, options, default_float.get()
        if (known := self.known.get(key)) and (captured := known.kept.captured()) is not None:
            self.traces.misses = 0
            inputs = [*inlinks, *map(cast, boots, known.dtypes), *contexts, *shared]
            return Application(known.op, inputs + captured, known.structure)
        is_plain = reset is None and not any(boot.levels for boot in boots)
        if not inlinks:
            raise TypeError(f"A cell's input must hold at least one tensor, but is {x!r}.")
        layout = Layout.of(inlinks[0], dense_layout, level)
        dtypes = [each.dtype for each in (*shared, *inlinks, *contexts) if each.dtype.kind == "f"]
        dtype = float_type(*dtypes or (boot.dtype for boot in boots))
        boots = [
            cast(b, dtype if adapts else float_type(dtype, b.dtype)) if b.dtype.kind == "f" else b
            for b, adapts in zip(boots, adapting, strict=True)
        ]
        boots = boots if state is None else [boot.rows() if boot.levels else boot for boot in boots]
        inits = []
        if reset is not None:
            flags, first = cast(reset, bool), inlinks[0]
            are_rows = layout.levels and not (flags.levels or first.trace or flags.trace)
            if are_rows and flags.shape[:1] != (steps := layout.outer_data_shape(first)):
                raise ValueError(f"reset has shape {flags.shape}, but needs {steps[0]} flags.")
            inlinks.append(flags if flags.levels else add_levels(flags, inlinks[0], layout.levels))
            inits = [as_tensor(each) for each in tree.leaves_like(parts[2][1], init, "init")]

        op: Any = RecurrentOp(None, len(inlinks), len(boots), len(contexts), dense_layout, level)  # type: ignore[arg-type]
        op.reverse, op.shared_boot = bool(reverse), state is None
        op.check_batch(*inlinks, *boots, *contexts)
        while True:
            starts = [cast(each, boot.dtype) for each, boot in zip(inits, boots, strict=False)]
            signature = Signature(
                tuple(map(layout.item_spec, inlinks)),
                tuple(Spec(boot.shape[state is not None :], boot.dtype) for boot in boots),
                tuple(Spec(each.shape[1:], each.dtype, each.levels) for each in contexts),
                tuple(map(general_spec, (*shared, *starts))),
                reset is not None,
                dtype,
            )
            tracing = functools.partial(trace_step, self.function, structure, signature)
            try:
                net, captured = self.traces.get(structure, signature, tracing)
            except NeedsWiderState as wider:
                boots[wider.args[0]] = cast(boots[wider.args[0]], wider.args[1])
                continue
            op = op.recast(CellOp if self.fuse else RecurrentOp, step_net=net.program).frozen()
            results = tuple, None, (net.output, parts[2][1])
            if is_plain and (kept := self.traces.kept.get((structure, signature))):
                if len(self.known) >= MOST_KNOWN:
                    self.known.clear()
                self.known[weakened(key)] = Known(kept, op, [b.dtype for b in boots], results)
            inputs = [*inlinks, *boots, *contexts, *shared, *starts, *captured]
            return Application(op, inputs, results)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        """As a method, a cell takes its module as `p`."""
        if instance is None:
            return self
        bound: Any = functools.partial(self, instance)
        bound.step = types.MethodType(self.step, instance)
        bound.explain = types.MethodType(self.explain, instance)
        return bound

    def __reduce__(self) -> Any:
        return reduced(self, Cell, self.function, self.fuse)


def _adapting(starts: list[Any], weights: Sequence[LoDTensor]) -> tuple[bool, ...]:
    """Which starts ask for no precision: a Python number, and `np.zeros(size)` beside weights."""
    flags = []
    for start in starts:
        is_double = type(start) is np.ndarray and start.dtype is FLOAT64 and bool(weights)
        flags.append(not np.count_nonzero(start) if is_double else type(start) is float)
    return tuple(flags)


def _outer_step(values: Any) -> Stepping | None:
    """The step that some of these values belong to."""
    leaves = [values] if isinstance(values, LoDTensor) else tree.flatten(values)[0]
    return next((leaf.trace for leaf in leaves if isinstance(leaf, PerSequence)), None)  # type: ignore[return-value]


def _batched(step: Stepping, values: Any) -> Any:
    return tree.map_leaves(lambda leaf: step.batch(as_tensor(leaf)), values)


def cell(function: Callable[..., Any] | None = None, *, fuse: bool = True) -> Any:
    """Turn `step(p, x, state) -> (output, state)` into a recurrence over batches of sequences.

    The step sees one row of one sequence, and each argument may be a tree. It is traced and
    compiled into a fused loop, forward and backward. With `fuse=False` it runs step by step.

    >>> @cell
    ... def running_sum(p, x, total):
    ...     return total + x, total + x
    >>> x = lt.LoDTensor.from_sequences([[1.0, 2.0, 3.0], [10.0]])
    >>> y, total = running_sum(None, x, init=0.0)
    >>> y.data, total.data
    (array([ 1.,  3.,  6., 10.]), array([ 6., 10.]))
    """
    return functools.partial(Cell, fuse=fuse) if function is None else Cell(function, fuse)
