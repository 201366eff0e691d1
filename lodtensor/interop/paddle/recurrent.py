"""Paddle's LSTMs and GRUs: its gate orders, packed weights and free choice of activations."""

from collections.abc import Sequence

from lodtensor.compiler.attention import OPTIONAL, AttentionLSTMOp
from lodtensor.compiler.cell import Cell
from lodtensor.core.forms import Tree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.paddle.layout import matrix_dims, require_dims
from lodtensor.interop.paddle.vocabulary import translates
from lodtensor.jit.sizes import Dim
from lodtensor.nn.cells import Pair, Weights
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.elementwise import activation, clip
from lodtensor.ops.join import split
from lodtensor.ops.sequence.checks import require_ragged
from lodtensor.ops.values import as_floats, constant, float_type, zeros_like


def _clipped(x: LoDTensor, limit: float) -> LoDTensor:
    return clip(x, -limit, limit) if limit > 0 else x


@Cell
def lstm_cell(p: Weights, x: LoDTensor, state: Pair) -> tuple[Pair, Pair]:
    """x is already projected. The bias may end with the three peepholes."""
    h, c = state
    gate, propose, show = map(activation, p["activations"])
    bias, size = p["bias"][0], len(c)
    candidate, write, keep, output = split(x + bias[: 4 * size] + h @ p["weight"], 4)
    peepholes = split(bias[4 * size :], 3) if len(bias) > 4 * size else None
    if peepholes:
        write, keep = write + peepholes[0] * c, keep + peepholes[1] * c
    c = _clipped(gate(keep) * c + gate(write) * propose(candidate), p.get("cell_clip", 0))
    h = gate(output + peepholes[2] * c if peepholes else output) * show(c)
    if "projection" in p:
        h = _clipped(activation(p["proj_activation"])(h @ p["projection"]), p["proj_clip"])
    return (h, c), (h, c)


@Cell
def gru_cell(p: Weights, x: LoDTensor, h: LoDTensor) -> Pair:
    """x is already projected. The weight is two matrices end to end, whatever its shape says."""
    gate, propose = map(activation, p["activations"])
    size = len(h)
    for_gates, for_new = split(p["weight"].reshape(-1), [2 * size * size, size * size])
    x_gates, x_new = split(x if p["bias"] is None else x + p["bias"][0], [2 * size, size])
    update, reset = map(gate, split(x_gates + h @ for_gates.reshape(size, -1), 2))
    new = propose(x_new + (reset * h) @ for_new.reshape(size, -1))
    h = new + update * (h - new) if p["origin_mode"] else h + update * (new - h)
    return h, h


def _check_gates(x: LoDTensor, weight: LoDTensor, height: Dim, width: Dim) -> None:
    require_dims("the recurrent weight", weight, (height, width), "the gates need")
    require_ragged(x, "the recurrence", "its input")
    require_dims("the projected input", x, (None, width), "the recurrent weight needs")


def _start(
    x: LoDTensor, given: Sequence[LoDTensor | None], sizes: Sequence[Dim]
) -> tuple[str, list[LoDTensor]]:
    """A cell's `init` or `state`, from H0 and C0. An absent one is zero."""
    zeros = [constant(0, float_type(x.dtype), (size,)) for size in sizes]
    for slot, each, size in zip(("H0", "C0"), given, sizes, strict=False):
        if each is not None:
            require_dims(slot, each, (None, size), "the weights need")
    present = next((each.rows() for each in given if each is not None), None)
    if present is None:
        return "init", zeros
    pairs = zip(given, zeros, strict=True)
    return "state", [RepeatOp()(zero, present) if own is None else own for own, zero in pairs]


def _run_lstm(
    p: Weights, x: LoDTensor, given: Sequence[LoDTensor | None], peepholes: bool, reverse: bool
) -> list[LoDTensor]:
    fed_back = size = matrix_dims("the recurrent weight", p["weight"])[0]
    if "projection" in p:
        size, fed_back = matrix_dims("ProjWeight", p["projection"])
    _check_gates(x, p["weight"], fed_back, 4 * size)
    blocks = 7 if peepholes else 4
    require_dims("Bias", p["bias"], (1, blocks * size), f"use_peepholes={peepholes} needs")
    kind, start = _start(x, given, (fed_back, size))
    options: dict[str, Tree] = {kind: tuple(start), "reverse": reverse}
    return list(lstm_cell(p, x, **options)[0])


