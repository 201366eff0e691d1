"""Translations of the nodes that make, reshape and slice values. All tensors here are dense."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from lodtensor.core.graph import Variable
from lodtensor.core.shapes import agree, broadcast_size
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.interop.onnx.known import Known, Sizes
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.table import translates
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Dims
from lodtensor.jit.sizes import Dim, Size, equal, most, product, settled
from lodtensor.ops import join
from lodtensor.ops.broadcast import broadcast
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import ClassesOp, ConstantOp, constant

LARGEST_INT32 = 2**31 - 1  # as a bound, some exporters' way to say "the end"


def sizes(x: LoDTensor) -> Dims:
    """The shape, with numbers for the sizes that the trace has fixed."""
    return tuple(map(settled, x.shape))  # type: ignore[arg-type]


def number_in(x: LoDTensor) -> float | Size | None:
    """The value of a scalar, if the trace has it as a constant."""
    is_constant = isinstance(x, Variable) and isinstance(x.op, ConstantOp) and not x.ndim
    return x.op.value if is_constant else None  # type: ignore[attr-defined]


def broadcast_shapes(a: Sequence[Dim], b: Sequence[Dim]) -> Dims:
    pairs = itertools.zip_longest(a[::-1], b[::-1], fillvalue=1)
    shape = tuple(itertools.starmap(broadcast_size, pairs))[::-1]
    if -1 in shape:
        raise ValueError(f"the shapes {tuple(a)} and {tuple(b)} do not broadcast.")
    return shape  # type: ignore[return-value]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}.")
    return int(axis) % rank


def axes_of(axes: list[int], rank: int) -> list[int]:
    chosen = [axis_of(axis, rank) for axis in axes]
    if len(set(chosen)) != len(chosen):
        raise ValueError(f"the axes {axes} must differ.")
    return chosen


def count_up(count: Dim, dtype: DTypeLike = np.int64) -> LoDTensor:
    return ClassesOp(count, np.dtype(dtype).name)()


def filled(value: float, dtype: DTypeLike, shape: Sequence[Dim]) -> LoDTensor:
    if not all(type(size) in (int, Size) and size >= 0 for size in shape):
        raise ValueError(f"{shape} is no shape.")
    return constant(value, dtype, tuple(shape))


@translates("Constant")
def literal(
    *,
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> LoDTensor:
    given = [] if value is None else [value]
    given += [np.array(v, np.float32) for v in (value_float, value_floats) if v is not None]
    given += [np.array(v, np.int64) for v in (value_int, value_ints) if v is not None]
    if len(given) != 1:
        raise ValueError(f"it has {len(given)} values, but needs one.")
    return wrap(given[0])


@translates("ConstantOfShape")
def constant_of_shape(shape: list[Dim], *, value: Array | None = None) -> LoDTensor:
    value = np.zeros((), np.float32) if value is None else value
    return filled(value.item(), value.dtype, shape)


@translates("Range")
def steps(start: Known, limit: Known, delta: Known) -> LoDTensor:
    first, stop, step = map(only_item, (start, limit, delta))
    if start.dtype.kind == "f":
        count: Dim = math.ceil(float(stop - first) / float(step))
    else:
        count = (
            stop - first if step == 1 else (stop - first + step - (1 if step > 0 else -1)) // step
        )
    places = count_up(most(count, 0), start.dtype)
    return constant(first, start.dtype) + places * constant(step, start.dtype)


def only_item(known: Known) -> Dim:
    item: Dim = (known.items if isinstance(known, Sizes) else known).item()
    return item


@translates("Reshape")
def reshape(x: LoDTensor, shape: list[Dim], *, allowzero: int = 0) -> LoDTensor:
    own = sizes(x)

    def size(at: int, n: Dim) -> Dim:
        if own[at : at + 1] == (n := settled(n),):
            return n
        return n if n > 0 else own[at] if not allowzero and equal(n, 0) else int(n)

    new = tuple(size(at, n) for at, n in enumerate(shape))
    return x if new == own else x.reshape(new)


@translates("Flatten")
def flatten(x: LoDTensor, *, axis: int = 1) -> LoDTensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(product(sizes(x)[:axis]), product(sizes(x)[axis:]))


@translates("Squeeze")
def squeeze(x: LoDTensor, axes: list[int] | None = None) -> LoDTensor:
    shape = sizes(x)
    dropped = axes_of(axes, x.ndim) if axes else [at for at, n in enumerate(shape) if equal(n, 1)]
    if not all(agree(shape[axis], 1) for axis in dropped):
        raise ValueError(f"the axes {axes} of shape {shape} must have size 1.")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def unsqueeze(x: LoDTensor, axes: list[int] | int) -> LoDTensor:
    axes, shape = axes if isinstance(axes, list) else [axes], list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@translates("Transpose")
def permute(x: LoDTensor, *, perm: list[int] | None = None) -> LoDTensor:
    return transpose(x, None if perm is None else axes_of(perm, x.ndim))


@translates("Expand")
def expand(x: LoDTensor, shape: list[Dim]) -> LoDTensor:
    new = broadcast_shapes(sizes(x), shape)
    return x if new == sizes(x) else broadcast(x, filled(False, bool, new))


@translates("Tile")
def tile(x: LoDTensor, repeats: list[Dim]) -> LoDTensor:
    pairs = list(zip(repeats, sizes(x), strict=True))
    spaced = x.reshape([n for _, size in pairs for n in (1, size)])
    copies = broadcast(spaced, filled(False, bool, [n for pair in pairs for n in pair]))
    return copies.reshape([count * size for count, size in pairs])


@translates("Concat")
def concat(*inputs: LoDTensor, axis: int) -> LoDTensor:
    return join.concat(inputs, axis)


@translates("Split")
def cut(
    x: LoDTensor,
    split: list[Dim] | None = None,
    *,
    node: Node,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[LoDTensor]:
    count, total = len(node.outputs), sizes(x)[axis_of(axis, x.ndim)]
    if not split and num_outputs == count:
        piece = (total + count - 1) // count
        split = [piece] * (count - 1) + [total - piece * (count - 1)]
    if (len(split) if split else num_outputs or count) != count:
        raise ValueError(f"it has {count} outputs, but asks for {split or num_outputs}.")
    return join.split(x, split or count, axis)


@translates("Slice")
def slice_of(
    x: LoDTensor,
    starts: list[Dim],
    ends: list[Dim],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> LoDTensor:
    key, count = [slice(None)] * x.ndim, len(starts)
    axes = axes_of(axes or list(range(count)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * count, strict=True):
        size = sizes(x)[axis]
        if step < 0 and start != -1:
            # Going backwards from before the first entry, ONNX takes that entry and Python none.
            start = most(start, -size)
        is_open = type(end) is int and abs(end) >= LARGEST_INT32 and size < abs(end)
        key[axis] = slice(start, None if is_open and (end > 0) == (step > 0) else end, step)
    return x[tuple(key)]
