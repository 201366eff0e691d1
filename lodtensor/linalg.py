"""Linear algebra for small matrices, such as a filter's, in the last two axes.

Each function is unrolled into element-wise ops and reductions, so it fuses into a step and has a
gradient. A singular matrix gives infinities or NaN, as in JAX, and spoils only its own result.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from lodtensor.compiler.compiled import Compiled
from lodtensor.core.shapes import agree
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.jit.sizes import user_line
from lodtensor.ops import reduce
from lodtensor.ops.diagonals import eye
from lodtensor.ops.elementwise import add, log, multiply, sign, sqrt, where
from lodtensor.ops.join import concat
from lodtensor.ops.margins import padded
from lodtensor.ops.rowwise import own_axes, size_of
from lodtensor.ops.values import arange, as_floats

__all__ = ["cholesky", "det", "inv", "norm", "slogdet", "solve"]


class SlogdetResult(NamedTuple):
    sign: LoDTensor
    logabsdet: LoDTensor


class _Pivot(NamedTuple):
    """One round of Gaussian elimination on what is left of a matrix."""

    is_chosen: LoDTensor  # (rows, 1)
    row: LoDTensor  # (1, columns)
    factors: LoDTensor  # (rows - 1, 1)


def _square(a: LoDTensor, who: str) -> LoDTensor:
    if own_axes(a) < 2 or not agree(*a.shape[-2:]) or a.shape[-1] == 0:
        raise ValueError(
            f"{user_line()}: {who}: a has shape {a.shape}, but its last two axes must hold a "
            "square matrix that is not empty. For a number, use a[..., None, None]."
        )
    size = int(size_of(a, -1))
    return a[..., :size, :size]


def _exchanged(m: LoDTensor, is_chosen: LoDTensor) -> tuple[LoDTensor, LoDTensor]:
    """The chosen row, and the others with the first in its place."""
    row = reduce.sum(where(is_chosen, m, 0.0), -2, keepdims=True)
    return row, where(is_chosen[..., 1:, :], m[..., :1, :], m[..., 1:, :])


def _eliminate(a: LoDTensor) -> tuple[list[_Pivot], LoDTensor]:
    """The rounds, each on the row whose first entry is largest, and the (1, 1) that is left."""
    pivots = []
    for size in range(int(size_of(a, -1)), 1, -1):
        is_chosen = reduce.argmax(abs(a[..., :1]), -2, keepdims=True) == arange(size)[:, None]
        row, rest = _exchanged(a, is_chosen)
        factors = rest[..., :1] / where(row[..., :1] == 0, 1.0, row[..., :1])
        pivots.append(_Pivot(is_chosen, row, factors))
        a = rest[..., 1:] - factors * row[..., 1:]
    return pivots, a


@Compiled
def _solve(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    a, b = as_floats(a, b)
    a, is_vector = _square(a, "solve"), own_axes(b) == 1
    sides = b[..., None] if is_vector else b
    if not own_axes(b) or not agree(sides.shape[-2], size := a.shape[-1]):
        raise ValueError(
            f"{user_line()}: solve: a has shape {a.shape}, so b must be ({a.shape[-1]},) or "
            f"(..., {a.shape[-1]}, K), but is {b.shape}. For a stack of vectors, use b[..., None]."
        )
    (pivots, last), sides, tops = _eliminate(a), sides[..., :size, :], []
    for pivot in pivots:
        top, rest = _exchanged(sides, pivot.is_chosen)
        sides = rest - pivot.factors * top
        tops.append(top)
    x = sides / last
    for pivot, top in zip(pivots[::-1], tops[::-1], strict=True):
        known = reduce.sum(pivot.row[..., 1:].mT * x, -2, keepdims=True)
        x = concat([(top - known) / pivot.row[..., :1], x], -2)
    return x[..., 0] if is_vector else x


def solve(a: TensorLike, b: TensorLike) -> LoDTensor:
    """The x with `a @ x == b`, found with partial pivoting. b is a vector or holds matrices.

    >>> solve([[0.0, 2.0], [1.0, 0.0]], [4.0, 3.0]).data
    array([3., 2.])
    """
    return _solve(as_tensor(a), as_tensor(b))


def inv(a: TensorLike) -> LoDTensor:
    """The inverse. To multiply by it, `solve` is faster and more accurate."""
    a = _square(as_floats(a)[0], "inv")
    return _solve(a, eye(size_of(a, -1), dtype=a.dtype))


def _factors(a: LoDTensor, who: str) -> Iterator[LoDTensor]:
    """The values whose product is the determinant."""
    pivots, last = _eliminate(_square(as_floats(a)[0], who))
    for is_chosen, row, _ in pivots:
        yield where(is_chosen[..., 0, 0], row[..., 0, 0], -row[..., 0, 0])
    yield last[..., 0, 0]


@Compiled
def _slogdet(a: LoDTensor) -> SlogdetResult:
    factors = list(_factors(a, "slogdet"))
    return SlogdetResult(
        functools.reduce(multiply, map(sign, factors)),
        functools.reduce(add, [log(abs(each)) for each in factors]),
    )


def slogdet(a: TensorLike) -> SlogdetResult:
    """The sign of the determinant and the logarithm of its size: 0 and -inf if a is singular."""
    return _slogdet(as_tensor(a))


@Compiled
def _det(a: LoDTensor) -> LoDTensor:
    return functools.reduce(multiply, _factors(a, "det"))


def det(a: TensorLike) -> LoDTensor:
    """The determinant."""
    return _det(as_tensor(a))


@Compiled
def _cholesky(a: LoDTensor) -> LoDTensor:
    a = _square(as_floats(a)[0], "cholesky")
    a, columns = (a + a.mT) * 0.5, []
    for at in range(size := int(size_of(a, -1))):
        column = a[..., :1] / sqrt(a[..., :1, :1])
        columns.append(padded(column, -2, at, 0))
        if at + 1 < size:
            a = a[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
    return concat(columns)


def cholesky(a: TensorLike, *, upper: bool = False) -> LoDTensor:
    """The lower triangular L with `L @ L.mT == a`. As in JAX, a is first made symmetric.

    The result holds NaN unless a is positive definite.
    """
    lower = _cholesky(as_tensor(a))
    return lower.mT if upper else lower


def norm(x: TensorLike, *, axis: reduce.Axes = None, keepdims: bool = False) -> LoDTensor:
    """The root of the sum of squares, over some axes or over everything."""
    (x,) = as_floats(x)
    return sqrt(reduce.sum(x * x, axis, keepdims))
