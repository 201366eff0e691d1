"""ONNX models, against the onnx package's own cases, ONNX Runtime and PyTorch."""

import pickle
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper, numpy_helper

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.helpers import assert_trees_close, check_gradient
from tests.onnx_models import (
    Tagger,
    export,
    model_of,
    onnx_runtime,
    recurrent_model,
    words_and_lengths,
)


def assert_all_close(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours.data, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {}),
        ("RNN", {"clip": 0.5}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.5}),
        ("LSTM", {}),
        ("LSTM", {"peepholes": True, "clip": 0.5}),
        ("LSTM", {"peepholes": True, "input_forget": 1}),
    ],
)
def test_recurrent_nodes_match_onnx_runtime_on_unequal_lengths(kind, options, direction):
    model, feeds = recurrent_model(kind, direction=direction, **options)
    assert_all_close(load(model).run(feeds), onnx_runtime(model, feeds))


@pytest.mark.parametrize(
    ("kind", "activations", "alphas", "betas"),
    [
        ("GRU", ["HardSigmoid", "Softsign", "Sigmoid", "LeakyRelu"], [0.3, 0.1], [0.4]),
        ("GRU", ["Sigmoid", "Elu", "Sigmoid", "ThresholdedRelu"], [0.7, 0.2], []),
        ("LSTM", ["HardSigmoid", "Relu", "Tanh", "Sigmoid", "Tanh", "Softplus"], [], []),
        ("LSTM", ["Sigmoid", "ScaledTanh", "Affine"] * 2, [1.5, 0.5, 1, 2], [0.7, 0.1, 2, 0]),
        ("RNN", ["Relu", "Sigmoid"], [], []),
    ],
)
def test_other_activations_match_onnx_runtime(kind, activations, alphas, betas):
    numbers = {"activation_alpha": alphas, "activation_beta": betas}
    options = {name: list(map(float, each)) for name, each in numbers.items() if each}
    model, feeds = recurrent_model(
        kind, direction="bidirectional", activations=activations, **options
    )
    assert_all_close(load(model).run(feeds), onnx_runtime(model, feeds), 1e-4)


def test_layout_swaps_batch_and_time():
    model, feeds = recurrent_model("LSTM", direction="bidirectional")
    y, h, c = onnx_runtime(model, feeds)
    swapped = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in feeds.items()}
    found = load(recurrent_model("LSTM", direction="bidirectional", layout=1)[0]).run(swapped)
    assert_all_close(found, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_padding_is_never_read_and_an_empty_sequence_keeps_its_state():
    proto, feeds = recurrent_model("GRU", lengths=(2, 0, 7))
    y, h = load(proto).run(feeds)
    feeds["x"][2:, 0] = feeds["x"][:, 1] = np.nan
    assert_all_close(load(proto).run(feeds), [y.data, h.data], 0)
    assert_array_equal(h.data[:, 1], feeds["h"][:, 1])
    assert not y.data[:, :, 1].any()


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (7, 0)])
def test_an_empty_batch_is_ordinary_input(steps, batch):
    proto, feeds = recurrent_model("GRU", lengths=[0] * batch)
    y, h = load(proto).run(feeds | {"x": feeds["x"][:steps]})
    assert y.shape == (steps, 1, batch, 5)
    assert_array_equal(h, feeds["h"])


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    module = Tagger("LSTM", num_layers=2, bidirectional=True)
    return module, export(module, tmp_path_factory.mktemp("onnx") / "tagger.onnx")


def test_every_recurrence_of_a_model_is_fused(tagger):
    model = load(tagger[1])
    report = model.explain(words_and_lengths([4, 2, 3]))
    assert len(re.findall(r"memories=2.*\) fused: ", report)) == 4


def test_a_model_pickles_and_fetches_any_variable(tagger):
    model, feeds = load(tagger[1]), words_and_lengths([4, 2])
    copy = pickle.loads(pickle.dumps(model))
    assert_all_close(copy.run(feeds), [each.data for each in model.run(feeds)], 0)
    (rows,) = copy.run(feeds, fetch=["/table/Gather_output_0"])
    assert_array_equal(rows, tagger[0].table.weight.detach().numpy()[feeds["words"]])


def test_fine_tuning_follows_pytorchs_gradient(tagger):
    (module, path), feeds = tagger, words_and_lengths([2, 5, 3])
    model = load(path)
    step = lt.value_and_grad(lambda model, feeds: -lt.mean(model.run(feeds)[0][..., 0]))
    loss, gradients = step(model, feeds)
    theirs = -module(*map(torch.from_numpy, feeds.values()))[0][..., 0].mean()
    (expected,) = torch.autograd.grad(theirs, module.table.weight)
    assert_allclose(gradients.weights["table.weight"], expected, atol=1e-7, rtol=1e-3)
    assert_trees_close(lt.compile(step)(model, feeds), (loss, gradients), 1e-5)
    lt.nn.Adam(model, lr=0.01).step(gradients)
    assert -model.run(feeds)[0].data[..., 0].mean() < float(loss)


def test_gradients_of_a_node_match_finite_differences():
    options = {"peepholes": True, "clip": 1.5, "direction": "reverse"}
    proto, feeds = recurrent_model("LSTM", dtype=np.float64, **options)
    check_gradient(lambda model, x: model.run(feeds | {"x": x}), load(proto), feeds["x"])


