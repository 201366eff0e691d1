"""From the form of a stage to a task (see `sharing`), whose items are equal shares of its rows."""

import functools

from llvmlite import ir
from numba.core import cgutils

from lodtensor.jit import cache
from lodtensor.jit.cpu import forms, frame
from lodtensor.jit.cpu.forms import Access, Length, NestForm, StageForm, Word
from lodtensor.jit.cpu.machine import I8, I64, WORD, prefetch
from lodtensor.jit.cpu.nests import Function, Loops, Value
from lodtensor.jit.plan import Place


@functools.cache
def stage_address(form: StageForm) -> int:
    return cache.compile_ir(repr(form), lambda module, name: _Task(module, name, form).emit())


class _Task(Function):
    def __init__(self, module: ir.Module, name: str, form: StageForm) -> None:
        super().__init__(module, name)
        self.form, self.job = form, self.function.args[0]
        self.frame = self.read(self.job, frame.VIEWS)
        self.table = self.read(self.job, frame.TABLE)

    def emit(self) -> None:
        builder, (_, start, stop) = self.builder, self.function.args
        count, shares = self.read(self.job, frame.COUNT), self.read(self.job, frame.SHARES)
        # Where rows lie along the lanes, each share begins on a whole vector.
        unit = max(nest.lanes if nest.extents[-1] is None else 1 for nest in self.form.nests)

        def boundary(share: Value) -> Value:
            row = builder.add(builder.udiv(builder.mul(count, share), shares), I64(unit - 1))
            return self.smaller(builder.and_(row, I64(-unit)), count)

        own = builder.mul(start, self.word(Word(forms.LOCAL_BYTES)))
        self.locals = builder.add(self.word(Word(forms.LOCALS)), own)
        begin, end, group = boundary(start), boundary(stop), self.word(Word(forms.GROUP))
        with cgutils.for_range_slice(builder, begin, end, group) as (first, _):
            last = builder.add(first, self.smaller(group, builder.sub(end, first)))
            for nest in self.form.nests:
                _RowLoops(self, nest, first, last).emit(0)
        builder.ret_void()


class _RowLoops(Loops):
    """A nest on some of its rows."""

    task: _Task

    def __init__(self, task: _Task, form: NestForm, first: Value, last: Value) -> None:
        super().__init__(task, form)
        self.rows = first, last
        self.ahead: dict[Access, Value] = {}  # the bytes from this row of a view to the next

    def enter_row(self) -> None:
        builder, task = self.builder, self.task
        if not task.form.is_in_scan:
            return
        entry = builder.add(task.table, builder.mul(self.indices[0], I64(frame.ENTRY_BYTES)))
        self.sequence = task.read(entry, int(Place.SEQUENCE))
        for each in self.form.statements:
            if (view := getattr(each, "view", None)) and view.place is not Place.WHOLE:
                if view.source:
                    row = task.read(task.word(view.source), self.sequence)
                else:
                    row = task.read(entry, int(view.place))
                step = builder.mul(row, task.word(view.strides[0]))
                self.bases[view] = builder.add(task.word(view.start), step)
                if view.place is Place.ROW:
                    following = task.read(entry, frame.ENTRY_BYTES // WORD + int(Place.ROW))
                    self.ahead[view] = builder.mul(
                        builder.sub(following, row), task.word(view.strides[0])
                    )

    def pointer(self, view: Access, offset: Value) -> Value:
        """A step's rows lie far apart, so the processor cannot guess the next one."""
        builder, at = self.builder, super().pointer(view, offset)
        if view in self.ahead and not isinstance(at.type, ir.VectorType):
            prefetch(builder, builder.gep(builder.bitcast(at, I8.as_pointer()), [self.ahead[view]]))
        return at

    def bounds(self, axis: int) -> tuple[Value, Value]:
        builder, task, extent = self.builder, self.task, self.form.extents[axis]
        if isinstance(extent, Length):
            offsets, after = task.word(Word(extent.at)), builder.add(self.sequence, I64(1))
            return I64(0), builder.sub(task.read(offsets, after), task.read(offsets, self.sequence))
        return self.rows if extent is None else (I64(0), task.word(extent))

    def base(self, view: Access) -> Value:
        """Local values lie in the share's own memory, which begins at the group's first row."""
        builder, base = self.builder, super().base(view)
        if view.place is not Place.LOCAL:
            return base
        pitch = builder.mul(self.task.word(view.strides[0]), I64(view.dtype.itemsize))
        return builder.sub(builder.add(self.task.locals, base), builder.mul(self.rows[0], pitch))
