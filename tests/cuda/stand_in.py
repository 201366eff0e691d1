"""As much of CuPy as lodtensor uses, on host memory, and at least as strict.

An array here never turns into a NumPy array unasked, and never mixes with one. It has only the
methods and arguments that CuPy's has. Everything that would wait for the GPU is noted in `reads`,
and every copy to it in `writes`.
"""

import collections
import contextlib
import ctypes
import numbers
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

reads, writes = [], []  # sizes, in elements
allocators = []
exposed = collections.deque(maxlen=500)  # the memory whose address was asked for

FUNCTIONS = {np.argsort, np.concatenate, np.einsum, np.may_share_memory, np.ndim, np.sort, np.where}
SIZED_BY_VALUES = {np.flatnonzero, np.unique}


def unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, tuple | list):
        return type(value)(map(unwrapped, value))
    return value.memory if isinstance(value, ndarray) else value


def wrapped(value):
    if isinstance(value, tuple):
        return tuple(map(wrapped, value))
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def call(function, *args, **options):
    with np.errstate(all="ignore"):
        return wrapped(function(*unwrapped(args), **{k: unwrapped(v) for k, v in options.items()}))


def allocated(values):
    """A copy in the memory of the current allocator, and that memory."""
    pointer = allocators[-1](values.nbytes)
    raw = (ctypes.c_byte * values.nbytes).from_address(pointer.ptr) if values.size else bytearray()
    copy = np.ndarray(values.shape, values.dtype, raw, strides=np.empty_like(values).strides)
    copy[...] = values
    return copy, pointer.mem


class ndarray(NDArrayOperatorsMixin):
    device = SimpleNamespace(id=0)
    __cuda_array_interface__ = None
    __hash__ = None

    def __init__(self, memory, base=None):
        self.mem = getattr(base, "mem", None)
        if base is None and allocators:
            memory, self.mem = allocated(memory)
        self.memory, self.base = memory, base
        self.shape, self.dtype, self.strides = memory.shape, memory.dtype, memory.strides
        self.ndim, self.size, self.itemsize = memory.ndim, memory.size, memory.itemsize
        self.flags = SimpleNamespace(owndata=base is None)

    def derived(self, memory):
        is_view = np.may_share_memory(memory, self.memory)
        return ndarray(memory, (self if self.base is None else self.base) if is_view else None)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if not all(
            isinstance(x, ndarray | np.ndarray | np.generic | numbers.Number) for x in inputs
        ):
            return NotImplemented
        assert method == "__call__"
        result = call(ufunc, *inputs, **options)
        return options["out"][0] if "out" in options else result

    def __array_function__(self, function, types, args, options):
        if function in SIZED_BY_VALUES:
            reads.append(1)
        elif function not in FUNCTIONS:
            return NotImplemented
        return call(function, *args, **options)

    def key(self, key):
        if isinstance(key, ndarray) and key.dtype.kind == "b":
            reads.append(1)
        return unwrapped(key)

    def __getitem__(self, key):
        return self.derived(np.asarray(self.memory[self.key(key)]))

    def __setitem__(self, key, value):
        self.memory[self.key(key)] = unwrapped(value)

    def __len__(self):
        return len(self.memory)

    def get(self):
        reads.append(self.size)
        return self.memory.copy()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, layout):
        return format(self.get(), layout)

    def __reduce__(self):
        return asarray, (self.get(),)

    @property
    def data(self):
        exposed.append(self.memory)
        return SimpleNamespace(ptr=self.memory.ctypes.data, mem=self.mem)

    @property
    def T(self):
        return self.derived(self.memory.T)

    def astype(self, dtype, order="K", copy=True):
        memory = self.memory.astype(dtype, order, copy=copy)
        return self if memory is self.memory else ndarray(memory)

    def copy(self, order="C"):
        return ndarray(self.memory.copy(order))

    def take(self, indices, axis=None):
        return call(np.take, self, indices, axis, mode="wrap")

    def prod(self, axis=None, dtype=None, keepdims=False):
        return call(np.prod, self, axis, dtype, keepdims=keepdims)

    def sum(self, axis=None, dtype=None, keepdims=False):
        return call(np.sum, self, axis, dtype, keepdims=keepdims)


