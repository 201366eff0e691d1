"""A function of LoDTensors as one compiled call, and one node of PyTorch's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence

from lodtensor.compiler.dispatch import Dispatcher
from lodtensor.core import lod as lods
from lodtensor.core import tree
from lodtensor.core.forms import Tree
from lodtensor.core.operands import as_operand
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.interop.torch import saving
from lodtensor.interop.torch.data import Packing, array_of, tensor_of, torch_context
from lodtensor.interop.torch.modes import refuse_tracers, uncompiled
from lodtensor.interop.torch.traced import Traced
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.nn.module import Generator


class Bridge:
    """Calls `function(weights, arguments, rng)` for tensors and PackedSequences, under autograd.

    The tensors are read where they lie on every call, so no update to them can be missed.
    """

    def __init__(self, function: Callable[[list[LoDTensor], Tree, Generator], Tree]) -> None:
        self.function = lambda wanted, *arguments: function(*arguments)
        self.inference, self.training = (
            Dispatcher(function, warns=False, kind=Traced) for _ in range(2)
        )

    def __call__(self, weights: list[torch.Tensor], arguments: Tree, rng: Generator) -> Tree:
        refuse_tracers()
        with torch_context(weights[:1] or tree.flatten(arguments)[0]):
            return self.run(weights, arguments, rng)

    def run(self, weights: list[torch.Tensor], arguments: Tree, rng: Generator) -> Tree:
        call = TorchCall(weights)
        own, given = call.values.copy(), call.inward(arguments)
        wanted = torch.is_grad_enabled() and tuple([x.requires_grad for x in call.tensors])
        if (wanted and True in wanted) or forward_ad._current_level >= 0:
            call.traced, call.found = self.training(self.function, wanted or (), own, given, rng)
            call.rng = rng
            results = LoDTensorFunction.apply(call, *call.tensors)  # type: ignore[no-untyped-call]
        else:
            call.traced, call.found = self.inference(self.function, None, own, given, rng)
            results = call.outward(arrays.contiguous)
        if call.packings:
            results = call.repacked(results)
        return tree.unflatten(call.traced.result, results)


class TorchCall:
    """One call: its tensors and our values for them, flat, and then what it found."""

    traced: Traced
    found: list[LoDTensor]
    rng: Generator
    result_packings: dict[int, Packing]

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.tensors = weights.copy()
        self.values: list[Array | LoDTensor] = list(map(array_of, weights))
        self.packings: dict[int, Packing] = {}  # by position among the tensors

    def inward(self, value: Tree) -> Tree:
        """A tree with an array for each tensor, and a LoDTensor for each PackedSequence."""
        if value is None or type(value) is bool:
            return value
        if type(value) is tuple:
            return tuple([None if each is None else self.inward(each) for each in value])
        if isinstance(value, torch.Tensor) and not value.is_nested:
            self.tensors.append(value)
            self.values.append(array_of(value))
        elif isinstance(value, PackedSequence):
            packing = self.packings[len(self.tensors)] = Packing(value)
            self.tensors.append(value.data)
            self.values.append(packing.unpack(array_of(value.data)))
        elif tree.is_leaf(value):
            found = "nested tensor" if isinstance(value, torch.Tensor) else type(value).__name__
            raise TypeError(f"A module takes plain tensors and PackedSequences, but got a {found}.")
        elif (children := tree.branches(value)) is not None:
            own = {key: self.inward(each) for key, each in children.items()}
            return tree.build(tree.kind_of(value), own)
        else:
            return value
        return self.values[-1]

    def outward(self, dense: Callable[[Array], Array]) -> list[torch.Tensor]:
        self.result_packings, tensors = {}, list[torch.Tensor]()
        for y in self.found[: self.traced.count]:
            tensors.append(tensor_of(self.packed(y, len(tensors)) if y._lod else dense(y._data)))
        return tensors

    def packed(self, y: LoDTensor, at: int) -> Array:
        for packing in self.packings.values():
            if lods.same(packing.lod, y.lod):
                self.result_packings[at] = packing
                return packing.pack(y.data)
        raise ValueError(f"A result of shape {y.shape} is cut like none of the packed inputs.")

    def repacked(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor | PackedSequence]:
        results: list[torch.Tensor | PackedSequence] = list(tensors)
        for at, packing in self.result_packings.items():
            results[at] = packing.around(tensors[at])
        return results

    def gradients(
        self, d_results: Sequence[torch.Tensor | None], read: list[list[LoDTensor]]
    ) -> list[torch.Tensor | None]:
        """`read` holds the leaves of the arguments, and what was found."""
        given: list[LoDTensor | None] = [None] * len(d_results)
        taken = set()
        for at, d in enumerate(d_results):
            if d is not None:
                packing, rows = self.result_packings.get(at), arrays.contiguous(array_of(d))
                given[at] = ours = packing.unpack(rows) if packing else wrap(rows)
                taken.add(arrays.memory_of(ours._data))
        gradients: list[torch.Tensor | None] = []
        for at, own in enumerate(self.traced.gradients(given, *read)):
            if own is None:
                gradients.append(None)
                continue
            rows = self.packings[at].pack(own._data) if at in self.packings else own._data
            # Two biases get one array as their gradient, and PyTorch scales each `.grad` in place.
            memory = arrays.memory_of(rows)
            gradients.append(tensor_of(rows.copy() if memory in taken else rows))
            taken.add(memory)
        return gradients


class LoDTensorFunction(torch.autograd.Function):
    """Ties the results of a call that has run to its tensors."""

    @staticmethod
    def forward(ctx: Any, call: TorchCall, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # The gradient reads the results again, so PyTorch gets copies that it may change in place.
        results = call.outward(lambda rows: rows.copy())
        leaves = [x if isinstance(x, LoDTensor) else wrap(x) for x in call.values]
        read = [leaves if call.rng is None else [*leaves, as_operand(call.rng)], call.found]
        call.tensors, call.values, call.found = [], [], []
        ctx.call, ctx.is_hollow = call, (is_hollow := saving.hooks_are_set())
        ctx.read, saved = saving.hollowed(read) if is_hollow else (read, tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *d_results: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A lodtensor module has no second derivative, so create_graph=True would give a "
                "wrong one. Use torch.nn's own layer for that."
            )
        refuse_tracers()
        saved = ctx.saved_tensors  # raises if one has changed, or if the graph has been freed
        with torch_context(d_results):
            read = saving.refilled(ctx.read, saved) if ctx.is_hollow else ctx.read
            gradients = ctx.call.gradients(d_results, read)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.call, ctx.read  # or else a loss that is kept would keep every activation
        return None, *gradients[: len(ctx.needs_input_grad) - 1]


def seeded_generator() -> np.random.Generator:
    """A generator drawn from PyTorch's, so that `torch.manual_seed` fixes dropout masks."""
    refuse_tracers()
    return np.random.default_rng(int(torch.randint(2**62, ())))


def weights_of(module: torch.nn.Module, names: list[str]) -> list[torch.Tensor]:
    """A module's tensors, without the microsecond that its `__getattr__` takes for each."""
    own: dict[str, Any] = module._parameters
    return [own[name] if name in own else getattr(module, name) for name in names]
