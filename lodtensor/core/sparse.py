"""The gradient of a table of which only a few rows were read."""

from __future__ import annotations

from typing import Any

import numpy as np

from lodtensor.core.tensor import LoDTensor, Shape, operators
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array


class SparseRows(LoDTensor):
    """A dense tensor that is zero but for `values[k]` added to row `ids[k]`.

    Optimizers read `ids` and `values`. Any other use builds the whole array first.
    """

    __slots__ = ("height", "ids", "values")
    height: int
    ids: Array
    values: Array

    def __new__(cls, ids: Array, values: Array, height: int) -> SparseRows:
        self = object.__new__(cls)
        self.ids, self.values, self.height, self._lod = ids, values, height, ()
        return self

    def __getattr__(self, name: str) -> Any:
        if name != "_data":
            raise AttributeError(name)
        self._data = operators["sum_rows_by_id"](self.ids, self.values, self.height)
        return self._data

    @property
    def shape(self) -> Shape:
        return self.height, *self.row_shape

    @property
    def row_shape(self) -> Shape:
        return self.values.shape[1:]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def device(self) -> str:
        return arrays.device_of(self.values)

    def joined(self, other: SparseRows) -> SparseRows:
        ids = np.concatenate([self.ids, other.ids])
        return SparseRows(ids, np.concatenate([self.values, other.values]), self.height)

    def merged(self) -> SparseRows:
        """The same tensor with each id once."""
        ids, places = np.unique(self.ids, return_inverse=True)
        values = operators["sum_rows_by_id"](places, self.values, len(ids))
        return SparseRows(ids, values, self.height)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseRows, (self.ids, self.values, self.height)
