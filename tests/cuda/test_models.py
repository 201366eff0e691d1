"""Loaded models on the GPU."""

import numpy as np
import pytest
from onnx import helper

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.cuda.compare import assert_same_on_gpu, moved, thorough
from tests.helpers import assert_trees_close
from tests.onnx_models import Tagger, export, model_of, words_and_lengths
from tests.onnx_text import opened
from tests.test_frame_layers import FRAME
from tests.test_onnx_nodes import cases, check_node
from tests.test_onnx_ragged import KERAS, ragged, words
from tests.test_paddle_models import MODELS, NAMES, recorded


def assert_runs_on_gpu(path, feeds):
    expected = lt.load_model(path).run(feeds)
    found = lt.load_model(path).to("cuda").run(moved(feeds, "cuda"))
    assert {each.device for each in found} == {"cuda"}
    assert_trees_close(moved(found, "cpu"), expected, 2e-5)


def test_an_onnx_export_of_packed_input(tmp_path):
    assert_runs_on_gpu(export(Tagger("RNN"), tmp_path / "model.onnx"), words_and_lengths([2, 3, 1]))


@pytest.mark.parametrize("at", [-1, [2, 0], [[0, 2], [2, -1]]])
def test_a_gather_with_indices_of_any_rank(at, rng):
    feeds, node = (
        {"x": rng.normal(size=(2, 3, 4))},
        helper.make_node("Gather", ["x", "at"], ["y"], axis=1),
    )
    model = load(model_of([node], feeds, ["y"], {"at": at}))
    assert np.array_equal(model.run(feeds)[0], feeds["x"][:, at])
    assert_same_on_gpu(model.run, feeds)


@pytest.mark.parametrize("name", [NAMES[0], *map(thorough, NAMES[1:])])
def test_a_paddle_program(name):
    assert_runs_on_gpu(MODELS / name, recorded(name, "in."))


@pytest.mark.parametrize("name", ["gru", "masked_lstm"])
def test_a_ragged_feed(name, rng):
    x = ragged(rng, 3, [2, 0, 3]) if name == "gru" else words(rng, [2, 0, 3], np.int32)
    assert_runs_on_gpu(KERAS / f"keras3_{name}.onnx", {"x": x})


@pytest.mark.parametrize("bands", [1, 2])
def test_a_model_as_a_layer(bands, rng):
    weights = {name: rng.normal(size=(1, 12, n)).astype("f4") for name, n in (("w", 3), ("r", 4))}
    layer = opened(FRAME.format(bands=bands), **weights)[0].as_layer({"h": "next"}, {"gain": 0.5})
    x = lt.LoDTensor.from_lengths(rng.normal(size=(3, bands, 3)).astype("f4"), [2, 0, 1])
    expected = layer({"x": x}), layer.step({"x": x.data})
    x = x.to("cuda")
    found = layer.to("cuda")({"x": x}), layer.step({"x": x.data})
    assert_trees_close(moved(found, "cpu"), expected, 2e-5)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:This model runs node by node")
@pytest.mark.parametrize("case", cases())
def test_onnxs_own_node_tests(case, monkeypatch):
    monkeypatch.setattr("tests.cuda.assembly.assert_lean", lambda *_: None)  # powers use float64
    check_node(case, lambda model, feeds: moved(model.to("cuda").run(moved(feeds, "cuda")), "cpu"))
