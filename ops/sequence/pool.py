"""From each sequence to one row, and from one row back to a sequence."""

import numpy as np

from lodtensor.core.lod import Offsets
from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.planned import CannotLower
from lodtensor.jit.planner import Planner
from lodtensor.jit.sequence import move, pool, softmax
from lodtensor.jit.sequence.layout import as_matrix, as_words, word_of
from lodtensor.ops.levels import rows
from lodtensor.ops.sequence import checks
from lodtensor.ops.sequence.softmax import SequenceSoftmaxOp, by_columns
from lodtensor.ops.values import FLOAT32, FLOAT64, require_floats

LINEAR_KINDS = ("sum", "mean", "sqrt", "first", "last")
KINDS = (*LINEAR_KINDS, "max", "min", "logsumexp")
FLOAT_KINDS = ("mean", "sqrt", "logsumexp")
CODES = {"sum": pool.SUM, "max": pool.MAX, "min": pool.MIN}
FOLDS = dict.fromkeys(("sum", "mean", "sqrt"), pool.add_up)
FOLDS |= {"max": pool.largest, "min": pool.smallest}

COMBINE = {"sum": "add", "mean": "add", "sqrt": "add", "max": "maximum", "min": "minimum"}


def _length(planner: Planner, ragged: Array, like: Array) -> Array:
    """In a step, the number of positions, in a shape that broadcasts with `like`."""
    live, positions = ragged.shape[:2]
    ones = planner.full((live, positions), 1, like.dtype)
    return planner.reduce("add", ones, [1]).reshape(live, *[1] * (like.ndim - 1))


def _weighted(planner: Planner, x: Array, kind: str, ragged: Array) -> Array:
    if kind not in FLOAT_KINDS:
        return x
    length = _length(planner, ragged, x)
    return x / (length if kind == "mean" else np.sqrt(length))


def _divided(x: Array, offsets: Offsets, kind: str) -> Array:
    """Each row, divided as a pool of this kind divides its sum."""
    out = arrays.empty(x, x.shape)
    pool.divide(x.shape[0], offsets, as_matrix(x), kind == "sqrt", as_matrix(out))
    return out


