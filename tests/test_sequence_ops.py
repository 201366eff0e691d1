"""The sequence ops against definitions on nested lists, and their gradients."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.core import graph
from lodtensor.core.sparse import SparseRows
from lodtensor.ops.sequence.pool import expand_to
from tests.batches import (
    any_dtype,
    as_lists,
    assert_matches,
    at_depth,
    batches,
    each_sequence,
    generators,
    lengths,
    lengths_of,
)
from tests.helpers import assert_trees_close, check_gradient, lod_of, ragged

INF, NAN = np.inf, np.nan
of = lt.LoDTensor.from_sequences
POOLS = {
    "sum": lambda rows: np.sum(rows, axis=0),
    "mean": lambda rows: np.mean(rows, axis=0),
    "sqrt": lambda rows: np.sum(rows, axis=0) / len(rows) ** 0.5,
    "max": lambda rows: np.max(rows, axis=0),
    "min": lambda rows: np.min(rows, axis=0),
    "first": lambda rows: rows[0],
    "last": lambda rows: rows[-1],
    "logsumexp": lambda rows: np.logaddexp.reduce(rows, axis=0),
}
tokens = functools.partial(batches, row_shape=(), dtype=np.int32)


def pooled(x, kind, pad):
    return each_sequence(lambda rows: POOLS[kind](rows) if rows else np.full(x.row_shape, pad), x)


def gradient_of(function, x):
    out, pullback = lt.vjp(function, x)
    return pullback(lt.LoDTensor(np.ones_like(out.data), out.lod))[0].data.tolist()


@pytest.mark.parametrize("kind", POOLS)
@given(x=batches())
def test_pool(kind, x):
    assert_matches(lt.sequence_pool(x, kind, -7), pooled(x, kind, -7))
    check_gradient(lambda x: lt.sequence_pool(x, kind, -7), x)


@pytest.mark.parametrize("kind", ["sum", "max", "min", "first", "last"])
@given(x=batches(dtype=np.int8) | batches(dtype=bool))
def test_pool_keeps_integers(kind, x):
    out = lt.sequence_pool(x, kind, 1)
    assert out.dtype == (np.int64 if kind == "sum" else x.dtype)
    assert_matches(out, pooled(x, kind, 1))


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("width", [1, 2])
def test_the_first_extreme_gets_the_gradient(kind, width):
    x = lt.LoDTensor.from_lengths(np.tile([[1.0], [1.0], [-INF], [-INF]], width), [2, 0, 2])
    assert gradient_of(lambda x: lt.sequence_pool(x, kind), x) == [[1] * width, [0] * width] * 2


@pytest.mark.parametrize("width", [1, 3, 32])
def test_a_long_float32_sequence_stays_accurate(width):
    x = lt.LoDTensor.from_lengths(np.full((300_001, width), 0.1, np.float32), [300_001])
    assert_allclose(lt.sequence_pool(x, "mean").data, 0.1, rtol=2e-5)
    assert_allclose(lt.sequence_softmax(x).data, 1 / 300_001, rtol=2e-5)


@given(batches())
def test_softmax(x):
    expected = each_sequence(lambda rows: [np.exp(r) / np.exp(rows).sum(0) for r in rows], x)
    assert_matches(lt.sequence_softmax(x), expected)
    check_gradient(lt.sequence_softmax, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 2])
def test_softmax_and_logsumexp_of_extreme_scores(dtype, width):
    column = np.array([1e30, 1e30, 0, -INF, -INF, -INF, INF, 1, -INF, INF, -1e30], dtype)
    x = lt.LoDTensor.from_lengths(np.tile(column[:, None], width), [2, 2, 2, 2, 1, 1, 1])
    weights = [0.5, 0.5, 1, 0, 0, 0, 1, 0, 0, 1, 1]
    assert lt.sequence_softmax(x).data[:, -1].tolist() == weights
    logsumexp = functools.partial(lt.sequence_pool, kind="logsumexp")
    assert_allclose(logsumexp(x).data[:, -1], [1e30, 0, -INF, INF, -INF, INF, -1e30])
    assert [row[-1] for row in gradient_of(logsumexp, x)] == weights
    assert not np.any(gradient_of(lt.sequence_softmax, x))


@pytest.mark.parametrize("kind", ["sum", "max", "min", "logsumexp"])
def test_a_nan_stays_in_its_sequence(kind):
    x = of([[1.0, NAN, 3.0], [2.0], [NAN]])
    assert_array_equal(lt.sequence_pool(x, kind).data, [NAN, 2, NAN])
    assert_array_equal(lt.sequence_softmax(x).data, [NAN, NAN, NAN, 1, NAN])


@given(st.data(), batches(), generators)
def test_expand_as(data, like, rng):
    level = data.draw(st.integers(0, like.levels - 1))
    rows = rng.normal(size=(len(like.lod[level]) - 1, *like.row_shape))
    x = lt.LoDTensor(rows, like.lod[:level])
    expected = at_depth(
        level + 1, lambda row, items: [row] * len(items), as_lists(x), as_lists(like)
    )
    for given_x in (x, rows):
        assert_matches(lt.sequence_expand_as(given_x, like, level), expected)
        check_gradient(lambda x: lt.sequence_expand_as(x, like, level - like.levels), given_x)
    assert_matches(lt.sequence_expand(rows, like, level), expected)


def test_expand_to_goes_through_all_levels():
    like = of([[[0, 0], [0]], [], [[], [0]]], levels=2)
    out = expand_to(lt.LoDTensor([7, 8, 9]), like)
    assert (out.data.tolist(), lod_of(out)) == ([7, 7, 7, 9], lod_of(like))


@given(st.data(), batches())
def test_expand_repeats_whole_sequences(data, x):
    like = data.draw(tokens(cuts=data.draw(lengths(2, len(x)))))
    pairs = zip(as_lists(x), as_lists(like), strict=True)
    assert_matches(lt.sequence_expand(x, like, 0), [entry for entry, items in pairs for _ in items])
    check_gradient(lambda x: lt.sequence_expand(x, like, 0), x)


@given(st.data(), batches(), st.integers(0, 2))
def test_concat(data, x, others):
    level = data.draw(st.integers(0, x.levels - 1))
    below = lengths(x.levels - level, len(x.lod[level]) - 1)
    xs = [x]
    for _ in range(others):
        cuts = lengths_of(x)[:level] + data.draw(below)
        xs.append(data.draw(batches(row_shape=x.row_shape, cuts=cuts)))
    expected = at_depth(level + 1, lambda *parts: [*itertools.chain(*parts)], *map(as_lists, xs))
    assert_matches(lt.sequence_concat(xs, level=level), expected)
    check_gradient(lambda xs: lt.sequence_concat(xs, level=level - x.levels), xs)


@given(batches(row_shape=(2, 3)), st.sampled_from([1, 2, -1]))
def test_concat_across_rows(x, axis):
    expected = lt.LoDTensor(np.concatenate([x.data, -x.data], axis), x.lod)
    assert_trees_close(lt.sequence_concat([x, -x], axis), expected)
    check_gradient(lambda a, b: lt.sequence_concat([a, b], axis), x, -x)


@pytest.mark.parametrize("x", [of([[1], [2, 3]]), of([np.ones((1, 3)), np.ones((2, 3))])])
def test_an_all_empty_batch_decides_neither_dtype_nor_width_of_a_concat(x):
    out = lt.sequence_concat([of([[], []]), x])
    assert out.dtype == x.dtype
    assert_trees_close(out, x)


@given(any_dtype())
def test_reverse(x):
    assert lt.sequence_reverse(x).dtype == x.dtype
    assert_matches(lt.sequence_reverse(x), each_sequence(lambda rows: rows[::-1], x))


@given(batches(), generators)
def test_slice(x, rng):
    start = rng.integers(0, x.lengths() + 1)
    length = lt.LoDTensor(rng.integers(0, x.lengths() - start + 1), x.lod[:-1])
    expected = each_sequence(
        lambda rows, at, n: rows[at : at + n], x, lt.LoDTensor(start, x.lod[:-1]), length
    )
    assert_matches(lt.sequence_slice(x, start, length), expected)
    check_gradient(lambda x: lt.sequence_reverse(lt.sequence_slice(x, start, length)), x)


@given(any_dtype(), st.sampled_from([None, 50]), st.booleans())
def test_pad_unpad_and_mask(x, length, by_row):
    row = (np.arange(np.prod(x.row_shape)).reshape(x.row_shape) * by_row + 1).astype(x.dtype)
    size = length or max(x.lengths(), default=0)
    padded, counts = lt.sequence_pad(x, row if by_row else 1, length), lt.sequence_lengths(x)
    shape = size, *x.row_shape
    assert_matches(
        padded, each_sequence(lambda r: np.reshape(r + [row] * (size - len(r)), shape), x)
    )
    assert_matches(counts, each_sequence(len, x))
    assert_matches(lt.sequence_unpad(padded, counts), as_lists(x))
    expected = each_sequence(lambda rows: [t < len(rows) for t in range(size)], x)
    assert_matches(lt.sequence_mask(counts, length, x.dtype), expected)


@given(batches())
def test_pad_and_unpad_gradients(x):
    check_gradient(lambda x: lt.sequence_pad(x, 3.0), x)
    check_gradient(lambda p: lt.sequence_unpad(p, x.lengths()), lt.sequence_pad(x, length=42))


def test_a_short_mask_cuts_off():
    assert lt.sequence_mask([[3], [1]], 2, int).data.tolist() == [[[1, 1]], [[1, 0]]]


@given(batches(row_shape=(2, 3)), st.sampled_from([(), (2,), (3, 1)]))
def test_reshape(x, shape):
    expected = each_sequence(lambda rows: list(np.reshape(rows, (-1, *shape))), x)
    assert_matches(lt.sequence_reshape(x, shape), expected)
    check_gradient(lambda x: lt.sequence_reshape(x, shape), x)


def windows(rows, size, start, outside):
    places = [range(t + start, t + start + size) for t in range(len(rows))]
    return [[rows[at] if 0 <= at < len(rows) else outside for at in each] for each in places]


@given(batches(), st.integers(1, 4), st.integers(-5, 3))
def test_enumerate(x, size, start):
    expected = each_sequence(lambda rows: windows(rows, size, start, np.full(x.row_shape, 9)), x)
    assert_matches(lt.sequence_enumerate(x, size, 9, start), expected)
    check_gradient(lambda x: lt.sequence_enumerate(x, size, 9, start), x)


@given(batches(row_shape=(3,)), st.integers(1, 4), st.none() | st.integers(-5, 3), generators)
def test_conv(x, size, start, rng):
    weight, first = rng.normal(size=(size, 3, 5)), -(size // 2) if start is None else start

    def convolve(rows):
        return [np.tensordot(each, weight) for each in windows(rows, size, first, np.zeros(3))]

    assert_matches(lt.sequence_conv(x, weight, start), each_sequence(convolve, x))
    check_gradient(lambda x, w: lt.sequence_conv(x, w, start), x, weight)


@given(batches(), st.integers(1, 4), generators)
def test_row_conv(x, size, rng):
    weight = rng.normal(size=(size, *x.row_shape))

    def convolve(rows):
        return [(each * weight).sum(0) for each in windows(rows, size, 0, np.zeros(x.row_shape))]

    assert_matches(lt.row_conv(x, weight), each_sequence(convolve, x))
    check_gradient(lt.row_conv, x, weight)


@given(tokens(), st.lists(st.integers(-1, 5)))
def test_erase(ids, erased):
    out = lt.sequence_erase(ids, erased)
    assert out.dtype == ids.dtype
    assert_matches(out, each_sequence(lambda row: [i for i in row if i not in erased], ids))


@given(tokens(), st.integers(0, 3), st.booleans())
def test_ctc_align(ids, blank, merge):
    def align(path):
        return [
            i for i in ([i for i, _ in itertools.groupby(path)] if merge else path) if i != blank
        ]

    assert_matches(lt.ctc_align(ids, blank, merge), each_sequence(align, ids))


@given(st.data(), tokens())
def test_edit_distance(data, a):
    b = data.draw(tokens(cuts=lengths_of(a)[:-1] + data.draw(lengths(1, len(a.lengths())))))

    def distance(s, t):
        @functools.cache
        def cost(i, j):
            if not (i and j):
                return i + j
            swap = cost(i - 1, j - 1) + (s[i - 1] != t[j - 1])
            return min(cost(i - 1, j) + 1, cost(i, j - 1) + 1, swap)

        return cost(len(s), len(t))

    assert_matches(lt.edit_distance(a, b), each_sequence(distance, a, b))
    expected = each_sequence(lambda s, t: distance(s, t) / max(len(t), 1), a, b)
    assert_matches(lt.edit_distance(a, b, normalized=True), expected)


@given(tokens(), st.sampled_from([(), (3,)]), generators)
def test_scatter(ids, shape, rng):
    x = lt.LoDTensor(rng.normal(size=(len(ids.lengths()), 4, *shape)), ids.lod[:-1])
    updates = lt.LoDTensor(rng.normal(size=(len(ids.data), *shape)), ids.lod)

    def scatter(places, terms, row):
        row = row.copy()
        for place, term in zip(places, terms, strict=True):
            row[place] += term
        return row

    assert_matches(lt.sequence_scatter(x, ids, updates), each_sequence(scatter, ids, updates, x))
    check_gradient(lambda x, updates: lt.sequence_scatter(x, ids, updates), x, updates)


@given(
    tokens() | tokens(dtype=np.uint64),
    st.sampled_from([(), (70,), (2, 3)]),
    st.sampled_from([None, 0, -1]),
    st.booleans(),
    generators,
)
def test_embedding(ids, shape, padding, sparse, rng):
    table = rng.normal(size=(4, *shape))
    seen = [row * (padding not in (at, at - 4)) for at, row in enumerate(table)]
    expected = each_sequence(lambda row: [seen[i] for i in row], ids)
    assert_matches(lt.embedding(ids, table, padding), expected)
    check_gradient(lambda table: lt.embedding(ids, table, padding, sparse), table)


@pytest.mark.parametrize("ids", [2, [[0, 2], [2, 2]]])
def test_embedding_of_dense_ids(ids, rng):
    table = rng.normal(size=(3, 5))
    assert_array_equal(lt.embedding(ids, table).data, table[ids])
    check_gradient(lambda table: lt.embedding(ids, table), table)


def test_a_sparse_gradient_holds_only_the_rows_read():
    ids = np.array([7, 0, 7])
    gradient = lt.grad(lambda t: lt.sum(lt.embedding(ids, t, 0, sparse=True)))(np.ones((99, 2)))
    ids[:] = 1
    assert isinstance(gradient, SparseRows)
    assert (gradient.ids.tolist(), gradient.merged().values.tolist()) == ([7, 7], [[2, 2]])


def test_an_all_empty_batch_serves_as_ids():
    none = of([[], []])
    assert lt.embedding(none, np.eye(3)).shape == (2, None, 3)
    assert lt.edit_distance(none, of([[1], []])).data.tolist() == [1, 0]
    assert lt.ctc_align(none).dtype == lt.sequence_erase(none, []).dtype == np.int64


def everything(x, ids, weight):
    """Every op, on rows of width 4, ids in [1, 4) with their LoD, and a (6, 4) weight."""
    counts, summary = lt.sequence_lengths(x), lt.sequence_pool(x, "sum")
    return [
        *[lt.sequence_pool(x, kind) for kind in POOLS],
        lt.sequence_softmax(x),
        lt.sequence_expand_as(summary, x),
        lt.sequence_concat([x, lt.sequence_reverse(x)], level=-1),
        lt.sequence_slice(x, 0, counts),
        lt.sequence_unpad(lt.sequence_pad(x), counts),
        lt.sequence_reshape(x, 2),
        lt.sequence_mask(counts, 3),
        lt.sequence_enumerate(ids, 2),
        lt.sequence_scatter(summary, ids, x[..., 0]),
        lt.sequence_conv(x, weight.reshape(2, 4, 3)),
        lt.row_conv(x, weight),
        lt.embedding(ids, weight),
        lt.crf_loss(x, weight, ids),
        lt.crf_decode(x, weight),
        lt.ctc_loss(x, lt.ctc_align(ids, 1)),
        lt.edit_distance(ids, lt.sequence_erase(ids, lt.argmax(weight[0]))),
    ]


def operands(rng, cuts):
    x = ragged(rng, cuts, 4)
    return (
        x,
        lt.LoDTensor(rng.integers(1, 4, len(x.data)), x.lod),
        lt.LoDTensor(rng.normal(size=(6, 4))),
    )


@pytest.mark.parametrize("cuts", [[3, 0, 2], [[2, 0, 1], [3, 0, 2]]])
def test_ops_and_gradients_can_be_traced(cuts, rng):
    def with_gradients(x, ids, weight):
        def total(x, weight):
            results = [*everything(x, ids, weight), lt.sequence_expand(x, x, 0)]
            return sum(lt.sum(each) for each in results if each.dtype.kind == "f")

        return [*everything(x, ids, weight), *lt.grad(total, argnums=(0, 1))(x, weight)]

    inputs = operands(rng, cuts)
    program = graph.record(with_gradients, map(graph.general_spec, inputs))
    scope = lt.Scope()
    for name, value in zip(program.inputs, inputs, strict=True):
        scope[name] = value
    for op in program.ops:
        op.run(scope)
    assert_trees_close([scope[name] for name in program.outputs], with_gradients(*inputs))
    for name, spec in program.specs.items():
        assert (spec.dtype, spec.levels) == (scope[name].dtype, scope[name].levels)
        assert all(
            a in (None, b)
            for a, b in zip(graph.without_symbols(spec).shape, scope[name].shape, strict=True)
        )


def test_a_result_does_not_depend_on_neighbours_or_threads(rng, threads):
    x, ids, weight = operands(rng, rng.integers(0, 70, 500))
    threads(3)
    together = everything(x, ids, weight)
    threads(1)
    for seq in (0, 7, 499):
        alone = everything(x[seq : seq + 1], ids[seq : seq + 1], weight)
        for one, whole in zip(alone, together, strict=True):
            assert_array_equal(one.data, whole[seq : seq + 1].data)


# Around the sizes of vectors, of pairs and blocks of them, and of a copy that is left to libc.
LENGTHS = [1, 0, 2, 3, 7, 8, 9, 16, 17, 0, 33, 64, 129, 257, 530, 1]
WIDTHS = [1, 2, 3, 5, 8, 9, 16, 17, 20, 33, 65, 130]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", WIDTHS)
def test_folds_and_their_gradients_at_every_width(width, dtype, rng):
    x = ragged(rng, LENGTHS, width, dtype=dtype)
    seqs = [seq.astype(float) for seq in x.to_sequences() if len(seq)]
    is_full, tolerance = x.lengths() > 0, 1e-4 if dtype is np.float32 else 1e-12

    def shares(t):
        return np.exp(t) / np.exp(t).sum(0)

    # Each kind's value, and its derivative by each row.
    references = {
        "sum": (lambda t: t.sum(0), np.ones_like),
        "mean": (lambda t: t.mean(0), lambda t: np.ones_like(t) / len(t)),
        "max": (lambda t: t.max(0), lambda t: t == t.max(0)),
        "min": (lambda t: t.min(0), lambda t: t == t.min(0)),
        "last": (lambda t: t[-1], lambda t: np.eye(len(t))[:, -1:]),
        "logsumexp": (lambda t: np.logaddexp.reduce(t), shares),
    }
    d_out = rng.normal(size=(len(x), width)).astype(dtype)
    for kind, (value, slope) in references.items():
        out, pullback = lt.vjp(functools.partial(lt.sequence_pool, kind=kind), x)
        assert_allclose(out.data[is_full], list(map(value, seqs)), tolerance, tolerance)
        assert not out.data[~is_full].any()
        d_x = np.concatenate([slope(t) * d for t, d in zip(seqs, d_out[is_full], strict=True)])
        assert_allclose(pullback(d_out)[0].data, d_x, tolerance, tolerance)

    (y, pullback), d_y = lt.vjp(lt.sequence_softmax, x), ragged(rng, LENGTHS, width, dtype=dtype)
    pairs = list(zip(map(shares, seqs), filter(len, d_y.to_sequences()), strict=True))
    d_x = np.concatenate([p * (d - (p * d).sum(0)) for p, d in pairs])
    assert_allclose(y.data, np.concatenate([p for p, _ in pairs]), tolerance, tolerance)
    assert_allclose(pullback(d_y)[0].data, d_x, tolerance, tolerance)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int64])
@pytest.mark.parametrize("width", WIDTHS)
def test_moves_at_every_width(width, dtype, rng):
    x = lt.LoDTensor.from_lengths(
        rng.integers(1, 250, (sum(LENGTHS), width)).astype(dtype), LENGTHS
    )
    seqs, row, counts = x.to_sequences(), x.data[5], np.array(LENGTHS)
    twice = lt.LoDTensor.from_lengths(np.zeros(2 * len(seqs)), [2] * len(seqs))
    padded = lt.sequence_pad(x, row)
    for out, expected in [
        (lt.sequence_reverse(x), [seq[::-1] for seq in seqs]),
        (
            lt.sequence_concat([x, x[::-1], x]),
            itertools.chain(*zip(seqs, seqs[::-1], seqs, strict=True)),
        ),
        (lt.sequence_expand(x, twice), [seq for seq in seqs for _ in range(2)]),
        (lt.sequence_expand_as(x.data[: len(seqs)], x), [x.data[: len(seqs)].repeat(counts, 0)]),
        (
            lt.sequence_slice(x, counts // 3, counts // 2),
            [s[len(s) // 3 :][: len(s) // 2] for s in seqs],
        ),
        (padded, [[[*seq, *[row] * (max(LENGTHS) - len(seq))]] for seq in seqs]),
        (lt.sequence_unpad(padded, counts), seqs),
        (lt.sequence_pool(x, "first", 7), [seq[:1] if len(seq) else [[7] * width] for seq in seqs]),
        (
            lt.sequence_enumerate(x, 3, 7, -1),
            [windows(s, 3, -1, [7] * width) for s in seqs if len(s)],
        ),
        (
            lt.sequence_enumerate(x, 2, 7, 1),
            [windows(s, 2, 1, [7] * width) for s in seqs if len(s)],
        ),
    ]:
        assert_array_equal(out.data, np.concatenate(list(expected)))


@pytest.mark.parametrize("count", [3, 40])
def test_filters_of_long_sequences(count, rng):
    ids = lt.LoDTensor.from_lengths(rng.integers(0, 3 * count, sum(LENGTHS)), LENGTHS)
    erased = rng.permutation(3 * count)[:count]
    expected = each_sequence(lambda row: [i for i in row if i not in erased], ids)
    assert_matches(lt.sequence_erase(ids, erased), expected)
    path = ids // count
    expected = each_sequence(lambda row: [i for i, _ in itertools.groupby(row) if i], path)
    assert_matches(lt.ctc_align(path), expected)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("spoiled", [None, 100, 255, 300])
def test_a_run_of_single_rows_gives_the_bits_of_each_alone(width, spoiled, rng):
    counts = np.ones(600, np.int64)
    if spoiled:
        counts[spoiled : spoiled + 2] = 0, 2
    x = ragged(rng, counts, width, dtype=np.float32)
    x.data[:5, 0] = -0.0, INF, -INF, 0.1, 0.0
    behind = lt.LoDTensor.from_lengths(np.concatenate([x.data[5:7], x.data]), [2, *counts])
    pools = [functools.partial(lt.sequence_pool, kind=kind) for kind in POOLS]
    for op in [*pools, lt.sequence_softmax, lt.sequence_reverse]:
        for function in (op, lt.grad(lambda x, op=op: lt.sum(op(x) * 3))):
            assert function(x).data.tobytes() == function(behind)[1:].data.tobytes()


def test_the_gradient_of_logsumexp_has_a_gradient(rng):
    slope = lt.grad(lambda x: lt.sum(lt.sequence_pool(x, "logsumexp") ** 2))
    check_gradient(slope, ragged(rng, [3, 0, 2], 2))


X, IDS = of([np.ones((2, 3)), np.ones((1, 3))]), of([[0, 1], [2]])
NESTED = of([[[1], [2]], []], levels=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lt.sequence_pool(np.ones(3), "sum"), ValueError, "x is dense.*from_sequences"),
        (lambda: lt.sequence_pool(X, "average"), ValueError, "kind is 'average'.*mean"),
        (lambda: lt.sequence_pool(IDS, "max", -INF), ValueError, "int64 cannot hold"),
        (lambda: lt.sequence_expand_as(np.ones(3), X), ValueError, "3 rows.*2 sequences"),
        (lambda: lt.sequence_expand(X[:1], X), ValueError, "1 sequences.*each of the 2"),
        (lambda: lt.sequence_expand(X, X, 1), ValueError, "level is 1"),
        (lambda: lt.sequence_concat([]), ValueError, "at least one"),
        (lambda: lt.sequence_concat([X, X[:1]]), ValueError, r"2 sequences and xs\[1\] has 1"),
        (lambda: lt.sequence_concat([X, IDS]), ValueError, "row shape"),
        (lambda: lt.sequence_concat([X, X], axis=2), ValueError, "axis is 2"),
        (lambda: lt.sequence_concat([NESTED, NESTED[::-1]], level=1), ValueError, "outer levels"),
        (lambda: lt.sequence_slice(X, 1, 1), IndexError, "sequence 1 has 1 rows"),
        (lambda: lt.sequence_slice(X, -1, 1), IndexError, "start is -1"),
        (lambda: lt.sequence_slice(X, 2**62, 2**62), IndexError, "sequence 0"),
        (lambda: lt.sequence_slice(X, [0], 1), ValueError, "start has 1 rows"),
        (lambda: lt.sequence_slice(X, 0.5, 1), TypeError, "must be integers"),
        (lambda: lt.sequence_pad(X, length=1), ValueError, "sequence 0 has 2 rows"),
        (lambda: lt.sequence_pad(X, np.ones(2)), ValueError, r"one row of shape \(3,\)"),
        (lambda: lt.sequence_unpad(np.ones((2, 2)), [1, 3]), IndexError, "holds 3 at position 1"),
        (lambda: lt.sequence_unpad(np.ones((2, 2)), [1]), ValueError, "1 entries"),
        (lambda: lt.sequence_reshape(X, 2), ValueError, "sequence 1 has 3 elements"),
        (lambda: lt.sequence_mask([1, -1]), IndexError, "negative"),
        (lambda: lt.sequence_enumerate(IDS, 0), ValueError, "size is 0"),
        (lambda: lt.sequence_erase(X, [1]), ValueError, "one id in each row"),
        (lambda: lt.sequence_scatter(np.ones((2, 2)), IDS, IDS), IndexError, r"2 at.*\[0, 2\)"),
        (lambda: lt.sequence_conv(X, np.ones((6, 2))), ValueError, r"\(K, D, F\)"),
        (lambda: lt.row_conv(X, np.ones((2, 2))), ValueError, r"row of shape \(3,\)"),
        (lambda: lt.embedding(IDS, np.eye(2)), IndexError, "holds 2 at position 2"),
        (lambda: lt.embedding([-1], np.eye(2)), IndexError, "holds -1"),
        (lambda: lt.embedding([1.0], np.eye(2)), TypeError, "must be integers"),
        (lambda: lt.embedding([1], np.eye(2), 2), IndexError, "padding_idx is 2"),
        (lambda: lt.edit_distance(IDS, IDS[:1]), ValueError, "pair up"),
        (lambda: lt.crf_decode(X, np.eye(3)), ValueError, r"must be \(5, 3\)"),
        (lambda: lt.crf_loss(X, np.ones((5, 3)), IDS + 1), IndexError, "labels holds 3"),
        (lambda: lt.crf_loss(X, np.ones((5, 3)), IDS[::-1]), ValueError, "same LoD"),
        (lambda: lt.ctc_loss(X, IDS), ValueError, "holds the blank"),
        (lambda: lt.ctc_loss(X, IDS, blank=3), IndexError, "blank is 3"),
        (lambda: lt.ctc_loss(X, IDS[:1]), ValueError, "pair up"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
