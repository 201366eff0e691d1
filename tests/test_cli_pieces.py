"""`lodtensor run` on files of any size, for any model, and what it says of the wrong ones."""

import decimal
import re
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_allclose
from onnx import helper

import lodtensor as lt
from lodtensor.cli import main, parquet
from lodtensor.interop.model import Model
from tests.onnx_models import model_of, onnx_runtime, recurrent_model


@pytest.fixture(autouse=True)
def doubler(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lt.export("model", lambda x: {"y": x * 2}, x=lt.LoDTensor(np.ones((1, 2), "f"), [[0, 1]]))


@pytest.fixture
def batches():
    """Lists the sizes of the batches that have been scored."""
    with mock.patch.object(Model, "run", autospec=True, side_effect=Model.run) as spy:
        yield lambda: [len(x) for c in spy.call_args_list if not (x := c.args[1]["x"]).trace]


def run(arguments):
    return main(["run", *arguments.split()])


def save_tagger():
    """A batch-first GRU, as exporters write one."""
    rng = np.random.default_rng(0)
    weights = {"W": rng.normal(size=(1, 12, 3)).astype("f"), "axis": np.array([1])}
    weights["R"] = rng.normal(size=(1, 12, 4)).astype("f")
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node("GRU", ["steps", "W", "R"], ["states"], hidden_size=4),
        helper.make_node("Squeeze", ["states", "axis"], ["one"]),
        helper.make_node("Transpose", ["one"], ["scores"], perm=[1, 0, 2]),
        helper.make_node("Softmax", ["scores"], ["y"]),
    ]
    model = model_of(nodes, {"x": np.zeros((1, 1, 3), "f")}, ["y"], weights)
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 3
    onnx.save(model, "tagger.onnx")


@pytest.mark.parametrize("lengths", [[3] * 5, [2, 2, 4, 1, 3]], ids=["even", "ragged"])
def test_an_onnx_model_runs_in_batches(lengths, rng, batches):
    save_tagger()
    rows = [rng.normal(size=(n, 3)).astype("f") for n in lengths]
    pq.write_table(pa.table({"x": [each.tolist() for each in rows]}), "in.parquet")
    assert run("tagger.onnx in.parquet -o out.parquet --batch-size 2") == 0
    assert batches() == [2, 2, 1]
    for found, x in zip(pq.read_table("out.parquet")["y"].to_pylist(), rows, strict=True):
        assert_allclose(found, onnx_runtime("tagger.onnx", {"x": x[None]})[0][0], atol=1e-5)


def test_a_file_for_one_sequence_takes_ragged_and_dense_columns(batches):
    feeds = {"x": np.zeros((1, 1), "f"), "gain": np.zeros((1, 1), "f")}
    model = model_of([helper.make_node("Mul", ["x", "gain"], ["y"])], feeds, ["y"])
    x, gain = (each.type.tensor_type.shape.dim for each in model.graph.input)
    x[0].dim_value = gain[0].dim_value = gain[1].dim_value = 1
    onnx.save(model, "one.onnx")
    pq.write_table(pa.table({"x": [[1, 2], [], [3]], "gain": [[2], [3], [4]]}), "in.parquet")
    assert run("one.onnx in.parquet -o out.parquet --batch-size 2") == 0
    assert pq.read_table("out.parquet")["y"].to_pylist() == [[2, 4], [], [12]]
    assert batches() == [2, 1]


def test_time_is_not_taken_for_the_batch(capsys):
    model, feeds = recurrent_model("GRU")
    onnx.save(model, "gru.onnx")
    np.savez("in.npz", **feeds)
    assert run("gru.onnx in.npz -o out.npz --batch-size 2") == 1
    assert "cannot run with --batch-size 2" in capsys.readouterr().err
    assert run("gru.onnx in.npz -o out.npz") == 0
    assert_allclose(np.load("out.npz")["y"], onnx_runtime(model, feeds)[0], atol=1e-5)


