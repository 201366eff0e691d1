"""Reverse-mode differentiation: note each op as it runs, then apply the rules backwards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from threading import get_ident
from typing import NamedTuple

from lodtensor.core.accumulation import accumulate
from lodtensor.core.active import Watching, watcher
from lodtensor.core.context import within
from lodtensor.core.op import Op
from lodtensor.core.operands import Results
from lodtensor.core.quantized import NO_GRADIENT
from lodtensor.core.snapshots import Snapshots
from lodtensor.core.tensor import LoDTensor
from lodtensor.core.tracer import Tracer


class Record(NamedTuple):
    """An op that ran. A key names a value that carries a gradient; the others have None."""

    op: Op
    inputs: Sequence[LoDTensor]
    input_keys: Sequence[Hashable]
    out: Results
    output_keys: Sequence[Hashable]


def backpropagate(records: list[Record], gradients: dict[Hashable, LoDTensor]) -> None:
    """Turn the gradients of results, by key, into those of the values they came from.

    It empties the list, so that the memory of each value can serve the next gradient.
    """
    while records:
        op, inputs, input_keys, out, output_keys = records.pop()
        if gradients.keys().isdisjoint(output_keys):
            continue
        d_out: LoDTensor | list[LoDTensor | None]
        if type(out) is list:
            d_out = [gradients.pop(key, None) for key in output_keys]
        else:
            d_out = gradients.pop(output_keys[0])
        terms = op.gradients([key is not None for key in input_keys], d_out, out, *inputs)
        for key, term in zip(input_keys, terms, strict=True):
            if key is not None and term is not None:
                accumulate(gradients, key, term)


class Watched(Tracer):
    """A value whose gradient is wanted, or that depends on one."""

    value: LoDTensor
    key: int
    is_given = False  # whether the value came from outside, and not from an op

    def __new__(cls, trace: Tape, value: LoDTensor) -> Watched:
        self = object.__new__(cls)
        self.trace, self.value, self.key = trace, value, next(trace.keys)
        self.is_parameter = value.is_parameter
        return self

    # What is known of the value is known of this. Such getters run in C.
    spec, shape, row_shape, ndim, levels, dtype, outline, lod, device = (
        property(attrgetter(f"value.{name}"))
        for name in "spec shape row_shape ndim levels dtype outline lod device".split()  # noqa: SIM905
    )

    def __bool__(self) -> bool:
        return bool(self.value)


class Tape(Watching):
    """The ops that ran on watched values."""

    def __init__(self, snapshots: bool = False) -> None:
        """`snapshots` is for running a user's code, which may change an array after using it."""
        super().__init__()
        self.records: list[Record] = []
        self.keys = itertools.count()
        self.snapshots = Snapshots() if snapshots else None
        self.versions: dict[LoDTensor, int] = {}
        self.cut_by: Op | None = None  # the last op that made whole numbers of watched values

    def beneath(self, op: Op, values: Iterable[LoDTensor]) -> Results:
        """Run an op on unwrapped values, which this tape must not see again."""
        run: Callable[..., Results] = op
        if watcher.get() is self.outer:
            return run(*values)
        return within(watcher, self.outer, run, *values)

    def watch(self, value: LoDTensor) -> Watched:
        if value.is_quantized:
            raise TypeError(NO_GRADIENT)
        watched = Watched(self, value)
        watched.is_given = True
        return watched

    def key_of(self, value: object) -> int | None:
        return value.key if type(value) is Watched and value.trace is self else None

    def unwrap(self, value: LoDTensor) -> LoDTensor:
        return value.value if type(value) is Watched and value.trace is self else value

    def process(self, op: Op, inputs: Sequence[LoDTensor]) -> Results:
        passes = op.passes_gradient
        if get_ident() != self.thread:  # a worker that was handed one of our values
            inputs = tuple(map(self.aliases.get, inputs, inputs))
        if self.strays:
            self.refuse_strays(x for at, x in enumerate(inputs) if passes(at))
        for at, x in enumerate(inputs):
            if x.trace is self and passes(at):
                expanded = op.expand(*inputs)
                return self.note(op, inputs) if expanded is NotImplemented else expanded
        return self.beneath(op, map(self.unwrap, inputs))

    def note(self, op: Op, inputs: Sequence[LoDTensor]) -> Results:
        """Run an op as one record."""
        keys: list[int | None] = []
        values, outside = list(inputs), []
        for at, x in enumerate(inputs):
            if type(x) is Watched and x.trace is self:
                keys.append(x.key if op.passes_gradient(at) else None)
                values[at] = x.value
                if x.is_given:
                    outside.append(at)
            else:
                keys.append(None)
                outside.append(at)
        if outside:
            self.hold(op, values, outside, keys)
        out = self.beneath(op, values)
        results: list[LoDTensor] = []
        output_keys: list[int | None] = []
        for y in out if isinstance(out, list) else (out,):
            watched = Watched(self, y) if y.dtype.kind == "f" else None
            results.append(y if watched is None else watched)
            output_keys.append(None if watched is None else watched.key)
        if output_keys.count(None) == len(output_keys):
            self.cut_by = op
        else:
            self.records.append(Record(op, values, keys, out, output_keys))
        return results if type(out) is list else results[0]

    def hold(
        self, op: Op, values: list[LoDTensor], outside: list[int], keys: list[int | None]
    ) -> None:
        """Put the values from outside in a form that is still true when the gradient is taken."""
        wanted, kept = [key is not None for key in keys], {}
        for at in outside:
            if (version := (value := values[at]).version) is not None:
                self.versions.setdefault(value, version)
            elif self.snapshots is not None and op.keeps(at, wanted):
                if value not in kept:
                    kept[value] = self.snapshots.of(value)
                values[at] = kept[value]

    def pull_back(
        self,
        outputs: Sequence[LoDTensor],
        d_outputs: Sequence[LoDTensor | None],
        inputs: Sequence[LoDTensor],
        is_last: bool = False,
    ) -> list[LoDTensor | None]:
        """The gradient of each input, or None where no output depends on it.

        With `is_last`, the tape gives up its values on the way.
        """
        for value, version in self.versions.items():
            if value.version != version:
                raise RuntimeError(
                    "A parameter was changed after the forward pass, so this gradient would be "
                    "stale. Take the gradient first, or run the forward pass again."
                )
        if self.strays:
            self.refuse_strays(outputs)
        gradients: dict[Hashable, LoDTensor] = {}
        for output, d_output in zip(outputs, d_outputs, strict=True):
            if d_output is not None and (key := self.key_of(output)) is not None:
                accumulate(gradients, key, d_output)
        backpropagate(self.records if is_last else self.records.copy(), gradients)
        return list(map(gradients.get, map(self.key_of, inputs)))


def snapshot(value: LoDTensor) -> LoDTensor:
    """A copy of a tensor whose owner could change it unseen."""
    return value.copy() if type(value) is LoDTensor else value
