"""`lt.compile`: every pass fires, leaves a near miss alone, and keeps the results."""

import numpy as np
import pytest

import lodtensor as lt
from lodtensor.core import tree
from lodtensor.jit.cpu.assembler import in_turns
from tests.helpers import (
    assert_trees_close,
    check_gradient,
    instructions,
    optimised_for,
    plans,
    ragged,
)

F64 = {"dtype": np.float64, "rng": 0}


def compiled(function, *arguments):
    """The rewrites that fired and the ops that remain, once the results are seen to hold."""
    fast = lt.compile(function)
    assert_trees_close(fast(*arguments), function(*arguments))
    optimised = optimised_for(fast, *arguments)
    return optimised.fired, [type(op).__name__ for op in optimised.program.ops]


def parameters(rng, **shapes):
    return {name: lt.parameter(rng.normal(size=shape) / 2) for name, shape in shapes.items()}


@pytest.fixture
def x(rng):
    return ragged(rng, [3, 0, 5], 4)


def test_a_product_takes_its_transpose_and_bias(x, rng):
    p = parameters(rng, w=(6, 4), b=6)
    fired, ops = compiled(lambda x: lt.relu(p["b"] + x @ p["w"].T), x)
    assert (fired, ops) == (["absorb_transpose", "fuse_bias"], ["MatMulOp", "ElementwiseOp"])


def test_a_product_that_is_read_elsewhere_stays(x, rng):
    p = parameters(rng, w=(4, 6), b=6)
    assert compiled(lambda x: (x @ p["w"], lt.relu(x @ p["w"] + p["b"])), x)[0] == []
    assert compiled(lambda x: x @ p["w"] + p["b"][:1], x)[0] == []


def test_dead_and_repeated_code_goes(x):
    def function(x):
        lt.exp(x)
        return lt.tanh(x) * lt.tanh(x)

    assert compiled(function, x)[1] == ["ElementwiseOp"] * 2


def test_constants_are_folded_until_a_parameter_changes(x, rng):
    p = parameters(rng, a=(4, 4), b=(4, 4))

    def function(x):
        return x @ (lt.tanh(p["a"]) @ p["b"]), p["a"] * 2

    fast = lt.compile(function)
    ops = optimised_for(fast, x).executable.program.ops
    assert [type(op).__name__ for op in ops] == ["FoldedOp", "ProductOp", "CastOp"]
    fast(x)[1].data[:] = 0
    assert_trees_close(fast(x), function(x))
    p["b"].assign(np.eye(4))
    assert_trees_close(fast(x), function(x))


@pytest.fixture
def counted():
    """An op that passes its input on, and the list that grows each time it runs."""
    runs = []

    class CountedOp(lt.Op):
        def infer(self, w):
            return w.spec

        def forward(self, w):
            runs.append(1)
            return w

    return CountedOp(), runs


def test_a_folded_weight_outlasts_other_shapes_and_other_weights(rng, counted):
    (op, runs), p = counted, parameters(rng, a=(4, 4), b=(4,))
    fast = lt.compile(lambda x: x @ op(p["a"]) * lt.stack([p["b"]] * len(x)))
    for batch in (1, 2, 3, 1):
        p["b"].assign(rng.normal(size=4))
        x = rng.normal(size=(batch, 4))
        assert_trees_close(fast(x), x @ p["a"].data * p["b"].data)
    assert len(runs) == 1


def test_what_many_folded_values_share_is_computed_once(x, rng, counted):
    (op, runs), (w, *adapters) = counted, [lt.parameter(rng.normal(size=(4, 4))) for _ in range(41)]
    fast = lt.compile(lambda x: [x @ (op(w) + each) for each in adapters])
    for _ in range(2):
        assert_trees_close(fast(x), [x @ (w + each) for each in adapters])
    assert len(runs) == 1


