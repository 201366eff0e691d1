"""The loops around the tile for a convolution, as a task whose items are shares of its rows."""

import functools
import itertools
from collections.abc import Callable

import numba

from lodtensor.jit import cache, sizes, views
from lodtensor.jit.cpu import interpreter as vm
from lodtensor.jit.cpu import tile
from lodtensor.jit.cpu.forms import Location
from lodtensor.jit.cpu.frame import COUNT, ENTRY_BYTES, SHARES, TABLE, VIEWS
from lodtensor.jit.cpu.machine import WORD, observe, reserve, words
from lodtensor.jit.cpu.product import BLOCK_BYTES, ROWS_WORDS
from lodtensor.jit.cpu.registers import content
from lodtensor.jit.cpu.tile import MOST_ROWS, PANEL_BYTES, sweep
from lodtensor.jit.plan import Convolution, DType, View
from lodtensor.jit.sizes import Dim

# The words of a view: its address, its place in a scan, and the bytes along each axis of the rows
# and from group to group. Those of the result, the start and x come first in the record.
ADDRESS, PLACE, STRIDES = range(3)
GROUP_STRIDE = STRIDES + Convolution.ROW_AXES
VIEW_WORDS = GROUP_STRIDE + 1
# The sum of a result has RUNS runs of RUN terms, X_STEP bytes apart. Their offsets come last.
SIZE_1, SIZE_2, SIZE_3, GROUPS, WIDTH, WEIGHTS, MATRIX_BYTES, PICKS = range(21, 29)
CANCELLED, X_STEP, RUN, RUNS = range(29, 33)

TILES = 16  # that pass over the weights together
TILES_WORDS = TILES * ROWS_WORDS


def rows_of(each: Convolution) -> Dim:
    """How many results there are for each index of the first axis."""
    return sizes.product(each.out.shape[1 : each.ROW_AXES])


def work_of(each: Convolution) -> Dim:
    """The multiply-adds for each index of the first axis."""
    return sizes.product((*each.out.shape[1:], *each.x.shape[each.ROW_AXES + 1 :]))


def record(each: Convolution, locate: Callable[[View], Location]) -> list[Dim]:
    """What the task's frame points to in place of views. `locate` gives the first axis's pitch."""
    size, axes, result = each.x.dtype.itemsize, each.ROW_AXES, list[Dim]()
    for view in (each.out, each.start, each.x):
        if view is None:
            result += [0] * VIEW_WORDS
            continue
        address, pitch, _ = locate(view)
        result += [address, int(view.buffer.place), pitch]
        result += [stride * size for stride in view.strides[1 : axes + 1]]
    *runs, (run, step) = views.runs_of(views.with_axes(each.x, range(axes + 1, len(each.x.shape))))
    jumps = list(map(sum, itertools.product(*([at * s for at in range(int(n))] for n, s in runs))))
    return [
        *result,
        *each.out.shape[1:],
        *(locate(each.weights).address, each.weights.strides[0] * size),
        *(locate(each.picks).address if each.picks else 0, content(vm.CANCELLED)),
        *(step * size, run, len(jumps), *(jump * size for jump in jumps)),
    ]


@functools.cache
def address(dtype: DType) -> int:
    real, panel_width = numba.from_dtype(dtype), PANEL_BYTES // dtype.itemsize

    def convolve(frame: int, start: int, stop: int) -> None:
        job = words(frame)
        own, table, rows_at = words(job[VIEWS]), job[TABLE], reserve(TILES_WORDS)
        rows, jumps, width = words(rows_at), job[VIEWS] + RUNS * WORD, own[WIDTH]
        total = job[COUNT] * own[SIZE_1] * own[SIZE_2] * own[SIZE_3]
        tiles, depth = (total + MOST_ROWS - 1) // MOST_ROWS, own[RUNS] * own[RUN]
        begin = tiles * start // job[SHARES] * MOST_ROWS
        end = min(tiles * stop // job[SHARES] * MOST_ROWS, total)
        block = max(4, BLOCK_BYTES // (4 * PANEL_BYTES * depth) * 4) * panel_width
        for first in range(begin, end, TILES * MOST_ROWS):
            if observe(own[CANCELLED]):
                return
            count = min(TILES * MOST_ROWS, end - first)
            for group in range(own[GROUPS]):
                i2, i3 = divmod(first, own[SIZE_3])
                i1, i2 = divmod(i2, own[SIZE_2])
                i0, i1 = divmod(i1, own[SIZE_1])
                for row in range(count):
                    at = row // MOST_ROWS * ROWS_WORDS + row % MOST_ROWS
                    for turn, kind in enumerate((tile.OUT, tile.START, tile.X)):
                        view, index = words(job[VIEWS] + turn * VIEW_WORDS * WORD), i0
                        if table:
                            index = words(table + i0 * ENTRY_BYTES)[view[PLACE]]
                        elif kind == tile.X and own[PICKS]:
                            index = words(own[PICKS])[i0]
                        rows[at + kind] = (
                            view[ADDRESS]
                            + index * view[STRIDES]
                            + i1 * view[STRIDES + 1]
                            + i2 * view[STRIDES + 2]
                            + i3 * view[STRIDES + 3]
                            + group * view[GROUP_STRIDE]
                        )
                    i3 += 1
                    if i3 == own[SIZE_3]:
                        i2, i3 = i2 + 1, 0
                    if i2 == own[SIZE_2]:
                        i1, i2 = i1 + 1, 0
                    if i1 == own[SIZE_1]:
                        i0, i1 = i0 + 1, 0
                weights = own[WEIGHTS] + group * own[MATRIX_BYTES]
                for left in range(0, width, block):
                    shared = own[X_STEP], weights, depth, left, min(left + block, width)
                    for row in range(0, count, MOST_ROWS):
                        height, at = min(MOST_ROWS, count - row), row // MOST_ROWS * ROWS_WORDS
                        sweep(real, (height, rows_at + at * WORD, *shared, jumps, own[RUN]))

    return cache.compile_address(convolve, 3)
