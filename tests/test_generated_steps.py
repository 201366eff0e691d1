"""The fused loop against RecurrentOp, on step functions that Hypothesis writes."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lodtensor as lt
from lodtensor.core import tree
from tests.helpers import assert_fused, assert_trees_close, ragged

# Each takes the parameters, two earlier values of width H and the source, and gives a third.
MOVES = {
    "add": lambda p, a, b, s: a + b,
    "gate": lambda p, a, b, s: lt.sigmoid(a) * b,
    "tanh": lambda p, a, b, s: lt.tanh(a - p["b"]),
    "product": lambda p, a, b, s: a @ p["w"],
    "two products": lambda p, a, b, s: a @ p["w"] + p["u"] @ b + p["b"],
    "joined": lambda p, a, b, s: lt.concat([a, b]) @ p["wide"].T,
    "split": lambda p, a, b, s: lt.maximum(*lt.split(a @ p["wide"], 2)) - b,
    "roll": lambda p, a, b, s: lt.concat([a[1:], b[:1]]) if len(a) > 1 else b,
    "norm": lambda p, a, b, s: lt.layer_norm(a + b, p["b"], eps=0.1),
    "softmax": lambda p, a, b, s: lt.softmax(a) * lt.sum(b),
    "scalar": lambda p, a, b, s: a / (1 + (b @ p["b"]) ** 2) * p["k"],
    "where": lambda p, a, b, s: lt.where((a > 0) & ~(b > 1), a, lt.softplus(b)),
    "peak": lambda p, a, b, s: a - lt.max(b) + lt.abs(lt.min(a)),
    "constant": lambda p, a, b, s: p["b"] * 2 + lt.zeros_like(a),
    "cut": lambda p, a, b, s: lt.stop_gradient(a) * b,
    "attend": lambda p, a, b, s: lt.softmax(lt.tanh(s + a) @ p["b"]) @ s + b,
}
picks = st.integers(0, 99)


@settings(max_examples=30)
@given(
    moves=st.lists(st.tuples(st.sampled_from(list(MOVES)), picks, picks), min_size=1, max_size=7),
    results=st.tuples(picks, picks, picks),
    size=st.sampled_from([1, 7, 16]),
    lengths=st.lists(st.integers(0, 6), max_size=8),
    reverse=st.booleans(),
)
@example([(name, at, at + 1) for at, name in enumerate(MOVES)], (0, 1, 5), 7, [3, 0, 5], False)
@example([("attend", 2, 3), ("attend", 0, 1)], (0, 1, 0), 16, [4, 2], True)
@example([("add", 0, 1)], (4, 2, 3), 7, [4, 2], True)
def test_fused_and_stepwise_agree(moves, results, size, lengths, reverse):
    def step(p, x, state, context):
        values = [context[0], x, *state]
        for name, a, b in moves:
            a, b = (values[-1 - pick % len(values)] for pick in (a, b))
            values.append(MOVES[name](p, a, b, context[1]))
        y, h, c = (values[-1 - pick % len(values)] for pick in results)
        return (y, values[-1]), (lt.tanh(h), c if results[2] % 2 else lt.tanh(c))

    rng, batch = np.random.default_rng(0), len(lengths)
    shapes = {"w": (size, size), "u": (size, size), "wide": (size, 2 * size), "b": (size,), "k": ()}
    p = {name: rng.normal(size=shape) / np.sqrt(size) for name, shape in shapes.items()}
    x, state = ragged(rng, lengths, size), tuple(rng.normal(size=(2, batch, size)))
    context = rng.normal(size=(batch, size)), ragged(rng, rng.integers(0, 11, batch), size)

    def results_and_gradients(cell):
        def run(p, x, state, context):
            return cell(p, x, state, context=context, reverse=reverse)

        result, pullback = lt.vjp(run, p, x, state, context)
        return run(p, x, state, context), result, pullback(tree.map_leaves(lt.tanh, result))

    fused = lt.cell(step)
    assert_fused(fused, p, x, state, context=context)
    expected = results_and_gradients(lt.cell(step, fuse=False))
    assert_trees_close(results_and_gradients(fused), expected, 1e-8)


# Each takes the parameters and two earlier values of shape (heads, n, n), and gives a third.
MATRIX_MOVES = {
    "add": lambda p, a, b: a + b,
    "decay": lambda p, a, b: a * lt.sigmoid(b[:, 0])[:, :, None],
    "for each head": lambda p, a, b: a * lt.tanh(lt.mean(b, (1, 2), keepdims=True)),
    "outer": lambda p, a, b: a[:, 0, :, None] * b[:, None, -1] + a,
    "read": lambda p, a, b: lt.tanh(b[:, :1] @ a) * p["heads"] + b,
    "transpose": lambda p, a, b: a.swapaxes(1, 2) - b,
    "product": lambda p, a, b: lt.tanh(a @ b),
    "sandwich": lambda p, a, b: p["w"] @ lt.tanh(a) @ p["w"].T,
    "blocks": lambda p, a, b: lt.einsum("hi,hij->hj", a[:, 0], p["heads"])[:, None] + b,
    "across heads": lambda p, a, b: a - lt.max(b, 0),
    "softmax": lambda p, a, b: lt.softmax(a, 1) * lt.logsumexp(b, 2, keepdims=True),
    "shift": lambda p, a, b: lt.concat([a[:, 1:], b[:, :1]], 1),
    "pick": lambda p, a, b: a[:, lt.argmax(b[0, 0])][:, None] + b,
    "power": lambda p, a, b: (1 + a * a) ** 0.3 - b,
    "flat": lambda p, a, b: lt.tanh(a.reshape(-1) + b.reshape(-1)).reshape(a.shape),
}


def matrix_case(moves, results, shape, lengths):
    """A step, and the arguments for its cell."""

    def step(p, x, state):
        values = [x, *state]
        for name, a, b in moves:
            a, b = (values[-1 - pick % len(values)] for pick in (a, b))
            values.append(MATRIX_MOVES[name](p, a, b))
        y, s = (values[-1 - pick % len(values)] for pick in results)
        return lt.sum(y * x, 1), (0.5 * s, lt.tanh(values[-1]))

    (heads, size), rng = shape, np.random.default_rng(0)
    p = {"w": rng.normal(size=(size, size)) / size, "heads": rng.normal(size=(heads, size, size))}
    x, state = (
        ragged(rng, lengths, heads, size, size),
        rng.normal(size=(2, len(lengths), *p["heads"].shape)),
    )

    assert_fused(lt.cell(step), p, x, tuple(state))
    return step, (p, x, tuple(state))


def matrix_cases(shapes, steps):
    return given(
        moves=st.lists(
            st.tuples(st.sampled_from(list(MATRIX_MOVES)), picks, picks), min_size=1, max_size=4
        ),
        results=st.tuples(picks, picks),
        shape=st.sampled_from(shapes),
        lengths=st.lists(st.integers(0, steps), max_size=5),
        reverse=st.booleans(),
    )


@settings(max_examples=20)
@matrix_cases([(1, 2), (2, 3), (3, 12), (4, 24), (2, 64)], steps=20)
@example([(name, at, at + 1) for at, name in enumerate(MATRIX_MOVES)], (0, 1), (2, 9), [3, 0], True)
@example([("decay", 0, 2), ("outer", 0, 3), ("read", 0, 4)], (0, 1), (2, 64), [40, 17, 16], False)
def test_fused_and_stepwise_agree_on_matrices(moves, results, shape, lengths, reverse):
    step, arguments = matrix_case(moves, results, shape, lengths)

    def run(cell):
        result, pullback = lt.vjp(lambda *given: cell(*given, reverse=reverse), *arguments)
        return result, pullback(tree.map_leaves(lt.tanh, result))

    assert_trees_close(run(lt.cell(step)), run(lt.cell(step, fuse=False)), 1e-7)
