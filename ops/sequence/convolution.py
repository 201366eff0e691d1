"""Convolution along each sequence, on the products of the dense one."""

from lodtensor.core import lod as lods
from lodtensor.core.lod import Offsets
from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays, convolution
from lodtensor.jit.arrays import Array
from lodtensor.jit.convolution import Geometry
from lodtensor.jit.sequence import window
from lodtensor.ops.convolution import Convolving, flipped, swapped
from lodtensor.ops.sequence import checks
from lodtensor.ops.sequence.window import SequenceEnumerateOp

UNPADDED = ((0, 0),)


class SequenceConvOp(Convolving):
    """Window t begins at row t * stride + start. With no start, it is centred there."""

    start: int | None

    name = "sequence_conv"
    layout = "(B, None, D) and (K, D, F), or (K, D / groups, F). Reshape a (K * D, F) weight first."

    def has_axes(self, x: LoDTensor) -> bool:
        checks.require_ragged(x, self.name)
        return len(x.row_shape) == len(self.stride) == 1

    def first(self, g: Geometry) -> int:
        return -(g.window.spans[0] // 2) if self.start is None else self.start

    def unfolded(self, g: Geometry, x: LoDTensor) -> LoDTensor | None:
        if self.stride != (1,):
            return None
        rows = SequenceEnumerateOp(g.window.spans[0], 0, self.first(g))(x)
        return rows[..., :: self.dilation[0], :]

    def spec(self, g: Geometry, x: LoDTensor) -> Spec:
        return checks.per_row(x, (g.groups * g.width,), x.dtype)

    def set_apart(
        self, g: Geometry, x: LoDTensor, bounds: Offsets
    ) -> tuple[Geometry, convolution.Padding, Array, Array]:
        """The sequences with zeros between them, and the table of the rows where windows start."""
        data, offsets, first = x.data, x.lod[-1], self.first(g)
        (span,), count = g.window.spans, offsets.shape[0] - 1
        gap = max(-first, first + span - 1)
        out = arrays.empty(data, (data.shape[0] + (count + 1) * gap + span, data.shape[1]))
        picks = arrays.empty(data, (bounds.item(-1),), checks.INT64)
        window.set_apart(count, offsets, bounds, gap, first, self.stride[0], data, out, picks)
        return g._replace(window=g.window._replace(stride=(1,))), UNPADDED, out, picks

    def convolve(self, g: Geometry, x: LoDTensor, weights: Array, *bias: Array) -> LoDTensor:
        bounds, lod = x.lod[-1], x.lod
        if self.stride != (1,):
            counts = arrays.empty(bounds, (bounds.shape[0] - 1,))
            window.count_windows(counts.size, bounds, self.stride[0], counts)
            lod = *lod[:-1], (bounds := lods.from_counts(counts))
        return wrap(convolution.convolve(*self.set_apart(g, x, bounds), weights, *bias), lod)

    def correlate(self, g: Geometry, x: LoDTensor, d_out: LoDTensor) -> Array:
        return convolution.correlate(*self.set_apart(g, x, d_out.lod[-1]), d_out.data)

    def transposed(self, d_out: LoDTensor, w: LoDTensor, x: LoDTensor) -> LoDTensor:
        g = self.geometry(w)
        d_out = d_out if self.stride == (1,) else SequenceSpreadOp(self.stride[0])(d_out, x)
        op = SequenceConvOp((1,), self.dilation, self.groups, 1 - g.window.spans[0] - self.first(g))
        return op(d_out, flipped(swapped(w, self.groups)))


class SequenceSpreadOp(Op):
    """The rows of each sequence `stride` apart, with zeros between, under the LoD of `like`."""

    stride: int

    is_native = True

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        return checks.per_row(like, x.row_shape, x.dtype)

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        offsets, out = x.lod[-1], arrays.empty(x.data, (like.data.shape[0], x.data.shape[1]))
        window.spread_rows(offsets.shape[0] - 1, offsets, like.lod[-1], self.stride, x.data, out)
        return wrap(out, like.lod)

    def reads(self, index: int) -> bool:
        return index == 0
