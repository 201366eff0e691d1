"""Compiling a function as a CUDA kernel, keeping it on disk, and launching it.

Arrays travel as bare pointers. That costs far less than numba's own handling of them, and can
never make it wait for a stream or copy from the host. The pool hands memory out in stream order,
so an array may be dropped as soon as its kernel is launched.
"""

import functools
from collections.abc import Callable, Sequence

import numba
import numba_cuda
import numpy as np
from cuda.bindings.driver import CUfunction_attribute
from cuda.core import Stream
from numba import cuda
from numba.core.codegen import Codegen
from numba.cuda.cudadrv.driver import driver
from numba.cuda.dispatcher import _Kernel

from lodtensor.jit import cache
from lodtensor.jit.cuda import memory
from lodtensor.jit.cuda.threads import THREADS
from lodtensor.jit.foreign import Argument, Context, NumbaType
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


class GpuKernel:
    """A generated function, which is named after its content, and the types of its arguments."""

    def __init__(
        self, function: Callable[..., None], signature: Sequence[NumbaType], shared_bytes: int = 0
    ) -> None:
        self.function, self.signature, self.shared_bytes = function, tuple(signature), shared_bytes
        self.is_pointer = [isinstance(kind, numba.types.CPointer) for kind in signature]

    @functools.cached_property
    @uninterrupted()
    def compiled(self) -> _Kernel:
        # Nothing is linked in, so link-time optimisation would only cost seconds.
        dispatcher = cuda.jit(self.function, lto=False, launch_bounds=THREADS)
        dispatcher._cache = KernelCache(self.function.__qualname__)
        kernel = dispatcher.compile(self.signature)
        if self.shared_bytes > DEFAULT_SHARED_BYTES:
            limit = CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            handle = kernel.library.get_cufunc().handle
            driver.cuKernelSetAttribute(limit, self.shared_bytes, handle, memory.card().number)
        return kernel

    def __call__(
        self, blocks: int, threads: tuple[int, int], arguments: Sequence[Argument]
    ) -> None:
        """Start it on the current stream. Each pointer is given as an array on the GPU."""
        pairs = zip(arguments, self.is_pointer, strict=True)
        values = [memory.address(value) if is_pointer else value for value, is_pointer in pairs]
        stream = Stream.from_handle(memory.stream())
        self.compiled.launch(values, (blocks, 1, 1), (*threads, 1), stream, self.shared_bytes)
