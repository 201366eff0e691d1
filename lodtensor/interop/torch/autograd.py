"""A function of LoDTensors as one node of PyTorch's autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from lodtensor.core import lod as lods
from lodtensor.core import tree
from lodtensor.core.tape import Record, Tape, Watched
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.interop.torch import saving
from lodtensor.interop.torch.data import Packing, array_of, tensor_of, torch_context
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array

F = TypeVar("F", bound=Callable[..., Any])

# `torch.compile` must not rewrite code that hands addresses to kernels. Unlike the public
# `torch.compiler.disable`, this imports the compiler, which takes seconds, only at the first call.
uncompiled: Callable[[F], F] = torch._disable_dynamo  # type: ignore[assignment]

NOTHING = wrap(np.zeros(()))


class Call:
    """One call: its tensors, flat, and how to put its arguments and results together."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        self.function, self.records = function, torch.is_grad_enabled()
        found: dict[int, Packing] = {}
        self.tensors, self.structure = tree.flatten(_rows_only(arguments, found))
        self.packings = [found.get(id(tensor)) for tensor in self.tensors]

    def run(self, wanted: Sequence[bool]) -> tuple[list[torch.Tensor], Pullback | None]:
        values = list(map(_inward, self.tensors, self.packings))
        if not (self.records and any(wanted)):
            return self.outward(self.evaluate(values), arrays.contiguous), None
        if saving.hooks_are_set():  # PyTorch then lets the originals change, or frees them
            values = [x if x.levels else wrap(x.data.copy()) for x in values]
        with Tape() as tape:
            pairs = zip(values, wanted, strict=True)
            inputs = [tape.watch(x) if asked else x for x, asked in pairs]
            outputs = self.evaluate(inputs)
        # The tape reads its results again, so PyTorch gets copies that it may change in place.
        results = self.outward(list(map(tape.unwrap, outputs)), lambda rows: rows.copy())
        return results, Pullback(tape, inputs, outputs, self.packings, self.result_packings)

    def evaluate(self, inputs: list[LoDTensor]) -> list[LoDTensor]:
        result = self.function(*tree.unflatten(self.structure, inputs))
        outputs, self.result_structure = tree.flatten(result)
        self.result_packings = [self.packing_of(y) if y.levels else None for y in outputs]
        return outputs

    def outward(self, outputs: list[LoDTensor], dense: Callable[..., Array]) -> list[torch.Tensor]:
        pairs = zip(outputs, self.result_packings, strict=True)
        return [tensor_of((packing.pack if packing else dense)(y.data)) for y, packing in pairs]

    def packing_of(self, y: LoDTensor) -> Packing:
        matches = (each for each in self.packings if each and lods.same(each.lod, y.lod))
        if (packing := next(matches, None)) is None:
            raise ValueError(f"A result of shape {y.shape} is cut like none of the packed inputs.")
        return packing

    def result(self, tensors: Sequence[torch.Tensor]) -> Any:
        pairs = zip(tensors, self.result_packings, strict=True)
        leaves = [PackedSequence(y, *packing.indices) if packing else y for y, packing in pairs]
        return tree.unflatten(self.result_structure, leaves)


