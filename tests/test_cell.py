"""What `lt.cell` accepts, against plain loops in NumPy."""

import pickle
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from tests.helpers import assert_fused, assert_trees_close, check_gradient, ragged

both_ways = pytest.mark.parametrize("fuse", [True, False], ids=["fused", "scopes"])


def elman(p, x, h):
    h = lt.tanh(x @ p["w"] + h @ p["u"])
    return h, h


def numpy_elman(p, rows, h):
    outputs = []
    for x in rows:
        h = np.tanh(x @ p["w"] + h @ p["u"])
        outputs.append(h)
    return np.reshape(outputs, (len(rows), len(h))), h


@pytest.fixture
def p(rng):
    return {"w": rng.normal(size=(3, 5)), "u": rng.normal(size=(5, 5)) / 2}


@both_ways
@pytest.mark.parametrize("reverse", [False, True])
def test_each_sequence_runs_from_its_own_state(fuse, reverse, p, rng):
    x, state = ragged(rng, [[1, 0, 3], [3, 0, 6, 1]], 3), rng.normal(size=(4, 5))
    y, last = lt.cell(elman, fuse=fuse)(p, x, state, reverse=reverse)
    assert y.lod[1] is x.lod[1]
    order = slice(None, None, -1 if reverse else 1)
    inner = lambda t: [rows for outer in t.to_sequences() for rows in outer]  # noqa: E731
    for seq, (rows, found) in enumerate(zip(inner(x), inner(y), strict=True)):
        outputs, h = numpy_elman(p, rows[order], state[seq])
        assert_allclose(found, outputs[order], atol=1e-12)
        assert_allclose(last[seq], h, atol=1e-12)


@both_ways
@pytest.mark.parametrize("batch_first", [False, True])
def test_dense_input(fuse, batch_first, p, rng):
    cell, x, init = lt.cell(elman, fuse=fuse), rng.normal(size=(2, 4, 3)), rng.normal(size=5)
    expected = np.stack([numpy_elman(p, rows[::-1], init)[0][::-1] for rows in x])
    x, expected = (x, expected) if batch_first else (x.swapaxes(0, 1), expected.swapaxes(0, 1))

    def run(p, x, init):
        return cell(p, x, init=init, batch_first=batch_first, reverse=True)

    assert_allclose(run(p, x, init)[0], expected, atol=1e-12)
    check_gradient(run, p, x, init)


@both_ways
def test_step_continues_a_call(fuse, p, rng):
    cell, x = lt.cell(elman, fuse=fuse), rng.normal(size=(3, 2, 3))
    y, _ = cell(p, x, init=np.zeros(5))
    assert_array_equal(cell.step(p, x[2], cell(p, x[:2], init=np.zeros(5))[1])[0], y[2])
    check_gradient(cell.step, p, x[0], rng.normal(size=(2, 5)))


Pair = namedtuple("Pair", ["left", "right"])


@both_ways
def test_trees_and_memories_that_are_never_output(fuse, rng):
    @lt.cell(fuse=fuse)
    def step(p, x, state):
        count = state["count"] + 1
        total = state["total"] + x.left * x.right
        return {"mean": total / count, "echo": x.left}, {"total": total, "count": count}

    x = Pair(ragged(rng, [3, 2], 4), ragged(rng, [3, 2]))
    y, last = step(None, x, init={"count": 0, "total": np.zeros(4)})
    products = x.left.data * x.right.data[:, None]
    assert_allclose(y["mean"].data[[2, 4]], [products[:3].mean(0), products[3:].mean(0)])
    assert_array_equal(y["echo"].data, x.left.data)
    assert last["count"].data.tolist() == [3, 2]


@both_ways
def test_reset_flags_start_new_episodes(fuse, p, rng):
    cell, x, init = lt.cell(elman, fuse=fuse), ragged(rng, [5, 3], 3), rng.normal(size=5)
    flags = np.array([0, 0, 1, 0, 1, 0, 1, 0], bool)
    episodes = lt.LoDTensor.from_lengths(x.data, [2, 2, 1, 1, 2])
    found = cell(p, x, init=init, reset=flags)[0]
    assert_allclose(found.data, cell(p, episodes, init=init)[0].data, atol=1e-12)
    flags = lt.LoDTensor(flags, x.lod)
    state = rng.normal(size=(2, 5))
    check_gradient(lambda p, x, s, i: cell(p, x, s, init=i, reset=flags), p, x, state, init)
    if fuse:
        assert_fused(cell, p, x, init=init, reset=flags)


