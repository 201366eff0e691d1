"""Kernels whose body handles one item, such as a sequence, and allocates nothing."""

from collections.abc import Callable, Sequence

import numba
from numpy import ndarray

from lodtensor.jit import arrays, cache
from lodtensor.jit.cpu import threads
from lodtensor.jit.cpu.arguments import Checked, described
from lodtensor.jit.cpu.sharing import WORK_PER_THREAD, as_task, run_task
from lodtensor.jit.foreign import Argument, Native, Number
from lodtensor.jit.interrupts import uninterrupted
from lodtensor.jit.sizes import Dim, Size

CHUNK = 4096  # elements in one item of a kernel on flat arrays
DONE, MISFIT = 0, -1


def _contiguous(value: Argument) -> Argument:
    return value.copy() if type(value) is ndarray and not value.flags.c_contiguous else value


class Kernel:
    """`body(item, *arguments)` for every item, on as many threads as pay.

    Arguments are numbers and arrays. The body sees every array as C-contiguous, so those that it
    writes to must be; one signature is compiled per combination of dtypes and ranks. If any
    array is on a GPU it runs there, with one thread for each item unless it is `columnwise`.

    A body whose item is annotated as a `Span` is given as many at once as one thread takes.
    """

    def __init__(self, body: Callable[..., None], columns: str | None = None) -> None:
        self.body = body
        self.columns = body.__code__.co_varnames.index(columns) - 1 if columns else None
        self.entries: dict[tuple[object, ...], Native] = {}
        self.latest: tuple[Native, tuple[object, ...]] = lambda *_: MISFIT, ()

    def __call__(self, count: Dim, *arguments: Argument, work: Dim = 0) -> None:
        """Run `count` items. `work` is their cost in elements, if above the largest array's."""
        entry, kinds = self.latest
        is_known = type(count) is not Size and type(work) is not Size
        status = entry(0, 0, count, work, (arguments, kinds)) if is_known else MISFIT
        if status == DONE:
            return
        if status == MISFIT:
            if planner := arrays.planner_of(*arguments):
                return planner.launch(self, count, arguments, work)
            if any(map(arrays.on_gpu, arguments)):
                from lodtensor.jit.cuda import items

                return items.launch(self, count, arguments)
            arguments = tuple(map(_contiguous, arguments))
            entry, kinds = self.latest = self.entry_for(arguments), described(arguments)
            status = entry(0, 0, count, work, (arguments, kinds))
        if status != DONE:
            parts: Argument = min(threads.get_num_threads(), count, status // WORK_PER_THREAD) or 1
            entry(threads.board_for(parts) if parts > 1 else 0, parts, count, 0, (arguments, kinds))

    def task(self, examples: Sequence[object]) -> int:
        """The address of the task for such arguments, whose frame is numba's tuple of them."""
        values = tuple(examples)
        return int(self.entry_for(values)(0, 1, 0, 0, (values, described(values))))

    def entry_for(self, values: tuple[Argument, ...]) -> Native:
        key = tuple([(x.dtype, x.ndim) if type(x) is ndarray else type(x) for x in values])
        if key not in self.entries:
            self.entries[key] = self.compile(values)
        return self.entries[key]

    @uninterrupted()
    def compile(self, values: tuple[Argument, ...]) -> Native:
        kinds = tuple(
            numba.types.Array(numba.from_dtype(value.dtype), value.ndim, "C")
            if isinstance(value, ndarray)
            else numba.typeof(value)
            for value in values
        )
        # Inlined into the loop over items, a body is not passed all its arrays again for each.
        options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        body = numba.njit(**options, **cache.OPTIONS)(self.body)

        def entry(board: int, parts: int, count: int, work: int, arguments: Argument) -> Number:
            """With no `parts` it runs only what is too little to share, or returns its work."""
            if not arguments.fit:
                return MISFIT
            work = max(work, arguments.largest)
            if not parts and work >= 2 * WORK_PER_THREAD:
                return work
            task, frame = as_task(body, arguments.values)
            run_task(board, parts, task, frame, count)
            return task if parts else DONE

        threads.prepare()
        return cache.compile_entry(entry, *[numba.int64] * 4, Checked(numba.types.Tuple(kinds)))


def columnwise(name: str) -> Callable[[Callable[..., None]], Kernel]:
    """A Kernel whose lanes are threads of their own on a GPU, across the rows of one argument.

    Unless those rows have width 1, the body must not fold a vector, read what another lane wrote,
    or write different values to one place from several lanes.
    """
    return lambda body: Kernel(body, name)
