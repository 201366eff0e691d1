"""Recurrences with matrix states and with a few numbers, as their authors first write them.

XLA always takes all cores, so on one thread JAX has the advantage.
"""

import functools
import subprocess
import sys

import jax
import numba
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import numpy as jnp
from numpy.testing import assert_allclose

import lodtensor as lt
from bench import series_loops
from bench.inputs import ragged_lengths, sequences
from bench.peers import batchings
from tests import recurrences

pytestmark = pytest.mark.usefixtures("short_turns")
directions = pytest.mark.parametrize("backward", [False, True], ids=["forward", "training"])


class Projections(dict):
    """Stands for a row, and serves its products from those made for all rows before the scan."""

    def __matmul__(self, weight):
        return self[id(weight)]


class Later:
    """Stands for the output's matrix, which multiplies all rows after the scan."""

    __array_priority__ = 1000

    def __rmatmul__(self, y):
        return y


def jax_outputs(model, p, x):
    """JAX at its best: no mask, and the products of inputs and outputs outside the scan."""
    rows = x
    if model.width and "mix" not in p and next(iter(p)) != "f":
        rows = {id(w): x @ w for w in p.values() if w.ndim == 2 and len(w) == x.shape[-1]}
    own = p | {"o": Later()}

    def one(row, state):
        return model.step(jnp, own, Projections(row) if rows is not x else row, state)

    def start(value):
        return jnp.broadcast_to(value, (x.shape[1], *value.shape)).astype(x.dtype)

    y = jax.lax.scan(lambda s, r: jax.vmap(one)(r, s)[::-1], jax.tree.map(start, model.init), rows)[
        1
    ]
    return y @ p["o"] if "o" in p else y


def contenders(model, x, backward):
    """Our call, and JAX's on each way to batch x."""
    arrays = {name: each.astype(x.dtype) for name, each in model.weights.items()}
    p, on_jax = {name: lt.parameter(each) for name, each in arrays.items()}, jax.device_put(arrays)
    cell = lt.cell(functools.partial(model.step, lt))
    init = jax.tree.map(lambda each: each.astype(x.dtype), model.init)

    def outputs(p, batches):
        return [jax_outputs(model, p, each) for each in batches]

    def loss(p, batches):
        return sum(y.sum() for y in outputs(p, batches))

    jitted, peers = jax.jit(jax.grad(loss) if backward else outputs), {}
    for name, parts in batchings(x).items():
        batches = [jnp.asarray(each) for each, _ in parts]
        peers[f"JAX, {name}"] = lambda b=batches: jax.block_until_ready(jitted(on_jax, b))
    if backward:
        gradient = lt.compile(lt.grad(lambda p, x: lt.sum(cell(p, x, init=init)[0])))
        return lambda: gradient(p, x), peers
    expected = cell(p, x, init=init)[0][0].data
    assert_allclose(peers["JAX, padded"]()[0][: len(expected), 0], expected, rtol=1e-2, atol=1e-2)
    return lambda: cell(p, x, init=init), peers


@directions
@pytest.mark.parametrize("make", recurrences.WITH_HEADS)
def test_a_state_for_each_head(race, make, backward, threads):
    model = make(np.random.default_rng(0), heads=4, size=48)
    group = f"Steps with heads (mean 4x, none under 2x), {threads} thread(s)"
    case = f"{make.__name__}, {'training' if backward else 'forward'}"
    race(group, case, *contenders(model, sequences(ragged_lengths(32), *model.width), backward))


@directions
@pytest.mark.parametrize("count", [1, 256])
@pytest.mark.parametrize("make", recurrences.SERIES)
def test_a_series(race, make, count, backward, threads):
    model = make(rng := np.random.default_rng(0))
    lengths = [10_000] if count == 1 else 10 * ragged_lengths(count)
    x = lt.LoDTensor.from_lengths(rng.normal(size=(sum(lengths), *model.width)), lengths)
    with jax.enable_x64():
        ours, peers = contenders(model, x, backward)
        if not backward:
            numba.set_num_threads(threads)
            loop = series_loops.over_sequences(
                getattr(series_loops, make.__name__), min(count, threads) > 1
            )
            peers["numba"] = functools.partial(loop, x.data, x.lod[0], *model.weights.values())
            assert_allclose(peers["numba"](), ours()[0].data, rtol=1e-7, atol=1e-9)
        case = f"{make.__name__}, {count} series, {'training' if backward else 'forward'}"
        race(f"Series (mean 2x, none under 0.8x), {threads} thread(s)", case, ours, peers)


