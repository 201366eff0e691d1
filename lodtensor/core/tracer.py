"""What a function gets in place of a tensor while it is traced or differentiated."""

from collections.abc import Callable, Hashable
from typing import Self

import numpy as np

from lodtensor.core.advice import instead_of
from lodtensor.core.lod import LoD
from lodtensor.core.tensor import LoDTensor, Shape, Spec
from lodtensor.core.trace import Trace
from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import user_line


class Tracer(LoDTensor):
    """Stands in for a tensor while a function is traced or differentiated."""

    spec: Spec = None  # type: ignore[assignment]  # an attribute here, and not a property

    # No subclass may have an __init__: Python would call it on what LoDTensor(rows, lod) returns.
    def __new__(cls, trace: Trace, spec: Spec) -> Self:
        self = object.__new__(cls)
        self.trace, self.spec = trace, spec
        return self

    @property
    def data(self) -> Array:
        raise TypeError(
            f"{user_line()}: this value is being traced or differentiated, and NumPy would cut it "
            "off. Use lodtensor's functions on it; .rows() drops a LoD, and lt.stop_gradient "
            "cuts a gradient on purpose."
        )

    @data.setter
    def data(self, value: Array) -> None:
        self[...] = value  # which raises, and tells what to do instead

    @property
    def lod(self) -> LoD:
        if self.levels:
            raise TypeError(
                f"{user_line()}: a trace serves all lengths, so a traced value has no offsets. "
                "Use lt.lod_reset(rows, like) to attach a LoD, and lt.sequence_lengths(x)."
            )
        return ()

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def row_shape(self) -> Shape:
        return self.spec.shape[self.spec.levels + 1 :]

    @property
    def dtype(self) -> np.dtype:
        return self.spec.dtype

    @property
    def levels(self) -> int:
        return self.spec.levels

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def outline(self) -> Hashable:
        return None, self.spec

    def __len__(self) -> int:
        count = self.shape[0] if self.ndim else 0
        if count is None or not sizes.is_static([sizes.fixed(count)]):
            raise TypeError(
                f"{user_line()}: a trace serves all batches, so this value has no len(). "
                "To average, use lt.mean or lt.sequence_pool."
            )
        return super().__len__()

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        try:
            return super().__array_function__(function, types, args, kwargs)
        except TypeError as error:
            raise TypeError(
                f"{user_line()}: NumPy's {function.__name__} cannot take a value that is being "
                f"traced or differentiated. {instead_of(function.__name__)}"
            ) from error

    def __bool__(self) -> bool:
        raise TypeError(
            f"{user_line()}: Python cannot branch on a traced value, because one trace serves "
            "every step and sequence. Use lt.where(condition, a, b)."
        )

    def __setitem__(self, index: object, value: object) -> None:
        raise TypeError(
            f"{user_line()}: a tensor cannot be changed in place. Make a new one with lt.where, "
            "lt.concat or lt.stack."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.spec})"
