"""Layers and directions of one cell, with PyTorch's arguments, weight names and state shapes."""

from __future__ import annotations

import re
import typing
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.dispatch import Dispatcher
from lodtensor.core import tree
from lodtensor.core.forms import Tree
from lodtensor.core.parameter import Parameter
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.nn.cells import Weights
from lodtensor.nn.module import (
    Generator,
    Module,
    Seed,
    require_dtype,
    require_size,
    uniform,
    weights_of,
    with_width,
)
from lodtensor.nn.tallies import tallies_of, without_tallies
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.dropout import bernoulli, dropout, require_rate
from lodtensor.ops.elementwise import where
from lodtensor.ops.join import concat, stack
from lodtensor.ops.levels import drop_levels
from lodtensor.ops.recurrent.layout import Layout
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import cast, constant, float_type

State = TensorLike | tuple[TensorLike, ...] | None
Shapes = dict[str, tuple[int, ...]]


@Cell
def regularised(
    p: Weights, x: LoDTensor, state: list[LoDTensor], keep: LoDTensor | None = None
) -> tuple[LoDTensor, list[LoDTensor]]:
    """The step `p["cell"]` on a list of states, with zoneout and one dropout mask for all steps."""
    rate, rng = p["zoneout"], p["rng"]
    own = p if keep is None else p | {"keep": keep}
    new = tree.flatten(p["cell"].step(own, x, state if len(state) > 1 else state[0])[1])[0]
    for at, old in enumerate(state if rate else ()):
        if rng is None:
            new[at] = rate * old + (1 - rate) * new[at]
        else:
            new[at] = where(bernoulli(old, rate, rng), old, new[at])
    return new[0], new


def _through_layers(layer: RecurrentLayer, *arguments: Tree) -> tuple[LoDTensor, Tree]:
    return layer.through_layers(*arguments)


_dispatcher = Dispatcher(_through_layers)


