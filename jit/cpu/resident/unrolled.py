"""A step of a few numbers as straight code: the state in registers, a sequence in each lane.

Sums run in order and nothing is contracted, so a sequence gets the same bits alone as in company.
"""

import functools

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from lodtensor.jit import cache, typed
from lodtensor.jit.cpu import simd
from lodtensor.jit.cpu.forms import Access, NestForm, Start
from lodtensor.jit.cpu.machine import I8, I32, I64
from lodtensor.jit.cpu.nests import BOOL, Function, Value, dtypes_of
from lodtensor.jit.cpu.resident import form as run
from lodtensor.jit.cpu.resident.form import StepForm
from lodtensor.jit.lanes import splat
from lodtensor.jit.plan import Compute, Fold, Load, Place, Require, Store, inputs_of
from lodtensor.jit.sizes import as_static


@functools.cache
def unrolled_address(form: StepForm, lanes: int) -> int:
    """The address of `kernel(frame, run, scratch)`. With several lanes, no sequence is empty."""
    return cache.compile_ir(
        repr((form, lanes)), lambda module, name: _Unrolled(module, name, form, lanes).emit()
    )


class _Unrolled(Function):
    def __init__(self, module: ir.Module, name: str, form: StepForm, lanes: int) -> None:
        super().__init__(module, name)
        self.form, self.lanes = form, lanes
        self.frame, self.run, _ = self.function.args
        self.rows = {Place.SEQUENCE: self.of_lanes(run.SEQUENCE)}
        self.values: dict[Start, Value] = {}  # of the elements that were stored or loaded
        self.fixed: dict[Start, Value] = {}  # likewise, those that no step changes

    def of_lanes(self, at: int) -> list[Value]:
        return [self.read(self.run, at + lane * run.SEQUENCE_WORDS) for lane in range(self.lanes)]

    def spread(self, value: Value) -> Value:
        return splat(self.builder, value, self.lanes) if self.lanes > 1 else value

    def joined(self, values: list[Value]) -> Value:
        total = self.spread(values[0])
        for lane, value in enumerate(values[1:], 1):
            total = self.builder.insert_element(total, value, I32(lane))
        return total

    def parted(self, value: Value) -> list[Value]:
        if self.lanes == 1:
            return [value]
        return [self.builder.extract_element(value, I32(lane)) for lane in range(self.lanes)]

    def emit(self) -> None:
        """A lane whose sequence has ended repeats its last step, which changes nothing."""
        builder, firsts, counts = self.builder, self.of_lanes(run.ROW), self.of_lanes(run.STEPS)
        row_step, steps = self.read(self.run, run.ROW_STEP), functools.reduce(self.larger, counts)
        lasts = [builder.sub(count, I64(1)) for count in counts]
        self.nests(self.form.boot)
        states = {key: value for key, value in self.values.items() if key.place is Place.SLOT}
        held, latest = (
            {key: cgutils.alloca_once_value(builder, value) for key, value in states.items()}
            for _ in range(2)
        )
        with cgutils.for_range_slice(builder, I64(0), steps, I64(1)) as (turn, _):
            turns = [self.smaller(turn, last) for last in lasts] if self.lanes > 1 else [turn]
            pairs = zip(firsts, turns, strict=True)
            self.rows[Place.ROW] = [builder.add(a, builder.mul(b, row_step)) for a, b in pairs]
            before = {key: builder.load(place) for key, place in held.items()}
            self.values = dict(before)
            self.nests(self.form.step)
            goes_on = builder.icmp_signed("<", self.spread(turn), self.joined(lasts))
            for key, old in before.items():
                builder.store(new := self.values[key], latest[key])
                builder.store(builder.select(goes_on, new, old) if lasts[1:] else new, held[key])
        self.values = {key: builder.load(place) for key, place in latest.items()}
        self.nests(self.form.final)
        builder.ret_void()

    def nests(self, nests: tuple[NestForm, ...]) -> None:
        for nest in nests:
            totals: dict[tuple[Access, Start], Value] = {}
            for index in np.ndindex(*as_static(nest.extents)):
                self.element(nest, index, totals)
            for (view, at), total in totals.items():
                self.store(view, at, total)

    def element(
        self, nest: NestForm, index: tuple[int, ...], totals: dict[tuple[Access, Start], Value]
    ) -> None:
        builder, dtypes, values = self.builder, dtypes_of(nest), list[Value]()
        for each, dtype in zip(nest.statements, dtypes, strict=True):
            given, value = [values[at] for at in inputs_of(each)], None
            if isinstance(each, Compute):
                last = dtypes[each.arguments[-1]]
                value = typed.apply(builder, each.function, last, dtype, *given)
            elif isinstance(each, Require):
                self.require(*given)
            else:
                view = each.view
                assert isinstance(view.start, Start)
                unit = view.dtype.itemsize if view.kind == "address" else 1
                offset = view.start.offset + int(np.dot(index, as_static(view.strides))) * unit
                at = view.start._replace(offset=offset)
                if isinstance(each, Load):
                    value = self.gather(view, at, *given) if given else self.load(view, at)
                elif isinstance(each, Store):
                    old = self.load(view, at) if each.combine else None
                    self.store(view, at, self.combined(each, old, *given))
                else:
                    totals[view, at] = self.combined(each, totals.get((view, at)), *given)
            values.append(value)

    def combined(self, each: Store[Access] | Fold[Access], old: Value | None, new: Value) -> Value:
        if old is None or each.combine is None:
            return new
        return typed.apply(self.builder, each.combine, each.view.dtype, each.view.dtype, old, new)

    def pointers(self, view: Access, at: Start) -> list[Value]:
        """One for each lane, or one for all."""
        builder, element = self.builder, simd.stored_type(view.dtype).as_pointer()
        start, pitch = builder.add(self.word(at.word), I64(at.offset)), self.word(at.pitch)
        rows = self.rows[at.place] if at.pitch else [I64(0)]
        return [builder.inttoptr(builder.add(start, builder.mul(r, pitch)), element) for r in rows]

    def fetch(self, view: Access, pointers: list[Value]) -> Value:
        value = self.joined([self.builder.load(each) for each in pointers])
        is_flag = view.dtype == BOOL
        return self.builder.icmp_unsigned("!=", value, value.type(None)) if is_flag else value

    def load(self, view: Access, at: Start) -> Value:
        if at.place in (Place.SLOT, Place.ROW):
            if at not in self.values:
                self.values[at] = self.fetch(view, self.pointers(view, at))
            return self.values[at]
        if at not in self.fixed:
            number = None if at.word is None else self.word(at.word)
            with self.builder.goto_entry_block():
                if view.kind == "address":
                    self.fixed[at] = self.fetch(view, self.pointers(view, at))
                else:
                    value = I64(at.offset) if number is None else self.number(view, number)
                    self.fixed[at] = self.spread(value)
        return self.fixed[at]

    def gather(self, view: Access, at: Start, index: Value) -> Value:
        builder = self.builder
        if at.place is not Place.SLOT:
            pointers = self.pointers(view, at)
            pairs = zip(pointers * (self.lanes // len(pointers)), self.parted(index), strict=True)
            return self.fetch(view, [builder.gep(pointer, [own]) for pointer, own in pairs])
        # Registers have no addresses, so it is a choice among all that the index could mean.
        total = self.values[at]
        for other, value in self.values.items():
            if other.place is Place.SLOT and value.type == total.type:
                distance = index.type((other.offset - at.offset) // view.dtype.itemsize)
                total = builder.select(builder.icmp_signed("==", index, distance), value, total)
        return total

    def store(self, view: Access, at: Start, value: Value) -> None:
        self.values[at] = value
        if at.place is not Place.SLOT:
            if view.dtype == BOOL:
                value = self.builder.zext(value, typed.shaped_like(value, I8))
            for own, pointer in zip(self.parted(value), self.pointers(view, at), strict=False):
                self.builder.store(own, pointer)
