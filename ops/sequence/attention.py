"""Scaled dot-product attention, in which each sequence sees only itself or its partner."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.shapes import agree
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.product import product_address
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.sequence import attention
from lodtensor.jit.sequence.layout import part_count
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import as_floats, require_floats

WHO = "sequence_attention"


class _Attention(Op):
    causal: bool = False
    scale: float | None = None

    is_native = True

    def launch(self, kernel: Kernel, areas: int, qkv: Sequence[LoDTensor], *rest: Array) -> None:
        q, k, v = (each.data for each in qkv)
        q_offsets, k_offsets = qkv[0].lod[-1], qkv[1].lod[-1]
        widths, batch = (q.shape[2], v.shape[2]), q_offsets.shape[0] - 1
        scale = int(widths[0]) ** -0.5 if self.scale is None else float(self.scale)
        parts = part_count(q.shape[0] * q.shape[1], q)
        work = (q.size + rest[0].size) * (32 + k.shape[0] // sizes.most(batch, 1)) // 16
        kernel(
            parts,
            product_address(q.dtype),
            arrays.zeros(q, (1,), checks.INT64),
            *(q_offsets, k_offsets, q, k, v, int(self.causal), scale),
            attention.scratch_for(v, widths, parts, areas),
            *rest,
            work=work,
        )


class SequenceAttentionOp(_Attention):
    """(q, k, v) -> the output, and for the gradient the log of each softmax's denominator."""

    def infer(self, q: LoDTensor, k: LoDTensor, v: LoDTensor) -> list[Spec]:
        for name, x in zip("qkv", (q, k, v), strict=True):
            checks.require_ragged(x, WHO, name)
            if len(x.row_shape) != 2 or 0 in x.row_shape:
                raise ValueError(
                    f"{WHO}: {name} has shape {x.shape}, but must be (B, None, heads, K). "
                    "Split its rows into heads with .reshape(heads, -1)."
                )
        (heads, width), (_, v_width) = q.row_shape, v.row_shape
        pairs = (heads, k.row_shape[0]), (heads, v.row_shape[0]), (width, k.row_shape[1])
        if not (q.levels == k.levels == v.levels and all(agree(*pair) for pair in pairs)):
            raise ValueError(
                f"{WHO}: q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, but need the "
                "same levels and heads, and q and k the same width."
            )
        dtype = require_floats(WHO, q, k, v)
        return [checks.per_row(q, (heads, v_width), dtype), checks.per_row(q, (heads,), dtype)]

    def forward(self, q: LoDTensor, k: LoDTensor, v: LoDTensor) -> list[LoDTensor]:
        if arrays.on_gpu(q.data):
            raise NotImplementedError(
                f'{WHO} runs only on the CPU. Move q, k and v with .to("cpu").'
            )
        checks.check_paired(q.lod, k.lod, WHO, "q", "k")
        lods.require_same(k.lod, v.lod, f"{WHO}: k and v")
        rows = q.data.shape[:2]
        results = [arrays.empty(q.data, shape) for shape in ((*rows, v.data.shape[2]), rows)]
        self.launch(attention.attend, attention.FORWARD_AREAS, (q, k, v), *results)
        return [wrap(each, q.lod) for each in results]

    def gradients(
        self,
        wanted: Sequence[bool],
        d_out: Sequence[LoDTensor],
        out: Sequence[LoDTensor],
        *qkv: LoDTensor,
    ) -> list[LoDTensor]:
        return common(SequenceAttentionGradientOp, self.causal, self.scale)(*qkv, *out, d_out[0])


class SequenceAttentionGradientOp(_Attention):
    """(q, k, v, the two results, d_out) -> the gradients of q, k and v."""

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        return [each.spec for each in inputs[:3]]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        qkv, saved = inputs[:3], [each.data for each in inputs[3:]]
        results = [arrays.empty(each.data, each.data.shape) for each in qkv]
        self.launch(attention.attend_gradient, attention.BACKWARD_AREAS, qkv, *saved, *results)
        return [wrap(data, each.lod) for data, each in zip(results, qkv, strict=True)]


def sequence_attention(
    q: LoDTensor | ArrayLike,
    k: LoDTensor | ArrayLike,
    v: LoDTensor | ArrayLike,
    causal: bool = False,
    scale: float | None = None,
) -> LoDTensor:
    """softmax(scale * q @ k.T) @ v for each head of each sequence. Each is (B, None, heads, K).

    k and v share their lengths, which may differ from q's, and v may have another K. `scale` is
    1 / sqrt(K) by default. With `causal`, query t sees the keys 0 to t. A query with no keys gives
    zeros. Memory is linear in the lengths, for the gradient too.

    >>> v = lt.LoDTensor.from_sequences([[1.0, 3.0], [7.0]]).reshape(1, 1)
    >>> sequence_attention(v * 0, v, v, causal=True).data.ravel().tolist()
    [1.0, 2.0, 7.0]
    """
    scale = None if scale is None else checks.as_number(scale, WHO, "scale")
    return common(SequenceAttentionOp, bool(causal), scale)(*as_floats(q, k, v))[0]
