"""Attention with several heads, as a layer."""

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.compiler.compiled import Compiled
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.nn.basic import Linear
from lodtensor.nn.module import Module, require_dtype, require_size, uniform
from lodtensor.ops.join import split
from lodtensor.ops.matmul import linear
from lodtensor.ops.sequence.attention import sequence_attention
from lodtensor.ops.values import cast


class MultiheadAttention(Module):
    """`sequence_attention` between projections, with the weights of `torch.nn.MultiheadAttention`.

    `kdim` and `vdim` are the widths of the keys' and the values' rows, if not `embed_dim`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        dtype: DTypeLike = np.float32,
        rng: np.random.Generator | int | None = None,
    ) -> None:
        size, rng = require_size("embed_dim", embed_dim), np.random.default_rng(rng)
        self.num_heads, dtype = require_size("num_heads", num_heads), require_dtype(dtype)
        if size % num_heads:
            raise ValueError(f"embed_dim is {size}, but must be a multiple of {num_heads} heads.")
        kdim = size if kdim is None else require_size("kdim", kdim)
        vdim = size if vdim is None else require_size("vdim", vdim)

        def xavier(height: int, width: int) -> Parameter:
            return uniform(rng, (height, width), (height + width) / 6, dtype)

        self.in_proj_weight = xavier(3 * size, size) if size == kdim == vdim else None
        if self.in_proj_weight is None:
            weights = [xavier(size, width) for width in (size, kdim, vdim)]
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = weights
        self.in_proj_bias = Parameter(np.zeros(3 * size, dtype)) if bias else None
        self.out_proj = Linear(size, size, bias, dtype=dtype, rng=rng)
        self.out_proj.bias = Parameter(np.zeros(size, dtype)) if bias else None

    @Compiled
    def __call__(
        self,
        query: LoDTensor,
        key: LoDTensor | None = None,
        value: LoDTensor | None = None,
        *,
        causal: bool = False,
    ) -> LoDTensor:
        """(B, None, embed_dim), and no weights. `key` defaults to `query`, and `value` to `key`."""
        key = query if key is None else key
        given = {"query": query, "key": key, "value": key if value is None else value}
        if self.in_proj_weight is None:
            weights: list[LoDTensor] = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = split(self.in_proj_weight, 3, axis=0)
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        heads = []
        for name, weight, bias in zip(given, weights, biases, strict=True):
            x = as_tensor(given[name])
            if not x.levels or x.row_shape != weight.shape[1:]:
                raise ValueError(
                    f"MultiheadAttention: {name} has shape {x.shape}, but must be ragged, "
                    f"(B, None, {weight.shape[1]}). See LoDTensor.from_sequences and from_padded."
                )
            heads.append(linear(cast(x, weight.dtype), weight, bias).reshape(self.num_heads, -1))
        q, k, v = heads
        return self.out_proj(sequence_attention(q, k, v, causal).reshape(-1))
