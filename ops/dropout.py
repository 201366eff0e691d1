"""Dropout, which happens only when it is given a random generator."""

import numpy as np

from lodtensor.core.tensor import LoDTensor, TensorLike
from lodtensor.jit.arrays import Array
from lodtensor.ops.draws import DrawOp, Generator, as_generator
from lodtensor.ops.elementwise import where
from lodtensor.ops.values import as_floats


class BernoulliOp(DrawOp):
    """True with probability `rate`."""

    rate: float

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], device: str) -> Array:
        if device == "cuda":
            from lodtensor.jit.cuda import draws

            return draws.bernoulli(rng, self.rate, shape)
        return np.asarray(rng.random(shape, np.float32) < self.rate)


def bernoulli(like: LoDTensor, rate: float, rng: Generator) -> LoDTensor:
    """Booleans with the shape and LoD of `like`, each True with probability `rate`."""
    return BernoulliOp(require_rate(rate))(as_generator(rng), like)


def require_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise ValueError(f"A dropout rate must be from 0 to 1, not {rate}.")
    return float(rate)


def dropout(x: TensorLike, rate: float = 0.5, rng: Generator | None = None) -> LoDTensor:
    """Zero each element with probability `rate`, and scale the others up to keep the mean.

    Without `rng`, a NumPy Generator, nothing is dropped.
    """
    (x,) = as_floats(x)
    if require_rate(rate) == 0 or rng is None:
        return x
    return where(bernoulli(x, rate, rng), 0.0, x * (1 / (1 - rate) if rate < 1 else 0.0))
