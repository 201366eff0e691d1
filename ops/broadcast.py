"""Repeating values along axes, and the sums that undo it."""

import numpy as np

from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Shape, Spec, wrap
from lodtensor.jit import reductions
from lodtensor.jit.arrays import Array, filled
from lodtensor.ops.rowwise import RowWiseOp, size_of


class BroadcastOp(RowWiseOp):
    """x, repeated to the shape and LoD of `like`. With `shares`, that may be a read-only view."""

    shares: bool = False

    def shape(self, x: LoDTensor, like: LoDTensor) -> Shape:
        return like.shape

    def compute(self, x: Array, like: Array) -> Array:
        return (repeated if self.shares else filled)(x, like.shape)

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor, like: LoDTensor
    ) -> LoDTensor:
        return unbroadcast(d_out, x)


class SumToOp(Op):
    """The sum of x over all the axes along which `like` would be repeated to match it."""

    is_native, lower_positions = True, Op.lower

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        return Spec(like.shape, x.dtype, like.levels)

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        data, shape = x.data, like.data.shape
        aligned, own = (1,) * (data.ndim - len(shape)) + shape, data.shape
        axes = tuple([axis for axis, size in enumerate(aligned) if size == 1 != own[axis]])
        if axes or not shape:  # a total is a value of its own, even of one element
            data = reductions.reduce("sum", data, axes) if axes else data.copy()
        return wrap(data.reshape(shape), like.lod)

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor, like: LoDTensor
    ) -> LoDTensor:
        return broadcast(d_out, x, shares=True)


class RepeatOp(Op):
    """A copy of the dense x for each entry of `like`: (len(like), *x.shape)."""

    is_native, is_cheap, lower_positions = True, True, Op.lower

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        if x.levels:
            raise ValueError(
                "A ragged tensor cannot be shared by all sequences of a step. Pass it as context=."
            )
        return Spec((like.shape[0], *x.shape), x.dtype)

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        return wrap(filled(x.data, (size_of(like, 0), *x.data.shape)))

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor, like: LoDTensor
    ) -> LoDTensor:
        return unbroadcast(d_out, x)


def repeated(x: Array, shape: tuple[int, ...]) -> Array:
    """`np.broadcast_to` for a contiguous array on the CPU, in a fifth of its time."""
    if type(x) is not np.ndarray or not (x.flags.c_contiguous and x.size):
        return filled(x, shape)
    steps = [step if size > 1 else 0 for size, step in zip(x.shape, x.strides, strict=True)]
    view = np.ndarray(shape, x.dtype, x, 0, [0] * (len(shape) - x.ndim) + steps)
    view.setflags(write=False)
    return view


def broadcast(x: LoDTensor, like: LoDTensor, shares: bool = False) -> LoDTensor:
    return common(BroadcastOp, shares)(x, like)


def unbroadcast(d_out: LoDTensor, x: LoDTensor) -> LoDTensor:
    """The gradient of x, given that of a result in which it was repeated."""
    if x.shape == d_out.shape and x.levels == d_out.levels:
        return d_out
    return common(SumToOp)(d_out, x)
