"""The drop-in modules against torch.nn's, in training and on tiny batches."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from bench.inputs import ragged_lengths, sequences
from lodtensor.interop import torch as ours
from lodtensor.nn import cells

GROUPS = {"LSTM": "LSTM as a PyTorch module (none under 2.5x)", "GRU": "GRU as a PyTorch module"}


def training_step(module, x):
    d_y = torch.ones(len(x.data), module.hidden_size)

    def step():
        module.zero_grad()
        x.data.grad = None
        module(x)[0].data.backward(d_y)

    return step


@pytest.mark.parametrize("hidden", [32, 64, 128, 256])
@pytest.mark.parametrize("batch", [8, 64])
@pytest.mark.parametrize("kind", GROUPS)
def test_training_on_packed_input(race, threads, kind, batch, hidden):
    x = ours.to_packed(sequences(ragged_lengths(batch), hidden))
    x.data.requires_grad_()
    module, peer = (getattr(source, kind)(hidden, hidden) for source in (ours, torch.nn))
    module.load_state_dict(peer.state_dict())
    step, peer_step = training_step(module, x), training_step(peer, x)
    step(), peer_step()
    gradients = module.weight_hh_l0.grad, peer.weight_hh_l0.grad
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-2)
    race(GROUPS[kind], f"B={batch} H={hidden} threads={threads}", step, {"PyTorch": peer_step})


TINY = {
    "T=1 B=1": lambda width: torch.randn(1, 1, width),
    "T=5 B=2": lambda width: torch.randn(5, 2, width),
    "packed B=3": lambda width: pack_sequence([torch.randn(n, width) for n in (3, 5, 2)], False),
}


def twins(kind, width):
    if kind == "Recurrent":
        peer = torch.nn.GRU(width, width)
        p = {name.removesuffix("_l0"): value for name, value in peer.state_dict().items()}
        return ours.Recurrent(cells.gru, p, torch.zeros(width)), peer
    module, peer = (getattr(source, kind)(width, width) for source in (ours, torch.nn))
    module.load_state_dict(peer.state_dict())
    return module, peer


def output_rows(module, x):
    y = module(x)[0]
    return y.data if isinstance(y, PackedSequence) else y


def tiny_step(module, x):
    def step():
        module.zero_grad()
        output_rows(module, x).sum().backward()

    return step


@pytest.mark.parametrize("form", TINY)
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN", "Recurrent"])
def test_a_tiny_batch(race, threads, short_turns, kind, form):
    (module, peer), x = twins(kind, 16), TINY[form](16)
    group, case = "PyTorch modules on a tiny batch (none under 1x)", f"{kind} {form} {threads=}"
    with torch.no_grad():
        torch.testing.assert_close(output_rows(module, x), output_rows(peer, x))
        race(group, f"{case} forward", lambda: module(x), {"PyTorch": lambda: peer(x)})
    race(group, f"{case} training", tiny_step(module, x), {"PyTorch": tiny_step(peer, x)})
