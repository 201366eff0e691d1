"""Weights too large for one block's shared memory, split over the blocks of a cooperative grid."""

import re
from unittest import mock

import numpy as np
import pytest

import lodtensor as lt
from lodtensor import nn
from lodtensor.jit import arrays
from tests.cuda.compare import assert_same_on_gpu
from tests.cuda.test_cells import attending, call, dense, floats


def card_with(processors, shared_bytes):
    """Loops are laid out once, so each use needs sizes of its own."""
    memory = arrays.gpu()
    card = memory.card()._replace(processors=processors, shared_bytes=shared_bytes)
    return mock.patch.object(memory, "card", return_value=card)


@pytest.mark.parametrize(
    ("layer", "room", "lengths"),
    [
        (lambda: nn.LSTM(3, 9, rng=0), 800, [2, 0, 3, 1, 1, 0, 2, 1, 1, 2]),
        (lambda: nn.LayerNormGRU(3, 7, rng=0, bidirectional=True), 400, [1, 3, 2]),
        (lambda: nn.RNN(3, 11, rng=0, dtype=np.float64), 800, [3]),
    ],
    ids=["a second round with an idle team", "reductions", "float64"],
)
def test_weights_are_split_over_a_team(layer, room, lengths, rng, loops):
    layer = layer()
    x = floats(rng, lengths, 3).astype(layer.weight_hh_l0.dtype)
    with card_with(6, room):
        assert_same_on_gpu(call, layer, x)
    assert all(loop.is_cooperative and loop.scratch.resident for loop in loops())


def test_a_split_step_reads_a_ragged_context(rng, loops):
    cell = lt.cell(attending)

    def run(p, x, context):
        return cell(p, x, init=lt.zeros_like(p[0]), context=context)

    context = floats(rng, [2, 0, 5], 3), dense(rng, 3, 3)
    with card_with(6, 48):
        assert_same_on_gpu(
            run, dense(rng, 3, 9), floats(rng, [1, 2, 3], 3), context, gradients=False
        )
    assert all(loop.is_cooperative for loop in loops())


@pytest.mark.parametrize(
    ("hidden", "room", "on_chip"),
    [(6, 1000, (False, True)), (7, 64, (False, False)), (37, 5000, (True, False))],
)
def test_a_lone_block_keeps_on_the_chip_what_fits(hidden, room, on_chip, rng, loops):
    layer = nn.LSTM(3, hidden, rng=0) if hidden < 10 else nn.RNN(3, hidden, rng=0)
    with card_with(1, room):
        assert_same_on_gpu(call, layer, floats(rng, [2, 0, 3, 1, 3] * 2, 3))
    assert {(loop.scratch.is_shared, bool(loop.scratch.resident)) for loop in loops()} == {on_chip}


@pytest.mark.parametrize("hidden", [256, 1024])
def test_large_sizes_assemble_with_wide_loads(hidden, rng, loops, simulated, monkeypatch):
    from tests.cuda import assembly, simulator

    monkeypatch.setattr(simulator, "launch", lambda *_: None)
    layer, x = nn.LSTM(3, hidden, rng=0).to("cuda"), floats(rng, [2, 1], 3).to("cuda")
    with card_with(132, 227 * 1024), np.errstate(all="ignore"):  # an H100
        lt.grad(lambda layer: lt.sum(layer(x)[0]))(layer)
    assert len(loops()) == 2
    for loop in loops():
        assert loop.kernel.compiled.cooperative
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
