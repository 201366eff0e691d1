"""Softmax over the rows of each sequence."""

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, wrap
from lodtensor.jit import arrays
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.planner import Planner
from lodtensor.jit.sequence import softmax
from lodtensor.jit.sequence.layout import as_matrix
from lodtensor.ops.elementwise import shares
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import require_floats


def _by_columns(kernel: Kernel, x: LoDTensor, *others: LoDTensor) -> LoDTensor:
    data, offsets = as_matrix(x.data), x.lod[-1]
    count, work = offsets.shape[0] - 1, data.size * softmax.COST
    out, totals = arrays.empty(data, x.data.shape), arrays.empty(data, (count, data.shape[1]))
    matrices = [as_matrix(each.data) for each in others]
    kernel(count, offsets, data, *matrices, totals, as_matrix(out), work=work)
    return wrap(out, x.lod)


class SequenceSoftmaxOp(Op):
    is_native = True

    def infer(self, x: LoDTensor) -> Spec:
        checks.require_ragged(x, "sequence_softmax")
        require_floats("sequence_softmax", x)
        return x.spec

    def forward(self, x: LoDTensor) -> LoDTensor:
        return _by_columns(softmax.softmax, x)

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
        return _by_columns(softmax.softmax_gradient, d_out, out)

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
