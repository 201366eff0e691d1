"""Arrays on either device: telling which one, making others beside them, and moving them."""

import functools
import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lodtensor.jit import views
from lodtensor.jit.cpu import recycling, threads
from lodtensor.jit.planned import Planned
from lodtensor.jit.planner import THREADS, Planner
from lodtensor.jit.sizes import Dim

# A NumPy array. An array on a GPU and a `Planned` one imitate it, and go by its type.
Array: TypeAlias = NDArray[Any]

T = TypeVar("T")

DEVICES = ("cpu", "cuda")

# Until the first array is on a GPU, ops need not look where their inputs are.
gpu_in_use = False
gpu_array: type | None = None  # CuPy's


class Allocator(Protocol):
    @property
    def empty(self) -> Callable[..., Array]: ...

    @property
    def zeros(self) -> Callable[..., Array]: ...


class Gpu(Allocator, Protocol):
    """What `jit.cuda.memory` offers to the code that both devices share."""

    upload: Callable[[Array], Array]
    share: Callable[[object], Array]
    contiguous: Callable[..., Array]
    add_at: Callable[..., None]
    address: Callable[[Array], int]
    owner_of: Callable[[Array], object]
    using_stream: Callable[[int], AbstractContextManager[None]]
    using_memory: Callable[..., AbstractContextManager[None]]

    def download(self, array: T) -> T: ...


@functools.cache
def gpu() -> Gpu:
    """The module `jit.cuda.memory`, which is imported only when a GPU is first asked for."""
    global gpu_in_use, gpu_array
    try:
        importlib.import_module("numba_cuda")
        memory = importlib.import_module("lodtensor.jit.cuda.memory")
    except ImportError as error:
        raise ImportError(
            f'The device "cuda" needs numba-cuda and CuPy, but found: {error}. Install lodtensor '
            'with its cuda extra: in a checkout, pip install ".[cuda]".'
        ) from error
    memory.card()
    gpu_in_use, gpu_array = True, memory.ndarray
    return cast(Gpu, memory)


def on_gpu(value: object) -> bool:
    if (kind := type(value)) is np.ndarray:
        return False
    return kind is gpu_array or hasattr(value, "__cuda_array_interface__")  # which CuPy must build


def planner_of(*values: object) -> Planner | None:
    """What writes the plan that some of these arrays are part of."""
    for each in values:
        if type(each) is Planned:
            return each.planner
    return None


def are_equal(beside: Array, a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal. A plan goes on as if they were, and checks when it runs."""
    if type(beside) is not Planned:
        return a == b
    beside.planner.check(a - b)
    return True


def all_hold(test: Callable[[Array], Array], x: Array) -> bool:
    """Whether all elements pass a test. A plan goes on as if they did, and checks when it runs."""
    if type(x) is not Planned:
        return bool(test(x).all())
    if not (type(number := x.where.buffer.number) is int and test(number)):
        x.planner.require(x.planner.array(test(x)))
    return True


def device_of(array: Array) -> str:
    return "cuda" if on_gpu(array) else array.planner.device if type(array) is Planned else "cpu"


def to_host(value: T) -> T:
    """An array on a GPU as a NumPy array, which waits for the GPU; anything else as it is."""
    return gpu().download(value) if type(value) is not np.ndarray and on_gpu(value) else value


def to_device(array: Array, device: str) -> Array:
    """The array itself if it is there already, and otherwise a copy."""
    if device not in DEVICES:
        raise ValueError(
            f"device is {device!r}, but must be one of {DEVICES}. To choose among several GPUs, "
            "set CUDA_VISIBLE_DEVICES."
        )
    return to_host(array) if device == "cpu" else array if on_gpu(array) else gpu().upload(array)


def beside(other: Array, array: Array) -> Array:
    """The array, on the device of `other`."""
    return array if type(array) is type(other) else to_device(array, device_of(other))


def _memory(beside: Array) -> Allocator:
    if type(beside) is np.ndarray:
        return recycling
    return beside.planner if type(beside) is Planned else gpu() if on_gpu(beside) else recycling


def empty(beside: Array, shape: tuple[Dim, ...], dtype: DTypeLike | None = None) -> Array:
    """An uninitialised C-contiguous array, with the dtype of `beside` unless one is given."""
    memory = recycling if type(beside) is np.ndarray else _memory(beside)
    return memory.empty(shape, dtype or beside.dtype)


def aligned(beside: Array, shape: tuple[Dim, ...]) -> Array:
    """Like `empty` on the CPU, starting on a cache line as all of a plan's temporaries do."""
    if type(beside) is Planned:
        return empty(beside, shape)
    return recycling.aligned(cast("tuple[int, ...]", shape), beside.dtype)


def filled(x: Array, shape: tuple[Dim, ...]) -> Array:
    """x, repeated to a shape."""
    if type(x) is Planned:
        return x.broadcast(shape)
    out = empty(x, shape)
    out[...] = x
    return out


def count_up(beside: Array, count: Dim) -> Array:
    """0, 1, 2... on the host, or in the plan of `beside`."""
    return beside.planner.arange(count) if type(beside) is Planned else np.arange(int(count))


def owned_like(array: Array) -> Array:
    """An uninitialised array that owns its memory, as a parameter's must."""
    return empty(array, array.shape) if on_gpu(array) else np.empty(array.shape, array.dtype)


def memory_of(array: Array) -> int:
    """Equal for the views of one array, for as long as that lives."""
    while type(array.base) is type(array):
        array = array.base
    return id(array)


def set_writable(array: Array, is_writable: bool) -> None:
    if isinstance(array, np.ndarray):  # arrays on a GPU have no such flag
        array.setflags(write=is_writable)


def zeros(beside: Array, shape: tuple[Dim, ...], dtype: DTypeLike | None = None) -> Array:
    return _memory(beside).zeros(shape, dtype or beside.dtype)


def is_contiguous(array: Array) -> bool:
    return views.is_contiguous(array.where) if type(array) is Planned else array.flags.c_contiguous


def thread_count(beside: Array) -> Dim:
    """How many threads the CPU may use; a plan knows that only when it runs."""
    return THREADS if type(beside) is Planned else threads.get_num_threads()


def contiguous(array: Array, dtype: DTypeLike | None = None) -> Array:
    """`np.ascontiguousarray`, which is one of the few that do not dispatch."""
    if type(array) is Planned:
        return array.astype(dtype or array.dtype, copy=False).contiguous()
    if type(array) is np.ndarray or not on_gpu(array):
        return np.ascontiguousarray(array, dtype)
    return gpu().contiguous(array, dtype)


def take_rows(array: Array, rows: Array) -> Array:
    """A copy of the rows at indices that are known to be in range, and may be on the host."""
    return array.take(beside(array, rows), axis=0)


def add_at(out: Array, key: tuple[object, ...], values: Array) -> None:
    """`np.add.at`, which does not dispatch to CuPy for a key that is a tuple."""
    add: Callable[..., None] = gpu().add_at if on_gpu(out) else np.add.at
    add(out, key, values)
