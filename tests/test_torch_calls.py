"""What the PyTorch modules keep between calls is never stale, and loses no gradient."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close

import lodtensor as lt
from lodtensor.interop import torch as ours


@lt.cell
def decay(p, x, h):
    return (p * h + x,) * 2


def decayed(rate, x):
    rows = [x[0]]
    for row in x[1:]:
        rows.append(rate * rows[-1] + row)
    return torch.stack(rows)


def test_calls_follow_modes_shapes_options_and_frozen_weights():
    module, peer = ours.RNN(3, 3), torch.nn.RNN(3, 3)
    for turn in range(12):
        x = torch.randn(1 + turn % 3, 1 + turn % 4, 3)
        module.weight_hh_l0.data.normal_()
        peer.load_state_dict(module.state_dict())
        found = []
        for each in module, peer:
            each.zero_grad()
            each.batch_first = turn % 4 > 1
            each.bias_hh_l0.requires_grad_(turn % 2 == 0)
            with torch.no_grad():
                quick = each(x)
            each(x)[turn % 2].square().sum().backward()
            found.append((quick, [weight.grad for weight in each.parameters()]))
        assert_close(*found)


def test_a_captured_parameter_is_refused():
    gain = lt.parameter(np.ones(1, np.float32))
    cell = lt.cell(lambda p, x, h: (p * h + gain * x,) * 2)
    module = ours.Recurrent(cell, torch.ones(1), torch.zeros(1))
    with pytest.raises(TypeError, match="captures an lt.parameter.*Put its values in p"):
        module(torch.ones(3, 2, 1))


def test_a_captured_array_is_read_on_every_call():
    gain = np.ones(1, np.float32)
    cell = lt.cell(lambda p, x, h: (p * h * gain + x,) * 2)
    module, x = ours.Recurrent(cell, torch.ones(1), torch.zeros(1)), torch.randn(3, 2, 1)
    for gain[0] in 0.5, 0.5, 2.0:
        y, expected = module(x)[0], decayed(module.weight * gain.item(), x)
        assert_close(y, expected)
        assert_close(*(torch.autograd.grad(each.sum(), module.weight) for each in (y, expected)))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    others: list[torch.Tensor]


def test_tensors_in_any_tree_get_their_own_gradients():
    cell = lt.cell(lambda p, x, h: (p * h + x.first * x.others[0],) * 2)
    module = ours.Recurrent(cell, torch.full((1,), 0.5), torch.zeros(1))
    a, b = (torch.randn(3, 2, 1, requires_grad=True) for _ in range(2))
    y, expected = module(Pair(a, [b]))[0], decayed(0.5, a * b)
    assert_close(*(torch.autograd.grad(each.sum(), [a, b]) for each in (y, expected)))


class Halved(lt.Op):
    def infer(self, x):
        return x.spec

    def forward(self, x):
        return lt.LoDTensor(x.data / 2)


@pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")
def test_a_result_with_no_gradient_raises_only_in_backward():
    cell = lt.cell(lambda p, x, h: (Halved()(p * x), p * h + x))
    module, x = ours.Recurrent(cell, torch.ones(1), torch.zeros(1)), torch.randn(3, 2, 1)
    y, h = module(x)
    assert_close(y, x / 2)
    assert_close(h, decayed(module.weight, x)[-1])
    with pytest.raises(TypeError, match="Halved has no gradient"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_raise_also_where_no_gradient_is_recorded():
    module, x = ours.Recurrent(decay, torch.ones(1), torch.zeros(1)), torch.randn(3, 2, 1)
    with torch.no_grad():
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            module(forward_ad.make_dual(x, x))
        with pytest.raises(RuntimeError):
            torch.vmap(module)(x[None])


@pytest.mark.parametrize(
    ("sizes", "order"),
    [([], None), ([3, 0], None), ([1, 2], None), ([2**62] * 4 + [3], None), ([-1, 4], None)]
    + [([2, 1], order) for order in ([0, 0], [0, 2], [-1, 0], [0], [])],
)
def test_a_broken_packing_is_refused(sizes, order):
    indices = [each if each is None else torch.tensor(each).long() for each in (sizes, order)]
    packed = PackedSequence(torch.ones(3, 1), *indices, indices[1])
    with pytest.raises(ValueError, match="batch_sizes" if order is None else "sorted_indices"):
        ours.from_packed(packed)


def test_packings_agree_with_pytorch(rng):
    for count in range(1, 30):
        sequences = [torch.randn(n, 2) for n in rng.integers(1, 6, count)]
        found = ours.from_packed(pack_sequence(sequences, enforce_sorted=False)).to_sequences()
        assert_close(list(map(torch.from_numpy, found)), sequences)