class Pullback:
    def __init__(
        self,
        tape: Tape,
        inputs: list[LoDTensor],
        outputs: list[LoDTensor],
        input_packings: list[Packing | None],
        output_packings: list[Packing | None],
    ) -> None:
        self.tape, self.inputs, self.outputs = tape, inputs, outputs
        self.input_packings, self.output_packings = input_packings, output_packings
        self.hollow: list[Record] | None = None

    def give_up_tensors(self) -> list[torch.Tensor]:
        """All that the gradient will read. From now on, each call must be given them back."""
        self.hollow, saved = saving.hollowed(self.tape.records)
        self.tape.records = []
        for ends in (self.inputs, self.outputs):  # only their keys are needed
            for at, end in enumerate(ends):
                if isinstance(end, Watched):
                    end.value = NOTHING
                else:
                    ends[at] = NOTHING
        return saved

    def __call__(
        self, d_outputs: Sequence[torch.Tensor | None], saved: Sequence[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        pairs = zip(d_outputs, self.output_packings, strict=True)
        given = [None if d is None else _inward(d, packing) for d, packing in pairs]
        tape = self.tape
        if self.hollow is not None:
            tape.records = saving.refilled(self.hollow, saved)
        found = tape.pull_back(self.outputs, given, self.inputs)
        if self.hollow is not None:
            tape.records = []
        taken: list[Array] = [d.data for d in given if d is not None]
        gradients: list[torch.Tensor | None] = []
        for d, packing in zip(found, self.input_packings, strict=True):
            if d is not None:
                taken.append(packing.pack(d.data) if packing else _unshared(d.data, taken))
            gradients.append(None if d is None else tensor_of(taken[-1]))
        return gradients


class LoDTensorFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch_context(tensors):
            results, ctx.pullback = call.run(ctx.needs_input_grad[1:])
        if ctx.pullback:
            ctx.set_materialize_grads(False)
            with torch_context(tensors):
                saved = ctx.pullback.give_up_tensors() if saving.hooks_are_set() else tensors
            ctx.save_for_backward(*saved)
        return tuple(results)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *d_outputs: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A lodtensor module has no second derivative, so create_graph=True would give a "
                "wrong one. Use torch.nn's own layer for that."
            )
        refuse_tracers()
        saved = ctx.saved_tensors  # raises if one has changed, or if the graph has been freed
        with torch_context(d_outputs):
            gradients = ctx.pullback(d_outputs, saved)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.pullback  # or else a loss that is kept would keep every activation
        return None, *gradients


def _rows_only(value: Any, packings: dict[int, Packing]) -> Any:
    """A tree with each PackedSequence's rows in its place, and their packings noted by id."""
    if value is None or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, PackedSequence):
        packings[id(value.data)] = Packing(value)
        return value.data
    if isinstance(value, dict):
        return {key: _rows_only(each, packings) for key, each in value.items()}
    if isinstance(value, (tuple, list)):
        children = [_rows_only(each, packings) for each in value]
        return type(value)(*children) if hasattr(value, "_fields") else type(value)(children)
    return value


def _inward(tensor: torch.Tensor, packing: Packing | None) -> LoDTensor:
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
        found = "nested tensor" if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise TypeError(f"A module takes plain tensors and PackedSequences, but got a {found}.")
    return packing.unpack(array_of(tensor)) if packing else wrap(array_of(tensor))


def _unshared(gradient: Array, taken: list[Array]) -> Array:
    """Two biases get one array as their gradient, and PyTorch scales each `.grad` in place."""
    is_shared = any(np.may_share_memory(gradient, other) for other in taken)
    return gradient.copy() if is_shared else gradient


def refuse_tracers() -> None:
    """No tracer sees our kernels, so it would take their results for constants."""
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    if torch.jit.is_tracing() or (has_mode and _mode_traces()):  # type: ignore[no-untyped-call]
        raise RuntimeError(
            "PyTorch cannot trace or export a lodtensor module. Load its state dict into "
            "torch.nn's layer of the same name, and export that."
        )


def _mode_traces() -> bool:
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))
    early = torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY)  # type: ignore[no-untyped-call]
    return any(modes) or early is not None


def apply(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of LoDTensors on trees of tensors and PackedSequences, under autograd.

    The tensors are read where they lie on every call, so no update to them can be missed.
    """
    refuse_tracers()
    call = Call(function, arguments)
    return call.result(LoDTensorFunction.apply(call, *call.tensors))  # type: ignore[no-untyped-call]


def seeded_generator() -> np.random.Generator:
    """A generator drawn from PyTorch's, so that `torch.manual_seed` fixes dropout masks."""
    refuse_tracers()
    return np.random.default_rng(int(torch.randint(2**62, ())))
