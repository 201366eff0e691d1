"""Paddle's ops, against what Paddle 2.6.2 recorded and against NumPy."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.interop import paddle
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.matmul import MatMulOp
from tests.helpers import assert_trees_close, check_gradient, lod_of, ragged

CASES = Path(__file__).parent / "fixtures" / "paddle_cases"


class Case:
    def __init__(self, path):
        self.arrays = dict(np.load(path))
        self.meta = json.loads(str(self.arrays["meta"]))
        self.inputs = {slot: self.tensor(f"in.{slot}") for slot in self.meta["inputs"]}

    def tensor(self, key):
        if key not in self.arrays:
            return [self.tensor(f"{key}.{at}") for at in range(9) if f"{key}.{at}" in self.arrays]
        levels = (self.arrays.get(f"{key}.lod{level}") for level in range(9))
        return lt.LoDTensor(self.arrays[key], [each for each in levels if each is not None])

    def slots(self, prefix):
        keys = (key.split(".") for key in self.arrays)
        return list(dict.fromkeys(key[1] for key in keys if key[0] == prefix))

    def call(self, inputs):
        return paddle.call(self.meta["op"], inputs, self.meta["attrs"])

    def check(self, found, key, lod=None):
        wanted, tolerance = self.tensor(key), self.meta["tol"]
        assert lod_of(found) == lod_of(wanted if lod is None else lod)
        assert_allclose(found.data, wanted.data, tolerance, tolerance, strict=True)


def recorded(*ops, without=()):
    folders = ops or sorted(each.name for each in CASES.iterdir() if each.name not in without)
    paths = [path for folder in folders for path in sorted((CASES / folder).glob("*.npz"))]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


@recorded(without=("recurrent", "save_combine"))
@pytest.mark.parametrize("prepare", [lambda f: f, lt.compile], ids=["eager", "compiled"])
def test_recorded_values_and_gradients(path, prepare):
    case = Case(path)
    outputs = prepare(case.call)(case.inputs)
    assert list(outputs) == case.meta["outputs"]
    for slot, found in outputs.items():
        case.check(found, f"out.{slot}")

    for seeded in case.slots("dout"):

        def loss(varied, fixed, d_out, seeded=seeded):
            return lt.sum(case.call(fixed | varied)[seeded].rows() * d_out)

        varied = {slot: case.inputs[slot] for slot in case.slots("grad")}
        gradients = prepare(lt.grad(loss))(varied, case.inputs, case.arrays[f"dout.{seeded}"])
        for slot, found in gradients.items():
            if isinstance(found, list):
                for at, each in enumerate(found):
                    case.check(each, f"grad.{slot}.{at}", lod=varied[slot][at])
            else:
                case.check(found, f"grad.{slot}", lod=varied[slot])


@recorded("recurrent")
def test_recorded_recurrences_through_the_graph_interface(path):
    case = Case(path)
    ops = [MatMulOp(inputs=["h_pre", "U"], outputs=["hU"])]
    if case.meta["attrs"]["step"] == "linear":
        ops.append(ElementwiseOp("add", inputs=["x_t", "hU"], outputs=["h_t"]))
    else:
        ops.append(MatMulOp(inputs=["x_t", "W"], outputs=["xW"]))
        ops.append(ElementwiseOp("add", inputs=["xW", "hU"], outputs=["sum"]))
        ops.append(ElementwiseOp("sigmoid", inputs=["sum"], outputs=["h_t"]))
    forward = lt.RecurrentOp.linked(
        lt.Program(ops),
        inlinks=[lt.Link("x", "x_t")],
        outlinks=[lt.Link("h", "h_t")],
        memories=[lt.Memory("h_t", "h_pre", "h_boot")],
        reverse=case.meta["attrs"]["reverse"],
    )
    scope = lt.Scope({**case.inputs, "h@GRAD": case.tensor("dout.h")})
    lt.Program([forward, lt.RecurrentGradientOp.of(forward)]).run(scope)
    case.check(scope["h"], "out.h")
    for name in case.inputs:
        case.check(scope[f"{name}@GRAD"], f"grad.{name}")


@recorded("save_combine")
def test_serialized_tensors_match_byte_for_byte(path):
    case = Case(path)
    tensors, content = case.inputs["X"], case.arrays["out.Bytes"].tobytes()
    assert paddle.serialize(tensors) == content
    for found, wanted in zip(paddle.deserialize(content), tensors, strict=True):
        assert lod_of(found) == lod_of(wanted)
        assert_array_equal(found.data, wanted.data, strict=True)


def test_unusual_tensors_survive_serialization():
    tensors = [
        lt.LoDTensor(np.zeros((0, 3)), [[0, 0]]),
        lt.LoDTensor(np.float32(2)),
        lt.LoDTensor(np.eye(3, dtype=bool)),
        lt.LoDTensor(np.arange(6).reshape(2, 3).T),
    ]
    assert_trees_close(paddle.deserialize(paddle.serialize(tensors)), tensors)
    with pytest.raises(TypeError, match="cannot store uint64"):
        paddle.serialize([np.zeros(2, np.uint64)])
    with pytest.raises(TypeError, match="takes a list"):
        paddle.serialize(tensors[2])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("given", [(), ("H0",), ("C0",), ("H0", "C0")])
@pytest.mark.parametrize("clips", [(0.0, 0.0), (0.4, 0.3)])
def test_lstmp_follows_its_equations(given, clips, rng):
    shapes = {"Weight": (2, 20), "ProjWeight": (5, 2), "Bias": (1, 35), "H0": (3, 2), "C0": (3, 5)}
    w = {slot: rng.normal(size=shape) for slot, shape in shapes.items()}
    inputs = {slot: each for slot, each in w.items() if slot in given or "0" not in slot}
    inputs["Input"] = ragged(rng, [4, 0, 2], 20)
    attrs = {"cell_clip": clips[0], "proj_clip": clips[1], "cell_activation": "sigmoid"}
    cell_clip, proj_clip = (limit or np.inf for limit in clips)
    bias, (to_i, to_f, to_o) = w["Bias"][0, :20], w["Bias"][0, 20:].reshape(3, 5)
    projections, cells = [], []
    for seq, rows in enumerate(inputs["Input"].to_sequences()):
        r, c = (w[slot][seq] * (slot in given) for slot in ("H0", "C0"))
        for row in rows:
            g, i, f, o = np.split(row + bias + r @ w["Weight"], 4)
            c = sigmoid(f + to_f * c) * c + sigmoid(i + to_i * c) * np.tanh(g)
            c = c.clip(-cell_clip, cell_clip)
            r = np.tanh(sigmoid(o + to_o * c) * sigmoid(c) @ w["ProjWeight"])
            r = r.clip(-proj_clip, proj_clip)
            projections.append(r)
            cells.append(c)
    outputs = paddle.call("lstmp", inputs, attrs)
    assert_allclose(outputs["Projection"].data, projections, atol=1e-12)
    assert_allclose(outputs["Cell"].data, cells, atol=1e-12)
    check_gradient(lambda inputs: paddle.call("lstmp", inputs, attrs), inputs)


def test_fusion_gru_honours_origin_mode(rng):
    x, w_x, w_h = ragged(rng, [3, 0, 2], 4), rng.normal(size=(4, 6)), rng.normal(size=(2, 6))
    attrs = {"origin_mode": True}
    fused = paddle.call("fusion_gru", {"X": x, "WeightX": w_x, "WeightH": w_h}, attrs)
    assert_trees_close(fused, paddle.call("gru", {"Input": x @ w_x, "Weight": w_h}, attrs))


def test_an_impossible_ctc_label_costs_infinity_also_when_normalised(rng):
    inputs = {"Logits": ragged(rng, [1, 3], 4), "Label": lt.LoDTensor([1, 2, 3], [[0, 2, 3]])}
    loss = paddle.call("warpctc", inputs, {"norm_by_times": True})["Loss"].data
    assert loss[0, 0] == np.inf
    assert_array_equal(loss, paddle.call("warpctc", inputs)["Loss"].data)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


# The op, its attributes, the shape of Y, the result from a (5, 2, 3) X, and if that has X's LoD.
DENSE = [
    ("elementwise_add", {}, (3,), lambda x, y: x + y, True),
    ("elementwise_add", {"axis": 1}, (2,), lambda x, y: x + y[:, None], True),
    ("elementwise_mul", {"axis": 0}, (5,), lambda x, y: x * y[:, None, None], True),
    ("elementwise_mul", {}, (5, 1, 3), lambda x, y: x * y, True),
    ("elementwise_sub", {}, (4, 5, 2, 3), lambda x, y: x - y, False),
    ("mul", {}, (6, 4), lambda x, y: x.reshape(5, 6) @ y, True),
    ("mul", {"x_num_col_dims": 2}, (3, 4, 2), lambda x, y: np.tensordot(x, y, 1), True),
    ("mul", {"y_num_col_dims": 2}, (2, 3, 4), lambda x, y: np.tensordot(x, y, 2), True),
    ("matmul_v2", {"trans_y": True}, (4, 3), lambda x, y: x @ y.T, True),
    ("matmul_v2", {"trans_x": True}, (5, 2, 4), lambda x, y: x.mT @ y, True),
    ("scale", {"scale": 2.0, "bias": 1.0}, None, lambda x, y: x * 2 + 1, True),
    ("scale", {"scale": 2, "bias": 1, "bias_after_scale": 0}, None, lambda x, y: 2 * x + 2, True),
    ("dropout", {"dropout_prob": 0.25}, None, lambda x, y: x * 0.75, True),
    ("dropout", {"dropout_implementation": "upscale_in_train"}, None, lambda x, y: x, True),
    ("softmax", {"axis": 0}, None, lambda x, y: softmax(x, 0), True),
    ("softmax", {"axis": 1}, None, lambda x, y: softmax(x, 1), True),
    ("arg_max", {"axis": 1, "dtype": 2}, None, lambda x, y: x.argmax(1).astype(np.int32), False),
    ("arg_max", {"axis": 0, "keepdims": True}, None, lambda x, y: x.argmax(0)[None], False),
    ("arg_max", {"flatten": True}, None, lambda x, y: x.argmax(), False),
]


@pytest.mark.parametrize("lod", [[], [[0, 2, 2, 5]]], ids=["dense", "ragged"])
@pytest.mark.parametrize(("op", "attrs", "y_shape", "expected", "keeps_lod"), DENSE)
def test_dense_ops_match_numpy(op, attrs, y_shape, expected, keeps_lod, lod, rng):
    x, y = rng.normal(size=(5, 2, 3)), y_shape and rng.normal(size=y_shape)
    inputs = {"X": lt.LoDTensor(x, lod), "Y": y}

    def run(inputs):
        return paddle.call(op, inputs, attrs)["Out"]

    for found in (run(inputs), lt.compile(run)(inputs)):
        assert lod_of(found) == (lod if keeps_lod else [])
        assert_allclose(found.data, expected(x, y), atol=1e-12, strict=True)
    if op != "arg_max":
        check_gradient(run, inputs)


@pytest.mark.parametrize("prepare", [lambda f: f, lt.compile], ids=["eager", "compiled"])
def test_concat_hands_on_the_lod_of_its_first_input(prepare, rng):
    xs = [ragged(rng, [2, 1], 2), ragged(rng, [1, 1, 1], 3), rng.normal(size=(3, 1))]
    joined = prepare(paddle.call)("concat", {"X": xs}, {"axis": 1})["Out"]
    assert lod_of(joined) == [[0, 2, 3]]
    assert_array_equal(joined.data, np.hstack([xs[0].data, xs[1].data, xs[2]]))


X = lt.LoDTensor(np.ones((3, 8)), [[0, 1, 3]])
IDS = lt.LoDTensor(np.ones((3, 1), int), [[0, 1, 3]])
LSTM = {"Input": X, "Weight": np.ones((2, 8)), "Bias": np.ones((1, 14))}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("conv2d", {}, {}, "'conv2d' is not supported. These are: arg_max, "),
        ("mul", {"X": X}, {}, "mul: the input slot 'Y' is missing"),
        ("mul", {"X": X, "Y": np.ones((7, 2))}, {}, "mul: .*cannot multiply"),
        ("mul", {"X": X, "Y": np.ones((8, 2))}, {"scale_x": 0.5}, "scale_x is 0.5, but only 1"),
        ("scale", {"X": X, "ScaleTensor": X}, {}, "slot 'ScaleTensor' is not supported"),
        ("scale", {"X": IDS}, {"scale": 0.5}, "must be whole"),
        ("relu", {"X": X}, {"threshold": 6}, "attribute 'threshold' is not supported"),
        ("relu", {"X": [X, X]}, {}, "takes one tensor, but got 2"),
        ("concat", {"X": X}, {}, "takes a list"),
        ("concat", {"X": [X, X]}, {}, "axis 0 is not supported"),
        ("dropout", {"X": X}, {"is_test": False}, "only inference"),
        ("elementwise_add", {"X": X, "Y": np.ones(8)}, {"axis": 2}, "do not line up"),
        ("lookup_table", {"W": np.ones((1, 2)), "Ids": IDS}, {}, "lookup_table: .*ids holds 1"),
        ("lod_reset", {"X": X}, {"target_lod": [0, 1, 3], "append": True}, "ends at 3"),
        ("sequence_reshape", {"X": X}, {}, "attribute 'new_dim' is missing"),
        ("sequence_reshape", {"X": X}, {"new_dim": "4"}, "new_dim is '4', but must be int32"),
        ("sequence_pool", {"X": X}, {"pooltype": "MEDIAN"}, "must be one of"),
        (
            "sequence_conv",
            {"X": X, "Filter": X},
            {"contextLength": 1, "contextStride": 2},
            "only 1",
        ),
        ("lstm", LSTM, {"use_peepholes": False}, r"Bias has shape \[1, 14\], .* \[1, 8\]"),
        ("lstm", LSTM, {"gate_activation": "gelu"}, "no activation 'gelu'"),
        ("lstm", LSTM | {"Input": X.data}, {}, "must hold sequences"),
        ("lstm", LSTM | {"H0": np.ones((2, 3))}, {}, r"H0 has shape \[2, 3\]"),
        ("lstm", LSTM | {"H0": np.ones((3, 2))}, {}, "lstm: .*2"),
        ("gru", {"Input": X, "Weight": np.ones((2, 6))}, {}, r"input has shape \[-1, 8\]"),
    ],
)
def test_what_cannot_be_honoured_is_refused(op, inputs, attrs, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        paddle.call(op, inputs, attrs)


def test_calls_need_no_protobuf_and_files_say_how_to_get_it():
    script = """
import sys
sys.modules["google.protobuf"] = None
import lodtensor as lt
print(lt.interop.paddle.call("scale", {"X": [1, 2]}, {"scale": 2})["Out"].data)
lt.interop.paddle.serialize([[1.0]])
"""
    root = Path(__file__).parent.parent
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=root)
    assert run.stdout == "[2 4]\n"
    assert 'pip install ".[paddle]"' in run.stderr
