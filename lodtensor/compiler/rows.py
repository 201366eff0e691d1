"""Functions of one row, run over all rows by the fused loop as a cell with no state."""

from collections.abc import Callable
from typing import Any

from lodtensor.compiler.cell import Cell
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.levels import add_levels
from lodtensor.ops.rowwise import own_axes
from lodtensor.ops.shape import ReshapeOp, last_sizes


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
        rows = x.rows()
        flat = [rows, *(each.rows() for each in scalars)]
        if rows.ndim != 2:
            flat = [ReshapeOp(each.ndim, (-1,))(each) for each in flat[1:]]
            flat.insert(0, ReshapeOp(rows.ndim, (-1, *last_sizes(rows, 1)))(rows))
        y = self.cell.apply(p, flat, init=(), dense_layout="step").run()[0]
        if rows.ndim != 2:
            y = ReshapeOp(y.ndim, last_sizes(rows, rows.ndim)[:-1] + y.shape[1:])(y)
        return add_levels(y, x, x.levels)
