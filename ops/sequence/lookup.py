"""Reading rows by id, and adding to them."""

import operator

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.sparse import SparseRows
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.planned import CannotLower
from lodtensor.jit.planner import Planner
from lodtensor.jit.sequence import lookup
from lodtensor.jit.sequence.layout import as_matrix, as_words
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import promoted


class EmbeddingOp(Op):
    padding_idx: int | None = None
    sparse: bool = False
    reads_padding: bool = False  # whether the padding row is read as it is stored, or as zeros

    indices = (0,)

    def infer(self, ids: LoDTensor, table: LoDTensor) -> Spec:
        checks.require_ids(ids, "embedding", "ids")
        shape = table.shape
        if table.levels or not shape:
            raise ValueError(f"embedding: table has shape {shape}, but must be dense, (V, D).")
        return Spec(ids.shape + shape[1:], table.dtype, ids.levels)

    def padding_row(self, height: int) -> int:
        """The row that gets no gradient, or -1."""
        if self.padding_idx is None:
            return -1
        if not -height <= self.padding_idx < height:
            raise IndexError(
                f"embedding: padding_idx is {self.padding_idx}, but the table has {height} rows. "
                "For no padding, pass None."
            )
        return self.padding_idx % height

    def forward(self, ids: LoDTensor, table: LoDTensor) -> LoDTensor:
        data = table.data
        flat = checks.checked_ids(
            ids, data.shape[0], "embedding", "ids", "those are the table's rows"
        )
        out, padding = (
            arrays.empty(data, (flat.shape[0], *data.shape[1:])),
            self.padding_row(data.shape[0]),
        )
        padding = -1 if self.reads_padding else padding
        lookup.take_rows(
            (flat.size + lookup.CHUNK - 1) // lookup.CHUNK,
            flat,
            as_words(data),
            padding,
            as_words(out),
        )
        return wrap(out.reshape(ids.data.shape + data.shape[1:]), ids.lod)

    def lower(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        """As a gather, it fuses with what reads it, in a step too."""
        ids, table = (each.data for each in inputs)
        ids = checks.as_int64(inputs[0], "embedding", "ids").reshape(ids.shape)
        planner.require(ids >= 0)
        rows: Array = planner.take(table, ids, 0)
        if self.padding_idx is not None and not self.reads_padding:
            is_padding = ids == self.padding_row(table.shape[0])
            rows = np.where(is_padding.reshape(*ids.shape, *[1] * (table.ndim - 1)), 0, rows)
        return wrap(rows, inputs[0].lod)

    lower_positions = lower

    def is_weight(self, index: int) -> bool:
        return index == 1

    def passes_gradient(self, index: int) -> bool:
        return index == 1

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return common(EmbeddingGradientOp, self.padding_idx, self.sparse)(d_out, *inputs)


class EmbeddingGradientOp(Op):
    """Zeros like the table, with each row of d_out added to the row that it was read from."""

    padding_idx: int | None = None
    sparse: bool = False

    indices = (1,)

    def infer(self, d_out: LoDTensor, ids: LoDTensor, table: LoDTensor) -> Spec:
        return Spec(table.shape, d_out.dtype)

    def forward(self, d_out: LoDTensor, ids: LoDTensor, table: LoDTensor) -> LoDTensor:
        height = table.data.shape[0]
        flat = arrays.beside(d_out.data, ids.data.ravel().astype(np.int64, copy=False))
        values = d_out.data.reshape(flat.shape[0], *table.data.shape[1:])
        padding = EmbeddingOp(self.padding_idx).padding_row(height)
        if self.sparse:  # picking rows copies them, so the gradient shares nothing with the caller
            read = np.flatnonzero(flat != padding)
            return SparseRows(flat[read], values.take(read, axis=0), height)
        out = lookup.sum_rows_by_id(flat, values, height)
        if padding >= 0:
            out[padding] = 0
        return wrap(out)

    def lower(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        if self.sparse:
            raise CannotLower("its result is sparse")
        return self.forward(*inputs)

    def reads(self, index: int) -> bool:
        return index != 2

    def passes_gradient(self, index: int) -> bool:
        return index == 0

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return EmbeddingOp(self.padding_idx)(inputs[1], d_out)


class SequenceScatterOp(Op):
    def infer(self, x: LoDTensor, ids: LoDTensor, updates: LoDTensor) -> Spec:
        checks.require_tokens(ids, "sequence_scatter", "ids")
        if not (x.row_shape and shapes_agree(x.row_shape[1:], updates.row_shape)):
            raise ValueError(
                f"sequence_scatter: x has shape {x.shape} and updates {updates.shape}, but they "
                "must be (B, W, ...) and (B, None, ...)."
            )
        if x.dtype != updates.dtype or x.dtype == np.float16:
            raise TypeError(
                f"sequence_scatter: x is {x.dtype} and updates {updates.dtype}, but they need one "
                "dtype other than float16. Use .astype."
            )
        return x.spec

    def forward(self, x: LoDTensor, ids: LoDTensor, updates: LoDTensor) -> LoDTensor:
        who, data = "sequence_scatter", x.data
        lods.require_same(ids.lod, updates.lod, "sequence_scatter: ids and updates")
        checks.check_one_each(x, ids.lod, who, "x", "ids")
        places = checks.checked_ids(ids, data.shape[1], who, "ids", "that is the width of x")
        out = arrays.empty(data, data.shape)
        matrices = as_matrix(updates.data), as_matrix(data), as_matrix(out)
        lookup.scatter(data.shape[0], ids.lod[-1], places, *matrices)
        return wrap(out, x.lod)

    def passes_gradient(self, index: int) -> bool:
        return index != 1

    def gradient(
        self, index: int, d_out: LoDTensor, out: LoDTensor, *inputs: LoDTensor
    ) -> LoDTensor:
        return d_out if index == 0 else common(SequenceScatterGradientOp)(d_out, inputs[1])


class SequenceScatterGradientOp(Op):
    """d_out[seq, id] for each id of each sequence."""

    def infer(self, d_out: LoDTensor, ids: LoDTensor) -> Spec:
        return checks.per_row(ids, d_out.row_shape[1:], d_out.dtype)

    def forward(self, d_out: LoDTensor, ids: LoDTensor) -> LoDTensor:
        data, who = d_out.data, "sequence_scatter"
        places = checks.checked_ids(ids, data.shape[1], who, "ids", "that is the width of x")
        out = arrays.empty(data, (len(places), *data.shape[2:]))
        lookup.gather(data.shape[0], ids.lod[-1], places, as_words(data), as_words(out))
        return wrap(out, ids.lod)


def embedding(
    ids: TensorLike, table: TensorLike, padding_idx: int | None = None, sparse: bool = False
) -> LoDTensor:
    """The rows of a (V, D) table that the ids name: (B, None) -> (B, None, D), or dense alike.

    The id `padding_idx` gives zeros and gets no gradient; a negative one counts from the end.
    With `sparse`, the table's gradient holds only the rows that were read.

    >>> embedding(lt.LoDTensor.from_sequences([[2, 0], []]), np.eye(3), padding_idx=0).data.tolist()
    [[0.0, 0.0, 1.0], [0.0, 0.0, 0.0]]
    """
    padding_idx = None if padding_idx is None else operator.index(padding_idx)
    return common(EmbeddingOp, padding_idx, bool(sparse))(as_tensor(ids), as_tensor(table))


def sequence_scatter(x: TensorLike, ids: TensorLike, updates: TensorLike) -> LoDTensor:
    """x of shape (B, W, ...), with each update of sequence `seq` added to `x[seq, id]`.

    `ids` is (B, None), and `updates` is (B, None, ...) with the same LoD. Repeated ids add up.

    >>> ids = lt.LoDTensor.from_sequences([[1, 1], []])
    >>> sequence_scatter(np.zeros((2, 2)), ids, ids * 2.0).data.tolist()
    [[0.0, 4.0], [0.0, 0.0]]
    """
    x, updates = as_tensor(x), as_tensor(updates)
    if x.dtype != updates.dtype:
        x, updates = promoted(x, updates)
    return common(SequenceScatterOp)(x, as_tensor(ids), updates)
