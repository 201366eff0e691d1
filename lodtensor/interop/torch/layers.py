"""`torch.nn`'s recurrent layers, with only their forward pass replaced."""

from __future__ import annotations

import functools
import operator
from typing import ClassVar

import torch
from torch._C import _is_any_autocast_enabled as is_autocast
from torch.nn.utils.rnn import PackedSequence

from lodtensor import nn
from lodtensor.core import tree
from lodtensor.core.forms import Tree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.torch.autograd import Bridge, seeded_generator, weights_of
from lodtensor.interop.torch.modes import uncompiled
from lodtensor.nn.module import Generator

OPTIONS = (
    "input_size",
    "hidden_size",
    "num_layers",
    "bias",
    "batch_first",
    "dropout",
    "bidirectional",
)
FLOATS = torch.float32, torch.float64

Input = torch.Tensor | PackedSequence
State = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def _layer(
    structure: tree.Structure, weights: list[LoDTensor], given: Tree, rng: Generator
) -> Tree:
    return tree.unflatten(structure, weights)(*given, rng=rng)


@functools.lru_cache(maxsize=64)
def _bridge(owner: type[_DropIn], options: tuple[object, ...]) -> tuple[Bridge, list[str]]:
    """Our layer without its weights, and their names."""
    structure = tree.flatten(owner.kind(**dict(zip(owner.options, options, strict=True))))[1]
    return Bridge(functools.partial(_layer, structure)), tree.paths(structure)


class _DropIn(torch.nn.RNNBase):
    kind: ClassVar[type]
    options: ClassVar[tuple[str, ...]] = OPTIONS
    read_options: ClassVar[operator.attrgetter[tuple[object, ...]]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.read_options = operator.attrgetter(*cls.options)

    @uncompiled
    def forward(self, input: Input, hx: State | None = None) -> tuple[Tree, Tree]:
        """As in PyTorch: the last layer's outputs, and every layer's last state."""
        if isinstance(input, PackedSequence) or input.dim() == 3:
            return self.run_batch(input, hx)
        if input.dim() != 2:
            raise ValueError(
                f"{type(self).__name__}: the input has shape {tuple(input.shape)}, but must be a "
                "3-D batch or one 2-D sequence."
            )
        axis = 0 if self.batch_first else 1
        hx = tree.map_leaves(lambda each: each.unsqueeze(1), hx)
        y, hx = self.run_batch(input.unsqueeze(axis), hx)
        return y.squeeze(axis), tree.map_leaves(lambda each: each.squeeze(1), hx)

    def run_batch(self, x: Input, hx: State | None) -> tuple[Tree, Tree]:
        owner: type = type(self)
        bridge, names = _bridge(owner, self.read_options(self))
        weights = weights_of(self, names)
        if (dtype := weights[0].dtype) not in FLOATS:
            raise TypeError(f"The weights must be float32 or float64, not {dtype}. Use .float().")
        # Our layer casts what it is given, as PyTorch's does only under autocast.
        if (x if isinstance(x, torch.Tensor) else x.data).dtype is not dtype or is_autocast():
            if torch.is_autocast_enabled("cuda" if weights[0].is_cuda else "cpu"):
                x, hx = x.to(dtype), tree.map_leaves(lambda each: each.to(dtype), hx)
            self.check_as_pytorch(x, hx)
        rng = seeded_generator() if self.training and self.dropout and self.num_layers > 1 else None
        try:
            result: tuple[Tree, Tree] = bridge(weights, (x, hx), rng)
        except ValueError:
            self.check_as_pytorch(x, hx)
            raise
        return result

    def check_as_pytorch(self, x: Input, hx: Tree) -> None:
        """Raise the error that a caller of `torch.nn`'s layer would catch."""
        self._update_flat_weights()
        rows, batch_sizes = x[:2] if isinstance(x, PackedSequence) else (x, None)
        if hx is None:
            self.check_input(rows, batch_sizes)
        else:
            self.check_forward_args(rows, hx, batch_sizes)


class LSTM(_DropIn, torch.nn.LSTM):
    """`torch.nn.LSTM`, computed by lodtensor.

    >>> y, (h, c) = LSTM(8, 32, num_layers=2)(torch.ones(5, 3, 8))
    >>> y.shape, h.shape
    (torch.Size([5, 3, 32]), torch.Size([2, 3, 32]))
    """

    kind = nn.LSTM
    options = *OPTIONS, "proj_size"


class GRU(_DropIn, torch.nn.GRU):
    """`torch.nn.GRU`, computed by lodtensor."""

    kind = nn.GRU


class RNN(_DropIn, torch.nn.RNN):
    """`torch.nn.RNN`, computed by lodtensor."""

    kind = nn.RNN
    options = *OPTIONS, "nonlinearity"
