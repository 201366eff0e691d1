"""From the program for one sequence to that for a ragged batch, with no padding.

Ops that treat each step alike run on all rows at once. Those that work along the time axis become
sequence ops, and what has no time axis runs once for each sequence.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from lodtensor.core.op import Op, listed
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.interop.mapping import (
    RequireOp,
    Untraceable,
    dims,
    entry_for,
    for_one,
    mapped,
    treats_alike,
    varying_axis,
)
from lodtensor.interop.onnx.indexing import OrderOp
from lodtensor.interop.onnx.lengths import LONGEST, Lengths
from lodtensor.interop.onnx.shapes import count_up
from lodtensor.jit import sizes
from lodtensor.jit.planner import INT64
from lodtensor.jit.sizes import Dim, Size
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.convolution import ConvOp
from lodtensor.ops.cumulative import CumsumOp, cumsum
from lodtensor.ops.elementwise import maximum, where
from lodtensor.ops.index import EVERYTHING, IndexOp, TakeOp
from lodtensor.ops.join import ConcatOp, concat
from lodtensor.ops.levels import add_levels, rows
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.reduce import CountOp, ReduceOp
from lodtensor.ops.sequence.concat import SequenceConcatOp
from lodtensor.ops.sequence.convolution import SequenceConvOp
from lodtensor.ops.sequence.lookup import EmbeddingOp
from lodtensor.ops.sequence.pad import (
    SequencePadOp,
    SequenceUnpadOp,
    sequence_lengths,
    sequence_unpad,
)
from lodtensor.ops.sequence.pool import sequence_expand_as, sequence_pool
from lodtensor.ops.sequence.rearrange import SequenceReverseOp, sequence_reverse
from lodtensor.ops.sequence.running import SequenceCumsumOp, sequence_positions
from lodtensor.ops.shape import ReshapeOp, transpose
from lodtensor.ops.values import ClassesOp, ConstantOp, cast, constant
from lodtensor.ops.windows import FrameOp, WindowsOp


class Lifted(NamedTuple):
    """A value of one sequence, whose `spec` may have one axis that varies with its length.

    The tensor holds what one step has of it. If it `is_own`, it has that for every row, or without
    such an axis for every sequence, along a new first axis.
    """

    tensor: LoDTensor
    spec: Spec
    is_own: bool = True

    @property
    def axis(self) -> int | None:
        return varying_axis(self.spec.shape)


def line_of(spec: Spec) -> Size | None:
    """The symbol for the number of steps."""
    axis = varying_axis(spec.shape)
    return None if axis is None else sizes.symbol(*sizes.symbols(spec.shape[axis]))


def step_shape(spec: Spec) -> tuple[int, ...]:
    return tuple(n if type(n) is int else sum(n.terms.values()) for n in spec.shape)  # type: ignore[union-attr]


def shaped(x: LoDTensor, shape: Sequence[int]) -> LoDTensor:
    """Each row of x in a shape."""
    return x if x.row_shape == tuple(shape) else ReshapeOp(len(x.row_shape), tuple(shape))(x)


def _moved(x: LoDTensor, source: int, target: int) -> LoDTensor:
    order = [at for at in range(x.ndim) if at != source % x.ndim]
    order.insert(target, source % x.ndim)
    return transpose(x, order)


class Lifting:
    """`likes` has a ragged tensor for each symbol of `lengths`, which lends its LoD."""

    def __init__(self, lengths: Lengths, likes: dict[Size, LoDTensor]) -> None:
        self.lengths, self.likes, self.anchor = lengths, likes, next(iter(likes.values()))
        self.counts = sequence_lengths(self.anchor)
        self.checks: list[LoDTensor] = []  # flags without which the results do not hold

    def run(self, program: Program, inputs: Sequence[Lifted]) -> list[Lifted]:
        values = dict(zip(program.inputs, inputs, strict=True))
        for op in program.ops:
            operands, specs = [values[name] for name in op.inputs], []
            for name in op.outputs:
                shape, dtype, levels = program.specs[name].resized(self.lengths.simplest)
                if levels:  # it was unpadded to the length that it has anyway
                    shape = shape[0], operands[0].spec.shape[1], *shape[2:]
                specs.append(Spec(shape, dtype))
            traced = [program.specs[name] for name in op.inputs]
            values.update(zip(op.outputs, self.apply(op, operands, specs, traced), strict=True))
        return [values[name] for name in program.outputs]

    def like(self, spec: Spec) -> LoDTensor:
        line = line_of(spec)
        assert line is not None
        if line not in self.likes:
            nothing = RepeatOp()(constant(0, INT64, (2 * LONGEST, 0)), self.counts)
            counts = maximum(self.of_each(self.lengths.formulas[line]), 0)
            self.likes[line] = sequence_unpad(nothing, counts)
        return self.likes[line]

    def own(self, x: Lifted, spec: Spec | None = None) -> LoDTensor:
        """With an entry for each row of `spec`, or for each sequence if that has no time axis."""
        spec = spec or x.spec
        is_by_row = line_of(spec) is not None
        if not x.is_own:
            return RepeatOp()(x.tensor, rows(self.like(spec)) if is_by_row else self.counts)
        if is_by_row and x.axis is None:
            return rows(sequence_expand_as(x.tensor, self.like(spec)))
        return x.tensor

    def ragged(self, x: Lifted, spec: Spec | None = None) -> LoDTensor:
        return add_levels(self.own(x, spec), self.like(spec or x.spec), 1)

    def lifted(self, y: LoDTensor, spec: Spec) -> Lifted:
        if y.levels:
            self.likes.setdefault(line_of(spec), y)  # type: ignore[arg-type]
        return Lifted(shaped(rows(y), step_shape(spec)), spec)

    def of_each(self, size: Dim) -> LoDTensor:
        return self.lengths.of_each(size) + self.counts * 0

    def apply(
        self, op: Op, operands: list[Lifted], specs: list[Spec], traced: list[Spec]
    ) -> list[Lifted]:
        spec, line = specs[0], line_of(specs[0])
        if isinstance(op, OrderOp) and spec.shape[-1] == 1:  # exporters sort the batch by length
            return [Lifted(constant(0, INT64, step_shape(spec)), spec, False)]
        if isinstance(op, EmbeddingOp) and (operands[1].is_own or operands[1].axis):
            op, operands = TakeOp(-len(traced[1].shape)), operands[::-1]
        if (found := self.along_time(op, operands, specs, traced)) is not None:
            return found
        if line is None:  # what lends only its shape may lend that of one step
            operands = [
                x if op.reads(at) or x.axis is None else self.outline(x)
                for at, x in enumerate(operands)
            ]
        op, given = op.resized(self.lengths.simplest), [x.spec for x in operands]
        lines = {line_of(each) for each in (*given, *specs)} - {None}
        if len(lines) > 1 or (lines and not treats_alike(op, given, specs)):
            raise Untraceable(f"its {type(op).__name__} works along the time axis")
        op, own = for_one(op, given, 1 if line is None else line), [x.is_own for x in operands]
        tensors = [self.own(x, spec) if x.is_own else x.tensor for x in operands]
        results = mapped(op, tensors, own) if any(own) else listed(op(*tensors))
        return [Lifted(y, each, any(own)) for y, each in zip(results, specs, strict=True)]

    @staticmethod
    def outline(x: Lifted) -> Lifted:
        shape = step_shape(x.spec)
        return Lifted(constant(0, x.spec.dtype, shape), Spec(shape, x.spec.dtype), False)

    def along_time(
        self, op: Op, operands: list[Lifted], specs: list[Spec], traced: list[Spec]
    ) -> list[Lifted] | None:
        """The results of an op that needs a sequence op or the lengths, if it is one."""
        spec, y = specs[0], None
        x, axis = (operands[0], operands[0].axis) if operands else (None, None)
        is_stepwise = x is not None and axis is not None and x.spec.shape[axis] == line_of(x.spec)
        if isinstance(op, ConstantOp) and type(self.lengths.simplest(op.value)) is Size:  # type: ignore[arg-type]
            value = Lifted(cast(self.of_each(op.value), op.dtype), Spec((), spec.dtype))  # type: ignore[arg-type]
            one = Lifted(constant(1, spec.dtype, step_shape(spec)), spec, False)
            y = shaped(self.own(value, spec), [1] * len(spec.shape)) * one.tensor
        elif isinstance(op, CountOp) and axis is not None:
            spanned = sizes.product(traced[0].shape[at] for at in op.axes)  # type: ignore[misc]
            y = cast(maximum(self.of_each(spanned), 1), spec.dtype)
        elif isinstance(op, ClassesOp) and spec.shape[0] == line_of(spec):
            y = cast(sequence_positions(self.like(spec)), op.dtype)
        elif isinstance(op, IndexOp):
            return self.index(op, operands[0], spec, traced[0])
        elif isinstance(op, TakeOp):
            y = self.take(op, *operands)
        elif isinstance(op, ConcatOp) and varying_axis(spec.shape) == op.axis:
            y = SequenceConcatOp()(*(self.as_steps(each, op.axis) for each in operands))
        elif x is None or axis is None:
            return None
        elif isinstance(op, ReduceOp) and axis in op.axes and op.kind in ("sum", "max", "min"):
            y = sequence_pool(op(self.ragged(x)), op.kind)
        elif not is_stepwise:
            return None
        elif isinstance(op, RecurrentOp):
            return self.recurrence(op, operands, specs, bool(traced[0].levels))
        elif isinstance(op, SequenceUnpadOp) and x.spec.shape[:2] == (1, line_of(x.spec)):
            given = shaped(self.own(operands[1]), ())
            self.checks.append(given == sequence_lengths(self.like(x.spec)))
            return [x]
        elif isinstance(op, SequencePadOp) and spec.shape == x.spec.shape:
            return [x]
        elif isinstance(op, SequenceReverseOp):
            y = sequence_reverse(self.ragged(x))
        elif isinstance(op, CumsumOp) and op.axis == axis:
            y = SequenceCumsumOp(op.reverse)(self.ragged(x))
        elif isinstance(op, ConvOp | FrameOp | WindowsOp):
            y = self.sliding(op, operands, spec)
        return None if y is None else [self.lifted(y, spec)]

    def as_steps(self, x: Lifted, axis: int) -> LoDTensor:
        """As a ragged tensor along an axis, also if that has a fixed size."""
        if x.axis is not None:
            if x.spec.shape[axis] != line_of(x.spec):
                raise Untraceable("it joins sequences that have several entries for each step")
            return self.ragged(x)
        shape = list(step_shape(x.spec))
        count, shape[axis] = shape[axis], 1
        return shaped(sequence_unpad(_moved(self.own(x), axis, 1), self.of_each(count)), shape)

    def index(self, op: IndexOp, x: Lifted, spec: Spec, traced: Spec) -> list[Lifted] | None:
        simplest, axis = self.lengths.simplest, x.axis
        if axis is None:  # such as the first rows of a table of positions
            axes = range(-len(x.spec.shape), 0)
            keyed = [(a, op.index[at]) for a in axes if (at := entry_for(op, a)) is not None]
            open_ended = [a for a, k in keyed if isinstance(k, tuple) and Size in map(type, k)]
            if line_of(spec) is None or len(open_ended) != 1 or x.is_own:
                return None
            (axis,) = open_ended
        if (at := entry_for(op, axis)) is None:
            return None
        entry, size = op.index[at], traced.shape[axis]
        assert size is not None
        assert entry is not None
        if isinstance(entry, tuple):
            (start, count), step = sizes.slice_of(size, *entry), entry[2] or 1
        else:
            start, count, step = entry + size if type(entry) is int and entry < 0 else entry, 1, 1
        is_whole = simplest(count) == simplest(size)
        if x.axis is not None and ((is_whole and step == 1) or simplest(size) != line_of(x.spec)):
            return None
        key = *op.index[:at], EVERYTHING, *op.index[at + 1 :]
        rest = for_one(IndexOp(key).resized(simplest), [x.spec], 1)
        if x.axis is None:
            places = sequence_positions(self.like(spec)) * step
            places += sequence_expand_as(self.of_each(start), places)
            y = shaped(EmbeddingOp()(places, _moved(x.tensor, axis, 0)), _at_one(x.spec, axis))
        elif is_whole:
            y = sequence_reverse(self.ragged(x))
        elif simplest(count) == 1 and simplest(start) in (0, simplest(size - 1)):
            y = sequence_pool(self.ragged(x), "first" if simplest(start) == 0 else "last")
        elif simplest(count) == line_of(spec):
            y = self.windows(x, spec, start, step, 1)
        else:
            return None
        return [self.lifted(rest(y), spec)]

    def take(self, op: TakeOp, x: Lifted, indices: Lifted) -> LoDTensor | None:
        """Where each sequence picks from its own values, or from its own steps."""
        if x.axis != op.axis and not (x.axis is None and x.is_own and indices.is_own):
            return None
        table = _moved(self.own(x), op.axis, 1)
        counts = self.of_each(1) if x.axis is None else sequence_lengths(self.like(x.spec))
        counts *= step_shape(x.spec)[op.axis]
        table = ReshapeOp(table.ndim, (-1, *dims(table)[2:]))(table)
        rank = len(indices.spec.shape)
        count, first = (
            self.own(Lifted(shaped(each, [1] * rank), Spec((1,) * rank, INT64)), indices.spec)
            for each in (counts, cumsum(counts) - counts)
        )
        at = cast(self.own(indices), INT64)
        at = where(at < 0, at + count, at)
        y = EmbeddingOp()(where((at >= 0) & (at < count), at + first, -1), table)
        before = range(1 + rank, 1 + rank + len(x.spec.shape) + op.axis)
        return transpose(y, [0, *before, *range(1, 1 + rank), *range(before.stop, y.ndim)])

    def windows(
        self, x: Lifted, spec: Spec, start: Dim, stride: int, span: int, fill: float | None = None
    ) -> LoDTensor:
        """For each step of `spec`, `span` steps of x, which lie outside it only with a `fill`."""
        assert x.axis is not None
        like, counts = self.like(spec), sequence_lengths(self.like(x.spec))
        start_of, count, first = (
            rows(sequence_expand_as(each[:, None], like))
            for each in (self.of_each(start), counts, cumsum(counts) - counts)
        )
        at = rows(sequence_positions(like))[:, None] * stride + start_of + count_up(span)
        shape = list(step_shape(x.spec))
        del shape[x.axis]
        table, places = shaped(self.own(x), shape), at + first
        if fill is not None:
            table = concat([constant(fill, table.dtype, (1, *shape)), table], 0)
            places = where((at >= 0) & (at < count), places + 1, 0)
        y = EmbeddingOp()(places, table)
        return _moved(y, 1, y.ndim + x.axis)

    def sliding(
        self, op: ConvOp | FrameOp | WindowsOp, operands: list[Lifted], spec: Spec
    ) -> LoDTensor | None:
        """An op with windows or padding, if one of its axes is time."""
        x, *weights = operands
        assert x.axis is not None
        rank = len(op.stride if isinstance(op, WindowsOp) else op.padding)
        if not 0 <= (at := x.axis + rank + 1) < rank or any(w.is_own or w.axis for w in weights):
            return None
        shared, span, stride = [w.tensor for w in weights], 1, 1
        if isinstance(op, WindowsOp):
            span = (op.kernel[at] - 1) * op.dilation[at] + 1
            return op(self.windows(x, spec, 0, op.stride[at], span))
        before, after = op.padding[at]
        if isinstance(op, ConvOp):
            span, stride = op.geometry(shared[0]).window.spans[at], op.stride[at]
            *others, width = step_shape(x.spec)
            *kernel, depth, filters = dims(shared[0])
            is_plain = sizes.product(others) == 1 and sizes.product(kernel) == kernel[at]
            is_plain &= all(pair == (0, 0) for k, pair in enumerate(op.padding) if k != at)
            if is_plain and before + after == span - 1:  # then no window is copied
                along = SequenceConvOp((stride,), (op.dilation[at],), op.groups, -before)
                w = shared[0].reshape(kernel[at], depth, filters)
                return along(shaped(self.ragged(x), [width]), w, *shared[1:])
        fill = getattr(op, "fill", 0) if max(before, after) > 0 else None
        rest = dataclasses.replace(op, padding=(*op.padding[:at], (0, 0), *op.padding[at + 1 :]))
        return rest(self.windows(x, spec, -before, stride, span, fill), *shared)

    def recurrence(
        self, op: RecurrentOp, operands: list[Lifted], specs: list[Spec], was_ragged: bool
    ) -> list[Lifted] | None:
        first = operands[0].spec
        time = int(was_ragged or op.dense_layout == "batch_major")
        if first.shape[time] != line_of(first):
            return None
        if first.shape[1 - time] != 1 or any(x.is_own for x in op.roles(operands)[3]):
            raise Untraceable("it has a recurrence over several sequences for each one")
        inputs = []
        for at, x in enumerate(operands):
            if at < op.inlinks:
                inputs.append(shaped(self.ragged(x, first), step_shape(x.spec)[2:]))
            elif x.axis is not None:
                raise Untraceable("a recurrence reads a whole sequence at each step")
            elif op.is_weight(at):
                inputs.append(x.tensor)
            else:
                inputs.append(shaped(self.own(x), step_shape(x.spec)[1:]))
        results = dataclasses.replace(op, dense_layout="time_major")(*inputs)
        return list(map(self.lifted, results, specs))

    def checked(self, y: LoDTensor) -> LoDTensor:
        """A result, unless a sequence is one that the trace does not serve."""
        for flags in self.checks:
            y = RequireOp()(y, flags)
        return y


def _at_one(spec: Spec, axis: int) -> list[int]:
    shape = list(step_shape(spec))
    shape[axis] = 1
    return shape