class SequencePoolOp(Op):
    """One row for each innermost sequence.

    For each of `LINEAR_KINDS`, the gradient is the one op `SequenceExpandAsOp(kind=kind)`.
    """

    kind: str = "sum"
    pad_value: float = 0

    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_pool")
        if self.kind not in KINDS:
            raise ValueError(f"sequence_pool: kind is {self.kind!r}, but must be one of {KINDS}.")
        dtype = x.dtype
        if dtype is not FLOAT32 and dtype is not FLOAT64:
            if self.kind in FLOAT_KINDS or (dtype.kind == "f" and self.kind in FOLDS):
                require_floats("sequence_pool", x)
            dtype = self.result_type(dtype)
            checks.require_holds(dtype, self.pad_value, "sequence_pool")
        return checks.per_sequence(x, x.row_shape, dtype)

    def result_type(self, dtype: np.dtype) -> np.dtype:
        return checks.INT64 if self.kind == "sum" and dtype.kind != "f" else dtype

    def forward(self, x: LoDTensor) -> LoDTensor:
        kind, data, lod = self.kind, x.data, x.lod
        offsets = lod[-1]
        count, dtype, pad = offsets.shape[0] - 1, data.dtype, self.pad_value
        out = arrays.empty(data, (count, *data.shape[1:]), self.result_type(dtype))
        if kind == "last" or kind == "first":
            last, filler = int(kind == "last"), word_of(pad, dtype)
            move.take_end(count, offsets, as_words(data), last, filler, as_words(out))
            return wrap(out, lod[:-1])
        values, results = as_matrix(data), as_matrix(out)
        if dtype.kind != "f":
            pool.pool_integers(count, offsets, values, CODES[kind], out.dtype.type(pad), results)
        elif kind == "logsumexp":
            scratch = arrays.empty(data, results.shape), arrays.empty(data, results.shape)
            work = data.size * softmax.COST
            softmax.logsumexp(count, offsets, values, float(pad), *scratch, results, work=work)
        else:
            FOLDS[kind](count, offsets, values, float(pad), results)
            out = _divided(out, offsets, kind) if kind in FLOAT_KINDS else out
        return wrap(out, lod[:-1])

    def lower_positions(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        if self.kind not in COMBINE or inputs[0].dtype.kind != "f":
            raise CannotLower(f"only {', '.join(COMBINE)} pools of floats can be fused")
        x = inputs[0].data
        total = _weighted(planner, planner.reduce(COMBINE[self.kind], x, [1])[:, 0], self.kind, x)
        if self.kind == "sum" and self.pad_value == 0:
            return wrap(total)
        return wrap(np.where(_length(planner, x, total) > 0, total, self.pad_value))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        if self.kind in LINEAR_KINDS:
            return common(SequenceExpandAsOp, -1, self.kind)(d_out, x)
        if self.kind == "logsumexp":
            return common(SequenceLogSumExpGradientOp)(d_out, out, x)
        return common(SequenceExtremeGradientOp)(d_out, out, x)


class SequenceExtremeGradientOp(Op):
    """Zeros like x, with d_out where each column of a sequence first equals `out`."""

    is_native = True

    def infer(self, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> Spec:
        require_floats(self, d_out, out, x)
        return x.spec

    def forward(self, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return by_columns(pool.extreme_gradient, x, [d_out.data, out.data, x.data], 1)


class SequenceLogSumExpGradientOp(Op):
    """d_out times the softmax of x, whose logsumexp is `out`."""

    is_native = True

    def infer(self, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> Spec:
        require_floats(self, d_out, out, x)
        return x.spec

    def forward(self, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return by_columns(softmax.logsumexp_gradient, x, [d_out.data, out.data, x.data], 1)

    def expand(self, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return common(SequenceSoftmaxOp)(x) * common(SequenceExpandAsOp)(d_out, x)


class SequenceExpandAsOp(Op):
    """A row of x for each sequence of a level of `like`, repeated to that sequence's length.

    This is the transpose of the pool of the same kind, and each is the other's gradient: "mean"
    and "sqrt" also divide as those pools do, and "first" and "last" leave the other rows zero.
    """

    level: int = -1
    kind: str = "sum"

    is_native = True

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        level = checks.require_level(like, self.level, "sequence_expand_as", "like")
        if x.levels not in (0, level) or not x.shape:
            raise ValueError(
                f"sequence_expand_as: x has shape {x.shape}, but needs a row for each sequence of "
                f"level {level} of {like.shape}. To repeat whole sequences, use sequence_expand."
            )
        if self.kind not in LINEAR_KINDS:
            raise ValueError(f"{self}: kind must be one of {LINEAR_KINDS}.")
        if self.kind in FLOAT_KINDS:
            require_floats(self, x)
        return Spec(like.shape[: level + 2] + x.row_shape, x.dtype, level + 1)

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        lod = like.lod[: self.level % like.levels + 1]
        checks.check_one_each(x, lod, "sequence_expand_as", "x", "like")
        kind, data, offsets = self.kind, x.data, lod[-1]
        out = arrays.empty(data, (offsets.item(-1), *data.shape[1:]))
        if kind in FLOAT_KINDS:
            data = _divided(data, offsets, kind)
        if kind in FOLDS:
            move.repeat_rows(data.shape[0], offsets, as_words(data), as_words(out))
        else:
            move.put_end(data.shape[0], offsets, as_words(data), int(kind == "last"), as_words(out))
        return wrap(out, lod)

    def lower_positions(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        if self.kind not in COMBINE:
            raise CannotLower("only a repeat over a whole sub-sequence can be fused")
        x, like = (each.data for each in inputs)
        rows = _weighted(planner, x, self.kind, like)[:, None]
        return wrap(arrays.filled(rows, (*like.shape[:2], *x.shape[1:])))

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor, like: LoDTensor
    ) -> LoDTensor:
        pooled = common(SequencePoolOp, self.kind)(d_out)
        return pooled if x.levels else rows(pooled)


def sequence_pool(x: TensorLike, kind: str, pad_value: float = 0) -> LoDTensor:
    """Reduce each innermost sequence to one row: (B, None, D) -> (B, D). Outer levels stay.

    `kind` is "sum", "mean", "sqrt" (the sum over the root of the length), "max", "min", "first",
    "last" or "logsumexp". An empty sequence gives `pad_value`. Of equal extremes, the first gets
    the whole gradient.

    >>> sequence_pool(lt.LoDTensor.from_sequences([[1.0, 2.0], [], [5.0]]), "mean").data.tolist()
    [1.5, 0.0, 5.0]
    """
    x = as_tensor(x)
    if kind in FLOAT_KINDS or x.dtype.char == "e":
        x = checks.as_float(x)
    pad = checks.as_number(pad_value, "sequence_pool", "pad_value")
    is_usual = kind in KINDS and type(pad_value) is int  # as keys, 0.0 and -0.0 would be equal
    return (common(SequencePoolOp, kind, pad) if is_usual else SequencePoolOp(kind, pad))(x)


def sequence_expand_as(x: TensorLike, like: TensorLike, level: int = -1) -> LoDTensor:
    """Repeat row `seq` of x to the length of sequence `seq` of `like`: (B, D) -> (B, None, D).

    The result has the LoD of `like` down to `level`. x is dense, or has the levels above that
    one, as the result of `sequence_pool` does. An empty sequence drops its row.

    >>> like = lt.LoDTensor.from_lengths(np.zeros(3), [2, 0, 1])
    >>> sequence_expand_as(np.array([7, 8, 9]), like).data.tolist()
    [7, 7, 9]
    """
    return common(SequenceExpandAsOp, int(level))(as_tensor(x), as_tensor(like))


def expand_to(x: LoDTensor, like: LoDTensor) -> LoDTensor:
    """Give every row of `like` the row of x for its outermost entry."""
    for level in range(like.levels - 1):
        x = SequenceExpandAsOp(level)(x, like)
    return common(SequenceExpandAsOp)(x, like)
