"""Dense and row-wise ops, optimizers, converters and loaders, against their nearest peers."""

import functools

import awkward as ak
import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from torch.nn.utils import rnn

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import onnx_model, twins

pytestmark = pytest.mark.usefixtures("short_turns")


def on_rows(module, name):
    return lambda x, *_: getattr(module, name)(x)


UNARY = "abs exp expm1 log log1p relu sigmoid sign sqrt tanh"
# Functions of rows x, a square matrix w, a vector v and labels: ours, and PyTorch's.
OPS = {
    **{name: (on_rows(lt, name), on_rows(torch, name)) for name in UNARY.split()},
    "silu": (lambda x, *_: lt.silu(x), lambda x, *_: F.silu(x)),
    "softplus": (lambda x, *_: lt.softplus(x), lambda x, *_: F.softplus(x)),
    "log_sigmoid": (lambda x, *_: lt.log_sigmoid(x), lambda x, *_: F.logsigmoid(x)),
    "add": (lambda x, w, v, _: x + v,) * 2,
    "multiply": (lambda x, *_: x * x,) * 2,
    "power": (lambda x, *_: x**1.7,) * 2,
    "maximum": (lambda x, w, v, _: lt.maximum(x, v), lambda x, w, v, _: torch.maximum(x, v)),
    "clip": (lambda x, *_: lt.clip(x, 0.3, 1.0), lambda x, *_: x.clip(0.3, 1.0)),
    "where": tuple(lambda x, w, v, _, m=m: m.where(x > 1, x, v) for m in (lt, torch)),
    "concat": (lambda x, *_: lt.concat([x, x]), lambda x, *_: torch.cat([x, x], -1)),
    "linear": (lambda x, w, v, _: lt.linear(x, w, v), lambda x, w, v, _: F.linear(x, w, v)),
    "sum": (lambda x, *_: lt.sum(x), lambda x, *_: x.sum()),
    "mean of rows": (lambda x, *_: lt.mean(x, -1), lambda x, *_: x.mean(-1)),
    "max of rows": (lambda x, *_: lt.max(x, -1), lambda x, *_: x.amax(-1)),
    "argmax": (lambda x, *_: lt.argmax(x), lambda x, *_: x.argmax(-1)),
    "logsumexp": (lambda x, *_: lt.logsumexp(x, -1), lambda x, *_: x.logsumexp(-1)),
    "softmax": (lambda x, *_: lt.softmax(x), lambda x, *_: x.softmax(-1)),
    "log_softmax": (lambda x, *_: lt.log_softmax(x), lambda x, *_: x.log_softmax(-1)),
    "layer_norm": (
        lambda x, w, v, _: lt.layer_norm(x, v, v),
        lambda x, w, v, _: F.layer_norm(x, v.shape, v, v),
    ),
    "cross_entropy": (
        lambda x, w, v, labels: lt.cross_entropy(x, labels),
        lambda x, w, v, labels: F.cross_entropy(x, labels),
    ),
    "squared_error": (
        lambda x, *_: lt.squared_error(x, -x),
        lambda x, *_: F.mse_loss(x, -x),
    ),
    "dropout": (
        lambda x, *_, rng=np.random.default_rng(0): lt.dropout(x, 0.2, rng),  # noqa: B008
        lambda x, *_: F.dropout(x, 0.2),
    ),
}


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("width", [7, 300])
@pytest.mark.parametrize("op", OPS)
def test_ops(race, op, width, backward, threads):
    if backward and op == "argmax":
        pytest.skip("it has no gradient")
    (ours, theirs), rng = OPS[op], np.random.default_rng(0)
    x = abs(sequences(ragged_lengths(100, seed=7), width)) + 0.1
    w, v = (lt.parameter(rng.random(shape, np.float32)) for shape in ((width, width), width))
    labels = lt.LoDTensor(rng.integers(width, size=len(x.data)), x.lod)
    tensors = [torch.tensor(each.data, requires_grad=backward) for each in (x, w, v)]
    run = functools.partial(ours, x, w, v, labels)
    peer = functools.partial(theirs, *tensors, torch.tensor(labels.data))
    if op != "dropout":
        assert_allclose(run().data, peer().detach(), rtol=1e-3, atol=1e-3)
    if backward:
        # A weighted sum, so that neither side's gradient is one number broadcast.
        weights = lt.exp(lt.zeros_like(run()))
        gradient = lt.grad(lambda *a: lt.sum(ours(*a, labels) * weights), (0, 1, 2))
        run, forward, same = functools.partial(gradient, x, w, v), peer, torch.tensor(weights.data)

        def peer():
            return torch.autograd.grad((forward() * same).sum(), tensors, allow_unused=True)

    group = f"Sweep: dense ops, {'training' if backward else 'forward'}, {threads} thread(s)"
    race(group, f"{op}, {len(x.data)} x {width}", run, {"PyTorch": peer})


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
@pytest.mark.parametrize("hidden", [7, 300])
def test_optimizers(race, name, hidden, threads):
    layer, theirs = twins("LSTM", hidden, hidden, num_layers=2)
    gradient = lt.grad(lambda layer: lt.sum(layer(sequences([3], hidden))[0]))(layer)
    for parameter, values in zip(theirs.parameters(), gradient.state_dict().values(), strict=True):
        parameter.grad = torch.tensor(values)
    optimizer = getattr(lt.nn, name)(layer)
    peers = {"PyTorch, fused": getattr(torch.optim, name)(theirs.parameters(), fused=True).step}
    group = f"Sweep: optimizers, {threads} thread(s)"
    race(group, f"{name}, hidden {hidden}", lambda: optimizer.step(gradient), peers)


