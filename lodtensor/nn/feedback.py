"""The gated-feedback stack of Chung et al. 2015 (arXiv 1502.02367)."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.compiled import Compiled
from lodtensor.core.tensor import LoDTensor, Rows, TensorLike
from lodtensor.nn.cells import Weights, update_cell
from lodtensor.nn.module import Module, Seed, require_size, uniform
from lodtensor.ops.elementwise import sigmoid, tanh
from lodtensor.ops.join import concat, split, stack
from lodtensor.ops.matmul import linear
from lodtensor.ops.rowwise import size_of
from lodtensor.ops.values import cast, constant

Stacked = Sequence[Sequence[LoDTensor]]  # (h, c), each with one for each layer
State = Sequence[Rows] | None  # (h, c), each of shape (layers, B, H)


@Cell
def gated_feedback_lstm(
    layers: Sequence[Weights], x: LoDTensor, state: Stacked
) -> tuple[LoDTensor, Stacked]:
    """Each layer's candidate sees the last state of every layer, through one gate for each."""
    hs, cs = state
    count, size, new = len(hs), len(hs[0]), []
    for p, h, c in zip(layers, hs, cs, strict=True):
        *gates, x_links = split(linear(x, p["weight_ih"], p["bias"]), [size] * 4 + [count])
        links = split(sigmoid(x_links + linear(concat(hs), p["weight_links"])), count)
        feedback = linear(
            concat(link * old for link, old in zip(links, hs, strict=True)), p["weight_feedback"]
        )
        write, keep, show = split(linear(h, p["weight_hh"]), 3)
        recurrent = write, keep, feedback, show
        show, c = update_cell([a + b for a, b in zip(gates, recurrent, strict=True)], c)
        x = sigmoid(show) * tanh(c)
        new.append((x, c))
    return x, tuple(zip(*new, strict=True))


class GatedFeedbackLSTM(Module):
    """A stack of LSTMs in which upper layers feed back into lower ones. Call it like an LSTM.

    In each of `layers`, `weight_ih` and `bias` give the gates i, f, g, o and then the L links;
    `weight_hh` gives i, f, o; `weight_links` and `weight_feedback` read all L states.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 2,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        size, count = (
            require_size("hidden_size", hidden_size),
            require_size("num_layers", num_layers),
        )
        rng, self.layers = np.random.default_rng(rng), []
        for width in [require_size("input_size", input_size), *[size] * (count - 1)]:
            shapes = {
                "weight_ih": (4 * size + count, width),
                "bias": (4 * size + count,),
                "weight_hh": (3 * size, size),
                "weight_links": (count, count * size),
                "weight_feedback": (size, count * size),
            }
            self.layers.append({k: uniform(rng, shape, size, dtype) for k, shape in shapes.items()})

    @Compiled
    def __call__(
        self, x: TensorLike, state: State = None
    ) -> tuple[LoDTensor, tuple[LoDTensor, ...]]:
        return self._run(gated_feedback_lstm, x, state)

    @Compiled
    def step(self, x: TensorLike, state: State = None) -> tuple[LoDTensor, tuple[LoDTensor, ...]]:
        return self._run(gated_feedback_lstm.step, x, state)

    def _run(
        self, run: Callable[..., tuple[LoDTensor, Stacked]], x: TensorLike, state: State
    ) -> tuple[LoDTensor, tuple[LoDTensor, ...]]:
        weight, count = self.layers[0]["weight_hh"], len(self.layers)
        zeros = [constant(0, weight.dtype, (size_of(weight, 1),))] * count
        start = None
        if state is not None:
            if len(state) != 2 or any(len(each) != count for each in state):
                raise ValueError(f"The state must be (h, c), each of shape ({count}, B, H).")
            start = [list(cast(each, weight.dtype)) for each in state]
        y, last = run(self.layers, cast(x, weight.dtype), start, init=[zeros, zeros])
        return y, tuple(map(stack, last))