def test_dense_feeds_are_cut_with_the_ragged_ones(batches):
    x, gain = (
        lt.LoDTensor(np.ones((4, 2), "f"), [[0, 1, 1, 4]]),
        np.arange(6, dtype="f").reshape(3, 2),
    )
    lt.export("model", lambda x, gain: lt.sequence_pool(x, "sum") * gain, x=x, gain=gain)
    np.savez("in.npz", x=x.data, gain=gain, id=list("abc"), pair=[7, 8], **{"x.lod0": x.lod[0]})
    assert run("model in.npz -o out.npz --batch-size 2") == 0
    assert batches() == [2, 1]
    expected = {"id": list("abc"), "output": [[0, 1], [0, 0], [12, 15]]}
    found = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert found == expected | {"pair": [7, 8]}
    assert run("model in.npz -o out.parquet --batch-size 2") == 0
    assert pq.read_table("out.parquet").to_pydict() == expected


@pytest.mark.parametrize("target", ["out.parquet", "out.npz"])
def test_parts_of_other_types_are_written_as_one(target, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 1)
    Path("in").mkdir()
    pd.DataFrame({"x": [[], [], []], "n": [1, 2, 3]}, pd.RangeIndex(3, name="id")).to_parquet(
        "in/0"
    )
    pd.DataFrame({"x": [[[1, 2]]], "n": [0.5]}, pd.RangeIndex(7, 8, name="id")).to_parquet("in/1")
    assert run(f"model in -o {target} --batch-size 2") == 0
    found = np.load(target) if target == "out.npz" else pq.read_table(target).to_pydict()
    assert (list(found["n"]), list(found["id"])) == ([1, 2, 3, 0.5], [0, 1, 2, 7])
    assert np.ravel(found["y"][-1]).tolist() == [2, 4]


def test_memory_does_not_grow_with_the_file(rng, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_BYTES", 2**20)
    x = lt.LoDTensor.from_lengths(rng.random((6_000_000, 2), "f"), [100] * 60_000)
    pq.write_table(pa.table({"x": x.to_arrow()}), "in.parquet")  # one row group of 48 MB
    before, held, real = pa.total_allocated_bytes(), [], Model.run

    def measured(*arguments):
        held.append(pa.total_allocated_bytes() - before)
        return real(*arguments)

    monkeypatch.setattr(Model, "run", measured)
    assert run("model in.parquet -o out.parquet") == 0
    assert max(held) < x.data.nbytes / 3
    assert pq.ParquetFile("out.parquet").num_row_groups > 20
    assert_allclose(lt.LoDTensor.from_arrow(pq.read_table("out.parquet")["y"]).data, x.data * 2)


def test_a_late_mistake_leaves_no_output(capsys):
    pq.write_table(pa.table({"x": [[[1.0, 2]]] * 5 + [None]}), "in.parquet")
    assert run("model in.parquet -o out.parquet --batch-size 2") == 1
    assert "In the column 'x' of in.parquet: there are 1 nulls" in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["in.parquet", "model"]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[{"a": 1, "b": 2}]], r"structs with the fields \['a', 'b'\]"),
        (["some text"], "strings.*ids"),
        (pa.array(["a", "a"]).dictionary_encode(), "strings"),
        ([[[decimal.Decimal("1.5")] * 2]], "decimals.*Cast"),
    ],
)
def test_a_column_of_the_wrong_type_is_named(column, message, capsys):
    pq.write_table(pa.table({"x": column}), "in.parquet")
    assert run("model in.parquet -o out.parquet") == 1
    assert re.search(f"column 'x' of in.parquet: it holds {message}", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 5, 2)), "padded.*from_padded.*'x.lod0'"),
        (np.array([np.zeros((1, 2)), np.zeros((2, 2))], object), "Python objects.*'x.lod0'"),
        (np.array(["a"]), "strings"),
    ],
)
def test_an_array_of_the_wrong_kind_is_named(array, message, capsys):
    np.savez("in.npz", x=array)
    assert run("model in.npz -o out.npz") == 1
    assert re.search(f"array 'x' of in.npz: .*{message}", capsys.readouterr().err)


def test_files_of_other_frameworks_are_named():
    torch.save({"w": torch.ones(2)}, "new.pt")
    torch.save({"w": torch.ones(2)}, "old.bin", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile("model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", "")
    for path, maker in {"new.pt": "PyTorch", "old.bin": "PyTorch", "model.keras": "Keras"}.items():
        with pytest.raises(ValueError, match=f"{path} is a {maker} .*onnx"):
            lt.load_model(path)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"kind": "GRU"}, "use lt.nn.GRU.from_onnx."),
        ({"kind": "LSTM", "peepholes": True}, "use lt.nn.PeepholeLSTM.from_onnx."),
        ({"kind": "GRU", "clip": 1.0}, "ops: Unheard."),
    ],
)
def test_from_onnx_is_recommended_only_if_it_works(options, ending):
    model, _ = recurrent_model(**options)
    model.graph.node.append(helper.make_node("Unheard", ["y"], ["z"]))
    onnx.save(model, "model.onnx")
    with pytest.raises(ValueError, match=f"{ending}$"):
        lt.load_model("model.onnx")


