"""Which functions are traced only once, and that those still notice every change."""

import abc
import dataclasses
import functools
import logging
import random
import sys
import threading
import types

import numpy as np
import pytest
from numpy import random as legacy

import lodtensor as lt

pytestmark = pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")

X = np.ones((2, 1, 1))
running_sum = lt.cell(lambda p, x, h: (h + x, h + x))


def count_traces(cell, p):
    nets = [cell.apply(p, X, init=np.zeros(1)).op.step_net for _ in range(3)]
    return len(set(map(id, nets)))


@pytest.mark.parametrize(
    ("weight", "traces"),
    [
        ('p["w"]', 1),
        ("types.SimpleNamespace(**p).w", 1),
        ("w", 3),
        ('globals()["w"]', 3),
        ('sys._getframe().f_globals["w"]', 3),
    ],
)
def test_a_global_array_counts_only_if_the_step_can_read_it(weight, traces):
    script = {"types": types, "sys": sys, "w": np.ones(2**19)}  # too large to watch
    exec(f"def step(p, x, h): return x * [{weight} for _ in 'x'][0][0], h", script)
    p, cell = {"w": lt.parameter(script["w"])}, lt.cell(script["step"])
    assert count_traces(cell, p) == traces
    assert ("every call, as it reaches more than 2 MiB" in cell.explain(p, X, init=0.0)) == (
        traces > 1
    )


def test_small_arrays_are_watched():
    w, rows, traces = np.ones((2, 2)), lt.LoDTensor(np.ones(2)), []

    @lt.compile
    def fast(x):
        traces.append(None)
        return x @ w.T + rows + float(w[0, 0])

    assert [fast(np.ones(2)).data.tolist() for _ in range(3)] == [[4, 4]] * 3
    assert len(traces) == 1
    w[0, 0] = 2
    assert fast(np.ones(2)).data.tolist() == [6, 5]
    rows.data[1] = 0
    assert fast(np.ones(2)).data.tolist() == [6, 4]


@pytest.mark.parametrize(
    "kind",
    "LSTM GRU RNN PeepholeLSTM LayerNormLSTM SLSTM MinGRU GatedFeedbackLSTM AttentionLSTM".split(),  # noqa: SIM905
)
def test_a_captured_layer_is_traced_once_until_it_changes(kind):
    layers = [getattr(lt.nn, kind)(1, 2, rng=seed) for seed in range(2)]
    x, layer = lt.LoDTensor.from_lengths(np.ones((3, 1), np.float32), [1, 2]), layers[0]
    fast = lt.compile(lambda x: layers[0](x)[0])
    before = layer(x)[0].data
    assert np.allclose(fast(x).data, before)
    assert fast.traced(x) is fast.traced(x)
    for name, value in vars(layers[1]).items():
        setattr(layer, name, value)
    assert np.allclose(fast(x).data, layers[1](x)[0].data)
    assert not np.allclose(fast(x).data, before)


def test_a_start_of_zeros_needs_no_new_trace():
    fast = lt.compile(lambda x: running_sum(None, x, init=np.zeros(1))[1])
    assert fast(X).item() == 2
    assert "every call" not in fast.explain(X)


def test_a_start_that_a_cache_hands_out_is_read_on_every_call():
    start = functools.cache(lambda: np.zeros(1))
    fast = lt.compile(lambda x: running_sum(None, x, init=start())[1])
    assert [fast(X).item() for _ in range(2)] == [2, 2]
    start()[0] = 1
    assert fast(X).item() == 3


def test_data_that_happens_to_be_zero_is_no_constant(tmp_path):
    path = tmp_path / "values.npy"
    added = lt.compile(lambda x: running_sum(None, x + np.load(path), init=np.zeros(1))[1])
    resumed = lt.compile(lambda x: running_sum(None, x, init=np.load(path))[1])
    for value in (0.0, 0.0, 1.0):
        np.save(path, [value])
        assert (added(X).item(), resumed(X).item()) == (2 + 2 * value, 2 + value)


