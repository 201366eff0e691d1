"""What the README promises of every call."""

import copy
import dataclasses
import pickle
import sys
import types
from collections import namedtuple

import numpy as np
import pytest
from numba.core import event
from numpy.testing import assert_array_equal

import lodtensor as lt
from lodtensor.core import tree
from tests.helpers import assert_trees_close, data_of, ragged

LAYERS = {
    "lstm": lambda: lt.nn.LSTM(33, 200, 2, rng=0),
    "gru": lambda: lt.nn.GRU(33, 32, rng=0),
    "layer norm": lambda: lt.nn.LayerNormLSTM(33, 100, rng=0),
    "attention": lambda: lt.nn.AttentionLSTM(33, 100, rng=0),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


@each_layer
def test_a_sequence_does_not_depend_on_its_neighbours(name, rng, threads):
    layer, head = LAYERS[name](), lt.nn.Linear(33, 33, rng=0)
    x = ragged(rng, rng.integers(0, 25, 150), 33, dtype=np.float32)

    def run(x):
        return layer(lt.softmax(head(lt.layer_norm(x))))[0]

    threads(1)
    whole = run(x)
    for count in (1, 2, 5):
        threads(count)
        for order in (rng.permutation(150), [7], [3, 9], np.arange(13)):
            assert_array_equal(run(x[order]).data, whole[order].data)


@pytest.mark.parametrize("lengths", [[300], [0, 90, 1, 200], [0, 0], [2]])
@pytest.mark.parametrize("compiled", [False, True])
def test_directions_that_run_at_once_give_the_same_bits(lengths, compiled, rng, threads):
    layer = lt.nn.GRU(33, 45, 2, bidirectional=True, rng=0)
    x, run = ragged(rng, lengths, 33, dtype=np.float32), lt.compile(layer) if compiled else layer
    state = rng.normal(size=(4, len(x), 45)).astype(np.float32)
    threads(1)
    expected = run(x, state)
    threads(2)
    for _ in range(20):
        assert_trees_close(run(x, state), expected, 0)


@pytest.mark.parametrize("name", list(LAYERS)[:3])
def test_chunks_give_the_same_bits_as_the_whole(name, rng):
    layer, x = LAYERS[name](), ragged(rng, [9, 2, 0, 300], 33, dtype=np.float32)
    cuts = [4, 2, 0, 77]
    halves = [
        lt.LoDTensor.from_sequences(
            [np.split(s, [cut])[at] for s, cut in zip(x.to_sequences(), cuts, strict=True)]
        )
        for at in range(2)
    ]
    first, state = layer(halves[0])
    second, state = layer(halves[1], state)
    assert_trees_close((lt.sequence_concat([first, second]), state), layer(x), 0)


@each_layer
def test_a_nan_stays_in_its_sequence(name, rng):
    layer, x = LAYERS[name](), ragged(rng, rng.integers(1, 9, 120), 33, dtype=np.float32)
    clean = layer(x)[0]
    x[0].data[0, 0] = np.nan
    y = layer(x)[0]
    assert np.isnan(y[0].data).all()
    assert_array_equal(y[1:].data, clean[1:].data)


@each_layer
@pytest.mark.parametrize("lengths", [[], [0], [0, 0, 0]])
def test_empty_sequences_leave_the_state_as_it_was(name, lengths, rng):
    layer, x = LAYERS[name](), ragged(rng, lengths, 33, dtype=np.float32)
    state = tree.map_leaves(lambda h: rng.normal(size=h.shape).astype(np.float32), layer(x)[1])
    (y, last), pullback = lt.vjp(lambda m, x, state: m(x, state), layer, x, state)
    assert (y.shape[0], len(y.data)) == (len(lengths), 0)
    d_layer, _, d_state = pullback((y, state))
    assert_trees_close((last, d_state, layer(x, state)[1]), (state,) * 3, 0)
    assert not any(each.any() for each in d_layer.state_dict().values())


def test_empty_lists_need_no_width():
    assert lt.nn.GRU(3, 4)(lt.LoDTensor.from_sequences([[], []]))[0].shape == (2, None, 4)
    assert lt.nn.GRU(3, 4)(np.zeros((0, 2, 3)))[0].shape == (0, 2, 4)


def test_a_parameter_is_a_private_read_only_copy():
    source = np.ones(2)
    w = lt.parameter(source)
    source[0] = 5
    for each in (w, copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w))):
        assert isinstance(each, lt.Parameter)
        assert each.data.tolist() == [1, 1]
        with pytest.raises(ValueError, match="read-only"):
            each.data[0] = 2
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.data.flags.writeable = True
    with pytest.raises(ValueError, match=r"shape \(2,\), but the value has \(3,\)"):
        w.assign(np.ones(3))


