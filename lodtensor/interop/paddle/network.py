"""A Paddle program as a list of calls."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor
from lodtensor.interop.model import Network, leading_to
from lodtensor.interop.paddle.layout import column, dims, require_dims
from lodtensor.interop.paddle.vocabulary import call
from lodtensor.ops.values import cast


class Operation(NamedTuple):
    """One op of a program, with the names of the variables in its slots."""

    op_type: str
    inputs: dict[str, tuple[str, ...]]
    outputs: dict[str, str]
    attributes: dict[str, object]

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(name for names in self.inputs.values() for name in names)


class PaddleNetwork(Network):
    """`declared` has each feed's dtype, its levels and the shape of its data."""

    def __init__(
        self, operations: Iterable[Operation], declared: dict[str, Spec], fetches: tuple[str, ...]
    ) -> None:
        self.operations, self.declared = tuple(operations), declared
        self.feeds, self.fetches = tuple(declared), fetches

    def feed_spec(self, name: str) -> Spec:
        shape, dtype, levels = self.declared[name]
        return Spec((*[None] * (levels + 1), *shape[1:]) if levels else shape, dtype, levels)

    def checked(self, name: str, value: TensorLike) -> LoDTensor:
        x, (shape, dtype, levels) = as_tensor(value), self.declared[name]
        who = f"The feed {name!r}"
        # Programs often declare no levels for a feed that has some, and Paddle does not mind.
        if levels and x.levels != levels:
            raise ValueError(
                f"{who} has {x.levels} LoD levels, but the model takes {levels}. "
                "Build it with LoDTensor.from_sequences."
            )
        if shape[1:] == (1,) and len(dims(x)) == 1:
            x = column(x)
        require_dims(who, x, (None, *shape[1:]) if x.levels else shape, "the model takes")
        has_no_values = x.trace is None and not x.data.size
        if dtype.kind == "f" or has_no_values or np.can_cast(x.dtype, dtype):
            return cast(x, dtype)
        if dtype.kind == "b" or x.dtype.kind == "f":
            raise TypeError(f"{who} has dtype {x.dtype}, but the model takes {dtype}.")
        return x  # wider integers, which a cast could wrap around

    def evaluate(
        self, weights: dict[str, LoDTensor], feeds: dict[str, LoDTensor], fetch: tuple[str, ...]
    ) -> list[LoDTensor]:
        values = {**weights, **feeds}
        self._require_variables(fetch, values)
        operations, _ = leading_to(
            fetch, self.operations, lambda op: (op.reads, op.outputs.values())
        )
        for op in operations:
            inputs = {slot: [values[name] for name in names] for slot, names in op.inputs.items()}
            results = call(op.op_type, inputs, op.attributes)
            values.update((name, results[slot]) for slot, name in op.outputs.items())
        return [values[name] for name in fetch]

    @isolated
    def check_shapes(self, weights: dict[str, LoDTensor]) -> None:
        """Trace the program and run nothing, if the declarations say enough about the feeds."""
        specs = self.declared.values()
        if all(levels and shape and None not in shape[1:] for shape, _, levels in specs):
            with Recorder() as trace:
                feeds: dict[str, LoDTensor] = {
                    name: trace.input(self.feed_spec(name)) for name in self.feeds
                }
                self.evaluate(weights, feeds, self.fetches)

    def _require_variables(self, fetch: tuple[str, ...], given: Iterable[str]) -> None:
        known = {*given, *(name for op in self.operations for name in op.outputs.values())}
        for name in fetch:
            if name not in known:
                nearest = difflib.get_close_matches(str(name), known, cutoff=0)
                raise ValueError(f"The model computes no variable {name!r}. Nearest: {nearest}.")
