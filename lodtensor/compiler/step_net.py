"""Tracing a step function into a step net."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lodtensor.compiler.fusion.lower import Lines
from lodtensor.compiler.traces import place_of
from lodtensor.core import tree
from lodtensor.core.context import isolated
from lodtensor.core.forms import Tree
from lodtensor.core.graph import Recorder, Variable, ancestry
from lodtensor.core.program import Program
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.stepping import PerSequence, Stepping, batched_spec
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor
from lodtensor.jit.plan import DType
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.elementwise import where
from lodtensor.ops.sequence.pool import expand_to
from lodtensor.ops.values import cast, constant, default_float

NUMBERS = (bool, int, float)  # of Python, which a state may hold


class Signature(NamedTuple):
    """One sequence's view of a step's arguments: the specs of their leaves, by role.

    With `resets`, the last in-link holds the flags and the last shared values are the `init`.
    """

    inlinks: tuple[Spec, ...]
    memories: tuple[Spec, ...]
    contexts: tuple[Spec, ...]
    shared: tuple[Spec, ...]
    is_parameter: tuple[bool, ...]  # of the shared values
    resets: bool
    dtype: DType


class StepNet(NamedTuple):
    program: Program
    output: tree.Structure
    lines: Lines

    def serves(self, values: Sequence[LoDTensor]) -> bool:
        return True  # its widths are all in its signature


class NeedsWiderState(Exception):
    """The step returned its state in a dtype that the given one cannot hold: (index, dtype)."""


@isolated
def trace_step(
    function: Callable[..., Tree], structure: tree.Branch, signature: Signature, trace: Recorder
) -> StepNet:
    """`structure` is that of (p, x, state), and of context if there is one."""
    roles = [[trace.input(batched_spec(spec)) for spec in specs] for specs in signature[:3]]
    shared = list(map(trace.input, signature.shared, signature.is_parameter))
    state_structure = structure[2][2]
    default_float.set(signature.dtype)
    with Stepping(roles[0][0], RepeatOp(), expand_to) as step:
        xs, memories, contexts = (step.wrap([*role]) for role in roles)
        own, starts = shared, memories
        if signature.resets:
            flags, count = xs.pop(), len(shared) - len(memories)
            own, starts = shared[:count], restarted(flags, shared[count:], memories)
        result = function(*tree.unflatten(structure, [*own, *xs, *starts, *contexts]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"{place_of(function)}: a step must return a pair: (output, state).")
        outputs, output_structure = tree.flatten(result[0], numbers=(float,))
        new = _next_state(function, state_structure, memories, result[1])
        results = [step.batch(_tensor(each, signature.dtype)) for each in (*outputs, *new)]
    for value in trace.captured:
        if isinstance(value, PerSequence):
            raise TypeError(
                f"{place_of(function)}: an inner cell cannot capture a value of the outer step. "
                "Pass it as context=."
            )
    inputs = [variable for role in roles for variable in role]
    lines: Lines = {call.op.key: call.line for call in reversed(ancestry(map(trace.own, results)))}
    return StepNet(trace.program([*inputs, *shared], results), output_structure, lines)


def restarted(flag: LoDTensor, inits: Sequence[Tree], state: Sequence[Tree]) -> list[LoDTensor]:
    """Inside a step, the leaves of the state, or those of `init` if the row is flagged."""
    if any(size != 1 for size in flag.shape):
        raise ValueError(
            f"reset= needs one flag for each row of x, but has shape {flag.shape} for each. "
            "To reset a part of the state, pass the flags in x and use lt.where in the step."
        )
    flag = flag.reshape(()) if flag.ndim else flag
    return [where(flag, init, old) for init, old in zip(inits, state, strict=True)]


def _tensor(value: Tree, dtype: DType) -> LoDTensor:
    return constant(value, dtype) if type(value) in (int, float) else as_tensor(value)


def _next_state(
    function: Callable[..., Tree], structure: tree.Structure, old: list[LoDTensor], state: Tree
) -> list[LoDTensor]:
    what = f"{place_of(function)}: the state that a step returns"
    leaves = tree.leaves_like(structure, state, what)
    nested = any(isinstance(leaf, tuple | list | dict | type(None)) for leaf in leaves)
    if nested or len(tree.flatten(state, NUMBERS)[0]) != len(old):
        raise ValueError(f"{what} must have the structure of the one it was given.")
    new: list[LoDTensor] = []
    for path, before, leaf in zip(tree.paths(structure, "state"), old, leaves, strict=True):
        after = _tensor(leaf, before.dtype)
        if not shapes_agree(after.shape, before.shape):
            batch = getattr(after, "batch", None)
            line = (
                batch.call.line
                if isinstance(batch, Variable) and batch.call
                else place_of(function)
            )
            raise ValueError(
                f"{line}: {path} has shape {before.shape} before the step and {after.shape} after "
                "it, but a state must keep its shape."
            )
        if not np.can_cast(
            after.dtype, before.dtype, "same_kind" if after.dtype.kind != "f" else "safe"
        ):
            raise NeedsWiderState(len(new), after.dtype)
        new.append(cast(after, before.dtype))
    return new
