"""The CRF against a sum over all paths, and CTC against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lodtensor as lt
from tests.batches import assert_matches, batches, each_sequence, generators, lengths, lengths_of
from tests.helpers import check_gradient, ragged

of = lt.LoDTensor.from_sequences


def path_score(emissions, transitions, path):
    moves = sum(transitions[2 + a, b] for a, b in itertools.pairwise(path))
    ends = transitions[0, path[0]] + transitions[1, path[-1]]
    return ends + moves + sum(row[tag] for row, tag in zip(emissions, path, strict=True))


def all_paths(emissions, transitions):
    """Every path and its score, in the order in which ties are broken."""
    tags = range(transitions.shape[1])
    paths = [path[::-1] for path in itertools.product(tags, repeat=len(emissions))]
    return paths, [path_score(emissions, transitions, path) for path in paths]


@st.composite
def crf_problems(draw, scales=(1,), forbidden=(0, 0.3)):
    tags, rng, cuts = draw(st.sampled_from([1, 2, 3, 5])), draw(generators), draw(lengths())
    cuts[-1] = [min(length, 4) for length in cuts[-1]]
    emissions = draw(batches(row_shape=(tags,), cuts=cuts))
    transitions = rng.normal(size=(tags + 2, tags)) * draw(st.sampled_from(scales))
    transitions[rng.random(transitions.shape) < draw(st.sampled_from(forbidden))] = -np.inf
    if (scale := draw(st.sampled_from(scales))) != 1:
        emissions = emissions * scale
    return emissions, transitions, lt.LoDTensor(rng.integers(0, tags, sum(cuts[-1])), emissions.lod)


@given(crf_problems(scales=(1, 300, 5000)))
def test_crf_loss_and_gradients_match_a_sum_over_all_paths(problem):
    emissions, transitions, labels = problem
    d_emissions, d_transitions = [np.zeros((0, transitions.shape[1]))], np.zeros_like(transitions)

    def loss(rows, label):
        d_emissions.append(np.zeros((len(rows), transitions.shape[1])))
        if not rows:
            return 0
        if (own := path_score(rows, transitions, label)) == -np.inf:
            return np.inf
        paths, scores = all_paths(rows, transitions)
        total = np.logaddexp.reduce(scores)
        for path, weight in zip([label, *paths], [-1, *np.exp(scores - total)], strict=True):
            d_emissions[-1][range(len(path)), path] += weight
            sources = [0, *[2 + tag for tag in path[:-1]], 1]
            np.add.at(d_transitions, (sources, [*path, path[-1]]), weight)
        return total - own

    out, pullback = lt.vjp(lambda e, t: lt.crf_loss(e, t, labels), emissions, transitions)
    assert_matches(out, each_sequence(loss, emissions, labels), 1e-9)
    found = pullback(lt.LoDTensor(np.ones(len(out.data)), out.lod))
    assert_allclose(found[0].data, np.concatenate(d_emissions), atol=1e-9)
    assert_allclose(found[1].data, d_transitions, atol=1e-9)


@given(crf_problems(forbidden=(0,)))
def test_crf_gradient(problem):
    check_gradient(lambda e, t: lt.crf_loss(e, t, problem[2]), *problem[:2])


@given(crf_problems())
def test_crf_decode_finds_the_best_path_and_ties_go_low(problem):
    emissions = lt.LoDTensor(problem[0].data.round(), problem[0].lod)
    transitions = problem[1].round()
    transitions[:, 0], transitions[2, 0] = np.maximum(transitions[:, 0], -9), 0  # some path exists

    def best(rows):
        paths, scores = all_paths(rows, transitions) if rows else ([()], [0])
        return list(paths[np.argmax(scores)])

    assert_matches(lt.crf_decode(emissions, transitions), each_sequence(best, emissions))


def test_crf_in_float32_over_many_steps(rng):
    """With no transition scores, a CRF is a softmax at each step."""
    emissions = ragged(rng, [20_000], 19, dtype=np.float32) + 1000
    labels = lt.LoDTensor(rng.integers(0, 19, 20_000), emissions.lod)
    logs = torch.from_numpy(emissions.data).double().log_softmax(1).numpy()
    transitions = np.zeros((21, 19), np.float32)
    loss, gradient = lt.value_and_grad(lambda e: lt.sum(lt.crf_loss(e, transitions, labels)))(
        emissions
    )
    assert loss.dtype == gradient.dtype == np.float32
    assert_allclose(float(loss), -logs[range(20_000), labels.data].sum(), rtol=1e-6)
    assert_allclose(gradient.data, np.exp(logs) - np.eye(19)[labels.data], atol=1e-6)
    assert (lt.crf_decode(emissions, transitions).data == logs.argmax(1)).all()


def test_huge_scores_on_the_labelled_path_cost_nothing():
    scores, labels = of([np.float32([[0, 3e37], [1e30, 0]])]), of([[1, 0]])
    assert lt.crf_loss(scores, np.ones((4, 2), np.float32), labels).data.tolist() == [0]
    assert lt.ctc_loss(scores, of([[1]])).data.tolist() == [0]


def test_a_nan_stays_in_its_sequence():
    scores = of([[[0, 0], [np.nan, 0], [0, 0]], [[0.0, 0.0]]])
    crf = lt.crf_loss(scores, np.zeros((4, 2)), of([[1, 1, 1], [1]]))
    for loss in (crf, lt.ctc_loss(scores, of([[1], [1]]))):
        assert_allclose(loss.data, [np.nan, np.log(2)])


def torch_ctc(rows, label, blank):
    """One sequence's loss and gradient."""
    if not len(rows):
        return np.inf if len(label) else 0, np.zeros(0)
    logits = torch.tensor(np.array(rows), dtype=torch.float64, requires_grad=True)
    target = torch.tensor(np.array(label), dtype=torch.int64)[None]
    loss = torch.nn.functional.ctc_loss(
        logits.log_softmax(1)[:, None], target, [len(rows)], [len(label)], blank, "sum"
    )
    gradient = torch.autograd.grad(loss, logits)[0] if loss.isfinite() else torch.zeros_like(logits)
    return loss.item(), gradient.numpy().ravel()


