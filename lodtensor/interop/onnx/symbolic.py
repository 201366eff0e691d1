"""Shape arithmetic on sizes that are symbols, so that one trace serves all shapes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np

from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.interop.onnx.known import Known, Sizes, in_numbers
from lodtensor.interop.onnx.reading import Node, dtype_of
from lodtensor.interop.onnx.shapes import axes_of
from lodtensor.interop.onnx.table import TRANSLATIONS, translates
from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import DType
from lodtensor.jit.planner import INT64
from lodtensor.jit.sizes import Dim, Size

# Past these, which no exporter's shapes come near, sizes are treated as any other numbers.
MOST_ELEMENTS, LONGEST_TEXT = 64, 200


def _sign(size: Dim) -> int:
    return 1 if size >= 0 else -1


def _divide(a: Dim, b: Dim) -> Dim:
    """Rounding towards zero."""
    if sizes.equal(b, 0):
        raise ZeroDivisionError("an integer divisor is 0.")
    return (a * _sign(a)) // (b * _sign(b)) * _sign(a) * _sign(b)


def _modulo(a: Dim, b: Dim, fmod: int = 0) -> Dim:
    rest = a - _divide(a, b) * b
    return rest if fmod or _sign(a) == _sign(b) else a % b


ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Abs": lambda a: sizes.most(a, -a),
    "Add": operator.add,
    "Div": _divide,
    "Max": sizes.most,
    "Min": sizes.least,
    "Mod": _modulo,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Sum": lambda *terms: sum(terms),
    "Where": lambda flag, a, b: a if flag else b,
}
# An answer that is not the same for all sizes becomes a condition of the trace.
COMPARISONS: dict[str, Callable[[Dim, Dim], bool]] = {
    "Equal": sizes.equal,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
# These only move the elements of their first input, or for Concat of all.
MOVES = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}


class _NotSymbolic(Exception):
    """The node needs numbers."""


def _objects(items: object) -> Array:
    """`np.array` would ask each symbol for its value."""
    if isinstance(items, np.ndarray):
        return items
    if isinstance(items, list | tuple):
        return np.fromiter(items, object, len(items))
    return np.fromiter([items], object, 1).reshape(())


def _known(items: object, dtype: DType) -> Known:
    """Numbers if no symbol is left. Anything that would wrap around in its dtype is refused."""
    array = _objects(items)
    if dtype.kind == "b":
        return array.astype(bool)
    limits = np.iinfo(dtype)
    settled = list(map(sizes.settled, array.flat))
    for item in settled:
        is_axis = sizes.text(item).isidentifier() and dtype == np.int64
        if len(sizes.text(item)) > LONGEST_TEXT or not (
            is_axis or limits.min <= item <= limits.max
        ):
            raise _NotSymbolic
    array = _objects(settled).reshape(array.shape)
    return Sizes(array, dtype) if Size in map(type, settled) else array.astype(dtype)


def _items(value: Known) -> Array:
    if isinstance(value, Sizes):
        return value.items
    if value.dtype.kind == "f" or value.size > MOST_ELEMENTS:
        raise _NotSymbolic
    return value.astype(object)


def known_of(items: object, dtype: DType = INT64) -> Known:
    try:
        return _known(items, dtype)
    except _NotSymbolic:
        return in_numbers(Sizes(_objects(items), dtype))


@translates("Shape")
def shape_of(x: LoDTensor | Known, *, start: int = 0, end: int | None = None) -> Known:
    return known_of(x.shape[start:end])


@translates("Size")
def size_of(x: LoDTensor | Known) -> Known:
    return known_of(sizes.product(x.shape))  # type: ignore[arg-type]


def computed(node: Node, inputs: list[Known | None]) -> dict[str, Known] | None:
    """A node's results for known inputs that hold symbols, or None if it needs numbers."""
    try:
        if node.kind in MOVES:
            return _moved(node, inputs)
        return {node.outputs[0]: _result(node, *(each for each in inputs if each is not None))}
    except _NotSymbolic:
        return None


def _result(node: Node, *inputs: Known) -> Known:
    if node.kind in ("Cast", "CastLike"):
        dtype = inputs[1].dtype if inputs[1:] else dtype_of(node.attributes["to"], "the result")
        if dtype.kind in "iu":
            return _known(_items(inputs[0]), dtype)
    elif node.kind in REDUCTIONS:
        return _reduced(node, *inputs)
    elif function := ARITHMETIC.get(node.kind) or COMPARISONS.get(node.kind):
        operands, numbers = list(map(_items, inputs)), inputs[node.kind == "Where" :]
        is_alike = all(each.dtype == numbers[0].dtype for each in numbers)
        if is_alike and np.broadcast(*operands).size <= MOST_ELEMENTS:
            each = np.frompyfunc(functools.partial(function, **node.attributes), len(inputs), 1)
            dtype = np.dtype(bool) if node.kind in COMPARISONS else numbers[0].dtype
            return _known(each(*operands), dtype)
    raise _NotSymbolic


def _reduced(node: Node, x: Known, axes: Known | None = None) -> Known:
    items, options = _items(x), node.attributes
    if isinstance(axes, Sizes) or options.get("noop_with_empty_axes"):
        raise _NotSymbolic
    chosen = axes_of(options.get("axes", []) if axes is None else axes.tolist(), items.ndim)
    combine = np.frompyfunc(ARITHMETIC[REDUCTIONS[node.kind]], 2, 1, identity=None)
    keepdims = bool(options.get("keepdims", 1))
    return _known(combine.reduce(items, tuple(chosen) or None, keepdims=keepdims), x.dtype)


def _moved(node: Node, inputs: list[Known | None]) -> dict[str, Known]:
    """The ordinary translation moves the positions of the elements, and they follow."""
    translation, pool = TRANSLATIONS[node.kind], list[Dim]()
    operands: list[object] = []
    dtypes = set()
    for at, each in enumerate(inputs):
        if each is not None and (at == 0 or node.kind == "Concat"):
            items = _items(each)
            operands.append(wrap(np.arange(len(pool), len(pool) + items.size).reshape(items.shape)))
            pool += items.flat
            dtypes.add(each.dtype)
        elif isinstance(each, Sizes):
            raise _NotSymbolic
        else:
            operands.append(translation.operand(at, each))
    results: dict[str, LoDTensor] = translation(node, operands)
    if len(dtypes) > 1 or any(y.data.size > MOST_ELEMENTS for y in results.values()):
        raise _NotSymbolic
    (dtype,), items = dtypes, _objects(pool)
    return {name: _known(items[y.data], dtype) for name, y in results.items()}
