"""Mamba, Mamba-2 and the gated delta rule match `transformers`, and stream bit for bit."""

import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.interop.torch import selective_scan_fn
from tests import mixers
from tests.helpers import ragged

BLOCKS = {
    "Mamba": functools.partial(mixers.pair, mixers.mamba, 12, state_size=5, use_bias=True),
    "Mamba2": functools.partial(
        mixers.pair,
        mixers.mamba2,
        12,
        4,
        2,
        state_size=5,
        chunk_size=4,
        time_step_limit=(0.005, 0.05),
    ),
    "GatedDeltaNet": functools.partial(
        mixers.pair, mixers.gated_delta_net, 12, (2, 5), (6, 4), num_k_heads=2
    ),
}
LENGTHS = [7, 0, 2, 11]


@pytest.fixture(params=BLOCKS, scope="module")
def blocks(request):
    return BLOCKS[request.param]()


@pytest.fixture
def x():
    return ragged(np.random.default_rng(0), LENGTHS, 12, dtype=np.float32)


def test_values_and_gradients_match_transformers(blocks, x):
    mixer, block = blocks
    wanted = torch.cat(
        [mixer(torch.tensor(each)[None])[0] for each in x.to_sequences() if len(each)]
    )
    wanted.square().sum().backward()
    assert_allclose(block(x)[0].data, wanted.detach(), atol=3e-6, rtol=1e-4)
    gradients = lt.grad(lambda block: (block(x)[0] ** 2).sum())(block).state_dict()
    for name, weight in mixer.named_parameters():
        assert_allclose(gradients[name], weight.grad, atol=1e-4 * weight.grad.abs().max().item())


def test_the_same_bits_whole_in_chunks_and_step_by_step(blocks, x):
    block, sequences = blocks[1], x.to_sequences()
    y, last = block(x)
    first, state = block(lt.LoDTensor.from_sequences([each[:2] for each in sequences]))
    second, state = block(lt.LoDTensor.from_sequences([each[2:] for each in sequences]), state)
    assert_array_equal(lt.sequence_concat([first, second]).data, y.data)
    for found, wanted in zip(state, last, strict=True):
        assert_array_equal(found, wanted)
    state = None
    for row, wanted in zip(sequences[0], y[0].data, strict=True):
        found, state = block.step(row[None], state)
        assert_array_equal(found[0], wanted)
    assert_array_equal(block(sequences[0][None])[0][0], y[0])


def test_a_block_is_one_native_call(blocks, x):
    assert "in Python" not in lt.compile(lambda block, x: block(x)).explain(blocks[1], x)


def test_empty_lists_are_ordinary_input(blocks):
    y, state = blocks[1](lt.LoDTensor.from_sequences([[], []]))
    assert y.shape == (2, None, 12)
    assert not state.memory.any()


def test_a_block_steps_inside_a_cell(x):
    block = lt.nn.Mamba(12, 4, rng=0)
    y, state = block(x)
    found, _ = lt.cell(lt.nn.Mamba.step)(block, x, lt.tree_map(lt.zeros_like, state))
    assert_allclose(found.data, y.data, atol=1e-6)


def test_key_heads_are_as_wide_as_value_heads_unless_told():
    _, block = mixers.pair(mixers.gated_delta_net, 8, (2, 4), (4, 4))
    assert block.memory_shape == (2, 2, 4, 4)


def test_mistakes_say_what_was_expected(x):
    block = lt.nn.Mamba(12)
    with pytest.raises(ValueError, match="lacks 'norm.weight'"):
        lt.nn.Mamba2.from_state_dict(block.state_dict())
    with pytest.raises(ValueError, match="head_dim is 64, but must divide"):
        lt.nn.Mamba2(12)
    with pytest.raises(ValueError, match=r"must be \(B, 12\)"):
        block.step(x)
    with pytest.raises(ValueError, match=r"of shapes \[\(4, 3, 24\), \(4, 16, 24\)\]"):
        block(x, np.zeros((4, 16, 24)))


def plain_scan(u, delta, a, b, c, d, z, bias):
    def at(x, t):
        if x.dim() == 2:
            return x
        x = x if x.dim() == 4 else x[:, None]
        return x[..., t].repeat_interleave(len(a) // x.shape[1], 1)

    dt, h, ys = torch.nn.functional.softplus(delta + bias[:, None]), 0, []
    for t in range(u.shape[-1]):
        h = torch.exp(dt[..., t, None] * a) * h + (dt * u)[..., t, None] * at(b, t)
        ys.append((h * at(c, t)).sum(-1))
    return (torch.stack(ys, -1) + u * d[:, None]) * torch.nn.functional.silu(z), h


@pytest.mark.parametrize(("b", "c"), [((2, 4, 5), (2, 4, 5)), ((2, 3, 4, 5), (6, 4))])
def test_selective_scan_trains_under_torch(b, c):
    torch.manual_seed(0)
    shapes = (2, 6, 5), (2, 6, 5), (6, 4), b, c, (6,), (2, 6, 5), (6,)
    inputs = [(torch.randn(each, dtype=torch.float64) / 2).requires_grad_() for each in shapes]
    found = selective_scan_fn(*inputs, delta_softplus=True, return_last_state=True)
    wanted = plain_scan(*inputs)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *[torch.autograd.grad(y.square().sum() + h.sum(), inputs) for y, h in (found, wanted)]
    )
    with pytest.raises(ValueError, match="Channels come before time"):
        selective_scan_fn(inputs[0], inputs[1].mT, *inputs[2:])
