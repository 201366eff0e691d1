"""The position of each row in its sequence, and running sums."""

from numpy.typing import ArrayLike

from lodtensor.core.op import Op, common
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.sequence import running
from lodtensor.jit.sequence.layout import as_matrix
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import FLOAT64, cast, require_floats


class SequencePositionsOp(Op):
    is_native = is_cheap = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_positions")
        return checks.per_row(x, (), checks.INT64)

    def forward(self, x: LoDTensor) -> LoDTensor:
        out, offsets = arrays.empty(x.data, x.data.shape[:1], checks.INT64), x.lod[-1]
        running.positions(offsets.shape[0] - 1, offsets, out)
        return wrap(out, x.lod)

    def reads(self, index: int) -> bool:
        return False


class SequenceCumsumOp(Op):
    reverse: bool = False

    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_cumsum")
        if x.dtype != checks.INT64:
            require_floats("sequence_cumsum", x)
        return x.spec

    def forward(self, x: LoDTensor) -> LoDTensor:
        data, offsets = as_matrix(x.data), x.lod[-1]
        count, wide = offsets.shape[0] - 1, FLOAT64 if x.dtype.kind == "f" else x.dtype
        out, totals = (
            arrays.empty(data, x.data.shape),
            arrays.empty(data, (count, data.shape[1]), wide),
        )
        running.cumsum(count, offsets, data, int(self.reverse), totals, as_matrix(out))
        return wrap(out, x.lod)

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return common(SequenceCumsumOp, not self.reverse)(d_out)


def sequence_positions(x: LoDTensor | ArrayLike) -> LoDTensor:
    """0, 1, 2... along each innermost sequence: (B, None, ...) -> (B, None), as int64.

    >>> sequence_positions(lt.LoDTensor.from_sequences([[7, 7, 7], [], [7]])).data.tolist()
    [0, 1, 2, 0]
    """
    return common(SequencePositionsOp)(as_tensor(x))


def sequence_cumsum(x: LoDTensor | ArrayLike, reverse: bool = False) -> LoDTensor:
    """Each row plus those before it in its sequence, or with `reverse` those after it.

    The shape stays. Integers and booleans give int64.

    >>> sequence_cumsum(lt.LoDTensor.from_sequences([[1, 2, 3], [], [10]])).data.tolist()
    [1, 3, 6, 10]
    """
    x = as_tensor(x)
    x = checks.as_float(x) if x.dtype.kind == "f" else cast(x, checks.INT64)
    return common(SequenceCumsumOp, bool(reverse))(x)
