"""Running nodes in order, inside a trace or not.

A trace knows the shapes of its dense inputs. So constants, shapes, and all that follows from them
alone are known: they are computed at once, and only the other nodes become part of the program.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder
from lodtensor.core.op import Op, listed, recorder
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.interop.onnx import arithmetic, indexing, recurrent  # noqa: F401 (translations)
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.table import TRANSLATIONS
from lodtensor.jit.arrays import Array

ALWAYS_ALLOWED = 2**26  # elements in one result, however small the model and its feeds


def gives_known(node: Node, known: Container[str]) -> bool:
    return node.kind in ("Shape", "Size") or all(name in known for name in node.inputs if name)


def check_node(node: Node, known: Container[str]) -> None:
    """Refuse what can be refused with no shapes at hand."""
    translation = TRANSLATIONS[node.kind]
    translation.check(node)
    for at, name in enumerate(node.inputs):
        if name and name not in known and (at in translation.static or translation.reads_values):
            raise ValueError(
                f"The input {name!r} of the {node} depends on the values of a feed or weight, but "
                "must follow from constants and shapes alone."
            )
    if node.kind in recurrent.KINDS:
        with blaming(node):
            recurrent.Recurrence(node.kind, **node.attributes)


@contextlib.contextmanager
def blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"In the {node}: {error}") from error


@contextlib.contextmanager
def recording(trace: Recorder | None) -> Iterator[None]:
    token = recorder.set(trace)
    try:
        yield
    finally:
        recorder.reset(token)


class Bounded(Recorder):
    """Passes each op on to another trace, or runs it, once its results are of a credible size."""

    def __init__(self, limit: int, outer: Recorder | None) -> None:
        super().__init__()
        self.limit, self.outer = limit, outer

    def process(self, op: Op, inputs: Sequence[LoDTensor]) -> Any:
        with recording(self.outer):
            specs: list[Spec] = listed(op.infer(*inputs))
            for spec in specs:
                if math.prod(size or 1 for size in spec.shape) > self.limit:
                    raise ValueError(
                        f"a result of {spec} is out of all proportion to the model and its feeds."
                    )
            return op(*inputs)


class KnownOp(Op):
    """A known array. As the result of an op, it joins the data on either device."""

    value: Parameter

    def infer(self) -> Spec:
        return self.value.spec

    def forward(self) -> LoDTensor:
        return self.value

    @property
    def key(self) -> tuple[Any, ...]:
        return type(self), self.value.version

    def __repr__(self) -> str:
        return "KnownOp()"


@functools.lru_cache(maxsize=1024)
def _known_op(content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Op:
    """The traces for all shapes share one copy of a large table."""
    return KnownOp(Parameter(np.frombuffer(content, dtype).reshape(shape)))


class Evaluation:
    def __init__(
        self, known: Mapping[str, Array], values: dict[str, LoDTensor], limit: int
    ) -> None:
        self.known, self.values, self.limit = dict(known), values, max(limit, ALWAYS_ALLOWED)

    def tensor(self, name: str) -> LoDTensor:
        if name not in self.values:
            array = self.known[name]
            self.values[name] = _known_op(array.tobytes(), array.dtype, array.shape)()
        return self.values[name]

    @isolated
    def run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            translation, is_known = TRANSLATIONS[node.kind], gives_known(node, self.known)
            inputs = [
                self.operand(name, at in translation.static, is_known) if name else None
                for at, name in enumerate(node.inputs)
            ]
            with (
                blaming(node),
                recording(Bounded(self.limit, None if is_known else recorder.get())),
            ):
                results = translation(node, inputs)
                if is_known:
                    self.known.update({name: y.data for name, y in results.items()})
                else:
                    self.values.update(results)

    def operand(self, name: str, is_static: bool, is_folded: bool) -> Any:
        if is_static:
            return self.known[name].tolist()
        return wrap(self.known[name]) if is_folded and name in self.known else self.tensor(name)
