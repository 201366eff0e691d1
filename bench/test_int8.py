"""LSTM and GRU inference in int8, against the peers' dynamic quantisation and their float32.

ONNX Runtime has no int8 GRU. See test_int8_agreement.py for what int8 does to real models.
"""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import (
    batchings,
    flops,
    forward_peers,
    onnx_int8,
    onnx_model,
    onnx_session,
    torch_inputs,
    twins,
)
from lodtensor.jit.cpu import target

pytestmark = pytest.mark.usefixtures("short_turns")
each_kind = pytest.mark.parametrize("kind", ["LSTM", "GRU"])


def int8_peers(theirs, x, expected, threads):
    """`expected` is the float32 result for the first sequence."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch plans to move this to another package
        (small,) = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(theirs))
    peers = {
        f"PyTorch int8, {name}": torch.inference_mode()(lambda i=inputs: [*map(small, i)])
        for name, inputs in torch_inputs(x).items()
    }
    if isinstance(theirs, torch.nn.LSTM):
        session = onnx_session(onnx_int8(onnx_model(theirs, ["lengths"])), threads)
        for name, parts in batchings(x).items():
            feeds = [{"x": a, "lengths": lengths.astype(np.int32)} for a, lengths in parts]
            peers[f"ONNX Runtime int8, {name}"] = lambda f=feeds: [session.run(None, e) for e in f]
    has_vnni = any("vnni" in each for each in target.FEATURES)
    for name in [name for name in peers if name.endswith("padded")]:
        # Without VNNI, ONNX Runtime's answers are off by up to 0.16.
        tolerance = 0.25 if name.startswith("ONNX") and not has_vnni else 0.1
        found = np.squeeze(peers[name]()[0][0][: len(expected), ..., 0, :])
        assert_allclose(found, expected, atol=tolerance)
    return peers


def run_race(race, group, kind, lengths, hidden, threads, float_group=None):
    ours, theirs = twins(kind, hidden, hidden)
    small, x = lt.quantize(ours), sequences(lengths, hidden)
    expected = ours(x)[0][0].data
    assert_allclose(small(x)[0][0].data, expected, atol=0.03)
    groups = {group: int8_peers(theirs, x, expected, threads)}
    if float_group:
        peers = forward_peers(ours, theirs, x, threads)
        # Padding the whole batch triples the work, and would take most of this file's time.
        for each in (peers, groups[group]):
            for name in [name for name in each if name.endswith("padded") and "PyTorch" in name]:
                del each[name]
        groups[float_group] = peers
    case, work = f"{kind}, batch {len(x)}, hidden {hidden}", flops(ours, len(x.data))
    for name, peers in groups.items():
        race(f"{name}, {threads} thread(s)", case, lambda: small(x), peers, work)


@each_kind
@pytest.mark.parametrize("hidden", [128, 256, 512])
def test_ragged(race, kind, hidden, threads):
    groups = "int8, ragged (mean 2.2x)", "int8 over the peers' float32, ragged (mean 5x)"
    run_race(race, groups[0], kind, ragged_lengths(64), hidden, threads, groups[1])


@each_kind
@pytest.mark.parametrize(
    ("lengths", "hidden"), [([100], 256), ([100], 512), ([37], 200), ([50] * 64, 256)]
)
def test_one_sequence_and_equal_lengths(race, kind, lengths, hidden, threads):
    run_race(race, "int8, one sequence and equal lengths (1.3x)", kind, lengths, hidden, threads)
