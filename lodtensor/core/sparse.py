"""The gradient of a table of which only a few rows were read."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeGuard, cast

import numpy as np

from lodtensor.core.tensor import Binary, LoDTensor, Shape, Spec, TensorLike
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sequence.lookup import sum_rows_by_id


class SparseRows(LoDTensor):
    """A dense tensor that is zero but for `values[k]` added to row `ids[k]`.

    Optimizers read `ids` and `values`. Any other use builds the whole array first. An edit to
    either form shows in the other; `values` is read-only while somebody holds the whole array.
    """

    __slots__ = ("_ids", "_values", "_whole", "height")
    height: int
    _ids: Array
    _values: Array
    _whole: Array | None

    def __new__(cls, ids: Array, values: Array, height: int) -> Self:
        self = object.__new__(cls)
        self._ids, self._values, self._whole, self.height, self._lod = ids, values, None, height, ()
        return self

    @staticmethod
    def of(whole: Array, ids: Sequence[Array]) -> SparseRows:
        """The rows of an array that are not zero, and those that `ids` name."""
        others = np.flatnonzero((whole != 0).any(tuple(range(1, whole.ndim))))
        rows = np.unique(np.concatenate([*[arrays.beside(whole, each) for each in ids], others]))
        return SparseRows(rows, whole.take(rows, axis=0), len(whole))

    @property
    def _data(self) -> Array:  # type: ignore[override]
        if self._whole is None:
            whole = sum_rows_by_id(self._ids, self._values, self.height)
            arrays.set_writable(self._values, False)
            self._whole = whole if whole.flags.owndata else whole.copy()  # so that views hold it
        return self._whole

    def parts(self) -> tuple[Array, Array]:
        """`ids` and `values`, with any edits to the whole array."""
        if self._whole is not None:
            fresh = SparseRows.of(self._whole, [self._ids])
            self._ids, self._values = fresh._ids, fresh._values
            if sys.getrefcount(self._whole) > 2:  # ours and the argument's
                arrays.set_writable(self._values, False)
            else:
                self._whole = None
        return self._ids, self._values

    @property
    def ids(self) -> Array:
        return self.parts()[0]

    @property
    def values(self) -> Array:
        return self.parts()[1]

    @values.setter
    def values(self, values: Array) -> None:
        self.values[...] = values

    @property
    def shape(self) -> Shape:
        return self.height, *self.row_shape

    @property
    def row_shape(self) -> Shape:
        return self._values.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

    @property
    def ndim(self) -> int:
        return self._values.ndim

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def outline(self) -> Hashable:
        return self.shape, self.dtype

    @property
    def device(self) -> str:
        return arrays.device_of(self._values)

    def _over(self, data: Array) -> SparseRows:
        return SparseRows.of(data, [self._ids])

    def joined(self, other: SparseRows) -> SparseRows:
        ids, values = map(np.concatenate, zip(self.parts(), other.parts(), strict=True))
        return SparseRows(ids, values, self.height)

    def merged(self) -> SparseRows:
        """The same tensor with each id once."""
        every_id, values = self.parts()
        ids, places = np.unique(every_id, return_inverse=True)
        return SparseRows(ids, sum_rows_by_id(places, values, len(ids)), self.height)

    def __reduce__(self) -> tuple[object, ...]:
        ids, values = self.parts()
        return SparseRows, (ids, values.copy(), self.height)


def _scaling(operation: Binary, is_zero_allowed: bool) -> Callable[..., LoDTensor]:
    def scaled(self: LinearRows, by: TensorLike) -> LoDTensor:
        is_number = isinstance(by, int | float | np.number) or (
            type(by) is LoDTensor and by.shape == ()
        )
        factor = float(cast(float, by)) if is_number else np.nan
        if not (np.isfinite(factor) and (is_zero_allowed or factor)):
            return operation(self, by)
        ids, values = self.parts()
        return LinearRows(ids, operation(LoDTensor(values), by).data, self.height)

    return scaled


class LinearRows(SparseRows):
    """Sparse rows whose sums and multiples never build the whole array."""

    __slots__ = ()

    __mul__ = __rmul__ = _scaling(lambda x, by: LoDTensor.__mul__(x, by), True)
    __truediv__ = _scaling(lambda x, by: LoDTensor.__truediv__(x, by), False)
    __neg__ = functools.partialmethod(__mul__, -1)

    def _is_like(self, other: object) -> TypeGuard[LinearRows]:
        return isinstance(other, LinearRows) and other.spec == self.spec

    def __add__(self, other: TensorLike) -> LoDTensor:
        if not self._is_like(other):
            return LoDTensor.__add__(self, other)
        return LinearRows(*self.joined(other).merged().parts(), self.height)

    def __sub__(self, other: TensorLike) -> LoDTensor:
        return (
            self + operator.neg(other) if self._is_like(other) else LoDTensor.__sub__(self, other)
        )