@both_ways
def test_dense_context(fuse, p, rng):
    @lt.cell(fuse=fuse)
    def step(p, x, h, context):
        return elman(p, x * context["scale"] + lt.tanh(context["shift"]), h)

    x = ragged(rng, [2, 0, 4], 3)
    context = {"scale": rng.normal(size=3), "shift": rng.normal(size=(3, 3))}
    y, _ = step(p, x, init=np.zeros(5), context=context)
    rows = x[2].data * context["scale"][2] + np.tanh(context["shift"][2])
    assert_allclose(y[2], numpy_elman(p, rows, np.zeros(5))[0], atol=1e-12)
    check_gradient(lambda p, x, c: step(p, x, init=np.zeros(5), context=c), p, x, context)


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(0)


# How a step may spell attention, and the same in NumPy.
ATTENTION = {
    "dot": (
        lambda p, s, h: lt.softmax(s @ (p["w"] @ h) / np.sqrt(3)) @ s,
        lambda p, s, h: softmax(s @ (p["w"] @ h) / np.sqrt(3)) @ s,
    ),
    "additive": (
        lambda p, s, h: lt.sum(lt.softmax(lt.tanh(s @ p["w"] + h) @ p["u"][0], 0)[:, None] * s, 0),
        lambda p, s, h: softmax(np.tanh(s @ p["w"] + h) @ p["u"][0]) @ s,
    ),
    "transposed": (
        lambda p, s, h: s.T @ lt.sequence_softmax(h[:3] @ s.T),
        lambda p, s, h: s.T @ softmax(h[:3] @ s.T),
    ),
    "by column": (
        lambda p, s, h: lt.sequence_pool(lt.sequence_softmax(s * h[None, 1:4]) * s, "sum"),
        lambda p, s, h: (softmax(s * h[1:4]) * s).sum(0),
    ),
    "mean": (
        lambda p, s, h: lt.mean(lt.sigmoid(s + h[:3]), axis=0),
        lambda p, s, h: (1 / (1 + np.exp(-s - h[:3]))).sum(0) / max(len(s), 1),
    ),
}


@both_ways
@pytest.mark.parametrize("kind", ATTENTION)
def test_attention_over_a_second_ragged_input(fuse, kind, p, rng):
    attend, reference = ATTENTION[kind]
    step = lt.cell(lambda p, x, h, source: elman(p, x + attend(p, source, h), h), fuse=fuse)
    x, source = ragged(rng, [3, 2, 0, 4], 3), ragged(rng, [19, 0, 2, 1], 3)
    state = rng.normal(size=(4, 5))
    y, _ = step(p, x, state, context=source)
    for rows, own, h, found in zip(x, source, state, y, strict=True):
        for row, output in zip(rows.data, found.data, strict=True):
            h = numpy_elman(p, [row + reference(p, own.data, h)], h)[1]
            assert_allclose(output, h, atol=1e-12)
    check_gradient(lambda p, x, h, s: step(p, x, h, context=s), p, x, state, source)
    if fuse:
        assert_fused(step, p, x, state, context=source)


def test_attention_weights_can_be_an_output(p, rng):
    @lt.cell
    def step(p, x, h, source):
        weights = lt.softmax(source @ h[:3])
        return weights, elman(p, x + weights @ source, h)[1]

    x, source = ragged(rng, [2, 3], 3), ragged(rng, [4, 1], 3)
    weights, _ = step(p, x, init=np.ones(5), context=source)
    assert weights.lengths().tolist() == [4, 4, 1, 1, 1]
    assert_allclose(lt.sequence_pool(weights, "sum").data, 1)
    assert "output is a sub-sequence" in step.explain(p, x, init=np.ones(5), context=source)
    check_gradient(lambda p, x, s: step(p, x, init=np.ones(5), context=s), p, x, source)


def test_contexts_that_meet_must_have_one_lod(rng):
    step = lt.cell(lambda p, x, h, kv: (h, lt.softmax(kv[0] @ h) @ kv[1]))
    context = ragged(rng, [2, 3], 3), ragged(rng, [3, 2], 3)
    with pytest.raises(ValueError, match="same LoD"):
        step(None, ragged(rng, [1, 1], 3), init=np.ones(3), context=context)


