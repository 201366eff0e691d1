"""Reductions over axes that are not ragged, or over everything."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodtensor.core.op import Op, common, recorder
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, Shape, Spec, as_tensor, operators, wrap
from lodtensor.jit import reductions
from lodtensor.jit.arrays import Array
from lodtensor.ops.broadcast import SumToOp, broadcast
from lodtensor.ops.elementwise import exp, log, where
from lodtensor.ops.rowwise import RowWiseOp, from_end, is_position_axis, own_axes, row_axis
from lodtensor.ops.shape import drop_axis, last_sizes
from lodtensor.ops.values import as_floats, cast, constant, stop_gradient

Axes = int | Sequence[int] | None
KINDS = ("sum", "max", "min", "argmax", "argmin")


class ReduceOp(RowWiseOp):
    """One of `KINDS` over some axes, which stay with size 1."""

    kind: str
    axes: tuple[int, ...]

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, -min(self.axes))
        if self.kind not in KINDS:
            raise ValueError(f"There is no reduction {self.kind!r}; choose from {KINDS}.")
        if self.kind != "sum" and any(x.shape[axis] == 0 for axis in self.axes):
            raise ValueError(f"{self.kind} of nothing: shape {x.shape} has an empty axis.")
        return tuple(1 if at - x.ndim in self.axes else size for at, size in enumerate(x.shape))

    def dtype(self, x: LoDTensor) -> np.dtype[Any]:
        counts = self.kind.startswith("arg") or (self.kind == "sum" and x.dtype.kind != "f")
        return np.dtype(np.int64) if counts else x.dtype

    def compute(self, x: Array) -> Array:
        if self.kind.startswith("arg"):
            return getattr(x, self.kind)(self.axes[0], keepdims=True)
        return reductions.reduce(self.kind, x, tuple(sorted(self.axes)))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        if self.kind == "sum":
            return broadcast(d_out, x)
        chosen = x == out
        return where(chosen, d_out / ReduceOp("sum", self.axes)(cast(chosen, x.dtype)), 0.0)


class CountOp(Op):
    """How many elements some axes span, for a trace that does not know yet."""

    axes: tuple[int, ...]

    def infer(self, x: LoDTensor) -> Spec:
        return Spec((), x.dtype)

    def forward(self, x: LoDTensor) -> LoDTensor:
        return wrap(np.array(math.prod(x.data.shape[axis] for axis in self.axes), x.dtype))

    def reads(self, index: int) -> bool:
        return False


def _total(kind: str, x: LoDTensor) -> LoDTensor:
    """The sum or mean that ends most losses, in fewer ops than a reduction over each axis."""
    total = common(SumToOp)(x, constant(0, x.dtype))
    axes = tuple(range(x.levels - x.ndim, 0))
    return total if kind == "sum" else total / common(CountOp, axes)(x)


def _reduce(kind: str, x: Any, axis: Axes, keepdims: bool) -> LoDTensor:
    x = as_tensor(x)
    is_total = axis is None and not keepdims and kind in ("sum", "mean")
    if is_total and x.dtype.kind == "f" and recorder.get() is None:
        return _total(kind, x)
    if axis is None and x.levels and not isinstance(x, PerSequence):
        x = x.rows()
    axes = list(range(-x.ndim, 0))
    if axis is not None:
        chosen = axis if isinstance(axis, Sequence) else [axis]
        axes = sorted({from_end(x, each, kind) for each in chosen})
    pools = bool(axes) and is_position_axis(x, axes[0]) and not kind.startswith("arg")
    own = tuple(axes[pools:])
    if own and x.levels:
        row_axis(x, own[0], kind, "sequence_pool")
    result: LoDTensor = x
    if own:
        result = common(ReduceOp, "sum" if kind == "mean" else kind, own)(x)
    if own and kind == "mean":
        sizes: list[Any] = [x.shape[each] for each in own]
        result = result / (common(CountOp, own)(x) if None in sizes else math.prod(sizes))
    if pools:
        result = operators["sequence_pool"](result, kind)
    if own and not keepdims:
        result = drop_axis(result, *own)
    return result[None] if pools and keepdims and own_axes(result) == result.ndim else result


def sum(x: Any, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """Add up over some axes, or over everything. For each sequence's sum, see `sequence_pool`.

    >>> float(sum(lt.LoDTensor.from_sequences([[1.0, 2.0], [3.0]])))
    6.0
    """
    return _reduce("sum", x, axis, keepdims)


def mean(x: Any, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The mean over some axes, or over everything."""
    return _reduce("mean", as_floats(x)[0], axis, keepdims)


def amax(x: Any, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The largest element. Ties share the gradient equally."""
    return _reduce("max", x, axis, keepdims)


def amin(x: Any, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The smallest element. Ties share the gradient equally."""
    return _reduce("min", x, axis, keepdims)


def argmax(x: Any, axis: int = -1, keepdims: bool = False) -> LoDTensor:
    """The index of the first largest element along an axis, by default the last."""
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: Any, axis: int = -1, keepdims: bool = False) -> LoDTensor:
    """The index of the first smallest element along an axis, by default the last."""
    return _reduce("argmin", x, axis, keepdims)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """log(sum(exp(x))), without overflow."""
    (x,) = as_floats(x)
    if axis is None and x.levels and not isinstance(x, PerSequence):
        x = x.rows()
    peak = amax(stop_gradient(x), axis, keepdims=True)
    shift = where(abs(peak) < math.inf, peak, 0.0)
    total = log(sum(exp(x - shift), axis, keepdims))
    return total + (shift if keepdims else shift.reshape(last_sizes(total, own_axes(total))))