def _view(name):
    return lambda self, *args: self.derived(getattr(self.memory, name)(*args))


def _reduction(name):
    return lambda x, axis=None, keepdims=False: call(getattr(np, name), x, axis, keepdims=keepdims)


for _name in ("ravel", "reshape", "swapaxes", "transpose", "view"):
    setattr(ndarray, _name, _view(_name))
for _name in ("any", "argmax", "argmin", "max", "min"):
    setattr(ndarray, _name, _reduction(_name))


def empty(shape, dtype):
    """Filled with NaN or a large number, so that reading what was never written shows."""
    memory = np.empty(shape, dtype)
    memory.reshape(-1).view(np.uint8)[...] = 0xFF if memory.dtype.kind in "fu" else 1
    return ndarray(memory)


def zeros(shape, dtype):
    return ndarray(np.zeros(shape, dtype))


def asarray(array, order=None):
    if isinstance(array, ndarray):
        return array
    writes.append(array.size)
    return ndarray(np.array(array, order=order or "K"))


def ascontiguousarray(array, dtype=None):
    return array.derived(np.ascontiguousarray(array.memory, dtype))


def at_address(address, dtype):
    """The elements from an address to the end of the array that it lies in."""
    for memory in reversed(exposed):
        start = memory.ctypes.data
        if start <= address < start + memory.nbytes:
            assert memory.flags.c_contiguous
            rest = memory.reshape(-1).view(np.uint8)[address - start :]
            return rest[: len(rest) - len(rest) % np.dtype(dtype).itemsize].view(dtype)
    return np.empty(0, dtype)


def _gemm(dtype):
    """cuBLAS's gemmStridedBatched, whose matrices go by columns."""

    def stack(address, count, rows, columns, pitch, step, is_transposed=False):
        rows, columns = (columns, rows) if is_transposed else (rows, columns)
        assert pitch >= max(rows, 1)
        memory, size = at_address(address, dtype), np.dtype(dtype).itemsize
        strides = step * size, size, pitch * size
        found = (
            np.ndarray((count, rows, columns), dtype, memory, 0, strides)
            if rows * columns
            else np.zeros((count, rows, columns), dtype)
        )
        return found.swapaxes(1, 2) if is_transposed else found

    def gemm(handle, op_a, op_b, m, n, k, alpha, a, lda, step_a, b, ldb, step_b, beta, *result):
        c, ldc, step_c, count = result
        alpha, beta = (
            np.ctypeslib.as_ctypes_type(dtype).from_address(x).value for x in (alpha, beta)
        )
        out = stack(c, count, m, n, ldc, step_c)
        with np.errstate(all="ignore"):
            product = stack(a, count, m, k, lda, step_a, op_a) @ stack(
                b, count, k, n, ldb, step_b, op_b
            )
            out[...] = alpha * product + (beta * out if beta else 0)

    return gemm


add = SimpleNamespace(at=lambda out, key, values: call(np.add.at, out, key, values))


@contextlib.contextmanager
def _using_allocator(allocator):
    allocators.append(allocator)
    try:
        yield
    finally:
        allocators.pop()


# Two processors, so that a handful of sequences already have to share blocks.
_limits = {"MultiProcessorCount": 2, "MaxSharedMemoryPerBlockOptin": 163 * 1024}
cuda = SimpleNamespace(
    Device=lambda: SimpleNamespace(id=0, compute_capability="80", attributes=_limits),
    Stream=SimpleNamespace(null=contextlib.nullcontext()),
    MemoryPointer=lambda mem, offset: SimpleNamespace(ptr=mem.ptr + offset, mem=mem),
    UnownedMemory=lambda ptr, size, owner, device_id: SimpleNamespace(ptr=ptr, _owner=owner),
    alloc=lambda size: empty(size, np.uint8).data,
    cublas=SimpleNamespace(
        sgemmStridedBatched=_gemm(np.float32), dgemmStridedBatched=_gemm(np.float64)
    ),
    get_cublas_handle=lambda: 0,
    using_allocator=_using_allocator,
    get_current_stream=lambda: SimpleNamespace(ptr=0),
)
