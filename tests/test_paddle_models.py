"""Paddle's inference models: recorded answers, fine-tuning, and untrusted files."""

import pickle
import re
import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.interop import paddle
from lodtensor.interop.paddle.messages import message_class, parse
from tests.helpers import assert_trees_close, lod_of
from tests.loaded import assert_one_native_call

MODELS = Path(__file__).parent / "fixtures" / "paddle_models"
NAMES = ["bigru_crf", "bow_concat", "senta_lstm", "text_cnn"]
every_model = pytest.mark.parametrize("name", NAMES)


def recorded(name, prefix):
    arrays = dict(np.load(MODELS / name / "io.npz"))
    return {
        key.removeprefix(prefix): lt.LoDTensor(
            data, [arrays[f"{key}.lod0"]] if f"{key}.lod0" in arrays else []
        )
        for key, data in sorted(arrays.items())
        if key.startswith(prefix) and ".lod" not in key
    }


def copied(name, tmp_path):
    return Path(shutil.copytree(MODELS / name, tmp_path / name, copy_function=shutil.copyfile))


def program_file(folder):
    return next(each for each in (folder / "__model__", folder / "model.pdmodel") if each.exists())


def edit_program(folder, change):
    file = program_file(folder)
    program = parse("ProgramDesc", file.read_bytes())
    change(program.blocks[0])
    file.write_bytes(program.SerializeToString())


def first_op(block, op_type):
    return next(op for op in block.ops if op.type == op_type)


def rename(block, old, new):
    next(each for each in block.vars if each.name == old).name = new
    for slot in (slot for op in block.ops for slot in (*op.inputs, *op.outputs)):
        slot.variables[:] = [new if each == old else each for each in slot.variables]


@every_model
def test_recorded_answers(name):
    model = paddle.load(MODELS / name)
    feeds, expected = recorded(name, "in."), list(recorded(name, "out.").values())
    outputs = model.run(feeds)
    assert_trees_close(outputs, expected, 1e-5)
    assert [each.dtype for each in outputs] == [each.dtype for each in expected]
    assert_trees_close(pickle.loads(pickle.dumps(model)).run(feeds), outputs, 0)


@every_model
def test_int32_scalar_ids_and_empty_sequences(name):
    model, feeds = paddle.load(MODELS / name), recorded(name, "in.")
    spaced = {
        key: lt.LoDTensor(x.data.ravel().astype(np.int32), [np.repeat(x.lod[0], 2)])
        for key, x in feeds.items()
    }
    assert_trees_close([each[1::2] for each in model.run(spaced)], model.run(feeds), 0)
    for sequences in ([], [[], []]):
        empty = dict.fromkeys(feeds, lt.LoDTensor.from_sequences(sequences))
        assert [len(each) for each in model.run(empty)] == [len(sequences)] * 2


def test_every_way_to_name_a_model(tmp_path):
    shutil.copytree(MODELS / "bigru_crf", tmp_path / "outer" / "model")
    cnn = MODELS / "text_cnn"
    paths = cnn, str(cnn / "model"), cnn / "model.pdmodel", MODELS / "bow_concat" / "__model__"
    for path in (*paths, tmp_path / "outer"):
        assert paddle.is_model(path)
        assert len(paddle.load(path).fetches) == 2
    for path in (tmp_path, tmp_path / "absent", cnn / "io.npz"):
        assert not paddle.is_model(path)
        with pytest.raises(FileNotFoundError, match="no Paddle model"):
            paddle.load(path)
    for name in ("a.pdmodel", "b.pdmodel"):
        (tmp_path / name).touch()
    with pytest.raises(ValueError, match="Name one of them"):
        paddle.load(tmp_path)


def test_fetch_reaches_any_variable():
    model, feeds = paddle.load(MODELS / "text_cnn"), recorded("text_cnn", "in.")
    lookup = model.network.operations[0]
    names = [lookup.outputs["Out"], lookup.inputs["W"][0], "words"]
    rows, table, words = model.run(feeds, fetch=names)
    assert lod_of(rows) == lod_of(feeds["words"])
    assert_array_equal(rows.data, table.data[words.data])
    with pytest.raises(ValueError, match="no variable 'fc_0.tmp_9'. Nearest: .*fc_0.tmp"):
        model.run(feeds, fetch=["fc_0.tmp_9"])


