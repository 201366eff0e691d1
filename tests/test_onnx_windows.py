"""Convolutional ONNX graphs against ONNX Runtime and PyTorch: free sizes, layouts and gradients."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from onnx import TensorProto, helper
from onnx.helper import make_node
from torch import nn

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.onnx_models import model_of, onnx_runtime


def assert_like_onnx_runtime(model, *calls):
    loaded = load(model)
    for feeds in calls:
        for found, expected in zip(loaded.run(feeds), onnx_runtime(model, feeds), strict=True):
            assert found.shape == expected.shape
            assert_allclose(found.data, expected, atol=2e-5)
    return loaded.explain(calls[0])


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_an_exported_network_matches_torch_on_any_size_and_trains(tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(2, 6, 3, 2, 1, padding_mode="reflect"), nn.BatchNorm2d(6), nn.PReLU(6)),
        *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.Conv2d(6, 6, 3, padding=1, groups=6)),
        *(nn.InstanceNorm2d(6, affine=True), nn.ConvTranspose2d(6, 4, 3, 2, groups=2)),
        *(nn.BatchNorm2d(4), nn.AvgPool2d(3, 2, 1, count_include_pad=False)),
    )
    for weight in net.parameters():  # the exporter would merge equal ones
        nn.init.normal_(weight, std=0.5)
    net(torch.randn(4, 2, 9, 9))  # so that the running statistics are not the identity
    options = {"dynamic_axes": {"x": [0, 2, 3]}, "dynamo": False, "do_constant_folding": False}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 2, 9, 9),)
        torch.onnx.export(net.eval(), example, tmp_path / "m.onnx", input_names=["x"], **options)
    model = lt.load_model(tmp_path / "m.onnx")
    for x in (noise(2, 2, 13, 10), noise(1, 2, 8, 23)):
        expected = net(torch.tensor(x))
        assert_allclose(model.run({"x": x})[0].data, expected.detach(), atol=2e-5)
    assert "Python" not in model.explain({"x": x})
    (expected**2).sum().backward()
    found = lt.grad(lambda model: lt.sum(model.run({"x": x})[0] ** 2))(model).weights
    for name, weight in net.named_parameters():
        if name in found:
            assert_allclose(found[name], weight.grad, atol=1e-3, rtol=1e-3)
    assert {"0.weight", "1.weight", "4.weight", "6.weight"} <= found.keys()


def test_layers_pass_on_their_values_with_no_transposing():
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("BatchNormalization", ["a", *["v"] * 4], ["b"]),
        make_node("Relu", ["b"], ["c"]),
        make_node("Conv", ["c", "w"], ["d"]),
        make_node("Tanh", ["d"], ["e"]),
        make_node("Transpose", ["e"], ["y"], perm=[0, 2, 3, 1]),
    ]
    feeds, weights = {"x": noise(2, 4, 7, 6)}, {"w": noise(4, 4, 2, 2), "v": abs(noise(4))}
    text = assert_like_onnx_runtime(model_of(nodes, feeds, ["y"], weights), feeds)
    assert "Runs as: native [stage x3, product x2]" in text  # x's transpose and two activations


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_follows_the_length(auto_pad):
    node = make_node("Conv", ["x", "w"], ["y"], auto_pad=auto_pad, strides=[3])
    calls = [{"x": noise(2, 3, length)} for length in (6, 7, 8, 10, 1)]
    assert_like_onnx_runtime(model_of([node], calls[0], ["y"], {"w": noise(5, 3, 4)}), *calls)


def with_shapes(model, feeds):
    for declared, value in zip(model.graph.input, feeds.values(), strict=True):
        for axis, size in zip(declared.type.tensor_type.shape.dim, value.shape, strict=True):
            axis.dim_value = size
    return model


@pytest.mark.parametrize(
    "indices",
    [
        [1, 3, 5],
        [[0], [2]],
        [[0, 2], [1, 3], [2, 4]],
        [[1, 2, 3]],
        [0, 1, 3],
        [3, 1],
        [[0, 1], [1, 3]],
    ],
)
def test_stored_indices_gather_the_same_whether_even_or_not(indices):
    node, feeds = make_node("Gather", ["x", "at"], ["y"], axis=1), {"x": noise(2, 6, 3)}
    assert_like_onnx_runtime(
        with_shapes(model_of([node], feeds, ["y"], {"at": indices}), feeds), feeds
    )


@pytest.mark.parametrize(
    "indices", [[[0]], [[1], [2]], [[[1, 2], [1, 3]], [[2, 2], [2, 3]]], [[1, 3], [1, 2]], [[-1]]]
)
def test_stored_indices_scatter_the_same_whether_a_box_or_not(indices):
    at, x = np.array(indices), noise(4, 5, 2)
    feeds = {"x": x, "new": noise(*at.shape[:-1], *x.shape[at.shape[-1] :])}
    model = model_of([make_node("ScatterND", ["x", "at", "new"], ["y"])], feeds, ["y"], {"at": at})
    assert "Python" not in assert_like_onnx_runtime(with_shapes(model, feeds), feeds)


def test_a_scatter_out_of_range_raises():
    feeds = {"x": noise(2, 3), "at": np.array([[0, 3]]), "new": noise(1)}
    with pytest.raises(IndexError):
        load(model_of([make_node("ScatterND", list(feeds), ["y"])], feeds, ["y"])).run(feeds)


@pytest.mark.parametrize("kind", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
@pytest.mark.parametrize("is_raw", [False, True])
def test_narrow_weights_are_widened(kind, is_raw):
    values = np.array([1.5, -0.375, 1024], helper.tensor_dtype_to_np_dtype(kind))
    model = model_of([make_node("Neg", ["w"], ["y"])], {}, ["y"])
    stored = helper.make_tensor("w", kind, [3], values.tobytes() if is_raw else values, is_raw)
    model.graph.initializer.append(stored)
    (y,) = load(model).run({})
    assert (y.dtype, y.data.tolist()) == (np.float32, [-1.5, 0.375, -1024])


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Conv", ["x", "w"], ["y"], group=2), "does not fit W"),
        (make_node("Conv", ["x", "w"], ["y"], strides=[0]), "needs a positive entry"),
        (make_node("Conv", ["x", "w"], ["y"], pads=[2**40, 0]), "out of all proportion"),
        (make_node("Conv", ["x", "w"], ["y"], auto_pad="FULL"), "auto_pad is 'FULL'"),
        (make_node("Conv", ["x", "w"], ["y"], pads=[2**40, 0], strides=[2**41]), "proportion"),
        (make_node("ConvTranspose", ["x", "w"], ["y"], strides=[2**40]), "out of all proportion"),
        (make_node("MaxPool", ["x"], ["y"], kernel_shape=[9]), "the window spans"),
        (make_node("InstanceNormalization", ["x", "w", "w"], ["y"]), "X has 3 channels"),
    ],
)
def test_a_node_that_does_not_fit_is_refused(node, message):
    feeds = {"x": noise(1, 3, 5)}
    with pytest.raises(ValueError, match=message):
        load(model_of([node], feeds, ["y"], {"w": noise(3, 3, 2)})).run(feeds)
