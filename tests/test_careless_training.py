"""Things that users do to weights and optimizers, which must work or raise."""

import operator

import numpy as np
import pytest

import lodtensor as lt


def by_method(model):
    return model.parameters().values()


def by_class(model):
    return [each for each in vars(model).values() if isinstance(each, lt.Parameter)]


@pytest.mark.parametrize("weights", [by_method, by_class])
@pytest.mark.parametrize("inner", [lambda f: f, lt.compile])
@pytest.mark.parametrize("outer", [lambda f: f, lt.compile])
def test_a_penalty_finds_the_parameters_in_a_transformed_function(weights, inner, outer):
    model = lt.nn.Module()
    model.w, model.mask = lt.parameter([1.0, 2.0]), np.array([5.0, 7.0])

    def loss(model):
        return lt.sum(model.mask) + sum(lt.sum(w**2) for w in weights(model))

    value, gradient = outer(lt.value_and_grad(inner(loss)))(model)
    assert float(value) == float(inner(loss)(model)) == 17
    assert gradient.w.data.tolist() == [2, 4]


def test_a_parameter_that_is_only_a_key_raises():
    model = {"w": lt.parameter([1.0]), "scales": {lt.parameter([2.0]): 0.5}}
    with pytest.raises(TypeError, match="scales has a parameter in a key"):
        lt.nn.SGD(model)
    lt.nn.SGD(model | {"scales": {model["w"]: 0.5}})


def test_a_trace_watches_the_objects_that_are_keys():
    class Key:
        pass

    key = Key()
    scaled = lt.compile(lambda table: sum(x * each.scale for each, x in table.items()))
    for key.scale in 2.0, 3.0:
        assert scaled({key: np.ones(1)}).data == key.scale


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("size", [2, 100_000])
def test_overwriting_an_argument_in_a_compiled_function_raises(restores, size):
    buffer = np.ones(size)

    def overwrite(x):
        before = lt.exp(x)
        buffer[:] = 0
        after = lt.tanh(x) if restores else before
        buffer[:] = restores
        return before + after

    with pytest.raises(RuntimeError, match="overwritten"):
        lt.compile(overwrite)(buffer)


def test_a_compiled_function_assigns_only_to_parameters_of_its_own():
    def assigning(w, x):
        w.assign(np.array([5.0]))
        return w * x

    w = lt.parameter([1.0])
    with pytest.raises(RuntimeError, match="cannot assign"):
        lt.compile(lambda x: w * x + assigning(w, x))(np.ones(1))
    assert w.data == 1
    assert lt.compile(lambda x: assigning(lt.parameter([1.0]), x))(np.ones(1)).data == 5


def test_freezing_and_thawing_between_steps():
    a, b = model = [lt.parameter([0.0]), lt.parameter([0.0])]
    optimizer = lt.nn.SGD(model, 1.0, frozen=a)
    at_first = optimizer.frozen
    for frozen, expected in [(a, [0, 1]), ((), [1, 2]), ([b], [2, 2]), (at_first, [2, 3])]:
        optimizer.frozen = frozen
        optimizer.step([-np.ones(1)] * 2)
        assert [float(a.data[0]), float(b.data[0])] == expected
    with pytest.raises(ValueError, match="frozen must hold"):
        optimizer.frozen = ["typo"]


@pytest.mark.parametrize(("name", "value"), [("lr", -1.0), ("lr", np.nan), ("momentum", 0.9)])
def test_a_setting_that_a_step_cannot_honour_raises(name, value):
    optimizer = lt.nn.SGD(lt.parameter([1.0]))
    setattr(optimizer, name, value)
    with pytest.raises(ValueError, match=name):
        optimizer.step(np.ones(1))
    assert optimizer.model.data == 1


def test_a_shared_generator_is_still_shared_after_loading(tmp_path):
    rng = np.random.default_rng(0)
    lt.save(tmp_path / "state", ({"dropout": rng}, rng))
    model, own = lt.load(tmp_path / "state")
    assert [model["dropout"].random(), own.random()] == [rng.random(), rng.random()]


@pytest.mark.parametrize("width", [1, 3, 37])
def test_the_logsumexp_pool_keeps_what_lies_far_below_its_peak(width):
    columns = [[0, -18, -18], [-30, 0, -np.inf], [0, 0, -18], [-np.inf] * 3, [5, -1, 2]]
    rows = np.stack([np.roll(columns, at, 0).ravel() for at in range(width)], 1).astype("f")
    pooled = lt.sequence_pool(lt.LoDTensor.from_lengths(rows, [[3] * 5]), "logsumexp")
    expected = np.logaddexp.reduce(rows.astype(float).reshape(5, 3, width), 1)
    np.testing.assert_allclose(pooled.data, expected, rtol=1e-5)


@pytest.mark.parametrize("update", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_an_update_that_would_miss_the_parameter_raises(update):
    with pytest.raises(TypeError, match="cannot change a parameter.*assign"):
        update(lt.parameter([1.0]), 0.5)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_is_scaled_through_its_data(sparse):
    table = lt.parameter(np.zeros((3, 1)))
    gradient = lt.grad(lambda w: lt.sum(lt.embedding([2, 0, 2], w, sparse=sparse)))(table)
    gradient.data *= 3
    lt.nn.SGD(table, 1.0).step(gradient)
    assert table.data.tolist() == [[-3], [0], [-6]]


def test_other_edits_of_a_tensor_name_the_way():
    x, w = lt.LoDTensor(np.ones(2)), lt.parameter(np.ones(2))
    with pytest.raises(AttributeError, match=r"x.data\[...\] = value"):
        x.data = np.zeros(2)
    with pytest.raises(AttributeError, match="assign"):
        w.data = np.zeros(2)
    with pytest.raises(TypeError, match=r"x.data\[index\] = value"):
        x[0] = 0
    assert x.data.tolist() == w.data.tolist() == [1, 1]
