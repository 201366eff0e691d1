"""A weight whose products run in int8.

To every op it is float32, and holds what its integers stand for. An op that only moves values hands
`is_quantized` on to its result, and a product that finds it on its weights becomes an int8 one.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from lodtensor.core.operands import listed
from lodtensor.core.parameter import Parameter, derived
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import int8

NO_GRADIENT = (
    "A quantised weight has no gradient, and passes none on. Train the float32 model and quantise "
    "it afterwards, or keep the quantised part out of the arguments that are differentiated and "
    "run it first."
)


class Quantized(Parameter):
    """The values along `axes` share a scale. With None, they are moved from such a weight."""

    __slots__ = ("axes",)
    axes: tuple[int, ...] | None
    is_quantized = True

    def __new__(cls, data: Array, axes: tuple[int, ...] | None) -> Quantized:
        self = object.__new__(cls)
        self._lod, self.loaded_at, self.axes = (), None, axes
        self.adopt(np.array(data, np.float32, order="C"))
        return self

    def adopt(self, array: Array) -> None:
        if self.axes is not None:
            array = np.multiply(*int8.rounded(array, self.axes), dtype=np.float32)
        arrays.set_writable(array, False)
        self.outline = array.shape, array.dtype, "int8"
        self._hold(array[...])

    def stored(self) -> tuple[NDArray[np.int8], NDArray[np.float32]] | None:
        """The integers and the scales whose product it is."""
        return None if self.axes is None else int8.rounded(self._data, self.axes)

    def to(self, device: str) -> LoDTensor:
        if device == "cuda":
            raise ValueError(
                'A quantised weight runs only on "cpu". Move the float32 model to "cuda" instead.'
            )
        return super().to(device)

    def __reduce__(self) -> tuple[object, ...]:
        return Quantized, (self._data, self.axes)


def moved(
    key: Hashable, inputs: Sequence[LoDTensor], result: LoDTensor | list[LoDTensor]
) -> LoDTensor | list[LoDTensor]:
    """The result of the op with this key, which only moves the values of quantised weights."""
    results = listed(result)
    if results[0].trace:
        for each in results:
            vars(each)["is_quantized"] = True
        return result
    # The same objects serve the next call, and so keep their packed forms.
    kept = derived(key, inputs, lambda *_: [Quantized(each.data, None) for each in results])
    return list(kept) if type(result) is list else kept[0]
