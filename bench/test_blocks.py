"""The blocks against the mixers of `transformers`, which pad the batch whole or in buckets."""

import functools

import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import batchings
from tests import mixers

WIDTH, BATCH = 128, 32
BLOCKS = {
    "Mamba": lambda: mixers.pair(mixers.mamba, WIDTH, state_size=16),
    # Its default chunk of 256 steps would be mostly padding.
    "Mamba2": lambda: mixers.pair(mixers.mamba2, WIDTH, 64, 1, state_size=64, chunk_size=16),
    "GatedDeltaNet": lambda: mixers.pair(mixers.gated_delta_net, WIDTH, (4, 32), (4, 32)),
}


def padded(x):
    """By name, a list of (batch-major input, mask)."""
    return {
        name: [
            (
                torch.tensor(rows).transpose(0, 1).contiguous(),
                torch.arange(len(rows)) < torch.tensor(lengths)[:, None],
            )
            for rows, lengths in parts
        ]
        for name, parts in batchings(x).items()
    }


@torch.inference_mode()
def their_forward(mixer, parts):
    return [mixer(rows) for rows, _ in parts]


def their_training(mixer, parts):
    loss = sum((mixer(rows) * mask[..., None]).square().sum() for rows, mask in parts)
    return torch.autograd.grad(loss, list(mixer.parameters()))


@pytest.mark.usefixtures("short_turns")
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_on_a_ragged_batch(name, threads, race):
    (mixer, block), x = BLOCKS[name](), sequences(ragged_lengths(BATCH), WIDTH)
    inputs = padded(x)
    wanted = their_forward(mixer, inputs["padded"])[0][inputs["padded"][0][1]]
    assert_allclose(block(x)[0].data, wanted, atol=1e-4 * wanted.abs().max().item())
    gradient = lt.compile(lt.grad(lambda block, x: (block(x)[0] ** 2).sum()))
    for kind, ours, theirs in (
        ("forward", lambda: block(x), their_forward),
        ("training", lambda: gradient(block, x), their_training),
    ):
        peers = {
            f"transformers, {how}": functools.partial(theirs, mixer, parts)
            for how, parts in inputs.items()
        }
        race(f"Blocks, {kind} (4x)", f"{name}, {threads} threads", ours, peers)