@both_ways
@pytest.mark.parametrize("keyword", ["state", "init"])
def test_an_inner_cell_booted_from_the_outer_state(fuse, keyword, p, rng):
    inner = lt.cell(elman)

    @lt.cell(fuse=fuse)
    def outer(p, sentence, h):
        words, last = inner(p, sentence, **{keyword: h})
        return (words, last), last / 2

    x = ragged(rng, [[2, 0, 3], [2, 3, 0, 1, 4]], 3)
    (words, lasts), _ = outer(p, x, init=np.ones(5), level=0)
    assert (words.shape, lasts.shape) == ((3, None, None, 5), (3, None, 5))
    for document, found in zip(x.to_sequences(), words.to_sequences(), strict=True):
        h = np.ones(5)
        for sentence, outputs in zip(document, found, strict=True):
            expected, h = numpy_elman(p, sentence, h)
            assert_allclose(outputs, expected, atol=1e-12)
            h = h / 2
    check_gradient(lambda p, x, h: outer(p, x, init=h, level=0), p, x, np.ones(5))


def test_layers_run_inside_a_step(rng):
    layers = lt.nn.LSTM(3, 4, rng=0, dtype=np.float64), lt.nn.GRU(4, 5, rng=1, dtype=np.float64)

    @lt.cell
    def outer(layers, sentence, h):
        return layers[1].step(lt.sequence_pool(layers[0](sentence)[0], "max"), h)

    x = ragged(rng, [[2, 3], [2, 3, 1, 1, 4]], 3)
    expected = layers[1](lt.sequence_pool(layers[0](x)[0], "max"))[0]
    assert_trees_close(outer(layers, x, init=np.zeros((1, 5)), level=0)[0], expected)
    assert_fused(outer, layers, x, init=np.zeros((1, 5)), level=0)
    check_gradient(lambda *args: outer(*args, init=np.zeros((1, 5)), level=0), layers, x)


def test_ids_are_looked_up_before_the_loop(p, rng):
    p["table"] = rng.normal(size=(9, 3))
    step = lt.cell(lambda p, word, h: elman(p, p["table"][word], h))
    words = lt.LoDTensor.from_sequences([[1, 8, 1], [0]])
    expected = lt.cell(elman)(p, lt.embedding(words, p["table"]), init=np.zeros(5))
    assert_trees_close(step(p, words, init=np.zeros(5)), expected)
    assert_fused(step, p, words, init=np.zeros(5))
    check_gradient(lambda p: step(p, words, init=np.zeros(5)), p)


def test_a_matrix_memory(rng):
    @lt.cell
    def step(p, x, memory):
        memory = 0.9 * memory + x[:, None] * x[None, :]
        return memory @ x, memory

    x = ragged(rng, [3, 1], 2)
    y, _ = step(None, x, init=np.zeros((2, 2)))
    a, b, _ = x[0].data
    assert_allclose(y[0][1], (0.9 * np.outer(a, a) + np.outer(b, b)) @ b)
    assert_fused(step, None, x, init=np.zeros((2, 2)))
    check_gradient(lambda x, m: step(None, x, init=m), x, np.eye(2))


def test_a_step_can_feed_its_own_choice_back(rng):
    table = rng.normal(size=(6, 6))

    @lt.cell
    def greedy(table, _, word):
        word = lt.argmax(lt.embedding(word, table))
        return word, word

    words, _ = greedy(table, ragged(rng, [3]), init=2)
    first = table[2].argmax()
    assert words.data.tolist()[:2] == [first, table[first].argmax()]


@both_ways
def test_dropout_draws_a_mask_for_every_step(fuse):
    step = lt.cell(lambda rng, x, h: (lt.dropout(h * x, 0.5, rng), h), fuse=fuse)
    x = lt.LoDTensor.from_lengths(np.ones((6, 40)), [4, 2])

    def run(x):
        return step(np.random.default_rng(0), x, init=np.ones(40))[0]

    assert len(np.unique(run(x).data, axis=0)) == 6
    assert_array_equal(lt.grad(lambda x: lt.sum(run(x)))(x).data, run(x).data)


