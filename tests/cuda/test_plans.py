"""Compiled functions on the GPU: what is fused, and what stays on the host."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor import nn
from lodtensor.compiler.dispatch import Dispatcher
from tests.cuda.compare import assert_same_on_gpu, moved
from tests.cuda.test_cells import dense, floats
from tests.helpers import assert_trees_close


@pytest.fixture
def launches():
    from lodtensor.jit.cuda.launch import GpuKernel

    with mock.patch.object(
        GpuKernel, "__call__", autospec=True, side_effect=GpuKernel.__call__
    ) as spy:
        yield spy


def test_a_chain_of_ops_is_one_kernel_for_all_sizes(rng, launches):
    fast = lt.compile(lambda a, b: lt.tanh(a * 0.5 + b) * lt.sigmoid(a) - a.shape[0])
    for rows, width in [(3, 5), (70, 9)]:
        a, b = dense(rng, rows, width), dense(rng, width)
        expected = np.tanh(a * 0.5 + b) / (1 + np.exp(-a)) - rows
        assert_allclose(fast(*moved((a, b), "cuda")).to("cpu"), expected, atol=1e-5)
    assert launches.call_count == 2
    assert len({each.args[0] for each in launches.call_args_list}) == 1


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_products_of_views(rows, rng):
    def products(x, w, stack):
        wide = x[:, 1:4] @ w + x[:, :2]
        return wide, x[::-1, ::2] @ w, x.T @ x, stack @ lt.swapaxes(stack, 1, 2)

    arguments = dense(rng, rows, 5), dense(rng, 3, 2), dense(rng, 2, rows, 3)
    assert_same_on_gpu(lt.compile(products), *arguments)


def test_reductions_along_and_across_rows(rng):
    def sums(x):
        return lt.softmax(x), lt.sum(x * x), lt.max(x, 0), lt.argmax(x, -1)

    assert_same_on_gpu(lt.compile(sums), dense(rng, 5, 37), gradients=False)


def test_what_is_made_of_numbers_and_offsets_stays_on_the_host(rng, simulated):
    fast = lt.compile(lambda x: (x * 2 + 1, lt.sequence_lengths(x) * 2 + 1))
    x = floats(rng, [2, 0, 3], 3).to("cuda")
    simulated.writes.clear()
    y, counts = fast(x)
    assert (y.device, counts.device, simulated.writes) == ("cuda", "cpu", [])
    assert_array_equal(counts, [5, 1, 7])
    assert "in Python" in fast.explain(x).partition("Runs as:")[2]


def test_host_values_join_the_rows(rng):
    table, layer = nn.Embedding(6, 16, rng=0), nn.GRU(16, 4, rng=0)
    ids = lt.LoDTensor.from_sequences([[1, 5, 0], [], [2]])

    @lt.compile
    def model(ids, scale):
        y = layer(table(ids))[0]
        return lt.sequence_pool(y, "sum") * scale / (lt.sequence_lengths(y)[:, None] + 1)

    expected = model(ids, np.array(3, np.float32))
    table.to("cuda"), layer.to("cuda")
    for _ in range(2):
        assert_trees_close(model(ids, np.array(3, np.float32)).to("cpu"), expected, 1e-5)


def test_layers_on_both_devices_in_one_function(rng):
    here, there = nn.GRU(3, 4, rng=0), nn.GRU(3, 4, rng=0).to("cuda")
    x = floats(rng, [2, 0, 3], 3)
    a, b = lt.compile(lambda x, y: (here(x)[0], there(y)[0]))(x, x.to("cuda"))
    assert (a.device, b.device) == ("cpu", "cuda")
    assert_trees_close(b.to("cpu"), a, 1e-5)


def test_a_failed_check_names_its_cause(rng):
    add = lt.compile(lambda a, b: a + b)
    a, b = (floats(rng, lengths, 3).to("cuda") for lengths in ([2, 3], [3, 2]))
    add(a, a)
    with pytest.raises(ValueError, match="sequence 0 of level 0 has length 2 in one and 3"):
        add(a, b)
    pick = lt.compile(lambda x, at: lt.take_along_axis(x, at, -1))
    with pytest.raises(IndexError, match="7"):
        pick(*moved((dense(rng, 2, 3), np.array([[0], [7]])), "cuda"))


def test_a_layer_is_found_at_once_on_either_device(rng):
    layer, x = nn.GRU(3, 4, rng=0), floats(rng, [2, 0, 3], 3)
    expected = layer(x)
    for device in ("cuda", "cpu", "cuda"):
        layer.to(device)(own := x.to(device))
        with mock.patch.object(Dispatcher, "find") as find:
            found = layer(own)
        assert not find.called
        assert found[0].device == device
        assert_trees_close(moved(found, "cpu"), expected, 1e-5)


def test_a_new_thread_can_launch(rng):
    layer, x = nn.GRU(3, 4, rng=0).to("cuda"), floats(rng, [2, 0, 3], 3).to("cuda")
    expected = moved(layer(x), "cpu")
    with ThreadPoolExecutor(1) as pool:
        assert_trees_close(moved(pool.submit(layer, x).result(), "cpu"), expected, 0)
