"""x.T @ d, summed over all rows: the gradient of a weight matrix."""

import numpy as np

from lodtensor.jit import arrays, reductions
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import product, target
from lodtensor.jit.cpu.machine import address_of, call, copy_bytes, reserve
from lodtensor.jit.cpu.packing import copy_panel
from lodtensor.jit.cpu.product import describe, fill_frame
from lodtensor.jit.cpu.tile import PANEL_BYTES
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.sizes import Dim, least, most

CHUNK = 128  # rows summed in one pass over the result
BLOCK_PANELS = product.BLOCK_BYTES // (CHUNK * PANEL_BYTES) // 2 * 2
STRIP_PANELS = 4  # at least
PAGE = 4096  # bytes; down rows this far apart, a column would crowd a few sets of the cache
WORK_PER_THREAD = 1 << 20  # multiply-adds


@Kernel
def sum_part(
    part: int,
    task: int,
    x: Array,
    starts: Array,
    jumps: Array,
    run: int,
    d: Array,
    rows: Array,
    panels: Array,
    out: Array,
) -> None:
    """Add up one band of the rows, for one strip of the columns of d. `out` has a sum per band.

    The tile's rows are the columns of x, and its depth is rows.
    """
    size, bands, width = x.itemsize, len(out), d.shape[1]
    panel_width, strips = PANEL_BYTES // size, len(rows) // bands
    (band, strip), across = divmod(part, strips), (width + panel_width - 1) // panel_width
    left = across * strip // strips * panel_width
    right = min(across * (strip + 1) // strips * panel_width, width)
    job_at, views = reserve(8), reserve(16)
    is_copied = len(jumps) > 0 or run * size >= PAGE
    fill_frame(job_at, views, out.shape[1], 1, rows.strides[1] if is_copied else run * size)
    start, stop = len(d) * band // bands, len(d) * (band + 1) // bands
    for first in range(start, max(stop, start + 1), CHUNK):  # no rows add up to zeros
        depth = min(CHUNK, stop - first)
        for row in range(depth if is_copied else 0):
            own = address_of(rows[part, row])
            if not len(jumps):
                copy_bytes(own, address_of(x[first + row]), run * size)
            for at in range(len(jumps)):
                source = address_of(x) + (starts[first + row] + jumps[at]) * size
                copy_bytes(own + at * run * size, source, run * size)
        top = address_of(rows[part]) if is_copied else address_of(x) + first * run * size
        describe(views, product.X, top, size, depth)
        describe(views, product.WEIGHTS, address_of(panels[part]), 0, 0)
        for column in range(left, right, BLOCK_PANELS * panel_width):
            count = min(BLOCK_PANELS * panel_width, right - column)
            for col in range(0, count, panel_width):
                copy_panel(d, first, depth, column + col, panels[part], col * depth)
            sums = address_of(out[band]) + column * size
            describe(views, product.OUT, sums, width * size, count)
            if first == start:
                describe(views, product.START, 0, 0, 0)
            else:
                describe(views, product.START, sums, width * size, count)
            call(task, (job_at, 0, 1))


def outer(x: Array, d: Array, windows: tuple[Array, Array, Dim] | None = None) -> Array:
    """(N, K) and (N, M) -> (K, M).

    With `windows`, which is (starts, jumps, run), a row is the `run` elements of x from its start
    plus each jump.
    """
    (count, width), size = d.shape, x.itemsize
    depth = windows[1].size * windows[2] if windows else x.shape[1]
    if windows is None:
        windows = (none := arrays.empty(x, (0,), np.int64)), none, depth
    work = count * depth * width
    parts = most(1, least(arrays.thread_count(x), work // WORK_PER_THREAD))
    # Each band costs a result of its own, and each strip a copy of x. These flags are 1 or 0.
    has_blocks = least(width * size // (STRIP_PANELS * PANEL_BYTES) // parts, 1)
    is_wide = least(most(2 * width - count, 0), 1)
    strips = most(1, parts * has_blocks * is_wide)
    bands = most(1, least(parts // strips, count // 64))
    parts = bands * strips
    # An odd number of lines per row spreads a column of x over all sets of the cache.
    line = target.CACHE_LINE // size
    rows = arrays.aligned(
        x, (parts, least(CHUNK, count), ((depth + line - 1) // line // 2 * 2 + 1) * line)
    )
    panels = arrays.aligned(x, (parts, BLOCK_PANELS * least(CHUNK, count) * PANEL_BYTES // size))
    out = arrays.aligned(x, (bands, depth, width))
    task = product.product_address(x.dtype)
    sum_part(parts, task, x, *windows, d, rows, panels, out, work=work // 32)
    total: Array = (out if bands == 1 else reductions.reduce("sum", out, (0,)))[0]
    return total
