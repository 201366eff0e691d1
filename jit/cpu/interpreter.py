"""The one native entry. It works out a plan's sizes and addresses, and calls its tasks.

A plan arrives as an array of words: a header, the ranks of its arrays, the first values of its
registers, and operations on those registers. The frames of its tasks are runs of registers.
"""

import functools
import threading
from collections.abc import Callable
from typing import TypeAlias, TypeGuard

import numba
import numpy as np
from numpy.typing import NDArray

from lodtensor.jit import cache
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import recycling, sharing, threads
from lodtensor.jit.cpu.machine import WORD, Words, copy_bytes, fetch_add, observe, reserve, words
from lodtensor.jit.cpu.python import (
    TUPLE,
    array_at,
    integer_at,
    release_gil,
    restore_gil,
)
from lodtensor.jit.cpu.sharing import run_task

# The header.
ARRAYS, SYMBOLS, REGISTERS, OPERATIONS = range(4)
HEADER_WORDS = 4

# The first registers. The addresses of the arrays follow, and then the values of the symbols.
BASE, ARENA, BOARD, CANCELLED, FAILED, ZERO = range(6)
FIRST_ARRAY = 6

# An operation is one of these, and four registers. The arithmetic writes the first.
ADD, MULTIPLY, DIVIDE, LEAST, MOST, READ, CHECK, NEED, CALL = range(9)
OPERATION_WORDS = 5

# What a run returns, unless it is the bytes of arena that it needs, along with threads.
DONE, CHECK_FAILED, IS_STRIDED, IS_LONG = 0, -1, -2, -3

# A small plan finds all that it needs on the stack.
STACK_WORDS = 16 * 1024
RECORD_WORDS = 5 + 2 * 64  # numba's record of an array of any rank
DATA, ITEM_BYTES, SHAPE = 4, 3, 5

# The code, the arrays, then the symbols.
Operands: TypeAlias = tuple[object, ...]
# The arena, the address of the workers' board, and a word that asks a long run to stop.
Resources: TypeAlias = tuple[NDArray[np.uint8], int, int]


@helper
def is_contiguous(record: Words, rank: int) -> bool:
    step, is_dense = record[ITEM_BYTES], record[DATA] % record[ITEM_BYTES] == 0
    for axis in range(rank - 1, -1, -1):
        size = record[SHAPE + axis]
        is_dense &= size == 1 or record[SHAPE + rank + axis] == step
        step *= size
    return is_dense or step == 0


@helper
def interpret(operation: Words, count: int, r: Words, room: int, may_be_long: bool) -> int:
    for at in range(0, count * OPERATION_WORDS, OPERATION_WORDS):
        kind, own, a, b = (
            operation[at],
            operation[at + 1],
            r[operation[at + 2]],
            r[operation[at + 3]],
        )
        if kind == ADD:
            r[own] = a + b
        elif kind == MULTIPLY:
            r[own] = a * b
        elif kind == DIVIDE:
            r[own] = a // b if b else a
        elif kind == LEAST:
            r[own] = min(a, b)
        elif kind == MOST:
            r[own] = max(a, b)
        elif kind == READ:
            r[own] = words(a)[0]
        elif kind == CHECK:
            if a < 0 or (a > 0 and not b):
                return CHECK_FAILED
        elif kind == NEED:  # of bytes, threads and time
            if a > room or (r[own] > 1 and not r[BOARD]):
                return a + 1
            if b > threads.INTERRUPTIBLE_WORK and not may_be_long:
                return IS_LONG
        elif b > 0:
            run_task(r[BOARD], r[operation[at + 4]], r[own], a, b)
            if r[FAILED] or observe(r[CANCELLED]):
                return CHECK_FAILED
    return DONE


def enter(operands: Operands, resources: Resources, has_resources: bool) -> int:
    record_at = reserve(RECORD_WORDS)
    record, base, room = words(record_at), reserve(STACK_WORDS), STACK_WORDS * WORD
    board = cancelled = 0
    if has_resources:
        array_at(resources, 0, record_at)
        base, room = record[DATA], record[SHAPE]
        board, cancelled = integer_at(resources, 1), integer_at(resources, 2)
    array_at(operands, 0, record_at)
    code_at = record[DATA]
    code, r = words(code_at), words(base)
    taken: int = code[REGISTERS] * WORD + 63 & -64
    if taken > room:
        return taken
    first_values = code_at + (HEADER_WORDS + code[ARRAYS]) * WORD
    copy_bytes(base, first_values, code[REGISTERS] * WORD)
    r[BASE], r[ARENA], r[BOARD] = base, base + taken, board
    r[CANCELLED] = cancelled or base + ZERO * WORD
    for at in range(code[ARRAYS]):
        array_at(operands, 1 + at, record_at)
        if not is_contiguous(record, code[HEADER_WORDS + at]):
            return IS_STRIDED
        r[FIRST_ARRAY + at] = record[DATA]
    for at in range(code[ARRAYS], code[ARRAYS] + code[SYMBOLS]):
        r[FIRST_ARRAY + at] = integer_at(operands, 1 + at)
    thread = release_gil()
    if board:  # the workers stay alert, since nothing here could wake them
        fetch_add(board + sharing.DEMAND * WORD, 1)
    operations = words(first_values + code[REGISTERS] * WORD)
    status = interpret(operations, code[OPERATIONS], r, room - taken, cancelled != 0)
    if board:
        fetch_add(board + sharing.DEMAND * WORD, -1)
    restore_gil(thread)
    return status + taken if status > 0 else status


@functools.cache
def entry() -> Callable[[Operands, Resources | None, bool], int]:
    threads.prepare()
    return cache.compile_entry(enter, TUPLE, TUPLE, numba.boolean, releases_gil=False)


_spare_arenas: list[NDArray[np.uint8]] = []
MOST_KEPT_BYTES = 2**26


def _is_strided(x: object) -> TypeGuard[np.ndarray]:
    return isinstance(x, np.ndarray) and not (x.flags.c_contiguous and x.flags.aligned)


def persist(status: int, operands: Operands, wants_threads: bool) -> bool:
    """Give a run what its first try found missing. False if one of its checks fails."""
    try:
        arena = _spare_arenas.pop()
    except IndexError:
        arena = recycling.fresh(STACK_WORDS * WORD)
    enter, is_long = entry(), False
    while status not in (DONE, CHECK_FAILED):
        if status == IS_STRIDED:
            operands = tuple([recycling.copy(x) if _is_strided(x) else x for x in operands])
        elif status == IS_LONG:
            is_long = True
        elif status > len(arena):
            arena = recycling.fresh(max(status, min(status + status // 4, MOST_KEPT_BYTES)))
        board = threads.board_for(threads.get_num_threads() if wants_threads else 1)
        if is_long:
            status = _interruptibly(operands, arena, board)
        else:
            status = enter(operands, (arena, board, 0), True)
    if len(arena) <= MOST_KEPT_BYTES:
        _spare_arenas.append(arena)
    return status == DONE


def _interruptibly(operands: Operands, arena: NDArray[np.uint8], board: int) -> int:
    """Let another thread make a long native call, so that this one can see Ctrl-C."""
    cancelled, done, statuses = np.zeros(1, np.int64), threading.Event(), []

    def run() -> None:
        statuses.append(entry()(operands, (arena, board, cancelled.ctypes.data), True))
        done.set()

    thread = threading.Thread(target=run, name="lodtensor-long")
    try:
        thread.start()
        done.wait()
    finally:
        while thread.is_alive() and not done.is_set():
            cancelled[0] = 1
            done.wait(0.001)
    return statuses[0]
