"""Weights that cannot change unseen, so that what is derived from them can be kept."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import NoReturn, TypeGuard, TypeVar, cast

import numpy as np

from lodtensor.core.active import recorder
from lodtensor.core.tensor import LoDTensor, TensorLike, as_array
from lodtensor.core.tracer import Tracer
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import user_line

T = TypeVar("T")

MOST_DERIVED = 4  # forms kept for one parameter
_versions = itertools.count()
latest = [-1]  # the version that was given out last


class _WithStandIns(type):
    """Code that picks a model's weights with `isinstance` must find them in a trace too."""

    def __instancecheck__(cls, value: object) -> bool:
        if cls is Parameter and isinstance(value, Tracer):
            return value.is_parameter
        return issubclass(type(value), cls)


class Parameter(LoDTensor, metaclass=_WithStandIns):
    """A dense tensor with a private, read-only copy of its data. See `parameter`."""

    __slots__ = ("derived", "loaded_at", "outline", "version")
    derived: dict[Hashable, tuple[list[int | None], object]]
    loaded_at: int | None  # its version when it came from a file
    outline: Hashable
    version: int
    is_parameter = True
    levels = 0

    def __new__(cls, data: TensorLike) -> Parameter:
        return cls.owning(as_array(data).copy(order="C"))

    @classmethod
    def owning(cls, array: Array) -> Parameter:
        """A parameter over a new C-contiguous array that nothing else refers to."""
        self = object.__new__(cls)
        self._lod, self.loaded_at = (), None
        self.adopt(array)
        return self

    @property
    def data(self) -> Array:
        if trace := recorder.get():
            trace.saw_values = True
        return self._data

    @data.setter
    def data(self, value: Array) -> None:
        raise AttributeError("A parameter's .data cannot be replaced. Use w.assign(value).")

    def _refuse_update(self, other: TensorLike) -> NoReturn:
        """Python would bind the name to a plain tensor, and the weight would stay as it was."""
        raise TypeError(
            f"{user_line()}: +=, -=, *= and /= cannot change a parameter. Update it with "
            "w.assign(w - step) or an optimizer. For a new tensor, write y = w - step."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = _refuse_update

    @property
    def device(self) -> str:
        return arrays.device_of(self._data)

    def _over(self, data: Array) -> Parameter:
        return Parameter.owning(data)

    def assign(self, value: TensorLike) -> None:
        """Replace the values with a copy of `value`, from any device, of the same shape."""
        if (trace := recorder.get()) and self.version <= trace.latest_version:
            raise RuntimeError(
                f"{user_line()}: a traced function cannot assign to a parameter, because its "
                "program runs later and does not repeat that. Return the value, and assign it "
                "outside."
            )
        array = as_array(value)
        own = self._data
        if array.shape != own.shape:
            raise ValueError(
                f"assign: the parameter has shape {self.shape}, but the value has {array.shape}."
            )
        if array.dtype != own.dtype and not np.can_cast(array.dtype, own.dtype, "same_kind"):
            raise TypeError(
                f"assign: the parameter is {self.dtype}, which cannot hold values of "
                f"{array.dtype}. Convert them with .astype first."
            )
        self.adopt(arrays.beside(own, array).astype(own.dtype, order="C"))

    def adopt(self, array: Array) -> None:
        """Take over a new array with no copy. Earlier results keep the old one."""
        is_sealed = getattr(array.base, "readonly", False)  # as a memoryview can be
        array = array if array.flags.owndata or is_sealed else array.copy()
        arrays.set_writable(array, False)
        self.outline = array.shape, array.dtype
        self._hold(array[...])  # unlike its owner, a view cannot be made writable again

    def _hold(self, view: Array) -> None:
        # No two states of any parameters share a version, so it stands for identity too.
        version = next(_versions)
        # Ctrl-C cannot land inside one statement that calls nothing.
        self._data, self.derived, self.version, latest[0] = view, {}, version, version

    def assign_rows(self, index: Array, rows: Array) -> None:
        """Replace some rows, at a cost that does not grow with the others."""
        # Two references are ours and the argument's; more are views that somebody still holds.
        in_use = max(sys.getrefcount(self._data), sys.getrefcount(self._data.base)) > 2
        is_piece = getattr(self._data.base, "shape", None) != self._data.shape
        array = cast(Array, self._data.base)
        array = self._data.copy() if in_use or is_piece or not array.flags.owndata else array
        view, new = array[...], next(_versions)
        arrays.set_writable(view, False)
        try:
            arrays.set_writable(array, True)
            array[index], self._data, self.derived, self.version, latest[0] = (
                rows,
                view,
                {},
                new,
                new,
            )
        finally:
            arrays.set_writable(array, False)

    def __reduce__(self) -> tuple[object, ...]:
        return Parameter, (self._data,)


def is_concrete(value: object) -> TypeGuard[Parameter]:
    """Whether a value is a parameter itself, and not a tracer that stands for one."""
    return issubclass(type(value), Parameter)


def adopt_pieces(
    parameters: Sequence[Parameter], flat: Array, pieces: Sequence[tuple[slice, tuple[int, ...]]]
) -> None:
    """Give each parameter its slice of a new array, in the shape that it has."""
    arrays.set_writable(flat, False)
    for each, (piece, shape) in zip(parameters, pieces, strict=True):
        each._hold(flat[piece].reshape(shape))


def parameter(data: TensorLike) -> Parameter:
    """Copy an array into a weight that only `assign` and optimizers can change.

    Products pack such a weight once. A plain array may change at any time, so it is packed again
    on every call.

    >>> w = parameter([1.0, 2.0])
    >>> w.assign(w * 2)
    >>> w.data
    array([2., 4.])
    """
    return Parameter(data)


def derived(key: Hashable, sources: Sequence[LoDTensor], compute: Callable[..., T]) -> T:
    """`compute(*sources)`, kept until one of them changes if all are parameters."""
    versions = [source.version for source in sources]
    if not versions or None in versions:
        return compute(*sources)
    kept = sources[0].derived  # type: ignore[attr-defined]
    entry: tuple[list[int | None], T] | None = kept.get(key)
    if entry is None or entry[0] != versions:
        for oldest in list(kept)[: 1 - MOST_DERIVED]:
            kept.pop(oldest, None)
        entry = kept[key] = versions, compute(*sources)
    return entry[1]
