"""Optimizers. They compute what PyTorch's of the same names do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodtensor.core import devices, tree
from lodtensor.core.parameter import Parameter
from lodtensor.core.sparse import SparseRows
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.jit import arrays, updates
from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import CHUNK, Kernel
from lodtensor.nn.module import Module

Rate = float | Callable[[int], float]

_paths = functools.lru_cache(maxsize=16)(tree.paths)


def _require(name: str, value: float, below: float = math.inf) -> float:
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}.")
    return float(value)


class Optimizer(Module):
    """Updates the parameters of `model`, which is any tree, from a gradient that mirrors it.

    `lr` is a number, or a function of the number of steps taken. `clip_norm` limits the norm of the
    whole gradient. `frozen` is a tree of parameters or modules to leave alone. With a sparse
    gradient, only its rows and their moments change.
    """

    def __init__(
        self, model: Any, lr: Rate, clip_norm: float | None, frozen: Any, moments: int
    ) -> None:
        leaves, structure = tree.flatten(model)
        named = dict(zip(tree.paths(structure), leaves, strict=True))
        if len(named) != len(leaves):
            raise ValueError("Two tensors of the model have one dotted name. Rename a key.")
        skipped = set(map(id, tree.flatten(frozen)[0]))
        names = any(isinstance(part, str) for part in tree.fixed_parts(tree.flatten(frozen)[1]))
        if skipped - set(map(id, leaves)) or (names and not skipped):
            raise ValueError(
                f"frozen must hold parameters or modules of the model, not {frozen!r}."
            )
        self.model, self.lr = model, lr if callable(lr) else _require("lr", lr)
        self.clip_norm = None if clip_norm is None else _require("clip_norm", clip_norm)
        self.steps = np.zeros((), np.int64)
        self.moments: dict[str, list[Array]] = {}  # by the first name of each trained parameter
        for name, leaf in named.items():
            if id(leaf) in skipped or getattr(leaf, "dtype", self.steps.dtype).kind != "f":
                continue
            if not isinstance(leaf, Parameter):
                raise TypeError(
                    f"{name or 'The model'} is a plain array, which an optimizer cannot update. "
                    "Wrap it in lt.parameter, or list it in frozen=."
                )
            if leaf.dtype.char not in "fd":
                raise TypeError(
                    f"{name or 'The model'} is {leaf.dtype}, but an optimizer needs float32 or "
                    "float64. Convert it, or list it in frozen=."
                )
            skipped.add(id(leaf))
            self.moments[name] = [arrays.zeros(leaf.data, leaf.data.shape) for _ in range(moments)]
        if not self.moments:
            raise ValueError("The model has no parameters to train.")

    def _tensors(self) -> dict[str, Any]:
        own = super()._tensors().items()
        return {name: leaf for name, leaf in own if name.partition(".")[0] != "model"}

    def update(
        self, weights: Array, gradient: Array, scale: float, lr: float, *moments: Array
    ) -> Array:
        """New weights for `scale` times the gradient. The moments change in place."""
        raise NotImplementedError

    def step(self, gradients: Any) -> None:
        """Update every parameter once. If a gradient does not fit, nothing changes."""
        pairs = self._paired(gradients)
        lr = _require("lr", self.lr(int(self.steps))) if callable(self.lr) else self.lr
        scale = 1.0
        if self.clip_norm is not None:
            flat = (_values(gradient).reshape(-1) for _, gradient in pairs.values())
            norm = math.sqrt(float(sum(np.einsum("i,i", g, g, dtype=np.float64) for g in flat)))
            scale = min(self.clip_norm / (norm + 1e-6), 1.0)
        self.steps += 1
        for name, (parameter, gradient) in pairs.items():
            moments, values = (
                self.moments[name],
                _values(gradient).astype(parameter.dtype, copy=False),
            )
            if isinstance(gradient, SparseRows):
                ids = gradient.ids
                own = [moment[ids] for moment in moments]
                parameter.assign_rows(
                    ids, self.update(parameter.data[ids], values, scale, lr, *own)
                )
                for moment, rows in zip(moments, own, strict=True):
                    moment[ids] = rows
            else:
                parameter.adopt(self.update(parameter.data, values, scale, lr, *moments))

    def _paired(self, gradients: Any) -> dict[str, tuple[Parameter, LoDTensor]]:
        leaves, structure = tree.flatten(self.model)
        given = tree.leaves_like(structure, gradients, "The gradient")
        pairs, seen = {}, set()
        for name, parameter, gradient in zip(_paths(structure), leaves, given, strict=True):
            if name not in self.moments or gradient is None or id(parameter) in seen:
                continue
            seen.add(id(parameter))
            gradient = as_tensor(gradient)
            shapes = {gradient.shape, parameter.shape, *[each.shape for each in self.moments[name]]}
            if len(shapes) > 1 or gradient is parameter:
                raise ValueError(
                    f"The gradient of {name} must be another tensor of shape {parameter.shape}, "
                    f"but is {'that parameter' if gradient is parameter else gradient.spec}."
                )
            if arrays.gpu_in_use:
                gradient = self._beside(parameter, name, gradient)
            pairs[name] = (
                parameter,
                gradient.merged() if isinstance(gradient, SparseRows) else gradient,
            )
        return pairs

    def _beside(self, parameter: Parameter, name: str, gradient: LoDTensor) -> LoDTensor:
        gradient = gradient.to(parameter.device) if devices.is_constant(gradient) else gradient
        found = [("the optimizer's state", arrays.device_of(each)) for each in self.moments[name]]
        for what, device in [("the gradient", gradient.device), *found]:
            if device != parameter.device:
                raise devices.mixed("step", what, device, f"the parameter {name}")
        return gradient


def _values(gradient: LoDTensor) -> Array:
    return gradient.values if isinstance(gradient, SparseRows) else gradient.data


def _updated(
    kernel: Kernel, rates: list[float], weights: Array, gradient: Array, *moments: Array
) -> Array:
    out = arrays.owned_like(weights)
    flat = [each.reshape(-1) for each in (weights, gradient, out, *moments)]
    kernel(-(-out.size // CHUNK), np.array(rates, out.dtype), *flat)
    return out


class SGD(Optimizer):
    """Gradient descent, with optional momentum."""

    def __init__(
        self,
        model: Any,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        clip_norm: float | None = None,
        frozen: Any = (),
    ) -> None:
        self.momentum, self.nesterov = _require("momentum", momentum), nesterov
        self.weight_decay = _require("weight_decay", weight_decay)
        super().__init__(model, lr, clip_norm, frozen, moments=1 if momentum else 0)

    def update(
        self, weights: Array, gradient: Array, scale: float, lr: float, *moments: Array
    ) -> Array:
        rates = [scale, self.weight_decay, self.momentum if moments else 0, lr, bool(self.nesterov)]
        return _updated(updates.sgd, rates, weights, gradient, *moments or [weights])


class Adam(Optimizer):
    """Adam, with weight decay as a term of the gradient.

    >>> w = lt.parameter(np.zeros(2))
    >>> Adam(w, lr=0.1).step(np.array([3.0, -3.0]))
    >>> w.data.round(3)
    array([-0.1,  0.1])
    """

    decouples_decay = False

    def __init__(
        self,
        model: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        clip_norm: float | None = None,
        frozen: Any = (),
    ) -> None:
        self.betas = _require("betas[0]", betas[0], 1), _require("betas[1]", betas[1], 1)
        default = 0.01 if self.decouples_decay else 0.0
        self.weight_decay = _require(
            "weight_decay", default if weight_decay is None else weight_decay
        )
        self.eps = _require("eps", eps)
        super().__init__(model, lr, clip_norm, frozen, moments=2)

    def update(
        self, weights: Array, gradient: Array, scale: float, lr: float, *moments: Array
    ) -> Array:
        (first, second), steps, decay = self.betas, int(self.steps), self.weight_decay
        decays = (0, 1 - lr * decay) if self.decouples_decay else (decay, 1)
        rates = [scale, *decays, lr / (1 - first**steps), 1 - first, 1 - second]
        rates += [(1 - second**steps) ** -0.5, self.eps]
        return _updated(updates.adam, rates, weights, gradient, *moments)


class AdamW(Adam):
    """Adam with weight decay applied to the weights directly, by default 0.01."""

    decouples_decay = True


def cosine_schedule(lr: float, steps: int, warmup: int = 0) -> Callable[[int], float]:
    """A rate that rises linearly to `lr` over `warmup` steps, then falls to zero by `steps`."""
    return functools.partial(_cosine, lr, steps, warmup)


def _cosine(lr: float, steps: int, warmup: int, step: int) -> float:
    if step < warmup:
        return lr * (step + 1) / warmup
    return lr * (1 + math.cos(math.pi * min((step - warmup) / max(steps - warmup, 1), 1))) / 2
