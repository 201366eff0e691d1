"""Kernels whose body handles one item, such as a sequence, and allocates nothing."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lodtensor.jit import cache
from lodtensor.jit.cpu import threads
from lodtensor.jit.cpu.sharing import as_task, run_task

# Below this many elements a thread costs more than it saves.
WORK_PER_THREAD = 24_000


class Kernel:
    """`body(item, *arguments)` for every item, on as many threads as pay.

    Arguments are numbers and arrays. The body sees every array as C-contiguous, so those that it
    writes to must be; one signature is compiled per combination of dtypes and ranks.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = body
        self.entries: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def __call__(self, count: int, *arguments: Any, work: int = 0) -> None:
        """Run `count` items. `work` is their cost in elements, if above the largest array's."""
        key, values = [], []
        for value in arguments:
            if type(value) is np.ndarray:
                key.append((value.dtype, value.ndim))
                if not value.flags.c_contiguous:
                    value = value.copy()
                if value.size > work:
                    work = value.size
            else:
                key.append(type(value))  # type: ignore[arg-type]
            values.append(value)
        entry = self.entries.get(signature := tuple(key))
        if entry is None:
            entry = self.entries[signature] = self.compile(values)
        if work < 2 * WORK_PER_THREAD:
            entry(0, 1, count, tuple(values))
        else:
            parts = min(threads.get_num_threads(), count, work // WORK_PER_THREAD)
            entry(threads.board_for(parts), parts, count, tuple(values))

    def compile(self, values: list[Any]) -> Callable[..., Any]:
        kinds = tuple(
            numba.types.Array(numba.from_dtype(value.dtype), value.ndim, "C")
            if isinstance(value, np.ndarray)
            else numba.typeof(value)
            for value in values
        )
        # Inlined into the loop over items, a body is not passed all its arrays again for each.
        options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        body = numba.njit(**options, **cache.OPTIONS)(self.body)

        def entry(board: int, parts: int, count: int, arguments: Any) -> None:
            task, frame = as_task(body, arguments)
            run_task(board, parts, task, frame, count)

        entry.__qualname__ = f"{self.body.__module__}.{self.body.__qualname__}.each"
        return cache.compile_entry(entry, *[numba.int64] * 3, numba.types.Tuple(kinds))
