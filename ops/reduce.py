"""Reductions over axes that are not ragged, or over everything."""

import math
from collections.abc import Sequence

import numpy as np

from lodtensor.core.op import Op, common
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, Shape, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import reductions, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.planner import Planner
from lodtensor.jit.sizes import Dim
from lodtensor.ops.broadcast import SumToOp, broadcast
from lodtensor.ops.elementwise import exp, log1p, lowered_by, sqrt, where
from lodtensor.ops.rowwise import RowWiseOp, from_end, is_position_axis, own_axes, row_axis, size_of
from lodtensor.ops.sequence.pool import sequence_pool
from lodtensor.ops.shape import drop_axis, ravel
from lodtensor.ops.values import as_floats, cast, constant, stop_gradient, zeros_like

Axes = int | Sequence[int] | None
TOTALS = ("sum", "prod")
KINDS = (*TOTALS, "max", "min", "argmax", "argmin")


class ReduceOp(RowWiseOp):
    """One of `KINDS` over some axes, which stay with size 1."""

    kind: str
    axes: tuple[int, ...]
    allows_empty: bool = False  # then the max of no floats is -inf

    is_cheap = False

    def shape(self, x: LoDTensor) -> Shape:
        self.require_axes(x, -min(self.axes))
        if self.kind not in KINDS:
            raise ValueError(f"There is no reduction {self.kind!r}; choose from {KINDS}.")
        spanned = [size for axis in self.axes if (size := x.shape[axis]) is not None]
        needs_one = not (self.kind in TOTALS or self._is_peak(x.dtype))
        if needs_one and not all(sizes.may_hold(n - 1, ">=") for n in spanned):
            raise ValueError(f"{self.kind} of nothing: shape {x.shape} has an empty axis.")
        return tuple(1 if at - x.ndim in self.axes else size for at, size in enumerate(x.shape))

    def _is_peak(self, dtype: np.dtype) -> bool:
        return self.allows_empty and self.kind == "max" and dtype.kind == "f"

    def dtype(self, x: LoDTensor) -> np.dtype:
        counts = self.kind.startswith("arg") or (self.kind in TOTALS and x.dtype.kind != "f")
        return np.dtype(np.int64) if counts else x.dtype

    def compute(self, x: Array) -> Array:
        axes = tuple(sorted(self.axes))
        if self._is_peak(x.dtype):
            return reductions.peak(x, axes)
        return reductions.reduce(self.kind, x, axes)

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        if self.kind == "sum":
            return broadcast(d_out, x, shares=True)
        if self.kind == "prod":  # the product of the others, also where x is 0
            is_zero = x == 0
            factors, zeros = where(is_zero, 1.0, x), ReduceOp("sum", self.axes)(is_zero)
            return where(zeros == is_zero, d_out * self(factors) / factors, 0.0)
        chosen = x == out
        return where(chosen, d_out / ReduceOp("sum", self.axes)(cast(chosen, x.dtype)), 0.0)


