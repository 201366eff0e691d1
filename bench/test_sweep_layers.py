"""Layers on shapes that nothing was tuned for, and one layer through every interface."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import (
    flops,
    forward_peers,
    onnx_model,
    torch_inputs,
    training_peers,
    twins,
)
from bench.test_training import training_step
from lodtensor.interop import torch as modules

pytestmark = pytest.mark.usefixtures("short_turns")

RAGGED = ragged_lengths(50, seed=7)
SHAPES = {  # lengths, input size, hidden size
    **{f"hidden {size}": (RAGGED, size, size) for size in (1, 7, 100, 300, 650)},
    "width 1, hidden 40": (RAGGED, 1, 40),
    "width 500, hidden 24": (RAGGED, 500, 24),
    "3 sequences, hidden 200": (RAGGED[:3], 200, 200),
    "one long among short, hidden 48": ([2000, *[5] * 60], 48, 48),
    "a million of one row, hidden 8": (np.ones(10**6, np.int64), 8, 8),
    "one of a million rows, hidden 8": ([10**6], 8, 8),
}
OPTIONS = {
    "float64": {"dtype": torch.float64},
    "two layers, both directions": {"num_layers": 2, "bidirectional": True},
    "proj_size 30": {"proj_size": 30},
}
each_direction = pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])


def group(title, backward, threads):
    return f"Sweep: {title}, {'training' if backward else 'forward'}, {threads} thread(s)"


def in_torch(theirs, x):
    inference = torch.inference_mode()
    inputs = torch_inputs(x).items()
    return {f"PyTorch, {name}": inference(lambda i=i: [*map(theirs, i)]) for name, i in inputs}


@each_direction
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("shape", SHAPES)
def test_odd_shapes(race, shape, kind, backward, threads):
    lengths, width, hidden = SHAPES[shape]
    if "million" in shape and (kind == "GRU" or (backward and len(lengths) == 1)):
        pytest.skip("PyTorch takes minutes here")
    (ours, theirs), x = twins(kind, width, hidden), sequences(lengths, width)
    peers = training_peers(theirs, x) if backward else forward_peers(ours, theirs, x, threads)
    run = training_step(ours, x) if backward else lambda: ours(x)
    work = flops(ours, len(x.data)) * (3 if backward else 1)
    race(group("odd shapes", backward, threads), f"{kind}, {shape}", run, peers, work)


@each_direction
@pytest.mark.parametrize("option", [*OPTIONS, "RNN", "three levels"])
def test_options(race, option, backward, threads):
    ours, theirs = twins("RNN" if option == "RNN" else "LSTM", 70, 70, **OPTIONS.get(option, {}))
    x = nested = sequences(RAGGED, 70, ours.dtype)
    if option == "three levels":
        nested = lt.LoDTensor(x.data, [[0, 1, 3], [0, 20, 20, 50], *x.lod])
    peers = training_peers(theirs, x) if backward else in_torch(theirs, x)
    run = training_step(ours, nested) if backward else lambda: ours(nested)
    race(group("options", backward, threads), f"{option}, hidden 70", run, peers)


@each_direction
@pytest.mark.parametrize("hidden", [7, 100, 300])
@pytest.mark.parametrize(
    "kind",
    "PeepholeLSTM LayerNormLSTM LayerNormGRU SLSTM MinGRU IndRNN GatedFeedbackLSTM".split(),  # noqa: SIM905
)
def test_other_cells(race, kind, hidden, backward):
    """No peer has these, so they race our LSTM; a gated-feedback stack races a plain one."""
    x, layer = sequences(RAGGED, hidden), getattr(lt.nn, kind)(hidden, hidden, rng=0)
    lstm = lt.nn.LSTM(hidden, hidden, 2 if kind == "GatedFeedbackLSTM" else 1, rng=0)
    ours, peer = (training_step(m, x) if backward else lambda m=m: m(x) for m in (layer, lstm))
    title = group("other cells", backward, lt.get_num_threads())
    race(title, f"{kind}, hidden {hidden}", ours, {"lt.nn.LSTM": peer})


def interfaces(layer, theirs, x, folder):
    """By name, a function that gives the layer's outputs for x."""
    compiled, scope = lt.compile(lambda layer, x: layer(x)[0]), lt.Scope()
    program = compiled.program(layer, x)
    for name, value in zip(program.inputs, [*layer.parameters().values(), x], strict=True):
        scope[name] = value
    lt.export(folder / "export", lambda x: layer(x)[0], x=x)
    onnx.save(onnx_model(theirs, ["lengths"]), folder / "model.onnx")
    exported, from_onnx = lt.load_model(folder / "export"), lt.load_model(folder / "model.onnx")
    padded = {"x": x.to_padded().swapaxes(0, 1).copy(), "lengths": x.lengths().astype(np.int32)}
    module, packed = modules.LSTM(layer.input_size, layer.hidden_size), x.to_packed()
    module.load_state_dict(theirs.state_dict())
    p, zeros = layer.weights("_l0"), (np.zeros(layer.hidden_size, np.float32),) * 2
    return {
        "layer": lambda: layer(x)[0],
        "cell": lambda: lt.nn.cells.lstm(p, x, init=zeros)[0],
        "lt.compile": lambda: compiled(layer, x),
        "graph interface": lambda: program.run(scope) or scope[program.outputs[0]],
        "loaded export": lambda: exported.run({"x": x})[0],
        "loaded ONNX": lambda: from_onnx.run(padded)[0],
        "PyTorch module": torch.inference_mode()(lambda: module(packed)[0]),
    }


