"""Dropout, which happens only when it is given a random generator."""

from typing import Any

import numpy as np

from lodtensor.core.op import Op
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Opaque, Spec, wrap
from lodtensor.ops.elementwise import where
from lodtensor.ops.shape import last_sizes
from lodtensor.ops.values import as_floats


class BernoulliOp(Op):
    """For each row of `like`, an array of `row_shape` that is True with probability `rate`."""

    rate: float
    row_shape: tuple[int, ...] | None = None  # by default, that of `like`

    is_random = True

    def infer(self, rng: LoDTensor, like: LoDTensor) -> Spec:
        if self.row_shape is None:
            return like.spec._replace(dtype=np.dtype(bool))
        return Spec((like.shape[0], *self.row_shape), np.dtype(bool))

    def forward(self, rng: Opaque, like: LoDTensor) -> LoDTensor:
        shape = like.data.shape if self.row_shape is None else (len(like), *self.row_shape)
        if like.device == "cuda":
            from lodtensor.jit.cuda import draws

            flags = draws.bernoulli(rng.value, self.rate, shape)
        else:
            flags = np.asarray(rng.value.random(shape, np.float32) < self.rate)
        return wrap(flags, like.lod if self.row_shape is None else ())

    def reads(self, index: int) -> bool:
        return False

    def in_step(self, step: Stepping, rng: LoDTensor, like: LoDTensor) -> Any:
        if like.levels or self.row_shape is not None:
            return step.wrap(self(rng, step.batch(like)))
        # Tied to the step's input and not to its state, all steps' draws can be made at once.
        return step.wrap(BernoulliOp(self.rate, last_sizes(like, like.ndim))(rng, step.anchor))


def bernoulli(like: LoDTensor, rate: float, rng: Any) -> LoDTensor:
    """Booleans with the shape and LoD of `like`, each True with probability `rate`."""
    if isinstance(rng, np.random.Generator):
        rng = Opaque(rng)
    if not (isinstance(rng, LoDTensor) and rng.spec == Opaque.SPEC):
        raise TypeError(
            f"rng must be a NumPy Generator, but is {rng!r}. A seed would repeat one mask on every "
            "call; make np.random.default_rng(seed) once and pass that."
        )
    return BernoulliOp(require_rate(rate))(rng, like)


def require_rate(rate: float) -> float:
    if not 0 <= rate <= 1:
        raise ValueError(f"A dropout rate must be from 0 to 1, not {rate}.")
    return float(rate)


def dropout(x: Any, rate: float = 0.5, rng: Any = None) -> LoDTensor:
    """Zero each element with probability `rate`, and scale the others up to keep the mean.

    Without `rng`, a NumPy Generator, nothing is dropped.
    """
    (x,) = as_floats(x)
    if require_rate(rate) == 0 or rng is None:
        return x
    return where(bernoulli(x, rate, rng), 0.0, x * (1 / (1 - rate) if rate < 1 else 0.0))
