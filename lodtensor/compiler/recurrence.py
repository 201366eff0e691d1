"""From a step function and the arguments of a call to the op that runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lodtensor.compiler.fusion.hoist import CellOp, hoisted, report
from lodtensor.compiler.fusion.lower import Lines
from lodtensor.compiler.origins import is_ours
from lodtensor.compiler.step_net import NUMBERS, NeedsWiderState, Signature, StepNet, trace_step
from lodtensor.compiler.traces import Traces, place_of
from lodtensor.core import tree
from lodtensor.core.active import recorder
from lodtensor.core.forms import Tree
from lodtensor.core.graph import general_spec, without_symbols
from lodtensor.core.operands import as_operands
from lodtensor.core.slow import warn_slow
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor
from lodtensor.ops.levels import add_levels
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.recurrent.layout import Layout
from lodtensor.ops.values import FLOAT64, cast, float_type

# Starts that ask for no precision: a Python number, and `np.zeros(size)` if it is beside weights.
NUMBER, ZEROS = "number", "zeros"
Kinds = tuple[str | None, ...]

Stepped = tuple[Tree, Tree]  # the output and the state
Step = Callable[..., Stepped]


def with_kinds(init: object) -> tuple[object, Kinds]:
    """`init=` with arrays for its numbers, so that one trace serves all, and what each leaf was."""
    leaves, structure = tree.flatten(init, NUMBERS)
    kinds = []
    for each in leaves:
        is_zeros = type(each) is np.ndarray and each.dtype is FLOAT64 and not np.count_nonzero(each)
        kinds.append(ZEROS if is_zeros else NUMBER if type(each) is float else None)
    if recorder.get() is None and not set(NUMBERS).isdisjoint(map(type, leaves)):
        init = tree.unflatten(structure, [np.array(x) if type(x) in NUMBERS else x for x in leaves])
    return init, tuple(kinds)


class Application(NamedTuple):
    """A cell's op for some arguments, its inputs, and the structure of (output, state)."""

    op: RecurrentOp
    inputs: list[LoDTensor]
    structure: tree.Structure
    recurrence: Recurrence
    lines: Lines

    def run(self) -> Stepped:
        op = self.op
        run: Callable[..., list[LoDTensor]] = op
        if type(op) is CellOp and (refusal := hoisted(op.step_net, op.counts).refusal):
            self.recurrence.warn(refusal.located(self.lines))
        # A trace keeps the op whole for the passes, unless it would then repeat random draws.
        if type(op) is CellOp and (recorder.get() is None or op.is_random):
            run = op.run_as_traced
        results: Stepped = tree.unflatten(self.structure, run(*self.inputs))
        return results


class Recurrence:
    """A step function and its traces."""

    def __init__(self, function: Step, fuse: bool = True) -> None:
        self.function, self.fuse = function, fuse
        self.traces: Traces[StepNet] = Traces(function, is_step=True)
        self.has_warned = False

    def warn(self, cause: str) -> None:
        if not (self.has_warned or is_ours(self.function)):
            self.has_warned = True
            warn_slow(
                f"{place_of(self.function)}: this cell runs step by step in Python, since {cause}. "
                "Write that part with other functions, compute it before the loop and pass it in "
                "x, or use lt.cell(fuse=False) to accept the speed."
            )

    def explain(self, p: Tree, x: Tree, state: Tree = None, **options: Tree) -> str:
        """For the arguments of a call: the step net, and how it is fused or why it is not."""
        options.pop("batch_first", None)  # the step net is the same
        self.traces.warnings = []
        op, *_, places = self.apply(p, x, state, **options)
        lines = report(op, lines=places) if self.fuse else ["not fused: fuse=False"]
        return "\n".join([str(op.step_net), *lines, *self.traces.warnings])

    def apply(
        self,
        p: Tree,
        x: Tree,
        state: Tree = None,
        init: Tree = None,
        context: Tree = None,
        reset: Tree = None,
        dense_layout: str = "time_major",
        level: int = -1,
        reverse: bool = False,
        kinds: Kinds | None = None,
    ) -> Application:
        """Trace the step for these arguments, and make the op without running it.

        `kinds` are those of `init`, from before a trace hid its values.
        """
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
        kinds = (None,) * len(boots) if state is not None else kinds or with_kinds(init)[1]
        adapting = [each == NUMBER or (each == ZEROS and bool(shared)) for each in kinds]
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
            flags = cast(reset, bool)
            inlinks.append(flags if flags.levels else add_levels(flags, inlinks[0], layout.levels))
            inits = [as_tensor(each) for each in tree.leaves_like(parts[2][1], init, "init")]

        op = RecurrentOp(None, len(inlinks), len(boots), len(contexts), dense_layout, level)  # type: ignore[arg-type]
        op.reverse, op.shared_boot = bool(reverse), state is None
        op.check_batch(*inlinks, *boots, *contexts)
        while True:
            starts = [cast(each, boot.dtype) for each, boot in zip(inits, boots, strict=False)]
            roles = (
                map(layout.item_spec, inlinks),
                (Spec(boot.shape[state is not None :], boot.dtype) for boot in boots),
                (Spec(each.shape[1:], each.dtype, each.levels) for each in contexts),
                map(general_spec, (*shared, *starts)),
            )
            xs, states, wholes, others = (tuple(map(without_symbols, specs)) for specs in roles)
            signature = Signature(
                *(xs, states, wholes, others),
                tuple(each.is_parameter for each in (*shared, *starts)),
                reset is not None,
                dtype,
            )
            tracing = functools.partial(trace_step, self.function, structure, signature)
            try:
                net, captured, _ = self.traces.get(structure, signature, tracing)
            except NeedsWiderState as wider:
                boots[wider.args[0]] = cast(boots[wider.args[0]], wider.args[1])
                continue
            op = op.recast(CellOp if self.fuse else RecurrentOp, step_net=net.program).frozen()
            results = tuple, None, (net.output, parts[2][1])
            inputs = [*inlinks, *boots, *contexts, *shared, *starts, *captured]
            op = op.for_quantized(*inputs) if any(x.is_quantized for x in inputs) else op
            return Application(op, inputs, results, self, net.lines)
