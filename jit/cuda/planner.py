"""Writing a plan for a GPU. It takes nests, products and scans, and leaves the rest to Python.

Offsets stay on the host, so whatever computes with them, or needs a value as a size, is refused.
"""

from __future__ import annotations

from dataclasses import dataclass

from numpy.typing import DTypeLike

from lodtensor.jit import sizes
from lodtensor.jit.plan import (
    Buffer,
    Check,
    Convolution,
    Dims,
    Instruction,
    Launch,
    Nest,
    Read,
    Scan,
)
from lodtensor.jit.planned import CannotLower, Planned
from lodtensor.jit.planner import Planner
from lodtensor.jit.sizes import Dim

MOST_TERMS = 1024  # of a reduction that is not along each row. CuPy spreads longer ones better.


@dataclass(eq=False)
class SameOffsets(Check):
    """Fail the run unless two operands, which are on the host, are equal."""

    operands: tuple[int | None, ...] = ()


def _is_long_reduction(nest: Nest) -> bool:
    terms = sizes.product(nest.shape[axis] for axis in nest.reduced)
    is_along_rows = len(nest.shape) > 1 and nest.reduced == (len(nest.shape) - 1,)
    return not (is_along_rows or sizes.never_negative(MOST_TERMS - terms))


class GpuPlanner(Planner):
    device = "cuda"

    def __init__(self) -> None:
        super().__init__()
        self.offsets: set[Buffer] = set()

    def operand(self, shape: Dims, dtype: DTypeLike, total: Dim | None = None) -> Planned:
        array = super().operand(shape, dtype, total)
        if total is not None:
            self.offsets.add(array.where.buffer)
        return array

    def emit(self, instruction: Instruction) -> None:
        if isinstance(instruction, Scan):
            body = instruction.body
            if any(isinstance(each, Convolution) for each in (*body.ahead, *body.step)):
                raise NotImplementedError(
                    'A convolution inside a step does not run on "cuda". Convolve all rows before '
                    'the cell, or stay on "cpu".'
                )
        elif isinstance(instruction, Launch | Convolution | Read):
            raise CannotLower("a GPU runs it on its own")
        elif any(view.buffer in self.offsets for view in instruction.reads):
            raise CannotLower("it computes with offsets")
        elif isinstance(instruction, Nest) and _is_long_reduction(instruction):
            raise CannotLower("it is a long reduction")
        super().emit(instruction)

    def require_same(self, a: Planned, b: Planned) -> None:
        self.emit(SameOffsets(0, operands=(a.where.buffer.operand, b.where.buffer.operand)))

    def longest(self, offsets: Planned) -> Dim:
        return 0  # the loop works it out as it is launched
