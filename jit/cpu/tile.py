"""The register tile: a few rows times a few panels of packed weights.

A panel is two vectors wide, and lies row after row of the depth. Every element is one chain of
multiply-adds in depth order, whatever the tile's shape, so results never depend on the batch.
In int8, a word of integers takes the place of each float.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lodtensor.jit.cpu import int8, target
from lodtensor.jit.cpu.machine import I32, I64, VOID, intrinsic, word_at
from lodtensor.jit.cpu.simd import emit_load, emit_store
from lodtensor.jit.foreign import (
    Builder,
    Context,
    LlvmType,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)
from lodtensor.jit.lanes import Lanes, splat

PANEL_VECTORS = 2
PANEL_BYTES = PANEL_VECTORS * target.VECTOR_BYTES
MOST_ROWS = 6
MOST_SUMS = target.VECTOR_REGISTERS * 3 // 4  # the other registers hold operands

# `rows` points to MOST_ROWS addresses of each kind. With START's first at zero, sums start at zero.
OUT, START, X = (kind * MOST_ROWS for kind in range(3))


def widths(height: int) -> list[int]:
    """How many vectors a tile takes at once. Few rows need more, to keep the pipeline full.

    An odd width follows the next larger one, so it can only be the last tile of a row.
    """
    return [width for width in (8, 4, 3, 2, 1) if height * (width + width % 2) <= MOST_SUMS]


@intrinsic
def sweep(typing: Typing, real: NumbaType, arguments: NumbaType) -> Overload:
    """out = start + x @ weights for `height` rows and the columns from `first` to `stop`.

    `arguments` is (height, rows, x_step, weights, depth, first, stop). `first` begins a panel.
    `real` is the dtype of the packed weights. For windows, (jumps, run) follow: the depth is then
    runs of that many terms, and `jumps` points to their number and their offsets in a row of x.
    """
    count = len(arguments)

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        element = context.get_value_type(real.instance_type)
        vector = ir.VectorType(element, target.VECTOR_BYTES * 8 // real.instance_type.bitwidth)
        name = f"lodtensor_sweep_{element}_{count}"
        function = builder.module.globals.get(name) or _define(builder.module, name, vector, count)
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(real, types.UniTuple(types.int64, count)), lower


def _define(module: ir.Module, name: str, vector: LlvmType, arity: int) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(VOID, [I64] * arity), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    height, rows, x_step, weights, depth, first, stop, *runs = function.args
    kind = _Int8Tile if vector.element == I32 else _Tile
    for count in range(1, MOST_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", height, I64(count))):
            column = first
            for width in widths(count):
                step = I64(width * vector.count)
                left = builder.add(builder.sub(stop, column), I64(vector.count - 1))
                end = builder.add(column, builder.mul(builder.udiv(left, step), step))
                with cgutils.for_range_slice(builder, column, end, step) as (at, _):
                    tile = kind(builder, vector, rows, count, width, at, runs)
                    tile.emit(x_step, weights, depth, stop)
                column = end
    builder.ret_void()
    return function


class _Tile:
    def __init__(
        self,
        builder: Builder,
        vector: LlvmType,
        rows: Value,
        height: int,
        width: int,
        column: Value,
        runs: Value,
    ) -> None:
        self.builder, self.vector, self.column, self.runs = builder, vector, column, runs
        self.rows, self.height, self.width = word_at(builder, rows), height, width
        self.offset = builder.mul(column, I64(target.VECTOR_BYTES // vector.count))
        self.sums = {
            (row, col): cgutils.alloca_once(builder, vector)
            for row in range(height)
            for col in range(self.width)
        }

    def row(self, kind: int, row: int) -> Value:
        return self.builder.load(self.builder.gep(self.rows, [I64(kind + row)]))

    def at(self, address: Value, offset: Value, kind: LlvmType) -> Value:
        start = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [offset]), kind.as_pointer())

    def cells(self, kind: int) -> list[tuple[Value, Value, bool]]:
        """Each sum, its place in the rows of one kind, and whether a row may end within it."""
        rows = [self.at(self.row(kind, at), self.offset, self.vector) for at in range(self.height)]
        return [
            (sum_, self.builder.gep(rows[row], [I64(col)]), col == self.width - 1)
            for (row, col), sum_ in self.sums.items()
        ]

    def emit(self, x_step: Value, weights: Value, depth: Value, stop: Value) -> None:
        builder, vector = self.builder, self.vector
        room = builder.sub(builder.sub(stop, self.column), I64((self.width - 1) * vector.count))
        xs = [self.row(X, row) for row in range(self.height)]
        panels = [
            self.at(weights, builder.mul(builder.add(self.offset, I64(at)), depth), vector)
            for at in range(0, self.width * target.VECTOR_BYTES, PANEL_BYTES)
        ]
        for total in self.sums.values():
            builder.store(vector(None), total)
        self.multiply(xs, x_step, panels, depth, room)
        for total, cell, is_last in self.cells(OUT):
            if is_last:
                emit_store(builder, cell, builder.load(total), room)
            else:
                builder.store(builder.load(total), cell, align=1)

    def multiply(
        self, xs: list[Value], x_step: Value, panels: list[Value], depth: Value, room: Value
    ) -> None:
        self.with_starts(room, lambda _, start: start)
        self.add_terms(xs, x_step, panels, depth)

    def with_starts(self, room: Value, combine: Callable[[Value, Value], Value]) -> None:
        builder = self.builder
        with builder.if_then(builder.icmp_signed("!=", self.row(START, 0), I64(0))):
            for total, cell, is_last in self.cells(START):
                start = (
                    emit_load(builder, cell, self.vector, room)
                    if is_last
                    else builder.load(cell, align=1)
                )
                builder.store(combine(builder.load(total), start), total)

    def add_terms(self, xs: list[Value], x_step: Value, panels: list[Value], count: Value) -> None:
        builder = self.builder
        if not self.runs:
            with cgutils.for_range(builder, count) as loop:
                self.add_term(xs, builder.mul(loop.index, x_step), panels, loop.index)
            return
        jumps, run = word_at(builder, self.runs[0]), self.runs[1]
        with cgutils.for_range(builder, builder.load(jumps)) as outer:
            jump = builder.load(builder.gep(jumps, [builder.add(outer.index, I64(1))]))
            with cgutils.for_range(builder, run) as loop:
                term = builder.add(builder.mul(outer.index, run), loop.index)
                self.add_term(xs, builder.add(jump, builder.mul(loop.index, x_step)), panels, term)

    def value(self, x: Value, offset: Value) -> Value:
        value = self.builder.load(self.at(x, offset, self.vector.element))
        return splat(self.builder, value, self.vector.count)

    def weight(self, panels: list[Value], term: Value, col: int) -> Value:
        builder = self.builder
        index = builder.add(builder.mul(term, I64(PANEL_VECTORS)), I64(col % PANEL_VECTORS))
        return builder.load(builder.gep(panels[col // PANEL_VECTORS], [index]), align=1)

    def add_product(self, total: Value, value: Value, weight: Value) -> Value:
        a, b, c = (Lanes(self.builder, each) for each in (value, weight, total))
        return a.fma(b, c).value

    def add_term(self, xs: list[Value], x_offset: Value, panels: list[Value], term: Value) -> None:
        builder = self.builder
        values: dict[int, Value] = {}
        weights: dict[int, Value] = {}
        # Run along the longer side, so that only the shorter one has to stay in registers.
        by_column = self.width > self.height
        for row, col in sorted(self.sums, key=lambda cell: cell[::-1] if by_column else cell):
            if row not in values:
                values[row] = self.value(xs[row], x_offset)
            if col not in weights:
                weights[col] = self.weight(panels, term, col)
            total = self.sums[row, col]
            builder.store(self.add_product(builder.load(total), values[row], weights[col]), total)


class _Int8Tile(_Tile):
    """Its sums are integers until they are scaled, and then the bits of floats."""

    def add_product(self, total: Value, value: Value, weight: Value) -> Value:
        return int8.add_products(self.builder, total, value, weight)

    def real(self, bits: Value) -> Lanes:
        return Lanes(self.builder, self.builder.bitcast(bits, int8.REALS))

    def bits(self, real: Lanes) -> Value:
        return self.builder.bitcast(real.value, self.vector)

    def multiply(
        self, xs: list[Value], x_step: Value, panels: list[Value], depth: Value, room: Value
    ) -> None:
        builder, terms = self.builder, self.builder.sub(depth, I64(int8.COLUMN_EXTRAS))

        def extra(kind: int, col: int) -> Value:
            return self.weight(panels, builder.add(terms, I64(kind)), col)

        for (row, col), total in self.sums.items():
            zero = self.value(xs[row], I64(int8.ZERO_AT))
            builder.store(builder.mul(zero, extra(int8.SUM, col)), total)
        self.add_terms(xs, I64(4), panels, terms)
        for (row, col), total in self.sums.items():
            whole = Lanes(builder, builder.sitofp(builder.load(total), int8.REALS))
            step = self.real(self.value(xs[row], I64(int8.STEP_AT)))
            builder.store(self.bits(whole * self.real(extra(int8.SCALE, col)) * step), total)
        self.with_starts(room, lambda total, start: self.bits(self.real(total) + self.real(start)))
