"""Optimizer steps on the GPU."""

import copy

import numpy as np
import pytest

import lodtensor as lt
from lodtensor import nn
from tests.helpers import assert_trees_close

WORDS = lt.LoDTensor.from_sequences([[1, 5, 1], [], [2, 0]])
TAGS = lt.LoDTensor.from_sequences([[1, 0, 1], [], [2, 2]])


class Tagger(nn.Module):
    def __init__(self, sparse=False):
        self.table = nn.Embedding(7, 3, sparse=sparse, rng=0)
        self.rnn, self.head = nn.RNN(3, 4, rng=1), nn.Linear(4, 3, rng=2)
        self.scale = lt.parameter(np.float32(1))

    def __call__(self, words):
        return self.head(self.rnn(self.table(words))[0]) * self.scale


gradient = lt.grad(lambda model, words, tags: lt.cross_entropy(model(words), tags))

OPTIMIZERS = {
    "SGD": lambda model: nn.SGD(model, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "Adam": lambda model: nn.Adam(model, 0.1, eps=1e-4, clip_norm=0.1),
    "AdamW": lambda model: nn.AdamW(model, nn.cosine_schedule(0.1, 4), eps=1e-4),
}


def train(optimizer, device, steps=2):
    for _ in range(steps):
        optimizer.step(gradient(optimizer.model, WORDS.to(device), TAGS.to(device)))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_match_the_cpu(name, sparse):
    ours, theirs = (OPTIMIZERS[name](Tagger(sparse).to(device)) for device in ("cuda", "cpu"))
    train(ours, "cuda")
    train(theirs, "cpu")
    assert {each.device for each in ours.model.parameters().values()} == {"cuda"}
    assert_trees_close(ours.model.state_dict(), theirs.model.state_dict(), 1e-4)
    assert_trees_close(ours.state_dict(), theirs.state_dict(), 1e-4)


def test_an_optimizer_moves_with_its_model_in_mid_training():
    theirs = OPTIMIZERS["Adam"](Tagger())
    train(theirs, "cpu", 1)
    ours = copy.deepcopy(theirs)
    ours.model.to("cuda")
    with pytest.raises(ValueError, match='optimizer\'s state is on "cpu", but the parameter'):
        train(ours, "cuda", 1)
    train(ours.to("cuda"), "cuda", 1)
    train(theirs, "cpu", 1)
    assert_trees_close(ours.to("cpu").model, theirs.model, 1e-4)


def test_a_step_reads_nothing_back_and_sends_only_numbers(simulated):
    model = Tagger().to("cuda")
    optimizer, gradients = nn.Adam(model), gradient(model, WORDS, TAGS.to("cuda"))
    simulated.reads.clear()
    simulated.writes.clear()
    optimizer.step(gradients)
    assert not simulated.reads
    assert set(simulated.writes) == {8}  # Adam's rates


def test_a_sparse_step_leaves_earlier_results_alone():
    table = nn.Embedding(7, 3, sparse=True, rng=0).to("cuda")
    view, before = table.weight[1:], table.state_dict()["weight"]
    nn.SGD(table, 1.0).step(lt.grad(lambda table: lt.sum(table(WORDS)))(table))
    assert np.array_equal(view.to("cpu"), before[1:])
    assert np.allclose(table.state_dict()["weight"][1], before[1] - 2)