@pytest.mark.parametrize("kind", ["GatherND", "GatherElements"])
def test_an_index_past_its_own_axis_is_refused(kind):
    feeds = {"x": np.ones((3, 2), np.float32), "at": np.array([[0, 2]])}
    node = helper.make_node(kind, list(feeds), ["y"], **{} if kind == "GatherND" else {"axis": 1})
    with pytest.raises(IndexError, match="must be in"):
        load(model_of([node], feeds, ["y"])).run(feeds)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_keeps_ties_in_order(largest):
    feeds = {"x": np.array([3, 1, 3, 7, 1, -2], np.float32)}
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"], largest=largest)
    model = model_of([node], feeds, node.output, {"k": [5]})
    assert_all_close(load(model).run(feeds), onnx_runtime(model, feeds), 0)


def test_a_large_constant_is_not_copied_for_each_shape():
    table, feeds = np.arange(2**19), {"ids": np.array([1])}
    node = helper.make_node("Gather", ["table", "ids"], ["y"])
    model = load(model_of([node], feeds, ["y"], {"table": table}))
    model.run(feeds)
    tracemalloc.start()
    for count in range(2, 12):
        assert_array_equal(model.run({"ids": table[:count]})[0], table[:count])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < table.nbytes


def test_a_scatter_counts_from_both_ends_and_has_gradients(rng):
    feeds = {"x": rng.normal(size=5), "at": np.array([-1, 0, 2]), "new": rng.normal(size=3)}
    proto = model_of([helper.make_node("ScatterElements", list(feeds), ["y"])], feeds, ["y"])
    model = load(proto)
    assert_all_close(model.run(feeds), onnx_runtime(proto, feeds), 0)
    reals = {name: feeds[name] for name in ("x", "new")}
    check_gradient(lambda reals: model.run(feeds | reals), reals)
    with pytest.raises(IndexError, match="out of bounds"):
        model.run(feeds | {"at": np.array([-6, 0, 2])})


@pytest.mark.parametrize(
    ("layer", "kind", "options"),
    [
        (lt.nn.LSTM, "LSTM", {"direction": "bidirectional"}),
        (lt.nn.PeepholeLSTM, "LSTM", {"peepholes": True}),
        (lt.nn.GRU, "GRU", {}),
        (lt.nn.GRU, "GRU", {"linear_before_reset": 1}),
        (lt.nn.RNN, "RNN", {"activations": ["Relu"]}),
    ],
)
def test_a_lifted_layer_matches_onnx_runtime(layer, kind, options):
    model, feeds = recurrent_model(kind, **options)
    y, *last = onnx_runtime(model, feeds)
    x = lt.LoDTensor.from_padded(feeds["x"], feeds["lengths"], batch_first=False)
    ours, state = layer.from_onnx(model)(x, (feeds["h"], feeds["c"]) if last[1:] else feeds["h"])
    rows = lt.LoDTensor.from_padded(y.transpose(2, 0, 1, 3).reshape(3, 7, -1), feeds["lengths"])
    assert_allclose(ours.data, rows.data, atol=2e-5)
    assert_all_close(state if last[1:] else [state], last)


def test_a_layer_is_lifted_by_position_or_name_from_computed_weights(tmp_path):
    module = Tagger("LSTM", num_layers=2)
    path = export(module, tmp_path / "model.onnx", do_constant_folding=False)
    for node, suffix in ((0, "_l0"), ("/rnn/LSTM_1", "_l1")):
        for name, value in lt.nn.LSTM.from_onnx(path, node).state_dict().items():
            assert_array_equal(value, module.rnn.state_dict()[name.replace("_l0", suffix)])
    with pytest.raises(ValueError, match="matches 2 .*'/rnn/LSTM', '/rnn/LSTM_1'"):
        lt.nn.LSTM.from_onnx(path)
    with pytest.raises(ValueError, match="matches 0 of the model's GRU nodes"):
        lt.nn.GRU.from_onnx(path)


def test_a_layer_is_lifted_from_a_subgraph():
    model, _ = recurrent_model("GRU")
    expected = lt.nn.GRU.from_onnx(model).state_dict()
    branch, nothing = (helper.make_graph(n, "branch", [], []) for n in (model.graph.node, []))
    choice = helper.make_node("If", ["flag"], ["y"], then_branch=nothing, else_branch=branch)
    model.graph.node[0].CopyFrom(choice)
    np.testing.assert_equal(lt.nn.GRU.from_onnx(model).state_dict(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip": 1.0}, "cannot express its clip"),
        ({"direction": "reverse", "input_forget": 1}, "direction, input_forget"),
        ({"activations": ["Sigmoid", "Relu", "Tanh"]}, "cannot express its activations"),
        ({"peepholes": True}, "use PeepholeLSTM"),
    ],
)
def test_a_layer_refuses_what_it_cannot_express(options, message):
    with pytest.raises(ValueError, match=message):
        lt.nn.LSTM.from_onnx(recurrent_model("LSTM", **options)[0])


def test_a_layer_refuses_a_stored_start_fed_weights_and_other_cells():
    model, feeds = recurrent_model("GRU")
    with pytest.raises(TypeError, match="no node for MinGRU"):
        lt.nn.MinGRU.from_onnx(model)
    del model.graph.initializer[0]
    with pytest.raises(ValueError, match="'W' is not stored"):
        lt.nn.GRU.from_onnx(model)
    model.graph.initializer.append(numpy_helper.from_array(feeds["h"], "h"))
    with pytest.raises(ValueError, match="cannot keep its start 'h'"):
        lt.nn.GRU.from_onnx(model)


def test_importing_lodtensor_imports_neither_onnx_nor_torch():
    code = "import sys, lodtensor.interop.onnx; print({'onnx', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
