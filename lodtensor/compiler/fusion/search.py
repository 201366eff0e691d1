"""The ops that feed a step its own choices: step by step, and as one native loop."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence

import numpy as np

from lodtensor.compiler.fusion.hoist import Hoisted, hoisted
from lodtensor.compiler.fusion.loop import FusedRecurrentOp, ScanOp, alone, single
from lodtensor.compiler.fusion.lower import Refusal
from lodtensor.compiler.passes.kinds import SEQUENCE, input_kinds
from lodtensor.compiler.passes.tables import project_table
from lodtensor.compiler.rewriting import apply_rules
from lodtensor.core import lod as lods
from lodtensor.core.graph import record
from lodtensor.core.lazy import lazy
from lodtensor.core.op import Op
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, Opaque, Spec, wrap
from lodtensor.jit import arrays
from lodtensor.jit.planner import INT64, Planner
from lodtensor.jit.search import Search, Settings
from lodtensor.jit.sizes import Dim, Size
from lodtensor.ops import reduce
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.recurrent.forward import with_int8
from lodtensor.ops.select import take
from lodtensor.ops.values import FLOAT64


class DrawsOp(Op):
    """For each entry of `like`, `count` numbers from [0, 1), on the host."""

    count: Dim

    is_random = True

    def infer(self, rng: LoDTensor, like: LoDTensor) -> Spec:
        return Spec((like.shape[0], self.count), FLOAT64)

    def forward(self, rng: Opaque, like: LoDTensor) -> LoDTensor:
        return wrap(rng.value.random((len(like), self.count)))

    def reads(self, index: int) -> bool:
        return False


class SearchOp(Op):
    """Generate ids with a step net that turns an id into logits. See `Cell.beam_search`.

    The inputs are those of the recurrence, whose in-link is the first id of each source, then the
    length penalty or the temperature, and to sample the draws. With a beam, the results are the
    hypotheses and their scores, and otherwise just the ids.
    """

    step_net: Program
    memories: int
    contexts: int
    shared_boot: bool
    end: int | None
    max_length: Dim
    beam_size: int = 0
    top_k: int | None = None
    fuse: bool = True

    indices = range(sys.maxsize)  # the ops of its step see to the devices

    @property
    def counts(self) -> tuple[int, int, int]:
        return 1, self.memories, self.contexts

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.step.is_random

    @property
    def logits(self) -> Spec:
        return self.step_net.specs[self.step_net.outputs[0]]

    @property
    def vocabulary(self) -> int:
        return int(self.logits.shape[1] or 0)

    single = lazy(single)

    @lazy
    def step(self) -> RecurrentOp:
        """One step, whose output is the logits less their peak, or for a beam their log-softmax."""

        def scored(*inputs: LoDTensor) -> list[LoDTensor]:
            logits, *state = self.step_net(*inputs)
            shifted, peak = reduce.below_peak(logits, -1)
            return [
                shifted - reduce.log_total(shifted, peak, -1) if self.beam_size else shifted,
                *state,
            ]

        net = record(scored, self.step_net.input_specs)
        return RecurrentOp(net, *self.counts, "step", shared_boot=self.shared_boot)

    @lazy
    def parts(self) -> Hoisted:
        return hoisted(self.step.step_net, self.counts)

    @lazy
    def refusal(self) -> Refusal | None:
        """Why the search cannot be one native loop. No work on an id can be done ahead of it."""
        if self.parts.refusal is None and self.parts.counts[0] == 1:
            return None
        outcome = self.parts.refusal or self.step.recast(FusedRecurrentOp).outcome
        return (
            outcome
            if isinstance(outcome, Refusal)
            else Refusal("it works ahead on its input", None)
        )

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        own = inputs[: len(self.step_net.inputs)]
        self.step.infer(*own)
        # A file may hold any attributes and inputs, and the kernel trusts them.
        given = [(x.ndim, x.dtype, x.levels) for x in (own[0], *inputs[len(own) :])]
        kinds = [(1, INT64, 0), (0, FLOAT64, 0), (2, FLOAT64, 0)]
        counts = self.max_length, self.beam_size, (self.top_k or 1) - 1, self.end or 0
        are_counts = all(isinstance(n, Size) or (type(n) is int and 0 <= n < 2**31) for n in counts)
        is_vector = (
            self.step.outlinks == 1 and len(self.logits.shape) == 2 and not self.logits.levels
        )
        if given not in (kinds[:2], kinds) or not (are_counts and is_vector):
            raise ValueError(f"{self} cannot search with {[x.spec for x in inputs]}.")
        batch = inputs[0].shape[0]
        if not self.beam_size:
            return [Spec((batch, None), INT64, 1)]
        return [Spec((batch, None, None), INT64, 2), Spec((batch, None), self.logits.dtype, 1)]

    def is_weight(self, index: int) -> bool:
        is_draws = index > len(self.step_net.inputs)
        return self.step.is_weight(index) and not is_draws

    def for_quantized(self, *inputs: LoDTensor) -> Op:
        shared = range(sum(self.counts), len(self.step_net.inputs))
        net = with_int8(self.step_net, tuple(at for at in shared if inputs[at].is_quantized))
        return self if net == self.step_net else dataclasses.replace(self, step_net=net)

    def begin(self, starts: LoDTensor, knob: LoDTensor, draws: LoDTensor | None = None) -> Search:
        vocabulary = self.vocabulary
        if draws is None:
            candidates = min(2 * self.beam_size or 1, max(self.beam_size, 1) * vocabulary)
        else:
            candidates = min(self.top_k or vocabulary, vocabulary)
            pairs = zip(draws.data.shape, (starts.data.shape[0], self.max_length), strict=True)
            if not all(arrays.are_equal(draws.data, *pair) for pair in pairs):
                raise ValueError(f"{self} needs a draw for each step, but got {draws.shape}.")
        end = -1 if self.end is None else self.end
        settings = Settings(end, self.max_length, self.beam_size, candidates, vocabulary)
        given = (arrays.to_host(x.data) for x in (starts, knob, draws) if x is not None)
        return Search(settings, self.logits.dtype, *given)

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        is_native = self.fuse and not self.refusal and all(x.device == "cpu" for x in inputs)
        if is_native and (results := alone(self, inputs)):
            return results
        count = len(self.step_net.inputs)
        found = self.in_steps(self.step.step_net, self.step.roles(inputs[:count]), inputs[count:])
        return HypothesesOp(self.beam_size > 0)(*found)

    def in_steps(
        self,
        step: Callable[..., Sequence[LoDTensor]],
        roles: tuple[Sequence[LoDTensor], ...],
        rest: Sequence[LoDTensor],
    ) -> list[LoDTensor]:
        """`Search.results`, from a call of `step` for each step. Ids are chosen on the host."""
        (starts,), states, contexts, shared = roles
        devices = {x.device for role in roles for x in role}
        device = "cuda" if "cuda" in devices else "cpu"
        states = [RepeatOp()(each, starts) if self.shared_boot else each for each in states]
        search = self.begin(starts, *rest)
        before = np.arange(len(starts)) * search.size
        for rows, sources in search.steps():
            parents = np.searchsorted(before, search.parents[rows])
            own = [*(take(x, parents) for x in states), *(take(x, sources) for x in contexts)]
            scores, *states = step(wrap(search.tokens[rows]).to(device), *own, *shared)
            search.scores[rows], before = arrays.to_host(scores.data), rows
        ids, scores, *offsets = map(wrap, search.results())
        return [ids.to(device), scores.to(device), *offsets]

    def general_spec(self, index: int, x: LoDTensor) -> Spec:
        return self.step.recast(FusedRecurrentOp).general_spec(index, x)

    def as_scan(self, *inputs: LoDTensor, is_fixed: Sequence[bool] = ()) -> list[LoDTensor]:
        """The same from the native loop. `is_fixed` marks the inputs that can be folded."""
        count, parts = len(self.step_net.inputs), self.parts
        starts, boots, contexts, shared = self.step.roles(inputs[:count])
        loop = self.step.recast(FusedRecurrentOp, step_net=parts.net, contexts=parts.counts[2])
        if is_fixed:
            kinds = input_kinds(loop)[: sum(parts.counts)]
            kinds += [0 if each else SEQUENCE for each in is_fixed[sum(self.counts) : count]]
            loop = dataclasses.replace(
                loop, step_net=apply_rules(parts.net, [project_table], kinds)
            )
        own = [*starts, *boots, *contexts, *parts.before(*starts, *contexts, *shared)]
        constants = loop.lowered.constants(*[[*own, *shared][at] for at in loop.lowered.shared])
        op = SearchLoopOp(self, loop, len(own) + len(constants), self.max_length)
        return HypothesesOp(self.beam_size > 0)(*op(*own, *constants, *inputs[count:]))

    def gradient(self, *_: object) -> LoDTensor:
        raise TypeError(
            "beam_search: the scores have no gradient. Use lt.stop_gradient on them, or score the "
            "hypotheses by calling the cell on them."
        )

    def __repr__(self) -> str:
        return f"SearchOp(max_length={self.max_length}, beam_size={self.beam_size})"


class SearchLoopOp(Op):
    """The `count` inputs of a loop's scan, and the rest of a search's -> `Search.results`."""

    search: SearchOp
    loop: FusedRecurrentOp
    count: int
    max_length: Dim

    is_fused = True
    indices = range(sys.maxsize)  # its step sees to the devices

    @property
    def sized(self) -> SearchOp:
        """A symbol gets its value only among an op's own attributes."""
        return dataclasses.replace(self.search, max_length=self.max_length)

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        return [Spec((None,), each) for each in (INT64, self.search.logits.dtype, INT64, INT64)]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        """On a GPU, where each step is one launch."""
        step = ScanOp(dataclasses.replace(self.loop, shared_boot=False))
        roles = self.loop.roles(inputs[: self.count])
        return self.sized.in_steps(step, roles, inputs[self.count :])

    def lower(self, planner: Planner, *inputs: LoDTensor) -> list[LoDTensor]:
        # In a buffer of their own, the ids that the step reads can be told from all else.
        given = planner.empty(inputs[0].data.shape, INT64)
        search = self.sized.begin(inputs[0], *inputs[self.count :])
        scores = ScanOp(self.loop).lower(planner, wrap(given), *inputs[1 : self.count])[0]
        search.take_over(given, scores.data)
        return list(map(wrap, search.results()))


class HypothesesOp(Op):
    """Cut `Search.results` to their sizes, which only their values tell."""

    has_beam: bool

    is_fused = True
    indices = (2, 3)

    def infer(self, ids: LoDTensor, scores: LoDTensor, *offsets: LoDTensor) -> list[Spec]:
        if not self.has_beam:
            return [Spec((None, None), INT64, 1)]
        return [Spec((None, None, None), INT64, 2), Spec((None, None), scores.dtype, 1)]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        ids, scores, outer, inner = (each.data for each in inputs)
        count = outer.item(-1)
        inner = lods.frozen(inner[: count + 1].copy())
        ids = ids[: inner.item(-1)].copy()
        if not self.has_beam:
            return [wrap(ids, (inner,))]
        outer = lods.frozen(outer.copy())
        return [wrap(ids, (outer, inner)), wrap(scores[:count], (outer,))]
