"""Recurrences as their papers write them, for any NumPy-like namespace, and JAX's scan of them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Model(NamedTuple):
    step: Callable  # (m, p, x, state), where m is lodtensor or jax.numpy
    weights: dict
    init: object
    width: tuple  # of a row of x


def sigmoid(m, x):
    return 0.5 + 0.5 * m.tanh(0.5 * x)


def softplus(m, x):
    return m.log1p(m.exp(x))


def unit(m, x):
    return x / m.sqrt(m.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def weights(rng, **shapes):
    return {name: rng.normal(size=shape) / np.sqrt(shape[0]) for name, shape in shapes.items()}


def attention_weights(rng, heads, size, **others):
    d = heads * size
    return weights(rng, q=(d, d), k=(d, d), v=(d, d), o=(d, d), **others)


def qkv(p, x, heads):
    return ((x @ p[name]).reshape(heads, -1) for name in "qkv")


def mamba(rng, heads, size, n=16):
    d, rank = heads * size, 4

    def step(m, p, x, state):
        window, h = state
        xz = x @ p["in"]
        window = m.stack([window[1], window[2], window[3], xz[:d]])
        u = m.sum(window * p["conv"], axis=0)
        u = u * sigmoid(m, u)
        low = u @ p["x"]
        dt, b, c = softplus(m, low[:rank] @ p["dt"]), low[rank : rank + n], low[rank + n :]
        h = m.exp(dt[:, None] * -m.exp(p["a"])) * h + (dt * u)[:, None] * b[None, :]
        return ((h @ c + p["d"] * u) * xz[d:] * sigmoid(m, xz[d:])) @ p["o"], (window, h)

    shapes = {"in": (d, 2 * d), "conv": (4, d), "x": (d, rank + 2 * n), "dt": (rank, d)}
    p = weights(rng, **shapes, a=(d, n), d=(d,), o=(d, d))
    return Model(step, p, (np.zeros((4, d)), np.zeros((d, n))), (d,))


def mamba2(rng, heads, size):
    d = heads * size

    def step(m, p, x, h):
        u, b, c, dt = (x @ p["u"]).reshape(heads, size), x @ p["b"], x @ p["c"], x @ p["dt"]
        dt = softplus(m, dt)
        h = m.exp(-dt * m.exp(p["a"]))[:, None, None] * h + m.einsum("h,hp,n->hpn", dt, u, b)
        return (m.einsum("hpn,n->hp", h, c) + p["d"][:, None] * u).reshape(-1) @ p["o"], h

    p = weights(rng, u=(d, d), b=(d, size), c=(d, size), dt=(d, heads), o=(d, d))
    return Model(
        step, p | weights(rng, a=(heads,), d=(heads,)), np.zeros((heads, size, size)), (d,)
    )


def gla(rng, heads, size):
    d = heads * size

    def step(m, p, x, s):
        q, k, v = qkv(p, x, heads)
        gate = sigmoid(m, x @ p["down"] @ p["up"]).reshape(heads, size) ** (1 / 16)
        s = gate[:, :, None] * s + k[:, :, None] * v[:, None, :]
        return (q[:, None, :] @ s)[:, 0].reshape(-1) @ p["o"], s

    p = attention_weights(rng, heads, size, down=(d, 16), up=(16, d))
    return Model(step, p, np.zeros((heads, size, size)), (d,))


def gated_delta_net(rng, heads, size):
    d = heads * size

    def step(m, p, x, s):
        q, k, v = qkv(p, x, heads)
        q, k, beta = unit(m, q), unit(m, k), sigmoid(m, x @ p["beta"])
        s = s * m.exp(-softplus(m, x @ p["g"]))[:, None, None]
        error = v - m.einsum("hk,hkv->hv", k, s)
        s = s + k[:, :, None] * (beta[:, None] * error)[:, None, :]
        return unit(m, m.einsum("hk,hkv->hv", q, s)).reshape(-1) @ p["o"], s

    p = attention_weights(rng, heads, size, beta=(d, heads), g=(d, heads))
    return Model(step, p, np.zeros((heads, size, size)), (d,))


def rwkv7(rng, heads, size):
    d = heads * size

    def step(m, p, x, state):
        last, s = state
        mixed = x + (last - x) * p["mix"]
        r, k, v = qkv(p, mixed, heads)
        w = m.exp(-0.6 * sigmoid(m, m.tanh(mixed @ p["down"]) @ p["up"])).reshape(heads, size)
        a, removed = sigmoid(m, mixed @ p["a"]).reshape(heads, size), unit(m, k)
        s = (
            s * w[:, None, :]
            - (s @ removed[:, :, None]) * (removed * a)[:, None, :]
            + v[:, :, None] @ k[:, None, :]
        )
        return (s @ r[:, :, None]).reshape(-1) @ p["o"], (x, s)

    p = attention_weights(rng, heads, size, mix=(d,), down=(d, 16), up=(16, d), a=(d, d))
    return Model(step, p, (np.zeros(d), np.zeros((heads, size, size))), (d,))


def mlstm(rng, heads, size):
    d = heads * size

    def step(m, p, x, state):
        c, n, peak = state
        (q, k, v), i, f = qkv(p, x, heads), x @ p["i"], -softplus(m, -(x @ p["f"]))
        top = m.maximum(f + peak, i)
        i, f, k = m.exp(i - top)[:, None], m.exp(f + peak - top)[:, None], k / size**0.5
        c, n = f[..., None] * c + i[..., None] * m.einsum("hv,hk->hvk", v, k), f * n + i * k
        scale = m.maximum(m.abs(m.sum(n * q, axis=-1)), m.exp(-top))
        return (m.einsum("hvk,hk->hv", c, q) / scale[:, None]).reshape(-1) @ p["o"], (c, n, top)

    init = np.zeros((heads, size, size)), np.zeros((heads, size)), np.zeros(heads)
    return Model(step, attention_weights(rng, heads, size, i=(d, heads), f=(d, heads)), init, (d,))


def slstm(rng, heads, size):
    d = heads * size

    def step(m, p, x, state):
        h, c, n, peak = state
        gates = (x @ p["w"]).reshape(heads, 4, size) + m.einsum("hk,khgj->hgj", h, p["r"])
        z, i, f, o = (gates[:, at] for at in range(4))
        top = m.maximum(f + peak, i)
        i, f = m.exp(i - top), m.exp(f + peak - top)
        c, n = f * c + i * m.tanh(z), f * n + i
        h = sigmoid(m, o) * c / n
        return h.reshape(-1), (h, c, n, top)

    p = weights(rng, w=(d, 4 * d), r=(size, heads, 4, size))
    return Model(step, p, (np.zeros((heads, size)),) * 4, (d,))


def liquid(rng, size=12, inputs=5):
    def synapses(m, p, x, name):
        active = softplus(m, p[name]) * sigmoid(m, (x[:, None] - p[f"{name} mu"]) * 3)
        return m.sum(active * p[f"{name} reversal"], axis=0), m.sum(active, axis=0)

    def step(m, p, x, v):
        drive, leak = synapses(m, p, x, "sensory")
        for _ in range(3):
            own_drive, own_leak = synapses(m, p, v, "inter")
            v = (3 * v + drive + own_drive) / (3 + leak + own_leak)
        return v, v

    rows = {"sensory": inputs, "inter": size}
    shapes = {a + b: (n, size) for a, n in rows.items() for b in ("", " mu", " reversal")}
    return Model(step, weights(rng, **shapes), np.zeros(size), (inputs,))


def kalman(rng, size=4, observed=2):
    def step(m, p, y, state):
        mean, cov = state
        mean, cov = p["f"] @ mean, p["f"] @ cov @ p["f"].T + m.diag(m.exp(p["q"]))
        error, s = y - p["h"] @ mean, p["h"] @ cov @ p["h"].T + m.diag(m.exp(p["r"]))
        inverse = m.linalg.inv(s)
        gain = cov @ p["h"].T @ inverse
        cost = error @ inverse @ error + m.log(m.linalg.det(s))
        return cost, (mean + gain @ error, cov - gain @ p["h"] @ cov)

    p = weights(rng, f=(size, size), h=(observed, size), q=(size,), r=(observed,))
    p["f"] *= 0.9 / np.abs(np.linalg.eigvals(p["f"])).max()
    return Model(step, p, (np.zeros(size), np.eye(size)), (observed,))


def hmm(rng, size=8):
    def step(m, p, y, alpha):
        scores = alpha[:, None] + p["moves"]
        peak = m.max(scores, axis=0)
        alpha = peak + m.log(m.sum(m.exp(scores - peak), axis=0)) - 0.5 * (y - p["means"]) ** 2
        return alpha[0], alpha

    p = weights(rng, moves=(size, size), means=(size,))
    return Model(step, p | {"moves": p["moves"] - np.log(size)}, np.zeros(size), ())


def garch(rng):
    def step(m, p, r, variance):
        return m.log(variance) + r * r / variance, p["c"][0] + p["c"][1] * r * r + p["c"][
            2
        ] * variance

    return Model(step, {"c": np.array([0.1, 0.15, 0.8])}, np.array(1.0), ())


def holt_winters(rng, period=12):
    def step(m, p, y, state):
        (level, trend, season), (a, b, c) = state, (p["c"][at] for at in range(3))
        new = a * (y - season[0]) + (1 - a) * (level + trend)
        latest = c * (y - new) + (1 - c) * season[:1]
        state = new, b * (new - level) + (1 - b) * trend, m.concat([season[1:], latest])
        return y - level - trend - season[0], state

    init = np.array(0.0), np.array(0.0), np.zeros(period)
    return Model(step, {"c": np.array([0.3, 0.1, 0.2])}, init, ())


def iir(rng):
    def step(m, p, x, z):
        b0, b1, b2, a1, a2 = (p["c"][at] for at in range(5))
        y = b0 * x + z[0]
        return y, (b1 * x - a1 * y + z[1], b2 * x - a2 * y)

    init = np.array(0.0), np.array(0.0)
    return Model(step, {"c": np.array([0.2, 0.4, 0.2, -0.6, 0.3])}, init, ())


def returns(rng):
    def step(m, p, reward, total):
        total = reward + p["c"][0] * total
        return total, total

    return Model(step, {"c": np.array([0.97])}, np.array(0.0), ())


WITH_HEADS = [mamba, mamba2, gla, gated_delta_net, rwkv7, mlstm, slstm]
SERIES = [kalman, hmm, garch, holt_winters, iir, returns]


def in_jax(model):
    """(p, x, mask) -> (outputs, last states) for x padded to (T, B, ...)."""
    import jax
    import jax.numpy as jnp

    def run(p, x, mask):
        def step(state, item):
            y, new = jax.vmap(lambda x, s: model.step(jnp, p, x, s))(item[0], state)

            def kept(new, old):
                return jnp.where(item[1].reshape(-1, *[1] * (new.ndim - 1)), new, old)

            return jax.tree.map(kept, new, state) if mask is not None else new, y

        init = jax.tree.map(
            lambda s: jnp.broadcast_to(s, (x.shape[1], *s.shape)).astype(x.dtype), model.init
        )
        state, y = jax.lax.scan(step, init, (x, mask))
        return y, state

    return run


def padded(sequences):
    """(T, B, ...) and the mask of the real rows."""
    lengths = np.array([len(each) for each in sequences])
    mask = np.arange(lengths.max())[:, None] < lengths
    x = np.zeros(mask.shape + sequences[0].shape[1:], sequences[0].dtype)
    x.swapaxes(0, 1)[mask.T] = np.concatenate(sequences)
    return x, mask
