"""Convolution along ragged sequences, forward and training."""

import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import batchings

CASES = {
    "64 to 64, kernel 3": (64, 64, 3, {}),
    "100 to 150, kernel 5": (100, 150, 5, {}),
    "256 to 256, kernel 3, dilation 2": (256, 256, 3, {"dilation": 2}),
    "80 to 128, kernel 3, stride 2": (80, 128, 3, {"stride": 2}),
    "128 to 128, kernel 3, 4 groups": (128, 128, 3, {"groups": 4}),
    "256 depthwise, kernel 7": (256, 256, 7, {"groups": 256}),
}


def peer_inputs(x):
    """By name, the (batch, channels, time) inputs of as many calls as it takes."""
    ways = {name: [a.transpose(1, 2, 0) for a, _ in each] for name, each in batchings(x).items()}
    ways["singly"] = [each.T[None] for each in x.to_sequences()]
    return {name: [torch.tensor(a.copy()) for a in parts] for name, parts in ways.items()}


@pytest.mark.parametrize("case", CASES)
def test_ragged(race, short_turns, case, threads):
    width, filters, size, options = CASES[case]
    padding = size // 2 * options.get("dilation", 1)
    theirs = torch.nn.Conv1d(width, filters, size, padding=padding, **options)
    ours = lt.nn.Conv1d(width, filters, size, **options)
    ours.load_state_dict(theirs.state_dict())
    x = sequences(ragged_lengths(64), width)
    inputs, y = peer_inputs(x), ours(x)
    assert_allclose(y[3].data, theirs(inputs["singly"][3])[0].T.detach(), atol=1e-4)
    flops = 2 * len(y.data) * theirs.weight.numel()
    group = f"Ragged convolution (mean 2x, none under 1.5x), {threads} thread(s)"

    def peers(call):
        return {f"PyTorch, {name}": lambda xs=xs: call(xs) for name, xs in inputs.items()}

    forward = torch.inference_mode()(lambda xs: list(map(theirs, xs)))
    race(group, f"{case}, forward", lambda: ours(x), peers(forward), flops)

    gradient = lt.grad(lambda layer, x: lt.sum(layer(x)), (0, 1))
    weights = [(each, each.data) for each in ours.parameters().values()]

    def step():
        for parameter, values in weights:  # as after an update, so that packing is paid for
            parameter.assign(values)
        return gradient(ours, x)

    def their_step(xs):
        loss = sum(theirs(each.requires_grad_()).sum() for each in xs)
        return torch.autograd.grad(loss, [*theirs.parameters(), *xs])

    race(group, f"{case}, training", step, peers(their_step), 3 * flops)
