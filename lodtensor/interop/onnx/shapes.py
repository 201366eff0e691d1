"""Translations of the nodes that make, reshape and slice values. All tensors here are dense."""

import math
from typing import Any

import numpy as np

from lodtensor.core.parameter import Parameter
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.onnx.reading import Node
from lodtensor.interop.onnx.table import translates
from lodtensor.nn.functions import ClassesOp
from lodtensor.ops import join
from lodtensor.ops.broadcast import broadcast
from lodtensor.ops.shape import transpose
from lodtensor.ops.values import constant


def sizes(x: LoDTensor) -> tuple[int, ...]:
    return x.shape  # type: ignore[return-value]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}.")
    return axis % rank


def axes_of(axes: list[int], rank: int) -> list[int]:
    chosen = [axis_of(axis, rank) for axis in axes]
    if len(set(chosen)) != len(chosen):
        raise ValueError(f"the axes {axes} must differ.")
    return chosen


def count_up(count: int, dtype: Any = np.int64) -> LoDTensor:
    return ClassesOp(count, np.dtype(dtype).name)()


def filled(value: Any, dtype: Any, shape: Any) -> LoDTensor:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{shape} is no shape.")
    return constant(value, dtype, tuple(shape))


@translates("Constant")
def literal(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> LoDTensor:
    given = [] if value is None else [value]
    given += [np.array(v, np.float32) for v in (value_float, value_floats) if v is not None]
    given += [np.array(v, np.int64) for v in (value_int, value_ints) if v is not None]
    if len(given) != 1:
        raise ValueError(f"it has {len(given)} values, but needs one.")
    return Parameter(given[0])


@translates("ConstantOfShape")
def constant_of_shape(shape: list[int], *, value: Any = None) -> LoDTensor:
    value = np.float32(0) if value is None else value
    return filled(value.item(), value.dtype, shape)


@translates("Range", reads_values=True)
def steps(start: LoDTensor, limit: LoDTensor, delta: LoDTensor) -> LoDTensor:
    span, step = limit.item() - start.item(), delta.item()
    count = math.ceil(span / step) if start.dtype.kind == "f" else -(-span // step)
    return start + count_up(max(count, 0), start.dtype) * delta


@translates("Shape")
def shape_of(x: LoDTensor, *, start: int = 0, end: int | None = None) -> LoDTensor:
    return LoDTensor(np.array(x.shape[start:end], np.int64))


@translates("Size")
def size_of(x: LoDTensor) -> LoDTensor:
    return LoDTensor(np.array(math.prod(sizes(x)), np.int64))


@translates("ReduceProd", reads_values=True)
def product_of_sizes(
    x: LoDTensor, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> LoDTensor:
    chosen = tuple(axes) if axes else () if noop_with_empty_axes else None
    return LoDTensor(np.prod(x.data, chosen, x.dtype, keepdims=bool(keepdims)))


@translates("Reshape")
def reshape(x: LoDTensor, shape: list[int], *, allowzero: int = 0) -> LoDTensor:
    return x.reshape([n if n or allowzero else x.shape[at] for at, n in enumerate(shape)])


@translates("Flatten")
def flatten(x: LoDTensor, *, axis: int = 1) -> LoDTensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(math.prod(sizes(x)[:axis]), math.prod(sizes(x)[axis:]))


@translates("Squeeze")
def squeeze(x: LoDTensor, axes: list[int] | None = None) -> LoDTensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = axes_of(axes, x.ndim) if axes else ones
    if not set(dropped) <= set(ones):
        raise ValueError(f"the axes {axes} of shape {x.shape} must have size 1.")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@translates("Unsqueeze")
def unsqueeze(x: LoDTensor, axes: list[int] | int) -> LoDTensor:
    axes, shape = [axes] if isinstance(axes, int) else axes, list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@translates("Transpose")
def permute(x: LoDTensor, *, perm: list[int] | None = None) -> LoDTensor:
    return transpose(x, None if perm is None else axes_of(perm, x.ndim))


@translates("Expand")
def expand(x: LoDTensor, shape: list[int]) -> LoDTensor:
    return broadcast(x, filled(False, bool, np.broadcast_shapes(sizes(x), tuple(shape))))


@translates("Tile")
def tile(x: LoDTensor, repeats: list[int]) -> LoDTensor:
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
    split: list[int] | None = None,
    *,
    node: Node,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[LoDTensor]:
    count, total = len(node.outputs), sizes(x)[axis_of(axis, x.ndim)]
    if not split and num_outputs == count:
        piece = -(-total // count)
        split = [piece] * (count - 1) + [total - piece * (count - 1)]
    if (len(split) if split else num_outputs or count) != count:
        raise ValueError(f"it has {count} outputs, but asks for {split or num_outputs}.")
    return join.split(x, split or count, axis)


@translates("Slice")
def slice_of(
    x: LoDTensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> LoDTensor:
    key, count = [slice(None)] * x.ndim, len(starts)
    axes = axes_of(axes or list(range(count)), x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * count, strict=True):
        # Going backwards from before the first entry, ONNX takes that entry and Python none.
        key[axis] = slice(max(start, -sizes(x)[axis]), end, step)
    return x[tuple(key)]
