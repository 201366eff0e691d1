"""A product outside a scan, as a task whose items are blocks of rows and shares of the columns."""

import functools

from lodtensor.jit import cache
from lodtensor.jit.cpu import frame
from lodtensor.jit.cpu.machine import WORD, call, observe, reserve, words
from lodtensor.jit.cpu.product import WEIGHTS, fill_frame

BLOCK = 96  # rows that pass over the weights together

# The words of its frame. Four views follow, and then the bytes from each one's matrix to its next.
TASK, ROWS, SHARES, X_STEP, CANCELLED, VIEWS = range(6)
VIEW_COUNT = 4
ALL_VIEW_WORDS = VIEW_COUNT * frame.VIEW_WORDS


def multiply_blocks(given_at: int, start: int, stop: int) -> None:
    given, job, views_at = words(given_at), reserve(8), reserve(ALL_VIEW_WORDS)
    views, whole, shares = words(views_at), words(given_at + VIEWS * WORD), given[SHARES]
    blocks = (given[ROWS] + BLOCK - 1) // BLOCK
    for item in range(start, stop):
        if observe(given[CANCELLED]):
            return
        share, matrix, first = (
            item % shares,
            item // shares // blocks,
            item // shares % blocks * BLOCK,
        )
        for word in range(ALL_VIEW_WORDS):
            views[word] = whole[word]
        for view in range(VIEW_COUNT):
            at = view * frame.VIEW_WORDS
            rows = 0 if at == WEIGHTS else first * views[at + frame.STRIDE]
            views[at + frame.ADDRESS] += matrix * whole[ALL_VIEW_WORDS + view] + rows
        fill_frame(job, views_at, min(BLOCK, given[ROWS] - first), shares, given[X_STEP])
        call(given[TASK], (job, share, share + 1))


@functools.cache
def address() -> int:
    return cache.compile_address(multiply_blocks, 3)
