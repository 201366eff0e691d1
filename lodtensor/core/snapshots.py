"""Keeping what a plain array held when an op read it, since its owner may go on to change it."""

import zlib
from collections.abc import Hashable, Iterable

import numpy as np

from lodtensor.core import devices
from lodtensor.core.tensor import LoDTensor, wrap
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import recycling
from lodtensor.jit.sizes import user_line

SMALL = 2**16  # bytes, up to which `tobytes` is the quickest way to compare


def same_bits(a: Array, b: Array) -> bool:
    """Unlike with `==`, NaN equals itself and -0.0 differs from 0.0."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes <= SMALL or a.itemsize not in (1, 2, 4, 8):
        return a.tobytes() == b.tobytes()
    return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())


def _is_read_only(array: object) -> bool:
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    return array is None or type(array) is bytes or _is_read_only_buffer(array)


def _is_read_only_buffer(owner: object) -> bool:
    try:
        return memoryview(owner).readonly  # type: ignore[arg-type]
    except TypeError:
        return False


def _checksum(value: LoDTensor) -> int:
    return zlib.crc32(np.ascontiguousarray(value.data).data)


class Snapshots:
    """An array is copied at its first use, and again only if it has changed."""

    def __init__(self) -> None:
        self.latest: dict[Hashable, LoDTensor] = {}
        self.arguments: dict[LoDTensor, tuple[LoDTensor, int]] = {}  # checksums, by stand-in

    def note_arguments(self, stand_ins: Iterable[LoDTensor], values: Iterable[LoDTensor]) -> None:
        """A program gets these as they are when it runs, so they must not change in its trace."""
        for stand_in, value in zip(stand_ins, values, strict=True):
            data = value.data if type(value) is LoDTensor else None
            if type(data) is np.ndarray and not _is_read_only(data):
                self.arguments[stand_in] = value, _checksum(value)

    def require_unchanged(self, *stand_ins: LoDTensor) -> None:
        for value, first in filter(None, map(self.arguments.get, stand_ins)):
            if _checksum(value) != first:
                raise RuntimeError(
                    f"{user_line()}: an argument of {value.spec} was overwritten while the "
                    "compiled function ran, which its program cannot repeat. Pass a copy of the "
                    "array, or write to another one."
                )

    def of(self, value: LoDTensor) -> LoDTensor:
        if type(value) is not LoDTensor:
            return value
        data, lod = value._data, value._lod
        if type(data) is not np.ndarray:  # comparing would make the host wait for the GPU
            return wrap(data.copy(), lod)
        if not data.flags.writeable and _is_read_only(data):
            return value
        # Small arrays are too many, and too cheap to copy, to be worth finding their address.
        place = id(data) if data.nbytes <= SMALL else data.ctypes.data
        key = place, data.strides, id(lod)
        kept = self.latest.get(key)
        if kept is None or not same_bits(kept.data, data):
            copy = recycling.copy(data) if data.flags.c_contiguous else data.copy("K")
            kept = self.latest[key] = wrap(copy, lod)
        if arrays.gpu_in_use:
            devices.pass_on(value, kept)
        return kept