def test_joined_loops_may_walk_different_batches():
    rnn, start = lt.cell(lambda p, x, h: (lt.tanh(x + h),) * 2), np.zeros(4)

    def both_ways(x):
        return lt.concat([rnn(None, x, init=start, batch_first=b)[0] for b in (False, True)])

    assert instructions(both_ways, np.zeros((0, 3, 4)))[-2:] == ["Scan", "Scan"]


def test_a_plain_array_is_not_a_constant(x, rng):
    found = instructions(lambda x, w: x @ lt.tanh(w), x, rng.normal(size=(4, 4)))
    assert found == ["Stage", "Launch", "Product"]


def test_a_projection_moves_into_the_loop(x):
    first, gru = lt.nn.Linear(4, 6, **F64), lt.nn.GRU(6, 5, **F64)
    fired, ops = compiled(lambda x: gru(first(x)), x)
    assert "project_in_loop" in fired
    assert "MatMulOp" not in ops
    assert "project_in_loop" not in compiled(lambda x: (gru(first(x)), first(x)), x)[0]


def moves_into_table(function, *arguments):
    return any(name.startswith("project_table") for name in compiled(function, *arguments)[0])


@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize("kind", [lt.nn.Linear, lt.nn.LSTM, lt.nn.LayerNormGRU])
def test_a_projection_moves_into_its_table(kind, padding_idx):
    table, layer = lt.nn.Embedding(9, 16, padding_idx, **F64), kind(16, 5, **F64)
    table.weight.assign(table.weight + 1)  # the padding row reads as zero whatever it holds
    words = lt.LoDTensor.from_sequences([[1, 2, 8], [], [2]])
    assert moves_into_table(lambda words: layer(table(words)), words)
    plain = table.weight.data.copy()
    assert not moves_into_table(lambda *args: layer(lt.embedding(*args)), words, plain)


def test_a_table_too_large_to_widen_stays(monkeypatch):
    monkeypatch.setattr("lodtensor.compiler.passes.tables.MOST_TABLE_BYTES", 100)
    table, layer = lt.nn.Embedding(11, 16, **F64), lt.nn.Linear(16, 5, **F64)
    assert not moves_into_table(lambda words: layer(table(words)), np.array([1, 2]))


@pytest.mark.parametrize("is_ragged", [True, False])
def test_both_directions_write_into_one_output(is_ragged, x, rng):
    x = x if is_ragged else rng.normal(size=(3, 2, 4))
    found = instructions(lt.nn.LSTM(4, 5, 2, bidirectional=True, **F64), x)
    assert found[-4:] == ["Scan"] * 4


def test_loops_that_depend_on_each_other_run_in_turn(x):
    a, b = lt.nn.GRU(4, 9, **F64), lt.nn.RNN(4, 9, **F64)

    def together(function):
        (plan,) = plans(function, x)
        return max(map(len, in_turns(plan.instructions)))

    assert together(lambda x: lt.concat([a(x)[0], b(x)[0]])) == 2
    assert together(lambda x: (lt.concat([a(x)[0], b(x)[0]]), a(x)[0])) == 2
    assert together(lambda x: lt.concat([a(x)[0], b(x, a(x)[1])[0]])) == 1


def test_unread_outputs_of_a_loop_are_not_written(x):
    gru = lt.nn.GRU(4, 5, **F64)
    assert "drop_unread_outlinks" in compiled(lambda x: gru(x)[1], x)[0]
    assert "drop_unread_outlinks" not in compiled(gru, x)[0]


def attention_weights(rng):
    shapes = {"fc": (9, 1), "fc_b": 1, "out": (1, 1), "out_b": 1}
    for gate in "fico":
        shapes |= {f"{gate}0": (5, 5), f"{gate}1": (4, 5), f"{gate}b": 5}
    p = parameters(rng, **shapes)
    p["out"].assign([[1.5]])
    return p


