"""One trace of an ONNX model serves all shapes, as one native call."""

import gc
import weakref

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.loaded import assert_one_native_call, count_traces
from tests.onnx_models import EXPORTS, export, model_of, onnx_runtime, words_and_lengths

SHAPES = [(1, 1), (3, 3), (2, 7), (6, 1), (1, 4), (5, 9)]
PREAMBLE = """
    <ir_version: 10, opset_import: ["": 18]>
    test (float[B, T, 4] x) => (float y)
    <int64 zero = {0}, int64 one = {1}, int64 two = {2},
     int64[1] first = {0}, int64[1] second = {1}, int64[1] last = {-1}, int64[1] pair = {2},
     int64[1] far = {2147483647}, int64[1] before = {-9223372036854775807},
     int64[12] table = {3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8}>
    {
    shape = Shape(x)
    b = Gather(shape, first)
    t = Gather(shape, second)
    steps = Squeeze(t, first)
"""
SYMBOLIC = {
    "product": "n = Mul(b, t) s = Concat<axis=0>(n, last) y = Reshape(x, s)",
    "reduced": "h = Slice(shape, first, pair) n = ReduceProd(h) y = ConstantOfShape(n)",
    "copied": "s = Concat<axis=0>(first, last) y = Reshape(x, s)",
    "halved": "h = Div(t, pair) y = Slice(x, first, h, second)",
    "remainder": "r = Mod(t, pair) e = Sub(t, r) y = Slice(x, first, e, second)",
    "narrowed": "n = Cast<to=6>(shape) s = Cast<to=7>(n) y = ConstantOfShape(s)",
    "clamped": "m = Min(b, t) n = Max(m, pair) r = Range(zero, steps, two) y = Tile(r, n)",
    "expanded": """s = Concat<axis=0>(b, last, second) k = Shape(s)
        ones = ConstantOfShape<value=int64[1] {1}>(k) minus = Mul(ones, last) is = Equal(s, minus)
        target = Where(is, ones, s) r = Range(zero, steps, one) c = Unsqueeze(r, last)
        y = Expand(c, target)""",
    "tiled": "s = Concat<axis=0>(t, b, second) y = Tile(x, s)",
    "descending": "d = Neg(one) y = Range(steps, zero, d)",
    "reversed": "r = Slice(x, last, before, second, last) y = Add(r, x)",
    "to the end": "y = Slice(x, second, far, second)",
    "positions": "y = Slice(table, first, t)",
    "last step": "at = Sub(steps, one) y = Gather<axis=1>(x, at)",
    "as a real": "n = Cast<to=1>(t) r = Sqrt(n) y = Div(x, r)",
    "compared": "same = Equal(b, t) n = Neg(x) y = Where(same, x, n)",
    "as a result": "n = Size(x) m = Unsqueeze(n, first) y = Concat<axis=0>(shape, m)",
    "split": "n = Sub(t, second) s = Concat<axis=0>(n, second) rest, y = Split<axis=1>(x, s)",
    "sorted": "y, at = TopK<axis=1>(x, t)",
    "ranked": "top, y = TopK<axis=0, largest=0>(x, second)",
    "powers": "a = Abs(x) y = Pow(a, x)",
    "integers": """r = Range(zero, steps, one) n = Sub(r, two) q = Div(n, two)
        m = Mod<fmod=1>(n, two) p = Pow(q, two)
        c = Unsqueeze(p, last) w = Unsqueeze(m, first) y = MatMul(c, w)""",
}
FIXED = {
    "through reals": "n = Cast<to=1>(t) r = Sqrt(n) s = Cast<to=7>(r) y = ConstantOfShape(s)",
    "chosen": "same = Equal(b, t) s = Where(same, pair, t) y = ConstantOfShape(s)",
    "looked up": "s = Gather(table, t) y = ConstantOfShape(s)",
    "squeezed": "y = Squeeze(x)",
    "negative": "n = Sub(b, t) q = Div(n, pair) s = Abs(q) y = ConstantOfShape(s)",
    "wrapped": "k = Constant<value_int=60>() n = Mul(t, k) y = Cast<to=3>(n)",
}


def parsed(nodes):
    proto = onnx.parser.parse_model(PREAMBLE + nodes + "}")
    proto.graph.output[0].ClearField("type")
    return proto


