"""Ops that make, copy or convert values without looking at their shape."""

import functools
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.core.active import recorder
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Dims
from lodtensor.jit.planner import Planner
from lodtensor.jit.sizes import Dim, Size, has_example
from lodtensor.ops.rowwise import RowWiseOp

# A `TensorLike` that is told apart by its exact type, which is quick and which mypy cannot follow.
Mixed: TypeAlias = Any

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# The dtype of a fraction that no operand gives one to. A cell sets it to its own.
default_float: ContextVar[np.dtype] = ContextVar("default_float", default=FLOAT64)


def _filled(value: float | Size, dtype: DTypeLike, shape: Dims) -> LoDTensor:
    array = np.empty(shape, dtype)
    array[...] = value  # in a third of the time of np.full
    return wrap(array)


class ConstantOp(Op):
    """One number, in an array of a fixed shape."""

    value: float | Size
    dtype: str
    shape: Dims = ()

    is_cheap = True

    def infer(self) -> Spec:
        return Spec(self.shape, np.dtype(self.dtype))

    def forward(self) -> LoDTensor:
        return _filled(self.value, self.dtype, self.shape)

    def lower(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        return wrap(planner.full(self.shape, self.value, self.dtype))


class ClassesOp(Op):
    """0, 1, 2..."""

    count: Dim
    dtype: str

    is_cheap = True

    def infer(self) -> Spec:
        return Spec((self.count,), np.dtype(self.dtype))

    def forward(self) -> LoDTensor:
        return wrap(np.arange(int(self.count), dtype=self.dtype))

    def lower(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        return wrap(planner.arange(self.count).astype(self.dtype, copy=False))


class ZerosLikeOp(RowWiseOp):
    def compute(self, x: Array) -> Array:
        planner = arrays.planner_of(x)
        return planner.full(x.shape, 0, x.dtype) if planner else arrays.zeros(x, x.shape)

    def reads(self, index: int) -> bool:
        return False


class CastOp(RowWiseOp):
    """A copy in the given dtype."""

    to: str

    def dtype(self, x: LoDTensor) -> np.dtype:
        return np.dtype(self.to)

    def compute(self, x: Array) -> Array:
        return x.astype(self.to, order="C")

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return cast(d_out, x.dtype)


class StopGradientOp(RowWiseOp):
    only_moves = True

    def compute(self, x: Array) -> Array:
        return x

    def passes_gradient(self, index: int) -> bool:
        return False


def constant(value: float | Size, dtype: DTypeLike, shape: Dims = ()) -> LoDTensor:
    if recorder.get() is None and not arrays.gpu_in_use:  # nothing watches an op with no inputs
        return _filled(value, dtype, shape)
    return ConstantOp(value, np.dtype(dtype).name, shape)()


def arange(count: Dim, dtype: DTypeLike = np.int64) -> LoDTensor:
    return ClassesOp(count, np.dtype(dtype).name)()


def zeros_like(x: TensorLike) -> LoDTensor:
    """Zeros with the shape, dtype and LoD of x."""
    return common(ZerosLikeOp)(as_tensor(x))


def cast(x: TensorLike, dtype: DTypeLike) -> LoDTensor:
    """x in another dtype, or x itself if it has that one."""
    x = as_tensor(x)
    if x.dtype == dtype:
        return x
    if np.dtype(dtype).kind not in "biuf":
        raise TypeError(f"cast: dtype must be a real number or bool, not {np.dtype(dtype)}.")
    return _cast_op(np.dtype(dtype))(x)


def copy(x: LoDTensor) -> LoDTensor:
    """The same values and LoD, in memory of their own."""
    return _cast_op(x.dtype)(x)


@functools.cache
def _cast_op(dtype: np.dtype) -> CastOp:
    return CastOp(dtype.name).frozen()


def stop_gradient(x: TensorLike) -> LoDTensor:
    """The same values, which gradients treat as constant."""
    return common(StopGradientOp)(as_tensor(x))


def float_type(*dtypes: np.dtype) -> np.dtype:
    """What kernels compute in: the widest float present, as float32 or float64."""
    size = max((dtype.itemsize for dtype in dtypes if dtype.kind == "f"), default=0)
    return FLOAT64 if size > 4 else FLOAT32 if size else default_float.get()


def as_floats(*values: TensorLike) -> list[LoDTensor]:
    """The values as tensors of one dtype, float32 or float64."""
    tensors = list(map(as_tensor, values))
    for each in tensors:
        dtype = each.dtype
        if (dtype is not FLOAT32 and dtype is not FLOAT64) or dtype is not tensors[0].dtype:
            dtype = float_type(*[tensor.dtype for tensor in tensors])
            return [cast(tensor, dtype) for tensor in tensors]
    return tensors


def require_floats(who: object, *inputs: LoDTensor) -> np.dtype:
    """The dtype that the inputs of a kernel share."""
    dtype = inputs[0].dtype
    if (dtype != FLOAT32 and dtype != FLOAT64) or any(each.dtype != dtype for each in inputs):
        found = ", ".join(str(each.dtype) for each in inputs)
        raise TypeError(f"{who} needs all float32 or all float64, but got {found}. Use .astype.")
    return dtype


def _fits(number: Dim, dtype: np.dtype) -> bool:
    limits = np.iinfo(np.int64 if dtype.kind == "b" else dtype)
    if type(number) is Size and (dtype == np.int64 or not has_example(number)):
        return dtype == np.int64
    return limits.min <= number <= limits.max


def promoted(*values: Mixed) -> list[LoDTensor]:
    """The values as tensors of one dtype. Scalars and integers never widen a float."""
    dtype, count = None, 0
    for value in values:
        if type(value) is float or type(value) is int:
            count += 1
        elif not isinstance(value, LoDTensor):
            break
        elif dtype is None:
            dtype = value.dtype
        elif value.dtype is not dtype:
            break
    else:  # tensors of one dtype, and perhaps Python's numbers
        if not count:
            return list(values)
        if dtype is not None and dtype.kind == "f":
            return [x if isinstance(x, LoDTensor) else constant(x, dtype) for x in values]
    values = tuple(v.item() if isinstance(v, np.generic) else v for v in values)
    tensors = [None if type(v) in (bool, int, float, Size) else as_tensor(v) for v in values]
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    if floats := [dtype for dtype in dtypes if dtype.kind == "f"]:
        dtype = functools.reduce(np.promote_types, floats)
    elif any(type(value) is float for value in values):
        dtype = default_float.get()
    else:
        numbers = [v for v, x in zip(values, tensors, strict=True) if x is None]
        dtype = np.result_type(*dtypes, *[0 if type(v) is Size else v for v in numbers])
        if not all(_fits(number, dtype) for number in numbers):
            dtype = np.dtype(np.int64)
    return [
        constant(value, dtype) if tensor is None else cast(tensor, dtype)
        for value, tensor in zip(values, tensors, strict=True)
    ]
