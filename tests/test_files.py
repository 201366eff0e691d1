"""`save`, `load`, `export` and the files of format version 1."""

import contextlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import lodtensor as lt
from lodtensor.interop.files.programs import OPS
from tests.helpers import assert_trees_close, ragged

VERSION_1 = Path(__file__).parent / "fixtures" / "version_1"
WORDS = lt.LoDTensor.from_sequences([[1, 2, 3], [], [8, 0]])


class Tagger(lt.nn.Module):
    def __init__(self, seed=0):
        self.embedding = lt.nn.Embedding(9, 4, rng=seed)
        self.lstm = lt.nn.LSTM(4, 3, bidirectional=True, rng=seed)
        self.out, self.crf = lt.nn.Linear(6, 2, rng=seed), lt.nn.CRF(2, rng=seed)
        self.activation = lt.tanh

    def __call__(self, words):
        scores = self.activation(self.out(self.lstm(self.embedding(words))[0]))
        return {
            "tags": self.crf.decode(scores),
            "mean": lt.sequence_pool(lt.softmax(scores), "mean"),
        }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_tree_comes_back_whole(path, rng):
    w = lt.parameter(np.eye(3)[::-1])
    x = ragged(rng, [[2, 0], [0, 3]], 2).astype(np.float32)[..., ::-1]
    lt.save(
        path,
        {"x": x, 7: [w, w, np.array(True)], "é/.": (None, "text", 2**70, float("inf")), "rng": rng},
    )
    loaded = lt.load(path)
    assert loaded.pop("rng").random() == rng.random()
    assert_trees_close(loaded, [x, w, w, np.array(True)], 0)
    assert loaded["é/."] == (None, "text", 2**70, float("inf"))
    assert loaded[7][0] is loaded[7][1]
    assert [type(each) for each in loaded[7]] == [lt.Parameter, lt.Parameter, np.ndarray]


def test_built_in_layers_need_no_template(path, rng):
    layers = [lt.nn.GRU(3, 4, 2, reset_after=False), lt.nn.IndRNN(3, 4), lt.nn.AttentionLSTM(3, 4)]
    x = ragged(rng, [3, 1], 3)
    expected = [layer(x) for layer in layers]
    lt.save(path, layers)
    assert_trees_close([layer(x) for layer in lt.load(path)], expected, 0)


def test_your_own_class_needs_like(path):
    lt.save(path, Tagger(0))
    template = Tagger(1)
    assert_trees_close(lt.load(path, like=template)(WORDS), Tagger(0)(WORDS), 0)
    assert_trees_close(template, Tagger(1), 0)
    with pytest.raises(ValueError, match="Tagger.*like="):
        lt.load(path)
    template.out = lt.nn.Linear(6, 5)
    with pytest.raises(ValueError, match=r"out: weight has shape \(2, 6\), but in like= \(5, 6\)"):
        lt.load(path, like=template)
    del template.out
    with pytest.raises(ValueError, match="in like= it holds"):
        lt.load(path, like=template)


@pytest.mark.parametrize("together", [True, False])
def test_a_loaded_optimizer_trains_the_loaded_model(together, path):
    def train(model, optimizer):
        optimizer.step(lt.grad(lambda model: lt.sum(model(WORDS)["mean"] ** 2))(model))
        return model

    def optimizer_for(model):
        return lt.nn.Adam(model, lt.nn.cosine_schedule(0.1, 5))

    model, fresh = Tagger(0), Tagger(1)
    train(model, optimizer := optimizer_for(model))
    if together:
        lt.save(path, (optimizer, model))
        resumed, loaded = lt.load(path, like=(optimizer_for(fresh), fresh))
    else:
        lt.save(path, model)
        loaded = lt.load(path, like=fresh)
        lt.save(path, optimizer)
        resumed = lt.load(path, like=optimizer_for(loaded))
    assert_trees_close(train(loaded, resumed), train(model, optimizer), 0)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    lt.save(path, [1])
    with pytest.raises(TypeError, match="bad is a set"):
        lt.save(path, {"bad": {1}})

    def disk_full(arrays, draft, metadata):
        Path(draft).write_bytes(b"half")
        raise OSError("disk full")

    monkeypatch.setattr("safetensors.numpy.save_file", disk_full)
    with pytest.raises(OSError, match="disk full"):
        lt.save(path, [2])
    assert (lt.load(path), list(path.parent.iterdir())) == ([1], [path])


def test_an_export_runs_on_any_batch(path):
    tagger = Tagger()
    lt.export(path, tagger, words=WORDS[:1])
    model = pickle.loads(pickle.dumps(lt.load_model(path)))
    assert (model.feeds, model.fetches) == (("words",), ("tags", "mean"))
    assert_trees_close(model.run({"words": WORDS.astype(np.int32)}), tagger(WORDS), 1e-6)
    assert_trees_close(model.run({"words": WORDS}, fetch=["mean"]), [tagger(WORDS)["mean"]], 1e-6)
    gradient = lt.grad(lambda model: lt.sum(model.run({"words": WORDS})[1] ** 2))(model)
    assert all(each.any() for each in gradient.state_dict().values() if each.shape != (4, 2))
    for feeds in ({}, {"words": WORDS.data}, {"words": WORDS * 1.0}, {"words": WORDS, "x": WORDS}):
        with pytest.raises(ValueError, match="feed"):
            model.run(feeds)


