"""The onnx package's own node tests, for every op that the manual lists.

One for each op runs by default, and the other thousand with `-m thorough`.
"""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from lodtensor.interop.onnx import load
from lodtensor.interop.onnx.control import CONTROLS
from lodtensor.interop.onnx.table import TRANSLATIONS

MANUAL = (Path(__file__).parent.parent / "docs/onnx.md").read_text()
TABLE = MANUAL.partition("| Family | Ops |")[2].partition("\n\n")[0]
LISTED = set(re.findall(r"`([A-Z]\w+)`", TABLE))
HALVES = "float16", "bfloat16"
# What the manual says is refused, and the words that must say so.
REFUSALS = "element type|training_mode|opset 8|unsupported ONNX ops: (Optional|Sequence)"


def cases():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        every = collect_testcases(None)
    single = (each for each in every if len(each.model.graph.node) == 1)
    chosen = (each for each in single if each.model.graph.node[0].op_type in LISTED)
    named = {each.name: each for each in chosen if "expanded" not in each.name}
    last = {each.model.graph.node[0].op_type: name for name, each in named.items()}
    return [
        pytest.param(each, id=name, marks=[] if name in last.values() else pytest.mark.thorough)
        for name, each in named.items()
    ]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def widened(array):
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.name in HALVES else array


def test_the_manual_lists_every_op():
    assert TRANSLATIONS.keys() | CONTROLS.keys() == LISTED


def check_node(case, run):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    inputs, expected = (list(map(as_array, each)) for each in case.data_sets[0])
    feeds = {each.name: value for each, value in zip(model.graph.input, inputs, strict=True)}
    try:
        found = run(load(model), {name: widened(value) for name, value in feeds.items()})
    except ValueError as error:
        if not re.search(REFUSALS, str(error)):
            raise
        return
    names = {np.asarray(each).dtype.name for each in (*inputs, *expected)}
    rtol = 2e-2 if "bfloat16" in names else 4e-3 if "float16" in names else 1e-4
    rtol = 1e-3 if "averagepool" in case.name else rtol  # one answer has just four digits
    for ours, theirs in zip(found, map(widened, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert_allclose(ours.data, theirs, rtol=rtol, atol=rtol / 5)


@pytest.mark.filterwarnings("ignore:This model runs node by node")
@pytest.mark.parametrize("case", cases())
def test_a_node_gives_the_expected_answer_or_is_clearly_refused(case):
    check_node(case, lambda model, feeds: model.run(feeds))
