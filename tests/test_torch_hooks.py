"""The PyTorch modules under saved-tensor hooks and tracers."""

import tracemalloc

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu, saved_tensors_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lodtensor as lt
from lodtensor.interop import torch as ours

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be fused")


@lt.cell
def unfused(p, x, h):
    h = lt.tanh(x @ p["weight_ih_l0"].T + h[::-1][::-1] + h // 9 * 0)
    return h, h


class Peer(torch.nn.RNN):
    def forward(self, x):
        h, rows = torch.zeros(x.shape[1], self.hidden_size), []
        for step in x.clone():  # PyTorch does not guard views that start elsewhere
            rows.append(h := torch.tanh(step @ self.weight_ih_l0.T + h))
        return torch.stack(rows), h


def pair(kind, size=5):
    if kind == "unfused":
        peer = Peer(size, size, bias=False)
        return ours.Recurrent(unfused, peer.state_dict(), torch.zeros(size)), peer
    module, peer = (getattr(home, kind)(size, size, 2) for home in (ours, torch.nn))
    module.load_state_dict(peer.state_dict())
    return module, peer


def mutated(module, x):
    with allow_mutation_on_saved_tensors():
        x = x.clone()
        loss = module(x)[0].square().sum()
        x.mul_(5)
        with torch.no_grad():
            module.weight_ih_l0.mul_(3)
        loss.backward()


def offloaded(module, x):
    with save_on_cpu():
        loss = module(x)[0].square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def checkpointed(module, x):
    checkpoint(lambda x: module(x * 2)[0].square().sum(), x, use_reentrant=False).backward()


def negated(module, x):
    with saved_tensors_hooks(torch.neg, torch.neg):
        loss = module(x)[0].square().sum()
    loss.backward()


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "unfused"])
@pytest.mark.parametrize("train", [mutated, offloaded, checkpointed, negated])
def test_gradients_under_hooks_are_pytorchs(train, kind):
    x, found = torch.randn(4, 3, 5), []
    for module in pair(kind):
        train(module, own := x.clone().requires_grad_())
        found.append((own.grad, module.weight_ih_l0.grad))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_checkpoint_repeats_dropout_on_packed_sequences():
    module, x = ours.GRU(5, 7, 2, dropout=0.5), torch.randn(4, 3, 5, requires_grad=True)

    def loss(x):
        return module(pack_padded_sequence(x, [4, 2, 1]))[0].data.square().sum()

    found = []
    for run in (loss, lambda x: checkpoint(loss, x, use_reentrant=False)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(run(x), [x, *module.parameters()]))
    assert_close(*found)


@pytest.mark.parametrize("kind", ["LSTM", "unfused"])
def test_a_checkpoint_keeps_no_activations(kind):
    module, x = pair(kind, 32)[0], torch.randn(20, 24, 32)

    def loss(x):
        return module(x)[0].sum()

    def kept_by(run):
        run(x).backward()
        tracemalloc.start()
        result = run(x)
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(False, 0)])
        tracemalloc.stop()
        result.backward()
        return sum(each.size for each in arrays.traces)

    assert kept_by(lambda x: checkpoint(loss, x, use_reentrant=False)) < kept_by(loss) / 20


def fake(module, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        module(x)


def backward_alone(module, x):
    y = module(x.requires_grad_())[0]
    make_fx(lambda d: torch.autograd.grad(y, x, d))(torch.ones_like(y))


@pytest.mark.parametrize(
    "trace",
    [
        lambda m, x: make_fx(m)(x),
        lambda m, x: make_fx(m, pre_dispatch=True)(x),
        lambda m, x: make_fx(m, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
        lambda m, x: torch.export.export(m, (x,)),
        fake,
        backward_alone,
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_tracers_are_refused(trace):
    with pytest.raises(RuntimeError, match="cannot trace or export"):
        trace(ours.GRU(5, 7), torch.randn(4, 3, 5))
