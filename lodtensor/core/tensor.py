"""LoDTensor: rows, plus zero or more levels of offsets."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lodtensor.core import lod as lods
from lodtensor.core import nested
from lodtensor.core.forms import Tree
from lodtensor.core.lod import LoD, Offsets
from lodtensor.core.trace import Trace
from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import Dim, Size

# None stands for a ragged axis. A shape rule may also give it for a size that only data can tell.
Shape = tuple[Dim | None, ...]

# What functions take for a tensor: one, an array of either device, a number or nested lists.
TensorLike = Union["LoDTensor", ArrayLike, Size]

Method = Callable[..., "LoDTensor"]
Rows = Union["LoDTensor", Array, Sequence[Tree]]  # one that has a first axis

Unary = Callable[["LoDTensor"], "LoDTensor"]
Binary = Callable[["LoDTensor", TensorLike], "LoDTensor"]


_OF_SPECS = np.ndim, np.shape, np.result_type, np.iscomplexobj


class Spec(NamedTuple):
    """What is known of a tensor without its rows and offsets."""

    shape: Shape
    dtype: np.dtype
    levels: int = 0

    def __str__(self) -> str:
        shown = ("?" if n is None or sizes.is_unknown(n) else repr(n) for n in self.shape)
        return f"{self.dtype}[{', '.join(shown)}]"

    def resized(self, resize: Callable[[Size], Dim | None]) -> Spec:
        """With each size that is a symbol replaced."""
        return self._replace(shape=tuple(resize(n) if type(n) is Size else n for n in self.shape))


def _converter(module: str, name: str) -> Callable[..., Any]:
    """A function of `lodtensor.interop`, which is imported only when it is called."""

    def convert(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"lodtensor.interop.{module}"), name)(
            *args, **kwargs
        )

    convert.__name__, convert.__doc__ = name, f"See `lodtensor.interop.{module}.{name}`."
    return convert


def as_array(data: TensorLike) -> Array:
    """Users' data as an array of numbers that kernels can read, shared where possible."""
    array = data if type(data) is np.ndarray else _shared(data)
    if array.dtype.kind == "c":
        raise TypeError(
            f"lodtensor computes on real numbers, but got dtype {array.dtype}. Keep the two parts "
            "on an axis of their own, as np.stack([z.real, z.imag], -1) does."
        )
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"lodtensor computes on real numbers and booleans, but got dtype {array.dtype}. "
            "For a list of sequences of unequal lengths, use LoDTensor.from_sequences."
        )
    if type(array) is np.ndarray and not (array.dtype.isnative and array.flags.aligned):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def _shared(data: TensorLike) -> Array:
    if isinstance(data, LoDTensor) and not data.levels:
        return data.data
    if arrays.on_gpu(data):
        return arrays.gpu().share(data)
    try:
        return np.asarray(data)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(
            f"{sizes.user_line()}: the items of this {type(data).__name__} differ in shape, so "
            "they make no array. For sequences of unequal lengths, use LoDTensor.from_sequences."
        ) from error


