"""LSTM and GRU on a GPU against cuDNN, on packed and on padded input.

Ours is in full float32. cuDNN races in that too, and with TF32, which is PyTorch's default.
"""

import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import flops, twins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZES = [(64, 32), (64, 512), (128, 64), (256, 32), (256, 512), (512, 32), (512, 256), (1024, 16)]


def waiting(function):
    """Both libraries return before the GPU has finished."""

    def run():
        result = function()
        torch.cuda.synchronize()
        return result

    return run


@pytest.fixture(params=SIZES, ids=lambda size: "hidden {}, batch {}".format(*size))
def contest(request, kind):
    """Our layer and input, and cuDNN's layer with its inputs by name."""
    hidden, batch = request.param
    ours, theirs = twins(kind, hidden, hidden)
    x = sequences(ragged_lengths(batch), hidden).to("cuda")
    packed = x.to_packed()
    padded = torch.nn.utils.rnn.pad_packed_sequence(packed)[0]
    inputs = {"cuDNN, packed": packed, "cuDNN, padded": padded}
    return f"{kind}, hidden {hidden}, batch {batch}", ours.to("cuda"), x, theirs.cuda(), inputs


@pytest.fixture
def races(race, short_turns, monkeypatch):
    """Like `race`, once for each of cuDNN's precisions. Until then, it computes in float32."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def run(work, case, *contenders):
        for name, allows_tf32 in (("float32", False), ("TF32", True)):
            monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allows_tf32)
            group = f"{work} on {torch.cuda.get_device_name()}, against cuDNN in {name}"
            race(group, f"{case}, {name}", *contenders)

    return run


def rows(value):
    return value.data if isinstance(value, torch.nn.utils.rnn.PackedSequence) else value


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_forward(races, contest):
    case, ours, x, theirs, inputs = contest
    peers = {name: waiting(lambda each=each: theirs(each)[0]) for name, each in inputs.items()}
    with torch.no_grad():
        expected = lt.LoDTensor.from_packed(peers["cuDNN, packed"]())
        assert_allclose(ours(x)[0].to("cpu").data, expected.to("cpu").data, atol=1e-4)
        races("Forward", case, waiting(lambda: ours(x)), peers, flops(ours, len(x.data)))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_forward_and_backward(races, contest, how):
    case, ours, x, theirs, inputs = contest
    gradient = lt.grad(lambda layer, x: lt.sum(layer(x)[0]), (0, 1))
    gradient = lt.compile(gradient) if how == "compiled" else gradient
    weights = [(each, each.data) for each in ours.parameters().values()]

    def step():
        for parameter, values in weights:  # as after an update, so that packing is paid for
            parameter.assign(values)
        return gradient(ours, x)

    def peer(each):
        wanted = [*theirs.parameters(), rows(each).requires_grad_()]
        return waiting(lambda: torch.autograd.grad(rows(theirs.train()(each)[0]).sum(), wanted))

    peers = {name: peer(each) for name, each in inputs.items()}
    expected = peers["cuDNN, packed"]()[1].cpu()
    assert_allclose(step()[0].weight_hh_l0.to("cpu"), expected, atol=1e-2, rtol=1e-3)
    races(f"Forward and backward, {how},", case, waiting(step), peers, 3 * flops(ours, len(x.data)))
