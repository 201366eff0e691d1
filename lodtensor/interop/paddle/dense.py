"""Paddle's ops that do not look at sequences."""

import math
import operator
from collections.abc import Callable

from lodtensor.core.shapes import has_sizes, shapes_agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.paddle.layout import dims, dtype_of, is_column, scalars, show, with_lod_of
from lodtensor.interop.paddle.vocabulary import translates
from lodtensor.nn import functions
from lodtensor.ops import elementwise, join, reduce
from lodtensor.ops.sequence.lookup import embedding
from lodtensor.ops.shape import ReshapeOp, TransposeOp
from lodtensor.ops.values import cast


def _from_end(x: LoDTensor, axis: int) -> int:
    rank = len(dims(x))
    if not -rank <= axis < rank:
        raise ValueError(f"axis is {axis}, but X has shape {show(dims(x))}.")
    return axis % rank - rank


def _is_over_rows(x: LoDTensor, axis: int) -> bool:
    return x.levels > 0 and _from_end(x, axis) == -len(dims(x))


@translates("lookup_table_v2")
def lookup_table_v2(W: LoDTensor, Ids: LoDTensor, *, padding_idx: int = -1) -> LoDTensor:
    if padding_idx < -1:
        raise ValueError(f"padding_idx is {padding_idx}, but must be a row of W, or -1 for none.")
    return embedding(Ids, W, None if padding_idx == -1 else padding_idx)


@translates("lookup_table")
def lookup_table(W: LoDTensor, Ids: LoDTensor, *, padding_idx: int = -1) -> LoDTensor:
    if Ids.row_shape and not is_column(Ids):
        raise ValueError(f"Ids has shape {show(dims(Ids))}, but its last size must be 1.")
    return lookup_table_v2(W, scalars(Ids), padding_idx=padding_idx)


@translates("mul")
def mul(
    X: LoDTensor, Y: LoDTensor, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1
) -> LoDTensor:
    x_dims, y_dims = dims(X), dims(Y)
    inner, outer = x_dims[x_num_col_dims:], y_dims[y_num_col_dims:]
    if min(x_num_col_dims, y_num_col_dims) < 1 or not (
        inner and outer and has_sizes(outer) and has_sizes(y_dims)
    ):
        raise ValueError(
            f"X of shape {show(x_dims)} and Y of shape {show(y_dims)} are not matrices for "
            f"x_num_col_dims={x_num_col_dims} and y_num_col_dims={y_num_col_dims}."
        )
    x = ReshapeOp(len(inner), (-1,))(X) if len(inner) > 1 else X
    if len(y_dims) == 2:
        return x @ Y
    return ReshapeOp(1, outer)(x @ Y.reshape(-1, math.prod(outer)))


@translates("matmul_v2")
def matmul_v2(
    X: LoDTensor, Y: LoDTensor, *, trans_x: bool = False, trans_y: bool = False
) -> LoDTensor:
    def operand(x: LoDTensor, transposed: bool) -> LoDTensor:
        return TransposeOp((-1, -2))(x.rows()) if transposed and len(dims(x)) > 1 else x.rows()

    x_rank, y = len(dims(X)), operand(Y, trans_y)
    if not (x_rank and y.ndim):
        raise ValueError(f"X has shape {show(dims(X))} and Y {show(dims(Y))}, but need an axis.")
    if x_rank > 1 and y.ndim <= 2 and not trans_x:
        return X @ y
    product = operand(X, trans_x) @ y
    return with_lod_of(X, product) if x_rank > 2 and x_rank >= y.ndim else product


def _broadcasting(
    function: Callable[[LoDTensor, LoDTensor], LoDTensor],
) -> Callable[..., LoDTensor]:
    def translation(X: LoDTensor, Y: LoDTensor, *, axis: int = -1) -> LoDTensor:
        """The operand of lower rank lines up with the other's axes from `axis` on."""
        gap = len(dims(X)) - len(dims(Y))
        start = abs(gap) if axis == -1 or shapes_agree(dims(X), dims(Y)) else axis
        if not 0 <= start <= abs(gap):
            raise ValueError(
                f"X of shape {show(dims(X))} and Y of shape {show(dims(Y))} do not line up from "
                f"axis {axis}."
            )
        widen = ..., *[None] * (abs(gap) - start)
        if gap < 0:
            result = function(X.rows()[widen], Y.rows())
            return result if start else with_lod_of(X, result)
        y = Y.rows()[widen]
        return function(X, y) if start else with_lod_of(X, function(X.rows(), y))

    return translation


translates("elementwise_add")(_broadcasting(operator.add))
translates("elementwise_sub")(_broadcasting(operator.sub))
translates("elementwise_mul")(_broadcasting(operator.mul))


@translates("concat")
def concat(X: list[LoDTensor], *, axis: int = 0) -> LoDTensor:
    if _is_over_rows(X[0], axis):
        raise ValueError("axis 0 is not supported for inputs with a LoD. See sequence_concat.")
    return join.concat([with_lod_of(X[0], x) for x in X], _from_end(X[0], axis))


@translates("scale")
def scale(
    X: LoDTensor, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> LoDTensor:
    if scale == 1 and bias == 0:
        return X
    if X.dtype.kind != "f":
        if not (float(scale).is_integer() and float(bias).is_integer()):
            raise ValueError(f"X is {X.dtype}, so scale={scale} and bias={bias} must be whole.")
        scale, bias = int(scale), int(bias)
    return X * scale + bias if bias_after_scale else (X + bias) * scale


@translates("dropout")
def dropout(
    X: LoDTensor,
    *,
    dropout_prob: float = 0.5,
    dropout_implementation: str = "downgrade_in_infer",
    is_test: bool = True,
) -> LoDTensor:
    if not is_test:
        raise ValueError("is_test is False, but only inference is supported. Use lt.dropout.")
    kept = {"downgrade_in_infer": 1 - dropout_prob, "upscale_in_train": 1}
    if dropout_implementation not in kept or not 0 <= dropout_prob <= 1:
        raise ValueError(
            f"dropout_implementation is {dropout_implementation!r} and dropout_prob is "
            f"{dropout_prob}, but they must be one of {list(kept)} and within [0, 1]."
        )
    return scale(X, scale=kept[dropout_implementation])


@translates("relu")
def relu(X: LoDTensor) -> LoDTensor:
    return elementwise.relu(X)


@translates("sigmoid")
def sigmoid(X: LoDTensor) -> LoDTensor:
    return elementwise.sigmoid(X)


@translates("tanh")
def tanh(X: LoDTensor) -> LoDTensor:
    return elementwise.tanh(X)


@translates("softmax")
def softmax(X: LoDTensor, *, axis: int = -1) -> LoDTensor:
    if _is_over_rows(X, axis):
        return with_lod_of(X, functions.softmax(X.rows(), 0))
    return functions.softmax(X, _from_end(X, axis))


@translates("arg_max")
def arg_max(
    X: LoDTensor,
    *,
    axis: int = -1,
    keepdims: bool = False,
    flatten: bool = False,
    dtype: int | str = -1,
) -> LoDTensor:
    kind = dtype_of("int64" if dtype == -1 else dtype)
    if kind.name not in ("int32", "int64"):
        raise ValueError(f"dtype is {kind}, but must be int32 or int64.")
    if flatten:
        best = reduce.argmax(X.rows().reshape(-1))
        return cast(best.reshape((1,) * len(dims(X))) if keepdims else best, kind)
    return cast(reduce.argmax(X.rows(), _from_end(X, axis), keepdims), kind)
