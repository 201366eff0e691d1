"""`torch.nn`'s recurrent layers, with only their forward pass replaced."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import PackedSequence

from lodtensor import nn
from lodtensor.core import tree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.torch.autograd import apply, seeded_generator, uncompiled

OPTIONS = "input_size hidden_size num_layers bias batch_first dropout bidirectional"


@functools.lru_cache(maxsize=64)
def _outline(kind: type, **options: Any) -> tuple[tree.Structure, list[str]]:
    """Our layer without its weights, and their names."""
    structure = tree.flatten(kind(**options))[1]
    return structure, tree.paths(structure)


class _DropIn(torch.nn.RNNBase):
    kind: ClassVar[type]
    options: ClassVar[list[str]] = OPTIONS.split()

    @uncompiled
    def forward(self, input: torch.Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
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

    def run_batch(self, x: Any, hx: Any) -> tuple[Any, Any]:
        structure, names = _outline(self.kind, **{n: getattr(self, n) for n in self.options})
        self._update_flat_weights()
        named: dict[str, Any] = dict(zip(self._flat_weights_names, self._flat_weights, strict=True))
        weights = [named[name] for name in names]
        if (dtype := weights[0].dtype) not in (torch.float32, torch.float64):
            raise TypeError(f"The weights must be float32 or float64, not {dtype}. Use .float().")
        if torch.is_autocast_enabled("cuda" if weights[0].is_cuda else "cpu"):
            x, hx = x.to(dtype), tree.map_leaves(lambda each: each.to(dtype), hx)
        rows, batch_sizes = x[:2] if isinstance(x, PackedSequence) else (x, None)
        if hx is None:
            self.check_input(rows, batch_sizes)
        else:
            self.check_forward_args(rows, hx, batch_sizes)
        drops = self.training and self.dropout and self.num_layers > 1
        rng = seeded_generator() if drops else None

        def layer(weights: list[LoDTensor], x: LoDTensor, state: Any) -> Any:
            return tree.unflatten(structure, weights)(x, state, rng=rng)

        return apply(layer, weights, x, hx)


class LSTM(_DropIn, torch.nn.LSTM):
    """`torch.nn.LSTM`, computed by lodtensor.

    >>> y, (h, c) = LSTM(8, 32, num_layers=2)(torch.ones(5, 3, 8))
    >>> y.shape, h.shape
    (torch.Size([5, 3, 32]), torch.Size([2, 3, 32]))
    """

    kind = nn.LSTM
    options: ClassVar[list[str]] = [*_DropIn.options, "proj_size"]


class GRU(_DropIn, torch.nn.GRU):
    """`torch.nn.GRU`, computed by lodtensor."""

    kind = nn.GRU


class RNN(_DropIn, torch.nn.RNN):
    """`torch.nn.RNN`, computed by lodtensor."""

    kind = nn.RNN
    options: ClassVar[list[str]] = [*_DropIn.options, "nonlinearity"]
