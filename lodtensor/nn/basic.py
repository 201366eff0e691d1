"""Layers with no recurrence."""

import operator

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.core.op import common
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.nn.functions import layer_norm, rms_norm
from lodtensor.nn.module import Module, Seed, require_dtype, require_size, uniform
from lodtensor.ops.matmul import linear
from lodtensor.ops.sequence.crf import crf_decode, crf_loss
from lodtensor.ops.sequence.lookup import EmbeddingOp
from lodtensor.ops.values import cast


class Linear(Module):
    """x @ weight.T + bias on the last axis."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        shape = require_size("out_features", out_features), require_size("in_features", in_features)
        rng = np.random.default_rng(rng)
        self.weight = uniform(rng, shape, in_features, dtype)
        self.bias = uniform(rng, shape[:1], in_features, dtype) if bias else None

    def __call__(self, x: TensorLike) -> LoDTensor:
        return linear(cast(x, self.weight.dtype), self.weight, self.bias)


class Embedding(Module):
    """A row of `weight` for each id. With `sparse`, an update costs only the rows it touched.

    The row `padding_idx` starts as zeros and gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        sparse: bool = False,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        count = require_size("num_embeddings", num_embeddings)
        shape = count, require_size("embedding_dim", embedding_dim)
        table = np.random.default_rng(rng).standard_normal(shape).astype(require_dtype(dtype))
        if padding_idx is not None:
            if not -count <= padding_idx < count:
                raise ValueError(f"padding_idx {padding_idx} is out of range for {count} rows.")
            padding_idx = operator.index(padding_idx) % count
            table[padding_idx] = 0
        self.weight = Parameter.owning(table)
        self.padding_idx, self.sparse = padding_idx, sparse

    def __call__(self, ids: TensorLike) -> LoDTensor:
        op = common(EmbeddingOp, self.padding_idx, bool(self.sparse), True)
        return op(as_tensor(ids), as_tensor(self.weight))


class LayerNorm(Module):
    """`layer_norm` with a learnt scale and shift."""

    def __init__(
        self, normalized_shape: int, eps: float = 1e-5, *, dtype: DTypeLike = np.float32
    ) -> None:
        size, dtype = require_size("normalized_shape", normalized_shape), require_dtype(dtype)
        self.weight, self.bias = Parameter(np.ones(size, dtype)), Parameter(np.zeros(size, dtype))
        self.eps = eps

    def __call__(self, x: TensorLike) -> LoDTensor:
        return layer_norm(cast(x, self.weight.dtype), self.weight, self.bias, self.eps)


class RMSNorm(Module):
    """`rms_norm` with a learnt scale."""

    def __init__(
        self, normalized_shape: int, eps: float = 1e-6, *, dtype: DTypeLike = np.float32
    ) -> None:
        size = require_size("normalized_shape", normalized_shape)
        self.weight, self.eps = Parameter(np.ones(size, require_dtype(dtype))), eps

    def __call__(self, x: TensorLike) -> LoDTensor:
        return rms_norm(cast(x, self.weight.dtype), self.weight, self.eps)


class CRF(Module):
    """A linear-chain conditional random field over emissions of shape (B, None, num_tags).

    `transitions` is (num_tags + 2, num_tags): the start scores, the end scores, then [from, to].
    """

    def __init__(self, num_tags: int, *, dtype: DTypeLike = np.float32, rng: Seed = None) -> None:
        shape = require_size("num_tags", num_tags) + 2, num_tags
        self.transitions = uniform(np.random.default_rng(rng), shape, 100, dtype)

    def __call__(self, emissions: TensorLike, tags: TensorLike) -> LoDTensor:
        """The negative log-likelihood of each sequence's tags."""
        return crf_loss(cast(emissions, self.transitions.dtype), self.transitions, tags)

    def decode(self, emissions: TensorLike) -> LoDTensor:
        """The best tags."""
        return crf_decode(cast(emissions, self.transitions.dtype), self.transitions)
