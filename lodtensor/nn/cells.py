"""The built-in step functions. `p` is a dict with PyTorch's weight names, less the layer's suffix.

Biases are optional. Each returns its first state as its output.
"""

import math
from collections.abc import Sequence

from lodtensor.compiler.cell import Cell
from lodtensor.core.forms import Tree
from lodtensor.core.tensor import LoDTensor
from lodtensor.nn.functions import layer_norm
from lodtensor.ops.elementwise import activation, exp, maximum, sigmoid, tanh, where
from lodtensor.ops.join import split
from lodtensor.ops.matmul import linear

Weights = dict[str, Tree]  # of one direction of one layer, and its options
Pair = tuple[LoDTensor, LoDTensor]


def from_input(p: Weights, x: LoDTensor) -> LoDTensor:
    return linear(x, p["weight_ih"], p.get("bias_ih"))


def from_state(p: Weights, h: LoDTensor, gates: slice = slice(None)) -> LoDTensor:
    """The recurrent product, where `p["keep"]` is a sequence's one dropout mask for all steps."""
    bias = p["bias_hh"][gates] if "bias_hh" in p else None
    return linear(kept(p, h), p["weight_hh"][gates], bias)


def kept(p: Weights, h: LoDTensor) -> LoDTensor:
    return h * p["keep"] if "keep" in p else h


def update_cell(gates: Sequence[LoDTensor], c: LoDTensor) -> Pair:
    """The output gate before its sigmoid, and the LSTM's new cell state."""
    write, keep, candidate, show = gates  # PyTorch's i, f, g, o
    return show, sigmoid(keep) * c + sigmoid(write) * tanh(candidate)


def blend(update: LoDTensor, h: LoDTensor, candidate: LoDTensor) -> Pair:
    """The GRU's output and new state."""
    h = candidate + sigmoid(update) * (h - candidate)
    return h, h


@Cell
def rnn(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    h = activation(p.get("nonlinearity", "tanh"))(from_input(p, x) + from_state(p, h))
    return h, h


@Cell
def lstm(p: Weights, x: LoDTensor, state: Pair) -> tuple[LoDTensor, Pair]:
    h, c = state
    show, c = update_cell(split(from_input(p, x) + from_state(p, h), 4), c)
    h = sigmoid(show) * tanh(c)
    h = linear(h, p["weight_hr"]) if "weight_hr" in p else h
    return h, (h, c)


@Cell
def peephole_lstm(p: Weights, x: LoDTensor, state: Pair) -> tuple[LoDTensor, Pair]:
    """The input and forget gates also see the old cell state, and the output gate the new one."""
    h, c = state
    write, keep, candidate, show = split(from_input(p, x) + from_state(p, h), 4)
    to_write, to_keep, to_show = split(p["weight_ch"], 3)
    show, c = update_cell((write + to_write * c, keep + to_keep * c, candidate, show), c)
    h = sigmoid(show + to_show * c) * tanh(c)
    return h, (h, c)


def normalised(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    """Both products under layer norm, whose shifts are the biases (Ba et al. 2016)."""
    return (
        layer_norm(linear(x, p["weight_ih"]), p["gain_ih"], p.get("bias_ih")),
        layer_norm(linear(kept(p, h), p["weight_hh"]), p["gain_hh"], p.get("bias_hh")),
    )


@Cell
def layer_norm_lstm(p: Weights, x: LoDTensor, state: Pair) -> tuple[LoDTensor, Pair]:
    h, c = state
    inputs, states = normalised(p, x, h)
    show, c = update_cell(split(inputs + states, 4), c)
    h = sigmoid(show) * tanh(layer_norm(c, p["gain_c"], p.get("bias_c")))
    return h, (h, c)


def gru_gates(inputs: LoDTensor, states: LoDTensor, h: LoDTensor) -> Pair:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = split(inputs, 3), split(states, 3)
    return blend(x_update + h_update, h, tanh(x_new + sigmoid(x_reset + h_reset) * h_new))


@Cell
def gru(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    """The reset comes after the product, as in PyTorch and cuDNN."""
    return gru_gates(from_input(p, x), from_state(p, h), h)


@Cell
def layer_norm_gru(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    return gru_gates(*normalised(p, x, h), h)


@Cell
def reset_before_gru(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    """The reset comes before the product, as in Cho et al. 2014."""
    size = 2 * len(h)
    x_gates, x_new = split(from_input(p, x), [size, len(h)])
    reset, update = split(x_gates + from_state(p, h, slice(size)), 2)
    return blend(update, h, tanh(x_new + from_state(p, sigmoid(reset) * h, slice(size, None))))


@Cell
def slstm(
    p: Weights, x: LoDTensor, state: tuple[LoDTensor, ...]
) -> tuple[LoDTensor, tuple[LoDTensor, ...]]:
    """Exponential gates, kept finite by the running maximum m (Beck et al. 2024)."""
    h, c, n, m = state
    write, keep, candidate, show = split(from_input(p, x) + from_state(p, h), 4)
    keep = where(n > 0, keep + m, -math.inf)  # at the start there is nothing to keep
    m = maximum(keep, write)
    write, keep = exp(write - m), exp(keep - m)
    c, n = keep * c + write * tanh(candidate), keep * n + write
    h = sigmoid(show) * c / n
    return h, (h, c, n, m)


@Cell
def min_gru(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    """Gate and candidate see only the input (Feng et al. 2024)."""
    write, candidate = split(from_input(p, x), 2)
    return blend(write, candidate, h)


@Cell
def ind_rnn(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    """Each unit sees only its own past (Li et al. 2018)."""
    h = activation(p.get("nonlinearity", "relu"))(from_input(p, x) + p["weight_hh"] * kept(p, h))
    return h, h
