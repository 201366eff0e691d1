"""Values and gradients at the ends of float32's range, and sums that ignore their neighbours."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt

INF = np.inf


def gradient(function, x):
    return np.asarray(lt.grad(lambda x: lt.sum(function(x)))(x))


def in_step(function):
    step = lt.cell(lambda p, x, state: (function(x), state))
    return lambda x: step(None, lt.LoDTensor(x[None], [[0, 1]]), init=())[0].rows()[0]


def over_source(function):
    """function(scores) for a row of scores that a step sees as its sub-sequence."""

    def run(x):
        step = lt.cell(lambda p, pick, state, source: (pick_one(pick, *source), state))
        picks = lt.LoDTensor(np.arange(len(x), dtype=x.dtype), [[0, len(x)]])
        source = [lt.LoDTensor(each, picks.lod) for each in (x, picks.data)]
        return step(None, picks, init=(), context=source)[0].rows()

    def pick_one(pick, scores, places):
        return lt.sum(lt.where(places == pick, function(scores), 0.0), 0)

    return run


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("place", [lambda f: f, in_step])
@pytest.mark.parametrize("exponent", [-2, -2.0, -1, -0.5, 0.5, 2, 3, 4])
def test_the_gradient_of_a_power_overflows_only_with_its_value(exponent, place):
    x = np.float32(10.0 ** np.arange(-24, 25, 2))
    expected = exponent * np.float64(x) ** (exponent - 1)
    fits = (abs(expected) < 1e37) & (abs(expected) > 1e-37)
    assert_allclose(gradient(place(lambda x: x**exponent), x[fits]), expected[fits], 1e-6)


def test_the_gradient_of_a_divisor_overflows_only_with_its_value():
    cases = np.array(list(itertools.product(10.0 ** np.arange(-30, 31, 10), repeat=3))).T
    d, a, b = cases
    fits = np.all([abs(np.log10(v)) < 37 for v in (a / b, d * a / b**2)], 0)
    d32, a32, b32 = np.float32(cases[:, fits])
    (found,) = lt.vjp(lambda b: a32 / b, b32)[1](d32)
    assert_allclose(found, (-d * a / b**2)[fits], 1e-6)


SHARES = [
    ([INF, 0, -INF], [1, 0, 0]),
    ([INF, 3, INF], [0.5, 0, 0.5]),
    ([-INF, -INF, -INF], [0, 0, 0]),
    ([2, -INF, 2], [0.5, 0, 0.5]),
]
SOFTMAXES = [
    lt.softmax,
    in_step(lt.softmax),
    over_source(lambda x: lt.softmax(x, 0)),
    lambda x: lt.exp(lt.log_softmax(x)),
    over_source(lambda x: lt.exp(lt.log_softmax(x, 0))),
    lambda x: lt.sequence_softmax(lt.LoDTensor(x, [[0, 3]])).rows(),
]


@pytest.mark.parametrize("softmax", SOFTMAXES)
def test_infinite_scores_have_one_softmax_everywhere(softmax):
    weights = np.float32([1, 2, 4])
    for scores, shares in np.float32(SHARES):
        assert_allclose(softmax(scores), shares, 1e-6)
        expected = shares * (weights - shares @ weights)
        assert_allclose(gradient(lambda x: softmax(x) * weights, scores), expected, atol=1e-6)


@pytest.mark.parametrize(
    "logsumexp",
    [
        lt.logsumexp,
        in_step(lt.logsumexp),
        lambda x: over_source(lambda x: lt.logsumexp(x, 0))(x)[0],
        lambda x: lt.sequence_pool(lt.LoDTensor(x, [[0, 3]]), "logsumexp")[0],
    ],
)
def test_the_gradient_of_logsumexp_is_the_softmax(logsumexp):
    for scores, shares in np.float32(SHARES):
        assert_allclose(logsumexp(scores), np.logaddexp.reduce(scores), 1e-6)
        assert_allclose(gradient(logsumexp, scores), shares, 1e-6)


def test_a_confident_log_softmax_keeps_its_digits():
    x, tiny = np.float32([0, -18, -18]), np.log1p(2 * np.exp(-18))
    for log_softmax in (lt.log_softmax, over_source(lambda x: lt.log_softmax(x, 0))):
        assert_allclose(log_softmax(x + 5), [-tiny, -18, -18], 1e-6)
    assert_allclose(lt.cross_entropy(x[None], [0]), tiny, 1e-6)
    assert_allclose(lt.logsumexp(x), tiny, 1e-6)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(37, 9), (37, 70, 1), (2100, 7, 3), (6, 5, 40), (1, 3, 2)])
def test_a_sum_over_time_does_not_depend_on_the_batch(shape, dtype, rng):
    x = rng.normal(size=shape).astype(dtype)
    for reduce, axis in itertools.product((lt.sum, lt.mean), {0, (0, *range(2, x.ndim))}):
        whole = reduce(x, axis).data
        expected = getattr(np, reduce.__name__)(np.float64(x), axis)
        assert_allclose(whole, expected, *[100 * np.finfo(dtype).eps] * 2)
        for part in (np.s_[:1], np.s_[1:3], np.s_[2:]):
            assert_array_equal(reduce(x[:, part], axis), whole[part])


@pytest.mark.filterwarnings("ignore:.*integers")
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x > 0).astype("i8") * (2**24 + 1) - 2**24, 1),
        (lambda x: lt.where(x > 0, 2**24 + 1, 0) == 2**24, 0),
        (lambda x: lt.where(x > 0, 257, 0).astype("i1"), 1),
    ],
)
def test_integers_in_a_step_are_exact(function, expected):
    assert in_step(lambda x: function(x).astype("f4"))(np.float32([1])).item() == expected


def test_floor_division_and_remainder_are_pythons():
    a, b = [2**62 + 1, -7, 7, -7], [3, 2, -2, -2]
    x = lt.LoDTensor(a, [[0, 1, 4]])
    y = lt.LoDTensor(b, x.lod)
    assert list(zip((x // y).data, (x % y).data, strict=True)) == list(map(divmod, a, b))
    assert (9 // y).data.tolist() == [9 // n for n in b]
    assert (9 % y).data.tolist() == [0, 1, -1, -1]
    assert gradient(lambda x: x % 2 + x // 2 + 7.5 % x, np.array([2.0])) == 1 - 3