@pytest.mark.parametrize(("name", "loops"), [("bigru_crf", 4), ("senta_lstm", 2)])
def test_projections_move_into_fused_loops(name, loops):
    text = paddle.load(MODELS / name).explain(recorded(name, "in."))
    assert "project_in_loop" in text
    assert len(re.findall(r"memories=[12].* fused: ahead \[product", text)) == loops


@pytest.mark.parametrize("name", ["bigru_crf", "senta_lstm", "text_cnn"])
def test_a_model_is_one_native_call(name):
    assert_one_native_call(paddle.load(MODELS / name), recorded(name, "in."))


@every_model
def test_fine_tuning_lowers_a_loss(name):
    model, feeds = paddle.load(MODELS / name), recorded(name, "in.")

    def loss(model):
        scores = next(each for each in model.run(feeds) if each.dtype.kind == "f")
        return lt.mean((scores[..., 0] - 1) ** 2)

    optimizer, before = lt.nn.Adam(model, lr=0.02), float(loss(model))
    value, gradients = lt.value_and_grad(loss)(model)
    assert_allclose(float(value), before, rtol=1e-5)
    assert sum(each.data.any() for each in gradients.weights.values()) >= len(model.weights) - 1
    for _ in range(10):
        optimizer.step(lt.grad(loss)(model))
    assert float(loss(model)) < before / 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (np.array([[1], [2]]), "'words' has 0 LoD levels, but the model takes 1"),
        (lt.LoDTensor([[1, 2]], [[0, 1]]), r"'words' has shape \[-1, 2\], but .* \[-1, 1\]"),
        (lt.LoDTensor([[1.5]], [[0, 1]]), "'words' has dtype float64, but the model takes int64"),
        (lt.LoDTensor([[60]], [[0, 1]]), r"holds 60 .* \[0, 60\)"),
    ],
)
def test_wrong_feeds(words, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        paddle.load(MODELS / "bigru_crf").run({"words": words})


def unknown_ops(block):
    first_op(block, b"mul").type, first_op(block, b"gru").type = b"while", b"conv2d"


def swapped_weights(block):
    weight = next(slot for slot in first_op(block, b"gru").inputs if slot.name == b"Weight")
    weight.variables[0] = b"create_parameter_0.w_0"


def resized_table(block):
    table = next(each for each in block.vars if each.name == b"create_parameter_0.w_0")
    table.type.lod_tensor.tensor.dims[0] = 2**40


def code_as_activation(block):
    next(a for a in first_op(block, b"gru").attrs if a.name == b"activation").s = b"print(1)"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (unknown_ops, "not supported: 'conv2d', 'while'"),
        (swapped_weights, "gru: the recurrent weight has shape"),
        (resized_table, "stored as float32 .* needs a dense float32 .1099511627776"),
        (code_as_activation, "no activation 'print"),
        (lambda b: b.ops.remove(first_op(b, b"mul")), "no result of an earlier op"),
        (lambda b: b.ops.append(first_op(b, b"fetch")), "one variable for each column"),
        (lambda b: b.vars.append(b.vars[0]), "appears twice"),
        (lambda b: first_op(b, b"gru").attrs.add(name=b"clip"), "'clip' is not supported"),
    ],
)
def test_inconsistent_programs_fail_at_load(change, message, tmp_path):
    folder = copied("bigru_crf", tmp_path)
    edit_program(folder, change)
    with pytest.raises(ValueError, match=f"Cannot load .*{message}"):
        paddle.load(folder)


@pytest.mark.parametrize(
    ("name", "file"), [("bigru_crf", "create_parameter_3.w_0"), ("text_cnn", "model.pdiparams")]
)
def test_missing_and_surplus_parameters(name, file, tmp_path):
    folder = copied(name, tmp_path)
    (folder / file).write_bytes((folder / file).read_bytes() * 2)
    with pytest.raises(ValueError, match=f"{file}' holds .* tensors, but should hold"):
        paddle.load(folder)
    (folder / file).unlink()
    with pytest.raises(ValueError, match=f"{file}' is missing"):
        paddle.load(folder)


