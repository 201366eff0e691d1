"""Arrays that do not exist yet. Computing on them writes a plan.

They have the part of NumPy's interface that ops use, as a GPU's arrays do. So the code that runs
an op also lowers it. Whatever would need their values raises `CannotLower`.
"""

# mypy: disable-error-code="override"

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from lodtensor.jit import sizes, views
from lodtensor.jit.plan import Dims, DType, View
from lodtensor.jit.sizes import Dim, Size

if TYPE_CHECKING:
    from lodtensor.jit.planner import Planner

    _Imitation = np.ndarray  # so that one may go wherever an `Array` does
else:
    _Imitation = NDArrayOperatorsMixin

Operand: TypeAlias = "Planned | np.ndarray | float | Size"
MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
RENAMED = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "invert": "logical_not"}


class CannotLower(Exception):
    """Why an op has to run in Python."""


class Planned(_Imitation):
    """A view in a plan that is being written. For offsets, `total` is the last of them."""

    dtype: DType
    ndim: int
    itemsize: int

    def __init__(self, planner: Planner, view: View, total: Dim | None = None) -> None:
        self.planner, self.where, self.total = planner, view, total
        self.shape, self.dtype, self.ndim = view.shape, view.dtype, len(view.shape)
        self.itemsize = view.dtype.itemsize

    @property
    def size(self) -> Dim:
        return sizes.product(self.shape)

    def _over(self, view: View) -> Planned:
        return Planned(self.planner, view)

    def item(self, index: int | None = None) -> Dim:
        if index != -1 or self.total is None:
            self._refuse()
        return self.total

    def reshape(self, *given: Dim | Sequence[Dim]) -> Planned:
        shape = cast(Dims, given)
        if len(given) == 1 and isinstance(given[0], Sequence):
            shape = tuple(given[0])
        if -1 in shape:
            rest = self.size // sizes.product(size for size in shape if size != -1)
            shape = tuple(rest if size == -1 else size for size in shape)
        if view := views.reshaped(self.where, shape):
            return self._over(view)
        self.planner.check(self.size - sizes.product(shape))
        view = self.contiguous().where
        return self._over(view._replace(shape=shape, strides=views.dense_strides(shape)))

    def ravel(self) -> Planned:
        return self.reshape(self.size)

    def transpose(self, axes: Sequence[int]) -> Planned:
        return self._over(views.with_axes(self.where, axes))

    @property
    def T(self) -> Planned:
        return self.transpose(range(self.ndim)[::-1])

    def view(self, dtype: DTypeLike) -> Planned:
        """The same bits, as another dtype of their size."""
        return self._over(self.contiguous().where._replace(dtype=np.dtype(dtype)))

    def broadcast(self, shape: Dims) -> Planned:
        for own, size in zip(reversed(self.shape), reversed(shape), strict=False):
            self.planner.check(0 if own == 1 else own - size)
        return self._over(views.broadcast(self.where, shape))

    def __getitem__(self, key: object) -> Planned:
        """Integers, slices, None and an ellipsis."""
        entries = list(key) if isinstance(key, tuple) else [key]
        gap = next((at for at, each in enumerate(entries) if each is ...), len(entries))
        missing = self.ndim - sum(each is not None and each is not ... for each in entries)
        entries[gap : gap + 1] = [slice(None)] * missing
        view, axes = self.where, zip(self.shape, self.where.strides, strict=True)
        offset, kept = view.offset, []
        for entry in entries:
            size, stride = (1, 0) if entry is None else next(axes)
            if entry is None or isinstance(entry, slice):
                entry = entry or slice(None)
                first, size = sizes.slice_of(size, entry.start, entry.stop, entry.step)
                if isinstance(size, Size) and _picks_one(entry):  # so that it can broadcast
                    self.planner.check(size - 1)
                    size = 1
                kept.append((size, 0 if size == 1 else stride * (entry.step or 1)))
            elif isinstance(entry, int | Size):
                first = entry + size if sizes.never_negative(-1 - entry) else entry
                self.planner.check(sizes.least(first, size - 1 - first), at_least=True)
            else:
                self._refuse()
            offset += first * stride
        shape, strides = zip(*kept, strict=True) if kept else ((), ())
        return self._over(view._replace(offset=offset, shape=shape, strides=strides))

    def __setitem__(self, key: object, value: Operand) -> None:
        self.planner.copy(value, self[key])

    def astype(self, dtype: DTypeLike, order: str = "C", copy: bool = True) -> Planned:
        if self.dtype == dtype and not copy:
            return self
        out = self.planner.empty(self.shape, dtype)
        out[...] = self
        return out

    def copy(self) -> Planned:
        return self.astype(self.dtype)

    def contiguous(self) -> Planned:
        return self if views.is_contiguous(self.where) else self.copy()

    def sum(self, axis: int) -> Planned:
        return self.planner.reduce("add", self, [axis])[(slice(None),) * axis + (0,)]

    def take(self, indices: Planned, axis: int) -> Planned:
        return self.planner.take(self, indices, axis % self.ndim)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Operand, **options: object
    ) -> Planned:
        if method != "__call__" or options:
            self._refuse()
        name = ufunc.__name__
        if name in MIRRORED:
            return self.planner.map(MIRRORED[name], *reversed(inputs))
        return self.planner.map(RENAMED.get(name, name), *inputs)

    def __array_function__(
        self, function: Callable[..., object], types: object, args: Any, options: dict[str, Any]
    ) -> Planned:
        if function is np.where:
            return self.planner.map("where", *args)
        if function is np.concatenate:
            return self.planner.concatenate(*args, **options)
        self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise CannotLower("it has no native form")

    __array__ = __bool__ = __int__ = __len__ = __iter__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        self._refuse()


def _picks_one(entry: slice) -> bool:
    """Whether a slice has one element on any axis that is long enough."""
    bounds = (each for each in (entry.start, entry.stop) if each is not None)
    return sizes.is_static(bounds) and len(range(2**48)[entry]) == 1


def result_type(operands: Sequence[Operand]) -> DType:
    """NumPy's, in which Python's numbers and sizes count for little."""
    kinds = [0 if isinstance(each, Size) else getattr(each, "dtype", each) for each in operands]
    return np.result_type(*kinds)