@lt.cell
def delta_rule(p, x, s):
    q, k, v, decay, beta = x
    s = s * lt.exp(decay)[:, None, None]
    s = s + k[:, :, None] * (beta[:, None] * (v - (k[:, None, :] @ s)[:, 0]))[:, None, :]
    return (q[:, None, :] @ s)[:, 0], s


def linear_attention(heads, threads):
    names = ["q", "k", "v", "", "decay", "beta"]
    attributes = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "gated_delta"}
    node = onnx.helper.make_node(
        "LinearAttention", names, ["y", "s"], domain="com.microsoft", scale=1.0, **attributes
    )
    inputs, outputs = (
        [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
            for name in each
            if name
        ]
        for each in (names, "ys")
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "delta rule", inputs, outputs),
        opset_imports=[onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(node.domain, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize("count", [1, 16])
@pytest.mark.parametrize("size", [48, 64, 80, 128])
def test_the_gated_delta_rule_alone(race, size, count, threads):
    rng, heads = np.random.default_rng(0), 4
    lengths = [1000] if count == 1 else 5 * ragged_lengths(count)
    q, k, v = rng.normal(size=(3, sum(lengths), heads, size)).astype(np.float32) / size**0.5
    decay, beta = rng.random((2, sum(lengths), heads), np.float32)
    arrays = {"q": q, "k": k, "v": v, "decay": -0.1 * decay, "beta": beta}
    x = tuple(lt.LoDTensor.from_lengths(each, lengths) for each in arrays.values())
    init, session = np.zeros((heads, size, size), np.float32), linear_attention(heads, threads)
    feeds = [
        {name: each[start:stop].reshape(1, stop - start, -1) for name, each in arrays.items()}
        for start, stop in zip(x[0].lod[0], x[0].lod[0][1:], strict=False)
    ]
    peers = {"ONNX Runtime, singly": lambda: [session.run(None, each)[0][0] for each in feeds]}
    expected = np.concatenate(peers["ONNX Runtime, singly"]())
    assert_allclose(
        delta_rule(None, x, init=init)[0].data.reshape(expected.shape), expected, atol=1e-4
    )
    race(
        f"The gated delta rule (mean 1.7x, none under 1.3x), {threads} thread(s)",
        f"{count} sequence(s), 4 heads of {size}",
        lambda: delta_rule(None, x, init=init),
        peers,
        7 * q.size * size,
    )


@pytest.mark.parametrize("way", ["lt.compile", ""], ids=["compiled", "eager"])
def test_memory_of_training(note, way):
    """In a process of its own, since memory that earlier calls keep for reuse would not count."""
    script = f"""
import functools, tracemalloc, numpy as np, lodtensor as lt
from bench.inputs import sequences
from tests.recurrences import gated_delta_net
model = gated_delta_net(np.random.default_rng(0), heads=4, size=32)
p = lt.tree_map(lambda each: lt.parameter(each.astype(np.float32)), model.weights)
cell = lt.cell(functools.partial(model.step, lt))
gradient = {way}(lt.grad(lambda p, x: lt.sum(cell(p, x, init=model.init)[0] ** 2)))
gradient(p, sequences([2], 128))
x = sequences([1000] * 8, 128)
tracemalloc.start()
gradient(p, x)
print(tracemalloc.get_traced_memory()[1] / 2**20)
"""
    peak = float(subprocess.check_output([sys.executable, "-c", script]))
    note(f"Training a gated DeltaNet, 4 heads of 32, 8,000 rows (80 MiB) {way}: {peak:.0f} MiB")
