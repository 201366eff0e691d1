"""RecurrentGradientOp: back through the step scopes, last to first."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from lodtensor.core.accumulation import accumulate
from lodtensor.core.op import Op
from lodtensor.core.operands import Results, as_operand, listed
from lodtensor.core.program import Program
from lodtensor.core.scope import Scope
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tape import Record, Tape, backpropagate
from lodtensor.core.tensor import LoDTensor, Opaque, Spec, is_float, wrap
from lodtensor.jit import arrays
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.recurrent.forward import RecurrentOp
from lodtensor.ops.recurrent.schedule import Schedule
from lodtensor.ops.rowwise import common_lod
from lodtensor.ops.select import take
from lodtensor.ops.values import zeros_like


class RecurrentGradientOp(Op):
    """The gradients of the `wanted` inputs of a recurrence, from those of its `given` results.

    It reads the step scopes, the recurrence's inputs, and the given gradients.
    """

    recurrence: RecurrentOp
    wanted: tuple[int, ...]
    given: tuple[int, ...]

    @staticmethod
    def of(
        recurrence: RecurrentOp,
        wanted: Sequence[str] | None = None,
        given: Sequence[str] | None = None,
    ) -> RecurrentGradientOp:
        """Wired to read and write `name@GRAD`: by default, from out-links to all inputs."""
        inputs, outputs = list(recurrence.inputs), list(recurrence.outputs)
        wanted = inputs if wanted is None else wanted
        given = outputs[: recurrence.outlinks] if given is None else given
        return RecurrentGradientOp(
            recurrence,
            tuple(map(inputs.index, wanted)),
            tuple(map(outputs.index, given)),
            inputs=[outputs[-1], *inputs, *(f"{name}@GRAD" for name in given)],
            outputs=[f"{name}@GRAD" for name in wanted],
        )

    def infer(self, scopes: LoDTensor, *values: LoDTensor) -> list[Spec]:
        inputs = values[: len(values) - len(self.given)]
        results = self.recurrence.infer(*inputs)
        for at, d_out in zip(self.given, values[len(inputs) :], strict=True):
            if not shapes_agree(d_out.shape, results[at].shape):
                raise ValueError(f"Result {at} is {results[at]}, but its gradient is {d_out.spec}.")
        return [inputs[at].spec for at in self.wanted]

    @property
    def sparse(self) -> bool:
        """Whether the gradient of a table that the step reads may be."""
        return any(getattr(op, "sparse", False) for op in self.recurrence.step_net.ops)

    def forward(self, scopes: Opaque, *values: LoDTensor) -> list[LoDTensor]:
        op, net = self.recurrence, self.recurrence.step_net
        inputs = values[: len(net.inputs)]
        given = dict(zip(self.given, values[len(inputs) :], strict=True))
        layout = op.layout(inputs[0])
        walk = layout.walk(inputs[0])
        schedule = Schedule(walk, op.reverse)
        inlinks, memories, contexts, shared = op.roles(range(len(inputs)))
        d_outlinks = {at: d for at, d in given.items() if at < op.outlinks}
        op.check_steps([inputs[0], *d_outlinks.values()], layout)
        d_outlinks = {at: layout.items(d) for at, d in d_outlinks.items()}

        # Sums for each sequence, longest first, of which a step touches a prefix.
        carried: dict[int, LoDTensor] = {}
        for at, result in zip(memories, range(op.outlinks, len(net.outputs)), strict=True):
            if is_float(boot := inputs[at]):
                shape = boot.data.shape[0 if op.shared_boot else 1 :]
                d_final = given.get(result, wrap(arrays.zeros(boot.data, (walk.batch, *shape))))
                carried[at] = take(d_final, schedule.order)
        for at in set(contexts) & set(self.wanted):
            carried[at] = take(zeros_like(inputs[at]), schedule.order)
        watched = {net.inputs[at] for at in (*self.wanted, *carried)}
        pieces: dict[int, list[LoDTensor]] = {at: [] for at in self.wanted if at in inlinks}
        totals: dict[int, LoDTensor] = {}

        for scope, rows in reversed(list(zip(scopes.value, schedule.steps, strict=True))):
            live = len(rows)
            gradients: dict[Hashable, LoDTensor] = {
                net.inputs[at]: totals[at] for at in shared if at in totals
            }
            for at, d_items in d_outlinks.items():
                d_step = take(d_items, rows)
                common_lod([d_step, scope[net.outputs[at]]], self)
                accumulate(gradients, net.outputs[at], d_step)
            for at, name in zip(memories, net.outputs[op.outlinks :], strict=True):
                if at in carried:
                    accumulate(gradients, name, wrap(carried[at].data[:live].copy()))
            backpropagate(_records(net, scope, watched), gradients)
            found = {at: gradients[name] for at, name in enumerate(net.inputs) if name in gradients}
            totals = {at: found[at] for at in shared if at in found}
            for at, steps in pieces.items():
                steps.append(found[at] if at in found else zeros_like(scope[net.inputs[at]]))
            for at, sums in carried.items():
                if at in memories:
                    sums.data[:live] = 0
                if at in found:
                    sums.data[: len(found[at].data)] += found[at].data

        specs = op.net_for(*inputs).input_specs
        for at, steps in pieces.items():
            items = schedule.concat_outputs(steps[::-1], specs[at], inputs[0])
            totals[at] = layout.restore(items, inputs[0])
        for at, sums in carried.items():
            totals[at] = unbroadcast(schedule.in_callers_order(sums), inputs[at])
        return [totals[at] if at in totals else zeros_like(inputs[at]) for at in self.wanted]


class _Expanded(Op):
    """A fused op, differentiated by running its expansion again."""

    op: Op

    def gradients(
        self,
        wanted: Sequence[bool],
        d_out: LoDTensor | list[LoDTensor | None],
        out: Results,
        *inputs: LoDTensor,
    ) -> Sequence[LoDTensor | None]:
        with Tape() as tape:
            pairs = zip(inputs, wanted, strict=True)
            watched = [tape.watch(value) if is_wanted else value for value, is_wanted in pairs]
            results = listed(self.op(*watched))
        return tape.pull_back(results, d_out if isinstance(d_out, list) else [d_out], watched)


def _records(net: Program, scope: Scope, watched: set[str]) -> list[Record]:
    """What a step did to the watched variables, read back from its scope."""
    watched, records = set(watched), []
    for op in net.ops:
        keys = [
            name if name in watched and op.passes_gradient(at) else None
            for at, name in enumerate(op.inputs)
        ]
        if any(keys):
            inputs = [as_operand(scope[name]) for name in op.inputs]
            results = [as_operand(scope[name]) for name in op.outputs]
            floats = [n if is_float(y) else None for n, y in zip(op.outputs, results, strict=True)]
            watched.update(filter(None, floats))
            if type(op).expand is not Op.expand:
                if op.is_random:
                    raise TypeError("Dropout on a sub-sequence in an inner cell has no gradient.")
                records.append(Record(_Expanded(op), inputs, keys, results, floats))
            else:
                out = results if isinstance(op.infer(*inputs), list) else results[0]
                records.append(Record(op, inputs, keys, out, floats))
    return records


def recurrent_gradients(
    op: RecurrentOp,
    wanted: Sequence[bool],
    d_out: list[LoDTensor | None],
    scopes: LoDTensor,
    inputs: Sequence[LoDTensor],
) -> list[LoDTensor | None]:
    chosen = tuple(np.flatnonzero(wanted).tolist())
    given = {at: d for at, d in enumerate(d_out) if d is not None}
    results = RecurrentGradientOp(op, chosen, tuple(given))(scopes, *inputs, *given.values())
    return list(map(dict(zip(chosen, results, strict=True)).get, range(len(inputs))))
