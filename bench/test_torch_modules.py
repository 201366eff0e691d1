"""The drop-in modules against torch.nn's, forward and backward on packed input."""

import pytest
import torch

from bench.inputs import ragged_lengths, sequences
from lodtensor.interop import torch as ours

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