def test_a_cell_can_be_a_method(rng):
    class Decay(lt.nn.Module):
        def __init__(self):
            self.rate = lt.parameter(0.5)

        @lt.cell
        def run(self, x, h):
            return h, self.rate * h + x

    x = lt.LoDTensor.from_sequences([[1.0, 1.0, 1.0]])
    assert Decay().run(x, init=0.0)[1].item() == 1.75
    assert lt.grad(lambda m: lt.sum(m.run(x, init=0.0)[1]))(Decay()).rate.item() == 2


def test_the_state_takes_the_dtype_of_the_step(p, rng):
    p = {name: w.astype(np.float32) for name, w in p.items()}
    x = ragged(rng, [2], 3, dtype=np.float32)
    assert lt.cell(elman)(p, x, init=np.zeros(5))[1].dtype == np.float32
    assert lt.cell(elman)(p, x, init=np.zeros(5, int))[1].dtype == np.float32
    assert lt.cell(elman)(p, x.astype(np.float64), init=np.zeros(5))[1].dtype == np.float64


def test_cells_pickle():
    assert pickle.loads(pickle.dumps(lt.nn.cells.lstm)) is lt.nn.cells.lstm
    assert pickle.loads(pickle.dumps(lt.cell(elman))).function is elman


def branches(p, x, h):
    if lt.sum(x) > 0:
        return h, h
    return x, x


def calls_a_ufunc(p, x, h):
    h = np.tanh(h)
    return h, h


def calls_numpy(p, x, h):
    h = np.concatenate([x, h])
    return h, h


def widens(p, x, h):
    h = lt.concat([x, h])
    return h, h


def mismatches(p, x, h):
    h = h @ np.ones((4, 4))
    return h, h


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (branches, "lt.where"),
        (calls_a_ufunc, "lt.tanh"),
        (calls_numpy, "NumPy"),
        (widens, r"state has shape \(3,\) before the step and \(6,\) after"),
        (mismatches, "cannot multiply"),
    ],
)
def test_mistakes_point_at_the_users_line(step, message, rng):
    line = step.__code__.co_firstlineno + 1
    with pytest.raises((TypeError, ValueError), match=f"test_cell.py, line {line}: .*{message}"):
        lt.cell(step)(None, ragged(rng, [2], 3), init=np.zeros(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a start"),
        ({"state": np.zeros((3, 5))}, "2 sequences.*init="),
        ({"state": np.zeros(5)}, "2 sequences.*init="),
        ({"state": np.zeros((2, 5)), "reset": np.zeros(3)}, "init=, which is missing"),
        ({"init": np.zeros(5), "reset": np.zeros(4)}, "LoD ends at 3, but there are 4 rows"),
        ({"init": np.zeros(5), "context": np.zeros((3, 1))}, "context.*2 sequences"),
        ({"init": np.zeros(5), "level": 1}, "no level 1"),
    ],
)
def test_bad_arguments(options, message, p, rng):
    with pytest.raises((TypeError, ValueError), match=message):
        lt.cell(elman)(p, ragged(rng, [2, 1], 3), **options)


@pytest.mark.parametrize("result", [lambda h: h, lambda h: (h, (h, h)), lambda h: (h, None)])
def test_a_step_must_return_a_state_like_its_own(result, rng):
    with pytest.raises((TypeError, ValueError), match="pair|structure"):
        lt.cell(lambda p, x, h: result(h))(None, ragged(rng, [2], 3), init=np.zeros(3))


@both_ways
def test_inputs_must_have_the_same_steps(fuse, rng):
    step = lt.cell(lambda p, x, h: (x[0] + x[1], h), fuse=fuse)
    with pytest.raises(ValueError, match="same LoD"):
        step(None, (ragged(rng, [2, 1], 3), ragged(rng, [1, 2], 3)), init=())


def test_a_step_looks_up_its_own_last_choice():
    rng = np.random.default_rng(0)
    table, weights, rows = (rng.normal(size=shape) for shape in [(7, 5), (5, 7), (6, 5)])

    @lt.cell
    def choose(p, x, token):
        token = lt.argmax((lt.embedding(token, table) + x) @ weights)
        return token, token

    expected = [1]
    for row in rows:
        expected.append(np.argmax((table[expected[-1]] + row) @ weights))
    x = lt.LoDTensor.from_sequences([rows])
    assert "not fused" not in choose.explain(None, x, init=1)
    assert choose(None, x, init=1)[0].data.tolist() == expected[1:]
    with pytest.raises(IndexError, match="holds 9"):
        choose(None, x, init=9)
