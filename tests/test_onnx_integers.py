"""ONNX's integer arithmetic against Python's own integers."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

from lodtensor.interop.onnx import load
from tests.onnx_models import model_of

DTYPES = ["int32", "int64", "uint32", "uint64"]
exact = np.frompyfunc(int, 1, 1)


def check(kind, inputs, expected, **attributes):
    """One node, on feeds and folded from constants. The result has the first input's dtype."""
    named = {f"x{at}": np.asarray(each) for at, each in enumerate(inputs)}
    node = helper.make_node(kind, list(named), ["y"], **attributes)
    for feeds, stored in ((named, {}), ({}, named)):
        (y,) = load(model_of([node], feeds, ["y"], stored)).run(feeds)
        assert y.dtype == named["x0"].dtype
        assert y.data.tolist() == np.asarray(expected, object).tolist()


def large(dtype, shape, rng, room=1):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min // room, limits.max // room, shape, dtype)


@pytest.mark.parametrize("dtype", [*DTYPES, "int8", "uint16"])
def test_division_rounds_towards_zero(dtype, rng):
    a, b = large(dtype, 40, rng), np.resize([3, -3, 1, 7], 40).astype(dtype)
    check("Div", [a, b], [int(Fraction(int(m), int(n))) for m, n in zip(a, b, strict=True)])


def test_division_by_zero_raises():
    feeds = {"a": np.array([1]), "b": np.array([0])}
    with pytest.raises(ZeroDivisionError, match="divisor is 0"):
        load(model_of([helper.make_node("Div", ["a", "b"], ["y"])], feeds, ["y"])).run(feeds)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products(dtype, rng):
    shapes = [(2, 3), (3, 4)], [(3,), (3,)], [(2, 1, 2, 3), (4, 3, 1)], [(3,), (2, 3, 4)]
    for left, right in [*shapes, [(2, 2, 3), (3,)]]:
        a, b = large(dtype, left, rng, 64), rng.integers(5, size=right).astype(dtype)
        check("MatMul", [a, b], exact(a) @ exact(b))
    a, b = large(dtype, (3, 2), rng, 64), rng.integers(5, size=(4, 3)).astype(dtype)
    c, options = large(dtype, 4, rng, 64), {"alpha": 2.0, "beta": 3.0, "transA": 1, "transB": 1}
    check("Gemm", [a, b, c], 2 * exact(a).T @ exact(b).T + 3 * exact(c), **options)


@pytest.mark.parametrize("dtype", ["int64", "int32", "float32"])
def test_powers(dtype):
    base, exponent = np.array([3, -7, 2, -1, 1, 0]), np.array([39, 21, -1, -3, -2, 0], dtype)
    check("Pow", [base, exponent], [3**39, (-7) ** 21, 0, -1, 1, 1])
    check("Pow", [np.int32([3]), np.array([19], dtype)], [3**19])
    check("Pow", [np.int32([10]), np.float32([0.5])], [3])


@pytest.mark.parametrize("dtype", DTYPES)
def test_reductions_and_selections(dtype, rng):
    x, small = large(dtype, (6, 3), rng), large(dtype, (6, 3), rng, 8)
    means = [int(Fraction(total, 3)) for total in exact(x).sum(1)]
    check("ReduceMean", [x], means, axes=[-1], keepdims=0)
    check("ReduceMean", [x], [[int(Fraction(exact(x).sum(), 18))]])
    check("ReduceSum", [small[:2]], exact(small[:2]).sum(), keepdims=0)
    check("ReduceMax", [x], exact(x).max(0), axes=[0], keepdims=0)
    check("Relu", [x], np.maximum(exact(x), 0))
    check("Min", [x, small], np.minimum(exact(x), exact(small)))
    check("Clip", [x, small.min(), small.max()], exact(x).clip(int(small.min()), int(small.max())))
    check("PRelu", [small, np.array([3], dtype)], np.where(small < 0, 3, 1) * exact(small))
    check("Gather", [x, [4, -1]], exact(x)[[4, -1]])
    check("GatherElements", [x, [[1, 0, 2]]], [exact(x)[[1, 0, 2], [0, 1, 2]]])


def test_a_range_and_a_literal_of_large_numbers():
    bounds = dict(zip("abc", np.array([0, 2**62 + 1, 2**61]), strict=True))
    value = helper.make_tensor("value", TensorProto.UINT64, [2], [2**63 + 1, 1])
    nodes = [
        helper.make_node("Range", "abc", "y"),
        helper.make_node("Constant", [], "z", value=value),
    ]
    results = load(model_of(nodes, {}, "yz", bounds)).run({})
    assert [y.data.tolist() for y in results] == [[0, 2**61, 2**62], [2**63 + 1, 1]]


def test_a_feed_takes_the_declared_dtype_or_is_refused():
    x = np.zeros(1, np.uint64)
    model = load(model_of([helper.make_node("Add", "xc", "y")], {"x": x}, "y", {"c": x + 1}))
    assert_array_equal(model.run({"x": [2**62]})[0], np.uint64([2**62 + 1]), strict=True)
    with pytest.raises(ValueError, match="must fit uint64"):
        model.run({"x": [-1]})
