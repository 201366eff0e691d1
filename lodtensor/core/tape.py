"""Reverse-mode differentiation: note each op as it runs, then apply the rules backwards."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from lodtensor.core.accumulation import accumulate
from lodtensor.core.active import Watching, watcher
from lodtensor.core.context import within
from lodtensor.core.lazy import lazy
from lodtensor.core.lod import LoD
from lodtensor.core.op import Op
from lodtensor.core.operands import listed
from lodtensor.core.quantized import NO_GRADIENT
from lodtensor.core.snapshots import Snapshots
from lodtensor.core.tensor import LoDTensor, Spec, is_float
from lodtensor.core.tracer import Tracer


class Record(NamedTuple):
    """An op that ran. A key names a value that carries a gradient; the others have None."""

    op: Op
    inputs: Sequence[LoDTensor]
    input_keys: Sequence[Hashable]
    out: Any
    output_keys: Sequence[Hashable]


def backpropagate(records: Sequence[Record], gradients: dict[Any, LoDTensor]) -> None:
    """Turn the gradients of results, by key, into those of the values they came from."""
    for op, inputs, input_keys, out, output_keys in reversed(records):
        d_out = [gradients.pop(key, None) for key in output_keys]
        if not [each for each in d_out if each is not None]:
            continue
        wanted = [key is not None for key in input_keys]
        terms = op.gradients(wanted, d_out if type(out) is list else d_out[0], out, *inputs)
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

    @lazy
    def spec(self) -> Spec:
        return self.value.spec

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype

    @property
    def outline(self) -> Hashable:
        return self.value.outline

    @property
    def lod(self) -> LoD:
        return self.value.lod

    @property
    def device(self) -> str:
        return self.value.device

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

    def beneath(self, op: Op, values: Iterable[LoDTensor]) -> Any:
        """Run an op on unwrapped values, which this tape must not see again."""
        return within(watcher, self.outer, op, *values)

    def watch(self, value: LoDTensor) -> Watched:
        if value.is_quantized:
            raise TypeError(NO_GRADIENT)
        watched = Watched(self, value)
        watched.is_given = True
        return watched

    def hold(self, value: LoDTensor) -> LoDTensor:
        """A value from outside, in a form that is still true when the gradient is taken."""
        if value.version is not None:
            self.versions.setdefault(value, value.version)
        return self.snapshots.of(value) if self.snapshots else value

    def key_of(self, value: LoDTensor) -> int | None:
        return value.key if value.trace is self else None  # type: ignore[attr-defined]

    def unwrap(self, value: LoDTensor) -> LoDTensor:
        return value.value if value.trace is self else value  # type: ignore[attr-defined]

    def process(self, op: Op, inputs: Sequence[Any]) -> Any:
        passes = op.passes_gradient
        if get_ident() != self.thread:  # a worker that was handed one of our values
            inputs = tuple(map(self.aliases.get, inputs, inputs))
        if self.strays:
            self.refuse_strays(x for at, x in enumerate(inputs) if passes(at))
        if not [x for at, x in enumerate(inputs) if x.trace is self and passes(at)]:
            return self.beneath(op, map(self.unwrap, inputs))
        expanded = op.expand(*inputs)
        return self.note(op, inputs) if expanded is NotImplemented else expanded

    def note(self, op: Op, inputs: Sequence[Any]) -> Any:
        """Run an op as one record."""
        passes = op.passes_gradient
        keys = [x.key if x.trace is self and passes(at) else None for at, x in enumerate(inputs)]
        values = [
            x.value if x.trace is self and not x.is_given else self.hold(self.unwrap(x))
            for x in inputs
        ]
        out = self.beneath(op, values)
        results = [Watched(self, each) if is_float(each) else each for each in listed(out)]
        output_keys = list(map(self.key_of, results))
        if output_keys.count(None) == len(output_keys):
            self.cut_by = op
        else:
            self.records.append(Record(op, values, keys, out, output_keys))
        return results if type(out) is list else results[0]

    def pull_back(
        self,
        outputs: Sequence[LoDTensor],
        d_outputs: Sequence[LoDTensor | None],
        inputs: Sequence[LoDTensor],
    ) -> list[LoDTensor | None]:
        """The gradient of each input, or None where no output depends on it."""
        if any(value.version != version for value, version in self.versions.items()):
            raise RuntimeError(
                "A parameter was changed after the forward pass, so this gradient would be "
                "stale. Take the gradient first, or run the forward pass again."
            )
        self.refuse_strays(outputs)
        gradients: dict[Any, LoDTensor] = {}
        for output, d_output in zip(outputs, d_outputs, strict=True):
            if d_output is not None and (key := self.key_of(output)) is not None:
                accumulate(gradients, key, d_output)
        backpropagate(self.records, gradients)
        return [gradients.get(self.key_of(value)) for value in inputs]


def snapshot(value: LoDTensor) -> LoDTensor:
    """A copy of a tensor whose owner could change it unseen."""
    return value.copy() if type(value) is LoDTensor else value
