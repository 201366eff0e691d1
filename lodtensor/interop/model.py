"""A loaded model: weights, and a graph from any format that computes with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lodtensor.compiler.compiled import Compiled
from lodtensor.compiler.survey import Immutable
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor
from lodtensor.nn.module import Module
from lodtensor.ops.rowwise import shapes_agree
from lodtensor.ops.values import cast

T = TypeVar("T")
MOST_EXAMPLE_ELEMENTS = 2**28


class Network(Immutable):
    """What a format's reader provides: a model's graph, as calls to our ops."""

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]

    def feed_spec(self, name: str) -> Spec:
        """What a feed must be, with None for the sizes that may vary."""
        raise NotImplementedError

    def example_spec(self, name: str) -> Spec:
        """The same with sizes that are known to work, where there are any."""
        return self.feed_spec(name)

    def checked(self, name: str, value: Any) -> LoDTensor:
        """A feed as the graph takes it, or an error that says what the graph expects."""
        raise NotImplementedError

    def evaluate(
        self, weights: dict[str, LoDTensor], feeds: dict[str, LoDTensor], fetch: tuple[str, ...]
    ) -> list[LoDTensor]:
        """The named variables. This is traced, so it may not read values or offsets."""
        raise NotImplementedError


def leading_to(
    fetch: Iterable[str],
    steps: Sequence[T],
    names_of: Callable[[T], tuple[Iterable[str], Collection[str]]],
) -> tuple[list[T], set[str]]:
    """The steps that some variables depend on, and the variables that those need from outside.

    `names_of` gives what a step reads and what it writes. A name may be written more than once.
    """
    needed, kept = set(fetch), []
    for step in reversed(steps):
        reads, writes = names_of(step)
        if not needed.isdisjoint(writes):
            needed.difference_update(writes)
            needed.update(reads)
            kept.append(step)
    return kept[::-1], needed


def conformed(name: str, value: Any, spec: Spec) -> LoDTensor:
    """A feed of the right shape, in the model's dtype if that loses no more than digits."""
    x = as_tensor(value)
    is_empty = x.trace is None and not x.data.size
    if is_empty and x.levels and not len(x.data):  # empty lists have no width
        row = [size or 0 for size in spec.shape[spec.levels + 1 :]]
        x = LoDTensor(x.data.reshape(0, *row), x.lod)
    fits = x.levels == spec.levels and shapes_agree(x.shape, spec.shape)
    are_ids = x.dtype.kind in "iu" and spec.dtype.kind in "iu"
    if not (fits and (is_empty or are_ids or np.can_cast(x.dtype, spec.dtype, "same_kind"))):
        raise ValueError(
            f"The feed {name!r} must be {spec} with {spec.levels} LoD level(s), but is {x.spec} "
            f"with {x.levels}."
        )
    # Narrowing an id could wrap it into range.
    return x if are_ids else cast(x, spec.dtype)


@Compiled
def _run(network: Network, weights: Any, feeds: Any, fetch: tuple[str, ...]) -> list[LoDTensor]:
    return network.evaluate(weights, feeds, fetch)


class Model(Module):
    """What `load_model` returns. It is a tree of its `weights`, so it can be fine-tuned."""

    def __init__(self, network: Network, weights: dict[str, Parameter]) -> None:
        self.network, self.weights = network, weights

    @property
    def feeds(self) -> tuple[str, ...]:
        return self.network.feeds

    @property
    def fetches(self) -> tuple[str, ...]:
        return self.network.fetches

    def run(self, feeds: Mapping[str, Any], fetch: Sequence[str] | None = None) -> list[LoDTensor]:
        """The model's outputs in order, or the variables that `fetch` names."""
        return _run(*self._arguments(feeds, fetch))

    def explain(self, feeds: Mapping[str, Any], fetch: Sequence[str] | None = None) -> str:
        """The program for such feeds, before and after the passes."""
        return _run.explain(*self._arguments(feeds, fetch))

    def example_feeds(self) -> dict[str, LoDTensor]:
        """Ones that fit the feeds, with one row in each sequence."""
        feeds = {}
        for name in self.feeds:
            shape, dtype, levels = self.network.example_spec(name)
            sizes = [1 if size is None else size for size in shape]
            if math.prod(sizes) > MOST_EXAMPLE_ELEMENTS:
                raise ValueError(f"The feed {name!r} of shape {shape} is too large for an example.")
            data = np.ones(sizes[:1] + sizes[levels + 1 :], dtype)
            feeds[name] = LoDTensor(data, [range(len(data) + 1) for _ in range(levels)])
        return feeds

    def _arguments(self, feeds: Mapping[str, Any], fetch: Sequence[str] | None) -> tuple[Any, ...]:
        if not isinstance(feeds, Mapping) or feeds.keys() != set(self.feeds):
            found = list(feeds) if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
            raise ValueError(
                f"The model needs a dict of the feeds {list(self.feeds)}, not {found}."
            )
        if isinstance(fetch, str):
            raise TypeError(f"fetch is a list of names; write fetch=[{fetch!r}].")
        checked = {name: self.network.checked(name, feeds[name]) for name in self.feeds}
        return self.network, self.weights, checked, self.fetches if fetch is None else tuple(fetch)

    def __repr__(self) -> str:
        return f"Model(feeds={list(self.feeds)}, fetches={list(self.fetches)})"
