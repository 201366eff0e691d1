"""Row-wise ops against NumPy and PyTorch, and their gradients against finite differences."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import lodtensor as lt
from tests.helpers import check_gradient, ragged

W, B = np.linspace(-1, 1, 24).reshape(6, 4), np.linspace(1, 2, 6)

# Each is applied to (3, None, 6) with m = lt, and to its rows with m = torch.
ROW_WISE = {
    "arithmetic": lambda m, x, c: (2 - x) * x / (3 + x * x) + c(B) - (-x),
    "powers": lambda m, x, c: x**2 + m.abs(x) ** 0.5 + (x * x + 1) ** -1.3 + 2**x + (x + 9) ** -2,
    "product": lambda m, x, c: x @ c(W),
    "product with a vector": lambda m, x, c: x @ c(B),
    "activations": lambda m, x, c: m.tanh(x) + m.sigmoid(x) * m.relu(x) + m.exp(x) + m.expm1(x),
    "logarithms": lambda m, x, c: m.log(x * x) + m.log1p(x * x) + m.sqrt(m.abs(x)) * m.sign(x),
    "choices": lambda m, x, c: m.where(
        (x > 0) | (x <= -1), m.maximum(x, x * x), m.minimum(x, c(B))
    ),
    "erf": lambda m, x, c: m.erf(x) + (functional.gelu if m is torch else lt.gelu)(x),
    "clip": lambda m, x, c: m.clip(x, -0.5, 0.7),
    "joins": lambda m, x, c: (
        m.concat(m.split(x, [1, 5], -1)[::-1], -1) * m.stack([x, x], -1)[..., 0]
    ),
    "sums": lambda m, x, c: m.sum(x, -1) + m.mean(x, -1) * m.logsumexp(x, -1),
    "softmax": lambda m, x, c: m.softmax(x, -1) + m.log_softmax(x, -1),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_ops_keep_the_lod(name, rng):
    x, function = ragged(rng, [[2, 0, 1], [2, 0, 3]], 6), ROW_WISE[name]
    y = function(lt, x, np.asarray)
    assert y.lod[1] is x.lod[1]
    assert_allclose(y.data, function(torch, torch.tensor(x.data), torch.tensor), atol=1e-13)
    check_gradient(lambda x: function(lt, x, np.asarray), x, tolerance=1e-5)
    assert function(lt, x[:0], np.asarray).data.shape == (0, *y.row_shape)


REFERENCES = {
    "erf": np.vectorize(math.erf),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "log_sigmoid": lambda x: -np.logaddexp(0, -x),
}


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_are_accurate_in_relative_terms(name, dtype, rng):
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.tiny), np.log(info.max), 20_001))
    spans = [rng.uniform(-limit, limit, 20_000) for limit in (3, 100, 750)]
    x = np.concatenate([sizes, -sizes, *spans, [0, np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = REFERENCES[name](x.astype(np.longdouble)).astype(dtype)
    assert_allclose(getattr(lt, name)(x), expected, rtol=4 * info.eps, atol=info.tiny)


@given(st.integers(0, 20), st.integers(0, 70), st.integers(0, 140), st.booleans())
def test_products_of_any_size(rows, depth, width, single):
    rng, dtype = np.random.default_rng(0), np.float32 if single else np.float64
    x, w, b = (rng.normal(size=s).astype(dtype) for s in ((rows, depth), (width, depth), width))
    y, pullback = lt.vjp(lt.linear, x, w, b)
    close = {"atol": 1e-3 if single else 1e-11, "rtol": 1e-5 if single else 1e-12}
    assert_allclose(y, x @ w.T + b, **close)
    assert_allclose(x[:, ::-1] @ lt.LoDTensor(w.T[::-1]), x @ w.T, **close)
    for found, expected in zip(pullback(y), (y.data @ w, y.data.T @ x, y.data.sum(0)), strict=True):
        assert_allclose(found, expected, **close)


@pytest.mark.parametrize(("rows", "width"), [(1001, 301), (200, 901), (2500, 13)])
def test_large_products_on_threads(rows, width, rng, threads):
    threads(3)
    x, d = rng.normal(size=(rows, 130)), rng.normal(size=(rows, width))
    y, pullback = lt.vjp(lambda w: x @ w, d[:130])
    assert_allclose(y, x @ d[:130], atol=1e-11)
    assert_allclose(pullback(d)[0], x.T @ d, atol=1e-10)


@pytest.mark.parametrize("start_rows", [(), (700,)])
def test_a_long_product_runs_in_pieces(start_rows, rng, monkeypatch):
    x, w, start = (rng.normal(size=shape) for shape in ((700, 9), (9, 5), (*start_rows, 5)))
    monkeypatch.setattr(lt.jit.cpu.threads, "INTERRUPTIBLE_WORK", 1)
    assert_allclose(lt.MatMulOp()(*map(lt.LoDTensor, (x, w, start))), start + x @ w, atol=1e-12)


@pytest.mark.parametrize(
    "shapes", [((4,), (4,)), ((4,), (4, 3)), ((2, 5, 4), (4, 3)), ((2, 5, 4), (2, 4, 3))]
)
def test_matmul_follows_numpy(shapes, rng):
    a, b = (rng.normal(size=shape) for shape in shapes)
    assert_allclose(lt.matmul(a, b), a @ b)
    check_gradient(lt.matmul, a, b)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "logsumexp"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(name, axis, keepdims, rng):
    x = rng.normal(size=(2, 3, 4))
    reference = getattr(np, name, lambda x, *a, **k: np.log(np.sum(np.exp(x), *a, **k)))
    expected = reference(x, axis, keepdims=keepdims)
    assert_allclose(getattr(lt, name)(x, axis, keepdims).data, expected, strict=True)
    check_gradient(lambda x: getattr(lt, name)(x, axis, keepdims), x)


def test_reducing_a_ragged_tensor(rng):
    x = ragged(rng, [2, 3], 4)
    assert lt.mean(x).item() == pytest.approx(x.data.mean())
    assert_array_equal(lt.argmax(x).data, x.data.argmax(-1))
    for axis in (0, 1):
        with pytest.raises(ValueError, match="sequence_pool"):
            lt.sum(x, axis)


def test_ties_share_the_gradient():
    assert lt.grad(lt.max)(np.array([1.0, 3, 3])).data.tolist() == [0, 0.5, 0.5]
    assert lt.grad(lambda x: lt.maximum(x, x))(2.0).item() == 1


def test_reshape_and_transpose_work_on_rows(rng):
    x = ragged(rng, [2, 3], 6)

    def function(x):
        return lt.softmax(lt.transpose(x.reshape(2, -1), (0, 1, 3, 2)), axis=2)

    expected = torch.tensor(x.data).reshape(5, 2, 3).transpose(1, 2).softmax(1)
    assert_allclose(function(x).data, expected)
    check_gradient(function, x)


def test_broadcasting_and_its_gradient(rng):
    x, scores = ragged(rng, [2, 3], 3, 4), ragged(rng, [2, 3])
    assert_allclose((x * scores).data, x.data * scores.data[:, None, None])
    check_gradient(lambda a, b, c, d: a * b + c / d, x, scores, B[:3, None], np.array(2.0))
    check_gradient(lambda a, b: a * b, B[:, None], W[:1])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda rng: ragged(rng, [3, 2], 4), "sequence 0 of level 0 has length 2 in one and 3"),
        (lambda rng: ragged(rng, [5], 4), "same LoD"),
        (lambda rng: ragged(rng, [[1, 1], [2, 3]], 4), "same LoD"),
        (lambda rng: np.zeros((5, 4)), "sequence_expand"),
        (lambda rng: np.zeros((2, 4)), "sequence_expand"),
        (lambda rng: np.zeros(3), "do not broadcast"),
    ],
)
def test_operands_that_do_not_fit(other, message, rng):
    with pytest.raises(ValueError, match=message):
        ragged(rng, [2, 3], 4) + other(rng)


def test_numbers_and_integers_do_not_widen_a_float():
    x = lt.LoDTensor(np.ones(2, np.float32))
    for y in (x * 0.1, x / np.sqrt(2), x + np.arange(2), x * (x > 0), lt.where(x > 0, x, 0)):
        assert y.dtype == np.float32
    assert (x + np.ones(2)).dtype == np.float64


def test_layer_norm_and_losses_match_pytorch(rng):
    x, labels = ragged(rng, [2, 3], 6), np.array([0, 5, 2, 2, 1])
    rows, gain = torch.tensor(x.data), torch.tensor(B)
    assert_allclose(lt.layer_norm(x, B, -B).data, functional.layer_norm(rows, (6,), gain, -gain))
    for reduction in ("mean", "sum", "none"):
        expected = functional.cross_entropy(rows, torch.tensor(labels), reduction=reduction)
        assert_allclose(lt.cross_entropy(x, labels, reduction).data, expected)
        expected = functional.mse_loss(rows, rows * 3, reduction=reduction)
        assert_allclose(lt.squared_error(x, x * 3, reduction).data, expected)
    check_gradient(lambda x, w, b: lt.cross_entropy(lt.layer_norm(x, w, b), labels), x, B, B + 1)


def test_large_and_masked_logits():
    logits = np.array([[1e30, -np.inf, 1e30], [-np.inf] * 3], np.float32)
    assert lt.softmax(logits).data.tolist() == [[0.5, 0, 0.5], [0, 0, 0]]
    loss, gradient = lt.value_and_grad(lt.cross_entropy)(logits[:1], [0])
    assert loss.item() == pytest.approx(np.log(2))
    assert gradient.data.tolist() == [[-0.5, 0, 0.5]]
    assert lt.logsumexp(logits, -1).data.tolist() == [pytest.approx(1e30), -np.inf]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 3], "label 3 is out of range"),
        ([-1, 0], "label -1"),
        ([0], "shape"),
        ([0.0, 1], "integers"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lt.cross_entropy(np.zeros((2, 3)), labels)


def test_dropout(rng):
    x = lt.LoDTensor.from_lengths(np.ones((100, 100), np.float32), [100])
    assert lt.dropout(x, 0.3) is x
    y = lt.dropout(x, 0.25, rng)
    assert_allclose(np.unique(y.data), [0, 4 / 3])
    assert (y.dtype, y.data.mean()) == (np.float32, pytest.approx(1, abs=0.03))
    with pytest.raises(TypeError, match="Generator"):
        lt.dropout(x, 0.5, rng=0)


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (1, 2), (0, 2)])
@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_large_strided_reductions(kind, axis, rng):
    x = rng.normal(size=(70, 9, 1200)).astype(np.float32).T[::2]
    x[5, 3, 2] = np.nan
    expected = getattr(x.astype(float), kind)(axis)
    assert_allclose(getattr(lt, kind)(x, axis), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "shapes", [[(90, 70)] * 2, [(), (90, 70)], [(70,), ()], [(2, 1, 70), (1,)]]
)
def test_large_choices(shapes, rng):
    condition, (a, b) = rng.random((70, 90)).T < 0.5, (rng.normal(size=each) for each in shapes)
    assert np.array_equal(lt.where(condition, a, b), np.where(condition, a, b))


def test_a_long_sum_is_as_accurate_as_numpys():
    x = np.full(10**6, 0.1, np.float32)
    assert lt.sum(x).item() == pytest.approx(x.sum(dtype=float), rel=3e-7)


def test_small_ids_compare_with_any_number():
    ids = lt.LoDTensor(np.uint8([0, 44]))
    assert ((ids > -1) & (ids != 300)).data.all()


BROADCASTS = [
    [(3000, 19), (3000, 19)],
    [(3000, 19), (19,)],
    [(3000, 1), (3000, 19)],
    [(40_000, 1), (1, 5)],
    [(), (90_000,)],
    [(9, 5000), (5000,)],
    [(400, 3, 33), (400, 1, 33)],
    [(0, 19), (19,)],
    [(2, 3), (2, 1)],
]


@pytest.mark.parametrize("shapes", BROADCASTS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_has_numpys_bits_at_any_size(shapes, dtype, rng, threads):
    threads(3)
    odd = [np.nan, np.inf, -np.inf, 0, np.finfo(dtype).smallest_subnormal]
    pool = np.append(rng.normal(size=50), odd).astype(dtype)
    a, b = (np.asarray(rng.choice(pool, shape)) for shape in shapes)

    def results(m, a, b):
        arithmetic = a + b, a - b, a * b, a / b, -a, abs(b), m.sqrt(b), m.sign(a)
        return *arithmetic, m.maximum(a, b), m.minimum(a, b), m.where(a > 0, a, b)

    for left, right in ((a, b), (a[..., ::-1] if a.ndim else a, np.asfortranarray(b))):
        with np.errstate(all="ignore"):
            found = results(lt, lt.LoDTensor(left), lt.LoDTensor(right))
            for own, expected in zip(found, results(np, left, right), strict=True):
                assert_array_equal(own.data, expected, strict=True)


@pytest.mark.parametrize(
    "function", [lt.silu, lt.log_sigmoid, lt.tanh, lt.relu, lambda x: lt.clip(x, -0.5, 0.7)]
)
def test_one_pass_gives_the_bits_of_the_separate_ops(function, rng):
    x = ragged(rng, [700, 0, 3], 7, dtype=np.float32)
    x.data[0, :3] = np.nan, -0.5, 0.7

    def both(x):
        return function(x), lt.grad(lambda y: lt.sum(function(y) * x))(x)

    for own, expected in zip(both(x), lt.compile(both)(x), strict=True):
        assert_array_equal(own.data, expected.data, strict=True)
        assert own.lod[0] is x.lod[0]


@pytest.mark.parametrize("limits", [(), (5,), (9, 5), (1, 5)])
def test_one_pass_has_pytorchs_first_and_second_gradients(limits, rng):
    arrays = rng.normal(size=(9, 5)), -rng.random(limits), rng.random(limits)

    def loss(m, x, low, high):
        return (m.silu(x).clip(low, high) * m.gelu(x)).sum()

    def penalty(*values):
        return sum((each * each).sum() for each in lt.grad(loss, (1, 2, 3))(lt, *values))

    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    first = torch.autograd.grad(loss(torch.nn.functional, *tensors), tensors, create_graph=True)
    second = torch.autograd.grad(sum((each * each).sum() for each in first), tensors)
    arrays = list(map(np.asarray, arrays))
    found = *lt.grad(loss, (1, 2, 3))(lt, *arrays), *lt.grad(penalty, (0, 1, 2))(*arrays)
    for own, expected in zip(found, (*first, *second), strict=True):
        assert_allclose(own.data, expected.detach(), atol=1e-12, strict=True)


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 4097), 1), ((8192,), 0), ((2, 4111, 19), 1)])
def test_a_long_axis_is_reduced_to_its_end(name, shape, axis, rng):
    x = rng.normal(size=shape)
    x.swapaxes(0, axis)[-1] = 9
    assert_allclose(getattr(lt, name)(x, axis).data, getattr(np, name)(x, axis), strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_the_sum_of_one_element_is_no_view_of_it(shape):
    x = np.ones(shape)
    total = lt.sum(x)
    x[...] = 5
    assert total.item() == 1


@pytest.mark.parametrize("transform", [lambda f: f, lt.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 0), ((0, 3), 1), ((3, 0), 1), ((0,), 0)])
def test_scores_along_an_empty_axis(transform, name, shape, axis):
    x, function = np.zeros(shape), transform(lambda x: getattr(lt, name)(x, axis))
    function(np.ones([size or 5 for size in shape]))
    assert_array_equal(
        function(x), getattr(torch, name)(torch.tensor(x), axis).numpy(), strict=True
    )
    assert transform(lt.grad(lambda x: lt.sum(function(x))))(x).shape == shape


def test_the_logsumexp_of_empty_sequences_is_minus_infinity(tmp_path):
    full, empty = (lt.LoDTensor.from_lengths(np.zeros((n, 2)), [n, 0]) for n in (3, 0))
    lt.export(tmp_path / "model", lambda x: lt.logsumexp(x), x=full)
    model = lt.load_model(tmp_path / "model")
    for function in lt.logsumexp, lt.compile(lt.logsumexp), lambda x: model.run({"x": x})[0]:
        assert float(function(full)) == pytest.approx(math.log(6))
        assert float(function(empty)) == -math.inf
    with pytest.raises(ValueError, match="max of nothing"):
        lt.max(empty)


def test_the_zeroth_power_is_flat_everywhere():
    x = np.array([0, 2, -2, np.inf, -np.inf, np.nan])
    assert_array_equal(lt.grad(lambda x: lt.sum(x**0))(x), np.zeros(6))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: lt.max(x, x), "axis must be an integer.*lt.maximum"),
        (lambda x: lt.sum(x, 2.0), "sum: axis must be an integer, but is a float"),
        (lambda x: lt.concat(x, x), "in one list"),
        (lambda x: lt.sequence_concat(x, x), "in one list"),
        (lambda x: lt.concat([x, x[..., 0]]), r"concat: shapes \(2, None, 4\) and \(2, None\)"),
        (lambda x: lt.ctc_loss(x, [[1], [2, 3]]), "differ in shape.*from_sequences"),
        (lambda x: lt.squared_error(x, 0), "zeros_like"),
        (lambda x: lt.save(x, "file"), "the path comes first"),
    ],
)
def test_a_slip_in_the_arguments_is_named(mistake, message, rng):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(ragged(rng, [2, 3], 4))