@translates("lstm", "Hidden", "Cell")
def lstm(
    Input: LoDTensor,
    Weight: LoDTensor,
    Bias: LoDTensor,
    H0: LoDTensor | None = None,
    C0: LoDTensor | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    cell_activation: str = "tanh",
) -> list[LoDTensor]:
    activations = gate_activation, candidate_activation, cell_activation
    p = {"weight": Weight, "bias": Bias, "activations": activations}
    return _run_lstm(p, Input, (H0, C0), use_peepholes, is_reverse)


@translates("lstmp", "Projection", "Cell")
def lstmp(
    Input: LoDTensor,
    Weight: LoDTensor,
    ProjWeight: LoDTensor,
    Bias: LoDTensor,
    H0: LoDTensor | None = None,
    C0: LoDTensor | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    cell_activation: str = "tanh",
    proj_activation: str = "tanh",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
) -> list[LoDTensor]:
    activations = gate_activation, candidate_activation, cell_activation
    p = {"weight": Weight, "bias": Bias, "activations": activations, "cell_clip": cell_clip}
    p |= {"projection": ProjWeight, "proj_activation": proj_activation, "proj_clip": proj_clip}
    return _run_lstm(p, Input, (H0, C0), use_peepholes, is_reverse)


@translates("fusion_lstm", "Hidden", "Cell")
def fusion_lstm(
    X: LoDTensor,
    WeightX: LoDTensor,
    WeightH: LoDTensor,
    Bias: LoDTensor,
    H0: LoDTensor | None = None,
    C0: LoDTensor | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    cell_activation: str = "tanh",
) -> list[LoDTensor]:
    return lstm(
        *(X @ WeightX, WeightH, Bias, H0, C0),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        candidate_activation=candidate_activation,
        cell_activation=cell_activation,
    )


@translates("gru", "Hidden")
def gru(
    Input: LoDTensor,
    Weight: LoDTensor,
    Bias: LoDTensor | None = None,
    H0: LoDTensor | None = None,
    *,
    origin_mode: bool = False,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    activation: str = "tanh",
) -> LoDTensor:
    size = matrix_dims("the recurrent weight", Weight)[0]
    _check_gates(Input, Weight, size, 3 * size)
    if Bias is not None:
        require_dims("Bias", Bias, (1, 3 * size), "the recurrent weight needs")
    activations = gate_activation, activation
    p = {"weight": Weight, "bias": Bias, "activations": activations, "origin_mode": origin_mode}
    kind, (start,) = _start(Input, [H0], [size])
    options: dict[str, Tree] = {kind: start, "reverse": is_reverse}
    hidden: LoDTensor = gru_cell(p, Input, **options)[0]
    return hidden


@translates("fusion_gru", "Hidden")
def fusion_gru(
    X: LoDTensor,
    WeightX: LoDTensor,
    WeightH: LoDTensor,
    Bias: LoDTensor | None = None,
    H0: LoDTensor | None = None,
    *,
    origin_mode: bool = False,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    activation: str = "tanh",
) -> LoDTensor:
    return gru(
        *(X @ WeightX, WeightH, Bias, H0),
        origin_mode=origin_mode,
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        activation=activation,
    )


@translates("attention_lstm", "Hidden", "Cell")
def attention_lstm(
    X: LoDTensor,
    C0: LoDTensor,
    AttentionWeight: LoDTensor,
    LSTMWeight: LoDTensor,
    LSTMBias: LoDTensor,
    H0: LoDTensor | None = None,
    AttentionBias: LoDTensor | None = None,
    AttentionScalar: LoDTensor | None = None,
    AttentionScalarBias: LoDTensor | None = None,
    *,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    cell_activation: str = "tanh",
) -> list[LoDTensor]:
    slots = zip(OPTIONAL, (AttentionBias, AttentionScalar, AttentionScalarBias), strict=True)
    optional = {name: value for name, value in slots if value is not None}
    op = AttentionLSTMOp(tuple(optional), gate_activation, cell_activation, candidate_activation)
    start = (zeros_like(C0) if H0 is None else H0).rows(), C0.rows()
    return op(*as_floats(X, *start, AttentionWeight, LSTMWeight, LSTMBias, *optional.values()))[:2]
