"""The other built-in cells against their papers' equations in PyTorch, one sequence at a time."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import sigmoid, tanh
from torch.nn.functional import layer_norm

import lodtensor as lt
from lodtensor.compiler.attention import attention_lstm
from lodtensor.core import tree
from lodtensor.nn.feedback import gated_feedback_lstm
from lodtensor.nn.stack import regularised
from tests.helpers import assert_fused, check_gradient, ragged


def gates(w, x, h):
    return w["weight_ih"] @ x + w["bias_ih"] + w["weight_hh"] @ h + w["bias_hh"]


def normalised(w, side, value):
    z = w[f"weight_{side}"] @ value
    return layer_norm(z, z.shape, w[f"gain_{side}"], w[f"bias_{side}"])


def peephole(w, x, h, c):
    (i, f, g, o), (p_i, p_f, p_o) = gates(w, x, h).chunk(4), w["weight_ch"].chunk(3)
    c = sigmoid(f + p_f * c) * c + sigmoid(i + p_i * c) * tanh(g)
    return sigmoid(o + p_o * c) * tanh(c), c


def norm_lstm(w, x, h, c):
    i, f, g, o = (normalised(w, "ih", x) + normalised(w, "hh", h)).chunk(4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(layer_norm(c, c.shape, w["gain_c"], w["bias_c"])), c


def norm_gru(w, x, h):
    a, b = normalised(w, "ih", x).chunk(3), normalised(w, "hh", h).chunk(3)
    r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
    return ((1 - z) * tanh(a[2] + r * b[2]) + z * h,)


def reset_before(w, x, h):
    r, z, _ = sigmoid(gates(w, x, h)).chunk(3)
    return ((1 - z) * tanh(gates(w, x, r * h).chunk(3)[2]) + z * h,)


def unstabilised_slstm(w, x, h, c, n):
    i, f, z, o = gates(w, x, h).chunk(4)
    c, n = f.exp() * c + i.exp() * tanh(z), f.exp() * n + i.exp()
    return sigmoid(o) * c / n, c, n


def min_gru(w, x, h):
    z, candidate = (w["weight_ih"] @ x + w["bias_ih"]).chunk(2)
    return ((1 - sigmoid(z)) * h + sigmoid(z) * candidate,)


def ind_rnn(w, x, h):
    return ((w["weight_ih"] @ x + w["bias_ih"] + w["weight_hh"] * h).relu(),)


def expected_zoneout(w, x, h):
    return (0.25 * h + 0.75 * tanh(gates(w, x, h)),)


def randomised(layer, rng):
    layer.load_state_dict({k: rng.normal(size=v.shape) / 3 for k, v in layer.state_dict().items()})
    return layer


def assert_matches(layer, x, run_sequence):
    """Compare outputs, and the gradients of all weights and of x."""
    weights = {k: torch.tensor(v, requires_grad=True) for k, v in layer.state_dict().items()}
    rows = torch.tensor(x.data, requires_grad=True)
    pieces = rows.split(x.lengths().tolist())
    expected = torch.stack([y for piece in pieces for y in run_sequence(weights, piece)])
    assert_allclose(layer(x)[0].data, expected.detach(), atol=1e-11)
    (expected + 0.3).tanh().sum().backward()
    d_layer, d_x = lt.grad(lambda m, x: lt.sum(lt.tanh(m(x)[0] + 0.3)), (0, 1))(layer, x)
    assert_allclose(d_x.data, rows.grad, atol=1e-9)
    for name, gradient in d_layer.state_dict().items():
        assert_allclose(gradient, weights[name].grad, atol=1e-9)


@pytest.mark.parametrize("size", [7, 100])
@pytest.mark.parametrize(
    ("kind", "options", "step"),
    [
        (lt.nn.PeepholeLSTM, {}, peephole),
        (lt.nn.LayerNormLSTM, {}, norm_lstm),
        (lt.nn.LayerNormGRU, {}, norm_gru),
        (lt.nn.GRU, {"reset_after": False}, reset_before),
        (lt.nn.SLSTM, {}, unstabilised_slstm),
        (lt.nn.MinGRU, {}, min_gru),
        (lt.nn.IndRNN, {}, ind_rnn),
        (lt.nn.RNN, {"zoneout": 0.25}, expected_zoneout),
    ],
)
def test_layer(kind, options, step, size, rng):
    layer = randomised(kind(5, size, dtype=np.float64, **options), rng)

    def run_sequence(weights, rows):
        own = {name.removesuffix("_l0"): value for name, value in weights.items()}
        state = [torch.zeros(size, dtype=torch.float64)] * (step.__code__.co_argcount - 2)
        for x in rows:
            state = step(own, x, *state)
            yield state[0]

    x = ragged(rng, [4, 0, 6, 1], 5)
    assert_matches(layer, x, run_sequence)
    assert_fused(layer)
    assert_array_equal(
        kind.from_state_dict(layer.state_dict(), **options)(x)[0].data, layer(x)[0].data
    )


def test_slstm_stays_finite_where_its_gates_would_overflow(rng):
    layer = lt.nn.SLSTM(5, 7, rng=0)
    assert np.isfinite(layer(ragged(rng, [50], 5) * 1000)[0].data).all()


def test_gated_feedback(rng):
    layer, count, size = randomised(lt.nn.GatedFeedbackLSTM(5, 7, 3, dtype=np.float64), rng), 3, 7

    def run_sequence(weights, rows):
        h = c = [torch.zeros(size, dtype=torch.float64)] * count
        for x in rows:
            old, h, c = h, list(h), list(c)
            for j in range(count):
                w = {k.split(".")[2]: v for k, v in weights.items() if k.startswith(f"layers.{j}")}
                i, f, g, o, links = (w["weight_ih"] @ x + w["bias"]).split(size)
                links = sigmoid(links + w["weight_links"] @ torch.cat(old))
                blocks = w["weight_feedback"].chunk(count, dim=1)
                g = g + sum(links[k] * (blocks[k] @ old[k]) for k in range(count))
                u_i, u_f, u_o = (w["weight_hh"] @ old[j]).chunk(3)
                c[j] = sigmoid(f + u_f) * c[j] + sigmoid(i + u_i) * tanh(g)
                x = h[j] = sigmoid(o + u_o) * tanh(c[j])
            yield x

    x = ragged(rng, [4, 0, 3], 5)
    assert_matches(layer, x, run_sequence)
    assert_fused(gated_feedback_lstm, layer.layers, x, init=[[np.zeros(size)] * count] * 2)
    dense = rng.normal(size=(3, 2, 5))
    assert_array_equal(layer.step(dense[2], layer(dense[:2])[1])[0], layer(dense)[0][2])


@pytest.mark.parametrize("scale", [False, True])
def test_attention_lstm(scale, rng):
    layer = randomised(lt.nn.AttentionLSTM(5, 7, scale, dtype=np.float64), rng)
    if scale:
        layer.attention_scalar.assign([[1.5]])

    def run_sequence(w, rows):
        h = c = torch.zeros(7, dtype=torch.float64)
        for _ in rows:
            joined = torch.cat([rows, c.expand(len(rows), 7)], dim=1)
            scores = (joined @ w["attention_weight"] + w["attention_bias"]).relu()
            if scale:
                scores = (scores * w["attention_scalar"] + w["attention_scalar_bias"]).relu()
            attended = (scores.softmax(0) * rows).sum(0)
            f, i, o, g = (torch.cat([h, attended]) @ w["lstm_weight"] + w["lstm_bias"][0]).chunk(4)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            h = sigmoid(o) * tanh(c)
            yield h

    x = ragged(rng, [4, 0, 11, 1], 5)
    assert_matches(layer, x, run_sequence)
    p = {**vars(layer), "activations": ("sigmoid", "tanh", "tanh")}
    assert_fused(attention_lstm, p, x, init=(np.zeros(7),) * 2, context=x)
    check_gradient(lambda state: layer(x, state), tuple(rng.normal(size=(2, 1, 4, 7))))


def test_zoneout_keeps_old_values_or_takes_new_ones(rng):
    layer = lt.nn.RNN(5, 200, zoneout=0.25, dtype=np.float64, rng=0)
    plain, x = lt.nn.RNN.from_state_dict(layer.state_dict()), ragged(rng, [3], 5)
    y = layer(x, rng=rng)[0].data
    is_kept = y[1:] == y[:-1]
    assert_allclose(np.where(is_kept, 0, y[1:] - plain.step(x.data[1:], y[None, :-1])[0].data), 0)
    assert 0.15 < is_kept.mean() < 0.35
    assert (is_kept[0] != is_kept[1]).any()


def test_recurrent_dropout_keeps_one_mask_for_all_steps(rng):
    layer = lt.nn.IndRNN(1, 200, nonlinearity="identity", bias=False, recurrent_dropout=0.5)
    layer.load_state_dict({"weight_ih_l0": np.ones((200, 1)), "weight_hh_l0": np.full(200, 0.5)})
    for x in (lt.LoDTensor.from_lengths(np.ones((8, 1)), [4, 4]), np.ones((4, 2, 1))):
        last = layer(x, rng=rng)[1].data[0]
        assert set(last.ravel()) == {1, 4}
        assert (last[0] != last[1]).any()


def test_regularised_training_is_fused_and_differentiable(rng):
    layer = lt.nn.LSTM(5, 7, 2, dropout=0.3, recurrent_dropout=0.3, zoneout=0.3, dtype=np.float64)
    x = ragged(rng, [4, 2], 5)
    check_gradient(lambda layer, x: layer(x, rng=np.random.default_rng(0)), layer, x)
    p, init = layer.weights("_l0", rng), tree.flatten(layer.zeros())[0]
    assert_fused(regularised, p, x, init=init, context=np.ones((2, 7)))
