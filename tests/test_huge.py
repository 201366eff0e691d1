"""More than 2**31 elements. These need about 18 GB: `pytest -m huge`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodtensor as lt

pytestmark = pytest.mark.huge


def test_offsets_past_32_bits():
    rows = 2**31 // 256 + 5
    data = np.zeros((rows, 256), np.float32)
    data[-3:] = np.arange(768).reshape(3, 256) / 768
    x, tail = lt.LoDTensor.from_lengths(data, [rows // 2, rows - rows // 2 - 3, 3]), np.s_[2:]
    layer = lt.nn.GRU(256, 4, rng=0)
    for function in (
        lambda x: layer(x)[0],
        lambda x: lt.sequence_pool(x, "sum"),
        lambda x: x @ np.ones((256, 2), np.float32),
        lt.sequence_reverse,
        lt.tanh,
    ):
        assert_array_equal(function(x)[tail].data, function(x[tail]).data)
