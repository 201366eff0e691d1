"""Nests that do not depend on each other as one kernel, whose whole grid runs each in turn."""

import functools
from collections.abc import Callable, Sequence

import numba
from numba import cuda

from lodtensor.jit import sizes
from lodtensor.jit.cuda import memory
from lodtensor.jit.cuda.launch import GpuKernel, pointer_to
from lodtensor.jit.cuda.nests import NestFunction
from lodtensor.jit.cuda.scalars import INT64, stored
from lodtensor.jit.cuda.source import define, function_source
from lodtensor.jit.cuda.threads import THREADS, WARP
from lodtensor.jit.plan import Buffer, DType, Nest, View
from lodtensor.jit.sizes import Dim, Size

BLOCKS_PER_PROCESSOR = 8


def threads_for(nest: Nest) -> Dim:
    """How many threads it can keep busy."""
    kept = sizes.product(n for axis, n in enumerate(nest.shape) if axis not in nest.reduced)
    return kept * WARP if len(nest.shape) - 1 in nest.reduced else kept


class StageKernel:
    """It takes an address for each of `buffers`, a value for each of `sizes`, and a flag's address.

    Since those sizes are its arguments, plans that spell them differently share the kernel.
    """

    def __init__(self, nests: Sequence[Nest]) -> None:
        self.sizes: dict[Size, Size] = {}
        functions = [NestFunction(self.general(each)) for each in nests]
        self.requires = any(each.requires for each in functions)
        keys = dict.fromkeys((v.buffer, v.dtype) for each in functions for v in each.views)
        self.buffers = [buffer for buffer, _ in keys]
        pointers = {key: f"p{at}" for at, key in enumerate(keys)}
        lines = [
            "lane = numba.int64(cuda.blockIdx.x) * THREADS + cuda.threadIdx.x",
            "lanes = numba.int64(cuda.gridDim.x) * THREADS",
        ]
        for each in functions:
            arguments = [*each.symbols, *(pointers[v.buffer, v.dtype] for v in each.views)]
            arguments += ["failed"] * each.requires
            lines.append(f"{each.function.__name__}(lane, lanes, {', '.join(arguments)})")
        parameters = [*pointers.values(), *(each.text for each in self.sizes.values()), "failed"]
        kinds = *(stored(dtype) for _, dtype in keys), *[None] * len(self.sizes), INT64
        named = {each.function.__name__: each.function for each in functions}
        self.kernel = _kernel(function_source(parameters, lines), kinds, **named)
        self.most_blocks = BLOCKS_PER_PROCESSOR * memory.card().processors

    def argument(self, size: Dim) -> Dim:
        if not isinstance(size, Size):
            return size
        return self.sizes.setdefault(size, sizes.symbol(f"size{len(self.sizes)}"))

    def general(self, nest: Nest) -> Nest:
        """The nest as the work on a single row."""
        shape = 1, *map(self.argument, nest.shape)

        def move(view: View) -> View:
            buffer = view.buffer
            if isinstance(buffer.number, Size):
                buffer = Buffer(buffer.dtype, 1, number=self.argument(buffer.number))
            strides = 0, *map(self.argument, view.strides)
            return View(buffer, view.dtype, self.argument(view.offset), shape, strides)

        return Nest(shape, nest.statements_on(move), tuple(axis + 1 for axis in nest.reduced))

    def __call__(self, threads: int, *arguments: int) -> None:
        if threads:
            self.kernel(min(-(-threads // THREADS), self.most_blocks), (THREADS, 1), arguments)


@functools.cache
def _kernel(
    source: str, kinds: tuple[DType | None, ...], **nests: Callable[..., None]
) -> GpuKernel:
    vocabulary = {"numba": numba, "cuda": cuda, "THREADS": THREADS, **nests}
    signature = [numba.int64 if each is None else pointer_to(each) for each in kinds]
    return GpuKernel(define(source, vocabulary, repr(kinds)), signature)
