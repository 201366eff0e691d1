"""Cells as users write them, against `lax.scan` and a PyTorch loop."""

import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from jax import numpy as jnp
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from bench.peers import batchings

# Each step is written once, against the few functions that the three libraries share.
JAX = SimpleNamespace(
    split=functools.partial(jnp.split, axis=-1),
    layer_norm=jax.nn.standardize,
    sigmoid=jax.nn.sigmoid,
    tanh=jnp.tanh,
)
TORCH = SimpleNamespace(
    split=lambda z, count: z.chunk(count, -1),
    layer_norm=lambda z: torch.nn.functional.layer_norm(z, z.shape[-1:]),
    sigmoid=torch.sigmoid,
    tanh=torch.tanh,
)


def layer_norm_lstm(m, p, projected, h, c):
    i, f, g, o = m.split(m.layer_norm(projected + h @ p["u"]) * p["v"], 4)
    c = m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(g)
    return m.sigmoid(o) * m.tanh(m.layer_norm(c)), c


def peephole_lstm(m, p, projected, h, c):
    (i, f, g, o), (p_i, p_f, _, p_o) = m.split(projected + h @ p["u"], 4), m.split(p["v"], 4)
    c = m.sigmoid(f + p_f * c) * c + m.sigmoid(i + p_i * c) * m.tanh(g)
    return m.sigmoid(o + p_o * c) * m.tanh(c), c


def minimal_gated_unit(m, p, projected, h):
    (x_f, x_n), (u_f, u_n) = m.split(projected + p["v"], 2), m.split(p["u"], 2)
    f = m.sigmoid(x_f + h @ u_f)
    return (h + f * (m.tanh(x_n + (f * h) @ u_n) - h),)


CELLS = {layer_norm_lstm: (4, 2), peephole_lstm: (4, 2), minimal_gated_unit: (2, 1)}


def jax_loss(step, states, p, batches):
    def scanned(state, projected):
        state = step(JAX, p, projected, *state)
        return state, state[0]

    starts = [(jnp.zeros((x.shape[1], len(p["u"]))),) * states for x in batches]
    pairs = zip(starts, batches, strict=True)
    outputs = [jax.lax.scan(scanned, start, x @ p["w"])[1] for start, x in pairs]
    return sum(y.sum() for y in outputs), outputs


def torch_loop(step, states, p, batches):
    outputs = []
    for x in batches:
        state, steps = (torch.zeros(x.shape[1], len(p["u"])),) * states, []
        for projected in (x @ p["w"]).unbind():
            state = step(TORCH, p, projected, *state)
            steps.append(state[0])
        outputs.append(torch.stack(steps))
    return outputs


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize("hidden", [32, 100, 256])
@pytest.mark.parametrize("step", CELLS)
def test_a_users_cell(race, step, hidden, backward, threads):
    """XLA always takes all cores, so on one thread JAX has the advantage."""
    (gates, states), rng = CELLS[step], np.random.default_rng(0)
    shapes = {"w": (hidden, gates * hidden), "u": (hidden, gates * hidden), "v": gates * hidden}
    arrays = {k: (rng.normal(size=s) / hidden**0.5).astype(np.float32) for k, s in shapes.items()}
    x, p = sequences(ragged_lengths(64), hidden), {k: lt.parameter(v) for k, v in arrays.items()}

    @lt.cell
    def cell(p, x, state):
        state = step(lt, p, x @ p["w"], *state)
        return state[0], state

    init = (np.zeros(hidden, np.float32),) * states
    gradient = lt.grad(lambda p: lt.sum(cell(p, x, init=init)[0]))

    def train():
        for name, values in arrays.items():  # as after an update
            p[name].assign(values)
        return gradient(p)

    loss = functools.partial(jax_loss, step, states)
    jitted = jax.jit(jax.grad(lambda *a: loss(*a)[0]) if backward else lambda *a: loss(*a)[1])
    jax_p = jax.device_put(arrays)
    torch_p = {k: torch.tensor(v, requires_grad=backward) for k, v in arrays.items()}

    def run_torch(batches):
        outputs = torch_loop(step, states, torch_p, batches)
        if backward:
            return torch.autograd.grad(sum(y.sum() for y in outputs), list(torch_p.values()))
        return outputs

    peers = {}
    for name, parts in batchings(x).items():
        on_jax, on_torch = ([put(a) for a, _ in parts] for put in (jnp.asarray, torch.tensor))
        peers[f"JAX, {name}"] = lambda b=on_jax: jax.block_until_ready(jitted(jax_p, b))
        peers[f"PyTorch loop, {name}"] = functools.partial(run_torch, on_torch)
    if not backward:
        expected = cell(p, x, init=init)[0][0].data
        for name in ("JAX, padded", "PyTorch loop, padded"):
            assert_allclose(peers[name]()[0][: len(expected), 0], expected, atol=1e-3)
    target = "with backward (mean 4x)" if backward else "forward (mean 3x)"
    work = 2 * len(x.data) * 2 * gates * hidden**2 * (2.5 if backward else 1)
    ours = train if backward else lambda: cell(p, x, init=init)
    race(
        f"A user's cell, {target}, {threads} thread(s)",
        f"{step.__name__}, hidden {hidden}",
        ours,
        peers,
        work,
    )


@lt.cell
def lstm_by_gates(p, x, state):
    h, c = state
    i, f, g, o = (x @ gate["w"] + h @ gate["u"] + gate["b"] for gate in p)
    c = lt.sigmoid(f) * c + lt.sigmoid(i) * lt.tanh(g)
    h = lt.sigmoid(o) * lt.tanh(c)
    return h, (h, c)


@pytest.mark.parametrize("hidden", [32, 100, 256])
def test_one_matrix_per_gate(race, hidden, threads):
    layer, x = lt.nn.LSTM(hidden, hidden, rng=0), sequences(ragged_lengths(64), hidden)
    w, u, a, b = (np.split(each, 4) for each in layer.state_dict().values())
    p = [
        {"w": lt.parameter(w[k].T), "u": lt.parameter(u[k].T), "b": lt.parameter(a[k] + b[k])}
        for k in range(4)
    ]
    init = (np.zeros(hidden, np.float32),) * 2
    assert_allclose(lstm_by_gates(p, x, init=init)[0].data, layer(x)[0].data, atol=1e-5)
    group = f"An LSTM with one matrix per gate (0.91x), {threads} thread(s)"
    peers = {"lt.nn.LSTM": lambda: layer(x)}
    race(group, f"hidden {hidden}", lambda: lstm_by_gates(p, x, init=init), peers)