def test_an_export_of_dense_inputs_frees_time_and_batch(path, rng):
    gru, scale = lt.nn.GRU(3, 4, 2), np.arange(4, dtype=np.float32)

    def function(a, b):
        y, state = gru(a, b)
        return y * scale, state, lt.mean(y)

    lt.export(path, function, x=np.zeros((2, 1, 3), "f"), state=np.zeros((2, 1, 4), "f"))
    feeds = {"x": rng.normal(size=(5, 6, 3)), "state": rng.normal(size=(2, 6, 4))}
    assert_trees_close(lt.load_model(path).run(feeds), function(*feeds.values()), 1e-6)


def test_randomness_cannot_be_exported(path, rng):
    with pytest.raises(TypeError, match="BernoulliOp"):
        lt.export(path, lambda x: lt.dropout(x, 0.5, rng), x=np.ones((2, 2)))


def test_an_export_takes_dense_input_with_several_free_axes(rng, tmp_path):
    def function(x):
        return lt.softmax(lt.layer_norm(x))

    lt.export(tmp_path / "model", function, x=np.ones((2, 3, 4, 5)))
    x = rng.normal(size=(3, 1, 2, 5))
    assert_allclose(lt.load_model(tmp_path / "model").run({"x": x})[0], function(x))


def test_a_checkpoint_keeps_a_score_and_a_history_that_its_template_lacks(tmp_path):
    lt.save(tmp_path / "run", {"best": np.mean([1.0, 2.0]), "history": [1.0, 2.0], "epoch": 2})
    found = lt.load(tmp_path / "run", like={"best": 1e9, "history": [], "epoch": np.int64(0)})
    assert found == {"best": 1.5, "history": [1.0, 2.0], "epoch": 2}


def test_an_export_takes_ids_of_any_integer_dtype(tmp_path):
    lt.export(tmp_path / "model", lambda ids: lt.embedding(ids, np.eye(300)), ids=np.uint8([1]))
    assert lt.load_model(tmp_path / "model").run({"ids": [299]})[0].data[0, 299] == 1


def test_files_of_version_1_still_open():
    saved = lt.load(VERSION_1 / "tree.safetensors")
    for layer, expected in zip(saved["layers"], saved["outputs"], strict=True):
        assert_allclose(layer(saved["x"])[0].data, expected, atol=1e-5)
    assert saved["optimizer"].model is not None
    saved["optimizer"].step(lt.grad(lambda m: lt.sum(m(saved["x"])[0]))(saved["layers"][0]))
    assert saved["optimizer"].steps == 2
    model = lt.load_model(VERSION_1 / "model.safetensors")
    assert_trees_close(model.run({"words": saved["words"]}), saved["fetched"], 1e-5)


def test_the_ops_of_version_1_keep_their_attributes():
    recorded = json.loads((VERSION_1 / "ops.json").read_text())
    assert set(recorded) <= OPS
    for name, attributes in recorded.items():
        assert set(attributes) <= set(lt.Op.classes[name].attribute_names)


def rewritten(source, target, **changes):
    with safetensors.safe_open(source, "numpy") as file:
        save_file(load_file(source), target, file.metadata() | changes)
    return target


def test_files_that_are_not_ours(path):
    source = VERSION_1 / "tree.safetensors"
    with pytest.raises(ValueError, match="format version 3.*Upgrade"):
        lt.load(rewritten(source, path, version="3"))
    with pytest.raises(ValueError, match="open it with lt.load\\."):
        lt.load_model(source)
    path.write_bytes(source.read_bytes()[:-10])
    with pytest.raises(ValueError, match="truncated"):
        lt.load(path)
    save_file({"w": np.ones(1)}, path)
    with pytest.raises(ValueError, match="not written by lodtensor"):
        lt.load(path)
    with pytest.raises(FileNotFoundError):
        lt.load_model(path.parent / "missing")


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        yield from places(node[key]) if isinstance(node[key], dict | list) else ()


@settings(max_examples=150)
@given(
    name=st.sampled_from(["tree", "model"]),
    where=st.integers(0, 10**6),
    value=st.sampled_from(
        [None, -1, 0, 3, 10**12, 1.5, [], [10**12], {}, "in0", "exit()", "object"]
    ),
)
def test_a_damaged_description_gives_an_error_or_a_result(name, where, value, tmp_path_factory):
    source = VERSION_1 / f"{name}.safetensors"
    with safetensors.safe_open(source, "numpy") as file:
        content = json.loads(file.metadata()["content"])
    everywhere = list(places(content))
    node, key = everywhere[where * 7919 % len(everywhere)]
    node[key] = value
    path = rewritten(
        source, tmp_path_factory.getbasetemp() / "damaged", content=json.dumps(content)
    )
    try:
        loaded = lt.load(path) if name == "tree" else lt.load_model(path)
    except ValueError as error:
        assert "damaged" in str(error)  # noqa: PT017 (it names the file)
        return
    with contextlib.suppress(ValueError, TypeError, IndexError):
        assert name == "tree" or loaded.run({"words": WORDS}) is not None


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_a_loaded_parameter_changes_only_by_an_update(shape, tmp_path):
    lt.save(tmp_path / "table", lt.parameter(np.zeros(shape)))
    table = lt.load(tmp_path / "table")
    with pytest.raises(ValueError, match="WRITEABLE"):
        table.data.setflags(write=True)
    table.assign_rows(np.array([1]), np.ones(shape)[:1])
    assert table.data.reshape(6, -1)[:, 0].tolist() == [0, 1, 0, 0, 0, 0]
