"""The short way through a recurrent layer: from arrays straight to its fused loops.

A streaming step computes for a few microseconds, less than it takes to dispatch its ops. This
path also lets both directions write into one output. It declines whatever is traced or unusual,
and leaves errors to the general path.
"""

from __future__ import annotations

import functools
from operator import itemgetter
from typing import Any

import numpy as np

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.fusion.hoist import hoisted
from lodtensor.compiler.fusion.loop import Loop, loop_for, run_all
from lodtensor.compiler.origins import is_ours
from lodtensor.core import tree
from lodtensor.core.lazy import lazy
from lodtensor.core.parameter import Parameter, latest
from lodtensor.core.tensor import LoDTensor, as_array, wrap
from lodtensor.jit import arrays
from lodtensor.jit.cpu import recycling
from lodtensor.jit.plan import Walk

# What the general path reads on every call, and a subclass may therefore override.
SKIPPED = {"checked_input", "checked_state", "options", "suffixes", "weights", "zeros"}

_walk = functools.partial(tuple.__new__, Walk)  # in a third of the time of Walk(...)


class Direct:
    def __init__(self, layer: Any, layers: list[list[tuple[Loop, list[LoDTensor]]]]) -> None:
        self.layers = layers  # for each direction, its loop and that loop's shared values
        self.dtype, self.row_shape, self.sizes = layer.dtype, (layer.input_size,), layer.state_sizes
        self.kept: tuple[Any, Any] = None, None  # when `prepared` last ran, and its result
        self.count = sum(map(len, layers))
        self.zeros = [np.zeros((self.count, 1, size), self.dtype) for size in self.sizes]

    @lazy
    def gpu_zeros(self) -> list[Any]:
        return [arrays.to_device(each, "cuda") for each in self.zeros]

    @staticmethod
    def of(layer: Any, cell: Cell) -> Direct | None:
        """None unless all that the layer computes is fixed by its attributes and its parameters."""
        if type(vars(layer)["weight_ih_l0"]) is not Parameter:  # a PyTorch module asks every call
            return None
        own_classes = [kind for kind in type(layer).__mro__ if not is_ours(kind)]
        if any(vars(kind).keys() & SKIPPED for kind in own_classes):
            return None
        leaves = tree.flatten(layer)[0]
        is_fixed = all(type(leaf) is Parameter and leaf.dtype == layer.dtype for leaf in leaves)
        if not (is_fixed and is_ours(layer.options["cell"].function)):
            return None
        layers, width = [], layer.input_size
        for suffixes in layer.suffixes():
            x, directions = np.zeros((1, 1, width), layer.dtype), []
            for suffix in suffixes:
                op, inputs, _ = cell.apply(layer.weights(suffix), x, init=layer.zeros())
                parts = hoisted(op.step_net, op.counts)
                if parts.refusal or parts.before.outputs:
                    return None
                loop = loop_for(parts.net, parts.counts, 0)
                directions.append((loop, [inputs[at] for at in loop.lowered.shared]))
            layers.append(directions)
            width = layer.state_sizes[0] * len(suffixes)
        return Direct(layer, layers)

    def array(self, value: Any) -> Any:
        """The data of a plain dense value in the layer's dtype, or None."""
        if type(value) is LoDTensor and not value._lod:
            value = value._data
        if type(value) is np.ndarray:
            if value.dtype is self.dtype and value.flags.carray:
                return value
            is_usable = value.dtype.kind == "f" and value.flags.aligned
            return np.ascontiguousarray(value, self.dtype) if is_usable else None
        if arrays.gpu_in_use and arrays.on_gpu(value):
            return arrays.contiguous(as_array(value), self.dtype)
        return None

    def prepared(self, on_host: bool) -> list[list[tuple[Any, tuple[Any, ...]]]]:
        """For each layer and direction, what runs its loop and that loop's constants."""
        stamp, layers = (latest[0], on_host), []
        for directions in self.layers:
            loops = [(loop if on_host else loop.on_gpu, shared) for loop, shared in directions]
            layers.append([(loop.runner, loop.constants(shared)) for loop, shared in loops])
        self.kept = stamp, layers
        return layers

    def run(self, x: Any, state: Any, dense: str) -> tuple[LoDTensor, Any] | None:
        lod = x._lod if type(x) is LoDTensor else ()
        rows = self.array(x._data if lod else x)
        if rows is None or (shape := rows.shape)[-1:] != self.row_shape:
            return None
        if len(shape) == 2 and lod and dense != "step":
            walk = _walk((len(lod[-1]) - 1, 0, lod[-1], False))
        elif len(shape) == 2 and not lod and dense == "step":
            walk = _walk((shape[0], 1, None, False))
        elif len(shape) == 3 and not lod and dense != "step":
            is_time_major = dense == "time_major"
            walk = Walk(shape[is_time_major], shape[not is_time_major], None, is_time_major)
            rows = rows.reshape(-1, shape[2])
        else:
            return None

        kind, dtype, count, sizes = type(rows), self.dtype, self.count, self.sizes
        on_host, batch = kind is np.ndarray, walk[0]
        empty: Any = np.empty if on_host else arrays.gpu().empty
        finals = []
        for size in sizes:
            finals.append(empty((count, batch, size), dtype))
        if state is None:
            states = finals + (self.zeros if on_host else self.gpu_zeros)
        else:
            given = state if type(state) is tuple and len(sizes) > 1 else (state,)
            if len(given) != len(sizes):
                return None
            states = finals.copy()
            for at, each in enumerate(given):
                if type(boot := self.array(each)) is not kind or boot.shape != finals[at].shape:
                    return None
                states.append(boot)

        stamp, layers = self.kept
        layers = layers if stamp == (latest[0], on_host) else self.prepared(on_host)
        at, width, length = 0, sizes[0], len(rows)
        empty = recycling.empty if on_host and length > 1 else empty
        for directions in layers:
            y = empty((length, width * len(directions)), dtype)
            runner, constants = directions[0]
            # The CPU loop takes an operand whose first axis is 1 as one row, whatever its rank.
            own = states if on_host and count == batch == 1 else map(itemgetter(at), states)
            operands = y, *own, rows, *constants
            if len(directions) == 1:  # a streaming step would notice the way through `run_all`
                runner.run(walk, False, operands)
            else:
                back, constants = directions[1]
                others = y[:, width:], *map(itemgetter(at + 1), states), rows, *constants
                run_all([(runner, (walk, False, operands)), (back, (walk, True, others))])
            at, rows = at + len(directions), y
        result = wrap(rows if len(shape) == 2 else rows.reshape(*shape[:2], rows.shape[1]), lod)
        return result, tuple(map(wrap, finals)) if len(finals) > 1 else wrap(finals[0])
