"""Running the ops of a program for one entry of an axis on many entries at once.

An op that treats the entries of an axis alike is the same op with that axis at size 1. Attributes
count axes from the end, so it then also takes any number of such entries along a new first axis.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from lodtensor.core.op import Op, listed
from lodtensor.core.program import Program
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Shape, Spec
from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array, all_hold
from lodtensor.jit.plan import Dims
from lodtensor.jit.sizes import Dim, Size
from lodtensor.ops.broadcast import BroadcastOp, RepeatOp, broadcast
from lodtensor.ops.convolution import ConvOp
from lodtensor.ops.einsum import SameLoDOp
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.index import EVERYTHING, IndexOp, TakeOp
from lodtensor.ops.join import stack
from lodtensor.ops.matmul import BatchedMatMulOp, MatMulOp
from lodtensor.ops.picking import TopIndicesOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.reduce import ReduceOp
from lodtensor.ops.rowwise import RowWiseOp
from lodtensor.ops.sequence.lookup import EmbeddingOp
from lodtensor.ops.sequence.pool import expand_to
from lodtensor.ops.shape import ReshapeOp, TransposeOp, swapaxes
from lodtensor.ops.values import CastOp, ConstantOp, StopGradientOp, ZerosLikeOp, constant
from lodtensor.ops.windows import FrameOp, WindowsOp

ON_NO_AXIS = (
    *(BroadcastOp, CastOp, ElementwiseOp, EmbeddingOp),
    *(SameLoDOp, StopGradientOp, TransposeOp, ZerosLikeOp),
)


def dims(x: LoDTensor) -> Dims:
    """The shape of a dense tensor."""
    return x.shape  # type: ignore[return-value]


class Untraceable(ValueError):
    """No one program serves these feeds. Unless it `is_lasting`, one may serve the next."""

    def __init__(self, reason: str, is_lasting: bool = True) -> None:
        super().__init__(reason)
        self.is_lasting = is_lasting


class RequireOp(RowWiseOp):
    """x, if all flags are true. They say that the program serves each sequence."""

    def compute(self, x: Array, flags: Array) -> Array:
        if not all_hold(lambda each: each, flags):
            raise Untraceable(
                "a sequence is too short or too long for one program, or its feeds disagree on "
                "its length",
                is_lasting=False,
            )
        return x

    def passes_gradient(self, index: int) -> bool:
        return index == 0

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return d_out


def varying_axis(shape: Shape) -> int | None:
    """The axis whose size is no number, counted from the end."""
    axes = [at - len(shape) for at, size in enumerate(shape) if type(size) is not int]
    if len(axes) > 1:
        raise Untraceable("it relates each step to all others, as attention does")
    return axes[0] if axes else None


def entry_for(op: IndexOp, axis: int) -> int | None:
    """The place in an op's key of the entry for an axis of its input, if it has one."""
    places = [at for at, each in enumerate(op.index) if each is not None]
    return places[axis] if -axis <= len(places) else None


def _worked_axes(op: Op, index: int) -> Collection[int] | None:
    """The axes of an input along which an op mixes or moves entries, if that is known."""
    if isinstance(op, ON_NO_AXIS):
        return ()
    if isinstance(op, ReduceOp):
        return op.axes
    if isinstance(op, ConvOp | FrameOp):
        return range(-len(op.padding) - 1, 0)
    if isinstance(op, WindowsOp):
        return range(-len(op.stride) - 1, 0)
    if isinstance(op, BatchedMatMulOp):
        return (-1 - index,)
    if isinstance(op, MatMulOp | TopIndicesOp):
        return (-1,)
    return (axis,) if isinstance(axis := op.attributes.get("axis"), int) else None


def treats_alike(op: Op, operands: Sequence[Spec], results: Sequence[Spec]) -> bool:
    """Whether each entry along the varying axis of the results needs only that of the operands."""
    axes, after = [varying_axis(x.shape) for x in operands], varying_axis(results[0].shape)
    if isinstance(op, ConstantOp):
        return type(op.value) is not Size
    if after is None or not operands:
        return after is None and not op.symbolic and all(axis is None for axis in axes)
    (first, *_), before = operands, axes[0]
    if isinstance(op, ReshapeOp):
        return before is not None and (
            sizes.product(first.shape[:before]) == sizes.product(results[0].shape[:after])  # type: ignore[arg-type]
        )
    if isinstance(op, IndexOp):
        if before is None or (at := entry_for(op, before)) is None:
            return before is not None
        is_forward = isinstance(entry := op.index[at], tuple) and entry[2] in (None, 1)
        return is_forward and first.shape[before] == results[0].shape[after]
    if isinstance(op, TakeOp) and before is None:
        return op.axis == -len(first.shape)
    if isinstance(op, RecurrentOp):
        steps = first.shape[op.dense_layout == "batch_major"]
        shared = op.roles(axes)[3]
        return not first.levels and type(steps) is int and all(axis is None for axis in shared)
    for index, axis in enumerate(axes):
        worked = _worked_axes(op, index)
        if axis is not None and (worked is None or axis in worked or op.is_weight(index)):
            return False
    return any(axis is not None for axis in axes)


