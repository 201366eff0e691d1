"""`grad`, `value_and_grad` and `vjp`."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from tests.helpers import ragged


@dataclasses.dataclass(frozen=True)
class Line:
    slope: float
    offsets: list
    name: str = "line"


def test_a_gradient_mirrors_its_tree():
    def loss(p):
        return lt.sum(p["line"].slope * p["line"].offsets[0])

    gradient = lt.grad(loss)({"line": Line(2.0, [np.ones(3), np.ones(2, np.float32)])})["line"]
    assert (gradient.name, gradient.slope.item()) == ("line", 3)
    assert gradient.offsets[0].data.tolist() == [2, 2, 2]
    assert_allclose(gradient.offsets[1].data, np.zeros(2, np.float32), strict=True)


def test_argnums_and_aux():
    def function(a, b, c, scale=1):
        return a * b * c * scale, {"sum": a + b}

    (value, aux), gradients = lt.value_and_grad(function, (2, 0), True)(2.0, 3.0, 4.0, scale=2)
    assert [value.item(), aux["sum"].item(), *map(float, gradients)] == [48, 5, 12, 24]


def test_python_control_flow():
    def halve_until_small(x):
        while x > 1:
            x = x / 2
        return x

    assert lt.grad(halve_until_small)(5.0).item() == 1 / 8


def test_a_parameter_used_twice_gets_one_summed_gradient():
    w = lt.parameter(3.0)
    first, second = lt.grad(lambda p: p[0] * 2 + p[1] ** 2)([w, w])
    assert first is second
    assert first.item() == 8


def test_stop_gradient_and_second_derivatives():
    assert lt.grad(lambda x: lt.stop_gradient(x) * x)(3.0).item() == 3
    assert lt.grad(lambda x: x * float(lt.stop_gradient(x)))(3.0).item() == 3
    assert lt.grad(lt.grad(lambda x: x**3))(2.0).item() == 12


def test_rows_and_lod_come_off_and_on_differentiably(rng):
    x = ragged(rng, [2, 1], 2)
    gradient = lt.grad(lambda x: lt.sum(lt.LoDTensor(x.rows() * 2, [[0, 1, 3]])[1]))(x)
    assert gradient.lod[0] is x.lod[0]
    assert gradient.data.tolist() == [[0, 0], [2, 2], [2, 2]]


def test_a_pullback_can_be_called_again_and_takes_none():
    _, pullback = lt.vjp(lambda x: (x * 2, x * 3), np.ones(2))
    assert pullback((np.ones(2), None))[0].data.tolist() == [2, 2]
    assert pullback((np.ones(2), np.ones(2)))[0].data.tolist() == [5, 5]
    with pytest.raises(ValueError, match=r"shape \(3,\) for a result of shape \(2,\)"):
        pullback((np.ones(3), None))


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: lt.sum(x.data), np.ones(2), "cut it off"),
        (lambda x: lt.sum(np.asarray(x)), np.ones(2), "cut it off"),
        (lambda x: x * float(x), 1.0, "cut it off"),
        (lambda x: x, np.ones(2), "scalar"),
        (lambda x: lt.sum(x) * 1.0, np.arange(2), "floating-point"),
        (lambda x: lt.argmax(x) * 1.0, np.ones(2), "ReduceOp.*no gradient"),
        (lambda x: lt.sum(x.astype(int) * 1.0), np.ones(2), "CastOp.*no gradient"),
    ],
)
def test_what_cannot_be_differentiated_raises(function, argument, message):
    with pytest.raises(TypeError, match=message):
        lt.grad(function)(argument)


def test_a_second_derivative_through_a_loop_raises(rng):
    gru, x = lt.nn.GRU(2, 3, dtype=np.float64), ragged(rng, [3], 2)
    with pytest.raises(TypeError, match="no gradient"):
        lt.grad(lambda x: lt.sum(lt.grad(lambda x: lt.sum(gru(x)[0]))(x)))(x)


def test_a_pullback_takes_plain_rows_for_a_ragged_result():
    x = lt.LoDTensor.from_sequences([[1.0, 2.0], [3.0]])
    (d_x,) = lt.vjp(lambda x: x * x, x)[1](np.array([1.0, 10.0, 100.0]))
    assert [each.tolist() for each in d_x.to_sequences()] == [[2, 40], [600]]


def test_a_value_that_escaped_raises():
    escaped = []
    lt.grad(lambda x: escaped.append(x) or x)(1.0)
    with pytest.raises(RuntimeError, match="escaped"):
        escaped[0] + 1


class Wrapped(lt.nn.Module):
    """It reaches its layer through something that is no part of its tree."""

    def __init__(self, wrap):
        self.gru = lt.nn.GRU(2, 3, rng=0, dtype=float)
        self.run = wrap(self.gru)


@pytest.mark.parametrize("prepare", [lambda f: f, lt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("wrap", [lt.compile, lambda gru: gru.__call__], ids=["compile", "method"])
def test_a_parameter_reached_through_a_closure_has_its_gradient(wrap, prepare, rng):
    model, x = Wrapped(wrap), lt.LoDTensor.from_lengths(rng.normal(size=(5, 2)), [2, 3])
    model.run(x)
    expected = lt.grad(lambda gru: 2 * lt.sum(gru(x)[0]))(model.gru).weight_hh_l0
    both = prepare(lt.grad(lambda model, x: lt.sum(model.run(x)[0] + model.gru(x)[0])))
    assert np.allclose(both(model, x).gru.weight_hh_l0, expected)


def test_a_captured_parameter_in_a_cell_and_in_a_second_derivative():
    w, x = lt.parameter(2.0), lt.LoDTensor.from_sequences([[1.0, 1.0]])
    cell = lt.cell(lambda p, x, h: (h * w + x,) * 2)
    assert lt.grad(lambda _: lt.sum(cell(None, x, init=1.0)[1]))(w).item() == 5  # of w * w + w + 1
    assert lt.grad(lt.grad(lambda v: v * w * w * lt.stop_gradient(w)))(w).item() == 24


def test_a_compiled_gradient_restores_several_free_sizes():
    x = lt.LoDTensor.from_lengths(np.ones((3, 4)), [1, 2])
    gradient = lt.grad(lambda x: lt.sum(lt.reshape(lt.sequence_pad(x), (-1, 4)) * np.arange(4)))
    assert lt.compile(gradient)(x).data.tolist() == [[0, 1, 2, 3]] * 3


def test_activations_are_freed_without_the_garbage_collector():
    seen = []

    def loss(w):
        seen.append(weakref.ref(w.trace))
        return lt.sum(lt.tanh(w))

    gc.disable()
    try:
        lt.grad(loss)(lt.parameter(np.ones(3)))
        assert seen[0]() is None
    finally:
        gc.enable()
