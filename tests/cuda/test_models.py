"""Loaded models on the GPU."""

import pytest

import lodtensor as lt
from tests.cuda.compare import moved
from tests.helpers import assert_trees_close
from tests.onnx_models import Tagger, export, words_and_lengths
from tests.test_paddle_models import MODELS, NAMES, recorded


def assert_runs_on_gpu(path, feeds):
    expected = lt.load_model(path).run(feeds)
    found = lt.load_model(path).to("cuda").run(moved(feeds, "cuda"))
    assert {each.device for each in found} == {"cuda"}
    assert_trees_close(moved(found, "cpu"), expected, 2e-5)


def test_an_onnx_export_of_packed_input(tmp_path):
    assert_runs_on_gpu(export(Tagger("RNN"), tmp_path / "model.onnx"), words_and_lengths([2, 3, 1]))


@pytest.mark.parametrize("name", NAMES)
def test_a_paddle_program(name):
    assert_runs_on_gpu(MODELS / name, recorded(name, "in."))
