"""The short way through a recurrent layer: from arrays straight to its fused loops.

A streaming step computes for a few microseconds, less than it takes to dispatch its ops. This
path also lets both directions write into one output. It declines whatever is traced or unusual,
and leaves errors to the general path.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.fusion.hoist import hoisted
from lodtensor.compiler.fusion.loop import Loop, loop_for
from lodtensor.compiler.guard import is_library
from lodtensor.core import tree
from lodtensor.core.lazy import lazy
from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor, as_array, wrap
from lodtensor.jit import arrays
from lodtensor.jit.plan import Walk


class Direct:
    def __init__(self, layer: Any, layers: list[list[tuple[Loop, list[LoDTensor]]]]) -> None:
        self.layers = layers  # for each direction, its loop and that loop's shared values
        self.dtype, self.input_size, self.sizes = layer.dtype, layer.input_size, layer.state_sizes
        self.count = sum(map(len, layers))
        self.zeros = [np.zeros((self.count, 1, size), self.dtype) for size in self.sizes]

    @lazy
    def gpu_zeros(self) -> list[Any]:
        return [arrays.to_device(each, "cuda") for each in self.zeros]

    @staticmethod
    def of(layer: Any, cell: Cell) -> Direct | None:
        """None unless all that the layer computes is fixed by its attributes and its parameters."""
        leaves = tree.flatten(layer)[0]
        is_fixed = all(type(leaf) is Parameter and leaf.dtype == layer.dtype for leaf in leaves)
        if not (is_fixed and is_library(layer.options["cell"].__module__)):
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
        if type(value) is np.ndarray and value.dtype.kind == "f" and value.flags.aligned:
            return np.ascontiguousarray(value, self.dtype)
        if arrays.gpu_in_use and arrays.on_gpu(value):
            return arrays.contiguous(as_array(value), self.dtype)
        return None

    def __call__(self, x: Any, state: Any, dense: str) -> tuple[LoDTensor, Any] | None:
        lod = x._lod if type(x) is LoDTensor else ()
        rows = self.array(x._data if lod else x)
        if rows is None or rows.shape[-1] != self.input_size:
            return None
        outer = rows.shape[:-1]
        if len(outer) == 1 and bool(lod) != (dense == "step"):
            walk = Walk(len(lod[-1]) - 1, 0, lod[-1]) if lod else Walk(outer[0])
        elif len(outer) == 2 and not lod and dense != "step":
            walk = Walk(*outer) if dense == "batch_major" else Walk(outer[1], outer[0], None, True)
            rows = rows.reshape(-1, self.input_size)
        else:
            return None

        kind = type(rows)
        on_host = kind is np.ndarray
        empty = np.empty if on_host else arrays.gpu().empty
        finals = [empty((self.count, walk[0], size), self.dtype) for size in self.sizes]
        boots = self.zeros if on_host else self.gpu_zeros
        if state is not None:
            given = state if type(state) is tuple and len(finals) > 1 else (state,)
            boots = [self.array(each) for each in given]
            if len(boots) != len(finals):
                return None
            for boot, final in zip(boots, finals):  # noqa: B905 (strict= costs as much as the loop)
                if type(boot) is not kind or boot.shape != final.shape:
                    return None

        at, width, states = 0, self.sizes[0], finals + boots
        for directions in self.layers:
            y = empty((len(rows), width * len(directions)), self.dtype)
            for reverse, (loop, shared) in enumerate(directions):
                out = y[:, reverse * width :] if reverse else y
                own = [each[at] for each in states]
                loop = loop if on_host else loop.on_gpu
                loop.run(walk, reverse == 1, (out, *own, rows, *loop.constants(shared)))
                at += 1
            rows = y
        result = wrap(rows if len(outer) == 1 else rows.reshape(*outer, rows.shape[1]), lod)
        return result, tuple(map(wrap, finals)) if len(finals) > 1 else wrap(finals[0])