@pytest.mark.parametrize(("batch", "hidden"), [(2, 20), (50, 100)])
def test_interfaces(race, batch, hidden, threads, tmp_path):
    (layer, theirs), x = twins("LSTM", hidden, hidden), sequences(RAGGED[:batch], hidden)
    peers = forward_peers(layer, theirs, x, threads)
    for name, run in interfaces(layer, theirs, x, tmp_path).items():
        assert_allclose(float(run().data.sum()), layer(x)[0].data.sum(), rtol=1e-3, atol=1e-3)
        race(group("interfaces", False, threads), f"{name}, {batch} x {hidden}", run, peers)


@pytest.mark.parametrize(("batch", "hidden"), [(2, 20), (50, 100)])
def test_a_compiled_gradient(race, batch, hidden, threads):
    (layer, theirs), x = twins("LSTM", hidden, hidden), sequences(RAGGED[:batch], hidden)
    for name, prepare in (("lt.grad", lambda f: f), ("lt.compile", lt.compile)):
        step, case = training_step(layer, x, prepare=prepare), f"{name}, {batch} x {hidden}"
        race(group("interfaces", True, threads), case, step, training_peers(theirs, x))


IN_ONNX_RUNTIME = """
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
np.savez("out.npz", *session.run(None, dict(np.load("in.npz"))))
"""


def test_the_command_line(race, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", lt.__path__[0] + "/..")
    monkeypatch.chdir(tmp_path)
    (layer, theirs), x = twins("LSTM", 100, 100), sequences(ragged_lengths(5000), 100)
    onnx.save(onnx_model(theirs, ["lengths"]), "model.onnx")
    np.savez("in.npz", x=x.to_padded().swapaxes(0, 1), lengths=x.lengths().astype(np.int32))
    lt.export("export", lambda x: layer(x), x=x)
    np.savez("ragged.npz", **{"x": x.data, "x.lod0": x.lod[0]})

    def python(*arguments):
        return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    peers = {"ONNX Runtime script": python("-c", IN_ONNX_RUNTIME)}
    for model, data in (("model.onnx", "in.npz"), ("export", "ragged.npz")):
        ours = python("-m", "lodtensor", "run", model, data, "-o", "out.npz")
        race("Sweep: the command line", f"run {model}, 5000 x 100", ours, peers)


@each_direction
def test_ten_times_the_size(race, backward, threads):
    layer = lt.nn.LSTM(100, 100, rng=0)
    batches = (sequences(ragged_lengths(500).repeat(times), 100) for times in (10, 1))
    big, usual = (training_step(layer, x) if backward else lambda x=x: layer(x) for x in batches)
    peers = {"ten calls of 500": lambda: [usual() and None for _ in range(10)]}
    race(group("ten times the size (1x)", backward, threads), "5000 sequences", big, peers)
