"""The values that are known before a model runs."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import DType
from lodtensor.jit.sizes import Dim


@dataclass
class Sizes:
    """An array of integers, of which some are symbols."""

    items: Array  # of objects
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return self.items.shape

    def tolist(self) -> Dim | list[Dim]:
        sizes: Dim | list[Dim] = self.items.tolist()
        return sizes


Known: TypeAlias = NDArray[np.generic] | Sizes


def in_numbers(known: Known) -> Array:
    """The values in this call. If there were symbols, the trace then serves no others."""
    if not isinstance(known, Sizes):
        return known
    return np.array(list(map(int, known.items.flat)), known.dtype).reshape(known.shape)
