"""Tree cell as a PyTorch module."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lodtensor.compiler.cell import Cell
from lodtensor.core import tree
from lodtensor.core.forms import Tree
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.torch.autograd import Bridge, seeded_generator, weights_of
from lodtensor.interop.torch.modes import uncompiled
from lodtensor.nn.module import Generator

Names = tuple[str | None, ...]  # of the leaves of `p` and `init`; a generator has none


def _run(
    cell: Cell,
    structure: tree.Structure,
    names: Names,
    weights: list[LoDTensor],
    given: tuple[Tree, ...],
    rng: Generator,
) -> Tree:
    own = iter(weights)
    p, init = tree.unflatten(structure, [next(own) if name else rng for name in names])
    x, state, context, reset, reverse, batch_first = given
    return cell(
        p,
        x,
        state,
        init=init,
        context=context,
        reset=reset,
        reverse=reverse,
        batch_first=batch_first,
    )


@functools.lru_cache(maxsize=64)
def _bridge(cell: Cell, structure: tree.Structure, names: Names) -> tuple[Bridge, list[str]]:
    return Bridge(functools.partial(_run, cell, structure, names)), list(filter(None, names))


class Recurrent(torch.nn.Module):
    """A cell with its weights `p` and its start `init`, which are trees of arrays or tensors.

    Real arrays in `p` become parameters, named by their paths; a `torch.nn.Parameter` is used as
    it is, also in `init`. A NumPy Generator in `p` marks where the step gets one in training mode,
    and None in eval mode. `row_axes` is the rank of one step's input, which tells one sequence
    from a dense batch.

    >>> @lt.cell
    ... def decay(p, x, h):
    ...     return p["rate"] * h + x, p["rate"] * h + x
    >>> module = Recurrent(decay, {"rate": torch.tensor([0.5])}, init=torch.zeros(1))
    >>> module(torch.ones(3, 1))[0].tolist()
    [[1.0], [1.5], [1.75]]
    """

    def __init__(
        self, cell: Cell, p: Tree, init: Tree, batch_first: bool = False, row_axes: int = 1
    ) -> None:
        super().__init__()
        if not isinstance(cell, Cell):
            raise TypeError(f"Recurrent: cell is {cell!r}, but must be decorated with @lt.cell.")
        self.cell, self.batch_first, self.row_axes = cell, batch_first, row_axes
        (weights, of_p), (starts, of_init) = tree.flatten(p), tree.flatten(init)
        self.structure = tuple, None, (of_p, of_init)
        leaves = zip(tree.paths(of_p) + tree.paths(of_init, "init"), weights + starts, strict=True)
        self.names = [self.hold(*leaf, at < len(weights)) for at, leaf in enumerate(leaves)]

    def hold(self, path: str, value: Tree, is_weight: bool) -> str | None:
        """Register a leaf, and return its name, or None for a generator."""
        if isinstance(value, np.random.Generator):
            return None
        name = path.replace(".", "_") or "weight"
        if hasattr(self, name):
            raise ValueError(f"Recurrent: the name {name!r} is taken. Rename {path!r}.")
        if not isinstance(value, torch.nn.Parameter):
            is_tensor = isinstance(value, torch.Tensor)
            value = value.detach().clone() if is_tensor else torch.from_numpy(np.array(value))
            value = torch.nn.Parameter(value) if is_weight and value.is_floating_point() else value
        if isinstance(value, torch.nn.Parameter):
            self.register_parameter(name, value)
        else:
            self.register_buffer(name, value, persistent=is_weight)
        return name

    @uncompiled
    def forward(
        self,
        input: Tree,
        state: Tree = None,
        *,
        context: Tree = None,
        reset: Tree = None,
        reverse: bool = False,
    ) -> tuple[Tree, Tree]:
        """The outputs, in the form of the input, and each sequence's last state."""
        given = input, state, context, reset, bool(reverse)
        if not self.is_one_sequence(input):
            return self.run_batch((*given, self.batch_first))
        batch = tree.map_leaves(lambda each: each.unsqueeze(0), given)
        y, last = tree.map_leaves(lambda each: each.squeeze(0), self.run_batch((*batch, True)))
        return y, last

    def is_one_sequence(self, x: Tree) -> bool:
        while isinstance(x, (tuple, list, dict)) and x and not isinstance(x, PackedSequence):
            x = next(iter(x.values() if isinstance(x, dict) else x))
        return isinstance(x, torch.Tensor) and x.dim() == self.row_axes + 1

    def run_batch(self, given: tuple[Tree, ...]) -> tuple[Tree, Tree]:
        bridge, names = _bridge(self.cell, self.structure, tuple(self.names))
        rng = seeded_generator() if self.training and None in self.names else None
        result: tuple[Tree, Tree] = bridge(weights_of(self, names), given, rng)
        return result

    def extra_repr(self) -> str:
        return getattr(self.cell, "__name__", "")