def converters(x):
    """By name, our conversion and the same in another library."""
    arrays, lengths, padded = x.to_sequences(), x.lengths(), x.to_padded()
    tensors, packed, arrow = list(map(torch.tensor, arrays)), x.to_packed(), x.to_arrow()
    nested, mask = x.to_awkward(), np.arange(lengths.max()) < lengths[:, None]
    order, jagged, tensor = np.argsort(lengths), x.to_jagged(), lt.LoDTensor
    rows, offsets = torch.tensor(x.data), torch.tensor(x.lod[0])

    def flattened():
        return arrow.flatten().flatten().to_numpy().reshape(x.data.shape), arrow.offsets.to_numpy()

    return {
        "from_sequences": (
            lambda: tensor.from_sequences(arrays),
            lambda: (np.concatenate(arrays), np.cumsum(list(map(len, arrays)))),
        ),
        "to_sequences": (x.to_sequences, lambda: np.split(x.data, x.lod[0][1:-1])),
        "from_padded": (lambda: tensor.from_padded(padded, lengths), lambda: padded[mask]),
        "to_padded": (x.to_padded, lambda: rnn.pad_sequence(tensors, batch_first=True)),
        "from_packed": (lambda: tensor.from_packed(packed), lambda: rnn.unpack_sequence(packed)),
        "to_packed": (x.to_packed, lambda: rnn.pack_sequence(tensors, enforce_sorted=False)),
        "from_jagged": (lambda: tensor.from_jagged(jagged), jagged.unbind),
        "to_jagged": (x.to_jagged, lambda: torch.nested.nested_tensor_from_jagged(rows, offsets)),
        "from_arrow": (lambda: tensor.from_arrow(arrow), flattened),
        "to_arrow": (x.to_arrow, lambda: ak.to_arrow(nested, extensionarray=False)),
        "from_awkward": (lambda: tensor.from_awkward(nested), lambda: ak.flatten(nested)),
        "to_awkward": (x.to_awkward, lambda: ak.unflatten(x.data, lengths)),
        "x[order]": (lambda: x[order], lambda: arrow.take(pa.array(order))),
    }


@pytest.mark.parametrize("width", [1, 100])
def test_converters(race, width):
    for name, (ours, peer) in converters(sequences(ragged_lengths(1000), width)).items():
        race("Sweep: converters", f"{name}, 1000 x {width}", ours, {"its own library": peer})


def test_files(race, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer, theirs = twins("LSTM", 650, 650)
    onnx.save(onnx_model(theirs, ["lengths"]), "model.onnx")
    state = theirs.state_dict()
    cases = {
        "lt.save": (lambda: lt.save("ours", layer), lambda: torch.save(state, "theirs")),
        "lt.load": (lambda: lt.load("ours"), lambda: torch.load("theirs")),
        "lt.load_model": (
            lambda: lt.load_model("model.onnx"),
            lambda: onnxruntime.InferenceSession("model.onnx"),
        ),
    }
    for name, (ours, peer) in cases.items():
        race("Sweep: files", f"{name}, 13 MB", ours, {"PyTorch or ONNX Runtime": peer})
