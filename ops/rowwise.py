"""Ops that treat every row alike, and so pass their input's LoD on."""

import operator
from collections.abc import Sequence

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.lod import LoD
from lodtensor.core.op import Op, Own
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, Shape, Spec, wrap
from lodtensor.jit.arrays import Array
from lodtensor.jit.planner import Planner
from lodtensor.jit.sizes import Dim, unknown, user_line

FOR_TWO_TENSORS = {
    "concat": " Pass the tensors in one list.",
    "max": " To compare two tensors, use lt.maximum.",
    "min": " To compare two tensors, use lt.minimum.",
}


class RowWiseOp(Op):
    """Subclasses see only shapes and arrays. Their attributes count axes from the end."""

    is_native = is_cheap = True

    def shape(self, *inputs: Own) -> Shape:
        first: LoDTensor = inputs[0]
        return first.shape

    def dtype(self, *inputs: Own) -> np.dtype:
        first: LoDTensor = inputs[0]
        return first.dtype

    def compute(self, *arrays: Own) -> Array:
        raise NotImplementedError

    def infer(self, *inputs: Own) -> Spec:
        levels = common_levels(inputs, self)
        return Spec(self.shape(*inputs), self.dtype(*inputs), levels)

    def forward(self, *inputs: Own) -> LoDTensor:
        arrays = []
        lod: LoD = ()
        for each in inputs:
            arrays.append(each.data)
            if (own := each._lod) and own is not lod:
                lod = common_lod(inputs, self) if lod else own
        result = self.compute(*arrays)
        return wrap(np.asarray(result) if isinstance(result, np.generic) else result, lod)

    def lower_positions(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        result: LoDTensor = self.lower(planner, *inputs)
        return result

    def require_axes(self, x: LoDTensor, count: int) -> None:
        if count > own_axes(x):
            raise ValueError(f"{self} needs {count} axes that are not ragged, but got {x.spec}.")


def common_levels(inputs: Sequence[LoDTensor], who: object) -> int:
    levels = 0
    for each in inputs:
        if (own := each.levels) and levels and own != levels:
            raise ValueError(
                f"{who}: ragged operands must have the same LoD, but one has {levels} levels and "
                f"another {own}."
            )
        levels = levels or own
    return levels


def common_lod(inputs: Sequence[LoDTensor], who: object) -> LoD:
    """The LoD that all ragged inputs must share."""
    lod: LoD = ()
    for each in inputs:
        if (own := each.lod) and lod and own is not lod and not lods.same(lod, own):
            lods.require_same(lod, own, str(who))
        lod = lod or own
    return lod


def own_axes(x: LoDTensor) -> int:
    """How many axes, counted from the end, a row-wise op may work on."""
    return len(x.row_shape if x.levels else x.shape)


def size_of(x: LoDTensor, axis: int) -> Dim:
    """The size of an axis that is not ragged."""
    size = x.shape[axis]
    return unknown() if size is None else size


def from_end(x: LoDTensor, axis: int, who: str) -> int:
    """An axis of `x.shape` as a negative number."""
    if not hasattr(axis, "__index__"):
        advice = FOR_TWO_TENSORS.get(who, "") if isinstance(axis, LoDTensor) else ""
        raise TypeError(
            f"{user_line()}: {who}: axis must be an integer, but is a {type(axis).__name__}."
            f"{advice}"
        )
    if not -x.ndim <= operator.index(axis) < x.ndim:
        raise ValueError(f"{who}: there is no axis {axis} in shape {x.shape}.")
    return int(axis) % x.ndim - x.ndim


def row_axis(x: LoDTensor, axis: int, who: str, instead: str) -> int:
    """Like `from_end`, for an axis that must not be ragged."""
    axis = from_end(x, axis, who)
    if -axis > own_axes(x):
        raise ValueError(
            f"{user_line()}: {who}: axis {axis + x.ndim} of shape {x.shape} runs over sequences "
            f"or their rows. Use {instead}."
        )
    return axis


def is_position_axis(x: LoDTensor, axis: int) -> bool:
    """Whether a negative axis runs over the rows of a step's sub-sequence."""
    return isinstance(x, PerSequence) and x.levels > 0 and -axis == own_axes(x) + 1
