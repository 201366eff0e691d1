"""Optimizers. They compute what PyTorch's of the same names do."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from lodtensor.core import devices, tree
from lodtensor.core.forms import Tree
from lodtensor.core.gradients import source_of
from lodtensor.core.parameter import Parameter
from lodtensor.core.sparse import SparseRows
from lodtensor.core.tensor import LoDTensor, as_tensor
from lodtensor.jit import arrays, updates
from lodtensor.jit.arrays import Array
from lodtensor.jit.interrupts import uninterrupted
from lodtensor.jit.kernel import CHUNK, Kernel
from lodtensor.nn.buckets import Bucket, Trained
from lodtensor.nn.module import Module, chosen_leaves, named_leaves
from lodtensor.nn.roster import Roster

Rate = float | Callable[[int], float]


def _require(name: str, value: float, below: float = math.inf) -> float:
    if not 0 <= value < below:
        raise ValueError(f"{name} must be at least 0 and below {below}, not {value}.")
    return float(value)


class Optimizer(Module):
    """Updates the parameters of `model`, which is any tree, from a gradient that mirrors it.

    `lr` is a number, or a function of the number of steps taken. `clip_norm` limits the norm of the
    whole gradient. `frozen` is a tree of parameters or modules to leave alone. With a sparse
    gradient, only its rows and their moments change. Layers that join the model are trained too.
    """

    __slots__ = ("_count", "_roster", "_stray")
    _count: int  # which update of its weights `update` is making, from 1
    _roster: Roster
    _stray: dict[str, tuple[int | None, weakref.ref[LoDTensor]]]  # see `_require_progress`

    def __init__(
        self, model: Tree, lr: Rate, clip_norm: float | None, frozen: Tree, moments: int
    ) -> None:
        self.model, self.lr = model, lr if callable(lr) else _require("lr", lr)
        self.clip_norm = None if clip_norm is None else _require("clip_norm", clip_norm)
        self.steps = np.zeros((), np.int64)
        self.frozen = frozen
        # By the first name of each trained parameter: its moments, and how often it was updated.
        self.moments: dict[str, list[Array]] = {}
        self.counts: dict[str, Array] = {}
        self._roster = Roster(self, *tree.flatten(model), None, moments)

    @property
    def frozen(self) -> tuple[str, ...]:
        """The names of what is left alone. Set it to such names, or to parameters and modules."""
        names: tuple[str, ...] = vars(self)["frozen"]
        return names

    @frozen.setter
    def frozen(self, parts: object) -> None:
        named = named_leaves(*tree.flatten(self.model), type(self).__name__)
        skipped = chosen_leaves(named, parts)
        vars(self)["frozen"] = tuple(name for name, leaf in named.items() if id(leaf) in skipped)

    def _tensors(self) -> dict[str, Tree]:
        own = {name: value for name, value in vars(self).items() if name not in ("model", "lr")}
        return named_leaves(*tree.flatten(own), type(self).__name__)

    def load_state_dict(self, state: Mapping[str, Tree]) -> None:
        """Copy values into the moments and the counts. A missing count is that of the steps."""
        counts = {f"counts.{name}": state["steps"] for name in self.counts if "steps" in state}
        super().load_state_dict(counts | dict(state))

    def update(
        self, weights: Array, gradient: Array, scale: float, lr: float, *moments: Array
    ) -> Array:
        """New weights for `scale` times the gradient. The moments change in place."""
        raise NotImplementedError

    def step(self, gradients: Tree) -> None:
        """Update every parameter once. If a gradient does not fit, nothing changes."""
        leaves, structure = tree.flatten(self.model)
        given = tree.leaves_like(structure, gradients, "The gradient")
        roster = getattr(self, "_roster", None)
        if roster is None or not roster.holds(self, leaves, structure):
            with uninterrupted():
                roster = self._roster = Roster(self, leaves, structure, roster)
        found = [self._checked(each, given) for each in roster.trained]
        lr = _require("lr", self.lr(int(self.steps)) if callable(self.lr) else self.lr)
        with uninterrupted():
            # Another `update` may look at the shape or the norm of each parameter.
            buckets = roster.buckets(self, found, type(self).update.__module__ == __name__)
            values = [
                each.joined([_values(found[at]) for at in each.positions]) for each in buckets
            ]
            scale = 1.0
            if self.clip_norm is not None:
                flat = (each.reshape(-1) for each in values)
                norm = math.sqrt(float(sum(np.einsum("i,i", g, g, dtype=np.float64) for g in flat)))
                scale = min(self.clip_norm / (norm + 1e-6), 1.0)
            self.steps += 1
            for bucket, own in zip(buckets, values, strict=True):
                self._update_bucket(bucket, found[bucket.positions[0]], own, scale, lr)

    def _update_bucket(
        self, bucket: Bucket, first: LoDTensor | None, values: Array, scale: float, lr: float
    ) -> None:
        bucket.counts += 1
        self._count = bucket.counts.item(0)
        if not isinstance(first, SparseRows):
            return bucket.adopt(self.update(bucket.weights(), values, scale, lr, *bucket.moments))
        ids = first.ids
        own = [moment[ids] for moment in bucket.moments]
        rows = self.update(bucket.weights()[ids], values, scale, lr, *own)
        bucket.parameters[0].assign_rows(ids, rows)
        for moment, rows in zip(bucket.moments, own, strict=True):
            moment[ids] = rows

    def _checked(self, trained: Trained, given: list[Tree]) -> LoDTensor | None:
        """The gradient of one parameter, with each row once."""
        parameter, name, places, moments, _ = trained
        for at in places:
            if (gradient := given[at]) is not None:
                break
        else:
            return None
        gradient = as_tensor(gradient)
        is_misfit = gradient.outline != parameter.outline and gradient.shape != parameter.shape
        if is_misfit or gradient is parameter:
            raise ValueError(
                f"The gradient of {name} must be another tensor of shape {parameter.shape}, "
                f"but is {'that parameter' if gradient is parameter else gradient.spec}."
            )
        if (source := source_of(gradient)) is not parameter and source is not None:
            self._require_progress(name, gradient, source)
        if arrays.gpu_in_use:
            gradient = gradient.to(parameter.device) if devices.is_constant(gradient) else gradient
            state = [("the optimizer's state", arrays.device_of(each)) for each in moments]
            for what, device in [("the gradient", gradient.device), *state]:
                if device != parameter.device:
                    raise devices.mixed("step", what, device, f"the parameter {name}")
        return gradient.merged() if isinstance(gradient, SparseRows) else gradient

    def _require_progress(self, name: str, gradient: LoDTensor, source: Parameter) -> None:
        """A replica's gradient will do, but only if somebody keeps that replica up to date."""
        last = self._stray = getattr(self, "_stray", {})
        version, earlier = last.get(name, (None, weakref.ref(gradient)))
        is_stuck = source.version == version and earlier() is not gradient
        if is_stuck or source.version == source.loaded_at:
            raise ValueError(
                f"The gradient of {name} was taken for another model than the one that this "
                "optimizer trains, so its loss would never change. After loading or copying a "
                "model, set optimizer.model = model, or make or load the optimizer with that one."
            )
        last[name] = source.version, weakref.ref(gradient)


def _values(gradient: Tree) -> Array:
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
        model: Tree,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        clip_norm: float | None = None,
        frozen: Tree = (),
    ) -> None:
        self.momentum, self.nesterov = _require("momentum", momentum), nesterov
        self.weight_decay = _require("weight_decay", weight_decay)
        super().__init__(model, lr, clip_norm, frozen, moments=1 if momentum else 0)

    def step(self, gradients: Tree) -> None:
        """Update every parameter once. If a gradient does not fit, nothing changes."""
        if self.momentum and not any(self.moments.values()):
            raise ValueError(
                f"SGD: momentum is {self.momentum}, but this optimizer was made with none, so it "
                "keeps no velocity. Make a new one."
            )
        super().step(gradients)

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
        model: Tree,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        *,
        clip_norm: float | None = None,
        frozen: Tree = (),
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
        (first, second), steps, decay = self.betas, self._count, self.weight_decay
        decays = (0, lr * decay) if self.decouples_decay else (decay, 0)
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
