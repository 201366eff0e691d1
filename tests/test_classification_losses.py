"""The options of the cross-entropies, against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional

import lodtensor as lt
from tests.helpers import plans, ragged

WEIGHT = np.array([0.5, 2.0, 0.0, 1.0, 3.0])


def assert_like_torch(ours, theirs, logits, targets, **options):
    rows = torch.tensor(logits.data, requires_grad=True)
    given = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    expected = theirs(rows, torch.tensor(targets), **given)
    expected.sum().backward()
    assert_allclose(ours(logits, targets, **options).data, expected.detach(), atol=1e-12)
    gradient = lt.grad(lambda logits: lt.sum(ours(logits, targets, **options)))(logits)
    assert_allclose(gradient.data, rows.grad, atol=1e-12)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {"ignore_index": -100},
        {"weight": WEIGHT},
        {"label_smoothing": 0.2},
        {"ignore_index": 3, "weight": WEIGHT, "label_smoothing": 0.1},
    ],
)
def test_labels(rng, reduction, options):
    logits, labels = ragged(rng, [4, 0, 7], 5), rng.integers(5, size=11)
    labels[::4] = options.get("ignore_index", 0)
    losses = lt.cross_entropy, functional.cross_entropy
    assert_like_torch(*losses, logits, labels, reduction=reduction, **options)


@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "label_smoothing": 0.1}])
def test_soft_targets(rng, options):
    logits, targets = ragged(rng, [4, 0, 7], 5), rng.dirichlet(np.ones(5), 11)
    assert_like_torch(lt.cross_entropy, functional.cross_entropy, logits, targets, **options)


def test_rows_that_are_all_ignored_pass_no_gradient(rng):
    losses = lt.cross_entropy, functional.cross_entropy
    assert_like_torch(*losses, ragged(rng, [2], 5), np.array([-1, -1]), ignore_index=-1)


def test_a_forbidden_class_with_no_share_costs_nothing():
    assert float(lt.cross_entropy([[0.0, -np.inf]], [[1.0, 0.0]])) == 0


@pytest.mark.parametrize("options", [{}, {"weight": WEIGHT, "pos_weight": WEIGHT[::-1].copy()}])
def test_binary(rng, options):
    logits, targets = ragged(rng, [4, 0, 7], 5), rng.random((11, 5)).round(1)
    logits.data[0] = 0, 800, -800, 30, -30
    losses = lt.binary_cross_entropy, functional.binary_cross_entropy_with_logits
    assert_like_torch(*losses, logits, targets, **options)


def test_they_run_natively(rng):
    def loss(x, labels):
        options = {"ignore_index": -1, "weight": WEIGHT, "label_smoothing": 0.1}
        return lt.cross_entropy(x, labels, **options) + lt.binary_cross_entropy(x, x > 0)

    assert len(plans(loss, ragged(rng, [2, 1], 5), np.array([4, -1, 0]))) == 1


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, -100], {}, "label -100 is out of range .* ignore_index"),
        ([0, 7], {"ignore_index": -100}, "label 7 is out of range"),
        ([0, 1], {"weight": [1.0, 2.0]}, "one number for each class"),
        ([0, 1], {"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        (np.eye(5)[:2], {"ignore_index": 0}, "needs integer labels"),
        (np.ones((2, 1)), {}, "targets have"),
    ],
)
def test_bad_input_is_named(labels, options, message):
    with pytest.raises(ValueError, match=message):
        lt.cross_entropy(np.zeros((2, 5)), labels, **options)
