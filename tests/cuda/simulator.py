"""Running a kernel's own Python code in numba's simulator, with twins for what that lacks."""

import functools
import math
import operator
import threading
import types
from unittest import mock

import numba
import numpy as np
from numba import cuda
from numba.core.extending import _Intrinsic
from numba.cuda import simulator
from numba.cuda.np.numpy_support import carray

from lodtensor.jit import cache
from lodtensor.jit.cuda import memory as gpu_memory
from lodtensor.jit.cuda import threads
from lodtensor.jit.cuda.items import rebound
from tests.cuda import stand_in

# A simulated thread is a real one, so by default the time loop gets a smaller block.
SMALL = 32, 8
FULL = threads.THREADS, threads.WARP
shape = SMALL


class Block:
    """`cuda` as a kernel sees it: the simulator's, plus shuffles and unwritten shared memory.

    Its barriers are Python's, which are faster and fail if a thread never arrives.
    """

    def __getattr__(self, name):
        context = simulator.kernel._get_kernel_context()
        if self.is_layered and name in ("blockIdx", "gridDim"):
            along = context.threadIdx if name == "blockIdx" else context.blockDim
            return types.SimpleNamespace(x=along.z)
        return getattr(context, name)

    def begin(self, blocks, shared_bytes, is_layered, cluster):
        size, self.warp = shape
        self.is_layered, self.cluster = is_layered, cluster
        self.memory = np.full((blocks, shared_bytes), 0xFF, np.uint8)
        self.shared = types.SimpleNamespace(array=self.shared_array)
        self.offered = [None] * size * blocks
        barrier = functools.partial(threading.Barrier, timeout=60)
        self.warps = [barrier(self.warp) for _ in range(blocks * size // self.warp)]
        self.barriers = [barrier(size) for _ in range(blocks)]
        self.clusters = [barrier(size * cluster) for _ in range(blocks // cluster)]
        self.grid = barrier(blocks * size)
        self.cg = types.SimpleNamespace(
            this_grid=lambda: types.SimpleNamespace(sync=self.grid.wait)
        )

    def abort(self):
        for barrier in (self.grid, *self.clusters, *self.barriers, *self.warps):
            barrier.abort()

    def syncthreads(self):
        self.barriers[self.blockIdx.x].wait()

    def sync_cluster(self):
        self.clusters[self.blockIdx.x // self.cluster].wait()

    def shared_array(self, size, real, alignment):
        return self.memory[self.blockIdx.x].view(real.name)

    def shfl_xor_sync(self, mask, value, distance):
        own = self.blockIdx.x * shape[0] + self.threadIdx.x
        assert distance < self.warp
        self.offered[own] = value
        self.warps[own // self.warp].wait()
        value = self.offered[own ^ distance]
        self.warps[own // self.warp].wait()
        return value


block = Block()


def pointer(memory, index):
    assert index >= 0
    return memory[index:]


def recast(memory, index, element):
    raw = pointer(memory, index).view(np.uint8)
    return raw[: len(raw) - len(raw) % np.dtype(element).itemsize].view(element)


def wide(memory, index):
    assert index >= 0
    assert memory[index:].ctypes.data % threads.WIDE == 0
    return memory[index : index + 4]


def load_four(memory, index):
    a, b, c, d = wide(memory, index)
    return a, b, c, d


def store_four(memory, index, four):
    wide(memory, index)[[0, 1, 2, 3]] = four


def on_numbers(formula):
    """A formula emits instructions, so the simulator calls it compiled for the host."""

    @functools.cache
    def compiled(real):
        def entry(values):
            return formula(*values)

        entry.__qualname__ = (
            f"formula_{formula.__code__.co_filename}_{formula.__code__.co_firstlineno}"
        )
        kind = numba.types.UniTuple(numba.from_dtype(real), formula.__code__.co_argcount)
        return cache.compile_entry(entry, kind)

    def run(*values):
        real = np.float32 if np.float32 in map(type, values) else np.float64
        return real(compiled(real)(tuple(map(real, values))))

    return run


@functools.cache
def on_typed_numbers(operation):
    """Likewise for a function of `jit.typed`."""
    *arguments, result = (each.type for each in operation.dtypes)

    def entry(values):
        return operation(*values)

    compiled = cache.compile_entry(entry, numba.typeof(tuple(kind(0) for kind in arguments)))
    return lambda *values: result(compiled(tuple(map(operator.call, arguments, values))))


TWINS = {
    id(cuda): block,
    id(threads.pointer): pointer,
    id(threads.recast): recast,
    id(threads.load_four): load_four,
    id(threads.store_four): store_four,
    id(threads.sync_cluster): block.sync_cluster,
    id(threads.afresh): np.int32,
    id(carray): lambda memory, shape: memory[: math.prod(shape)].reshape(shape),
}


def simulated(value, shape):
    if id(value) in TWINS:
        return TWINS[id(value)]
    if isinstance(value, _Intrinsic) and hasattr(value, "dtypes"):
        return on_typed_numbers(value)
    is_code = isinstance(value, types.FunctionType | types.ModuleType)
    return _simulated(value, shape) if is_code else value


@functools.cache
def _simulated(value, shape):
    replace = functools.partial(simulated, shape=shape)
    if isinstance(value, types.ModuleType):
        if not value.__name__.startswith("lodtensor"):
            return value
        return types.SimpleNamespace(**{name: replace(v) for name, v in vars(value).items()})
    if value not in cache.helpers:  # the only other functions that kernels call are formulas
        return on_numbers(value)
    return as_kernel(value, shape)


@functools.cache
def as_kernel(function, shape):
    twin = rebound(function, functools.partial(simulated, shape=shape))
    twin.__globals__.update(THREADS=shape[0], WARP=shape[1])
    cells = [types.CellType(simulated(c.cell_contents, shape)) for c in twin.__closure__ or ()]
    return types.FunctionType(twin.__code__, twin.__globals__, closure=tuple(cells))


def launch(kernel, blocks, size, arguments):
    assert 0 < blocks < 2**31
    assert 0 < math.prod(size) <= threads.THREADS
    function, values = as_kernel(kernel.function, shape), []
    for value, kind in zip(arguments, kernel.signature, strict=True):
        if isinstance(kind, numba.types.CPointer):
            assert type(value) is int
            values.append(stand_in.at_address(value, str(kind.dtype)))
        else:
            assert numba.typeof(value) == kind
            values.append(kind(value))
    if "THREADS" in kernel.function.__code__.co_names:
        size = shape[0], 1
    blocks *= (cluster := kernel.cluster or 1)
    block.begin(blocks, kernel.shared_bytes, kernel.compiled.cooperative or cluster > 1, cluster)
    if block.is_layered:  # the simulator runs blocks in turn, so these become layers of one
        assert blocks <= gpu_memory.card().processors
        blocks, size = 1, (*size, blocks)

    def thread():
        try:
            with np.errstate(all="ignore"):
                function(*values)
        except Exception as error:
            errors.append(error)
            block.abort()

    errors = []
    with mock.patch.object(simulator.kernel.BlockThread, "is_alive", wait_for_end):
        simulator.jit(thread)[blocks, size]()
    if errors:
        raise errors[0]


def widest_grid(kernel):
    return gpu_memory.card().processors // (kernel.cluster or 1)


def wait_for_end(thread):
    """In place of `is_alive`. The simulator polls that without a pause, and starves the rest."""
    thread.join()
    return False
