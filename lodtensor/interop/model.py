"""A loaded model: weights, and a graph from any format that computes with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from lodtensor.compiler.compiled import explain
from lodtensor.compiler.dispatch import Dispatcher
from lodtensor.compiler.survey import Immutable
from lodtensor.core.forms import Tree
from lodtensor.core.lazy import lazy
from lodtensor.core.op import recorder
from lodtensor.core.parameter import Parameter
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.slow import warn_slow
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor
from lodtensor.interop.mapping import Untraceable
from lodtensor.jit.arrays import Array, to_host
from lodtensor.nn.module import Module
from lodtensor.ops.values import cast

if TYPE_CHECKING:
    from lodtensor.interop.frames import FrameLayer, Named

T = TypeVar("T")
Weights: TypeAlias = Mapping[str, LoDTensor]
Feeds: TypeAlias = Mapping[str, LoDTensor | Array]  # an array is known while tracing
MOST_EXAMPLE_ELEMENTS = 2**28
MOST_GIVEN = 16


class Given(NamedTuple):
    """A feed as Python numbers, which are part of what a trace is kept under."""

    items: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def of(array: Array) -> Given:
        return Given(tuple(array.ravel().tolist()), array.shape, array.dtype.char)

    def array(self) -> Array:
        return np.array(self.items, self.dtype).reshape(self.shape)


class Network(Immutable):
    """What a format's reader provides: a model's graph, as calls to our ops."""

    feeds: tuple[str, ...]
    fetches: tuple[str, ...]
    decisive: Collection[str] = ()  # the small feeds whose values choose a shape or a branch

    @lazy
    def refusals(self) -> dict[Hashable, Untraceable]:
        """The kinds of call for which no one program would do, and why."""
        return {}

    @lazy
    def dispatcher(self) -> Dispatcher:
        """The network's traces, which go when it does."""
        return Dispatcher(_outputs)

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in ("dispatcher", "refusals")}

    def feed_spec(self, name: str) -> Spec:
        """What a feed must be, with None for the sizes that may vary."""
        raise NotImplementedError

    def example_spec(self, name: str) -> Spec:
        """The same with sizes that are known to work, where there are any."""
        return self.feed_spec(name)

    def checked(self, name: str, value: TensorLike) -> LoDTensor:
        """A feed as the graph takes it, or an error that says what the graph expects.

        This is traced, except for an empty feed, which may lack its dtype and its width.
        """
        raise NotImplementedError

    def evaluate(
        self, weights: dict[str, LoDTensor], feeds: dict[str, LoDTensor], fetch: tuple[str, ...]
    ) -> list[LoDTensor]:
        """The named variables. This is traced, so it may not read values or offsets."""
        raise NotImplementedError

    def outputs(self, weights: Weights, feeds: Feeds, fetch: tuple[str, ...]) -> list[LoDTensor]:
        """Likewise, for feeds that are not checked yet."""
        checked = {name: self.checked(name, x) for name, x in feeds.items()}
        return self.evaluate(dict(weights), checked, fetch)

    def untraced(
        self, model: Model, feeds: Feeds, fetch: tuple[str, ...], reason: Untraceable
    ) -> list[LoDTensor]:
        """The outputs by a slower way."""
        raise reason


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


def conformed(name: str, value: TensorLike, spec: Spec) -> LoDTensor:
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


def _outputs(
    network: Network,
    weights: dict[str, LoDTensor],
    fetch: tuple[str, ...] | None,
    *feeds: LoDTensor | Given,
) -> list[LoDTensor]:
    return network.outputs(
        weights, _named(network, feeds), network.fetches if fetch is None else fetch
    )


def _named(network: Network, feeds: Iterable[LoDTensor | Array | Given]) -> Feeds:
    values = (x.array() if isinstance(x, Given) else as_tensor(x) for x in feeds)
    return dict(zip(network.feeds, values, strict=True))


def _by_value(feed: LoDTensor | ArrayLike) -> Given | LoDTensor | Array:
    if type(feed) is not np.ndarray:
        if (x := as_tensor(feed)).trace or x.levels:
            return x
        feed = to_host(x.data)
    return Given.of(feed) if feed.size <= MOST_GIVEN else feed


