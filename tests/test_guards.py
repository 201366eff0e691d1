"""A trace is kept or dropped for what its function does, however that is spelt."""

import datetime
import gc
import importlib.util
import os
import random
import secrets
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
from numpy.random import default_rng

import lodtensor as lt

quickly = pytest.mark.filterwarnings("error::lodtensor.PerformanceWarning")
slowly = pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")

ONE, ROWS = np.ones(1), np.ones((4, 2, 1))
RNG, LEGACY, PYTHONS = default_rng(0), np.random.RandomState(0), random.Random(0)
OPTIONS = types.SimpleNamespace(init="random", load=2.0, time=1.0, random=False, rng=RNG)


@pytest.fixture(params=["compile", "cell"])
def traced(request):
    """Turns `factor()` into a function that gives its value by way of a trace."""

    def wrap(factor):
        if request.param == "compile":
            fast = lt.compile(lambda x: x * factor())
            return lambda: fast(ONE).item()
        cell = lt.cell(lambda p, x, h: (x * factor(), h))
        return lambda: cell.step(None, ONE[None], init=())[0].item()

    return wrap


CONSTANTS = {
    "full": lambda: np.full(1, 2.0),
    "eye": lambda: np.eye(2).sum(keepdims=True)[0],
    "arange": lambda: np.arange(2.0, 3.0),
    "a string": lambda: 2.0 if OPTIONS.init == "random" else 0.0,
    "attributes": lambda: np.ones(1) * OPTIONS.load * OPTIONS.time + OPTIONS.random,
    "a seed": lambda: default_rng(0).normal() * 0 + 2,
    "Python's seed": lambda: random.Random(0).random() * 0 + 2,
    "an idle generator": lambda: RNG.normal() if OPTIONS.random else 2.0,
    "the environment": lambda: float(os.environ.get("LODTENSOR_NO_SUCH", 2)),
}


@pytest.mark.parametrize("name", CONSTANTS)
@quickly
def test_what_nothing_outside_goes_into_is_traced_once(name, traced):
    count, log, tally, constant = 0, [], types.SimpleNamespace(calls=[0]), CONSTANTS[name]

    def factor():
        nonlocal count
        count += 1
        tally.calls[0] += 1
        log.append(name)
        return constant()

    run = traced(factor)
    assert [run() for _ in range(12)] == [2] * 12
    assert (count, tally.calls, len(log)) == (1, [1], 1)


@pytest.mark.parametrize("name", ["code", "wave", "numpy", "lodtensor.mine"])
def test_a_users_module_may_have_any_name(name, traced, tmp_path):
    (path := tmp_path / "mine.py").write_text(
        "SCALE = 1.0\nclass Scaler:\n    by = 1.0\n    def get(self): return SCALE * self.by\n"
    )
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    run = traced(lambda: module.Scaler().get())
    assert run() == 1
    module.SCALE = 2.0
    assert run() == 2
    module.Scaler.by = 3.0
    assert run() == 6


def test_a_reloaded_function_takes_effect(traced):
    def factor(a=1.0, *, b=1.0):
        return a * b

    run = traced(factor)
    assert run() == 1
    factor.__defaults__ = (2.0,)
    assert run() == 2
    factor.__kwdefaults__["b"] = 3.0
    assert run() == 6
    factor.__kwdefaults__ = {"b": 4.0}
    assert run() == 8
    factor.__code__ = (lambda a, *, b: a + b).__code__
    assert run() == 6


def test_a_function_that_changes_what_it_reads_runs_on_every_call():
    calls = 0

    @lt.compile
    def fast(x):
        nonlocal calls
        calls += 1
        return x * (calls > 3)

    with pytest.warns(lt.PerformanceWarning, match="changes something that it also reads"):
        assert [fast(ONE).item() for _ in range(10)] == [0] * 3 + [1] * 7


def test_another_threads_change_during_a_trace_is_seen():
    settings, asked, done = {"scale": 1.0}, threading.Event(), threading.Event()

    class Pause(lt.compiler.survey.Immutable):  # so that the guard does not see the other thread
        def __call__(self):
            asked.set()
            done.wait()
            return 1.0

    pause = Pause()
    fast = lt.compile(lambda x: x * settings["scale"] * pause())
    other = threading.Thread(target=lambda: (asked.wait(), settings.update(scale=2.0), done.set()))
    other.start()
    assert [fast(ONE).item() for _ in range(2)] == [1, 2]
    other.join()


FLIPS = {
    "captured": lambda: RNG.random() < 0.02,
    "spawned": lambda: RNG.spawn(1)[0].random() < 0.02,
    "legacy": lambda: LEGACY.rand() < 0.02,
    "global": lambda: np.random.rand() < 0.02,
    "sample": lambda: np.random.sample() < 0.02,
    "fresh": lambda: default_rng().random() < 0.02,
    "Python's": lambda: PYTHONS.random() < 0.02,
    "Python's global": lambda: random.random() < 0.02,
    "Python's fresh": lambda: random.Random().random() < 0.02,
    "secret": lambda: secrets.randbelow(50) == 0,
}


