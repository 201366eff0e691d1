"""Taking the products out of a step whose state needs none, as in Mamba or a Kalman filter.

Its core can then run one sequence at a time with the state at hand (see `jit.cpu.resident`),
between a part that runs before it and one that runs after, each on all rows.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from lodtensor.compiler.passes.kinds import SEQUENCE, input_kinds
from lodtensor.compiler.passes.sums import SMALL
from lodtensor.compiler.rewriting import Graph
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, Variable, ancestry, between, crossing, dependants
from lodtensor.core.program import Program
from lodtensor.core.stepping import is_batched
from lodtensor.jit import sizes
from lodtensor.jit.elementwise import ACTIVATIONS
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.shape import ReshapeOp, TransposeOp

BEFORE, CORE, AFTER = range(3)
COSTLY = {*ACTIVATIONS, "divide", "log", "log1p", "exp", "expm1", "sqrt", "power"}
MATRIX = 128  # elements, from which a value is better computed again than sent through memory


class Part(NamedTuple):
    """A step net that reads some of the in-links, memories and contexts, and all that is shared.

    Each part's out-links are appended to the in-links, for the parts that follow.
    """

    net: Program
    inlinks: list[int]
    memories: list[int]
    contexts: list[int]

    @property
    def counts(self) -> tuple[int, int, int]:
        return len(self.inlinks), len(self.memories), len(self.contexts)


class Split(NamedTuple):
    parts: list[Part]
    outlinks: list[int]  # among the in-links, once all parts have run


def elements(value: Variable) -> int:
    return math.prod(sizes.as_static(value.shape[1:]))


def is_matrix(value: Variable) -> bool:
    shape = value.shape[1:]
    is_dense = is_batched(value) and not value.levels and sizes.is_static(shape)
    return is_dense and len(shape) - shape.count(1) > 1 and elements(value) >= MATRIX


def has_product(graph: Graph) -> bool:
    return any(isinstance(c.op, MatMulOp) and is_batched(c.results[0]) for c in graph.calls)


@functools.lru_cache(maxsize=512)
@isolated
def split_step(net: Program, counts: tuple[int, int, int]) -> Split | None:
    op = RecurrentOp(net, *counts)
    with Recorder() as trace:
        graph = Graph.of(net, trace, input_kinds(op))
        if not op.memories or any(x.levels for x in graph.inputs):
            return None
        return _Turns(op, graph).split()


class _Turns:
    def __init__(self, op: RecurrentOp, graph: Graph) -> None:
        self.op, self.graph = op, graph
        self.nexts = dict(zip(op.roles(graph.inputs)[1], graph.outputs[op.outlinks :], strict=True))
        self.largest = max(filter(is_matrix, self.nexts), key=elements, default=None)

    def followers(self, memory: Variable) -> set[Variable]:
        """The memories that it sways, sooner or later."""
        found, new = set[Variable](), {memory}
        while new - found:
            found |= new
            swayed = dependants(found, self.graph.calls)
            new = {each for each, after in self.nexts.items() if after in swayed}
        return found

    def turns_of_memories(self) -> dict[Variable, int]:
        if self.largest is None:
            are_few = all(
                size <= SMALL for each in self.nexts for size in sizes.as_dims(each.shape[1:])
            )
            return dict.fromkeys(self.nexts, CORE) if are_few else {}
        later = self.followers(self.largest)
        return {
            each: BEFORE
            if each not in later
            else CORE
            if self.largest in self.followers(each)
            else AFTER
            for each in self.nexts
        }

    def is_large(self, value: Variable) -> bool:
        largest = self.largest
        return largest is not None and is_matrix(value) and elements(value) >= elements(largest)

    def split(self) -> Split | None:
        if not (turns := self.turns_of_memories()):
            return None
        needed = set(ancestry(self.nexts[each] for each in turns if turns[each] == CORE))
        has_moved = False
        for call in self.graph.calls:
            turn = max((turns.get(each, BEFORE) for each in call.operands), default=BEFORE)
            is_stuck = turn == CORE and call in needed
            if is_stuck and isinstance(call.op, MatMulOp):
                return None
            leaves = not is_stuck and self.leaves(call.results[0])
            # What follows the state's own sums would only tie its heads and columns together.
            stays = call in needed or self.largest is None or any(map(self.is_large, call.operands))
            turn += turn == CORE and (leaves or not stays)
            has_moved |= leaves
            turns.update(dict.fromkeys(call.results, turn))
        return self.parts(turns) if has_moved else None

    def leaves(self, value: Variable) -> bool:
        """A costly function of one number does too, as outside the loop it fills whole vectors."""
        op = value.op
        if not is_batched(value) or self.graph.kind(value) <= SEQUENCE:
            return False
        is_costly = isinstance(op, ElementwiseOp) and op.function in COSTLY
        return isinstance(op, MatMulOp) or (
            is_costly and self.largest is None and elements(value) == 1
        )

    def is_repeated(self, value: Variable, turn: int) -> bool:
        """Whether each part that needs a value computes it for itself."""
        op = value.op
        if self.graph.kind(value) <= SEQUENCE or not is_batched(value):
            return True
        if op is None:
            return False
        is_view = isinstance(op, ReshapeOp | TransposeOp)
        is_better_here = self.largest is None or self.is_large(value)
        return is_view or (turn == BEFORE and is_better_here and not self.leaves(value))

    def parts(self, turns: dict[Variable, int]) -> Split:
        inlinks, memories, contexts, shared = self.op.roles(self.graph.inputs)
        turns = dict.fromkeys(contexts, BEFORE) | turns
        wanted = outlinks = self.graph.outputs[: self.op.outlinks]
        plans = []
        for turn in (AFTER, CORE, BEFORE):

            def is_given(x: Variable, turn: int = turn) -> bool:
                is_earlier = x in turns and turns[x] < turn and not self.is_repeated(x, turns[x])
                return is_earlier or x in set(inlinks)

            own = [x for x in dict.fromkeys(wanted) if turns.get(x, -1) == turn]
            states = [each for each in memories if turns[each] == turn]
            outputs = [*own, *(self.nexts[each] for each in states)]
            given = list(dict.fromkeys([inlinks[0], *crossing(outputs, is_given)]))
            reached = set(crossing(outputs, {*given, *contexts}.__contains__))
            plans.append((own, outputs, given, states, [x for x in contexts if x in reached]))
            wanted = [*wanted, *given]
        position = {each: at for at, each in enumerate(inlinks)}
        parts = []
        for own, outputs, given, states, used in reversed(plans):
            if outputs:
                net = between([*given, *states, *used, *shared], outputs)
                chosen = (
                    [x in set(some) for x in role]
                    for some, role in ((states, memories), (used, contexts))
                )
                indices = ([at for at, is_own in enumerate(flags) if is_own] for flags in chosen)
                parts.append(Part(net, [position[x] for x in given], *indices))
                position |= {each: at for at, each in enumerate(own, len(position))}
        return Split(parts, [position[each] for each in outlinks])