def test_a_layer_sees_every_change_of_its_weights(rng):
    layer, x = lt.nn.LSTM(3, 4, rng=0), ragged(rng, [2, 3], 3)
    plain = np.zeros((16, 4), np.float32)
    changes = [
        lambda: layer.bias_hh_l0.assign(np.ones(16)),
        lambda: setattr(layer, "weight_ih_l0", lt.parameter(np.eye(16, 3, dtype=np.float32))),
        lambda: setattr(layer, "weight_hh_l0", plain),
        lambda: plain.fill(0.5),
    ]
    for change in changes:
        before = layer(x)[0].data
        change()
        assert not np.array_equal(layer(x)[0].data, before)
        assert_trees_close(layer(x), lt.nn.LSTM.from_state_dict(layer.state_dict())(x), 0)
    assert_trees_close(pickle.loads(pickle.dumps(layer))(x), copy.deepcopy(layer)(x), 0)


def test_a_pullback_is_never_stale():
    w, x = lt.parameter(np.ones(2)), np.ones(2)
    y, pullback = lt.vjp(lambda w: lt.exp(w * x), w)
    x[:] = y.data[:] = 0
    assert pullback(np.ones(2))[0].data == pytest.approx([np.e, np.e])
    w.assign(np.zeros(2))
    with pytest.raises(RuntimeError, match="changed after the forward pass"):
        pullback(np.ones(2))


SCALE = 1.0


class Settings:
    shared = 1.0

    def __init__(self):
        self.own = 1.0

    @property
    def both(self):
        return self.own * self.shared


def global_scale():
    return SCALE


@pytest.mark.parametrize("wrap", ["cell", "compile"])
def test_a_trace_is_never_stale(wrap, monkeypatch):
    local, items, settings, weight = 1.0, {"a": [1.0]}, Settings(), lt.parameter(1.0)
    array, read, module = np.ones(1), lt.parameter(1.0), types.ModuleType("config")
    module.value = 1.0

    def rebind():
        nonlocal local
        local = 2.0

    cases = [
        (lambda: local, rebind),
        (lambda: global_scale(), lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)),
        (lambda: items["a"][-1], lambda: items["a"].append(2.0)),
        (lambda: settings.both, lambda: setattr(settings, "own", 2.0)),
        (lambda: settings.both / 2, lambda: monkeypatch.setattr(Settings, "shared", 2.0)),
        (lambda: module.value, lambda: setattr(module, "value", 2.0)),
        (lambda: lt.sqrt(weight * weight), lambda: weight.assign(2.0)),
        (lambda: float(read), lambda: read.assign(2.0)),
        (lambda: (array * 1)[0], lambda: array.fill(2)),
    ]
    for factor, change in cases:
        if wrap == "cell":
            step = lt.cell(lambda p, x, h, factor=factor: (x * factor(), h))
            run = lambda x, step=step: step.step(None, x, init=())[0]  # noqa: E731
        else:
            run = lt.compile(lambda x, factor=factor: x * factor())
        assert [run(np.ones(1)).item() for _ in range(2)] == [1, 1]
        change()
        assert run(np.ones(1)).item() == 2


def test_a_captured_generator_is_read_on_every_call(rng):
    for function in (lambda x: lt.dropout(x, 0.5, rng), lambda x: x * rng.random(50)):
        fast = lt.compile(function)
        assert not np.array_equal(fast(np.ones(50)), fast(np.ones(50)))


@each_layer
def test_arguments_and_earlier_results_never_change(name, rng):
    layer, x = LAYERS[name](), ragged(rng, [3, 2], 33, dtype=np.float32)
    y, state = layer(x)
    watched = tree.flatten((x, y, state))[0]
    before = [data_of(each).copy() for each in watched]
    layer(x * 2, state)
    lt.nn.Adam(layer).step(lt.grad(lambda layer: lt.sum(layer(x, state)[0]))(layer))
    assert_trees_close([data_of(each) for each in watched], before, 0)


