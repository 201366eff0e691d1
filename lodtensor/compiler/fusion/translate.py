"""What each op means inside the fused loop, where a row is a flat run of floats."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lodtensor.compiler.fusion.schedule import Timeline, Unfusable, Value
from lodtensor.core.graph import Call, Variable
from lodtensor.core.op import Op
from lodtensor.core.stepping import is_batched
from lodtensor.jit import math as formulas
from lodtensor.jit.plan import Length, Neutral
from lodtensor.ops import sequence
from lodtensor.ops.broadcast import BroadcastOp, RepeatOp, SumToOp
from lodtensor.ops.elementwise import PREDICATES, ElementwiseOp
from lodtensor.ops.index import IndexOp, UnindexOp, numpy_key
from lodtensor.ops.join import ConcatOp, SplitOp
from lodtensor.ops.reduce import ReduceOp
from lodtensor.ops.shape import ReshapeOp
from lodtensor.ops.values import CastOp, StopGradientOp, ZerosLikeOp

COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}

# rule(timeline, call, *values) gives the results; values of inputs that are not read are None.
RULES: dict[type[Op], Callable[..., Value | list[Value]]] = {}


def rule(*kinds: type[Op]) -> Callable[[Callable[..., Any]], None]:
    return lambda function: RULES.update(dict.fromkeys(kinds, function))


def row_shape(variable: Variable) -> Any:
    """The shape of one step's value, or of one of its positions."""
    shape = variable.row_shape if is_batched(variable) else variable.shape
    if None in shape or 0 in shape or variable.levels > is_batched(variable):
        raise Unfusable(f"a value of shape {variable.shape} has no fixed, non-zero width")
    return shape


def width(variable: Variable) -> int:
    return math.prod(row_shape(variable))


def computed(function: Any, *arguments: Value) -> Value:
    widest = max(each.width for each in arguments)
    if any(each.width not in (1, widest) for each in arguments):
        raise Unfusable("it broadcasts along only some axes of a matrix")
    return Value(widest, any(each.ragged for each in arguments), function, arguments)


def repeated(value: Value, like: Variable) -> Value:
    extent = width(like), like.levels > 0
    if value.width not in (1, extent[0]):
        raise Unfusable("it broadcasts along only some axes of a matrix")
    return value if value.extent == extent else Value(*extent, None, (value,))


def zeros(size: int, ragged: bool = False) -> Value:
    return Value(size, ragged, Neutral("add"))


def refuse_integers(call: Call) -> None:
    if any(each.dtype.kind in "iu" for each in call.operands):
        raise Unfusable("it computes on integers, which floats would round")


@rule(ElementwiseOp)
def _(timeline: Timeline, call: Any, *values: Value) -> Value:
    name, (result,) = call.op.function, call.results
    if not hasattr(formulas, name):
        raise Unfusable(f"there is no fused form of {name}")
    if result.dtype == bool and name not in (*PREDICATES, "where", "multiply"):
        raise Unfusable("it does arithmetic on booleans")
    if name != "where":
        refuse_integers(call)
    value = computed(name, *values)
    if value.width != width(result):
        raise Unfusable("it broadcasts along only some axes of a matrix")
    return value


@rule(ReshapeOp, StopGradientOp, RepeatOp, BroadcastOp)
def _(timeline: Timeline, call: Call, x: Value, *like: None) -> Value:
    return repeated(x, call.results[0])


@rule(CastOp)
def _(timeline: Timeline, call: Call, x: Value) -> Value:
    source, target = call.operands[0].dtype, call.results[0].dtype
    if source.kind == "f" and target.kind in "iu":
        raise Unfusable("it rounds to integers")
    if target.kind in "iu":
        refuse_integers(call)
    return computed("not_equal", x, zeros(1)) if target.kind == "b" else x


@rule(ZerosLikeOp)
def _(timeline: Timeline, call: Call, like: None) -> Value:
    return zeros(width(call.results[0]), call.results[0].levels > 0)


