"""A fused loop under differentiation: it saves what the backward loop will read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from lodtensor.compiler.fusion.backward import Backward, derive, shared_zeros
from lodtensor.compiler.fusion.loop import FusedRecurrentOp
from lodtensor.compiler.fusion.lower import Refusal
from lodtensor.compiler.rewriting import recorded
from lodtensor.core.graph import record
from lodtensor.core.lazy import lazy
from lodtensor.core.op import Own
from lodtensor.core.program import Program
from lodtensor.core.slow import warn_slow
from lodtensor.core.tape import Watched
from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.broadcast import unbroadcast
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.values import zeros_like


@functools.lru_cache(maxsize=256)
def without_inlinks(net: Program, absent: tuple[int, ...]) -> Program:
    """A step net with zeros in place of some in-links."""

    def step(*values: LoDTensor) -> list[LoDTensor]:
        inputs = list(values)
        for at in absent:
            like = recorded(values)[0].trace.input(net.input_specs[at])
            inputs.insert(at, shared_zeros(like, values[0]))
        return net(*inputs)

    return record(step, [spec for at, spec in enumerate(net.input_specs) if at not in absent])


def backward_loop(op: RecurrentOp, parts: Backward, absent: Sequence[int] = ()) -> FusedRecurrentOp:
    """The loop that runs the other way, given no gradient for the `absent` out-links."""
    first = op.inlinks + parts.saved + len(parts.replayed)
    return op.recast(
        FusedRecurrentOp,
        step_net=without_inlinks(parts.net, tuple(first + at for at in absent)),
        inlinks=first + op.outlinks - len(absent),
        totals=parts.totals,
        reverse=not op.reverse,
        shared_boot=False,
    ).frozen()


def replayed_states(
    op: RecurrentOp, parts: Backward, per_row: list[LoDTensor], inputs: Sequence[LoDTensor]
) -> list[LoDTensor]:
    """A plan never holds these whole, as it runs their loop in chunks within the backward one."""
    if not parts.replayed:
        return []
    _, boots, contexts, shared = op.roles(inputs)
    counts = {"inlinks": len(per_row), "memories": len(parts.replayed)}
    loop = op.recast(FusedRecurrentOp, step_net=parts.replay, **counts)
    return loop(*per_row, *(boots[at] for at in parts.replayed), *contexts, *shared)[
        : loop.outlinks
    ]


def parts_of(op: RecurrentOp, wanted: Sequence[bool]) -> Backward | Refusal:
    """The pieces of a fused recurrence's gradient, or why its backward step cannot be fused."""
    is_memory = range(op.inlinks, op.inlinks + op.memories).__contains__
    wanted = tuple(is_wanted or is_memory(at) for at, is_wanted in enumerate(wanted))
    parts = derive(op.step_net, op.counts, wanted)
    outcome = backward_loop(op, parts).outcome
    return outcome if isinstance(outcome, Refusal) else parts


class SavingRecurrentOp(FusedRecurrentOp):
    """The forward loop of `original`, with the values that its gradient needs as more out-links."""

    original: Program = None  # type: ignore[assignment]
    wanted: tuple[bool, ...] = ()

    @lazy
    def backward(self) -> tuple[RecurrentOp, Backward, Callable[..., FusedRecurrentOp]]:
        """The original op, its gradient's pieces, and its backward loop by absent out-links."""
        op = self.recast(RecurrentOp, step_net=self.original)
        parts = parts_of(op, self.wanted)
        assert isinstance(parts, Backward)
        return op, parts, functools.cache(functools.partial(backward_loop, op, parts))

    def expand(self, *inputs: LoDTensor) -> Own:
        return NotImplemented

    def gradients(
        self,
        wanted: Sequence[bool],
        d_out: Sequence[LoDTensor | None],
        out: list[LoDTensor],
        *inputs: LoDTensor,
    ) -> list[LoDTensor | None]:
        op, parts, loop_without = self.backward
        is_covered = all(own or not asked for own, asked in zip(self.wanted, wanted, strict=True))
        if any(d is not None for d in d_out[op.outlinks : self.outlinks]) or not is_covered:
            raise TypeError("The gradient of a fused recurrence has no gradient of its own.")
        inlinks, boots, contexts, shared = op.roles(inputs)
        per_row = [*inlinks, *out[op.outlinks : self.outlinks]]
        d_outlinks = d_out[: op.outlinks]
        finals = zip(d_out[self.outlinks :], out[self.outlinks :], strict=True)
        loop = loop_without(tuple([at for at, d in enumerate(d_outlinks) if d is None]))
        results = loop(
            *per_row,
            *replayed_states(op, parts, per_row, inputs),
            *(d for d in d_outlinks if d is not None),
            *(zeros_like(final) if d is None else d for d, final in finals),
            *contexts,
            *shared,
        )
        pairs = zip(results[loop.outlinks :], boots, wanted[op.inlinks :], strict=False)
        d_boots = iter([unbroadcast(d, boot) if asked else None for d, boot, asked in pairs])
        others = iter(parts.after(*per_row, *results[: loop.outlinks], *shared))
        return [
            next(d_boots) if op.inlinks <= at < op.inlinks + op.memories
            else next(others) if is_wanted else None
            for at, is_wanted in enumerate(self.wanted)
        ]  # fmt: skip


@functools.lru_cache(maxsize=256)
def _saving(op: FusedRecurrentOp, is_watched: tuple[bool, ...]) -> RecurrentOp:
    """The op to run in place of one whose gradient is wanted."""
    wanted = tuple(each and op.passes_gradient(at) for at, each in enumerate(is_watched))
    parts = parts_of(op, wanted)
    if isinstance(parts, Refusal):
        warn_slow(
            f"The gradient of a cell runs step by step in Python, since {parts}. Give that part "
            "another gradient with lt.custom_vjp, or use lt.cell(fuse=False) to accept the speed."
        )
        return op.recast(RecurrentOp)
    changes = {"step_net": parts.saving, "original": op.step_net, "wanted": wanted}
    return op.recast(SavingRecurrentOp, **changes).frozen()


def differentiable_loop(op: FusedRecurrentOp, inputs: Sequence[LoDTensor]) -> list[LoDTensor]:
    saving = _saving(op, tuple([isinstance(x, Watched) for x in inputs]))
    results = saving(*inputs)
    return [*results[: op.outlinks], *results[saving.outlinks :]]
