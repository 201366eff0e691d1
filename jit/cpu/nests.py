"""From the form of a nest to loops on explicit vectors.

LLVM's IR is written directly, which takes milliseconds where numba's typing would take a second.
"""

import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from lodtensor.jit import typed
from lodtensor.jit.cpu import forms, simd
from lodtensor.jit.cpu.forms import Access, Amount, NestForm, Word
from lodtensor.jit.cpu.machine import I8, I32, I64, VOID, word_at
from lodtensor.jit.foreign import Value
from lodtensor.jit.lanes import splat
from lodtensor.jit.plan import Compute, DType, Fold, Load, Require, Store, inputs_of

BOOL, INT64, FLOAT64 = map(np.dtype, (bool, np.int64, np.float64))


class Function:
    """A function of three words that is being written. Subclasses say where its `frame` is."""

    frame: Value
    contracts = False  # whether a product and a sum may be rounded once

    def __init__(self, module: ir.Module, name: str) -> None:
        self.function = ir.Function(module, ir.FunctionType(VOID, [I64] * 3), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.words: dict[int, Value] = {}

    def read(self, address: Value, index: int | Value) -> Value:
        index = I64(index) if isinstance(index, int) else index
        return self.builder.load(self.builder.gep(word_at(self.builder, address), [index]))

    def word(self, word: Amount) -> Value:
        """A word of the frame, read once and for all, or a constant."""
        if isinstance(word, int):
            return I64(word)
        assert isinstance(word, Word)  # subclasses see to the others
        if word.at not in self.words:
            with self.builder.goto_entry_block():
                self.words[word.at] = self.read(self.frame, word.at)
        return self.words[word.at]

    def smaller(self, a: Value, b: Value) -> Value:
        return typed.apply(self.builder, "minimum", INT64, INT64, a, b)

    def larger(self, a: Value, b: Value) -> Value:
        return typed.apply(self.builder, "maximum", INT64, INT64, a, b)

    def number(self, view: Access, word: Value) -> Value:
        """The value of a view whose elements are all the number in a word."""
        if view.kind == "whole":
            return typed.cast(self.builder, word, INT64, view.dtype)
        real = self.builder.bitcast(word, ir.DoubleType())
        return typed.cast(self.builder, real, FLOAT64, view.dtype)

    def require(self, flags: Value) -> None:
        builder, is_vector = self.builder, isinstance(flags.type, ir.VectorType)
        holds = simd.folded(builder, flags, builder.and_) if is_vector else flags
        with builder.if_then(builder.not_(holds), likely=False):
            builder.store(I64(1), word_at(builder, self.word(Word(forms.FAILED))))


def dtypes_of(form: NestForm) -> list[DType]:
    return [
        BOOL
        if isinstance(each, Require)
        else each.dtype
        if isinstance(each, Compute)
        else each.view.dtype
        for each in form.statements
    ]


class Loops:
    """The loops of one nest, reduced ones innermost. A statement goes in the outermost it can."""

    def __init__(self, task: Function, form: NestForm) -> None:
        self.task, self.builder, self.form = task, task.builder, form
        rank = len(form.extents)
        self.order = sorted(range(rank), key=lambda axis: axis in form.reduced)
        self.across = rank - 1 if form.lanes > 1 else None  # the axis along the lanes
        self.axes: list[set[int]] = []  # along which each statement's value varies
        self.dtypes = dtypes_of(form)
        for each in form.statements:
            axes = set().union(*(self.axes[at] for at in inputs_of(each)))
            if isinstance(each, Load):
                axes.update(axis for axis, stride in enumerate(each.view.strides) if stride != 0)
            is_value = isinstance(each, Load | Compute)
            self.axes.append(axes if is_value else set(range(rank)))
        self.values: dict[int, Value] = {}
        self.indices: dict[int, Value] = {}
        self.bases: dict[Access, Value] = {}  # of this row, for the views that the table places
        self.folds = {at: each for at, each in enumerate(form.statements) if isinstance(each, Fold)}
        self.totals: dict[int, list[Value]] = {}  # of each fold, one for each chain
        self.mask: Value | None = None  # the lanes that count, in the last vector of an axis

    def emit(self, depth: int) -> None:
        form, entered = self.form, set(self.order[:depth])
        if depth == 1:
            self.enter_row()
        for at, axes in enumerate(self.axes):
            if axes <= entered and (not depth or self.order[depth - 1] in axes):
                self.values[at] = self.statement(at)
        folds = depth == len(self.order) - len(form.reduced) and form.reduced
        folding = list(self.folds) if folds else []
        for at in folding:
            self.begin_fold(at)
        if depth < len(self.order):
            self.loop(self.order[depth], lambda: self.emit(depth + 1))
        for at in folding:
            self.end_fold(at)

    def enter_row(self) -> None:
        """Called once the first axis has an index."""

    def bounds(self, axis: int) -> tuple[Value, Value]:
        return I64(0), self.task.word(self.form.extents[axis])

    def loop(self, axis: int, body: Callable[[], None]) -> None:
        builder, (start, stop) = self.builder, self.bounds(axis)
        step = self.form.lanes if axis == self.across else 1
        end = builder.sub(stop, builder.urem(builder.sub(stop, start), I64(step)))
        with cgutils.for_range_slice(builder, start, end, I64(step)) as (self.indices[axis], _):
            body()
        if axis == self.across and self.form.has_tail:
            with builder.if_then(builder.icmp_signed("<", end, stop)):
                self.indices[axis] = end
                self.mask = simd.first_lanes(builder, builder.sub(stop, end), step)
                body()
                self.mask = None

    def spread(self, value: Value) -> Value:
        is_ready = self.across is None or isinstance(value.type, ir.VectorType)
        return value if is_ready else splat(self.builder, value, self.form.lanes)

    def statement(self, at: int) -> Value:
        builder, each, dtype = self.builder, self.form.statements[at], self.dtypes[at]
        values = [self.values[own] for own in inputs_of(each)]
        if isinstance(each, Load):
            return self.load(each.view, *values)
        values = list(map(self.spread, values)) if self.across in self.axes[at] else values
        if isinstance(each, Compute):
            return self.apply(each.function, self.dtypes[each.arguments[-1]], dtype, *values)
        (value,) = values
        if isinstance(each, Require):
            value = value if self.mask is None else builder.or_(value, builder.not_(self.mask))
            self.task.require(value)
        elif isinstance(each, Fold):
            wide, (total, *others) = self.fold_dtype(at), map(builder.load, self.totals[at])
            value = typed.cast(builder, value, dtype, wide)
            new = self.apply(each.combine, wide, wide, total, value)
            new = new if self.mask is None else builder.select(self.mask, new, total)
            for own, place in zip([*others, new], self.totals[at], strict=True):
                builder.store(own, place)
        elif isinstance(each, Store) and each.combine:
            old = self.spread(self.load(each.view))
            self.store(each.view, self.apply(each.combine, dtype, dtype, old, value))
        else:
            self.store(each.view, value)
        return None

    def apply(self, function: str, dtype: DType, result: DType, *values: Value) -> Value:
        value = typed.apply(self.builder, function, dtype, result, *values)
        if (
            self.task.contracts
            and dtype.kind == "f"
            and function in ("add", "subtract", "multiply")
        ):
            value.flags.append("contract")
        return value

    def fold_dtype(self, at: int) -> DType:
        is_sum = self.folds[at].combine == "add" and self.dtypes[at].kind == "f"
        return FLOAT64 if is_sum and self.form.is_long else self.dtypes[at]

    def begin_fold(self, at: int) -> None:
        dtype, combine = self.fold_dtype(at), self.folds[at].combine
        start = self.spread(typed.element_type(dtype)(typed.neutral(combine, dtype)))
        chains = range(self.form.chains)
        self.totals[at] = [cgutils.alloca_once_value(self.builder, start) for _ in chains]

    def end_fold(self, at: int) -> None:
        builder, fold, wide = self.builder, self.folds[at], self.fold_dtype(at)
        combine = functools.partial(typed.apply, builder, fold.combine, wide, wide)
        total = functools.reduce(combine, map(builder.load, self.totals[at]))
        if self.across in self.form.reduced:
            total = simd.folded(builder, total, combine)
        self.store(fold.view, typed.cast(builder, total, wide, self.dtypes[at]))

    def position(self, view: Access, index: Value | None = None) -> tuple[Value, bool]:
        """The offset of the first lane's element, or those of all if they are not adjacent.

        Also whether it differs from lane to lane.
        """
        builder, total = self.builder, I64(0)
        for axis, stride in enumerate(view.strides):
            if stride != 0 and not (axis == 0 and view in self.bases):
                total = builder.add(total, builder.mul(self.indices[axis], self.task.word(stride)))
        step = 0 if self.across is None else view.strides[self.across]
        is_scattered = index is not None and isinstance(index.type, ir.VectorType)
        if is_scattered or step not in (0, 1) or (step == 1 and view.kind == "count"):
            lanes = ir.VectorType(I64, self.form.lanes)(list(range(self.form.lanes)))
            total = builder.add(
                self.spread(total), builder.mul(lanes, self.spread(self.task.word(step)))
            )
            index = None if index is None else self.spread(index)
        return total if index is None else builder.add(total, index), step != 0 or is_scattered

    def base(self, view: Access) -> Value:
        return self.bases.get(view) or self.task.word(view.start)

    def pointer(self, view: Access, offset: Value) -> Value:
        builder, base = self.builder, self.base(view)
        element = simd.stored_type(view.dtype).as_pointer()
        if not isinstance(offset.type, ir.VectorType):
            return builder.gep(builder.inttoptr(base, element), [offset])
        places = builder.mul(offset, self.spread(I64(view.dtype.itemsize)))
        addresses = builder.add(self.spread(base), places)
        return builder.inttoptr(addresses, ir.VectorType(element, self.form.lanes))

    def load(self, view: Access, index: Value | None = None) -> Value:
        builder, start = self.builder, self.task.word(view.start)
        if view.kind in ("real", "whole"):
            return self.task.number(view, start)
        offset, varies = self.position(view, index)
        if view.kind == "count":
            return builder.add(self.spread(start) if varies else start, offset)
        at, element = self.pointer(view, offset), simd.stored_type(view.dtype)
        if varies:
            value = simd.read(builder, at, ir.VectorType(element, self.form.lanes), self.mask)
        else:
            value = builder.load(at)
        return builder.icmp_unsigned("!=", value, value.type(None)) if view.dtype == BOOL else value

    def store(self, view: Access, value: Value) -> None:
        builder, (offset, varies) = self.builder, self.position(view)
        if view.dtype == BOOL:
            value = builder.zext(value, typed.shaped_like(value, I8))
        if varies:
            simd.write(builder, self.pointer(view, offset), value, self.mask)
        else:  # a vector here is the only row's, in the first lane
            is_vector = isinstance(value.type, ir.VectorType)
            value = builder.extract_element(value, I32(0)) if is_vector else value
            builder.store(value, self.pointer(view, offset))
