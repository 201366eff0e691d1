"""Softmax over the rows of each sequence."""

from collections.abc import Sequence

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.planner import Planner
from lodtensor.jit.sequence import softmax
from lodtensor.jit.sequence.layout import as_matrix
from lodtensor.ops.elementwise import shares
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import require_floats


def by_columns(kernel: Kernel, x: LoDTensor, inputs: Sequence[Array], scratches: int) -> LoDTensor:
    """A result like x, from a kernel whose scratch arrays have a row for each sequence."""
    data, offsets = x.data, x.lod[-1]
    count, out = offsets.shape[0] - 1, arrays.empty(data, data.shape)
    matrix = as_matrix(out)
    scratch = [arrays.empty(data, (count, matrix.shape[1])) for _ in range(scratches)]
    kernel(count, offsets, *map(as_matrix, inputs), *scratch, matrix, work=data.size * softmax.COST)
    return wrap(out, x.lod)


class SequenceSoftmaxOp(Op):
    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_softmax")
        require_floats("sequence_softmax", x)
        return x.spec

    def forward(self, x: LoDTensor) -> LoDTensor:
        return by_columns(softmax.softmax, x, [x.data], 2)

    def lower_positions(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        x = inputs[0].data
        peak = wrap(planner.reduce("maximum", x, [1]))
        return shares(inputs[0], peak, lambda y: wrap(planner.reduce("add", y.data, [1])))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return common(SequenceSoftmaxGradientOp)(d_out, out)


class SequenceSoftmaxGradientOp(Op):
    """out * (d_out - the sequence's sum of d_out * out)."""

    is_native = True

    def infer(self, d_out: LoDTensor, out: LoDTensor) -> Spec:
        checks.require_ragged(out, "sequence_softmax", "out")
        require_floats(self, d_out, out)
        if not shapes_agree(d_out.row_shape, out.row_shape):
            raise ValueError(f"{self}: d_out has shape {d_out.shape}, but out has {out.shape}.")
        return out.spec

    def forward(self, d_out: LoDTensor, out: LoDTensor) -> LoDTensor:
        lods.require_same(d_out.lod, out.lod, "SequenceSoftmaxGradientOp")
        return by_columns(softmax.softmax_gradient, out, [d_out.data, out.data], 1)

    def lower_positions(self, planner: Planner, *inputs: LoDTensor) -> LoDTensor:
        d_out, out = (each.data for each in inputs)
        return wrap(out * (d_out - planner.reduce("add", d_out * out, [1])))


def sequence_softmax(x: TensorLike) -> LoDTensor:
    """Softmax over the rows of each innermost sequence, column by column. The shape stays.

    A score of -inf gets weight 0, also where its whole column is -inf.

    >>> sequence_softmax(lt.LoDTensor.from_sequences([[3.0, 3.0], [0.0, -np.inf]])).data.tolist()
    [0.5, 0.5, 1.0, 0.0]
    """
    return common(SequenceSoftmaxOp)(checks.as_float(x))