@lt.cell
def as_in_paddle(p, _, state, rows):
    h, c = state
    e = lt.concat([rows, lt.sequence_expand(c, rows)], axis=1)
    s = lt.relu(lt.relu(e @ p["fc"] + p["fc_b"]) @ p["out"] + p["out_b"])
    a = lt.sequence_pool(rows * lt.sequence_softmax(s), "sum")
    z = {n: h @ p[f"{n}0"] + a @ p[f"{n}1"] + p[f"{n}b"] for n in "fico"}
    c = lt.sigmoid(z["f"]) * c + lt.sigmoid(z["i"]) * lt.tanh(z["c"])
    h = lt.sigmoid(z["o"]) * lt.tanh(c)
    return h, (h, c)


def shuffled(p, _, state, rows, guide=0, candidate=lt.tanh):
    c, h = state
    s = lt.relu(p["fc_b"] + state[guide] @ p["fc"][4:, 0] + rows @ p["fc"][:4, 0])
    a = lt.softmax(s) @ rows
    z = {n: p[f"{n}b"] + (a @ p[f"{n}1"] + p[f"{n}0"].T @ h) for n in "ocif"}
    c = candidate(z["i"]) * lt.sigmoid(z["f"]) + c * lt.sigmoid(z["o"])
    h = lt.tanh(c) * lt.sigmoid(z["c"])
    return (c, h), (c, h)


@pytest.mark.parametrize("step", [as_in_paddle, lt.cell(shuffled)], ids=["paddle", "shuffled"])
def test_the_attention_lstm_is_found_by_its_structure(step, x, rng):
    p, state = attention_weights(rng), tuple(rng.normal(size=(2, 3, 5)))
    assert "AttentionLSTMOp" in compiled(lambda x, s: step(p, x, s, context=x), x, state)[1]
    init = state[0][0], state[1][0]
    assert "AttentionLSTMOp" in compiled(lambda x, s: step(p, x, init=s, context=x), x, init)[1]


@pytest.mark.parametrize(
    ("change", "options"),
    [({"guide": 1}, {}), ({"candidate": lt.relu}, {}), ({}, {"reverse": True})],
)
def test_a_near_attention_lstm_is_fused_like_any_cell(change, options, x, rng):
    p, state = attention_weights(rng), tuple(rng.normal(size=(2, 3, 5)))
    step = lt.cell(lambda *arguments: shuffled(*arguments, **change))
    ops = compiled(lambda x, s: step(p, x, s, context=x, **options), x, state)[1]
    assert "AttentionLSTMOp" not in ops
    assert "FusedRecurrentOp" in ops


def test_attention_over_another_input_is_no_attention_lstm(x, rng):
    p, init = attention_weights(rng), (np.zeros(5),) * 2
    function = lambda x, source: as_in_paddle(p, x, init=init, context=source)  # noqa: E731
    assert "AttentionLSTMOp" not in compiled(function, x, ragged(rng, [1, 2, 3], 4))[1]


class Tagger(lt.nn.Module):
    def __init__(self):
        self.embed = lt.nn.Embedding(9, 16, **F64)
        self.lstm = lt.nn.LSTM(16, 5, 2, bidirectional=True, dropout=0.3, zoneout=0.2, **F64)
        self.out = lt.nn.Linear(10, 9, **F64)
        self.out_again = self.out

    def __call__(self, words, rng=None):
        y, (h, _) = self.lstm(self.embed(words), rng=rng)
        pooled = lt.concat([lt.sequence_pool(y, "max"), lt.concat([h[-1], h[-2]])], axis=0)
        return lt.cross_entropy(self.out(y), words) + lt.mean(self.out_again(pooled) ** 2)


def test_a_gradient_compiles_and_a_compiled_function_has_a_gradient():
    model, step = Tagger(), lt.value_and_grad(Tagger.__call__)
    fast = lt.compile(step)
    for words in ([[1, 2, 3], [], [8]], [[4, 4]]):
        words = lt.LoDTensor.from_sequences(words)
        assert_trees_close(fast(model, words), step(model, words))
        generators = np.random.default_rng(3), np.random.default_rng(3)
        for _ in range(2):
            assert_trees_close(fast(model, words, generators[0]), step(model, words, generators[1]))
    assert_trees_close(
        lt.value_and_grad(lt.compile(Tagger.__call__))(model, words), step(model, words)
    )


