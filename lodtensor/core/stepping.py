"""Running a function of one sequence on all live sequences at once.

A step function sees values with no batch axis. Each wraps a tensor that has one, and an op on
them becomes an op on those tensors. Op attributes count axes from the end, so most need no change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import overload

from lodtensor.core.op import Op
from lodtensor.core.operands import Results, listed
from lodtensor.core.tensor import LoDTensor, Shape, Spec
from lodtensor.core.trace import Trace
from lodtensor.core.tracer import Tracer
from lodtensor.jit.plan import LIVE
from lodtensor.jit.sizes import user_line

Spreading = Callable[[LoDTensor, LoDTensor], LoDTensor]  # of a value over a larger tensor


def batched_spec(spec: Spec) -> Spec:
    return spec._replace(shape=(LIVE, *spec.shape))


def is_batched(value: LoDTensor) -> bool:
    """Whether a value in a step net has an entry for each live sequence."""
    return value.shape[:1] == (LIVE,)


class PerSequence(Tracer):
    """One sequence's value inside a step: (H,), or (None, D) for a sub-sequence."""

    trace: Stepping
    batch: LoDTensor

    def __new__(cls, trace: Stepping, batch: LoDTensor) -> PerSequence:
        self = super().__new__(cls, trace, batch.spec._replace(shape=batch.shape[1:]))
        self.batch = batch
        return self

    @property
    def row_shape(self) -> Shape:
        return self.batch.row_shape


class Stepping(Trace):
    """The trace of one step. `anchor` is any tensor with an entry for each live sequence.

    `repeat` copies a shared value for each of them, and `expand_to` a sequence's for each row.
    """

    def __init__(self, anchor: LoDTensor, repeat: Spreading, expand_to: Spreading) -> None:
        super().__init__()
        self.anchor, self.repeat, self.expand_to = anchor, repeat, expand_to

    def process(self, op: Op, inputs: Sequence[LoDTensor]) -> Results:
        results: Results = op.in_step(self, *inputs)
        return results

    def owns(self, value: LoDTensor) -> bool:
        return value.trace is self

    @overload
    def wrap(self, result: LoDTensor) -> LoDTensor: ...
    @overload
    def wrap(self, result: list[LoDTensor]) -> list[LoDTensor]: ...
    def wrap(self, result: Results) -> Results:
        values: list[LoDTensor] = [PerSequence(self, batch) for batch in listed(result)]
        return values if type(result) is list else values[0]

    def unwrap(self, value: LoDTensor) -> LoDTensor:
        """The tensor behind a per-sequence value; a shared one stays as it is."""
        return value.batch if isinstance(value, PerSequence) and self.owns(value) else value

    def batch(self, value: LoDTensor) -> LoDTensor:
        """The tensor behind a per-sequence value; a shared one is repeated for each sequence."""
        if self.owns(value):
            return self.unwrap(value)
        return self.repeat(value, self.anchor)

    def apply_batched(self, op: Op, inputs: Sequence[LoDTensor]) -> Results:
        """The default rule: weights stay shared, and every other input gets a batch axis."""
        operands = []
        for index, value in enumerate(inputs):
            if op.is_weight(index) and self.owns(value):
                raise TypeError(
                    f"{user_line()}: input {index} of {type(op).__name__} must be the same for "
                    "all sequences, but it depends on this step's own values. An inner cell "
                    "takes such values as context=."
                )
            operands.append(value if op.is_weight(index) else self.batch(value))
        results: Results = op(*operands)
        return self.wrap(results)
