"""The translation of LSTM, GRU and RNN nodes. ONNX's gate orders and layouts end here."""

from __future__ import annotations

from typing import NamedTuple

from numpy.typing import DTypeLike

from lodtensor.compiler.cell import Cell
from lodtensor.core.graph import Variable
from lodtensor.core.shapes import shapes_agree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx import cells
from lodtensor.interop.onnx.activations import ACTIVATIONS
from lodtensor.interop.onnx.reading import Attribute, Node
from lodtensor.interop.onnx.shapes import count_up, sizes
from lodtensor.interop.onnx.table import translates
from lodtensor.jit.plan import Dims
from lodtensor.jit.sizes import settled
from lodtensor.nn.cells import Weights
from lodtensor.ops.broadcast import BroadcastOp
from lodtensor.ops.elementwise import where
from lodtensor.ops.join import concat, split, stack
from lodtensor.ops.sequence.pad import sequence_pad, sequence_unpad
from lodtensor.ops.sequence.rearrange import sequence_reverse
from lodtensor.ops.shape import ReshapeOp, swapaxes, transpose
from lodtensor.ops.values import ConstantOp, constant


class Kind(NamedTuple):
    cell: Cell
    gate_order: tuple[int, ...]  # where ONNX keeps each of PyTorch's gates
    activations: list[str]
    states: int = 1


KINDS = {
    "LSTM": Kind(cells.lstm, (0, 2, 3, 1), ["Sigmoid", "Tanh", "Tanh"], states=2),
    "GRU": Kind(cells.gru, (1, 0, 2), ["Sigmoid", "Tanh"]),
    "RNN": Kind(cells.rnn, (0,), ["Tanh"]),
}
PEEPHOLE_ORDER = 0, 2, 1
REVERSES = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
ACTIVATION_NAMES = {name.lower(): name for name in ACTIVATIONS}


