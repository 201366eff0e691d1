"""Recurrences with matrix states and with a few numbers, against JAX."""

import functools
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.core import tree
from tests import recurrences
from tests.helpers import assert_fused, ragged

MAKERS = {
    **{m.__name__: functools.partial(m, heads=3, size=24) for m in recurrences.WITH_HEADS},
    **{m.__name__: m for m in (recurrences.liquid, *recurrences.SERIES)},
    "wide hmm": functools.partial(recurrences.hmm, size=19),
    "wide delta rule": functools.partial(recurrences.gated_delta_net, heads=2, size=128),
}
LENGTHS = [5, 0, 70, 1, 9, 33, 2, 2, 17, 4, 6]


def cell_of(model):
    return lt.cell(functools.partial(model.step, lt))


@pytest.mark.parametrize("name", MAKERS)
def test_values_and_gradients_are_those_of_jax(name):
    model = MAKERS[name](rng := np.random.default_rng(0))
    x, cell = ragged(rng, LENGTHS, *model.width), cell_of(model)
    dense, mask = recurrences.padded([each.data for each in x])

    def loss(p, x):
        y, state = cell(p, x, init=model.init)
        return lt.sum(lt.tanh(y)) + sum(lt.sum(lt.tanh(each)) for each in tree.flatten(state)[0])

    def loss_in_jax(p, x):
        y, state = recurrences.in_jax(model)(p, x, mask)
        real = y.swapaxes(0, 1)[mask.T]
        return sum(jax.numpy.tanh(each).sum() for each in [real, *jax.tree.leaves(state)]), real

    with jax.enable_x64():
        both = jax.jit(jax.grad(loss_in_jax, (0, 1), has_aux=True))
        (d_p, d_x), y = jax.device_get(both(model.weights, dense))
    assert_fused(cell, model.weights, x, init=model.init)
    assert_allclose(cell(model.weights, x, init=model.init)[0].data, y, rtol=1e-8, atol=1e-9)
    own_p, own_x = lt.grad(loss, (0, 1))(model.weights, x)
    assert_allclose(own_x.data, d_x.swapaxes(0, 1)[mask.T], rtol=1e-7, atol=1e-8)
    for key, expected in d_p.items():
        assert_allclose(own_p[key].data, expected, rtol=1e-7, atol=1e-8)


@pytest.mark.parametrize("name", ["gated_delta_net", "kalman", "holt_winters"])
def test_a_sequence_has_the_same_bits_alone_in_chunks_and_in_a_batch(name):
    model = MAKERS[name](rng := np.random.default_rng(0))
    x, cell = ragged(rng, LENGTHS, *model.width), cell_of(model)
    first, rest = (lt.LoDTensor.from_sequences([each]) for each in np.split(x[2].data, [23]))
    start, state = cell(model.weights, first, init=model.init)
    chunks = np.concatenate([start.data, cell(model.weights, rest, state)[0].data])
    assert_array_equal(cell(model.weights, x, init=model.init)[0][2].data, chunks)


def test_training_keeps_no_matrix_for_every_step():
    model = MAKERS["wide delta rule"](rng := np.random.default_rng(0))
    x, cell = ragged(rng, [700, 300], *model.width), cell_of(model)
    gradient = lt.grad(lambda p, x: lt.sum(cell(p, x, init=model.init)[0]))
    gradient(model.weights, ragged(rng, [2], *model.width))
    tracemalloc.start()
    gradient(model.weights, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * model.init.nbytes / 2