@rule(ReduceOp, SumToOp)
def _(timeline: Timeline, call: Any, x: Value, *like: None) -> Value:
    refuse_integers(call)
    size, kind = width(call.results[0]), getattr(call.op, "kind", "sum")
    if kind not in COMBINE or size not in (1, x.width):
        raise Unfusable("only the sum, maximum or minimum of a whole row can be fused")
    return timeline.fold_columns(x, COMBINE[kind]) if size == 1 else x


def require_adjacent(variable: Variable, axis: int) -> None:
    if math.prod(row_shape(variable)[:axis]) != 1:
        raise Unfusable("the pieces are not runs of adjacent columns")


@rule(SplitOp)
def _(timeline: Timeline, call: Any, x: Value) -> list[Value]:
    require_adjacent(call.operands[0], call.op.axis)
    sizes = [width(result) for result in call.results]
    offsets = itertools.accumulate(sizes, initial=0)
    return [timeline.columns(x, *piece) for piece in zip(offsets, sizes, strict=False)]


def pieces(call: Any, *values: Any) -> list[Value]:
    """What a concatenation, or the gradient of an index, is made of."""
    if isinstance(call.op, ConcatOp):
        require_adjacent(call.results[0], call.op.axis)
        return list(values)
    before = first_column(call.results[0], call.op.index)
    after = width(call.results[0]) - before - values[0].width
    return [each for each in (zeros(before), values[0], zeros(after)) if each.width]


JOINING = (ConcatOp, UnindexOp)


def first_column(whole: Variable, key: Any) -> int:
    columns = np.arange(width(whole)).reshape(row_shape(whole))[numpy_key(key)].ravel()
    if not columns.size or (np.diff(columns) != 1).any():
        raise Unfusable("the index does not pick a run of adjacent columns")
    return int(columns[0])


@rule(IndexOp)
def _(timeline: Timeline, call: Any, x: Value) -> Value:
    first = first_column(call.operands[0], call.op.index)
    return timeline.columns(x, first, width(call.results[0]))


def per_position(x: Value) -> Value:
    """x over the number of positions, or zero if there are none."""
    length = Value(1, function=Length())
    return computed("where", length, computed("divide", x, length), zeros(1))


@rule(sequence.SequenceExpandAsOp)
def _(timeline: Timeline, call: Any, x: Value, like: None) -> Value:
    kind = call.op.kind
    if x.ragged or kind not in ("sum", "mean"):
        raise Unfusable("only a plain repeat over a sub-sequence can be fused")
    return repeated(per_position(x) if kind == "mean" else x, call.results[0])


@rule(sequence.SequencePoolOp)
def _(timeline: Timeline, call: Any, x: Value) -> Value:
    refuse_integers(call)
    kind = call.op.kind
    if kind not in (*COMBINE, "mean") or call.op.pad_value != 0:
        raise Unfusable("only sum, mean, max and min pooling, padded with zero, can be fused")
    total = timeline.fold_positions(x, COMBINE.get(kind, "add"))
    if kind in ("max", "min"):
        return computed("where", Value(1, function=Length()), total, zeros(1))
    return per_position(total) if kind == "mean" else total


@rule(sequence.SequenceSoftmaxOp)
def _(timeline: Timeline, call: Call, x: Value) -> Value:
    peak = timeline.fold_positions(x, "maximum")
    is_masked = computed("equal", peak, Value(1, function=Neutral("maximum")))
    weights = computed("exp", computed("gap", x, computed("where", is_masked, zeros(1), peak)))
    return computed(
        "divide", weights, computed("add", timeline.fold_positions(weights, "add"), is_masked)
    )


@rule(sequence.SequenceSoftmaxGradientOp)
def _(timeline: Timeline, call: Call, d_out: Value, out: Value) -> Value:
    expected = timeline.fold_positions(computed("multiply", d_out, out), "add")
    return computed("multiply", out, computed("subtract", d_out, expected))
