"""Laying weights out as the panels that the tile reads."""

from typing import Any

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.recycling import aligned
from lodtensor.jit.cpu.simd import lanes, load, spread, store, transpose_square
from lodtensor.jit.cpu.tile import PANEL_BYTES, PANEL_VECTORS
from lodtensor.jit.kernel import Kernel


@helper
def copy_panel(matrix: Array, first_row: int, depth: int, column: int, out: Any, at: int) -> None:
    """Pack `depth` rows of a matrix, from one column on, into `out` from index `at`."""
    width, step = matrix.shape[1], lanes(matrix)
    for row in range(first_row, first_row + depth):
        for col in range(column, column + PANEL_VECTORS * step, step):
            store(out, at, step, load(matrix, row * width + col, max(width - col, 0)))
            at += step


@Kernel
def pack_columns(panel: int, weights: Array, out: Array) -> None:
    _, depth, width = out.shape
    copy_panel(weights, 0, depth, panel * width, out, panel * depth * width)


@Kernel
def pack_rows(panel: int, transposed: Array, out: Array) -> None:
    (_, depth, width), size = out.shape, lanes(out)
    for col in range(0, width, size):
        row = panel * width + col
        real = min(size, len(transposed) - row)
        whole = depth - depth % size if real == size else 0
        for k in range(0, whole, size):
            places = row * depth + k, depth, (panel * depth + k) * width + col, width
            transpose_square(transposed, out, places)
        for k in range(whole, depth):
            store(out, (panel * depth + k) * width + col, size, spread(out, 0.0))
            for lane in range(real):
                out[panel, k, col + lane] = transposed[row + lane, k]


def pack(weights: Array) -> Array:
    """(depth, width) -> (panels, depth, panel width), filled up with zeros."""
    depth, width = weights.shape
    panel_width = PANEL_BYTES // weights.itemsize
    out = aligned((-(-width // panel_width), depth, panel_width), weights.dtype)
    if weights.flags.f_contiguous and not weights.flags.c_contiguous:
        pack_rows(len(out), weights.T, out)
    else:
        pack_columns(len(out), weights, out)
    return out