@pytest.mark.parametrize("name", ["../outside", "{}/outside", "x/../../outside", "link", "a\0b"])
def test_a_name_cannot_lead_out_of_the_folder(name, tmp_path):
    folder = copied("bigru_crf", tmp_path)
    (folder / "create_parameter_0.w_0").rename(tmp_path / "outside")
    (folder / "link").symlink_to(tmp_path / "outside")
    new = name.format(tmp_path).encode()
    edit_program(folder, lambda block: rename(block, b"create_parameter_0.w_0", new))
    with pytest.raises(ValueError, match="outside the model's folder"):
        paddle.load(folder)


def test_names_never_reach_the_program(tmp_path):
    folder, feeds = copied("bigru_crf", tmp_path), recorded("bigru_crf", "in.")

    def spoil_names(block):
        for at, variable in enumerate(block.vars):
            if not variable.persistable and variable.name != b"words":
                rename(block, variable.name, b"'\"\nraise SystemExit # \xff%d" % at)

    edit_program(folder, spoil_names)
    spoiled, original = paddle.load(folder), paddle.load(MODELS / "bigru_crf")
    assert spoiled.explain(feeds) == original.explain(feeds)
    assert_trees_close(spoiled.run(feeds), original.run(feeds), 0)


def record(*dims):
    description = message_class("TensorDesc")(data_type=5, dims=dims).SerializeToString()
    return struct.pack("<IQIi", 0, 0, 0, len(description)) + description + bytes(16)


@pytest.mark.parametrize(
    "content",
    [
        record(2**14, 2**14),
        record(2**62, 4),
        record(-2, -2),
        record(*[1] * 100),
        struct.pack("<IQ", 0, 2**60) + bytes(64),
        struct.pack("<IQQ", 0, 1, 2**30) + bytes(64),
        struct.pack("<IQIi", 0, 0, 0, -1) + bytes(64),
    ],
    ids=["large", "wraps", "negative", "axes", "levels", "offsets", "description"],
)
def test_claimed_sizes_allocate_nothing(content):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="Serialized tensor 0"):
            paddle.deserialize(content)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@every_model
def test_truncated_files_are_refused(name, tmp_path, rng):
    folder = copied(name, tmp_path)
    for file in sorted(set(folder.iterdir()) - {folder / "io.npz"})[:3]:
        content = file.read_bytes()
        end = len(content)
        if file == program_file(folder):  # only version numbers follow the block
            end = parse("ProgramDesc", content).blocks[0].ByteSize()
        for size in (0, 1, end - 1, *rng.integers(end, size=20)):
            file.write_bytes(content[:size])
            with pytest.raises(ValueError, match="Cannot load"):
                paddle.load(folder)
        file.write_bytes(content)


def flip_bytes(folder, rng):
    """Anywhere in the program, or in the first header of a parameter file."""
    files = sorted(set(folder.iterdir()) - {folder / "io.npz"})
    file = program_file(folder) if rng.random() < 0.7 else files[rng.integers(len(files))]
    content = bytearray(file.read_bytes())
    content[rng.integers(len(content) if file == program_file(folder) else 28)] = rng.integers(256)
    file.write_bytes(content)


def rewire(folder, rng):
    """Changes that protobuf cannot notice."""

    def pick(items):
        return items[rng.integers(len(items))]

    def change(block):
        op, other, kind = pick(block.ops), pick(block.ops), rng.integers(4)
        if kind == 0:
            op.type = other.type
        elif kind == 1:
            pick(op.inputs).variables[:] = [pick(block.vars).name] * rng.integers(3)
        elif kind == 2:
            pick(block.vars).type.lod_tensor.lod_level = pick([-1, 0, 2, 2**30])
        else:
            for attribute in op.attrs:
                attribute.i = attribute.l = pick([-(2**31), -2, 0, 1, 3, 2**31 - 1])

    edit_program(folder, change)


@every_model
@pytest.mark.parametrize("mutate", [flip_bytes, rewire])
def test_a_mutated_model_runs_or_is_refused(name, mutate, tmp_path, rng):
    feeds, refusals = recorded(name, "in."), 0
    for trial in range(60):
        folder = copied(name, tmp_path / str(trial))
        mutate(folder, rng)
        try:
            model = paddle.load(folder)
        except ValueError:
            refusals += 1
            continue
        try:
            assert len(model.run(feeds)) == len(model.fetches)
        except (IndexError, TypeError, ValueError):
            refusals += 1
    assert 10 < refusals < 60
