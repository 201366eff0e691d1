"""ONNX's steps: any activations, clipping, peepholes and coupled gates.

`p` has PyTorch's weight names and gate order. Numbers from the file arrive as tensors, so they
never become part of generated code.
"""

from lodtensor.compiler.cell import Cell
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.activations import ACTIVATIONS
from lodtensor.nn.cells import Weights, from_input, from_state
from lodtensor.ops.elementwise import clip
from lodtensor.ops.join import split

GATE, CANDIDATE, OUTPUT = range(3)
State = list[LoDTensor]


def activate(p: Weights, role: int, x: LoDTensor) -> LoDTensor:
    name, *arguments = p["activations"][role]
    if "limits" in p and role != OUTPUT:  # as in ONNX Runtime, the cell state is not clipped
        x = clip(x, *p["limits"])
    return ACTIVATIONS[name].function(x, *arguments)


@Cell
def rnn(p: Weights, x: LoDTensor, state: State) -> tuple[LoDTensor, State]:
    h = activate(p, GATE, from_input(p, x) + from_state(p, state[0]))
    return h, [h]


@Cell
def lstm(p: Weights, x: LoDTensor, state: State) -> tuple[LoDTensor, State]:
    h, c = state
    write, keep, candidate, show = split(from_input(p, x) + from_state(p, h), 4)
    if peepholes := "weight_ch" in p:
        to_write, to_keep, to_show = split(p["weight_ch"], 3)
        write, keep = write + to_write * c, keep + to_keep * c
    write = activate(p, GATE, write)
    keep = 1 - write if p["input_forget"] else activate(p, GATE, keep)
    c = keep * c + write * activate(p, CANDIDATE, candidate)
    h = activate(p, GATE, show + to_show * c if peepholes else show) * activate(p, OUTPUT, c)
    return h, [h, c]


@Cell
def gru(p: Weights, x: LoDTensor, state: State) -> tuple[LoDTensor, State]:
    (h,) = state
    gates, new = slice(2 * len(h)), slice(2 * len(h), None)
    x_reset, x_update, x_new = split(from_input(p, x), 3)
    if p["linear_before_reset"]:
        h_reset, h_update, h_new = split(from_state(p, h), 3)
        h_new = activate(p, GATE, x_reset + h_reset) * h_new
    else:
        h_reset, h_update = split(from_state(p, h, gates), 2)
        h_new = from_state(p, activate(p, GATE, x_reset + h_reset) * h, new)
    candidate = activate(p, CANDIDATE, x_new + h_new)
    h = candidate + activate(p, GATE, x_update + h_update) * (h - candidate)
    return h, [h]
