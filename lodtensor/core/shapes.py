"""Requirements on sizes that may be symbols. In a trace, they become its conditions."""

import operator
from typing import SupportsIndex, TypeGuard

from lodtensor.core.tensor import Shape
from lodtensor.jit import sizes
from lodtensor.jit.plan import LIVE, Dims
from lodtensor.jit.sizes import Dim, Size


def agree(a: Dim | None, b: Dim | None) -> bool:
    """Whether two sizes are equal. Where only the run can tell, they count as equal."""
    if a == b or a is None or b is None:
        return True
    if LIVE in (a, b):
        return sizes.is_unknown(a - b)
    return sizes.may_hold(a - b, "==")


def has_sizes(shape: Shape) -> TypeGuard[Dims]:
    """Whether each axis has a size, if only as a symbol."""
    return None not in shape


def shapes_agree(a: Shape, b: Shape) -> bool:
    return a == b or (len(a) == len(b) and all(map(agree, a, b)))


def broadcast_size(a: Dim | None, b: Dim | None) -> Dim | None:
    """What two sizes broadcast to, or None if only the run can tell. -1 if they do not."""
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    if a is None or b is None or not (sizes.has_example(a - b) or LIVE in (a, b)):
        return next((size for size in (a, b) if type(size) is int or size == LIVE), None)
    if LIVE in (a, b):
        return LIVE if sizes.is_unknown(a - b) else -1
    # Only what holds is asked, since each question is a condition.
    for own, other, result in ((a, b, a), (a, 1, b), (b, 1, a)):
        if sizes.example(own - other) == 0 and agree(own, other):
            return sizes.settled(result)
    return -1


def as_size(value: SupportsIndex) -> Dim:
    """An integer of any kind as a Python one. A symbol stays free."""
    return sizes.settled(value) if type(value) is Size else operator.index(value)
