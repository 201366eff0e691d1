"""Functions of one row, run over all rows by the fused loop as a cell with no state."""

from collections.abc import Callable
from typing import Any

from lodtensor.compiler.cell import Cell
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.levels import add_levels
from lodtensor.ops.recurrent.layout import MergeAxesOp, UnmergeAxesOp
from lodtensor.ops.rowwise import own_axes
from lodtensor.ops.shape import drop_axis, insert_axis


class RowFunction:
    """`function(p, row, *scalars)` along the last axis of x.

    Each scalar has the shape of x without that axis. Inside a step it is simply called.
    """

    def __init__(self, function: Callable[..., LoDTensor]) -> None:
        self.function = function
        self.cell = Cell(lambda p, inputs, state: (function(p, *inputs), state))

    def __call__(self, p: Any, x: LoDTensor, *scalars: LoDTensor) -> LoDTensor:
        if not own_axes(x):
            raise ValueError(
                f"{self.function.__name__.strip('_')}: shape {x.shape} has no axis of features. "
                "To work along sequences, see sequence_softmax and sequence_pool."
            )
        if isinstance(x, PerSequence):
            return self.function(p, x, *scalars)
        y = self.on_dense(p, x.rows(), *(each.rows() for each in scalars))
        return add_levels(y, x, x.levels)

    def on_dense(self, p: Any, *inputs: LoDTensor) -> LoDTensor:
        """Axes are merged in pairs, since a trace may know the size of none."""
        rank = inputs[0].ndim
        if rank == 1:
            y = self.on_dense(p, *(insert_axis(each, -each.ndim - 1) for each in inputs))
            return drop_axis(y, -y.ndim)
        if rank > 2:
            return UnmergeAxesOp()(self.on_dense(p, *map(MergeAxesOp(), inputs)), inputs[0])
        return self.cell.apply(p, inputs, init=(), dense_layout="step").run()[0]