def for_one(op: Op, operands: Sequence[Spec], size: Dim) -> Op:
    """An op that `treats_alike`, for a varying size of 1."""

    def number(own: Size) -> Dim:
        if type(factor := sizes.exact_quotient(own, size)) is not int:
            raise Untraceable(f"its {type(op).__name__} depends on a size that varies")
        return factor

    if isinstance(op, IndexOp) and (axis := varying_axis(operands[0].shape)) is not None:
        key = [EVERYTHING if at == entry_for(op, axis) else k for at, k in enumerate(op.index)]
        op = IndexOp(tuple(key), inputs=op.inputs, outputs=op.outputs)
    return op.resized(number) if op.symbolic else op


def mapped(op: Op, operands: Sequence[LoDTensor], own: Sequence[bool]) -> list[LoDTensor]:
    """An op on each entry of the first axis of the operands that are `own`. Others are shared."""
    anchor = operands[own.index(True)]
    if isinstance(op, RecurrentOp):
        return _mapped_recurrence(op, operands, own, anchor)
    if isinstance(op, TakeOp) and own[1] and not own[0] and op.axis == -operands[0].ndim:
        table, ids = operands
        return [EmbeddingOp()(ids + (ids < 0) * dims(table)[0], table)]
    if isinstance(op, MatMulOp) and own[1] and not operands[2:] and operands[0].ndim > own[0] + 1:
        x, w = operands
        w = swapaxes(w, -1, -2) if op.transposed else w
        w = ReshapeOp(2, (1,) * (x.ndim - own[0] - 2) + dims(w)[1:])(w)
        return [BatchedMatMulOp()(x, w)]
    if any(is_own and op.is_weight(at) for at, is_own in enumerate(own)):
        raise Untraceable(f"its {type(op).__name__} has a weight that differs between sequences")
    if isinstance(op, BatchedMatMulOp | BroadcastOp):  # these line their operands up from the end
        rank = max(x.ndim - is_own for x, is_own in zip(operands, own, strict=True))
        operands = [
            ReshapeOp(x.ndim - 1, (1,) * (rank + 1 - x.ndim) + dims(x)[1:])(x) if is_own else x
            for x, is_own in zip(operands, own, strict=True)
        ]
        if isinstance(op, BroadcastOp) and not own[1]:
            return [op(operands[0], RepeatOp()(operands[1], anchor))]
        return [op(*operands)]
    with Stepping(anchor, RepeatOp(), expand_to) as step:
        pairs = zip(operands, own, strict=True)
        results = op(*[step.wrap(x) if is_own else x for x, is_own in pairs])
        return [step.batch(y) for y in listed(results)]


def _mapped_recurrence(
    op: RecurrentOp, operands: Sequence[LoDTensor], own: Sequence[bool], anchor: LoDTensor
) -> list[LoDTensor]:
    """The sequences of all entries are one batch."""
    if operands[0].levels or op.dense_layout == "step" or any(op.roles(own)[3]):
        raise Untraceable("it has a recurrence with lengths or weights of its own")
    is_time_major, inputs = op.dense_layout == "time_major", list(operands)
    count = dims(operands[0])[own[0] + is_time_major]
    for at, x in enumerate(operands):
        if not op.is_weight(at):
            x = x if own[at] else RepeatOp()(x, anchor)
            x = swapaxes(x, 1, 2) if is_time_major and at < op.inlinks else x
            inputs[at] = ReshapeOp(x.ndim, (-1, *dims(x)[2:]))(x)
    results = op.recast(type(op), dense_layout="batch_major")(*inputs)
    results = [ReshapeOp(y.ndim, (-1, count, *dims(y)[1:]))(y) for y in results]
    return [
        swapaxes(y, 1, 2) if is_time_major and at < op.outlinks else y
        for at, y in enumerate(results)
    ]


def unrolled(program: Program, inputs: Sequence[LoDTensor], most: int) -> list[LoDTensor]:
    """Run a program of fixed shapes, with the steps of its short recurrences written out."""
    values = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        operands = [values[name] for name in op.inputs]
        if isinstance(op, RecurrentOp) and 0 < _steps(op, operands[0]) <= most:
            results = _written_out(op, operands, most)
        elif isinstance(op, RepeatOp):  # it counts the first axis, which may not stay the first
            x, like = operands
            results = [broadcast(x, constant(False, bool, (dims(like)[0], *dims(x))))]
        else:
            results = listed(op(*operands))
        values.update(zip(op.outputs, results, strict=True))
    return [values[name] for name in program.outputs]


def _steps(op: RecurrentOp, x: LoDTensor) -> int:
    is_dense = not (x.levels or op.shared_boot) and op.dense_layout != "step"
    return int(dims(x)[op.dense_layout == "batch_major"]) if is_dense else 0


def _written_out(op: RecurrentOp, operands: Sequence[LoDTensor], most: int) -> list[LoDTensor]:
    inlinks, state, contexts, shared = op.roles(operands)
    axis, order = int(op.dense_layout == "batch_major"), -1 if op.reverse else 1
    steps = []
    for t in range(_steps(op, inlinks[0]))[::order]:
        items = [x[:, t] if axis else x[t] for x in inlinks]
        results = unrolled(op.step_net, [*items, *state, *contexts, *shared], most)
        steps.append(results[: op.outlinks])
        state = results[op.outlinks :]
    return [*(stack(each, axis) for each in zip(*steps[::order], strict=True)), *state]