TABLE = np.arange(2.0)[:, None]
DRAWS = {
    "flags": lambda x: x * (np.random.random(1) < 0.5),
    "row": lambda x: x * TABLE[np.random.randint(2)],
    "branch": lambda x: x if legacy.rand() < 0.5 else -x,
}


@pytest.mark.parametrize("kind", DRAWS)
def test_numpys_own_generator_is_read_on_every_call(kind):
    results = []
    for function in (DRAWS[kind], lt.compile(DRAWS[kind])):
        np.random.seed(0)
        results.append([lt.sum(function(np.ones(1))).item() for _ in range(20)])
    assert results[0] == results[1]


def test_state_that_native_code_holds_is_read_on_every_call():
    draws, local, expected = random.Random(0), threading.local(), random.Random(0)
    drawn, scaled = (
        lt.compile(lambda x: x * draws.uniform(0, 1)),
        lt.compile(lambda x: x * local.by),
    )
    for local.by in (1.0, 2.0, 3.0):
        assert drawn(np.ones(1)).item() == expected.uniform(0, 1)
        assert scaled(np.ones(1)).item() == local.by


@dataclasses.dataclass(slots=True)
class Slotted(abc.ABC):  # noqa: B024
    scale: float = 1.0


class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class StrictlyDotted(Dotted):
    __getattr__ = dict.__getitem__


class Listed(list):
    pass


class Wrapper:
    def __init__(self):
        functools.update_wrapper(self, abs)

    @functools.cached_property
    def unused(self):
        return 1


@pytest.mark.parametrize("kind", [Slotted, Dotted, StrictlyDotted, Listed, Wrapper])
def test_attributes_are_watched_whatever_holds_them(kind):
    settings = kind()
    settings.scale = 2.0
    cell = lt.cell(lambda p, x, h: (x * settings.scale, h))
    assert count_traces(cell, None) == 1
    settings.scale = 3.0
    assert cell(None, X, init=np.zeros(1))[0].data[0].item() == 3


def test_the_methods_of_a_list_of_layers_are_watched():
    scale = 1.0

    class Sequential(list):
        def __call__(self, x):
            return x * scale

    layers = Sequential()
    fast = lt.compile(lambda x: layers(x))
    fast(np.ones(1))
    scale = 2.0
    assert fast(np.ones(1)).item() == 2


@pytest.mark.parametrize("way", ["by name", "by a computed name"])
def test_only_the_methods_that_a_step_can_call_count(way):
    rng, factors = np.random.default_rng(0), {"scale": 1.0}

    class Model(lt.nn.Module):
        def __init__(self):
            self.log, self.flags, self.part = logging.getLogger("model"), {"bias"}, "SCALED"

        def reset(self):
            self.w = lt.parameter(rng.normal(size=3))

        def scaled(self, x):
            return x * factors["scale"] + ("bias" in self.flags)

    steps = {
        "by name": lambda model, x, h: (model.scaled(x), h),
        "by a computed name": lambda model, x, h: (getattr(model, model.part.lower())(x), h),
    }
    model, cell = Model(), lt.cell(steps[way])
    assert count_traces(cell, model) == 1
    for change, expected in ((lambda: factors.update(scale=3.0), 4), (model.flags.clear, 3)):
        change()
        assert cell(model, X, init=np.zeros(1))[0].data[0].item() == expected


def test_a_method_that_only_the_library_calls_is_watched():
    scale = 1.0

    class Scaled(lt.nn.RNN):
        def checked_input(self, x, dense):
            return super().checked_input(x, dense) * scale

    layer, fast = Scaled(1, 2, rng=0), lt.compile(lambda layer, x: layer(x)[0])
    fast(layer, X)
    scale = 2.0
    assert np.allclose(fast(layer, X), layer(X)[0])
