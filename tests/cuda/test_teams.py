"""Weights too large for one block's shared memory, split over the blocks of a cluster or a grid."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest

import lodtensor as lt
from lodtensor import nn
from lodtensor.jit import arrays
from tests.cuda import stand_in
from tests.cuda.compare import assert_same_on_gpu
from tests.cuda.test_cells import attending, call, dense, floats


def card_with(processors, shared_bytes, has_clusters=False):
    """Loops are laid out once, so each use needs sizes of its own."""
    memory = arrays.gpu()
    card = memory.card()._replace(processors=processors, shared_bytes=shared_bytes)
    if has_clusters and not card.has_clusters:
        if memory.cupy is not stand_in:
            pytest.skip("this card has no clusters")
        card = card._replace(capability="90")
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.object(memory, "card", return_value=card))
    patches.enter_context(mock.patch.object(memory.Card, "has_clusters", has_clusters))
    return patches


@pytest.mark.parametrize(
    ("layer", "room", "has_clusters", "lengths"),
    [
        (lambda: nn.LSTM(3, 13, rng=0), 3600, False, [2, 0, 3, 1, 1, 0, 2, 1, 1, 2] * 2 + [1] * 5),
        (lambda: nn.LSTM(3, 14, rng=0), 4400, True, [2, 0, 3, 1, 1, 0, 2, 1, 1, 2, 2]),
        (lambda: nn.LayerNormGRU(3, 15, rng=0, bidirectional=True), 3600, False, [1, 3, 2]),
        (lambda: nn.RNN(3, 21, rng=0, dtype=np.float64), 5000, False, [3]),
    ],
    ids=["a second round with an idle team", "a cluster", "reductions", "float64"],
)
def test_weights_are_split_over_a_team(layer, room, has_clusters, lengths, rng, loops):
    layer = layer()
    x = floats(rng, lengths, 3).astype(layer.weight_hh_l0.dtype)
    with card_with(6, room, has_clusters):
        assert_same_on_gpu(call, layer, x)
    for loop in loops():
        assert loop.scratch.is_resident
        assert (loop.scratch.is_cluster, loop.is_cooperative) == (has_clusters, not has_clusters)


def test_a_split_step_reads_a_ragged_context(rng, loops):
    cell = lt.cell(attending)

    def run(p, x, context):
        return cell(p, x, init=lt.zeros_like(p[0]), context=context)

    context = floats(rng, [2, 0, 5], 3), dense(rng, 3, 3)
    with card_with(6, 1200):
        assert_same_on_gpu(
            run, dense(rng, 3, 41), floats(rng, [1, 2, 3], 3), context, gradients=False
        )
    assert all(loop.is_cooperative for loop in loops())


@pytest.mark.parametrize(
    ("hidden", "room", "layout"), [(6, 2200, (1, False, True)), (7, 64, (2, False, False))]
)
def test_what_does_not_fit_stays_in_global_memory(hidden, room, layout, rng, loops):
    with card_with(2, room):
        assert_same_on_gpu(call, nn.LSTM(3, hidden, rng=0), floats(rng, [2, 0, 3, 1, 3] * 2, 3))
    found = {(x.scratch.members, x.scratch.is_shared, x.scratch.is_resident) for x in loops()}
    assert found == {layout}


def test_a_product_that_takes_several_passes_each_way(rng, loops, monkeypatch):
    monkeypatch.setattr("lodtensor.jit.cuda.product.MOST_TERMS", 64)
    with card_with(1, 160 * 1024):
        assert_same_on_gpu(call, nn.LSTM(3, 37, rng=0), floats(rng, [2, 0, 1], 3))
    forward, backward = (next(iter(x.scratch.shares.values())).tiling for x in loops())
    assert forward.groups * 4 * forward.passes >= 148 == backward.depth > backward.terms


@pytest.mark.parametrize(("hidden", "team"), [(256, (8, False)), (1024, (None, True))])
def test_large_sizes_assemble_with_wide_loads(hidden, team, rng, loops, simulated, monkeypatch):
    from tests.cuda import assembly, simulator

    monkeypatch.setattr(simulator, "launch", lambda *_: None)
    monkeypatch.setattr("lodtensor.jit.cuda.scratch.THREADS", simulator.FULL[0])
    layer, x = nn.LSTM(3, hidden, rng=0).to("cuda"), floats(rng, [2, 1], 3).to("cuda")
    with card_with(132, 227 * 1024, True), np.errstate(all="ignore"):  # an H100
        lt.grad(lambda layer: lt.sum(layer(x)[0]))(layer)
    assert len(loops()) == 2
    for loop in loops():
        assert (loop.kernel.cluster, loop.kernel.compiled.cooperative) == team
        assert loop.scratch.members * loop.scratch.shared_bytes < 2 * 16 * hidden**2
        assert re.search(r"ld\.shared\.v4\.", assembly.ptx_of(loop.kernel))


def test_a_convolution_in_a_step_is_refused(rng):
    @lt.cell
    def step(w, x, h):
        h = lt.tanh(lt.conv((x + h)[None], w, padding=1)[0])
        return h, h

    w, x, h = dense(rng, 3, 4, 4), floats(rng, [2, 1], 5, 4), dense(rng, 2, 5, 4)
    assert step(w, x, h)[0].shape == x.shape
    with pytest.raises(
        NotImplementedError, match='convolution inside a step does not run on "cuda"'
    ):
        step(lt.LoDTensor(w).to("cuda"), x.to("cuda"), lt.LoDTensor(h).to("cuda"))


def test_an_int8_product_in_a_step_is_refused(rng):
    small, x = lt.quantize(nn.GRU(64, 64, rng=0)), floats(rng, [2, 1], 64).to("cuda")
    with pytest.raises(ValueError, match='only on "cpu"'):
        small.to("cuda")
    with pytest.raises(ValueError, match="cpu"):
        small(x)
