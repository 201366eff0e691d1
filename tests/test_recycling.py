"""Large results reuse memory, but never memory that somebody can still see."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lodtensor as lt
from lodtensor.jit.cpu import recycling

SHAPE = 100, 300


@pytest.mark.parametrize(
    "keep", [lambda a: a, lambda a: a[5:, ::2].T, memoryview, torch.from_numpy, lt.LoDTensor]
)
def test_any_view_keeps_a_result(keep):
    kept = keep(lt.relu(np.ones(SHAPE)).data)
    for _ in range(3):
        lt.relu(np.zeros(SHAPE))
    assert np.asarray(kept.numpy() if torch.is_tensor(kept) else kept).all()


def test_freed_memory_is_used_again_up_to_a_limit():
    assert len({lt.relu(np.ones(SHAPE)).data.ctypes.data for _ in range(9)}) == 1
    for size in range(2**20, 2**25, 2**20):
        recycling.empty((size,), np.uint8)
    kept = sum(block.nbytes for own in recycling._blocks.values() for block, _ in own)
    assert 0 < kept < recycling.MOST_KEPT_BYTES + 2**16


def test_threads_never_share_a_block():
    def is_own(number):
        x = np.full(SHAPE, float(number))
        return all((lt.relu(x).data == number).all() for _ in range(200))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_own, range(8)))