@pytest.mark.parametrize("name", FLIPS)
def test_a_rare_event_is_not_frozen(name):
    flip = FLIPS[name]
    fast = lt.compile(lambda x: x * float(flip()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        first = fast(ONE).item()
        assert any(fast(ONE).item() != first for _ in range(2000))
    assert [(each.category, each.filename) for each in caught] == [
        (lt.PerformanceWarning, __file__)
    ]


@pytest.mark.parametrize("name", FLIPS)
def test_a_step_may_not_draw_in_python(name):
    flip = FLIPS[name]
    with pytest.raises(TypeError, match=r"test_guards.py, line \d+: .*pass it as a part of x"):
        lt.cell(lambda p, x, h: (x + float(flip()), h))(None, ROWS, init=())


@pytest.mark.parametrize("name", FLIPS)
def test_a_draw_is_not_exported(name, tmp_path):
    flip = FLIPS[name]
    with pytest.raises(TypeError, match="Pass the draws as an input"):
        lt.export(tmp_path / "model", lambda x: x * float(flip()), x=ONE)


def test_a_step_may_not_count_rows_or_draw_from_an_argument():
    numbers = iter(range(10))
    with pytest.raises(TypeError, match="changes from one run to the next"):
        lt.cell(lambda p, x, h: (x + next(numbers), h))(None, ROWS, init=())
    with pytest.raises(TypeError, match="has no .normal"):
        lt.cell(lambda rng, x, h: (x + rng.normal(), h))(RNG, ROWS, init=())


@quickly
def test_dropout_with_a_captured_generator_is_traced_once():
    cell = lt.cell(lambda p, x, h: (lt.dropout(x, 0.5, RNG), h))
    a, b = (cell(None, np.ones((50, 2, 1)), init=())[0].data for _ in range(2))
    assert (a.min(), a.max()) == (0, 2)
    assert not np.array_equal(a, b)


@slowly
def test_a_layer_that_the_function_makes_is_drawn_anew():
    fast = lt.compile(lambda x: lt.nn.Linear(1, 1)(x))
    assert fast(ONE).item() != fast(ONE).item()


@slowly
def test_files_the_clock_and_the_environment_are_read_on_every_call(traced, tmp_path, monkeypatch):
    path, name = tmp_path / "scale", str(tmp_path / "scale")

    def opened():
        with open(name) as file:
            return float(file.read())

    def imported():
        from os import getenv

        return float(getenv("SCALE"))

    readers = [opened, imported, lambda: float(path.read_text()), lambda: np.loadtxt(name)]
    runs = [traced(each) for each in (*readers, lambda: float(os.environ["SCALE"]))]
    for value in (1, 1, 2):
        path.write_text(str(value))
        monkeypatch.setenv("SCALE", str(value))
        assert [run() for run in runs] == [value] * 5
    for now in (time.time, lambda: datetime.datetime.now().timestamp()):
        run = lt.compile(lambda x, now=now: x * now())
        assert run(ONE).item() < run(ONE).item()


def test_a_new_python_value_on_every_call_warns():
    fast = lt.compile(lambda x, step: x * step)
    with pytest.warns(lt.PerformanceWarning, match="another Python value") as caught:
        assert [fast(ONE, step).item() for step in range(20)] == list(range(20))
    assert len(caught) == 1


def test_a_guard_reads_nothing_of_the_librarys_own():
    layer = lt.nn.LSTM(1, 1)
    layer(ROWS)
    calls = []
    for kept, *_ in lt.nn.stack.regularised.traces.kept.values():
        calls.append(kept.guard.holds.__code__.co_names)
    assert ("Exception",) in calls


class Plain:
    def __init__(self):
        self.layer, self.table = lt.nn.Linear(1, 1, dtype=np.float64), np.ones(1)

    def __call__(self, x):
        return self.layer(x) * self.table


class Opaque:
    def __call__(self, x):
        return x * 2


@pytest.mark.parametrize("kind", [Plain, Opaque, lambda: lt.nn.Linear(1, 1, dtype=np.float64)])
@pytest.mark.parametrize("way", ["argument", "closure", "dict", "grad"])
@quickly
def test_a_discarded_model_is_freed(kind, way):
    held = {"model": (model := kind())}
    gradient = lt.grad(lambda x, model=model: lt.sum(model(x)))
    run = {
        "argument": lambda p, x: p(x),
        "closure": lambda p, x: model(x),
        "dict": lambda p, x: held["model"](x),
        "grad": lambda p, x: gradient(x),
    }[way]
    fast, cell = lt.compile(run), lt.cell(lambda p, x, h: (run(p, x), h))
    for _ in range(2):
        fast(model if way == "argument" else None, ONE)
        if way != "grad":
            cell(model if way == "argument" else None, ROWS, init=())
    parts = [weakref.ref(each) for each in (model, *lt.core.tree.flatten(model)[0])]
    model = gradient = held["model"] = None
    gc.collect()
    assert [each() is None for each in parts] == [True] * len(parts)
    assert not fast.dispatcher.traces.kept or way == "argument"


def test_tracing_leaves_a_profiler_alone():
    fast, hook = lt.compile(lambda x: x * default_rng().random()), lambda *_: None
    sys.setprofile(hook)
    try:
        with pytest.warns(lt.PerformanceWarning):
            assert fast(ONE).item() != fast(ONE).item()
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
