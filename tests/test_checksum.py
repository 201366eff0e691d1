"""The checksum of large files is zlib's."""

import zlib

import numpy as np
import pytest

from lodtensor.jit.checksum import crc32


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("size", [0, 5, 2**20, 19_200 * 57, 19_200 * 58 + 7, 3_000_001])
def test_any_bytes_and_any_total_so_far(start, size, rng):
    data = rng.integers(256, size=start + size, dtype=np.uint8)[start:]
    for total in (0, 1, 0xDEADBEEF, 0xFFFFFFFF):
        assert crc32(data, total) == zlib.crc32(data.tobytes(), total)


def test_arrays_count_in_c_order(rng):
    for array in (rng.random((700, 500), np.float32).T, np.array(True), np.ones((0, 3))):
        assert crc32(array) == zlib.crc32(array.tobytes())
