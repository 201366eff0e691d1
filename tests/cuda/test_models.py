"""Loaded models on the GPU."""

import numpy as np
import pytest
from onnx import helper

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.cuda.compare import assert_same_on_gpu, moved
from tests.helpers import assert_trees_close
from tests.onnx_models import Tagger, export, model_of, words_and_lengths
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


@pytest.mark.parametrize("name", NAMES)
def test_a_paddle_program(name):
    assert_runs_on_gpu(MODELS / name, recorded(name, "in."))
