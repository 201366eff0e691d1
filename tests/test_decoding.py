"""Generation and beam search, against plain NumPy loops and exhaustive search."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from tests.helpers import assert_trees_close, ragged

START, END, SIZE = 0, 1, 16


def attending_step(p, last, state, source):
    h, (trace, t) = state
    attended = lt.softmax(lt.tanh(source @ p["keys"]) @ h) @ source
    h = lt.tanh(lt.concat([lt.embedding(last, p["table"]), attended, h]) @ p["w"] + p["b"])
    trace = 0.5 * trace + h[:2, None] * h
    return (h + trace[0]) @ p["out"] + p["mask"], (h, (trace, t + 1))


decoder, unfused = lt.cell(attending_step), lt.cell(attending_step, fuse=False)


def in_numpy(p, last, state, source):
    """The log-probabilities after one id, and the next state."""
    p, (h, trace) = {name: np.asarray(each) for name, each in p.items()}, state
    weights = np.exp(np.tanh(source @ p["keys"]) @ h)
    attended = weights @ source / (weights.sum() or 1)
    h = np.tanh(np.concatenate([p["table"][last], attended, h]) @ p["w"] + p["b"])
    trace = 0.5 * trace + np.outer(h[:2], h)
    logits = (h + trace[0]) @ p["out"] + p["mask"]
    return logits - np.logaddexp.reduce(logits), (h, trace)


def problem(rng, vocabulary, batch, dtype=np.float64):
    shapes = {"keys": (3, SIZE), "table": (vocabulary, SIZE), "w": (2 * SIZE + 3, SIZE)}
    shapes |= {"b": SIZE, "out": (SIZE, vocabulary), "mask": vocabulary}
    p = {k: lt.parameter(rng.normal(0, 0.4, shape).astype(dtype)) for k, shape in shapes.items()}
    h, trace = rng.normal(size=(batch, SIZE)).astype(dtype), np.zeros((batch, 2, SIZE), dtype)
    source = ragged(rng, np.arange(batch) * 3 % 7, 3, dtype=dtype)
    return p, (h, (trace, np.zeros(batch, int))), source


def each_source(state, source):
    return zip(zip(state[0], state[1][0], strict=True), source.to_sequences(), strict=True)


def likelihood(p, state, source, ids):
    total = 0
    for last, token in itertools.pairwise([START, *ids]):
        scores, state = in_numpy(p, last, state, source)
        total += scores[token]
    return total


def lists(ids):
    return (
        [lists(each) for each in ids]
        if ids.levels > 1
        else [x.tolist() for x in ids.to_sequences()]
    )


@pytest.mark.parametrize("cell", [decoder, unfused])
def test_greedy_equals_a_plain_loop(rng, cell):
    p, state, source = problem(rng, 7, 230)
    expected = []
    for own, rows in each_source(state, source):
        ids = [START]
        while len(ids) <= 9 and ids[-1] != END:
            scores, own = in_numpy(p, ids[-1], own, rows)
            ids.append(scores.argmax())
        expected.append([each for each in ids[1:] if each != END])
    options = {"start": START, "end": END, "max_length": 9, "context": source}
    assert {0, 3, 9} <= set(map(len, expected))
    assert lists(cell.generate(p, state, **options)) == expected
    assert lists(cell.generate(p, state, **options, rng=rng, top_k=1)) == expected
    assert lists(cell.generate(p, state, **options, rng=rng, temperature=0)) == expected
    assert lists(cell.beam_search(p, state, **options, beam_size=1)[0]) == [[x] for x in expected]


@pytest.mark.parametrize("cell", [decoder, unfused])
@pytest.mark.parametrize("penalty", [0.0, 0.8, -0.5])
def test_a_wide_beam_equals_exhaustive_search(rng, cell, penalty):
    p, state, source = problem(rng, 4, 3)
    options = {"start": START, "end": END, "max_length": 3, "length_penalty": penalty}
    ids, scores = cell.beam_search(p, state, context=source, beam_size=64, **options)
    everything = [list(x) for n in range(4) for x in itertools.product((0, 2, 3), repeat=n)]
    for seq, given in enumerate(each_source(state, source)):
        terms = [[*each, END][:3] for each in everything]
        expected = np.array([likelihood(p, *given, each) for each in terms])
        order = np.argsort(-expected / np.array([len(each) for each in terms]) ** penalty)
        assert lists(ids)[seq] == [everything[at] for at in order]
        assert_allclose(scores.to_sequences()[seq], expected[order])


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_narrow_beam_equals_one_that_never_stops_early(rng, penalty):
    p, state, source = problem(rng, 6, 50)
    options = {"start": START, "end": END, "max_length": 8, "length_penalty": penalty}
    ids, scores = decoder.beam_search(p, state, context=source, beam_size=3, **options)
    for seq, (own, rows) in enumerate(each_source(state, source)):
        live, done = [(0.0, [START], own)], []
        for t in range(1, 9):
            options = []
            for total, path, before in live:
                found, after = in_numpy(p, path[-1], before, rows)
                options += [(total + each, [*path, at], after) for at, each in enumerate(found)]
            options.sort(key=lambda each: -each[0])
            done += [(x[0] / t**penalty, *x[:2]) for x in options[:3] if x[1][-1] == END or t == 8]
            live = [each for each in options if each[1][-1] != END][:3]
        best = sorted(done, reverse=True)[:3]
        assert lists(ids[seq]) == [[at for at in path[1:] if at != END] for *_, path in best]
        assert_allclose(scores.to_sequences()[seq], [total for _, total, _ in best])


def test_results_depend_on_neither_the_batch_nor_the_threads(rng, threads):
    p, state, source = problem(rng, 40, 120, np.float32)
    options = {"start": START, "end": END, "max_length": 12}
    state[0][5] = np.nan
    draws = []
    for count in (1, 3):
        threads(count)
        seeded = np.random.default_rng(1)
        draws.append(lists(decoder.generate(p, state, context=source, rng=seeded, **options)))
    assert (
        draws[0]
        == draws[1]
        != lists(decoder.generate(p, state, context=source, rng=seeded, **options))
    )
    ids, scores = decoder.beam_search(p, state, context=source, **options)
    assert np.isnan(scores.data).sum() == 1
    assert lists(ids[5]) == [[]] == draws[0][5:6]
    for seq in range(0, 120, 7):
        own = lt.tree_map(lambda x, seq=seq: x[seq : seq + 1], state)
        alone = decoder.beam_search(p, own, context=source[seq : seq + 1], **options)
        assert lists(alone[0]) == [lists(ids[seq])]
        assert_array_equal(alone[1].data, scores.to_sequences()[seq])


@lt.cell
def chain(table, last, state):
    return lt.embedding(last, table), state


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (0.5, 3), (2.0, 50)])
def test_samples_follow_their_distribution(rng, temperature, top_k):
    logits = np.array([0.3, -np.inf, 1.0, -1.0, 0.0, 0.6])
    options = {"end": None, "max_length": 50, "temperature": temperature, "top_k": top_k}
    ids = chain.generate(np.tile(logits, (6, 1)), (), start=[0] * 400, rng=rng, **options)
    weights = np.exp(logits / temperature) * (logits >= np.sort(logits)[-min(top_k or 6, 6)])
    shares = np.bincount(ids.data, minlength=6) / 20_000
    assert_allclose(shares, weights / weights.sum(), atol=0.012)
    assert_array_equal(shares == 0, weights == 0)


def test_ties_infinities_and_dead_ends():
    no = -np.inf
    table = np.array([[no, no, 0, 0], [no] * 4, [no, 0, no, no], [no] * 4])
    options = {"start": [0, 3], "end": END, "max_length": 5}
    assert lists(chain.generate(table, (), **options)) == [[2], []]
    ids, scores = chain.beam_search(table, (), **options)
    assert lists(ids) == [[[2]], []]
    assert lists(scores) == [[np.log(0.5)], []]
    table[3, END] = np.inf
    assert lists(chain.beam_search(table, (), **options)[0]) == [[[2], [3]], [[]]]
    assert lists(chain.generate(table[[0, 1, 1, 1]], (), **options)) == [[2], []]


@pytest.mark.parametrize(("batch", "length"), [(0, 4), (2, 0)])
def test_nothing_to_do(rng, batch, length):
    p, state, source = problem(rng, 7, batch)
    options = {"start": START, "end": END, "max_length": length, "context": source}
    for cell in (decoder, unfused):
        assert lists(cell.generate(p, state, **options)) == [[]] * batch
        ids, scores = cell.beam_search(p, state, **options)
        assert lists(ids) == [[[]]] * batch
        assert lists(scores) == [[0]] * batch


def test_one_trace_serves_all_settings_and_sees_new_weights(rng):
    traces, table = [], lt.parameter(np.eye(4, k=1) * 99)

    class Counter(lt.nn.Module):
        @lt.cell
        def decode(self, last, state):
            traces.append(last)
            return lt.embedding(last, table), state

    model = Counter()
    model.decode.generate(init=0.0, start=0, end=3, max_length=2, rng=rng)
    before = len(traces)
    for start, length, heat in [(1, 7, 0.5), (0, 1, 2.0), (0, 30, 0.1)]:
        ids = model.decode.generate(
            init=0.0, start=start, end=3, max_length=length, rng=rng, temperature=heat
        )
        assert lists(ids) == [[1, 2][start:][:length]]
    assert len(traces) == before
    table.assign(np.eye(4, k=2) * 99)
    assert lists(model.decode.generate(init=0.0, start=0, end=3, max_length=1)) == [[2]]


def test_it_is_one_native_call_when_compiled_or_exported(rng, tmp_path):
    p, (h, _), source = problem(rng, 7, 5)

    def search(h, source):
        state = h, (lt.stack([h, h], axis=1) * 0, lt.sequence_lengths(source))
        return decoder.beam_search(p, state, start=START, end=END, max_length=6, context=source)

    fast = lt.compile(search)
    assert_trees_close(fast(h, source), search(h, source))
    runs = fast.explain(h, source).partition("Runs as:")[2]
    assert runs.count("native") == runs.count("in Python") == runs.count("HypothesesOp") == 1
    lt.export(tmp_path / "search.lt", search, h=h, source=source)
    loaded = lt.load_model(tmp_path / "search.lt").run({"h": h[:3], "source": source[:3]})
    assert_trees_close(loaded, search(h[:3], source[:3]))


def test_under_grad_the_ids_serve_and_the_scores_raise(rng):
    table, options = rng.normal(size=(4, 4)), {"start": 0, "end": END, "max_length": 3}

    def total(table, at):
        found = chain.beam_search(table, (), **options)[at]
        return lt.sum(found if at else lt.embedding(found, table))

    counts = np.bincount(chain.beam_search(table, (), **options)[0].data, minlength=4)
    assert_array_equal(lt.grad(total)(table, 0).data[:, 0], counts)
    with pytest.raises(TypeError, match="scores have no gradient"):
        lt.grad(total)(table, 1)


def test_a_step_that_cannot_be_fused_warns_and_generates():
    class Shifted(lt.Op):
        def infer(self, x):
            return x.spec

        def forward(self, x):
            return lt.LoDTensor(np.roll(x.data, 1, -1))

    slow = lt.cell(lambda p, last, state: (Shifted()(lt.embedding(last, p)), state))
    with pytest.warns(lt.PerformanceWarning, match="Shifted"):
        assert lists(slow.generate(np.eye(5), (), start=0, end=4, max_length=9)) == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": 9}, IndexError, "holds 9"),
        ({"start": 0.5}, TypeError, "start is"),
        ({"end": 4}, ValueError, "end is 4, but"),
        ({"max_length": -1}, ValueError, "max_length is -1"),
        ({"max_length": 2.5}, TypeError, "max_length is 2.5"),
        ({"temperature": 0.5}, ValueError, "there is no rng"),
        ({"rng": 0}, TypeError, "must be a NumPy Generator"),
        ({"top_k": 0, "rng": np.random.default_rng()}, ValueError, "top_k is 0"),
        ({"temperature": -1, "rng": np.random.default_rng()}, ValueError, "temperature is -1"),
        ({"state": np.zeros((3, 1)), "start": [0, 0]}, ValueError, "must count the sequences"),
        ({"table": np.zeros((4, 2, 2))}, TypeError, "one vector of floats"),
        ({"table": np.eye(2, 4, 3)}, IndexError, "holds 3"),
    ],
)
def test_bad_input_is_named(options, error, message):
    options = {"table": np.eye(4), "state": (), "start": 0, "end": 1, "max_length": 3} | options
    with pytest.raises(error, match=message):
        chain.generate(options.pop("table"), **options)


@pytest.mark.parametrize("kind", ["Mamba", "LSTM"])
def test_a_layers_step_scores_as_its_call_does(kind):
    sizes = (8,) if kind == "Mamba" else (8, 8)
    layer = getattr(lt.nn, kind)(*sizes, dtype=np.float64, rng=0)
    table = np.random.default_rng(0).normal(size=(8, 8))

    def run(ids):
        return layer(lt.embedding(lt.LoDTensor.from_sequences(ids), table))

    cell = lt.cell(lambda layer, last, state: layer.step(lt.embedding(last, table), state))
    state = run([[5, 6], [7]])[1]
    state = state if kind == "Mamba" else tuple(lt.transpose(each, (1, 0, 2)) for each in state)
    ids, scores = cell.beam_search(layer, state, start=[2, 3], end=None, max_length=4)
    for prompt, found, own in zip([[5, 6, 2], [7, 3]], lists(ids), lists(scores), strict=True):
        terms = lt.log_softmax(run([prompt + each[:-1] for each in found])[0]).to_padded()[:, -4:]
        assert_allclose(np.take_along_axis(terms, np.array(found)[..., None], 2).sum((1, 2)), own)
