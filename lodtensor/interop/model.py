"""A loaded model: weights, and a graph from any format that computes with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lodtensor.compiler.compiled import Compiled
from lodtensor.compiler.guard import Immutable
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor
from lodtensor.nn.module import Module


class Network(Immutable):
    """What a format's reader provides: a model's graph, as calls to our ops."""

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]

    def checked(self, name: str, value: Any) -> LoDTensor:
        """A feed as the graph takes it, or an error that says what the graph expects."""
        raise NotImplementedError

    def evaluate(
        self, weights: dict[str, LoDTensor], feeds: dict[str, LoDTensor], fetch: tuple[str, ...]
    ) -> list[LoDTensor]:
        """The named variables. This is traced, so it may not read values or offsets."""
        raise NotImplementedError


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
