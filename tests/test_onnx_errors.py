"""Broken ONNX files and wrong feeds give clear errors."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from onnx import helper

import lodtensor as lt
from lodtensor.interop.onnx import load
from tests.onnx_models import Tagger, export, model_of, recurrent_model, words_and_lengths

X = {"x": np.ones((2, 3), np.float32)}
node = helper.make_node


def test_all_unsupported_ops_are_listed():
    nodes = [
        node("Det", ["x"], ["a"]),
        node("Relu", ["a"], ["b"], domain="other"),
        node("DFT", ["b"], ["y"]),
    ]
    with pytest.raises(ValueError, match="unsupported ONNX ops: DFT, Det, other.Relu"):
        load(model_of(nodes, X, ["y"]))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["w"], ["y"])], "reads {'w'}"),
        ([node("Relu", ["x"], ["z"])], "provides its outputs {'y'}"),
        ([node("Relu", ["x"], ["y"])] * 2, "written only once"),
        ([node("Relu", ["x"], ["y"], slope=1.0)], "malformed.*slope"),
        ([node("Add", ["x"], ["y"])], "Add node 'y' is malformed"),
        ([node("Constant", [], ["y"], value_string="a")], "not supported.*value_string"),
        ([node("RNN", ["x"] * 3, ["y"], direction="up")], "direction is 'up'"),
        ([node("RNN", ["x"] * 3, ["y"], activations=["Gelu"])], "no activation 'Gelu'"),
        ([node("RNN", ["x"] * 3, ["y"], activations=["ScaledTanh"])], "needs activation_alpha"),
        ([node("GRU", ["x"] * 3, ["y"], activations=["Tanh"])], "needs 2 for each direction"),
    ],
)
def test_an_inconsistent_graph_is_refused_at_load(nodes, message):
    with pytest.raises(ValueError, match=message):
        load(model_of(nodes, X, ["y"]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": np.ones((7, 3), np.float32)}, ValueError, r"'x' must be float32\[\?, \?, \?\]"),
        ({"x": np.ones((7, 3, 4), np.float32)}, ValueError, r"'rnn': X is float32\[7, 3, 4\]"),
        (
            {"x": lt.LoDTensor.from_sequences([np.ones((2, 3))])},
            ValueError,
            "each of the 1 sequences",
        ),
        ({"h": np.ones((1, 2, 5), np.float32)}, ValueError, "initial_h is"),
        ({"lengths": [1.0, 2.0, 3.0]}, ValueError, "must be int32"),
        ({"lengths": [1, 2, 2**32]}, ValueError, "must fit int32"),
        ({"lengths": [1, 2]}, ValueError, "must be 3 integers"),
        ({"lengths": [1, 2, 8]}, IndexError, "none can exceed the padded length"),
        ({"more": 1}, ValueError, "needs a dict of the feeds"),
    ],
)
def test_a_wrong_feed_is_explained(change, error, message):
    model, feeds = recurrent_model("GRU")
    with pytest.raises(error, match=message):
        load(model).run(feeds | change)


def test_an_unknown_fetch_is_named():
    model, feeds = recurrent_model("GRU")
    with pytest.raises(ValueError, match=r"no variables \['why'\]"):
        load(model).run(feeds, fetch=["why"])


@pytest.mark.parametrize("dims", [[2**40, 2**20], [-1, 15, 3], [1, 15, 2]])
def test_a_tensor_must_hold_what_it_claims(dims):
    model, _ = recurrent_model("GRU")
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match="The tensor 'W'"):
        load(model)


@pytest.mark.parametrize(
    "nodes",
    [
        [node("ConstantOfShape", ["huge"], ["y"])],
        [node("Expand", ["x", "huge"], ["y"])],
        [node("Range", ["one", "far", "one"], ["y"])],
        [node("Tile", ["x", "often"], ["y"])],
    ],
)
def test_a_huge_result_is_refused_before_it_is_allocated(nodes):
    stored = {"huge": [2**45, 1, 1], "often": [2**25, 2**25], "one": 1, "far": 2**50}
    with pytest.raises(ValueError, match="out of all proportion"):
        load(model_of(nodes, X, ["y"], stored)).run(X)


@pytest.fixture
def external(tmp_path):
    """Writes a model whose weights lie beside it, and changes where it says that they are."""
    (tmp_path / "model").mkdir()
    path, model = tmp_path / "model" / "gru.onnx", recurrent_model("GRU")[0]
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "outside").write_bytes((path.parent / "data").read_bytes())
    (path.parent / "link").symlink_to(tmp_path / "outside")

    def write(**entries):
        for entry in model.graph.initializer[0].external_data:
            entry.value = entries.get(entry.key, entry.value)
        path.write_bytes(model.SerializeToString())
        return path

    return write


def test_external_data_is_read_from_the_models_folder(external):
    assert_array_equal(load(external()).weights["R"], load(recurrent_model("GRU")[0]).weights["R"])
    with pytest.raises(ValueError, match="Pass the model's path"):
        load(onnx.load(external(), load_external_data=False))


@pytest.mark.parametrize("location", ["../outside", "{}/outside", "link", "missing", "."])
def test_external_data_never_leads_outside(external, location, tmp_path):
    with pytest.raises(ValueError, match="no file inside the model's folder"):
        load(external(location=location.format(tmp_path)))


@pytest.mark.parametrize("entries", [{"offset": "-4"}, {"offset": "9999"}, {"length": "9" * 15}])
def test_external_sizes_are_checked(external, entries):
    with pytest.raises(ValueError, match="needs 180 bytes"):
        load(external(**entries))


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    path = export(Tagger("GRU"), tmp_path_factory.mktemp("onnx") / "tagger.onnx")
    return path, path.read_bytes()


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused(tagger, share):
    path, whole = tagger
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(ValueError, match="truncated"):
        load(path)


def failure_of(source):
    """The error of loading and running a model, if it is one of those that explain themselves."""
    try:
        results = load(source).run(words_and_lengths([2, 4, 3]))
    except (ValueError, IndexError, TypeError) as error:
        return str(error)
    assert all(np.asarray(each).shape == each.shape for each in results)
    return None


def is_explained(failure):
    words = "node", "model", "tensor", "input", "feed", "embedding", "sequence_", "out of bounds"
    return failure is None or any(word in failure for word in words)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_a_changed_byte_gives_a_result_or_an_explanation(tagger, seed):
    (path, whole), rng = tagger, np.random.default_rng(seed)
    changed = bytearray(whole)
    changed[rng.integers(len(whole))] = rng.integers(256)
    path.write_bytes(changed)
    assert is_explained(failure_of(path))


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.sampled_from([-(2**62), -7, -1, 0, 1, 2, 3, 11, 2**31, 2**62]))
def test_a_changed_number_or_wire_gives_a_result_or_an_explanation(tagger, seed, number):
    model, rng = onnx.ModelProto.FromString(tagger[1]), np.random.default_rng(seed)
    at = rng.integers(1, len(model.graph.node))
    target = model.graph.node[at]
    if target.input and (not target.attribute or rng.random() < 0.5):
        target.input[rng.integers(len(target.input))] = model.graph.node[rng.integers(at)].output[0]
    else:
        attribute = target.attribute[rng.integers(len(target.attribute))]
        if attribute.HasField("t"):
            attribute.t.raw_data = np.int64(number).tobytes() + attribute.t.raw_data[8:]
        elif attribute.ints:
            attribute.ints[0] = number
        else:
            attribute.i = number
    assert is_explained(failure_of(model))
