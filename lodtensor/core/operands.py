"""What goes into an op, and what comes out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from lodtensor.core.scope import StepScopes
from lodtensor.core.tensor import LoDTensor, Opaque, TensorLike, as_array, wrap

T = TypeVar("T")

Operand = TensorLike | np.random.Generator | StepScopes
Results = LoDTensor | list[LoDTensor]  # a list, of any length, from an op that may have several

_OPAQUE = np.random.Generator, StepScopes


def as_operand(value: Operand) -> LoDTensor:
    if isinstance(value, LoDTensor):
        return value
    return Opaque(value) if isinstance(value, _OPAQUE) else wrap(as_array(value))


def as_operands(values: Iterable[Operand]) -> list[LoDTensor]:
    return [each if isinstance(each, LoDTensor) else as_operand(each) for each in values]


def listed(result: T | list[T]) -> list[T]:
    """An op's results as a list, whether it has one or several."""
    return result if isinstance(result, list) else [result]
