"""Laying weights out as the panels that the tile reads."""

from lodtensor.jit import arrays, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import lanes, load, spread, store, transpose_square
from lodtensor.jit.cpu.tile import PANEL_BYTES, PANEL_VECTORS
from lodtensor.jit.foreign import Pointer
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.plan import DType
from lodtensor.jit.sizes import Dim


@helper
def copy_panel(
    matrix: Array, first_row: int, depth: int, column: int, out: Pointer, at: int
) -> None:
    """Pack `depth` rows of a matrix, from one column on, into `out` from index `at`."""
    width, step = matrix.shape[1], lanes(matrix)
    for row in range(first_row, first_row + depth):
        for col in range(column, column + PANEL_VECTORS * step, step):
            store(out, at, step, load(matrix, row * width + col, max(width - col, 0)))
            at += step


@Kernel
def pack_columns(item: int, weights: Array, out: Array) -> None:
    _, panels, depth, width = out.shape
    copy_panel(weights[item // panels], 0, depth, item % panels * width, out, item * depth * width)


@Kernel
def pack_rows(item: int, transposed: Array, out: Array) -> None:
    (_, panels, depth, width), size = out.shape, lanes(out)
    (matrix, panel), height = divmod(item, panels), transposed.shape[1]
    for col in range(0, width, size):
        row = panel * width + col
        real = min(size, height - row)
        whole = depth - depth % size if real == size else 0
        for k in range(0, whole, size):
            first = (matrix * height + row) * depth + k
            transpose_square(
                transposed, out, (first, depth, (item * depth + k) * width + col, width)
            )
        for k in range(whole, depth):
            store(out, (item * depth + k) * width + col, size, spread(out, 0.0))
            for lane in range(real):
                out[matrix, panel, k, col + lane] = transposed[matrix, row + lane, k]


def padded_width(width: Dim, dtype: DType) -> Dim:
    panel_width = PANEL_BYTES // dtype.itemsize
    return (width + panel_width - 1) // panel_width * panel_width


def pack(weights: Array, is_transposed: bool) -> Array:
    """(..., depth, width), or its transpose, as panels that are filled up with zeros.

    The result has the shape (..., depth, padded width), though not that order.
    """
    *batch, rows, columns = weights.shape
    depth, width = (columns, rows) if is_transposed else (rows, columns)
    panel_width, count = PANEL_BYTES // weights.itemsize, sizes.product(batch)
    panels = padded_width(width, weights.dtype) // panel_width
    out = arrays.aligned(weights, (count, panels, depth, panel_width))
    kernel = pack_rows if is_transposed else pack_columns
    kernel(count * panels, weights.reshape(count, rows, columns), out)
    return out.reshape(*batch, depth, panels * panel_width)
