"""Optimizers against PyTorch's, and the small layers they train."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from tests.helpers import assert_trees_close


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
@pytest.mark.parametrize("clip_norm", [None, 2.0])
def test_steps_match_pytorch(name, options, clip_norm, rng):
    shapes = [(70, 67), (3,), ()]
    ours = [lt.parameter(rng.normal(size=shape)) for shape in shapes]
    theirs = [torch.tensor(w.data, requires_grad=True) for w in ours]
    optimizer = getattr(lt.nn, name)(ours, lambda t: 0.1 / (1 + t), clip_norm=clip_norm, **options)
    peer = getattr(torch.optim, name)(theirs, lr=0.1, **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(peer, lambda t: 1 / (1 + t))
    for _ in range(5):
        gradients = [rng.normal(size=shape[::-1]).T for shape in shapes]
        optimizer.step(gradients)
        for weight, gradient in zip(theirs, gradients, strict=True):
            weight.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(theirs, clip_norm or np.inf)
        peer.step()
        schedule.step()
    assert_trees_close(ours, [w.detach() for w in theirs], 1e-12)


class Model(lt.nn.Module):
    def __init__(self, sparse=False):
        self.embedding = lt.nn.Embedding(10, 4, padding_idx=0, sparse=sparse, rng=0)
        self.norm = lt.nn.LayerNorm(4)
        self.heads = [lt.nn.Linear(4, 10, bias=False, rng=0), lt.nn.Linear(4, 10, rng=1)]
        self.heads[1].weight = self.heads[0].weight

    def loss(self, words):
        x = self.norm(self.embedding(words) + self.embedding(words))
        return lt.cross_entropy(self.heads[0](x) + self.heads[1](x), words)


WORDS = lt.LoDTensor.from_sequences([[1, 0, 1], [7]])


def test_tied_parameters_get_one_update_and_frozen_ones_none():
    model = Model()
    before, gradient = model.state_dict(), lt.grad(Model.loss)(model, WORDS)
    lt.nn.SGD(model, 0.5, frozen=[model.embedding, model.norm.bias]).step(gradient)
    after = model.state_dict()
    expected = before["heads.0.weight"] - 0.5 * gradient.heads[0].weight.data
    assert_array_equal(after["heads.1.weight"], expected)
    unchanged = [name for name in before if np.array_equal(before[name], after[name])]
    assert unchanged == ["embedding.weight", "norm.bias"]


@pytest.mark.parametrize("kind", [lt.nn.SGD, lt.nn.Adam])
def test_a_sparse_step_touches_only_its_rows_in_place(kind):
    models = Model(sparse=True), Model(sparse=False)
    address = models[0].embedding.weight.data.ctypes.data
    for model in models:
        optimizer = kind(model, 0.1, clip_norm=0.5)
        for _ in range(3):
            optimizer.step(lt.grad(Model.loss)(model, WORDS))
    assert_trees_close(*models, 1e-5)
    assert models[0].embedding.weight.data.ctypes.data == address
    assert lt.grad(Model.loss)(models[0], WORDS).embedding.weight.values.shape[0] <= 8


def test_a_sparse_step_leaves_earlier_results_alone():
    model = Model(sparse=True)
    view = model.embedding.weight[1:]
    before = view.data.copy()
    lt.nn.SGD(model, 1.0).step(lt.grad(Model.loss)(model, WORDS))
    assert_array_equal(view, before)
    assert not np.array_equal(model.embedding.weight[1:], before)


def test_training_resumes_exactly():
    def train(model, optimizer):
        for _ in range(2):
            optimizer.step(lt.grad(Model.loss)(model, WORDS))
        return model

    model, other = Model(), Model()
    optimizer = lt.nn.Adam(model, lt.nn.cosine_schedule(0.1, 10, warmup=3))
    resumed = lt.nn.Adam(other, optimizer.lr)
    train(model, optimizer)
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    pickled = pickle.loads(pickle.dumps((model, optimizer)))
    assert_trees_close(train(other, resumed), train(model, optimizer), 0)
    assert_trees_close(train(*pickled), model, 0)


def test_cosine_schedule():
    assert_allclose([*map(lt.nn.cosine_schedule(2, 4, warmup=2), range(6))], [1, 2, 2, 1, 0, 0])


def test_a_bad_gradient_changes_nothing():
    weights = {"a": lt.parameter(np.ones(2)), "b": lt.parameter(np.ones(3))}
    optimizer = lt.nn.Adam(weights)
    for gradient in ({"a": np.ones(2), "b": np.ones(2)}, {"a": np.ones(2)}, weights):
        with pytest.raises(ValueError, match="gradient"):
            optimizer.step(gradient)
    assert (weights["a"].data.tolist(), optimizer.steps) == ([1, 1], 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lt.nn.Adam({"w": np.ones(2)}), "w is a plain array"),
        (lambda: lt.nn.Adam(Model(), frozen=Model().norm), "frozen"),
        (lambda: lt.nn.Adam(Model(), frozen=["norm"]), "frozen"),
        (lambda: lt.nn.SGD(Model(), lr=-1), "lr must be"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_parameters_tied_afterwards_get_one_update():
    p = {"a": lt.parameter(1.0), "b": lt.parameter(1.0)}
    optimizer = lt.nn.SGD(p, 0.1)
    p["b"] = p["a"]
    optimizer.step(lt.grad(lambda p: p["a"] + p["b"])(p))
    assert p["a"].item() == pytest.approx(0.8)


def test_half_precision_weights_are_refused():
    with pytest.raises(TypeError, match="w is float16, but an optimizer needs float32"):
        lt.nn.SGD({"w": lt.parameter(np.ones(2, np.float16))})
