"""From the form of a resident step to a function `kernel(frame, run, scratch)`."""

import functools

from llvmlite import ir
from numba.core import cgutils

from lodtensor.jit import cache
from lodtensor.jit.cpu.forms import Amount, NestForm, Start
from lodtensor.jit.cpu.machine import I64
from lodtensor.jit.cpu.nests import Function, Loops, Value
from lodtensor.jit.cpu.resident import form as run
from lodtensor.jit.cpu.resident.form import StepForm
from lodtensor.jit.plan import Place


@functools.cache
def strip_address(form: StepForm) -> int:
    return cache.compile_ir(repr(form), lambda module, name: _Strip(module, name, form).emit())


class _Strip(Function):
    """Runs one strip of one sequence, with vectors along its columns."""

    def __init__(self, module: ir.Module, name: str, form: StepForm) -> None:
        super().__init__(module, name)
        self.form, self.contracts = form, form.has_matrices
        self.frame, self.run, scratch = self.function.args
        self.bases = {Place.SLOT: scratch}
        self.rows = {Place.SEQUENCE: self.read(self.run, run.SEQUENCE)}
        self.strip, rest = [], self.read(self.run, run.STRIP)
        for count in form.strips:
            self.strip.append(self.builder.urem(rest, I64(count)))
            rest = self.builder.udiv(rest, I64(count))

    def word(self, word: Amount) -> Value:
        if not isinstance(word, Start):
            return super().word(word)
        builder = self.builder
        total = super().word(word.word) if word.word else self.bases.get(word.place, I64(0))
        terms = [*zip(self.strip, word.shifts, strict=True), (I64(1), word.offset)]
        for index, step in [*terms, (self.rows.get(word.place), word.pitch)]:
            total = builder.add(total, builder.mul(index, super().word(step))) if step else total
        return total

    def nests(self, nests: tuple[NestForm, ...]) -> None:
        for nest in nests:
            Loops(self, nest).emit(0)

    def emit(self) -> None:
        builder = self.builder
        is_first, is_last, steps, row, row_step, window, window_step = (
            self.read(self.run, at)
            for at in (
                *(run.IS_FIRST, run.IS_LAST, run.STEPS),
                *(run.ROW, run.ROW_STEP, run.WINDOW, run.WINDOW_STEP),
            )
        )
        with builder.if_then(builder.icmp_signed("!=", is_first, I64(0))):
            self.nests(self.form.boot)
        with cgutils.for_range_slice(builder, I64(0), steps, I64(1)) as (turn, _):
            self.rows[Place.ROW] = builder.add(row, builder.mul(turn, row_step))
            self.bases[Place.WINDOW] = builder.add(window, builder.mul(turn, window_step))
            self.nests(self.form.step)
        with builder.if_then(builder.icmp_signed("!=", is_last, I64(0))):
            self.nests(self.form.final)
        builder.ret_void()
