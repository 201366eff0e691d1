"""Random values, drawn anew for each row."""

import copy
import dataclasses

import numpy as np

from lodtensor.core.op import Op
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Opaque, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import user_line
from lodtensor.ops import reduce
from lodtensor.ops.cumulative import cumsum
from lodtensor.ops.elementwise import exp, where
from lodtensor.ops.rowwise import row_axis
from lodtensor.ops.shape import last_sizes
from lodtensor.ops.values import as_floats, float_type, stop_gradient

Generator = np.random.Generator | LoDTensor  # a trace hands a tensor in place of a generator


class DrawOp(Op):
    """For each row of `like`, a random array of `row_shape`, which by default is that of `like`."""

    dtype: str = dataclasses.field(default="bool", kw_only=True)
    row_shape: tuple[int, ...] | None = dataclasses.field(default=None, kw_only=True)

    is_random = True

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], device: str) -> Array:
        raise NotImplementedError

    def infer(self, rng: LoDTensor, like: LoDTensor) -> Spec:
        if self.row_shape is None:
            return like.spec._replace(dtype=np.dtype(self.dtype))
        return Spec((like.shape[0], *self.row_shape), np.dtype(self.dtype))

    def forward(self, rng: Opaque, like: LoDTensor) -> LoDTensor:
        shape = like.data.shape if self.row_shape is None else (len(like), *self.row_shape)
        values = self.draw(rng.value, shape, like.device)
        return wrap(values, like.lod if self.row_shape is None else ())

    def reads(self, index: int) -> bool:
        return False

    def in_step(self, step: Stepping, rng: LoDTensor, like: LoDTensor) -> LoDTensor:
        if like.levels or self.row_shape is not None:
            return step.wrap(self(rng, step.batch(like)))
        # Tied to the step's input and not to its state, all steps' draws can be made at once.
        op = copy.copy(self)
        op.row_shape = tuple(map(int, last_sizes(like, like.ndim)))
        return step.wrap(op(rng, step.anchor))


class NormalOp(DrawOp):
    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], device: str) -> Array:
        return arrays.to_device(rng.standard_normal(shape, np.dtype(self.dtype)), device)


class UniformOp(DrawOp):
    def draw(self, rng: np.random.Generator, shape: tuple[int, ...], device: str) -> Array:
        return arrays.to_device(rng.random(shape, np.dtype(self.dtype)), device)


def as_generator(rng: Generator) -> LoDTensor:
    if isinstance(rng, np.random.Generator):
        return Opaque(rng)
    if not (isinstance(rng, LoDTensor) and rng.spec == Opaque.SPEC):
        raise TypeError(
            f"{user_line()}: rng must be a NumPy Generator, but is {rng!r}. A seed would repeat "
            "one draw on every call; make np.random.default_rng(seed) once and pass that."
        )
    return rng


def _drawn(kind: type[DrawOp], rng: Generator, like: TensorLike) -> LoDTensor:
    rng = as_generator(rng)
    if isinstance(like, tuple | int):
        raise TypeError(
            f"{user_line()}: like is {like}, but must be a tensor, whose shape the draw takes. In "
            "a step, pass one of its own values."
        )
    like = as_tensor(like)
    return kind(dtype=float_type(like.dtype).name)(rng, like)


def normal(rng: Generator, like: TensorLike) -> LoDTensor:
    """Standard normal values with the shape, dtype and LoD of `like`. A step draws for each row."""
    return _drawn(NormalOp, rng, like)


def uniform(rng: Generator, like: TensorLike) -> LoDTensor:
    """Like `normal`, with values spread evenly over [0, 1)."""
    return _drawn(UniformOp, rng, like)


def categorical(rng: Generator, logits: TensorLike, axis: int = -1) -> LoDTensor:
    """An index along the axis for each row, drawn with the probabilities `softmax(logits)`.

    >>> categorical(np.random.default_rng(0), [[0.0, -np.inf], [-np.inf, 3.0]]).data
    array([0, 1])
    """
    rng, logits = as_generator(rng), stop_gradient(*as_floats(logits))
    axis = row_axis(logits, axis, "categorical", "an axis of classes")
    shifted, peak = reduce.below_peak(logits, axis)
    weights = exp(shifted)
    # Rounding may raise the running sum even at a class of no weight.
    ends = where(weights > 0, cumsum(weights, axis), -1.0)
    point = uniform(rng, peak) * reduce.amax(ends, axis, keepdims=True)
    return reduce.argmax(ends >= point, axis)
