"""What comes from CuPy: arrays, copies and the current stream."""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import cupy
import numpy as np

from lodtensor.jit.arrays import Array

empty, zeros, contiguous, upload = cupy.empty, cupy.zeros, cupy.ascontiguousarray, cupy.asarray
ndarray, add_at, reserve = cupy.ndarray, cupy.add.at, cupy.cuda.alloc


class Card(NamedTuple):
    number: int
    capability: str
    processors: int
    shared_bytes: int  # the most that one block may ask for

    @property
    def has_clusters(self) -> bool:
        return int(self.capability) >= 90


@functools.cache
def card() -> Card:
    """The GPU that was CuPy's current one at first use. A process uses only that one."""
    try:
        device = cupy.cuda.Device()
        limits = device.attributes
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f'The device "cuda" needs an NVIDIA GPU and a driver for CUDA 13, but found: {error}. '
            'Check that nvidia-smi lists a GPU, or stay on "cpu".'
        ) from error
    sizes = limits["MultiProcessorCount"], limits["MaxSharedMemoryPerBlockOptin"]
    return Card(device.id, device.compute_capability, *sizes)


def share(foreign: object) -> cupy.ndarray:
    """Any library's GPU array as CuPy's, with no copy, ready for use on the current stream."""
    if isinstance(foreign, cupy.ndarray) or not hasattr(foreign, "__dlpack__"):
        array = cupy.asarray(foreign)
    else:
        array = cupy.from_dlpack(foreign)
    if array.size and array.device.id != card().number:
        raise ValueError(
            f"An array is on GPU {array.device.id}, but lodtensor runs on GPU {card().number} in "
            "this process. Use one process for each GPU, with CUDA_VISIBLE_DEVICES."
        )
    return array


def download(array: object) -> Array:
    host: Array = share(array).get()
    return host


def address(array: cupy.ndarray) -> int:
    return int(array.data.ptr)


def stream() -> int:
    """The handle of the stream that all work goes to."""
    return int(cupy.cuda.get_current_stream().ptr)


class _Handle(NamedTuple):
    value: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.value


def using_stream(handle: int) -> cupy.cuda.Stream:
    """A context in which another library's stream is the current one."""
    return cupy.cuda.Stream.from_external(_Handle(handle)) if handle else cupy.cuda.Stream.null


def using_memory(allocate: Callable[[int], tuple[int, object]]) -> AbstractContextManager[None]:
    """A context in which new arrays lie in another library's memory.

    `allocate(bytes)` gives an address and its owner, which is kept for as long as the array is.
    """

    def allocator(size: int) -> cupy.cuda.MemoryPointer:
        start, owner = allocate(size)
        lent = cupy.cuda.UnownedMemory(start, size, owner, card().number)
        return cupy.cuda.MemoryPointer(lent, 0)

    context: AbstractContextManager[None] = cupy.cuda.using_allocator(allocator)
    return context


def owner_of(array: cupy.ndarray) -> object:
    """The owner of an array's memory, if that was lent to CuPy."""
    return getattr(array.data.mem, "_owner", None)


_kept: dict[tuple[object, ...], cupy.ndarray] = {}


def mirrored(array: Array, derive: Callable[[Array], Array] = np.asarray) -> cupy.ndarray:
    """`derive(array)` for a host array, on the GPU. For sealed offsets the copy is kept."""
    owner = array.base
    is_sealed = type(owner) is np.ndarray and owner.flags.owndata and not owner.flags.writeable
    if not is_sealed:
        return upload(derive(array), order="C")
    key = id(array), derive, stream()  # another stream might read a copy before it has arrived
    if key not in _kept:
        _kept[key] = upload(derive(array), order="C")
        weakref.finalize(array, _kept.pop, key, None)
    return _kept[key]