class RecurrentLayer(Module):
    """The base of the recurrent layers. A subclass names its `cell` and its weights' shapes.

    `dropout` acts between layers, `recurrent_dropout` draws one mask for each sequence's recurrent
    products, and `zoneout` keeps old states at random. All draw only in a call given `rng=`.
    """

    cell: ClassVar[Cell]
    gates: ClassVar[int] = 1
    states: ClassVar[int] = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        recurrent_dropout: float = 0.0,
        zoneout: float = 0.0,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self.input_size = require_size("input_size", input_size)
        self.hidden_size = require_size("hidden_size", hidden_size)
        self.num_layers = require_size("num_layers", num_layers)
        self.bias, self.batch_first = bool(bias), bool(batch_first)
        self.dropout, self.bidirectional = require_rate(dropout), bool(bidirectional)
        self.recurrent_dropout, self.zoneout = (
            require_rate(recurrent_dropout),
            require_rate(zoneout),
        )
        rng, dtype = np.random.default_rng(rng), require_dtype(dtype)
        for layer, suffixes in enumerate(self.suffixes()):
            shapes = self.shapes(self.state_sizes[0] * len(suffixes) if layer else input_size)
            for suffix, name in ((suffix, name) for suffix in suffixes for name in shapes):
                if name.startswith("gain"):
                    setattr(self, name + suffix, Parameter(np.ones(shapes[name], dtype)))
                elif bias or not name.startswith("bias"):
                    setattr(self, name + suffix, uniform(rng, shapes[name], hidden_size, dtype))

    def shapes(self, input_size: int) -> Shapes:
        """The weights of one direction of one layer."""
        rows = self.gates * self.hidden_size
        weights = {"weight_ih": (rows, input_size), "weight_hh": (rows, self.state_sizes[0])}
        return weights | {"bias_ih": (rows,), "bias_hh": (rows,)}

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (self.hidden_size,) * self.states

    @property
    def options(self) -> Weights:
        """What the cell reads besides its weights."""
        return {"cell": type(self).cell}

    @property
    def dtype(self) -> np.dtype:
        first: LoDTensor = vars(self)["weight_ih_l0"]
        return first.dtype

    def suffixes(self) -> list[list[str]]:
        directions = ["", "_reverse"][: 1 + self.bidirectional]
        return [[f"_l{layer}{each}" for each in directions] for layer in range(self.num_layers)]

    def weights(self, suffix: str, rng: Generator = None) -> Weights:
        """The `p` of one direction of one layer."""
        named = vars(self).copy().items()  # another thread may add one
        own = {name.removesuffix(suffix): v for name, v in named if name.endswith(suffix)}
        return own | self.options | {"zoneout": self.zoneout, "rng": rng if self.zoneout else None}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tree], **options: Tree) -> Self:
        """A layer with these weights, from which its sizes and dtype are inferred."""
        arrays = {name: weights_of(value) for name, value in state.items()}
        first = arrays.get("weight_ih_l0")
        if first is None or first.ndim != 2 or len(first) % cls.gates:
            found = f"has shape {first.shape}" if first is not None else "is missing"
            raise ValueError(
                f"{cls.__name__}: weight_ih_l0 {found}, but must be ({cls.gates} * hidden_size, "
                f"input_size). The state dict has {list(arrays)[:8]}; strip any prefix."
            )
        layers = {match[1] for name in arrays if (match := re.search(r"_l(\d+)(_reverse)?$", name))}
        inferred: dict[str, Tree] = {
            "num_layers": len(layers),
            "bias": any(name.startswith("bias") for name in arrays),
            "bidirectional": any(name.endswith("_reverse") for name in arrays),
            "dtype": float_type(*(each.dtype for each in arrays.values())),
            **({"proj_size": len(arrays["weight_hr_l0"])} if "weight_hr_l0" in arrays else {}),
        }
        layer = cls(first.shape[1], len(first) // cls.gates, **inferred | options)
        layer.load_state_dict(arrays)
        return layer

    @classmethod
    def from_onnx(cls, model: object, node: str | int | None = None) -> Self:
        """A recurrent node of a path or `ModelProto`; `node` is its name or position if needed."""
        # The one import from a layer above. It is late, since it needs the onnx package.
        from lodtensor.interop.onnx import layer_from_onnx

        return typing.cast(Self, layer_from_onnx(cls, model, node))

    def __call__(
        self, x: TensorLike, state: State = None, *, rng: Generator = None
    ) -> tuple[LoDTensor, Tree]:
        """The output of the last layer, cut like x, and the last state of every layer.

        x is ragged, or dense (T, B, D). A state is (layers * directions, B, H), and zero at first.
        """
        return self.run(x, state, rng, "batch_major" if self.batch_first else "time_major")

    def step(
        self, x: TensorLike, state: State = None, *, rng: Generator = None
    ) -> tuple[LoDTensor, Tree]:
        """One step of each of B streams: x is (B, D), and the state is as in a call."""
        if self.bidirectional:
            raise ValueError("A bidirectional layer needs whole sequences, so it cannot step.")
        return self.run(x, state, rng, "step")

    def explain(self) -> str:
        """The first layer's step net, and how it is fused."""
        x, init = np.zeros((1, 1, self.input_size), self.dtype), self.zeros()
        return regularised.explain(self.weights("_l0"), x, init=init)

    def zeros(self) -> list[LoDTensor]:
        return [constant(0, self.dtype, (size,)) for size in self.state_sizes]

    def run(
        self, x: TensorLike, state: State, rng: Generator, dense: str
    ) -> tuple[LoDTensor, Tree]:
        if type(x) is not np.ndarray and not (x := as_tensor(x)).row_shape:
            x = with_width(x, self.input_size)
        kind: type = type(self)
        layer = without_tallies(self, tallies) if (tallies := tallies_of(kind)) else self
        result: tuple[LoDTensor, Tree] = _dispatcher(_through_layers, layer, x, state, rng, dense)
        return result

    def through_layers(
        self, x: TensorLike, state: State, rng: Generator, dense: str
    ) -> tuple[LoDTensor, Tree]:
        """What a call computes. This is traced."""
        x = self.checked_input(x, dense)
        boots = self.checked_state(state, x, dense)
        finals: list[list[LoDTensor]] = []
        for layer, suffixes in enumerate(self.suffixes()):
            x, outputs = dropout(x, self.dropout, rng) if layer else x, []
            for direction, suffix in enumerate(suffixes):
                start = boots and [boot[len(finals)] for boot in boots]
                given: dict[str, object] = {
                    "init": self.zeros(),
                    "context": self.recurrent_mask(x, dense, rng),
                }
                if dense != "step":
                    given |= {"reverse": direction == 1, "batch_first": dense == "batch_major"}
                run: Tree = regularised.step if dense == "step" else regularised
                y, last = run(self.weights(suffix, rng), x, start, **given)
                outputs.append(y)
                finals.append(last)
            x = concat(outputs)
        last = tuple(map(stack, zip(*finals, strict=True)))
        return x, last if self.states > 1 else last[0]

    def recurrent_mask(self, x: LoDTensor, dense: str, rng: Generator) -> LoDTensor | None:
        if rng is None or not self.recurrent_dropout:
            return None
        if dense == "step" or isinstance(x, PerSequence):
            raise ValueError(
                "recurrent_dropout keeps one mask for a whole sequence; call the layer."
            )
        if x.levels:
            each = drop_levels(x, x.levels - 1)
        else:
            each = x if dense == "batch_major" else transpose(x, (1, 0, 2))
        ones = RepeatOp()(constant(1, self.dtype, self.state_sizes[:1]), each)
        return dropout(ones, self.recurrent_dropout, rng)

    def checked_input(self, x: TensorLike, dense: str) -> LoDTensor:
        x, who = cast(x, self.dtype), type(self).__name__
        axes = (2 if dense == "step" else 3) - isinstance(x, PerSequence)
        if dense == "step" and (x.levels or x.ndim != axes):
            raise ValueError(f"{who}.step needs a dense (B, D) input, but got shape {x.shape}.")
        if (len(x.row_shape) != 1) if x.levels else (x.ndim != axes):
            raise ValueError(
                f"{who} needs a ragged (B, None, D) or dense 3-D input, but got shape {x.shape}. "
                "For one sequence use LoDTensor.from_sequences([x]), and for one step use .step."
            )
        if not agree(x.shape[-1], self.input_size):
            raise ValueError(
                f"{who}: the input has width {x.shape[-1]}, but input_size is {self.input_size}."
            )
        return x

    def checked_state(self, state: Tree, x: LoDTensor, dense: str) -> list[LoDTensor] | None:
        if state is None:
            return None
        who, is_tuple = type(self).__name__, isinstance(state, tuple | list)
        if is_tuple != (self.states > 1) or (is_tuple and len(state) != self.states):
            expected = f"a tuple of {self.states} arrays" if self.states > 1 else "one array"
            raise ValueError(f"{who}: the state must be {expected}, as a call returns it.")
        boots = [cast(each, self.dtype) for each in (state if is_tuple else [state])]
        batch = () if isinstance(x, PerSequence) else (Layout.of(x, dense).batch(x),)
        for boot, size in zip(boots, self.state_sizes, strict=True):
            shape = self.num_layers * (1 + self.bidirectional), *batch, size
            if boot.levels or not shapes_agree(boot.shape, shape):
                raise ValueError(
                    f"{who}: the state has shape {boot.shape}, but must be (layers * directions, "
                    f"batch size, width) = {shape}."
                )
        return boots