class RecurrentAttributes:
    """The attributes of a recurrent node, checked."""

    def __init__(
        self,
        kind: str,
        activation_alpha: list[float] | None = None,
        activation_beta: list[float] | None = None,
        activations: list[str] | None = None,
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> None:
        if direction not in REVERSES:
            raise ValueError(f"direction is {direction!r}, but must be one of {list(REVERSES)}.")
        if layout not in (0, 1):
            raise ValueError(f"layout is {layout}, but must be 0 or 1.")
        if clip is not None and not clip > 0:
            raise ValueError(f"clip is {clip}, but must be positive.")
        self.kind, self.reverses, self.batch_first = KINDS[kind], REVERSES[direction], layout == 1
        self.clip, self.hidden_size = clip, hidden_size
        self.input_forget, self.linear_before_reset = bool(input_forget), bool(linear_before_reset)
        each, count = len(self.kind.activations), len(self.reverses)
        names = activations or self.kind.activations * count
        names = names[:count] if kind == "RNN" and len(names) == 2 else names  # its default has two
        if len(names) != each * count:
            raise ValueError(f"activations is {names}, but needs {each} for each direction.")
        found = _with_arguments(names, activation_alpha or [], activation_beta or [])
        self.activations = [found[at * each : (at + 1) * each] for at in range(count)]

    def weights(
        self, w: LoDTensor, r: LoDTensor, bias: LoDTensor | None, peepholes: LoDTensor | None
    ) -> list[dict[str, LoDTensor]]:
        """For each direction, the weights with PyTorch's names and gate order."""
        if (w.ndim, r.ndim) != (3, 3) or not all(r.shape + w.shape) or w.dtype.kind != "f":
            raise ValueError(f"W is {w.spec} and R is {r.spec}, but both must be real and 3-D.")
        size = int(sizes(r)[2]) if self.hidden_size is None else self.hidden_size
        count, order = len(self.reverses), self.kind.gate_order
        rows = len(order) * size
        _require("W", w, (count, rows, int(sizes(w)[2])), w)
        _require("R", r, (count, rows, size), w)
        _require("B", bias, (count, 2 * rows), w)
        _require("P", peepholes, (count, 3 * size), w)
        directions = []
        for at in range(count):
            own = {"weight_ih": w[at], "weight_hh": r[at]}
            if bias is not None:
                own["bias_ih"], own["bias_hh"] = split(bias[at], 2)
            own = {name: _reordered(each, order) for name, each in own.items()}
            if peepholes is not None:
                own["weight_ch"] = _reordered(peepholes[at], PEEPHOLE_ORDER)
            directions.append(own)
        return directions

    def options(self, direction: int, dtype: DTypeLike) -> Weights:
        """What the cell reads besides its weights."""
        options: Weights = {
            "input_forget": self.input_forget,
            "linear_before_reset": self.linear_before_reset,
            "activations": [
                (name, *(constant(each, dtype) for each in arguments))
                for name, *arguments in self.activations[direction]
            ],
        }
        if self.clip is not None:
            options["limits"] = constant(-self.clip, dtype), constant(self.clip, dtype)
        return options


def _with_arguments(
    names: list[str], alphas: list[float], betas: list[float]
) -> list[tuple[Attribute, ...]]:
    """Each name with its alpha and beta. Only an activation that takes one uses one up."""
    supplies, found = (iter(alphas), iter(betas)), []
    for given in names:
        if (name := ACTIVATION_NAMES.get(given.lower())) is None:
            raise ValueError(f"there is no activation {given!r}; choose from {list(ACTIVATIONS)}.")
        arguments = list(map(next, supplies, ACTIVATIONS[name].defaults))
        if None in arguments:
            raise ValueError(f"{name} needs activation_alpha and activation_beta.")
        found.append((name, *arguments))
    return found


def _reordered(x: LoDTensor, order: tuple[int, ...]) -> LoDTensor:
    gates = split(x, len(order), axis=0)
    return concat([gates[at] for at in order], axis=0)


def _require(name: str, x: LoDTensor | None, shape: Dims, like: LoDTensor) -> None:
    if x is not None and not (x.dtype == like.dtype and shapes_agree(x.shape, shape)):
        raise ValueError(f"{name} is {x.spec}, but must be {like.dtype} of shape {shape}.")


@translates(*KINDS)
def recurrent(
    x: LoDTensor,
    w: LoDTensor,
    r: LoDTensor,
    bias: LoDTensor | None = None,
    lengths: LoDTensor | None = None,
    h: LoDTensor | None = None,
    c: LoDTensor | None = None,
    peepholes: LoDTensor | None = None,
    *,
    node: Node,
    **attributes: Attribute,
) -> list[LoDTensor]:
    spec = RecurrentAttributes(node.kind, **attributes)
    directions, size = spec.weights(w, r, bias, peepholes), sizes(r)[2]
    if x.ndim != 3:
        raise ValueError(f"X has shape {x.shape}, but must be 3-D.")
    _require("X", x, (*sizes(x)[:2], sizes(w)[2]), w)
    state_axis = int(spec.batch_first)  # where states have their directions
    steps, batch = sizes(x)[state_axis], sizes(x)[1 - state_axis]
    starts = [h, c][: spec.kind.states]
    count = len(directions)
    state_shape = (batch, count, size) if spec.batch_first else (count, batch, size)
    for name, start in zip(("initial_h", "initial_c"), starts, strict=False):
        _require(name, start, state_shape, w)
    if lengths is not None:
        if lengths.dtype.kind != "i" or not shapes_agree(lengths.shape, (batch,)):
            raise ValueError(f"sequence_lens is {lengths.spec}, but must be {batch} integers.")
        x = sequence_unpad(x if spec.batch_first else transpose(x, (1, 0, 2)), lengths)

    outputs, finals = [], []
    for at, (weights, reverse) in enumerate(zip(directions, spec.reverses, strict=True)):
        own = (slice(None), at) if spec.batch_first else at
        state = [constant(0, w.dtype, (batch, size)) if s is None else s[own] for s in starts]
        p = weights | spec.options(at, w.dtype)
        y, state = spec.kind.cell(p, x, state, reverse=reverse, batch_first=spec.batch_first)
        outputs.append(y)
        finals.append([each.reshape(batch, size) for each in state])

    y = concat(outputs) if lengths is None else sequence_pad(concat(outputs), 0, steps)
    is_batch_major = spec.batch_first or lengths is not None
    y = y.reshape(*((batch, steps) if is_batch_major else (steps, batch)), count, size)
    if not spec.batch_first:
        y = transpose(y, (1, 2, 0, 3) if is_batch_major else (0, 2, 1, 3))
    return [y, *(stack(each, state_axis) for each in zip(*finals, strict=True))]


@translates("ReverseSequence")
def reverse_sequences(
    x: LoDTensor, lengths: LoDTensor, *, batch_axis: int = 1, time_axis: int = 0
) -> LoDTensor:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2:
        raise ValueError(f"{batch_axis=} and {time_axis=} must be the first axes of {x.shape}.")
    batch, steps = sizes(x)[batch_axis], sizes(x)[time_axis]
    if lengths.dtype.kind != "i" or not shapes_agree(lengths.shape, (batch,)):
        raise ValueError(f"sequence_lens is {lengths.spec}, but must be {batch} integers.")
    source = lengths
    while isinstance(source, Variable) and isinstance(source.op, BroadcastOp | ReshapeOp):
        source = source.operands[0]
    is_constant = isinstance(source, Variable) and isinstance(source.op, ConstantOp)
    if is_constant and settled(source.op.value) == steps:  # type: ignore[attr-defined]
        return x[:, ::-1] if time_axis else x[::-1]
    x = swapaxes(x, 0, batch_axis)
    y = sequence_pad(sequence_reverse(sequence_unpad(x, lengths)), 0, steps)
    is_inside = (count_up(steps) < lengths[:, None]).reshape(batch, steps, *[1] * (x.ndim - 2))
    return swapaxes(where(is_inside, y, x), 0, batch_axis)
