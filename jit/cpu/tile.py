"""The register tile: a few rows times a few panels of packed weights.

A panel is two vectors wide, and lies row after row of the depth. Every element is one chain of
multiply-adds in depth order, whatever the tile's shape, so results never depend on the batch.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lodtensor.jit.cpu import target
from lodtensor.jit.cpu.machine import I64, VOID, intrinsic, word_at
from lodtensor.jit.lanes import Lanes, splat

PANEL_VECTORS = 2
PANEL_BYTES = PANEL_VECTORS * target.VECTOR_BYTES
MOST_ROWS = 6
MOST_SUMS = target.VECTOR_REGISTERS * 3 // 4  # the other registers hold operands

# `rows` points to MOST_ROWS addresses of each kind. With START's first at zero, sums start at zero.
OUT, START, X = (kind * MOST_ROWS for kind in range(3))


def spans(height: int) -> list[int]:
    """How many panels a tile takes at once. Few rows need more, to keep the pipeline full."""
    return [span for span in (4, 2, 1) if height * span * PANEL_VECTORS <= MOST_SUMS]


@intrinsic
def sweep(typing: Any, real: Any, arguments: Any) -> Any:
    """out = start + x @ weights for `height` rows and the panels from `first` to `last`.

    `arguments` is (height, rows, x_step, weights, depth, first, last).
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        element = context.get_value_type(real.instance_type)
        vector = ir.VectorType(element, target.VECTOR_BYTES * 8 // real.instance_type.bitwidth)
        name = f"lodtensor_sweep_{element}"
        function = builder.module.globals.get(name) or _define(builder.module, name, vector)
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(real, types.UniTuple(types.int64, 7)), lower


def _define(module: Any, name: str, vector: Any) -> Any:
    function = ir.Function(module, ir.FunctionType(VOID, [I64] * 7), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    height, rows, x_step, weights, depth, first, last = function.args
    for count in range(1, MOST_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", height, I64(count))):
            panel = first
            for span in spans(count):
                fits = builder.mul(builder.sdiv(builder.sub(last, panel), I64(span)), I64(span))
                stop = builder.add(panel, fits)
                with cgutils.for_range_slice(builder, panel, stop, I64(span)) as (at, _):
                    _Tile(builder, vector, rows, count, span, at).emit(x_step, weights, depth)
                panel = stop
    builder.ret_void()
    return function


class _Tile:
    def __init__(
        self, builder: Any, vector: Any, rows: Any, height: int, span: int, panel: Any
    ) -> None:
        self.builder, self.vector, self.panel = builder, vector, panel
        self.rows, self.height, self.width = word_at(builder, rows), height, span * PANEL_VECTORS
        self.sums = {
            (row, col): cgutils.alloca_once(builder, vector)
            for row in range(height)
            for col in range(self.width)
        }

    def row(self, kind: int, row: int) -> Any:
        return self.builder.load(self.builder.gep(self.rows, [I64(kind + row)]))

    def at(self, address: Any, offset: Any, kind: Any) -> Any:
        start = self.builder.inttoptr(address, ir.IntType(8).as_pointer())
        return self.builder.bitcast(self.builder.gep(start, [offset]), kind.as_pointer())

    def cells(self, kind: int) -> list[tuple[Any, Any]]:
        """Each sum, and its place in the rows of one kind."""
        builder = self.builder
        offset = builder.mul(self.panel, I64(PANEL_BYTES))
        rows = [self.at(self.row(kind, row), offset, self.vector) for row in range(self.height)]
        return [
            (sum_, builder.gep(rows[row], [I64(col)])) for (row, col), sum_ in self.sums.items()
        ]

    def emit(self, x_step: Any, weights: Any, depth: Any) -> None:
        builder = self.builder
        for total in self.sums.values():
            builder.store(self.vector(None), total)
        with builder.if_then(builder.icmp_signed("!=", self.row(START, 0), I64(0))):
            for total, cell in self.cells(START):
                builder.store(builder.load(cell, align=1), total)
        xs = [self.row(X, row) for row in range(self.height)]
        size = builder.mul(depth, I64(PANEL_BYTES))
        panels = [
            self.at(weights, builder.mul(builder.add(self.panel, I64(at)), size), self.vector)
            for at in range(self.width // PANEL_VECTORS)
        ]
        with cgutils.for_range(builder, depth) as loop:
            self.add_term(xs, builder.mul(loop.index, x_step), panels, loop.index)
        for total, cell in self.cells(OUT):
            builder.store(builder.load(total), cell, align=1)

    def add_term(self, xs: list[Any], x_offset: Any, panels: list[Any], term: Any) -> None:
        builder, vector = self.builder, self.vector
        values: dict[int, Any] = {}
        weights: dict[int, Any] = {}
        # Run along the longer side, so that only the shorter one has to stay in registers.
        by_column = self.width > self.height
        for row, col in sorted(self.sums, key=lambda cell: cell[::-1] if by_column else cell):
            if row not in values:
                value = builder.load(self.at(xs[row], x_offset, vector.element))
                values[row] = Lanes(builder, splat(builder, value, vector.count))
            if col not in weights:
                index = builder.add(builder.mul(term, I64(PANEL_VECTORS)), I64(col % PANEL_VECTORS))
                weight = builder.gep(panels[col // PANEL_VECTORS], [index])
                weights[col] = Lanes(builder, builder.load(weight, align=target.VECTOR_BYTES))
            total = self.sums[row, col]
            new = values[row].fma(weights[col], Lanes(builder, builder.load(total)))
            builder.store(new.value, total)