class LoDTensor:
    """A batch of sequences of unequal lengths, stored with no padding.

    `data` holds the rows of all sequences end to end, and is shared, not copied. `lod` is a list
    of levels of offsets, outermost first; with none, the tensor is dense.

    >>> x = LoDTensor(np.arange(6), lod=[[0, 2, 3], [0, 1, 3, 6]])
    >>> x.shape, x.lengths().tolist(), x[1].to_sequences()
    ((2, None, None), [1, 2, 3], [array([3, 4, 5])])
    """

    __slots__ = ("__weakref__", "_data", "_lod", "gradient_of")
    _data: Array
    _lod: LoD
    gradient_of: LoDTensor  # set only on the gradient of a parameter

    trace: Trace | None = None  # what intercepts ops on this value
    version: int | None = None  # set where the data cannot change unseen
    is_parameter = False  # true of a parameter, and of a tracer that stands for one
    is_quantized = False  # likewise; see `core.quantized`

    def __new__(cls, data: TensorLike, lod: Iterable[ArrayLike] = ()) -> LoDTensor:
        if isinstance(data, LoDTensor):
            return data._with_lod(lod)
        array = as_array(data)
        levels = list(lod)
        if levels and array.ndim == 0:
            raise ValueError("LoDTensor: data is a scalar, but a LoD needs an axis of rows.")
        return wrap(array, lods.validated(levels, len(array)) if levels else ())

    @staticmethod
    def from_sequences(
        sequences: Iterable[Tree], levels: int = 1, dtype: DTypeLike | None = None
    ) -> LoDTensor:
        """Copy a list of sequences, or with `levels=2` a list of lists of them, and so on.

        >>> LoDTensor.from_sequences([[1, 2], [], [3]]).lod
        (array([0, 2, 2, 3]),)
        """
        data, lod = nested.join(sequences, levels, dtype)
        return wrap(as_array(data), lod)

    @staticmethod
    def from_lengths(data: Rows, lengths: Rows) -> LoDTensor:
        """Cut rows into sequences by their lengths, or by a list of lengths for each level."""
        is_nested = len(lengths) > 0 and np.ndim(lengths[0]) > 0
        levels: Iterable[Tree] = lengths if is_nested else [lengths]
        lod = [lods.from_lengths(level, "lengths") for level in levels]
        if np.ndim(data) and lod[-1][-1] != len(data):
            raise ValueError(
                f"from_lengths: the lengths add up to {lod[-1][-1]}, but data has {len(data)} rows."
            )
        return LoDTensor(data, lod)

    @staticmethod
    def from_absolute(data: TensorLike, offsets: Iterable[ArrayLike]) -> LoDTensor:
        """Cut rows by levels of offsets that all count rows."""
        return LoDTensor(data, lods.relative(offsets))

    @staticmethod
    def from_padded(padded: TensorLike, lengths: ArrayLike, batch_first: bool = True) -> LoDTensor:
        """Copy the first `lengths[seq]` steps of each sequence of a (B, T, ...) array."""
        array = as_array(padded)
        return wrap(*nested.unpad(array if batch_first else array.swapaxes(0, 1), lengths))

    @staticmethod
    def from_resets(data: Rows, resets: TensorLike) -> LoDTensor:
        """Start a sequence at the first row and at every flagged one."""
        flags = arrays.to_host(as_array(resets)).astype(bool)
        if flags.shape != (len(data),):
            raise ValueError(
                f"from_resets: resets has shape {flags.shape}, but needs a flag for each of "
                f"{len(data)} rows."
            )
        flags[:1] = True
        return LoDTensor(data, [np.append(np.flatnonzero(flags), len(flags))])

    @property
    def data(self) -> Array:
        """The rows of all sequences, end to end."""
        return self._data

    @data.setter
    def data(self, value: Array) -> None:
        if value is not self._data:  # `x.data *= 2` ends by assigning the array that it changed
            raise AttributeError(
                "A tensor's .data cannot be replaced. Write into it with x.data[...] = value, or "
                "make a new LoDTensor."
            )

    @property
    def lod(self) -> LoD:
        """Read-only relative offsets, outermost level first; `()` for a dense tensor."""
        return self._lod

    @property
    def device(self) -> str:
        """Where the rows are: "cpu" or "cuda". Offsets are always on the host."""
        return arrays.device_of(self.data)

    def to(self, device: str) -> LoDTensor:
        """This tensor if it is on the device already, and otherwise a copy there."""
        data = self.data
        moved = arrays.to_device(data, device)
        return self if moved is data else self._over(moved)

    def _over(self, data: Array) -> LoDTensor:
        return wrap(data, self._lod)

    @property
    def levels(self) -> int:
        return len(self._lod)

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def shape(self) -> Shape:
        """(B, None, D), with one None for each level."""
        lod, shape = self._lod, self._data.shape
        return (lod[0].size - 1,) + (None,) * len(lod) + shape[1:] if lod else shape

    @property
    def row_shape(self) -> Shape:
        """The shape of one row."""
        return self._data.shape[1:]

    @property
    def ndim(self) -> int:
        return self._data.ndim + len(self._lod)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self._data.dtype, len(self._lod))

    @property
    def outline(self) -> Hashable:
        """All that a shape rule can see, as a key that is quick to make."""
        data, lod = self._data, self._lod
        if not lod:
            return data.shape, data.dtype
        return data.shape[1:], data.dtype, len(lod[0]) if len(lod) == 1 else (*map(len, lod),)

    def lengths(self, level: int = -1) -> Offsets:
        """The length of each sequence of a level, by default the innermost."""
        if not -self.levels <= level < self.levels:
            raise ValueError(f"lengths: there is no level {level} in a LoD of {self.levels}.")
        return lods.lengths_of(self.lod[level])

    def absolute_lod(self) -> LoD:
        """Every level as offsets of rows."""
        return lods.absolute(self.lod)

    def to_sequences(self) -> list[Tree]:
        """Nested lists, one per level, of views of the rows."""
        return nested.cut(self.data, self.lod)

    def to_padded(self, value: ArrayLike = 0) -> Array:
        """A (B, longest, ...) array filled up with `value`; every level is padded."""
        return nested.pad(self.data, self.lod, value)

    def item(self) -> float:
        """The only element, as a Python number."""
        number: float = np.asarray(self.to("cpu")).item()
        return number

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a tensor with no axes.")
        return self.shape[0]  # type: ignore[return-value]

    def __setitem__(self, index: object, value: object) -> None:
        raise TypeError(
            "A tensor cannot be assigned into. Make a new one with lt.where, edit its array with "
            "x.data[index] = value, or for a parameter use assign."
        )

    def __iter__(self) -> Iterator[LoDTensor]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        data = self.data
        if self._lod:
            raise TypeError(
                f"A ragged tensor of shape {self.shape} is not one array. "
                "Use .data for its rows, or .to_padded()."
            )
        if arrays.on_gpu(data):
            raise TypeError(
                'This tensor is on "cuda", and NumPy needs it on the host. Use .to("cpu") for a '
                "copy, or .data for its CuPy array."
            )
        return np.array(data, dtype, copy=copy)

    def __array_function__(
        self, function: Any, types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """NumPy's functions see an array, or they would call our methods of the same names."""
        if args and isinstance(args[0], LoDTensor) and function not in _OF_SPECS:
            args = np.asarray(args[0]), *args[1:]
        return getattr(function, "_implementation", function)(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(np.asarray(self.to("cpu")))

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __format__(self, layout: str) -> str:
        return format(self.item(), layout) if layout else str(self)

    def __reduce__(self) -> tuple[object, ...]:
        return LoDTensor, (self.data, self.lod)

    def __repr__(self) -> str:
        text = f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}"
        if self._lod:
            lengths = [_brief(lods.lengths_of(offsets)) for offsets in self._lod]
            text += (
                f", lengths={lengths[0] if len(lengths) == 1 else '[' + ', '.join(lengths) + ']'}"
            )
        text += ', device="cuda"' if arrays.on_gpu(self._data) else ""
        data = _brief(arrays.to_host(self._data))
        return f"{text},\n{data})" if "\n" in data else f"{text}, data={data})"

    # NumPy then leaves `array @ x` and `array + x` to the reflected operators below.
    __array_ufunc__ = None
    __hash__ = object.__hash__

    from_arrow = staticmethod(_converter("arrow", "from_arrow"))
    from_awkward = staticmethod(_converter("awkward", "from_awkward"))
    from_jagged = staticmethod(_converter("torch", "from_jagged"))
    from_packed = staticmethod(_converter("torch", "from_packed"))
    to_arrow, to_awkward = _converter("arrow", "to_arrow"), _converter("awkward", "to_awkward")
    to_jagged, to_packed = _converter("torch", "to_jagged"), _converter("torch", "to_packed")

    # These run ops, which are built on this class, so `lodtensor.ops.methods` defines them.
    T: LoDTensor
    mT: LoDTensor
    astype: ClassVar[Callable[[LoDTensor, DTypeLike], LoDTensor]]
    copy: ClassVar[Unary]
    reshape: ClassVar[Method]
    rows: ClassVar[Unary]
    transpose: ClassVar[Method]
    swapaxes: ClassVar[Method]
    squeeze: ClassVar[Method]
    ravel: ClassVar[Method]
    flatten: ClassVar[Method]
    diagonal: ClassVar[Method]
    clip: ClassVar[Method]
    round: ClassVar[Method]
    sum: ClassVar[Method]
    mean: ClassVar[Method]
    max: ClassVar[Method]
    min: ClassVar[Method]
    prod: ClassVar[Method]
    var: ClassVar[Method]
    std: ClassVar[Method]
    any: ClassVar[Method]
    all: ClassVar[Method]
    argmax: ClassVar[Method]
    argmin: ClassVar[Method]
    cumsum: ClassVar[Method]
    _with_lod: ClassVar[Callable[[LoDTensor, Iterable[ArrayLike]], LoDTensor]]
    __getitem__: ClassVar[Callable[[LoDTensor, object], LoDTensor]]
    __neg__: ClassVar[Unary]
    __abs__: ClassVar[Unary]
    __invert__: ClassVar[Unary]
    __add__: ClassVar[Binary]
    __radd__: ClassVar[Binary]
    __sub__: ClassVar[Binary]
    __rsub__: ClassVar[Binary]
    __mul__: ClassVar[Binary]
    __rmul__: ClassVar[Binary]
    __truediv__: ClassVar[Binary]
    __rtruediv__: ClassVar[Binary]
    __floordiv__: ClassVar[Binary]
    __rfloordiv__: ClassVar[Binary]
    __mod__: ClassVar[Binary]
    __rmod__: ClassVar[Binary]
    __pow__: ClassVar[Binary]
    __rpow__: ClassVar[Binary]
    __matmul__: ClassVar[Binary]
    __rmatmul__: ClassVar[Binary]
    __and__: ClassVar[Binary]
    __rand__: ClassVar[Binary]
    __or__: ClassVar[Binary]
    __ror__: ClassVar[Binary]
    __lt__: ClassVar[Binary]
    __le__: ClassVar[Binary]
    __gt__: ClassVar[Binary]
    __ge__: ClassVar[Binary]
    __eq__: ClassVar[Binary]  # type: ignore[assignment]
    __ne__: ClassVar[Binary]  # type: ignore[assignment]


def _brief(array: Array) -> str:
    return np.array2string(array, separator=", ", threshold=24, precision=4)


def wrap(data: Array, lod: LoD = ()) -> LoDTensor:
    """A tensor from an array and a sealed LoD that are known to fit."""
    tensor = object.__new__(LoDTensor)
    tensor._data = data
    tensor._lod = lod
    return tensor


class Opaque(LoDTensor):
    """An operand that is not numbers: a random generator, or the scopes of a recurrence."""

    __slots__ = ("value",)
    value: Tree
    SPEC = Spec((), np.dtype(object))

    def __new__(cls, value: object) -> Opaque:
        self = object.__new__(cls)
        self._data, self._lod, self.value = np.empty((), object), (), value
        return self


def as_tensor(value: TensorLike) -> LoDTensor:
    """A tensor as it is, or an array as a dense one."""
    return value if isinstance(value, LoDTensor) else wrap(as_array(value))


def is_float(value: LoDTensor) -> bool:
    return value.dtype.kind == "f"
