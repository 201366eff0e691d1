"""ONNX's activations, which are both nodes and options of the recurrent nodes."""

from collections.abc import Callable
from typing import NamedTuple

from lodtensor.core.tensor import LoDTensor
from lodtensor.ops.elementwise import clip, expm1, minimum, relu, sigmoid, softplus, tanh, where


class Activation(NamedTuple):
    function: Callable[..., LoDTensor]
    defaults: tuple[float | None, ...] = ()  # of alpha and beta, as far as it takes them


def _elu(x: LoDTensor, alpha: LoDTensor | float) -> LoDTensor:
    # The branch that is not taken must stay finite, or its gradient would be NaN.
    return where(x >= 0, x, alpha * expm1(minimum(x, 0.0)))


ACTIVATIONS = {
    "Affine": Activation(lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "Elu": Activation(_elu, (1.0,)),
    "HardSigmoid": Activation(lambda x, alpha, beta: clip(alpha * x + beta, 0.0, 1.0), (0.2, 0.5)),
    "LeakyRelu": Activation(lambda x, alpha: where(x >= 0, x, alpha * x), (0.01,)),
    "Relu": Activation(lambda x: relu(x) if x.dtype.kind == "f" else clip(x, 0)),
    "ScaledTanh": Activation(lambda x, alpha, beta: alpha * tanh(beta * x), (None, None)),
    "Sigmoid": Activation(sigmoid),
    "Softplus": Activation(softplus),
    "Softsign": Activation(lambda x: x / (1 + abs(x))),
    "Tanh": Activation(tanh),
    "ThresholdedRelu": Activation(lambda x, alpha: where(x <= alpha, 0.0, x), (1.0,)),
}
