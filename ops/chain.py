"""Running a function made of element-wise ops as one pass over memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lodtensor.core.graph import record
from lodtensor.core.op import open_tapes, recorder, watcher
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import math
from lodtensor.jit.cpu import chains
from lodtensor.ops.values import FLOAT64, ConstantOp

Function = Callable[..., LoDTensor]


@functools.cache
def _traced(function: Function, count: int) -> tuple[list[int], tuple[chains.Step, ...]] | None:
    """The arguments that a function reads and its steps, or None if there is nothing to gain."""
    program = record(lambda *inputs: [function(*inputs)], [Spec((), FLOAT64)] * count)
    read = {name for op in program.ops for name in op.inputs}
    used = [at for at, name in enumerate(program.inputs) if name in read]
    places = {program.inputs[at]: place for place, at in enumerate(used)}
    steps: list[chains.Step] = []
    for op in program.ops:
        if isinstance(op, ConstantOp):
            steps.append(chains.Step(float(op.value)))
        elif hasattr(math, name := getattr(op, "function", "")):
            steps.append(chains.Step(name, tuple(places[each] for each in op.inputs)))
        else:
            return None
        places[op.outputs[0]] = chains.MOST_OPERANDS + len(steps) - 1
    is_chain = sum(bool(step.arguments) for step in steps) > 1
    return (used, tuple(steps)) if is_chain and len(used) <= chains.MOST_OPERANDS else None


def _are_alike(inputs: list[Any]) -> bool:
    """Whether all are floats on the CPU that are cut like the first, or single numbers."""
    first = inputs[0]
    for each in inputs:
        if each.trace or type(each.data) is not np.ndarray or each.dtype != first.dtype:
            return False
        if each.data.ndim and (each.lod is not first.lod or each.data.shape != first.data.shape):
            return False
    return first.dtype.char in "fd"


def in_one_pass(function: Function, *inputs: LoDTensor) -> LoDTensor:
    """`function(*inputs)`. Traces, and inputs of any unusual kind, still see each of its ops."""
    if recorder.get() is None and watcher.get() is None and not open_tapes:
        used, steps = _traced(function, len(inputs)) or ((), ())
        if steps and _are_alike(operands := [inputs[at] for at in used]):
            return wrap(chains.run(steps, *[each.data for each in operands]), operands[0].lod)
    return function(*inputs)
