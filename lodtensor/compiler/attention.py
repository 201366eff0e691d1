"""Paddle's attention LSTM, as one case of attention in a step."""

from collections.abc import Callable

from lodtensor.compiler.recurrence import Recurrence, Stepped
from lodtensor.core.forms import Tree
from lodtensor.core.op import Op
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.jit.sizes import as_dims, fixed
from lodtensor.ops.elementwise import activation, relu
from lodtensor.ops.join import concat, split
from lodtensor.ops.sequence.softmax import sequence_softmax
from lodtensor.ops.values import require_floats

OPTIONAL = ("attention_bias", "attention_scalar", "attention_scalar_bias")


@Recurrence
def attention_lstm(
    p: Tree, _: LoDTensor, state: tuple[LoDTensor, LoDTensor], source: LoDTensor
) -> Stepped:
    """Every step attends over the whole sequence, guided by the cell state."""
    h, c = state
    gate, show, propose = map(activation, p["activations"])
    for_rows, for_cell = split(p["attention_weight"][:, 0], as_dims([source.shape[1], len(c)]))
    scores = source @ for_rows + c @ for_cell
    scores = relu(scores + p["attention_bias"][0, 0] if "attention_bias" in p else scores)
    if "attention_scalar" in p:
        scores = scores * p["attention_scalar"][0, 0]
        bias = p.get("attention_scalar_bias")
        scores = relu(scores if bias is None else scores + bias[0, 0])
    attended = sequence_softmax(scores) @ source
    forget, write, output, candidate = split(
        concat([h, attended]) @ p["lstm_weight"] + p["lstm_bias"][0], 4
    )
    c = gate(forget) * c + gate(write) * propose(candidate)
    h = gate(output) * show(c)
    return (h, c), (h, c)


class AttentionLSTMOp(Op):
    """(x, h0, c0, attention_weight, lstm_weight, lstm_bias, *optional) -> [hidden, cell, h, c].

    For rows of width M and D hidden units, attention_weight is (M + D, 1), rows first;
    lstm_weight is (D + M, 4 D), hidden first, with gates forget, input, output, candidate;
    lstm_bias is (1, 4 D). `optional` names which of `OPTIONAL` follow, each (1, 1).
    """

    optional: tuple[str, ...] = ()
    gate_activation: str = "sigmoid"
    cell_activation: str = "tanh"
    candidate_activation: str = "tanh"
    shared_boot: bool = False  # whether h0 and c0 are (D,) and not (B, D)

    is_fused = True

    @property
    def weight_names(self) -> tuple[str, ...]:
        return "attention_weight", "lstm_weight", "lstm_bias", *self.optional

    def infer(self, x: LoDTensor, h0: LoDTensor, c0: LoDTensor, *weights: LoDTensor) -> list[Spec]:
        is_known = set(self.optional) <= set(OPTIONAL) and len(weights) == len(self.weight_names)
        if not is_known or (OPTIONAL[2] in self.optional and OPTIONAL[1] not in self.optional):
            raise ValueError(
                f"AttentionLSTMOp got {len(weights)} weights for {self.weight_names}. The optional "
                f"ones are {OPTIONAL}, of which the last needs the one before."
            )
        if x.levels != 1 or len(x.row_shape) != 1 or not c0.ndim:
            raise ValueError(f"AttentionLSTMOp needs x of shape (B, None, M), but got {x.shape}.")
        rows, units = map(fixed, as_dims((x.shape[-1], c0.shape[-1])))  # the widths of a step
        state = x.shape[0], units
        shapes = [*[state[self.shared_boot :]] * 2, (rows + units, 1), (rows + units, 4 * units)]
        shapes += [(1, 4 * units), *[(1, 1)] * len(self.optional)]
        names = "h0", "c0", *self.weight_names
        for name, value, shape in zip(names, (h0, c0, *weights), shapes, strict=True):
            if not shapes_agree(value.shape, shape):
                raise ValueError(
                    f"AttentionLSTMOp: {name} has shape {value.shape}, but x of shape {x.shape} "
                    f"and {units} hidden units need {shape}."
                )
        dtype = require_floats("AttentionLSTMOp", x, h0, c0, *weights)
        return [Spec((*x.shape[:-1], units), dtype, 1)] * 2 + [Spec(state, dtype)] * 2

    def expand(
        self, x: LoDTensor, h0: LoDTensor, c0: LoDTensor, *weights: LoDTensor
    ) -> list[LoDTensor]:
        self.infer(x, h0, c0, *weights)
        p: dict[str, object] = dict(zip(self.weight_names, weights, strict=True))
        p["activations"] = self.gate_activation, self.cell_activation, self.candidate_activation
        state, init = (None, (h0, c0)) if self.shared_boot else ((h0, c0), None)
        steps, last = attention_lstm.apply(p, x, state, init, context=x).run()
        return [*steps, *last]

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        return self.expand(*inputs)

    def for_quantized(self, *inputs: LoDTensor) -> Callable[..., list[LoDTensor]]:
        return self.expand

    def is_weight(self, index: int) -> bool:
        return index > (0 if self.shared_boot else 2)