@given(st.data(), batches(row_shape=(5,)) | batches(row_shape=(37,)), st.sampled_from([1, 1000]))
def test_ctc_matches_pytorch(data, logits, scale):
    cuts = lengths_of(logits)[:-1] + data.draw(lengths(1, len(logits.lengths())))
    labels = data.draw(batches(row_shape=(), dtype=np.int32, cuts=cuts))
    logits, gradients = logits if scale == 1 else logits * scale, [np.zeros(0)]

    def loss(rows, label):
        value, gradient = torch_ctc(rows, label, 4)
        gradients.append(gradient)
        return value

    out, pullback = lt.vjp(lambda x: lt.ctc_loss(x, labels, 4), logits)
    assert_matches(out, each_sequence(loss, logits, labels))
    (found,) = pullback(lt.LoDTensor(np.ones(len(out.data)), out.lod))
    assert_allclose(found.data.ravel(), np.concatenate(gradients), atol=1e-9)


def test_ctc_gradient(rng):
    labels = of([[1, 1, 2], [], [], [3]])
    check_gradient(lambda x: lt.ctc_loss(x, labels), ragged(rng, [9, 0, 2, 1], 4))


def test_ctc_in_float32_over_many_steps(rng):
    logits, label = ragged(rng, [10_000], 6, dtype=np.float32), rng.integers(1, 6, 100)
    loss, gradient = lt.value_and_grad(lambda x: lt.sum(lt.ctc_loss(x, of([label]))))(logits)
    expected = torch_ctc(logits.data, label, 0)
    assert_allclose(float(loss), expected[0], rtol=1e-6)
    assert_allclose(gradient.data.ravel(), expected[1], atol=1e-6)


@pytest.mark.parametrize(("label", "expected"), [([1], np.log(2)), ([2], np.inf)])
def test_ctc_with_masked_classes(label, expected):
    logits = of([[[0, 0, -np.inf], [0, -np.inf, -np.inf]]])
    loss, gradient = lt.value_and_grad(lambda x: lt.sum(lt.ctc_loss(x, of([label]))))(logits)
    assert_allclose(float(loss), expected)
    assert_allclose(gradient.data, [[0.5, -0.5, 0], [0, 0, 0]] if label == [1] else 0, atol=1e-12)
