"""LSTM and GRU inference, with input as wide as the hidden state."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from bench.inputs import ragged_lengths, sequences
from bench.peers import flops, forward_peers, onnx_model, onnx_session, twins
from lodtensor.core import tree

each_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def run_race(race, group, kind, lengths, hidden, threads):
    ours, theirs = twins(kind, hidden, hidden)
    x = sequences(lengths, hidden)
    peers = forward_peers(ours, theirs, x, threads)
    case = f"{kind}, batch {len(x)}, hidden {hidden}"
    race(f"{group}, {threads} thread(s)", case, lambda: ours(x), peers, flops(ours, len(x.data)))


@each_kind
@pytest.mark.parametrize(
    ("batch", "hidden"),
    [(16, 64), (16, 256), (64, 32), (64, 128), (64, 256), (64, 512), (512, 32), (512, 128)],
)
def test_ragged(race, kind, batch, hidden, threads):
    group = "Forward, ragged (mean 2.2x, none under 1.5x)"
    run_race(race, group, kind, ragged_lengths(batch), hidden, threads)


@each_kind
@pytest.mark.parametrize("hidden", [64, 128, 256])
def test_one_sequence(race, kind, hidden, threads):
    run_race(race, "One sequence of 100 (mean 1.7x, none under 1.2x)", kind, [100], hidden, threads)


@each_kind
@pytest.mark.parametrize("hidden", [256, 1024])
def test_equal_lengths(race, kind, hidden, threads):
    run_race(race, "Equal lengths of 50 (1.15x, or 85% of peak)", kind, [50] * 64, hidden, threads)


@each_kind
@pytest.mark.parametrize("hidden", [64, 128, 256])
def test_streaming_step(race, kind, hidden, threads):
    ours, theirs = twins(kind, hidden, hidden)
    x = sequences([1], hidden).data
    state = ours.step(x)[1]
    arrays = dict(zip("hc", map(np.asarray, tree.flatten(state)[0]), strict=False))
    session = onnx_session(onnx_model(theirs, list(arrays)), threads)
    feeds = {"x": x[None], **arrays}
    cell = getattr(torch.nn, f"{kind}Cell")(hidden, hidden).requires_grad_(False)
    row, whole = torch.tensor(x), tree.map_leaves(lambda h: torch.tensor(h.data), state)
    steps, single = row[None], tree.map_leaves(lambda h: h[0], whole)
    theirs.requires_grad_(False)
    peers = {
        "ONNX Runtime": lambda: session.run(None, feeds),
        "PyTorch": lambda: theirs(steps, whole),
        "PyTorch cell": lambda: cell(row, single),
    }
    assert_allclose(peers["ONNX Runtime"]()[0][0, 0], ours.step(x, state)[0], atol=1e-5)
    group = f"One streaming step (mean 1.4x, none under 1x), {threads} thread(s)"
    race(group, f"{kind}, hidden {hidden}", lambda: ours.step(x, state), peers, flops(ours, 1))
