"""The attention LSTM as a trainable layer."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.compiler.attention import OPTIONAL, AttentionLSTMOp
from lodtensor.compiler.compiled import Compiled
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, Rows, TensorLike
from lodtensor.nn.cells import Pair
from lodtensor.nn.module import Module, Seed, require_size, uniform
from lodtensor.ops.values import cast, constant


class AttentionLSTM(Module):
    """An LSTM whose every step reads a weighted sum of its whole sequence.

    A sequence of L rows runs L steps. The weights are those of `AttentionLSTMOp`; `scale` adds
    its second, scalar layer to the scores. The state is (h, c), each (1, B, H) as an LSTM's.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        scale: bool = False,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        size, rng = require_size("hidden_size", hidden_size), np.random.default_rng(rng)
        both = require_size("input_size", input_size) + size
        self.attention_weight = uniform(rng, (both, 1), both, dtype)
        self.attention_bias = Parameter(np.zeros((1, 1), dtype))
        if scale:  # a negative scalar would start every score at the relu's dead zero
            self.attention_scalar = Parameter(np.ones((1, 1), dtype))
            self.attention_scalar_bias = Parameter(np.zeros((1, 1), dtype))
        self.lstm_weight = uniform(rng, (both, 4 * size), size, dtype)
        self.lstm_bias = uniform(rng, (1, 4 * size), size, dtype)

    @Compiled
    def __call__(
        self, x: TensorLike, state: Sequence[Rows] | None = None
    ) -> tuple[LoDTensor, Pair]:
        dtype, gates = self.lstm_bias.dtype, self.lstm_bias.shape[1] or 0
        optional = tuple(name for name in OPTIONAL if hasattr(self, name))
        op = AttentionLSTMOp(optional, shared_boot=state is None)
        if state is None:
            boots = [constant(0, dtype, (gates // 4,))] * 2
        elif len(state) == 2 and all(np.ndim(each) == 3 and len(each) == 1 for each in state):
            boots = [cast(each, dtype)[0] for each in state]
        else:
            raise ValueError("AttentionLSTM: the state must be (h, c), each of shape (1, B, H).")
        y, _, h, c = op(cast(x, dtype), *boots, *(getattr(self, name) for name in op.weight_names))
        return y, (h[None], c[None])