def _kind_of_call(fetch: Hashable, *feeds: object) -> Hashable:
    return fetch, *[x if isinstance(x, Given) else getattr(x, "levels", 0) for x in feeds]


def _slow_way(arguments: Sequence[object], reason: Untraceable) -> str:
    if any(getattr(x, "levels", 0) for x in arguments):
        return f"runs one sequence at a time, as {reason}. Padded batches may be faster"
    return f"runs node by node, as {reason}. An export with fixed shapes and counts would compile"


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

    def run(
        self, feeds: Mapping[str, TensorLike], fetch: Sequence[str] | None = None
    ) -> list[LoDTensor]:
        """The model's outputs in order, or the variables that `fetch` names."""
        network, arguments = self.network, self._arguments(feeds, fetch)
        reason = network.refusals.get(_kind_of_call(*arguments[2:])) if network.refusals else None
        if reason is None or not reason.is_lasting or recorder.get():
            try:
                return network.dispatcher(_outputs, *arguments)
            except Untraceable as error:
                if recorder.get() is not None:
                    raise
                if reason is None:
                    warn_slow(f"This model {_slow_way(arguments, error)}.")
                reason = Untraceable(str(error), error.is_lasting)
                network.refusals[_kind_of_call(*arguments[2:])] = reason
        wanted = network.fetches if fetch is None else tuple(fetch)
        return network.untraced(self, _named(network, arguments[3:]), wanted, reason)

    def as_layer(self, state: Mapping[str, str], fixed: Named | None = None) -> FrameLayer:
        """A model for one frame as a recurrent layer, for whole recordings and for live streams.

        `state` maps feeds to the outputs that feed them at the next frame, and starts at zero.
        `fixed` has the values of feeds that never change. `layer(feeds, state=None)` takes ragged
        feeds, `layer.step(feeds, state=None)` one row for each stream, and both return the other
        outputs and the state. A row is one frame's feed or output without its leading 1.
        """
        from lodtensor.interop.frames import FrameLayer, Wiring

        if not isinstance(state, Mapping):
            raise TypeError(f"as_layer: state is {state!r}, but must be a dict {{feed: output}}.")
        return FrameLayer(Wiring(self.network, state, fixed or {}), self.weights)

    def explain(self, feeds: Mapping[str, TensorLike], fetch: Sequence[str] | None = None) -> str:
        """The program for such feeds, before and after the passes."""
        arguments = self._arguments(feeds, fetch)
        try:
            return explain(self.network.dispatcher, _outputs, *arguments)
        except Untraceable as reason:
            return f"Runs as: Python. It {_slow_way(arguments, reason)}."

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

    def _arguments(
        self, feeds: Mapping[str, TensorLike], fetch: Sequence[str] | None
    ) -> list[Tree]:
        network = self.network
        if isinstance(fetch, str):
            raise TypeError(f"fetch is a list of names; write fetch=[{fetch!r}].")
        is_mapping = type(feeds) is dict or isinstance(feeds, Mapping)
        if not is_mapping or len(feeds) != len(network.feeds):
            raise self._wrong_feeds(feeds)
        arguments: list[object] = [network, self.weights, fetch if fetch is None else tuple(fetch)]
        for name in network.feeds:
            if name not in feeds:
                raise self._wrong_feeds(feeds)
            x = feeds[name]
            if name in network.decisive:
                x = _by_value(x)
            elif type(x) is not np.ndarray or not x.size:
                x = as_tensor(x)
                x = x if x.trace or x._data.size else network.checked(name, x)
            arguments.append(x)
        return arguments

    def _wrong_feeds(self, feeds: object) -> ValueError:
        found = list(feeds) if isinstance(feeds, Mapping) else f"a {type(feeds).__name__}"
        return ValueError(f"The model needs a dict of the feeds {list(self.feeds)}, not {found}.")

    def __repr__(self) -> str:
        return f"Model(feeds={list(self.feeds)}, fetches={list(self.fetches)})"