def pooled(x):
    return lt.sequence_pool(x, "sum")


def scored_in_pairs(function, rows):
    x = lt.LoDTensor.from_sequences(rows)
    lt.export("model", lambda x: {"y": function(x)}, x=x)
    pq.write_table(pa.table({"x": x.to_arrow()}), "in.parquet")
    if run("model in.parquet -o out.parquet --batch-size 2"):
        return None
    return pq.read_table("out.parquet")["y"].to_pylist()


# Each is a function of a batch, and NumPy's for one sequence.
ENTRYWISE = {
    "slice": (
        lambda x: lt.sequence_slice(x, 0, lt.sequence_lengths(x) // 2),
        lambda rows: rows[: len(rows) // 2],
    ),
    "scatter": (
        lambda x: lt.sequence_scatter(pooled(x), lt.argmax(x), x[..., 0]),
        lambda rows: rows.sum(0) + np.bincount(rows.argmax(1), rows[:, 0], 3),
    ),
    "unpad": (
        lambda x: lt.sequence_unpad(pooled(x), lt.sequence_lengths(x) // 2),
        lambda rows: rows.sum(0)[: len(rows) // 2],
    ),
    "mask": (
        lambda x: lt.sequence_mask(lt.sequence_lengths(x), 4, "float32"),
        lambda rows: np.arange(4) < len(rows),
    ),
    "top_k": (lambda x: lt.top_k(pooled(x), 2)[0], lambda rows: np.sort(rows.sum(0))[:0:-1]),
    "labels": (
        lambda x: lt.cross_entropy(pooled(x), lt.sequence_lengths(x) % 3, "none"),
        lambda rows: np.logaddexp.reduce(rows.sum(0)) - rows.sum(0)[len(rows) % 3],
    ),
}


@pytest.mark.parametrize("name", ENTRYWISE)
def test_ops_with_a_dense_row_for_each_sequence_run_in_batches(name, rng, batches):
    function, reference = ENTRYWISE[name]
    rows = [rng.normal(size=(n, 3)).astype("f") for n in (4, 0, 1, 5, 2)]
    found = scored_in_pairs(function, rows)
    assert batches() == [2, 2, 1]
    for y, x in zip(found, rows, strict=True):
        assert_allclose(np.ravel(y), np.ravel(reference(x)), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lt.take_along_axis(pooled(x), lt.argmax(pooled(x), keepdims=True) * 0, 0),
        lambda x: lt.top_k(pooled(x).T, 2)[1],
        lambda x: lt.sequence_unpad(pooled(x).T, np.array([2, 2, 2])),
        lambda x: lt.sequence_mask(lt.sequence_lengths(x)),
    ],
)
def test_such_ops_across_the_batch_do_not(function, capsys):
    assert scored_in_pairs(function, [np.ones((n, 3), "f") for n in (4, 0, 1, 5, 2)]) is None
    assert "cannot run with --batch-size 2" in capsys.readouterr().err


@pytest.mark.parametrize("beam", [False, True])
def test_a_decoder_runs_in_batches(beam, rng, batches):
    table = rng.normal(size=(3, 3)).astype("f")

    @lt.cell
    def decoder(table, last, h):
        return h * table[last], h - table[last]

    def decoded(x):
        options = {"start": 0, "end": None, "max_length": 4}
        if beam:
            return decoder.beam_search(table, pooled(x), beam_size=1, **options)[0]
        return decoder.generate(table, pooled(x), **options)

    rows = [rng.normal(size=(n, 3)).astype("f") for n in (4, 0, 1, 5, 2)]
    found = scored_in_pairs(decoded, rows)
    assert batches() == [2, 2, 1]
    for ids, x in zip(found, rows, strict=True):
        h, expected = x.sum(0), [0]
        for _ in range(4):
            row = table[expected[-1]]
            expected.append((h * row).argmax())
            h = h - row
        assert np.ravel(ids).tolist() == expected[1:]
