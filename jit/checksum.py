"""zlib's CRC-32, at the speed of memory.

The CRC's polynomial divides x**300 + x**155 + x**117 + x**89 + 1, also with a cache line in place
of each bit. So a line can be cleared by adding it to four later ones, and zlib needs only the last
300. This is Sam Russell's Chorba.
"""

import zlib

import numpy as np

from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import recycling
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.kernel import Kernel

LAGS = A, B, C, RING = 145 * 8, 183 * 8, 211 * 8, 300 * 8  # in words
LEAST_BYTES = 2**20  # below this, loading the kernel would take far longer than zlib


@Kernel
def clear(_: int, message: Array, ring: Array) -> None:
    """The ring holds the words that were cleared last. The message is whole turns of it."""
    for turn in range(0, len(message), RING):
        for start, stop in ((0, A), (A, B), (B, C), (C, RING)):
            own, given = ring[start:stop], message[turn + start :]
            a, b, c = ring[start - A :], ring[start - B :], ring[start - C :]
            for at in range(len(own)):
                own[at] ^= given[at] ^ a[at] ^ b[at] ^ c[at]


def crc32(array: Array, total: int = 0) -> int:
    """`zlib.crc32` of an array's bytes in C order."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if len(data) < LEAST_BYTES:
        return zlib.crc32(data.data, total)
    start = -data.ctypes.data % WORD
    stop = len(data) - (len(data) - start) % (RING * WORD)
    message = data[start:stop].view("<i8")
    ring = recycling.aligned((RING,), message.dtype)
    ring[0], ring[1:] = zlib.crc32(data[:start].data, total) ^ 0xFFFFFFFF, 0  # for the first word
    clear(1, message[:-RING], ring)
    rest = message[-RING:].copy()
    for lag in LAGS:
        rest[:lag] ^= ring[-lag:]
    return zlib.crc32(data[stop:].data, zlib.crc32(rest.data, 0xFFFFFFFF))
