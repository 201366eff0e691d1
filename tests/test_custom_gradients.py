"""`custom_vjp` replaces a gradient in the same way eagerly, compiled and in a fused step."""

import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from tests.helpers import assert_fused, ragged


@functools.partial(lt.custom_vjp, nondiff_argnums=(2,))
def spike(v, threshold, slope=2.0):
    return (v > threshold).astype(v.dtype)


def spike_forward(v, threshold, slope):
    return spike(v, threshold), {"gap": v - threshold}


def spike_backward(slope, saved, d):
    d = d / (1 + slope * abs(saved["gap"])) ** 2
    return d, -d


spike.defvjp(spike_forward, spike_backward)


def torch_spike(v, threshold):
    smooth = (v - threshold) / (1 + 2 * abs(v - threshold))
    return (v > threshold).double() + smooth - smooth.detach()


def neuron(fire, p, x, v):
    v = 0.9 * v + x @ p["w"]
    fired = fire(v, p["threshold"])
    return fired, v * (1 - fired)


@pytest.mark.parametrize("transform", [lambda f: f, lt.compile])
def test_a_surrogate_gradient(transform):
    v, threshold = np.array([-1.0, 0.5, 2.0]), np.zeros(3)
    slopes = 1 / (1 + 3 * abs(v)) ** 2
    for function in (
        lt.grad(transform(lambda *xs: spike(*xs, slope=3.0).sum()), (0, 1)),
        transform(lt.grad(lambda *xs: spike(*xs, 3.0).sum(), (0, 1))),
    ):
        assert_allclose([d.data for d in function(v, threshold)], [slopes, -slopes])


@pytest.mark.parametrize("fuse", [True, False])
def test_a_spiking_neuron_matches_torch(fuse):
    rng = np.random.default_rng(0)
    p, x = {"w": rng.normal(size=(3, 5)), "threshold": rng.random(5)}, ragged(rng, [4, 0, 7], 3)
    cell = lt.cell(functools.partial(neuron, spike), fuse=fuse)
    loss, gradient = lt.value_and_grad(lambda p: cell(p, x, init=np.zeros(5))[0].sum())(p)
    theirs, total = {name: torch.tensor(w, requires_grad=True) for name, w in p.items()}, 0
    for sequence in x.to_sequences():
        v = 0
        for row in torch.tensor(sequence):
            fired, v = neuron(torch_spike, theirs, row, v)
            total = total + fired.sum()
    total.backward()
    assert_allclose(float(loss), total.item())
    for name in p:
        assert_allclose(gradient[name], theirs[name].grad)
    if fuse:
        assert_fused(cell, p, x, init=np.zeros(5))


def test_a_rule_reads_what_it_captured_on_every_call():
    limit = np.array([0.5])
    clipped = lt.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, d: (lt.minimum(d, limit),))
    gradient = lt.compile(lt.grad(lambda x: (clipped(x) * 3).sum()))
    for value in 0.5, 2.0:
        limit[0] = value
        assert gradient(np.ones(2)).data.tolist() == [value] * 2
    clipped.defvjp(lambda x: (x, None), lambda _, d: (None,))
    assert gradient(np.ones(2)).data.tolist() == [0, 0]


def test_a_captured_parameter_keeps_its_gradient():
    w = lt.parameter([2.0, 3.0])
    scaled = lt.custom_vjp(lambda x: x * w)
    scaled.defvjp(lambda x: (scaled(x), None), lambda _, d: (-d,))
    d_x, d_w = lt.grad(lambda x, w: scaled(x).sum(), (0, 1))(np.array([5.0, 7.0]), w)
    assert (d_x.data.tolist(), d_w.data.tolist()) == ([-1, -1], [5, 7])


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ((), "defvjp"),
        ((lambda x: x, lambda _, d: (d,)), "fwd must return"),
        ((lambda x: (x, None), lambda _, d: d), "tuple of 1"),
        ((lambda x: (x, None), lambda _, d: (d[:1],)), "has shape"),
    ],
)
def test_a_bad_rule_names_the_line(rules, message):
    function = lt.custom_vjp(lambda x: x)
    if rules:
        function.defvjp(*rules)
    with pytest.raises((TypeError, ValueError), match=f"test_custom_gradients.*{message}"):
        lt.grad(lambda x: function(x).sum())(np.ones(3))
