"""What a call costs: compiled against eager, a user's streaming step, and a small training step."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import onnx_model, onnx_session, torch_inputs, twins

pytestmark = pytest.mark.usefixtures("short_turns")

# Each takes a square parameter, and dense rows or a ragged batch of that width.
DENSE = {
    "one sum": lambda w, x: x + x,
    "one tanh": lambda w, x: lt.tanh(x),
    "chain": lambda w, x: lt.sigmoid(x) * lt.tanh(x + 1) - x,
    "product": lambda w, x: x @ w,
    "two layers": lambda w, x: lt.relu(x @ w + w[0]) @ w,
    "softmax": lambda w, x: lt.softmax(x),
    "layer norm": lambda w, x: lt.layer_norm(x),
    "total": lambda w, x: lt.sum(x),
    "row sums": lambda w, x: lt.sum(x, 1),
    "column sums": lambda w, x: lt.sum(x, 0),
    "short sums": lambda w, x: lt.sum(x.reshape(-1, 2), 1),
    "narrow columns": lambda w, x: lt.max(x.reshape(-1, 4), 0),
    "peak": lambda w, x: lt.max(x),
    "argmax": lambda w, x: lt.argmax(x),
    "slice": lambda w, x: x[:, 1:],
    "transpose": lambda w, x: x.T,
    "transposed sum": lambda w, x: x.T + 1,
    "concat": lambda w, x: lt.concat([x, x]),
    "stack": lambda w, x: lt.stack([x, x], -1),
    "columns": lambda w, x: x[:, [3, 1, 2]],
    "cast": lambda w, x: x.astype(np.int32),
    "mask": lambda w, x: x > 0,
    "power": lambda w, x: lt.abs(x) ** 1.7,
    "gram": lambda w, x: x.T @ x,
    "gradient": lt.grad(lambda w, x: lt.sum(lt.tanh(x @ w))),
}
RAGGED = {
    "pool": lambda w, x: lt.sequence_pool(x, "max"),
    "sequence softmax": lambda w, x: lt.sequence_softmax(x),
    "reverse": lambda w, x: lt.sequence_reverse(x),
    "pad": lambda w, x: lt.sequence_pad(x),
    "centre": lambda w, x: x - lt.sequence_expand_as(lt.sequence_pool(x, "mean"), x),
    "look ahead": lambda w, x: lt.row_conv(x, w[:3]),
    "first sequence": lambda w, x: x[:1],
}
FUNCTIONS = DENSE | RAGGED


def operands(name, batch, width):
    x = sequences(ragged_lengths(batch) if batch > 1 else [2], width)
    w = lt.parameter(sequences([width], width).data / width**0.5)
    return w, x if name in RAGGED else x.rows()


@pytest.mark.parametrize(("batch", "width"), [(1, 8), (128, 200)], ids=["tiny", "large"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_against_eager(race, name, batch, width, threads):
    plain, (w, x) = FUNCTIONS[name], operands(name, batch, width)
    fast = lt.compile(plain)
    assert_allclose(fast(w, x).data, plain(w, x).data, rtol=1e-3, atol=1e-2)
    group = f"lt.compile against eager (none under 1x), {threads} thread(s)"
    race(group, f"{name}, {x.data.shape}", lambda: fast(w, x), {"eager": lambda: plain(w, x)})


@lt.cell
def lstm(p, x, state):
    h, c = state
    i, f, g, o = lt.split(x @ p["w"] + h @ p["u"] + p["b"], 4)
    c = lt.sigmoid(f) * c + lt.sigmoid(i) * lt.tanh(g)
    h = lt.sigmoid(o) * lt.tanh(c)
    return h, (h, c)


@pytest.mark.parametrize("hidden", [64, 128, 256])
def test_a_streaming_step_of_a_users_cell(race, hidden, threads):
    layer, theirs = twins("LSTM", hidden, hidden)
    w, u, b, c = (each.detach().numpy() for each in theirs.parameters())
    p = {"w": lt.parameter(w.T), "u": lt.parameter(u.T), "b": lt.parameter(b + c)}
    x = sequences([1], hidden).data
    whole = layer.step(x)[1]
    state = tuple(each[0] for each in whole)
    session = onnx_session(onnx_model(theirs, ["h", "c"]), threads)
    feeds = {"x": x[None], "h": whole[0].data, "c": whole[1].data}
    assert_allclose(session.run(None, feeds)[0][0, 0], lstm.step(p, x, state)[0], atol=1e-5)
    for target, peers in [
        ("ONNX Runtime (1.4x)", {"ONNX Runtime": lambda: session.run(None, feeds)}),
        ("our layer (0.9x)", {"lt.nn.LSTM": lambda: layer.step(x, whole)}),
    ]:
        group = f"A streaming step of a user's cell against {target}, {threads} thread(s)"
        race(group, f"hidden {hidden}", lambda: lstm.step(p, x, state), peers)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_training_step_with_its_optimizer(race, kind, threads):
    layer, theirs = twins(kind, 32, 32)
    x, optimizer = sequences(ragged_lengths(16), 32), lt.nn.Adam(layer, 1e-4)
    gradient = lt.compile(lt.grad(lambda layer, x: lt.sum(layer(x)[0] ** 2)))
    their_optimizer = torch.optim.Adam(theirs.parameters(), 1e-4, fused=True)

    def their_step(inputs):
        their_optimizer.zero_grad()
        outputs = [theirs(each)[0] for each in inputs]
        sum((y if torch.is_tensor(y) else y.data).square().sum() for y in outputs).backward()
        their_optimizer.step()

    batches, own = torch_inputs(x), gradient(layer, x)
    their_step(batches["packed"])
    assert_allclose(own.weight_hh_l0, theirs.weight_hh_l0.grad, rtol=1e-3, atol=1e-3)
    peers = {f"PyTorch, {name}": lambda b=b: their_step(b) for name, b in batches.items()}
    group = f"A compiled training step with Adam (3x), {threads} thread(s)"
    race(group, f"{kind}, hidden 32, batch 16", lambda: optimizer.step(gradient(layer, x)), peers)
