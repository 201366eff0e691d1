"""If, Loop and Scan, and shapes that come from feeds, against ONNX Runtime."""

import _thread
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.onnx_text import is_native, opened, parsed

KERAS = Path(__file__).parent / "fixtures/keras"


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def assert_same(model, session, feeds):
    for ours, theirs in zip(model.run(feeds), session.run(None, feeds), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours.data, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["gru", "masked_lstm"])
def test_a_keras_loop_is_one_fused_scan_for_all_shapes(name, rng):
    model, session = opened(KERAS / f"keras3_{name}.onnx")
    for shape in (3, 7), (1, 1), (5, 2):
        x = floats(rng, *shape, 3) if name == "gru" else rng.integers(6, size=shape, dtype=np.int32)
        assert_same(model, session, {"x": x})
    assert is_native(model.explain({"x": x}))
    assert " fused: " in model.explain({"x": x})
    assert sum(map(len, model.network.dispatcher.traces.kept.values())) == 1


def test_a_loop_has_the_gradient_of_its_differences(rng):
    model, feeds = lt.load_model(KERAS / "keras3_gru.onnx"), {"x": floats(rng, 2, 4, 3)}

    def loss(model):
        return lt.sum(model.run(feeds)[0] ** 2)

    gradients = lt.grad(loss)(model).weights
    for name, weight in model.weights.items():
        start, way, ends = np.array(weight.data), floats(rng, *weight.shape), []
        for step in (1e-2, -1e-2, 0):
            weight.assign(start + np.float32(step) * way)
            ends.append(float(loss(model)))
        slope = (gradients[name].data * way).sum()
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-2, rel=3e-2, abs=1e-3)


SCAN = """g (float[b, 4] h, float[b, t, 3] x) => (float[b, 4] last, float[b, t, 4] y) {
    last, y = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        scan_input_directions = [1], scan_output_directions = [1],
        body = step (float[b, 4] old, float[b, 3] row) => (float[b, 4] new, float[b, 4] out) {
            fed = MatMul(row, w)
            %s
            total = Add(fed, kept)
            new = Tanh(total)
            out = Neg(new)
        }> (h, x)
}"""


@pytest.mark.parametrize("kept", ["kept = Relu(old)", "kept = ReduceMax <axes = [0]> (old)"])
def test_a_scan_whose_step_keeps_the_batch_apart_or_mixes_it(kept, rng):
    model, session = opened(SCAN % kept, w=floats(rng, 3, 4))
    for batch, steps in (3, 5), (2, 1):
        feeds = {"h": floats(rng, batch, 4), "x": floats(rng, batch, steps, 3)}
        assert_same(model, session, feeds)
    assert is_native(model.explain(feeds))


SCRIPTED = """g (float[b, t, 3] x, float[b, 3] h) => (float[b, 3] last) {
    shape = Shape <start = 1, end = 2> (x)
    count = Squeeze(shape)
    last = Loop <body = step (int64 i, bool going, float[b, 3] old)
        => (bool more, float[b, 3] new) {
        doubled = Add(x, x)
        row = Gather <axis = 1> (doubled, i)
        total = Add(old, row)
        new = Tanh(total)
        more = Identity(going)
    }> (count, "", h)
}"""


def test_what_no_step_changes_is_done_before_the_loop(rng):
    model, session = opened(SCRIPTED)
    feeds = {"x": floats(rng, 2, 5, 3), "h": floats(rng, 2, 3)}
    assert_same(model, session, feeds)
    assert is_native(model.explain(feeds))


DOUBLING = """g (float[2] x, int64 most) => (float[2] last, float[n, 2] all) {
    yes = Constant <value = bool {1}> ()
    last, all = Loop <body = step (int64 i, bool going, float[2] old)
        => (bool more, float[2] new, float[2] out) {
            new = Add(old, old)
            out = Identity(old)
            %s
        }> (most, yes, x)
}"""
UNTIL_LARGE = """peak = ReduceMax <keepdims = 0> (new)
    bound = Constant <value = float {100}> ()
    more = Less(peak, bound)"""


def test_a_feed_may_count_the_steps():
    model, session = opened(DOUBLING % "more = Identity(going)")
    for most in (3, 1, 5, 0):
        feeds = {"x": np.float32([1, 2]), "most": np.array(most)}
        assert_same(model, session, feeds)
        assert is_native(model.explain(feeds))


def test_a_loop_that_values_end_runs_node_by_node_and_says_so():
    model, session = opened(DOUBLING % UNTIL_LARGE)
    with pytest.warns(lt.PerformanceWarning, match="values decide how often"):
        assert_same(model, session, {"x": np.float32([1, 2]), "most": np.array(50)})
    assert_same(model, session, {"x": np.float32([1, 40]), "most": np.array(50)})


@pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")
def test_an_endless_loop_can_be_interrupted():
    model = load(parsed(DOUBLING % UNTIL_LARGE))
    feeds = {"x": np.float32([1, 2]), "most": np.array(2**62)}
    model.run(feeds)
    timer = threading.Timer(0.2, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.run(feeds | {"x": np.zeros(2, np.float32)})
    timer.join()


def test_a_count_out_of_all_proportion_is_refused():
    model = load(parsed(DOUBLING % "more = Identity(going)"))
    with pytest.raises(ValueError, match="out of all proportion"):
        model.run({"x": np.float32([1, 2]), "most": np.array(2**30)})


CHOICE = """g (float[n, 2] x, int64 mode) => (float[n, m] y) {
    one = Constant <value = int64 {1}> ()
    %s
    y = If <then_branch = a () => (float[n, m] p) { p = Tanh(x) },
        else_branch = b () => (float[n, m] q) <float[2] w = {2, 3}> { %s }> (flag)
}"""
FLAGS = {
    "a feed": "flag = Equal(mode, one)",
    "a shape": "size = Size(x) two = Add(one, one) flag = Greater(size, two)",
    "values": "s = ReduceSum <keepdims = 0> (x) n = Neg(s) flag = Less(s, n)",
}


@pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")
@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("other", ["q = Mul(x, w)", "r = Mul(x, w) q = Concat <axis = 1> (r, x)"])
def test_a_branch_is_chosen_by(flag, other):
    model, session = opened(CHOICE % (FLAGS[flag], other))
    for mode, rows, value in (1, 3, 1), (0, 1, -1), (1, 3, 1):
        feeds = {"x": np.full((rows, 2), value, np.float32), "mode": np.array(mode)}
        assert_same(model, session, feeds)
    assert is_native(model.explain(feeds)) == (flag != "values" or "Concat" not in other)
    assert [each.data.tolist() for each in model.weights.values()] == [[2, 3]]


def test_shapes_and_axes_may_come_from_feeds(rng):
    model, session = opened("""g (float[n] x, int64[2] shape, int64[1] axes) => (float[a, b] y) {
        matrix = Reshape(x, shape)
        y = ReduceSum(matrix, axes)
    }""")
    for shape, axis in ([2, 6], 0), ([4, -1], 1):
        feeds = {"x": floats(rng, 12), "shape": np.array(shape), "axes": np.array([axis])}
        assert_same(model, session, feeds)
        assert is_native(model.explain(feeds))


def test_a_body_is_checked_at_load():
    with pytest.raises(ValueError, match="nothing before it provides"):
        load(parsed(DOUBLING % "more = Identity(missing)"))