def matched(nodes, rng):
    """The model, once it has agreed with ONNX Runtime on every shape, and the last feeds."""
    proto = parsed(nodes)
    model = load(proto)
    for shape in SHAPES:
        feeds = {"x": rng.normal(size=(*shape, 4)).astype(np.float32)}
        (found,), (expected,) = model.run(feeds), onnx_runtime(proto, feeds)
        assert_allclose(found.data, expected, rtol=1e-5, strict=True)
    return model, feeds


@pytest.mark.parametrize("case", SYMBOLIC)
def test_shape_arithmetic_keeps_sizes_free(case, rng):
    model, feeds = matched(SYMBOLIC[case], rng)
    assert count_traces(model) == 1
    assert_one_native_call(model, feeds)


@pytest.mark.parametrize("case", FIXED)
def test_what_needs_numbers_is_traced_again(case, rng):
    matched(FIXED[case], rng)


@pytest.mark.parametrize(("make", "options"), EXPORTS)
def test_one_trace_serves_every_shape_of_an_export(make, options, tmp_path):
    path = export(make(), tmp_path / "model.onnx", **options)
    model = lt.load_model(path)
    for lengths in ([1], [3, 1, 3], [4, 2, 3], [2, 9, 1, 9, 5], [1, 1], [6]):
        feeds = words_and_lengths(lengths)
        for found, expected in zip(model.run(feeds), onnx_runtime(path, feeds), strict=True):
            assert_allclose(found.data, expected, atol=2e-5, strict=True)
    model.run({"lengths": [2, 1], "words": [[1, 2], [3, 4]]})
    assert count_traces(model) == 1
    assert_one_native_call(model, feeds)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Concat<axis=0>(t, t, t, t) y = ConstantOfShape(s)",
        "e = Sub(b, b) u = Mul(t, t) s = Concat<axis=0>(u, u, e) y = ConstantOfShape(s)",
        "u = Mul(steps, steps) v = Mul(u, u) y = Range(zero, v, one)",
    ],
)
def test_the_limit_on_results_holds_for_shapes_after_the_first(nodes):
    model = load(parsed(nodes))
    model.run({"x": np.ones((1, 2, 4), np.float32)})
    with pytest.raises(ValueError, match="out of all proportion"):
        model.run({"x": np.ones((1, 3000, 4), np.float32)})


def test_sizes_that_are_squared_again_and_again_wrap_around(rng):
    squares = " ".join(f"n{at + 1} = Mul(n{at}, n{at})" for at in range(40))
    matched(f"n0 = Add(b, t) {squares} y = Identity(n40)", rng)


def test_a_narrowed_feed_is_checked_in_every_call():
    feeds = {"x": np.ones(2, np.int32)}
    model = load(model_of([helper.make_node("Neg", ["x"], ["y"])], feeds, ["y"]))
    assert_array_equal(model.run({"x": np.array([1, -2])})[0], [-1, 2])
    assert_one_native_call(model, {"x": np.array([1, -2])})
    for run in (model.run, lt.compile(model.run)):
        with pytest.raises(ValueError, match="'x' must fit int32, but runs from 1 to 4294967296"):
            run({"x": np.array([1, 2**32])})


def test_a_table_is_shared_by_traces_and_goes_with_its_model():
    feeds, table = {"ids": np.array([1])}, np.arange(1000)
    node = helper.make_node("Gather", ["table", "ids"], ["y"])
    model = load(model_of([node], feeds, ["y"], {"table": table}))
    assert_one_native_call(model, feeds)
    (first,), (second,) = (model.run(feeds, ["table", *more])[:1] for more in ([], ["y"]))
    assert np.shares_memory(first.data, second.data)
    stored = weakref.ref(first.data.base)
    del model, first, second
    gc.collect()
    assert stored() is None


def test_sorting_puts_nan_last_and_keeps_ties_in_order(rng):
    x = rng.integers(5, size=(3, 37)).astype(np.float32)
    x[x == 2] = np.nan
    node = helper.make_node("TopK", ["x", "k"], ["values", "order"], largest=0)
    values, order = load(model_of([node], {"x": x}, node.output, {"k": [37]})).run({"x": x})
    assert_array_equal(order, np.argsort(x, kind="stable"))
    assert_array_equal(values, np.sort(x))
