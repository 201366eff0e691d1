"""Compiling a function as a CUDA kernel, keeping it on disk, and launching it.

Arrays travel as bare addresses. That costs far less than numba's own handling of them, and can
never make it wait for a stream or copy from the host. The pool hands memory out in stream order,
so an array may be dropped as soon as its kernel is launched.
"""

import functools
import threading
from collections.abc import Callable, Sequence

import numba
import numba_cuda
import numpy as np
from cuda.bindings.driver import CUfunction_attribute
from cuda.core import Device, Kernel, LaunchConfig, Stream, launch
from numba import cuda
from numba.core.codegen import Codegen
from numba.cuda.cudadrv.driver import driver
from numba.cuda.dispatcher import _Kernel

from lodtensor.jit import cache
from lodtensor.jit.cuda import memory
from lodtensor.jit.cuda.threads import THREADS
from lodtensor.jit.foreign import Context, NumbaType
from lodtensor.jit.interrupts import uninterrupted

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel that wants more must say so first


class KernelCache(cache.DiskCache):
    def target(self, codegen: Codegen) -> object:
        return numba_cuda.__version__, memory.card().capability

    def reduce(self, kernel: _Kernel) -> cache.State:
        return kernel._reduce_states()

    def rebuild(self, context: Context, state: cache.State) -> _Kernel:
        return _Kernel._rebuild(**state)


def pointer_to(dtype: np.dtype) -> NumbaType:
    return numba.types.CPointer(numba.from_dtype(dtype))


_latest = threading.local()


def _stream() -> Stream:
    """CuPy's current one. A thread's first launch also gives that thread the card's context."""
    if (handle := memory.stream()) != getattr(_latest, "handle", None):
        Device(memory.card().number).set_current()
        _latest.stream, _latest.handle = Stream.from_handle(handle), handle
    return _latest.stream


class GpuKernel:
    """A generated function, which is named after its content, and the types of its arguments.

    With a `cluster`, its grid counts clusters of that many blocks.
    """

    def __init__(
        self,
        function: Callable[..., None],
        signature: Sequence[NumbaType],
        shared_bytes: int = 0,
        cluster: int | None = None,
    ) -> None:
        self.function, self.signature = function, tuple(signature)
        self.shared_bytes, self.cluster = shared_bytes, cluster

    @functools.cached_property
    @uninterrupted()
    def compiled(self) -> _Kernel:
        # Nothing is linked in, so link-time optimisation would only cost seconds.
        dispatcher = cuda.jit(self.function, lto=False, launch_bounds=THREADS)
        dispatcher._cache = KernelCache(self.function.__qualname__)
        return dispatcher.compile(self.signature)

    @functools.cached_property
    def loaded(self) -> Kernel:
        kernel = self.compiled.library.get_cufunc().kernel
        if self.shared_bytes > DEFAULT_SHARED_BYTES:
            limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.cuKernelSetAttribute(
                limit, self.shared_bytes, kernel.handle, memory.card().number
            )
        return kernel

    def configuration(self, grid: int, block: tuple[int, int]) -> LaunchConfig:
        return LaunchConfig(grid, self.cluster, block, self.shared_bytes, self.compiled.cooperative)

    @functools.cached_property
    def widest_grid(self) -> int:
        """The largest grid of full blocks that the card runs all at once."""
        stream, occupancy = _stream(), self.loaded.occupancy
        if self.cluster:
            shape = self.configuration(1, (THREADS, 1))
            return int(occupancy.max_active_clusters(shape, stream=stream))
        each: int = occupancy.max_active_blocks_per_multiprocessor(THREADS, self.shared_bytes)
        return each * memory.card().processors

    def __call__(self, grid: int, block: tuple[int, int], values: Sequence[object]) -> None:
        """Start it on the current stream. Python's integers stand for addresses and for int64."""
        launch(_stream(), self.configuration(grid, block), self.loaded, *values)
