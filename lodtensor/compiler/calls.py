"""A whole Program as one op, whose gradient is another."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

from lodtensor.compiler.pipeline import Optimised, optimise
from lodtensor.core.active import recorder
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, Variable, ancestry, between, crossing
from lodtensor.core.lazy import lazy
from lodtensor.core.op import Op
from lodtensor.core.operands import listed
from lodtensor.core.program import Program
from lodtensor.core.tape import Tape
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.ops.recurrent import RecurrentOp

Flags = tuple[bool, ...]


class ProgramOp(Op):
    """For inputs of the program's specs. Those that `is_fixed` marks are parameters to fold."""

    program: Program
    is_fixed: Flags

    indices = range(sys.maxsize)  # each of its ops sees to the devices

    @lazy
    def optimised(self) -> Optimised:
        return optimise(self.program, self.is_fixed)

    @lazy
    def is_read(self) -> list[bool]:
        program = self.program
        read = {name for op in program.ops for at, name in enumerate(op.inputs) if op.reads(at)}
        return [name in read or name in program.outputs for name in program.inputs]

    @lazy
    def specs(self) -> list[Spec]:
        return [self.program.specs[name].resized(lambda _: None) for name in self.program.outputs]

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        return self.specs

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        results = self.optimised.executable.attempt(inputs)
        # Native code says only that a check failed. Op by op, the same input says which and why.
        return self.optimised.program(*inputs) if results is None else list(results)

    def reads(self, index: int) -> bool:
        return self.is_read[index]

    def expand(self, *inputs: LoDTensor) -> list[LoDTensor]:
        tape = max((x.trace for x in inputs if x.trace), key=lambda trace: trace.depth)
        assert isinstance(tape, Tape)
        wanted = tuple([x.trace is tape for x in inputs])
        if (saving := _saving(self.program, self.is_fixed, wanted)) is None:
            return self.program(*inputs)
        results, tape.cut_by = listed(tape.note(saving, inputs)), saving.cut_by or tape.cut_by
        pairs = zip(results, saving.is_watched, strict=False)
        return [y if is_watched else tape.unwrap(y) for y, is_watched in pairs]

    def apply(self, inputs: Sequence[LoDTensor]) -> list[LoDTensor]:
        """Call the op, or let its ops join the trace that is being recorded."""
        return self.program(*inputs) if recorder.get() else self(*inputs)

    def __repr__(self) -> str:
        return "a compiled function"


class _Joint(NamedTuple):
    """A program and its gradient in one graph. `steps` are the variables of the forward pass."""

    inputs: list[Variable]
    outputs: list[Variable]
    draws: list[Variable]
    steps: list[Variable]
    is_watched: Flags
    cut_by: Op | None
    d_outputs: list[Variable]
    gradients: list[Variable | None]


@isolated
def _joint(program: Program, wanted: Flags, given: Flags) -> _Joint:
    with Recorder() as trace:
        inputs = [trace.input(spec) for spec in program.input_specs]
        with Tape() as tape:
            watched = [
                tape.watch(x) if asked else x for x, asked in zip(inputs, wanted, strict=True)
            ]
            results = program(*watched)
        outputs = [trace.own(tape.unwrap(y)) for y in results]
        draws = [call.results[0] for call in trace.random_calls]
        steps = [y for call in ancestry([*draws, *outputs]) for y in call.results]
        d_outputs = [
            trace.input(y.spec) if own else None for y, own in zip(outputs, given, strict=True)
        ]
        found = tape.pull_back(results, d_outputs, watched)
        gradients = [None if d is None else trace.own(d) for d in found]
    is_watched = tuple(y.trace is tape for y in results)
    present = [each for each in d_outputs if each is not None]
    return _Joint(inputs, outputs, draws, steps, is_watched, tape.cut_by, present, gradients)


class SavingOp(ProgramOp):
    """A program's results, and then what its gradient reads and would be slow to compute again."""

    original: Program
    wanted: Flags
    saved: tuple[int, ...]  # by position among the variables of the forward pass
    is_watched: Flags
    cut_by: Op | None

    @lazy
    def backward(self) -> dict[Flags, tuple[ProgramOp, list[bool]]]:
        """By the results that have a gradient: the op, and which inputs it returns one for."""
        return {}

    def gradients(
        self,
        wanted: Sequence[bool],
        d_out: list[LoDTensor | None],
        out: list[LoDTensor],
        *inputs: LoDTensor,
    ) -> list[LoDTensor | None]:
        given = tuple([d is not None for d in d_out[: len(self.is_watched)]])
        if given not in self.backward:
            joint = _joint(self.original, self.wanted, given)
            known = [*joint.inputs, *joint.outputs, *(joint.steps[at] for at in self.saved)]
            found = [each for each in joint.gradients if each is not None]
            program = between([*known, *joint.d_outputs], found)
            is_fixed = self.is_fixed + (False,) * (len(program.inputs) - len(inputs))
            self.backward[given] = (
                ProgramOp(program, is_fixed),
                [d is not None for d in joint.gradients],
            )
        op, is_found = self.backward[given]
        for d, y in zip(d_out, out, strict=True):
            if d is not None and d.trace is None and d.outline != y.outline:
                raise ValueError(f"A result of {y.spec} got a gradient of {d.spec}.")
        results = iter(op.apply([*inputs, *out, *[d for d in d_out if d is not None]]))
        return [next(results) if each else None for each in is_found]


@functools.lru_cache(maxsize=512)
def _saving(program: Program, is_fixed: Flags, wanted: Flags) -> SavingOp | None:
    """None if some result has no gradient. Op by op, that is an error only if it is asked for."""
    try:
        joint = _joint(program, wanted, (True,) * len(program.outputs))
    except TypeError:
        return None
    given, steps = {*joint.inputs, *joint.outputs}, set(joint.steps)
    reached = crossing(
        [each for each in joint.gradients if each is not None],
        lambda x: x in given or (x in steps and x.op is not None and not x.op.is_cheap),
    )
    # A last state with no gradient gets zeros like it, for which the loop must not run again.
    for call in dict.fromkeys(x.call for x in reached):
        if call and isinstance(call.op, RecurrentOp):
            reached += call.results[call.op.outlinks :][: call.op.memories]
    saved = [x for x in dict.fromkeys(reached) if x not in given]
    return _op_saving(saved, joint, program, is_fixed, wanted)


def saving_op(program: Program, is_fixed: Flags, wanted: Flags) -> SavingOp:
    """If some result has no gradient, those of the others will compute all but the draws again."""
    if saving := _saving(program, is_fixed, wanted):
        return saving
    joint = _joint(program, wanted, (False,) * len(program.outputs))
    draws = [x for x in joint.steps if x.op and x.op.is_random and x not in set(joint.outputs)]
    return _op_saving(draws, joint, program, is_fixed, wanted)


def _op_saving(
    saved: list[Variable], joint: _Joint, program: Program, is_fixed: Flags, wanted: Flags
) -> SavingOp:
    places = {y: at for at, y in enumerate(joint.steps)}
    forward = between(joint.inputs, [*joint.outputs, *saved], joint.draws)
    # A weight whose gradient is taken is about to change, so folding it would not pay.
    is_fixed = tuple(own and not asked for own, asked in zip(is_fixed, wanted, strict=True))
    positions = tuple(places[x] for x in saved)
    return SavingOp(forward, is_fixed, program, wanted, positions, joint.is_watched, joint.cut_by)
