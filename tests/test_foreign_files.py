"""Arrow's encodings, Parquet folders and linked ONNX data, as other tools write them."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import lodtensor as lt
from lodtensor.cli import main
from tests.onnx_models import recurrent_model

from_arrow = lt.LoDTensor.from_arrow


def in_dictionary(values):
    return pa.DictionaryArray.from_arrays([0, 0, 1, 2], values)


def in_runs(values):
    return pa.RunEndEncodedArray.from_arrays([2, 3, 4], values)


@pytest.mark.parametrize(
    "encoded", [in_dictionary, in_runs, lambda values: in_runs(in_dictionary(values)[1:])]
)
def test_encoded_values_are_decoded_and_their_nulls_refused(encoded):
    column = pa.ListArray.from_arrays([0, 1, 3, 4], encoded(pa.array([2**60 + 1, 5, None])))
    assert from_arrow(column[:2]).data.tolist() == [2**60 + 1, 2**60 + 1, 5]
    assert from_arrow(column[1:2]).data.tolist() == [2**60 + 1, 5]
    assert not len(from_arrow(pa.chunked_array([], column.type)))
    with pytest.raises(ValueError, match="1 nulls at depth 1"):
        from_arrow(column)
    assert from_arrow(encoded(pa.array([[1], [], [2, 3]]))).lengths().tolist() == [1, 1, 0, 2]
    with pytest.raises(ValueError, match="nulls"):
        from_arrow(encoded(pa.array([[1], [], [None]])))


@pytest.mark.parametrize("permutation", [None, [0, 2, 1], [2, 0, 1]])
def test_a_tensor_column_has_its_logical_shape(permutation):
    stored = np.arange(5 * 24.0).reshape(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=permutation)
    rows = pa.ExtensionArray.from_storage(
        kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24)
    )
    expected = np.stack([each.transpose(permutation or [0, 1, 2]) for each in stored])
    assert_array_equal(from_arrow(rows[1:]), expected[1:], strict=True)
    x = from_arrow(pa.chunked_array([pa.ListArray.from_arrays([0, 2, 5], rows)[1:]] * 2))
    assert_array_equal(x[1], expected[2:], strict=True)


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Runs a model that adds up each sequence of pairs."""
    monkeypatch.chdir(tmp_path)
    x = lt.LoDTensor(np.ones((1, 2), np.float32), [[0, 1]])
    lt.export("model", lambda x: {"y": lt.sum(lt.sequence_pool(x, "sum"), -1)}, x=x)
    Path("in").mkdir()

    def run(source="in", target="out.parquet"):
        assert main(["run", "model", source, "-o", target]) == 0
        if target.endswith(".npz"):
            with np.load(target) as file:
                return {name: array.tolist() for name, array in file.items()}
        return pq.read_table(target).to_pydict()

    return run


@pytest.mark.parametrize("target", ["out.parquet", "out.npz"])
@pytest.mark.parametrize("name", ["part.{}.parquet", "{}_0", "day={}/data.pq"])
def test_parts_keep_their_order_and_other_columns(scored, name, target):
    for n in range(12):
        (path := Path("in", name.format(n))).parent.mkdir(exist_ok=True)
        pq.write_table(pa.table({"id": [f"r{n}"], "x": [[[1.0, 0]] * n], "y": [-n]}), path)
    Path("in/_SUCCESS").touch()
    expected = {"id": [f"r{n}" for n in range(12)], "input.y": [-n for n in range(12)]}
    expected |= {"day": list(range(12))} if "=" in name else {}
    assert scored(target=target) == expected | {"y": list(range(12))}


@pytest.mark.parametrize("empty", [[[]], [np.zeros(0)], pa.array([], pa.null())])
def test_a_first_part_may_know_no_types(scored, empty):
    pq.write_table(pa.table({"x": empty, "note": pa.nulls(len(empty))}), "in/0")
    pq.write_table(pa.table({"x": [[[1, 2]]], "note": ["a"]}), "in/1")
    pq.write_table(pa.table({"x": [[[0.5, 2]]], "note": ["b"]}), "in/2")
    assert scored() == {"note": [None] * len(empty) + ["a", "b"], "y": [0] * len(empty) + [3, 2.5]}


@pytest.mark.parametrize("name", ["data", "data.snappy", "data.npz"])
def test_parquet_is_known_by_its_content(scored, name):
    pd.DataFrame({"x": [[[1, 2]], []]}, pd.RangeIndex(7, 9, name="id")).to_parquet(name)
    assert scored(name) == {"id": [7, 8], "y": [3, 0]}


def test_the_other_arrays_of_an_npz_are_kept(scored, capsys):
    np.savez("in.npz", x=np.ones((3, 2)), id=["a", "b"], seed=1, **{"x.lod0": [0, 1, 3]})
    assert scored("in.npz", "out.npz") == {"id": ["a", "b"], "seed": 1, "y": [2, 4]}
    assert scored("in.npz") == {"id": ["a", "b"], "y": [2, 4]}
    assert "'seed' is not copied" in capsys.readouterr().err


@pytest.mark.parametrize("shards", [("", ""), ("1f", "c4")])
def test_external_data_may_be_linked_as_in_a_download_cache(tmp_path, shards):
    model, snapshot = recurrent_model("GRU")[0], tmp_path / "snapshots" / "main"
    expected = onnx.numpy_helper.to_array(model.graph.initializer[0])
    snapshot.mkdir(parents=True)
    path = snapshot / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    for name, shard in zip(("model.onnx", "data"), shards, strict=True):
        (blob := tmp_path / "blobs" / shard / f"{len(name)}").parent.mkdir(
            parents=True, exist_ok=True
        )
        (snapshot / name).rename(blob)
        (snapshot / name).symlink_to(blob)
    assert_array_equal(lt.load_model(path).weights["W"], expected)

    (tmp_path / "private").write_bytes(blob.read_bytes())
    (snapshot / "link").symlink_to(tmp_path / "private")
    for location in ("link", "../../private", str(blob), f"../../blobs/{shard}/{blob.name}"):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="no file inside the model's folder"):
            lt.load_model(path)
