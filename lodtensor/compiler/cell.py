"""`cell`: a step function, run along whole batches of sequences."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from lodtensor.compiler import decoding
from lodtensor.compiler.dispatch import Dispatcher
from lodtensor.compiler.recurrence import Kinds, Recurrence, Step, Stepped, with_kinds
from lodtensor.compiler.step_net import restarted
from lodtensor.compiler.traces import Reduced, reduced
from lodtensor.core import tree
from lodtensor.core.forms import Tree
from lodtensor.core.stepping import PerSequence, Stepping
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.ops.levels import add_levels
from lodtensor.ops.recurrent.layout import Layout


class Cell(Recurrence, tree.Wrapper):
    """A step function as a recurrence. See `cell`."""

    parts = ("function", "fuse")

    def __init__(self, function: Step, fuse: bool = True) -> None:
        functools.update_wrapper(self, function, updated=())
        super().__init__(function, fuse)
        self.dispatcher = Dispatcher(function, warns=False)  # the step's own traces do that
        self.searcher = Dispatcher(function, warns=False)

    def __call__(
        self,
        p: Tree,
        x: Tree,
        state: Tree = None,
        *,
        init: Tree = None,
        context: Tree = None,
        reset: Tree = None,
        reverse: bool = False,
        level: int = -1,
        batch_first: bool = False,
    ) -> Stepped:
        """Run along every sequence of x. Returns the outputs, cut like x, and the last state.

        x is ragged, or dense (T, B, ...), or with `batch_first` (B, T, ...). `state` has a row for
        each sequence; `init` is one start for all. `context` has an entry for each sequence.
        `reset` has a flag for each row of x, and goes back to `init` before the flagged ones.
        `level=0` on nested input steps over sub-sequences.
        """
        dense = "batch_major" if batch_first else "time_major"
        init, kinds = (None, None) if init is None else with_kinds(init)
        arguments = p, x, state, init, context, reset, dense, level, reverse, kinds
        return self.dispatcher(self._run, *arguments) if self.fuse else self._run(*arguments)

    def _run(
        self,
        p: Tree,
        x: Tree,
        state: Tree,
        init: Tree,
        context: Tree,
        reset: Tree,
        dense: str,
        level: int,
        reverse: bool,
        kinds: Kinds | None,
    ) -> Stepped:
        step = _outer_step((x, state, context) if dense == "step" else x)
        if step is None:
            if dense == "step" and any(as_tensor(leaf).levels for leaf in tree.flatten(x)[0]):
                raise ValueError("step: x must be dense (B, ...). For sequences, call the cell.")
            return self.apply(p, x, state, init, context, reset, dense, level, reverse, kinds).run()
        if dense == "step":
            return self._inlined(p, x, init if state is None else state, init, context, reset)
        # Inside another cell's step, x is one sequence: run all of that step's at once.
        x, context, reset = (_batched(step, each) for each in (x, context, reset))
        first = tree.flatten(x)[0][0]
        outer = Layout.of(first, "batch_major", level).levels - 1
        if state is not None or _outer_step(init) is not None:
            state = _batched(step, init if state is None else state)
        result = self.apply(
            p, x, state, init, context, reset, "batch_major", level, reverse, kinds
        ).run()
        last = tree.map_leaves(lambda leaf: add_levels(leaf, first, max(outer, 0)), result[1])
        outputs, last = tree.map_leaves(step.wrap, (result[0], last))
        return outputs, last

    def step(
        self,
        p: Tree,
        x: Tree,
        state: Tree = None,
        *,
        init: Tree = None,
        context: Tree = None,
        reset: Tree = None,
    ) -> Stepped:
        """One step for each row of a dense x of shape (B, ...): for streams."""
        init, kinds = (None, None) if init is None else with_kinds(init)
        arguments = p, x, state, init, context, reset, "step", -1, False, kinds
        return self.dispatcher(self._run, *arguments) if self.fuse else self._run(*arguments)

    def generate(
        self,
        p: object,
        state: object = None,
        *,
        start: LoDTensor | ArrayLike,
        end: int | None,
        max_length: int,
        init: object = None,
        context: object = None,
        rng: np.random.Generator | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
    ) -> LoDTensor:
        """Feed a step that turns an id into logits its own choices. Returns the ids, (B, None).

        A sequence begins with `start`, which is one id or one for each, and stops at `end` or after
        `max_length` ids. The result holds neither `start` nor `end`. Without `rng` it takes the
        first largest logit. With it, it draws from softmax(logits / temperature) over the `top_k`
        largest. A logit of -inf is never taken.

        >>> count_up = cell(lambda p, last, state: (lt.embedding(last, p), state))
        >>> count_up.generate(np.eye(5, k=1), (), start=[0, 2], end=4, max_length=9).to_sequences()
        [array([1, 2, 3]), array([3])]
        """
        shared = state, init, context, start, end, max_length
        given = decoding.request("generate", *shared, temperature, top_k=top_k, rng=rng)
        return self._dispatch_search(p, given)[0]

    def beam_search(
        self,
        p: object,
        state: object = None,
        *,
        start: LoDTensor | ArrayLike,
        end: int | None,
        max_length: int,
        init: object = None,
        context: object = None,
        beam_size: int = 4,
        length_penalty: float = 0.0,
    ) -> tuple[LoDTensor, LoDTensor]:
        """Like `generate`, but up to `beam_size` hypotheses for each source, best first.

        Returns their ids, (B, None, None), and their log-likelihoods, (B, None). These include the
        `end`, unless a hypothesis was cut at `max_length`. Hypotheses are ranked by log-likelihood
        / terms ** length_penalty, where the end is a term too.
        """
        size = decoding.require_count("beam_search", "beam_size", beam_size, 1)
        shared = state, init, context, start, end, max_length
        given = decoding.request("beam_search", *shared, length_penalty, size)
        ids, scores = self._dispatch_search(p, given)
        return ids, scores

    def _dispatch_search(self, p: object, given: decoding.Request) -> list[LoDTensor]:
        return self.searcher(self._search, p, given) if self.fuse else self._search(p, given)

    def _search(self, p: object, given: decoding.Request) -> list[LoDTensor]:
        return decoding.searched(self, p, given)

    def _inlined(
        self, p: Tree, x: Tree, state: Tree, init: Tree, context: Tree, reset: Tree
    ) -> Stepped:
        """One step inside another cell's step."""
        if reset is not None:
            leaves, structure = tree.flatten(state)
            inits = tree.leaves_like(structure, init, "init")
            state = tree.unflatten(structure, restarted(as_tensor(reset), inits, leaves))
        return self.function(p, x, state, *(() if context is None else (context,)))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, a cell takes its module as `p`."""
        if instance is None:
            return self
        bound = functools.partial(self, instance)
        for method in (self.step, self.explain, self.generate, self.beam_search):
            setattr(bound, method.__name__, types.MethodType(method, instance))
        return bound

    def __reduce__(self) -> Reduced:
        return reduced(self, Cell, self.function, self.fuse)


def _outer_step(values: Tree) -> Stepping | None:
    """The step that some of these values belong to."""
    leaves = [values] if isinstance(values, LoDTensor) else tree.flatten(values)[0]
    return next((leaf.trace for leaf in leaves if isinstance(leaf, PerSequence)), None)


def _batched(step: Stepping, values: Tree) -> Tree:
    return tree.map_leaves(lambda leaf: step.batch(as_tensor(leaf)), values)


@overload
def cell(function: Step, *, fuse: bool = True) -> Cell: ...
@overload
def cell(*, fuse: bool = True) -> Callable[[Step], Cell]: ...
def cell(function: Step | None = None, *, fuse: bool = True) -> Cell | Callable[[Step], Cell]:
    """Turn `step(p, x, state) -> (output, state)` into a recurrence over batches of sequences.

    The step sees one row of one sequence, and each argument may be a tree. It is traced and
    compiled into a fused loop, forward and backward. With `fuse=False` it runs step by step.

    >>> @cell
    ... def running_sum(p, x, total):
    ...     return total + x, total + x
    >>> x = lt.LoDTensor.from_sequences([[1.0, 2.0, 3.0], [10.0]])
    >>> y, total = running_sum(None, x, init=0.0)
    >>> y.data, total.data
    (array([ 1.,  3.,  6., 10.]), array([ 6., 10.]))
    """
    return functools.partial(Cell, fuse=fuse) if function is None else Cell(function, fuse)
