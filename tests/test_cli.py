"""The `lodtensor` command."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from lodtensor.cli import main
from tests.helpers import ragged

LAYER = lt.nn.GRU(3, 4, rng=0)


@pytest.fixture
def x(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = ragged(rng, [2, 0, 3, 1, 4], 3, dtype=np.float32)
    lt.export("model", lambda x: {"y": LAYER(x)[0], "h": LAYER(x)[1][0]}, x=x)
    np.savez("in.npz", **{"x": x.data, "x.lod0": x.lod[0]})
    return x


def test_run_on_npz(x, capsys):
    assert main(["run", "model", "in.npz", "-o", "out.npz", "--batch-size", "2"]) == 0
    with np.load("out.npz") as out:
        assert sorted(out) == ["h", "y", "y.lod0"]
        assert_allclose(out["y"], LAYER(x)[0].data, atol=1e-6)
        assert out["y.lod0"].tolist() == x.lod[0].tolist()
    assert main(["run", "model", "in.npz", "-o", "y.npz", "--batch-size", "2", "--fetch", "y"]) == 0
    assert_allclose(np.load("y.npz")["y"], LAYER(x)[0].data, atol=1e-6)
    assert "5/5" in capsys.readouterr().err


def test_run_on_parquet_as_pandas_would_write_it(x):
    column = pa.array([rows.tolist() for rows in x.to_sequences()])
    pq.write_table(pa.table({"id": range(5), "x": column}), "in.parquet", row_group_size=2)
    assert main(["run", "model", "in.parquet", "-o", "out.parquet", "--fetch", "h"]) == 0
    assert_allclose(pq.read_table("out.parquet")["h"].to_pylist(), LAYER(x)[1][0], atol=1e-6)


def pooled(x):
    return lt.sequence_pool(x, "sum")


@pytest.mark.parametrize(
    ("function", "in_pieces"),
    [
        (lambda x: lt.softmax(lt.concat([pooled(x), pooled(LAYER(x)[0])]) @ np.eye(7)), True),
        (lambda x: lt.layer_norm(x - lt.sequence_expand_as(pooled(x), x)), True),
        (lambda x: pooled(x)[:, ::-1].T.T, True),
        (lambda x: lt.cumsum(pooled(x), 0), False),
        (lambda x: pooled(x) @ pooled(x).T, False),
        (lambda x: lt.reshape(pooled(x).T, (-1, 3)), False),
        (lt.mean, False),
        (lt.sequence_pad, False),
        (lambda x: pooled(x) - lt.mean(pooled(x), 0), False),
        (lambda x: lt.softmax(pooled(x), 0), False),
        (lambda x: pooled(x)[::-1], False),
        (lambda x: x[::-1], False),
        (lambda x: lt.concat([pooled(x), -pooled(x)], 0), False),
        (lambda x: lt.nn.GRU(3, 4, 2, rng=0)(x)[1], False),
        (lambda x: LAYER(pooled(x)[:, None])[0], False),
    ],
)
def test_only_what_is_per_sequence_is_computed_in_pieces(function, in_pieces, x, capsys):
    lt.export("model", function, x=x)
    command = ["run", "model", "in.npz", "-o", "out.npz"]
    assert main([*command, "--batch-size", "2"]) == (0 if in_pieces else 1)
    if not in_pieces:
        assert "cannot run with --batch-size 2" in capsys.readouterr().err
        assert main(command) == 0
    assert_allclose(np.load("out.npz")["output"], function(x).data, atol=1e-6, strict=True)


def test_parquet_refuses_an_output_that_is_not_a_column(x, capsys):
    lt.export("model", lambda x: LAYER(x)[1], x=x)
    assert main(["run", "model", "in.npz", "-o", "out.parquet"]) == 1
    assert "an entry for each row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "lengths"),
    [
        (pa.array([]), []),
        (pa.array([[], []]), [0, 0]),
        (pa.array([], pa.list_(pa.list_(pa.float64()))), []),
        (pa.array([[]], pa.list_(pa.list_(pa.float64()))), [0]),
        (pa.array([[[1, 2, 3]] * 2], pa.list_(pa.list_(pa.float64(), 3), 2)), [2]),
    ],
)
def test_empty_and_fixed_size_columns(column, lengths, x):
    pq.write_table(pa.table({"x": column}), "in.parquet")
    assert main(["run", "model", "in.parquet", "-o", "out.parquet"]) == 0
    assert list(map(len, pq.read_table("out.parquet")["y"].to_pylist())) == lengths


def test_explain_and_warmup_take_a_model_with_a_state(x, capsys):
    layer = lt.nn.GRU(3, 4, 2)
    lt.export("model", lambda x, h: layer(x, h), x=x, h=layer(x)[1])
    assert main(["explain", "model"]) == main(["warmup", "model"]) == 0
    assert "fuse_loop x2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing in.npz -o out.npz", "does not exist"),
        ("model nothing.npz -o out.npz", "does not exist"),
        ("model other.npz -o out.npz", r"needs the feeds \['x'\]"),
        ("model cut.npz -o out.npz", "truncated"),
        ("model in.npz -o out.csv", "must end in"),
        ("model in.npz -o in.npz", "would replace an input"),
        ("model in.npz -o out.npz --fetch z", "no variable"),
    ],
)
def test_mistakes_give_one_line(arguments, message, x, tmp_path, capsys):
    np.savez("other.npz", words=x.data)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "in.npz").read_bytes()[:-30])
    assert main(["run", *arguments.split()]) == 1
    assert re.search(f"^lodtensor: .*{message}", capsys.readouterr().err, re.M)
    assert not list(tmp_path.glob("out*"))


def test_explain_and_warmup(x, capsys):
    assert main(["explain", "model"]) == main(["warmup", "model"]) == main(["warmup"]) == 0
    assert re.search("Before:.*FusedRecurrentOp.*The cache is in", capsys.readouterr().out, re.S)


def test_a_paddle_model_on_a_parquet_column_of_ids(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    folder = Path(__file__).parent / "fixtures" / "paddle_models" / "bigru_crf"
    with np.load(folder / "io.npz") as io:
        words, tags = (np.split(io[n][:, 0], io[f"{n}.lod0"][1:-1]) for n in ("in.words", "out.0"))
    pq.write_table(pa.table({"words": words}), "in.parquet")
    assert main(["run", str(folder), "in.parquet", "-o", "out.parquet", "--batch-size", "2"]) == 0
    found = pq.read_table("out.parquet").column(0).to_pylist()
    assert found == [each[:, None].tolist() for each in tags]
    assert main(["explain", str(folder)]) == 0
    assert "CRFDecodeOp" in capsys.readouterr().out


def test_the_demo_learns(capsys):
    assert main(["demo", "--epochs", "1"]) == 0
    output = capsys.readouterr().out
    accuracy, baseline = map(float, re.findall(r"([\d.]+)%", output)[:2])
    assert accuracy > baseline + 5
    assert float(re.search(r"within (\S+) of NumPy", output)[1]) < 1e-4
