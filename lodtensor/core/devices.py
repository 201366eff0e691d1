"""Bringing an op's inputs together on one device, once a GPU is in use.

Data never moves unasked. But a number belongs to no device, and neither does what ops make from
numbers, shapes and offsets alone, such as a state of zeros. Those join the data where it is.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Protocol

from lodtensor.core.operands import Results, listed
from lodtensor.core.tensor import LoDTensor, Opaque
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array

_constants: weakref.WeakValueDictionary[int, LoDTensor] = weakref.WeakValueDictionary()


class Computation(Protocol):
    """What this module needs of an `Op`."""

    @property
    def indices(self) -> Container[int]: ...
    @property
    def forward(self) -> Callable[..., Results]: ...
    def reads(self, index: int) -> bool: ...
    def input_name(self, index: int) -> str: ...


def is_constant(x: LoDTensor) -> bool:
    return x.device == "cpu" and (x.shape == () or id(x) in _constants)


def mark_constant(x: LoDTensor) -> None:
    _constants[id(x)] = x


def pass_on(source: LoDTensor, copy: LoDTensor) -> None:
    """A copy of what belongs to no device belongs to none."""
    if id(source) in _constants:
        mark_constant(copy)


def joined(x: LoDTensor) -> Array | None:
    """Its rows on the GPU, or None if they belong to the host."""
    if arrays.on_gpu(data := x._data):
        return data
    return arrays.gpu().upload(data) if is_constant(x) else None


def mixed(who: object, name: str, found: str, other: str) -> ValueError:
    expected = "cpu" if found == "cuda" else "cuda"
    return ValueError(
        f'{who}: {name} is on "{found}", but {other} is on "{expected}". They must be on one '
        'device: move tensors and modules with .to("cuda") or .to("cpu").'
    )


def forward(op: Computation, inputs: Sequence[LoDTensor]) -> Results:
    """`op.forward`, on the GPU if any input is there."""
    operands = list(inputs)
    first = next((at for at, x in enumerate(inputs) if x.device == "cuda"), None)
    for at, x in enumerate(() if first is None else inputs):
        if x.device == "cuda" or type(x) is Opaque or at in op.indices or not op.reads(at):
            continue
        if not is_constant(x):
            raise mixed(op, f"{op.input_name(at)}, {x.spec},", "cpu", op.input_name(first or 0))
        operands[at] = x.to("cuda")
    result = op.forward(*operands)
    if first is not None or all(map(is_constant, inputs)):
        _constants.update({id(y): y for y in listed(result) if y.device == "cpu"})
    return result