def test_strided_and_read_only_input(rng):
    layer, data = lt.nn.GRU(3, 4, rng=0), rng.normal(size=(10, 6)).astype(np.float32)
    data.flags.writeable = False
    x, state = lt.LoDTensor(data[::2, ::2], [[0, 2, 5]]), np.broadcast_to(data[0, :4], (1, 2, 4))
    expected = layer(lt.LoDTensor(x.data.copy(), x.lod), state.copy())
    assert_trees_close(layer(x, state), expected, 0)
    assert_trees_close(layer(x, state, rng=rng), expected, 0)


def test_nothing_compiles_again_for_new_sizes(rng, threads):
    def train(size, lengths):
        layer, x = lt.nn.LSTM(size + 2, size), ragged(rng, lengths, size + 2, dtype=np.float32)
        layer(x[::-1])
        lt.grad(lambda m, x: lt.sum(lt.sequence_pool(m(x)[0], "max")), (0, 1))(layer, x)

    threads(2)
    train(35, [30] * 100)
    with event.install_recorder("numba:compile") as compilations:
        train(35, [1])
        train(101, [5, 0, 700])
    assert not compilations.buffer


def test_the_floating_point_mode_stays_as_found(rng):
    lt.nn.LSTM(33, 64)(ragged(rng, [50] * 50, 33))
    assert np.float32(1e-38) / np.float32(100) > 0
    assert lt.sequence_pool(
        lt.LoDTensor(np.full((10**6, 1), 5e-324), [range(10**6 + 1)]), "sum"
    ).data.all()


def test_a_subclass_that_derives_its_weights_is_never_stale():
    class Halved(lt.nn.GRU):
        def weights(self, suffix, rng=None):
            own = super().weights(suffix, rng)
            return own | {"weight_hh": own["weight_hh"] / 2}

    layer, plain, x = Halved(2, 3, rng=0), lt.nn.GRU(2, 3, rng=0), np.ones((4, 1, 2))
    layer(x), plain(x)
    layer.weight_hh_l0.assign(layer.weight_hh_l0 * 2)
    assert np.allclose(layer(x)[0], plain(x)[0], atol=1e-6)
    del plain.bias_ih_l0, plain.bias_hh_l0
    assert not plain(x * 0)[0].data.any()


def test_attributes_of_classes_and_functions_take_effect():
    class Base(lt.nn.Module):
        scale = 1.0

        def __getitem__(self, x):
            return x * self.scale * factor.value

    class Derived(Base):
        pass

    def factor():
        pass

    factor.value, run, x = 1.0, lt.compile(lambda model, x: model[x]), np.ones(())
    assert run(Derived(), x).item() == 1
    Derived.scale = 2.0
    assert run(Derived(), x).item() == 2
    factor.value = 3.0
    assert run(Derived(), x).item() == 6


@pytest.mark.parametrize("kind", ["dataclass", "named tuple", "module"])
def test_a_step_is_traced_once_whatever_holds_its_weights(kind):
    @dataclasses.dataclass(frozen=True)
    class Weights:
        w: object

    class Model(lt.nn.Module):
        def __init__(self, w):
            self.w = w

    holders = {"dataclass": Weights, "named tuple": namedtuple("Pair", "w"), "module": Model}
    p, cell = holders[kind](lt.parameter(2.0)), lt.cell(lambda p, x, h: (h * p.w + x,) * 2)
    nets = [cell.apply(p, np.ones((steps, 1)), init=0.0).op.step_net for steps in (1, 2)]
    assert nets[0] is nets[1]


def test_arithmetic_on_a_larger_batch_compiles_nothing(threads):
    def run(rows):
        x = lt.LoDTensor(np.ones((rows, 3), np.float32))
        return lt.where(x > 0, lt.sqrt(x - x[0]), -x / abs(x))

    threads(1)
    run(1)
    with event.install_recorder("numba:compile") as compilations:
        assert not run(50_000).data.any()
    assert not compilations.buffer