class CountOp(Op):
    """How many elements some axes span, for a trace that does not know yet."""

    axes: tuple[int, ...]

    is_cheap = True

    def infer(self, x: LoDTensor) -> Spec:
        return Spec((), x.dtype)

    def forward(self, x: LoDTensor) -> LoDTensor:
        return wrap(np.array(self.count(x), x.dtype))

    def lower(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        return wrap(planner.full((), self.count(*inputs), inputs[0].dtype))

    def count(self, x: LoDTensor) -> Dim:
        return sizes.product(x.data.shape[axis] for axis in self.axes)

    def reads(self, index: int) -> bool:
        return False


def _total(kind: str, x: LoDTensor) -> LoDTensor:
    """The sum or mean that ends most losses, in fewer ops than a reduction over each axis."""
    total = common(SumToOp)(x, constant(0, x.dtype))
    if kind == "sum":
        return total
    return total / common(CountOp, tuple(range(x.levels - x.ndim, 0)))(x)


def _axes(x: LoDTensor, axis: Axes, who: str) -> list[int]:
    """The chosen axes in order, counted from the end."""
    if axis is None:
        return list(range(-x.ndim, 0))
    chosen = axis if isinstance(axis, Sequence) else [axis]
    return sorted({from_end(x, each, who) for each in chosen})


def _reduce(
    kind: str, x: TensorLike, axis: Axes, keepdims: bool, allows_empty: bool = False
) -> LoDTensor:
    x = as_tensor(x)
    is_total = axis is None and not keepdims and kind in ("sum", "mean")
    if is_total and x.dtype.kind == "f" and not isinstance(x, PerSequence):
        return _total(kind, x)
    if axis is None and x.levels and not isinstance(x, PerSequence):
        x = x.rows()
    axes = _axes(x, axis, kind)
    pools = bool(axes) and is_position_axis(x, axes[0]) and kind in ("sum", "mean", "max", "min")
    own = tuple(axes[pools:])
    if own and x.levels:
        row_axis(x, own[0], kind, "sequence_pool")
    result: LoDTensor = x
    if own:
        result = common(ReduceOp, "sum" if kind == "mean" else kind, own, allows_empty)(x)
    if own and kind == "mean":
        spanned = [size_of(x, each) for each in own]
        result /= sizes.product(spanned) if sizes.is_static(spanned) else common(CountOp, own)(x)
    if pools:
        result = sequence_pool(result, kind)
    if own and not keepdims:
        result = drop_axis(result, *own)
    return result[None] if pools and keepdims and own_axes(result) == result.ndim else result


def sum(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """Add up over some axes, or over everything. For each sequence's sum, see `sequence_pool`.

    >>> float(sum(lt.LoDTensor.from_sequences([[1.0, 2.0], [3.0]])))
    6.0
    """
    return _reduce("sum", x, axis, keepdims)


def mean(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The mean over some axes, or over everything."""
    return _reduce("mean", as_floats(x)[0], axis, keepdims)


def prod(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The product over some axes, or over everything."""
    return _reduce("prod", x, axis, keepdims)


def amax(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The largest element. Ties share the gradient equally."""
    return _reduce("max", x, axis, keepdims)


def amin(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """The smallest element. Ties share the gradient equally."""
    return _reduce("min", x, axis, keepdims)


def argmax(x: TensorLike, axis: int = -1, keepdims: bool = False) -> LoDTensor:
    """The index of the first largest element along an axis, by default the last."""
    return _reduce("argmax", x, axis, keepdims)


def argmin(x: TensorLike, axis: int = -1, keepdims: bool = False) -> LoDTensor:
    """The index of the first smallest element along an axis, by default the last."""
    return _reduce("argmin", x, axis, keepdims)


def flat_index(kind: str, x: LoDTensor, axis: int | None, keepdims: bool) -> LoDTensor:
    """The methods count through all elements by default, as NumPy's do."""
    if axis is not None:
        return _reduce(kind, x, axis, keepdims)
    index = _reduce(kind, ravel(x), -1, False)
    return index.reshape((1,) * x.ndim) if keepdims else index


def var(x: TensorLike, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> LoDTensor:
    """The variance over some axes, or over everything. The divisor is the count less `ddof`."""
    (x,) = as_floats(x)
    if axis is None and x.levels and not isinstance(x, PerSequence):
        x = x.rows()
    away = x - mean(x, axis, keepdims=True)
    if not ddof:
        return mean(away * away, axis, keepdims)
    return sum(away * away, axis, keepdims) / (sum(zeros_like(x) + 1, axis, keepdims) - ddof)


def std(x: TensorLike, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> LoDTensor:
    """The square root of `var`."""
    return sqrt(var(x, axis, ddof=ddof, keepdims=keepdims))


def some(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """Whether any element is true."""
    return sum(cast(cast(x, bool), np.float32), axis, keepdims) > 0


def every(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    """Whether all elements are true."""
    return ~some(~cast(x, bool), axis, keepdims)


def peak_of(x: LoDTensor, axis: Axes) -> LoDTensor:
    """The largest of some scores, or -inf if there are none. No gradient passes through it."""
    return _reduce("max", stop_gradient(x), axis, keepdims=True, allows_empty=True)


def below_peak(x: LoDTensor, axis: Axes) -> tuple[LoDTensor, LoDTensor]:
    """x less its largest element, and that element, through which no gradient passes.

    Scores of +inf become 0, so that they share a softmax's weight, and -inf always stays -inf.
    """
    peak = peak_of(x, axis)
    return lowered_by(x, peak), peak


def log_total(shifted: LoDTensor, peak: LoDTensor, axis: Axes) -> LoDTensor:
    """log(sum(exp(shifted))) for the results of `below_peak`, or 0 if all are -inf.

    The peak's 1 is left out of the sum, in which it would round small terms away.
    """
    is_peak = cast(shifted == 0, shifted.dtype)
    ties = sum(is_peak, axis, keepdims=True) - (peak != -math.inf).astype(peak.dtype)
    return log1p(sum(exp(shifted) - is_peak, axis, keepdims=True) + ties)


def logsumexp(x: TensorLike, axis: Axes = None, keepdims: bool = False) -> LoDTensor:
    (x,) = as_floats(x)
    if axis is None and x.levels and not isinstance(x, PerSequence):
        x = x.rows()
    shifted, peak = below_peak(x, axis)
    total = log_total(shifted, peak, axis) + peak
    return total if keepdims else _without(total, x, axis)


def _without(total: LoDTensor, x: LoDTensor, axis: Axes) -> LoDTensor:
    """A reduction of x, less the axes that it kept with size 1."""
    axes = [each for each in _axes(x, axis, "logsumexp") if -each <= own_axes(total)]
    return drop_axis(total, *axes) if axes else total
