"""Forward and backward: the gradients of all weights and of the input."""

import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import flops, training_peers, twins


def training_step(layer, x, loss=lt.sum, prepare=lambda function: function):
    gradient = prepare(lt.grad(lambda layer, x: loss(layer(x)[0]), (0, 1)))
    weights = [(each, each.data) for each in layer.parameters().values()]

    def step():
        for parameter, values in weights:  # as after an update, so that packing is paid for
            parameter.assign(values)
        return gradient(layer, x)

    return step


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("hidden", [32, 64, 128, 256])
def test_ragged(race, kind, hidden, threads):
    ours, theirs = twins(kind, hidden, hidden)
    x = sequences(ragged_lengths(64), hidden)
    step, peers = training_step(ours, x), training_peers(theirs, x)
    assert_allclose(step()[0].weight_hh_l0, peers["PyTorch, packed"]()[1], atol=1e-2, rtol=1e-3)
    group = f"Forward and backward, ragged 64 (mean 3x, none under 1.8x), {threads} thread(s)"
    race(group, f"{kind}, hidden {hidden}", step, peers, 3 * flops(ours, len(x.data)))


@pytest.mark.parametrize(
    "loss", [lt.sum, lambda y: lt.sum(lt.sequence_pool(y, "last"))], ids=["all", "last"]
)
def test_time_per_row_is_flat(race, loss):
    layer = lt.nn.LSTM(64, 64, rng=0)
    long, short = (training_step(layer, sequences([n] * 8, 64), loss) for n in (10_000, 100))
    peers = {"100 calls of 100 steps": lambda: [short() and None for _ in range(100)]}
    case = f"loss on {'every' if loss is lt.sum else 'the last'} step"
    race("Training on 8 sequences of 10,000 steps (flat: 1x)", case, long, peers)
