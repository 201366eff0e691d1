"""`quantize` on ONNX and Paddle models, and from the command line."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import lodtensor as lt
from lodtensor.cli import main
from lodtensor.core.tensor import Spec
from lodtensor.interop import onnx
from lodtensor.interop.model import Model
from lodtensor.interop.paddle.network import Operation, PaddleNetwork
from tests.test_int8 import F, error, int8_product, normal, ragged


def onnx_model(nodes, shape, weights):
    graph = helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def test_a_graph_tells_which_weights_share_a_scale():
    """Columns of very different sizes would lose the small ones to any other choice."""
    sizes = np.logspace(-3, 3, 64, dtype=F)
    weights = {"weight": normal(64, 64) * sizes, "b": normal(64, 64, seed=1) * sizes[:, None]}
    nodes = [
        helper.make_node("MatMul", ["x", "weight"], ["plain"]),
        helper.make_node("Gemm", ["x", "b"], ["turned"], transB=1),
        helper.make_node("Add", ["plain", "added"], ["sum"]),
        helper.make_node("Add", ["sum", "turned"], ["y"]),
    ]
    model = onnx.load(onnx_model(nodes, [64, 64], weights | {"added": normal(64, 64)}))
    small, x = lt.quantize(model), normal(64, 64, seed=2)
    plain, turned = small.run({"x": x}, ["plain", "turned"])
    assert_array_equal(plain, int8_product(x, small.weights["weight"]))
    assert_array_equal(turned, int8_product(x, small.weights["b"].data.T))
    assert_allclose(plain / sizes, x @ weights["weight"] / sizes, atol=0.4)
    assert_allclose(turned / sizes, x @ weights["b"].T / sizes, atol=0.4)
    assert not small.weights["added"].is_quantized


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_onnx_gates_reach_the_loop_in_int8(kind, gates):
    weights = {"W": normal(2, gates * 64, 48) / 8, "R": normal(2, gates * 64, 64, seed=1) / 8}
    node = helper.make_node(kind, ["x", *weights], ["y"], direction="bidirectional", hidden_size=64)
    model, feeds = onnx.load(onnx_model([node], ["T", "B", 48], weights)), {"x": normal(7, 3, 48)}
    small = lt.quantize(model)
    assert 1e-4 < error(small.run(feeds)[0], model.run(feeds)[0]) < 0.03
    report = small.explain(feeds)
    assert report.count("product ") == report.count("int8 product ") >= 4
    assert "in Python" not in report


def test_paddle_s_gru_reaches_the_loop_in_int8():
    operations = [
        Operation("mul", {"X": ("x",), "Y": ("w",)}, {"Out": "gates"}, {}),
        Operation("gru", {"Input": ("gates",), "Weight": ("r",)}, {"Hidden": "y"}, {}),
    ]
    network = PaddleNetwork(operations, {"x": Spec((None, 64), np.dtype(F), 1)}, ("y",))
    weights = {name: lt.parameter(normal(64, 192, seed=ord(name)) / 8) for name in "wr"}
    model, feeds = Model(network, weights), {"x": ragged([5, 0, 9], 64)}
    small = lt.quantize(model)
    assert 1e-4 < error(small.run(feeds)[0], model.run(feeds)[0]) < 0.03
    report = small.explain(feeds)
    assert report.count("product ") == report.count("int8 product ") == 3


def test_run_with_int8(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer, x = lt.nn.Linear(64, 64, rng=0), normal(5, 64)
    lt.export("model", layer, x=x)
    np.savez("in.npz", x=x)
    assert main(["run", "model", "in.npz", "-o", "out.npz", "--int8"]) == 0
    with np.load("out.npz") as out:
        assert_array_equal(out["output"], lt.quantize(layer)(x))


def test_an_onnx_convolution_keeps_a_scale_for_each_filter():
    sizes = np.logspace(-3, 3, 40, dtype=F)[:, None, None]
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4, strides=[2, 1])
    weights = {"w": normal(40, 16, 3, 3) * sizes[..., None]}
    model, feeds = (
        onnx.load(onnx_model([node], [1, 16, "H", "W"], weights)),
        {"x": normal(1, 16, 5, 7)},
    )
    small = lt.quantize(model)
    assert 1e-4 < error(small.run(feeds)[0] / sizes, model.run(feeds)[0] / sizes) < 0.02
    assert "int8 product x1" in small.explain(feeds)
