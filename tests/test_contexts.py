"""Transforms, with other threads about and with Ctrl-C."""

import contextvars
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from tests.helpers import assert_trees_close

pytestmark = pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")

X = np.arange(6.0).reshape(3, 1, 2) / 6
F64 = {"dtype": np.float64, "rng": 0}
MODELS = {
    "linear": (lambda: lt.nn.Linear(2, 2, **F64), lambda model, x: model(x)),
    "recurrent": (lambda: lt.nn.GRU(2, 2, **F64), lambda model, x: model(x)[0]),
    "element-wise": (lambda: lt.parameter([1.0, 2.0]), lambda w, x: lt.gelu(w)),
}
GRADIENTS = {
    "grad": lt.grad,
    "compile(grad)": lambda f: lt.compile(lt.grad(f)),
    "grad(compile)": lambda f: lt.grad(lt.compile(f)),
}


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        yield lambda function: pool.submit(function).result()


@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_is_never_lost_in_a_worker(name, gradient, elsewhere):
    model, run = MODELS[name][0](), MODELS[name][1]
    expected = lt.grad(lambda own: lt.sum(run(own, X)))(model)
    handed = gradient(lambda own: lt.sum(elsewhere(lambda: run(own, X))))
    assert_trees_close(handed(model), expected)
    for loss in (
        lambda own: lt.sum(elsewhere(lambda: run(model, X)) * run(own, X)),
        lambda own: elsewhere(lambda: lt.sum(run(model, X))),
    ):
        with pytest.raises(RuntimeError, match="another thread.*closure"):
            gradient(loss)(model)


def test_a_worker_that_has_a_watched_value_gets_the_closures_gradient(elsewhere):
    w = lt.parameter([3.0])
    assert lt.grad(lambda own: lt.sum(elsewhere(lambda: own * w)))(w).item() == 6
    target = lambda own: lt.sum(own * lt.stop_gradient(elsewhere(lambda: w * 2)))  # noqa: E731
    assert lt.grad(target)(w).item() == 6


def test_another_thread_runs_and_differentiates_the_model_meanwhile(elsewhere):
    model, seen = lt.nn.GRU(2, 2, **F64), []

    def loss(own):
        return lt.sum(own(X)[0])

    def interrupted(own):
        seen.append(elsewhere(lambda: (model(X)[0].data, lt.grad(loss)(model))))
        return loss(own)

    assert_trees_close(lt.grad(interrupted)(model), lt.grad(loss)(model))
    assert_trees_close(seen[0], (model(X)[0], lt.grad(loss)(model)))


def test_a_workers_weights_are_not_stale_in_a_trace(elsewhere, tmp_path):
    w = lt.parameter([1.0])
    function = lambda x: x * elsewhere(lambda: w * 2) + elsewhere(lambda: x * w)  # noqa: E731
    fast = lt.compile(function)
    for value in (1.0, 2.0):
        w.assign([value])
        lt.export(tmp_path / "model", function, x=np.ones(1))
        (exported,) = lt.load_model(tmp_path / "model").run({"x": np.ones(1)})
        assert fast(np.ones(1)).item() == exported.item() == 3 * value


def interrupt(function, at, stride):
    """Raise KeyboardInterrupt before bytecode number `at * stride`; False if there are fewer."""
    steps = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == at * stride:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    try:
        sys.settrace(trace)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("kind", "stride"), [("grad", 3), ("compile", 61), ("cell", 61)])
def test_no_interrupt_leaves_a_context_variable_set(kind, stride):
    w = lt.parameter([1.0, 2.0])
    run = {
        "grad": lambda: lt.grad(lambda own: lt.sum(own * w))(w),
        "compile": lambda: lt.compile(lambda x: x * w)(X),
        "cell": lambda: lt.cell(lambda p, x, h: (x * w, h), fuse=False)(None, X, init=()),
    }[kind]
    expected, context = run(), dict(contextvars.copy_context())
    for at in itertools.count():
        if not interrupt(run, at, stride):
            break
        assert dict(contextvars.copy_context()) == context
    assert at > 100
    assert_trees_close(run(), expected)


def test_a_layers_attributes_may_be_set_while_it_runs():
    layer, stop = lt.nn.RNN(2, 2, **F64), threading.Event()
    biases = [lt.parameter(np.full(2, value)) for value in (0.0, 1.0)]
    expected = []
    for layer.bias_hh_l0 in biases:
        expected.append(layer(X)[0].data)

    def call():
        while not stop.is_set():
            layer(X)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(call)
        try:
            for at in range(300):
                layer.bias_hh_l0 = biases[at % 2]
                setattr(layer, f"note_{at % 50}", at)
                assert_allclose(layer(X)[0], expected[at % 2])
                delattr(layer, f"note_{at % 50}")
        finally:
            stop.set()
            sys.setswitchinterval(interval)
        calling.result()
