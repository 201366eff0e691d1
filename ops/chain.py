"""Running a function made of element-wise ops as one pass over memory."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from lodtensor.core.active import recorder
from lodtensor.core.graph import record
from lodtensor.core.op import common
from lodtensor.core.program import Program
from lodtensor.core.tape import Tape, Watched
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import native, typed
from lodtensor.jit.arrays import Array
from lodtensor.jit.planned import Planned
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.values import FLOAT64, ConstantOp

Function = Callable[..., LoDTensor]


def _read_by(program: Program) -> list[int]:
    read = {*program.outputs, *(name for op in program.ops for name in op.inputs)}
    return [at for at, name in enumerate(program.inputs) if name in read]


def arguments_read(function: Function, count: int) -> list[int]:
    """Which of its arguments a function of floats uses."""
    return _read_by(record(lambda *inputs: [function(*inputs)], [Spec((), FLOAT64)] * count))


class ChainOp(RowWiseOp):
    """Element-wise ops on inputs that broadcast to the first. Each gradient is a chain too."""

    program: Program

    def compute(self, *arrays: Array) -> Array:
        return native.run(_lowered, self.program, *arrays)[0]

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return unbroadcast(in_one_pass(_rule(self.program, index), d_out, *inputs), inputs[index])


def _lowered(program: Program, *arrays: Planned) -> list[Planned]:
    return [cast(Planned, program(*map(wrap, arrays))[0].data)]


@functools.cache
def _rule(program: Program, index: int) -> Function:
    def gradient(d_out: LoDTensor, *inputs: LoDTensor) -> LoDTensor:
        with Tape() as tape:
            x = tape.watch(inputs[index])
            outputs = program(*inputs[:index], x, *inputs[index + 1 :])
        (d_x,) = tape.pull_back(outputs, [d_out], [x])
        return d_out * 0.0 if d_x is None else d_x

    return gradient


@functools.cache
def _traced(function: Function, dtype: np.dtype, count: int) -> tuple[list[int], ChainOp] | None:
    """The arguments that a function reads and its op, or None if there is nothing to gain."""
    if dtype.char not in "fd":
        return None
    program = record(lambda *inputs: [function(*inputs)], [Spec((), dtype)] * count)
    names = [getattr(op, "function", "") for op in program.ops if type(op) is not ConstantOp]
    if len(names) < 2 or not all(typed.is_supported(name, dtype) for name in names):
        return None
    used = _read_by(program)
    inputs = [program.inputs[at] for at in used]
    return used, common(ChainOp, Program(program.ops, inputs, program.outputs))


def _are_alike(inputs: Sequence[LoDTensor], dtype: np.dtype) -> bool:
    """Whether all are on the CPU, and are cut like the first or are the last axes of its rows."""
    first = None
    for each in inputs:
        each = each.value if type(each) is Watched else each
        if each.trace or type(data := each._data) is not np.ndarray or data.dtype != dtype:
            return False
        if first is None:
            first = each
        elif data.ndim:
            shape = first._data.shape
            is_cut_alike = each._lod is first._lod and data.shape == shape
            if not is_cut_alike and (each._lod or data.shape != shape[1:][-data.ndim :]):
                return False
    return True


def in_one_pass(function: Function, *inputs: LoDTensor) -> LoDTensor:
    """`function(*inputs)`. Traces, and inputs of any unusual kind, still see each of its ops."""
    if recorder.get() is None and (
        traced := _traced(function, dtype := inputs[0].dtype, len(inputs))
    ):
        operands = list(map(inputs.__getitem__, traced[0]))
        if _are_alike(operands, dtype):
            return traced[1](*operands)
    return function(*inputs)
