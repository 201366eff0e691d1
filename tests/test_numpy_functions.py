"""Functions and methods mean what NumPy's do: eagerly, compiled, in a step and under `grad`."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from tests.helpers import assert_fused, check_gradient, plans, ragged

NUMPY = SimpleNamespace(
    **vars(np),
    rsqrt=lambda x: x**-0.5,
    rms_norm=lambda x: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6),
    one_hot=lambda ids, count: np.eye(count)[ids],
    top_k=lambda x, k: (-np.sort(-x)[..., :k], np.argsort(-x, kind="stable")[..., :k]),
)


def picks(m, x):
    values, indices = m.top_k(x, 2)
    repeated = m.take_along_axis(x, indices[:1] % 2 - 1, 1)
    return values, indices, repeated, m.one_hot(x.argmax(0), 3) * x[0, :, None]


def solves(m, x):
    a = x[:, :3]
    return m.linalg.solve(a, x), m.linalg.solve(a, x[:, 3]), *m.linalg.slogdet(a)


# Each takes a (3, 4) matrix.
CASES = {
    "angles": lambda m, x: (m.sin(x) + m.cos(x) * m.tan(x), m.arctan2(x, x[0]), m.arctan(x)),
    "rounding": lambda m, x: (m.floor(x) + m.ceil(x) * m.round(x, 1) * x, x % 0.3 + x // 0.7),
    "powers": lambda m, x: (abs(x) ** 1.7 + 2**x, m.rsqrt(x * x + 1), m.rms_norm(x)),
    "diagonals": lambda m, x: (m.diag(x[0], -1), m.diag(x, 1), m.trace(x), m.outer(x[0], x[:, 1])),
    "padding": lambda m, x: (m.pad(x, ((1, 0), (2, 1)), constant_values=3), m.pad(x, 2, "reflect")),
    "running": lambda m, x: (m.cumsum(x, 0), x.cumsum(), x.prod(1)),
    "moments": lambda m, x: (x.sum(), x.mean(0), x.max(1), x.min(), x.var(0, ddof=1), x.std()),
    "flags": lambda m, x: ((x > 1).any(1) * x[:, 0], (x < 1).all(), x.argmax(), x.argmin(0)),
    "views": lambda m, x: (
        x.mT.ravel(),
        x[None].swapaxes(0, 2).squeeze(),
        x[None].transpose(2, 0, 1),
    ),
    "picks": picks,
    "solves": solves,
    "factors": lambda m, x: (m.linalg.cholesky(x @ x.T + m.eye(3)), m.linalg.inv(x[:2, :2])),
}
EACH_CASE = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@EACH_CASE
def test_eagerly_and_in_native_code(case):
    x = lt.LoDTensor(np.random.default_rng(0).normal(size=(3, 4)))
    for found, wanted in zip(case(lt, x), case(NUMPY, x.data), strict=True):
        assert_allclose(found.data, wanted, rtol=1e-12, atol=1e-14, strict=True)
    plans(lambda x: case(lt, x), x)
    check_gradient(lambda x: [y for y in case(lt, x) if y.dtype.kind == "f"], x)


def recurrence(case):
    def step(m, x, h):
        results = case(m, x + h)
        return results, m.tanh(h + sum(y.mean() for y in results))

    return step


@EACH_CASE
def test_in_a_step(case):
    x, step = ragged(np.random.default_rng(0), [2, 0, 1], 3, 4), recurrence(case)
    cell = lt.cell(lambda p, x, h: step(lt, x, h))
    wanted, _ = step(NUMPY, x.data[1], step(NUMPY, x.data[0], 0.0)[1])
    results, _ = cell(None, x, init=0.0)
    for found, each in zip(results, wanted, strict=True):
        assert_allclose(found.data[1], each, rtol=1e-10, atol=1e-14)
    check_gradient(lambda x: cell(None, x, init=0.0)[1], x)
    assert_fused(cell, None, x, init=0.0)


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_margins_may_be_wider_than_the_array(mode):
    x, widths = np.arange(6).reshape(1, 2, 3), ((1, 2), (0, 1), (11, 7))
    assert_array_equal(lt.pad(x, widths, mode), np.pad(x, widths, mode), strict=True)


def test_ragged_tensors_are_taken_row_by_row():
    x = ragged(np.random.default_rng(0), [2, 0, 3], 4)
    results = lt.pad(x, (1, 2)), lt.cumsum(x, -1), lt.top_k(x, 2)[0], lt.diag(x), lt.outer(x, x)
    for found, *wanted in zip(
        results,
        *[
            (np.pad(v, (1, 2)), v.cumsum(), -np.sort(-v)[:2], np.diag(v), np.outer(v, v))
            for v in x.data
        ],
        strict=True,
    ):
        assert found.lengths().tolist() == [2, 0, 3]
        assert_allclose(found.data, wanted)


def test_top_k_orders_ties_infinities_and_nan_alike_in_a_step():
    x = np.array([[1, np.nan, 1, -np.inf, -np.inf, np.nan, np.inf]])
    cell = lt.cell(lambda p, x, h: (lt.top_k(x, 7)[1], h))
    for indices in lt.top_k(x, 7)[1], cell.step(None, x, init=0.0)[0]:
        assert indices.data.tolist() == [[1, 5, 6, 0, 2, 3, 4]]


def test_a_product_has_a_gradient_at_zero():
    gradient = lt.grad(lambda x: x.prod(1).sum())(np.array([[2.0, 0, 3], [0, 0, 3]]))
    assert gradient.data.tolist() == [[0, 6, 0], [0, 0, 0]]


def test_solving_pivots_and_a_singular_matrix_spoils_only_itself():
    a = np.array([[[1e-20, 1], [1, 1]], [[0, 1], [0, 2]]])
    x = lt.linalg.solve(a, [1.0, 2.0]).data
    assert_allclose(x[0], [1, 1])
    assert not np.isfinite(x[1]).all()
    assert_allclose([each.data for each in lt.linalg.slogdet(a)], np.linalg.slogdet(a), atol=1e-15)
    assert_allclose(lt.linalg.det(a), np.linalg.det(a))


def test_numpy_still_reads_a_dense_tensor_as_an_array():
    x = lt.LoDTensor([[1.0, 3.0]])
    assert np.sqrt(np.sum(x)) == 2
    assert type(np.mean(x, 0)) is type(np.transpose(x)) is np.ndarray


def test_draws_are_new_for_each_row_of_a_step():
    logits = np.array([np.log(0.2), -np.inf, np.log(0.5), np.log(0.3), -np.inf])

    @lt.cell
    def walk(rng, x, h):
        return (lt.categorical(rng, logits + h), lt.normal(rng, x)), h + lt.normal(rng, h)

    rng, x = np.random.default_rng(0), lt.LoDTensor.from_lengths(np.zeros(20000), [50] * 400)
    (ids, noise), last = walk(rng, x, init=0.0)
    for each in ids, lt.categorical(rng, x[..., None] + logits):
        assert_allclose(np.bincount(each.data, minlength=5) / 20000, np.exp(logits), rtol=0.05)
    assert_allclose([noise.data.std(), last.data.std()], [1, 50**0.5], rtol=0.1)
    assert len(np.unique(noise.data)) == 20000
    assert_fused(walk, rng, x, init=0.0)


def test_a_file_holds_them(tmp_path):
    def function(x):
        return lt.pad(lt.top_k(lt.sin(x).cumsum(-1), 2)[0], 1), lt.einsum("btd,btd->bt", x, x)

    x, other = (ragged(np.random.default_rng(0), each, 4) for each in ([2, 1], [3, 0, 4]))
    lt.export(tmp_path / "f.safetensors", function, x=x)
    for found, wanted in zip(
        lt.load_model(tmp_path / "f.safetensors").run({"x": other}), function(other), strict=True
    ):
        assert_allclose(found.data, wanted.data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lt.take_along_axis(x, [[3], [0]]), "index 3 is out of range"),
        (lambda x: lt.take_along_axis(x, [0, 1]), "as many axes"),
        (lambda x: lt.take_along_axis(x, x), "needs integers"),
        (lambda x: lt.top_k(x, 4), "k is 4"),
        (lambda x: lt.pad(x, -1), "negative"),
        (lambda x: lt.pad(x, (1, 2, 3)), "pad_width is"),
        (lambda x: lt.pad(x, 1, "mean"), "mode is 'mean'"),
        (lambda x: lt.diag(x[None]), "vector or a matrix"),
        (lambda x: lt.linalg.cholesky(x), "square"),
        (lambda x: lt.linalg.solve(x[:, :2], x[0]), "b must be"),
        (lambda x: lt.normal(0, x), "NumPy Generator"),
        (lambda x: lt.normal(np.random.default_rng(), (2, 3)), "must be a tensor"),
    ],
)
def test_bad_arguments_name_the_line(call, message):
    with pytest.raises(
        (ValueError, TypeError, IndexError), match=f"test_numpy_functions.*{message}"
    ):
        call(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda h: lt.tanh(np.sin(h)), "Use lt.sin"),
        (lambda h: np.sinh(h), "Write it with"),
        (lambda h: np.outer(np.ones(2), h), "Use lt.outer"),
        (lambda h: np.linalg.solve(h[None], h), "Use lt.linalg.solve"),
        (lambda h: np.concatenate([h, h]), "Use lt.concat"),
    ],
)
def test_numpy_on_a_traced_value_points_to_what_exists(mistake, advice):
    step = lt.cell(lambda p, x, h: (mistake(h), h))
    for call in lt.grad(mistake), lambda h: step.step(None, h[None], init=h):
        with pytest.raises(TypeError, match=f"line {mistake.__code__.co_firstlineno}: .*{advice}"):
            call(np.ones(1))


def test_complex_input_is_told_to_keep_two_parts():
    for make in lt.sin, lambda z: lt.LoDTensor.from_sequences([z]), lambda z: lt.sin(1.0) * z[0]:
        with pytest.raises(TypeError, match="z.real"):
            make(np.ones(2, complex))
