"""Running a function made of element-wise ops as one pass over memory."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from lodtensor.core.active import open_tapes, recorder
from lodtensor.core.graph import record
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import native, typed
from lodtensor.jit.planned import Planned
from lodtensor.ops.values import FLOAT64, ConstantOp

Function = Callable[..., LoDTensor]


def _read_by(program: Program) -> list[int]:
    read = {*program.outputs, *(name for op in program.ops for name in op.inputs)}
    return [at for at, name in enumerate(program.inputs) if name in read]


def arguments_read(function: Function, count: int) -> list[int]:
    """Which of its arguments a function of floats uses."""
    return _read_by(record(lambda *inputs: [function(*inputs)], [Spec((), FLOAT64)] * count))


@functools.cache
def _traced(function: Function, dtype: np.dtype, count: int) -> tuple[list[int], Program] | None:
    """The arguments that a function reads and its program, or None if there is nothing to gain."""
    program = record(lambda *inputs: [function(*inputs)], [Spec((), dtype)] * count)
    names = [getattr(op, "function", "") for op in program.ops if type(op) is not ConstantOp]
    if len(names) < 2 or not all(typed.is_supported(name, dtype) for name in names):
        return None
    used = _read_by(program)
    return used, Program(program.ops, [program.inputs[at] for at in used], program.outputs)


def _lowered(program: Program, *arrays: Planned) -> list[Planned]:
    return [cast(Planned, program(*map(wrap, arrays))[0].data)]


def _are_alike(inputs: Sequence[LoDTensor], first: LoDTensor) -> bool:
    """Whether all are on the CPU, and are cut like the first or are single numbers."""
    for each in inputs:
        if each.trace or type(each.data) is not np.ndarray or each.dtype != first.dtype:
            return False
        if each.data.ndim and (each.lod is not first.lod or each.data.shape != first.data.shape):
            return False
    return True


def in_one_pass(function: Function, *inputs: LoDTensor) -> LoDTensor:
    """`function(*inputs)`. Traces, and inputs of any unusual kind, still see each of its ops."""
    is_free = recorder.get() is None and not open_tapes and inputs[0].dtype.char in "fd"
    if is_free and (traced := _traced(function, inputs[0].dtype, len(inputs))):
        operands = [inputs[at] for at in traced[0]]
        if _are_alike(operands, first := operands[0]):
            (y,) = native.run(_lowered, traced[1], *[each.data for each in operands])
            return wrap(y, first.lod)
    return function(*inputs)