def test_the_gradient_of_an_unfused_loop_compiles(x, rng):
    step = lt.cell(lambda w, x, h: (h, lt.tanh(x + h @ w)), fuse=False)
    function = lt.grad(lambda w, x: lt.sum(step(w, x, init=np.ones(4))[0]), (0, 1))
    assert "RecurrentGradientOp" in compiled(function, rng.normal(size=(4, 4)), x)[1]
    check_gradient(lt.compile(lambda w: step(w, x, init=np.ones(4))), np.eye(4))


def test_one_trace_serves_all_lengths_and_batch_sizes(rng):
    traces = []

    @lt.compile
    def function(x):
        traces.append(1)
        return lt.mean(x), lt.sequence_pool(x[1:], "sum"), "label"

    for lengths in ([2, 3], [1, 0, 7, 4], [5]):
        x = ragged(rng, lengths, 2)
        mean, sums, label = function(x)
        assert (mean.item(), len(sums), label) == (
            pytest.approx(x.data.mean()),
            len(x) - 1,
            "label",
        )
    assert len(traces) == 1


@pytest.mark.parametrize("read", [len, lambda x: x.lod, lambda x: x.lengths(), lambda x: x.data])
def test_sizes_and_values_cannot_be_frozen_in(read, x):
    with pytest.raises(TypeError, match="test_compile.py, line"):
        lt.compile(read)(x)


def test_explain_says_why_a_loop_was_not_fused(x):
    class Sort(lt.Op):
        def infer(self, x):
            return x.spec

    step = lt.cell(lambda p, x, h: (h, Sort()(h) + x * x))
    text = lt.compile(lambda x: step(None, x, init=np.ones(4))).explain(x)
    assert "Before:" in text
    assert "not fused: Sort() cannot be fused" in text


def test_a_program_draws_itself_with_fused_nodes_marked(x):
    dot = lt.compile(lambda x: lt.exp(lt.nn.GRU(4, 5, **F64)(x)[0])).program(x).to_dot()
    assert '[label="FusedRecurrentOp", style=filled' in dot
    assert '[label="ElementwiseOp"]' in dot


def test_values_are_freed_after_their_last_use():
    import tracemalloc

    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    fast, x = lt.compile(chain), np.zeros(10**6)
    tracemalloc.start()
    assert tree.flatten(fast(x))[0][0].data[0] == 20
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * x.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lt.parameter(np.ones((6, 4)))[: x.shape[0]],
        lambda x: x / x.shape[0],
        lambda x: lt.sequence_pad(x, 0, x.shape[0]),
    ],
)
def test_the_size_of_a_ragged_batch_can_be_used(function):
    fast = lt.compile(function)
    for lengths in ([1, 2], [0, 3, 1, 2]):
        x = lt.LoDTensor.from_lengths(np.ones((sum(lengths), 4)), lengths)
        assert_trees_close(fast(x), function(x))
    assert fast.program(x) is fast.program(x[:3])


@pytest.mark.parametrize(
    "function", [lambda x: x[: x.rows().shape[0] // 2], lambda x: x * np.sqrt(x.shape[0])]
)
def test_a_size_that_would_need_a_trace_for_each_batch_is_refused(function):
    with pytest.raises(TypeError, match=r"test_compile.py, line \d+: .* this size is not known"):
        lt.compile(function)(lt.LoDTensor.from_lengths(np.ones((3, 4)), [1, 2]))


def test_equal_results_have_their_own_memory():
    results = lt.compile(lambda x: [x + 1 for _ in range(3)])(np.ones(2))
    results[1].data[0] = 5
    assert [each.data[0] for each in results] == [2, 5, 2]
