"""`quantize`: which weights of a model become int8, and which of their values share a scale."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from lodtensor.core import tree
from lodtensor.core.forms import is_ours
from lodtensor.core.graph import record
from lodtensor.core.operands import listed
from lodtensor.core.program import Program
from lodtensor.core.quantized import Quantized
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor, wrap
from lodtensor.interop.model import Model
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.int8 import MOST_DEPTH
from lodtensor.nn.module import Module, chosen_leaves, named_leaves
from lodtensor.nn.optimizers import Optimizer
from lodtensor.ops.index import TakeOp
from lodtensor.ops.matmul import LEAST_INT8_SIZE, LEAST_INT8_WIDTH, MatMulOp, gains_from_int8
from lodtensor.ops.sequence.lookup import EmbeddingOp

T = TypeVar("T")
Axes = tuple[int, ...]  # those along which a product sums; none for a weight that stays as it is


def quantize(model: T, frozen: object = ()) -> T:
    """A copy of a tree or a loaded model, whose large products run in int8 on the CPU.

    It needs no calibration data. `frozen` holds parameters or modules of the model, or names of
    its parameters, that stay in float32. The copy cannot be trained.

    >>> layer = quantize(lt.nn.Linear(64, 64, rng=0))
    >>> layer.weight.is_quantized, layer.bias.is_quantized, layer(np.ones((3, 64))).dtype
    (True, False, dtype('float32'))
    """
    leaves, structure = tree.flatten(model)
    named = named_leaves(leaves, structure, "quantize")
    if not named:
        raise TypeError(
            f"quantize: model must be a layer, a loaded model or a tree of weights, but this "
            f"{type(model).__name__} holds none. Open a file with lt.load_model first, and turn "
            "PyTorch's layers into ours with from_state_dict."
        )
    if any(isinstance(each, Optimizer) for each in _parts(model)):
        raise TypeError("quantize: an optimizer cannot be quantised. Pass only its model.")
    spared, kinds = chosen_leaves(named, frozen), dict(tree.walk(structure))
    graphs = [each for each in _parts(model) if isinstance(each, Model)]
    traced = {key: axes for each in graphs for key, axes in _traced_axes(each).items()}
    copies: dict[int, object] = {}
    for name, leaf in named.items():
        if id(leaf) in copies:
            continue
        axes: Axes = ()
        if id(leaf) not in spared and _is_candidate(leaf):
            owner = kinds.get(name.rpartition(".")[0])
            is_layer = isinstance(owner, tuple) and _is_our_layer(owner[0])
            axes = traced.get(id(leaf), _usual_axes(name, leaf.shape, is_layer))
        copies[id(leaf)] = Quantized(_values(name, leaf), axes) if axes else copy.deepcopy(leaf)
    quantized: T = tree.unflatten(structure, [copies[id(leaf)] for leaf in leaves])
    return quantized


def _is_our_layer(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Module) and is_ours(kind)


def _is_candidate(leaf: tree.Leaf) -> bool:
    if isinstance(leaf, np.random.Generator) or (x := as_tensor(leaf)).is_quantized:
        return False
    return x.dtype.kind == "f" and not x.levels and x.ndim > 1 and x.data.size >= LEAST_INT8_SIZE


def _values(name: str, leaf: TensorLike) -> Array:
    x, who = as_tensor(leaf), f"quantize: {name or 'the weight'}"
    if x.device != "cpu":
        raise ValueError(f'{who} is on "{x.device}", but int8 runs on the CPU. Use .to("cpu").')
    if x.dtype != np.float32:
        raise TypeError(f"{who} is {x.dtype}, not float32. Convert it, or list it in frozen=.")
    if not np.isfinite(x.data).all():
        raise ValueError(f"{who} holds a NaN or an infinity. Mend it, or list it in frozen=.")
    return x.data


def _usual_axes(name: str, shape: tuple[int, ...], is_layer: bool) -> Axes:
    """With no graph to tell, a matrix named as in PyTorch is (outputs, inputs), others not.

    A product rounds by its own columns anyway, so a wrong guess only rounds a weight twice.
    """
    own = name.rpartition(".")[2]
    if is_layer and "weight" not in own:
        return ()
    # PyTorch's convolutions end with their kernel, and ours with their filters.
    is_turned = own.startswith("weight") if len(shape) == 2 else shape[-1] < LEAST_INT8_WIDTH
    axes = tuple(range(is_turned, len(shape) - 1 + is_turned))
    depth = math.prod(shape[axis] for axis in axes)
    return axes if gains_from_int8(min(depth, MOST_DEPTH), math.prod(shape) // depth) else ()


def _parts(root: object) -> Iterator[object]:
    pending, seen = [root], dict[int, object]()
    while pending:
        if id(value := pending.pop()) not in seen:
            yield seen.setdefault(id(value), value)
            pending += (tree.branches(value) or {}).values()


def _traced_axes(model: Model) -> dict[int, Axes]:
    """By the id of each weight that the graph reads. Its elements are numbered and followed."""
    weights, found = model.weights, dict[int, Axes]()
    places = [at for at, each in enumerate(weights.values()) if _is_candidate(each)]

    def run(*values: LoDTensor) -> list[LoDTensor]:
        own = Model(model.network, dict(zip(weights, values, strict=False)))  # type: ignore[arg-type]
        return own.run(dict(zip(feeds, values[len(weights) :], strict=True)))

    with contextlib.suppress(IndexError, TypeError, ValueError):  # the example may not suit it
        feeds = model.example_feeds()
        given = [*weights.values(), *feeds.values()]
        program = record(run, [each.spec for each in given], places)
        starts = np.cumsum([0, *(given[at].data.size for at in places)])
        numbered: list[LoDTensor | None] = [None] * len(given)
        for at, start, stop in zip(places, starts, starts[1:], strict=False):
            numbered[at] = wrap(np.arange(start, stop).reshape(given[at].data.shape))
        for numbers, shares_scale in _uses(program, numbered):
            owners = np.searchsorted(starts, numbers, "right") - 1
            for owner in np.unique(owners):
                weight = given[places[owner]]
                index = np.unravel_index(
                    numbers[owners == owner] - starts[owner], weight.data.shape
                )
                axes = tuple(axis for axis, at in enumerate(index) if np.ptp(at))
                # A matrix that is cut across its shape, as Paddle's GRUs do, is kept by rows.
                axes = axes[-1:] if len(axes) == weight.ndim else axes
                found[id(weight)] = found.get(id(weight)) or (axes if shares_scale else ())
    return found


def _uses(program: Program, inputs: Sequence[LoDTensor | None]) -> Iterator[tuple[Array, bool]]:
    """For each use of numbered weights: one column or row of them and True, or some and False."""
    values = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        operands = [values.get(name) for name in op.inputs]
        known = [each for each in operands if each is not None]
        if op.only_moves and len(known) == len(operands) and not op.symbolic:
            values.update(zip(op.outputs, listed(op(*known)), strict=True))
        elif net := getattr(op, "step_net", None):
            yield from _uses(net, operands[: len(net.inputs)])
        elif isinstance(op, MatMulOp) and op.int8 and (matrix := operands[1]) is not None:
            yield (matrix.data if op.transposed else matrix.data.T)[0], True
        elif isinstance(op, EmbeddingOp | TakeOp) and known and known[0].ndim == 2:
            yield known[0].data[0], True
        else:
            yield from ((each.data.ravel()[:1], False) for each in known)
