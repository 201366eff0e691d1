"""The trace of a function that PyTorch calls: flat results, and a gradient with no tape."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lodtensor.compiler.calls import Flags, ProgramOp, SavingOp, saving_op
from lodtensor.compiler.specialisation import Specialisation
from lodtensor.core import tree
from lodtensor.core.graph import Recorder
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor


class Traced(Specialisation):
    """The first argument flags the leaves whose gradients are wanted, or is None.

    A call gives the trace itself and a list of tensors. The first `count` are the leaves of
    `result`. The gradient also reads the others: saved values, then what the function captured.
    """

    saving: SavingOp

    def __init__(
        self,
        function: Callable[..., object],
        structure: tree.Structure,
        values: Sequence[LoDTensor],
        trace: Recorder,
    ) -> None:
        super().__init__(function, structure, values, trace)
        self.result, self.count = self.output, len(self.program.outputs)
        self.captures = len(trace.captured)
        for x, is_read in zip(trace.captured, self.op.is_read[len(values) :], strict=True):
            if x.is_parameter and is_read:
                raise TypeError(
                    f"Recurrent: the cell captures an lt.parameter of {x.spec}, which PyTorch "
                    "would never train, save or move. Put its values in p, or capture a plain "
                    "array if it is a constant."
                )
        wanted: Flags | None = tree.unflatten(structure, values)[0]
        if wanted is not None:
            wanted += (False,) * (len(self.program.inputs) - len(wanted))
            self.saving = saving_op(self.program, self.op.is_fixed, wanted)
            own = self.saving.program
            outputs = *own.outputs, *own.inputs[len(values) :]
            self.program = Program(own.ops, own.inputs, outputs, own.specs)
            self.op = ProgramOp(self.program, self.saving.is_fixed)
        flat = list, None, (tree.LEAF,) * len(self.program.outputs)
        self.output = tuple, None, (tree.flatten(self)[1], flat)

    def gradients(
        self, d_results: list[LoDTensor | None], leaves: list[LoDTensor], found: list[LoDTensor]
    ) -> list[LoDTensor | None]:
        """One for each leaf of the arguments. `found` is the list that their call gave."""
        own, saving = len(found) - self.captures, self.saving
        d_out = d_results + [None] * (own - self.count)
        return saving.gradients(saving.wanted, d_out, found[:own], *leaves, *found[own:])
