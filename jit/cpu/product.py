"""The loops around the tile: a product as a task of the time loop."""

import functools

import numba
import numpy as np

from lodtensor.jit import cache
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import int8, tile
from lodtensor.jit.cpu.frame import (
    ADDRESS,
    BACKWARDS,
    COUNT,
    ENTRY_BYTES,
    PLACE,
    SHARES,
    STRIDE,
    TABLE,
    VIEW_WORDS,
    VIEWS,
    WIDTH,
    X_STEP,
)
from lodtensor.jit.cpu.int8 import packed_depth, quantize_row
from lodtensor.jit.cpu.machine import WORD, Words, reserve, words
from lodtensor.jit.cpu.target import CACHE_LINE
from lodtensor.jit.cpu.tile import MOST_ROWS, PANEL_BYTES, sweep

# The first word of each of a product's views. With no start, that view's address is zero.
OUT, X, WEIGHTS, START = (at * VIEW_WORDS for at in range(4))

# All rows pass over this many bytes of weights before the next, so that they stay in cache.
BLOCK_BYTES = 128 * 1024
# With one tile, only the next step reads them again, and this much is still in the first cache.
NEAREST_BYTES = 32 * 1024
ROWS_WORDS = 3 * MOST_ROWS
INTEGER_WORDS = 8 * 1024


@helper
def describe(views: int, view: int, address: int, stride: int, width: int) -> None:
    """Fill in one view of a product whose rows are evenly spaced."""
    record = words(views)
    record[view + ADDRESS], record[view + STRIDE] = address, stride
    record[view + PLACE], record[view + WIDTH] = 0, width


@helper
def fill_frame(frame: int, views: int, count: int, shares: int, x_step: int) -> None:
    """The frame of a product on the first `count` rows of its views."""
    job = words(frame)
    job[VIEWS], job[TABLE], job[COUNT] = views, 0, count
    job[SHARES], job[BACKWARDS], job[X_STEP] = shares, 0, x_step


@helper
def row_of(job: Words, view: int, row: int) -> int:
    views: Words = words(job[VIEWS])
    index: int = words(job[TABLE] + row * ENTRY_BYTES)[views[view + PLACE]] if job[TABLE] else row
    return views[view + ADDRESS] + views[view + STRIDE] * index


@functools.cache
def product_address(dtype: np.dtype) -> int:
    """`dtype` is that of the packed weights."""
    real, panel_width = numba.from_dtype(dtype), PANEL_BYTES // dtype.itemsize
    is_int8 = bool(dtype == int8.PACKED)

    def product(frame: int, start: int, stop: int) -> None:
        job = words(frame)
        views, count, x_step = words(job[VIEWS]), job[COUNT], job[X_STEP]
        depth, weights, width = views[X + WIDTH], views[WEIGHTS + ADDRESS], views[OUT + WIDTH]
        # In int8, the rows pass through the stack, as many at a time as it holds.
        integers, pitch, group = 0, 0, max(count, 1)
        if is_int8:
            integers, depth = reserve(INTEGER_WORDS) + CACHE_LINE, int(packed_depth(depth))
            pitch = (4 * depth + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE | CACHE_LINE
            most = (INTEGER_WORDS * WORD - CACHE_LINE) // pitch
            group = most - most % MOST_ROWS if most > MOST_ROWS else most
        panels = (width + panel_width - 1) // panel_width
        first, last = panels * start // job[SHARES], panels * stop // job[SHARES]
        least = 4 if count <= MOST_ROWS else 2  # so that no tile is narrower than it could be
        block = max(least, BLOCK_BYTES // (4 * PANEL_BYTES * max(depth, 1)) * 4)
        if count <= 2 and 0 < 2 * PANEL_BYTES * depth <= NEAREST_BYTES:
            block = NEAREST_BYTES // (2 * PANEL_BYTES * depth) * 2
        blocks = (last - first + block - 1) // block
        rows_at = reserve(ROWS_WORDS)
        rows = words(rows_at)
        for top in range(0, count, group):
            size = min(group, count - top)
            if is_int8:
                for row in range(size):
                    quantize_row(
                        integers + row * pitch, row_of(job, X, top + row), views[X + WIDTH]
                    )
            for turn in range(blocks):
                # Every other step runs backwards, and so begins with weights that are still warm.
                low = first + block * (blocks - 1 - turn if job[BACKWARDS] else turn)
                begin, end = low * panel_width, min(min(low + block, last) * panel_width, width)
                done = 0
                while done < size:
                    left = size - done
                    height = (left + 1) // 2 if MOST_ROWS < left < 10 else min(left, MOST_ROWS)
                    for row in range(height):
                        at = top + done + row
                        rows[tile.OUT + row] = row_of(job, OUT, at)
                        rows[tile.START + row] = row_of(job, START, at)
                        own = integers + (done + row) * pitch
                        rows[tile.X + row] = own if is_int8 else row_of(job, X, at)
                    sweep(real, (height, rows_at, x_step, weights, depth, begin, end))
                    done += height

    return cache.compile_address(product, 3)
