"""`quantize`: int8 products against NumPy's integers, in every kind of model and file."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt

F = np.float32


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F)


def ragged(lengths, width, seed=1):
    return lt.LoDTensor.from_lengths(normal(sum(lengths), width, seed=seed), lengths)


def int8_product(x, w):
    """x @ w as docs/int8.md defines it, for weights that are already multiples of their scales."""
    w = np.asarray(w)
    scale = np.abs(w).max(axis=0) / F(127)
    q = np.rint(w / np.where(scale, scale, 1)).astype(np.int64)
    low, high = np.minimum(x.min(1, keepdims=True), 0), np.maximum(x.max(1, keepdims=True), 0)
    step = high * F(1 / 254) - low * F(1 / 254)
    factor = 1 / np.where(step, step, 1)
    zero = np.rint(-low * factor).astype(np.int64)
    u = np.rint((x * factor).astype(np.float64) + zero).astype(np.int64)
    assert 0 <= u.min() <= u.max() <= 255
    return ((u - zero) @ q).astype(F) * scale * step


def error(found, expected):
    found, expected = np.asarray(found.data), np.asarray(expected.data)
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("rows", "depth", "width"),
    [(1, 64, 64), (2, 33, 257), (7, 131, 45), (13, 40, 120), (200, 1027, 33), (5, 2**14, 32)],
)
def test_a_product_has_exactly_the_defined_bits(rows, depth, width):
    x, w, bias = normal(rows, depth, seed=1), lt.quantize(normal(depth, width)), normal(width)
    x[0] = np.abs(x[0])
    expected = int8_product(x, w)
    assert_array_equal(x @ w, expected)
    assert_array_equal(lt.linear(np.asfortranarray(x), w.T, bias), expected + bias)
    compiled = lt.compile(lambda x: lt.linear(x, w.T) + bias)
    assert_array_equal(compiled(x), expected + bias)
    assert "Runs as: native [int8 product x1]" in compiled.explain(x)
    assert (x[:0] @ w).shape == (0, width)


def test_extreme_integers_have_exactly_the_defined_bits():
    """Instructions that sum pairs in 16 bits would saturate here."""
    w = lt.quantize(np.where(np.arange(64) % 2, F(1), F(-1)) * np.ones((4096, 1), F))
    x = np.array([[1] * 4096, [-1] * 4096], F)
    assert_array_equal(x @ w, int8_product(x, w))


def test_a_user_s_cell_has_the_defined_result():
    @lt.cell
    def step(p, x, h):
        h = lt.tanh(lt.concat([x, h]) @ p["w"] + p["b"])
        return h, h

    w = normal(64, 64) / 8
    p = {"w": np.concatenate([w, -w]), "b": normal(64)}
    small, x = lt.quantize(p), ragged([2], 64)
    h, (for_x, for_h) = np.zeros((1, 64), F), np.split(small["w"].data, 2)
    for row in x.data:
        h = np.tanh(int8_product(row[None], for_x) + p["b"] + int8_product(h, for_h))
    assert_allclose(step(small, x, init=np.zeros(64, F))[1], h, atol=1e-5)
    report = step.explain(small, x, init=np.zeros(64, F))
    assert "ahead [int8 product 64x64], each step [int8 product 64x64" in report
    assert "int8 product" not in step.explain(p, x, init=np.zeros(64, F))


@pytest.mark.parametrize(
    "layer",
    [
        lt.nn.LSTM(50, 70, bidirectional=True, rng=0),
        lt.nn.GRU(64, 64, rng=0),
        lt.nn.AttentionLSTM(64, 64, rng=0),
        lt.nn.GatedFeedbackLSTM(64, 64, num_layers=2, rng=0),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_stay_close_to_float32(layer):
    x = ragged([9, 0, 4, 17], 50 if type(layer) is lt.nn.LSTM else 64)
    expected, small = layer(x)[0], lt.quantize(layer)
    assert 1e-4 < error(small(x)[0], expected) < 0.02
    assert "int8 product" in lt.compile(small).explain(x)
    assert_array_equal(layer(x)[0].data, expected.data)  # the trace of one does not serve the other


def test_a_sequence_does_not_depend_on_its_batch_threads_or_chunks():
    layer, x = lt.quantize(lt.nn.LSTM(128, 128, rng=0)), ragged([40, 3, 0, 25] * 5, 128)
    before, whole = lt.get_num_threads(), layer(x)[0]
    try:
        for threads in (1, 3):
            lt.set_num_threads(threads)
            assert_array_equal(layer(x)[0].data, whole.data)
            assert_array_equal(layer(x[4:5])[0].data, whole[4].data)
    finally:
        lt.set_num_threads(before)
    state = None
    for row, expected in zip(x[1].data, whole[1].data, strict=True):
        y, state = layer.step(row[None], state)
        assert_array_equal(y.data[0], expected)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 3e38, 0.0, 1e-42])
def test_an_odd_row_stays_in_its_sequence(value):
    linear, lstm = lt.quantize([lt.nn.Linear(67, 64, rng=0), lt.nn.LSTM(67, 64, rng=0)])
    x, odd = ragged([3, 4, 2], 67), ragged([3, 4, 2], 67)
    odd.data[4, 66 if abs(value) > 1 or np.isnan(value) else slice(None)] = value
    row = linear(odd).data[4]
    if not np.isfinite(value):
        assert np.isnan(row).all()
        assert np.isnan(lstm(odd)[0].data[4:7]).all()
    elif value > 1:
        assert_allclose(row, linear.weight.data[:, 66] * F(value), rtol=1e-5, atol=1)
    else:
        assert_array_equal(row, linear.bias)
    others = [0, 1, 2, 3, 7, 8]
    assert_array_equal(linear(odd).data[others], linear(x).data[others])
    assert_array_equal(lstm(odd)[0].data[others], lstm(x)[0].data[others])


def test_a_convolution_runs_in_int8():
    w, x = lt.quantize(normal(3, 32, 48)), ragged([5], 32)
    rows = np.pad(x.data, ((1, 1), (0, 0)))
    expected = int8_product(np.hstack([rows[:-2], rows[1:-1], rows[2:]]), w.data.reshape(96, 48))
    assert_array_equal(lt.sequence_conv(x, w).data, expected)
    assert_array_equal(lt.compile(lt.sequence_conv)(x, w).data, expected)


class Tagger(lt.nn.Module):
    def __init__(self):
        self.embed, self.rnn = lt.nn.Embedding(300, 128, rng=0), lt.nn.GRU(128, 128, rng=1)
        self.out, self.crf = lt.nn.Linear(128, 100, rng=2), lt.nn.CRF(100, rng=3)
        self.tiny, self.tied = lt.nn.Linear(100, 4, rng=4), self.embed.weight

    def __call__(self, ids):
        return self.tiny(self.out(self.rnn(self.embed(ids))[0]))


IDS = lt.LoDTensor.from_sequences([[1, 299, 7], [], [5, 5]])


def quantized_names(model):
    return {name for name, each in model.parameters().items() if each.is_quantized}


def test_what_is_small_frozen_or_no_product_stays():
    model = Tagger()
    recurrent = {"rnn.weight_ih_l0", "rnn.weight_hh_l0"}
    small = lt.quantize(model)
    assert quantized_names(small) == {"embed.weight", "tied", "out.weight", *recurrent}
    assert quantized_names(lt.quantize(model, frozen=[model.embed, model.out.weight])) == recurrent
    assert "out.weight" not in quantized_names(lt.quantize(model, frozen=["out.weight"]))
    assert small.tied is small.embed.weight
    assert small.tiny.weight is not model.tiny.weight
    assert not quantized_names(model)
    assert_array_equal(small.embed(IDS).data, small.embed.weight.data[IDS.data])
    assert error(small.embed.weight, model.embed.weight) < 0.01


def test_files_and_copies_keep_every_bit(tmp_path):
    model, small = Tagger(), lt.quantize(Tagger())
    del model.crf, small.crf
    expected = small(IDS).data
    for name, each in (("float", model), ("int8", small)):
        lt.save(tmp_path / f"{name}.tree", each)
        lt.export(tmp_path / f"{name}.model", each, ids=IDS)
    for kind in ("tree", "model"):
        sizes = [(tmp_path / f"{name}.{kind}").stat().st_size for name in ("float", "int8")]
        assert sizes[0] > 3.4 * sizes[1]
    loaded = lt.load(tmp_path / "int8.tree", like=model)
    for each in (
        loaded,
        pickle.loads(pickle.dumps(small)),
        copy.deepcopy(small),
        lt.quantize(small),
    ):
        assert quantized_names(each) == quantized_names(small)
        assert_array_equal(each(IDS).data, expected)
    exports = lt.load_model(tmp_path / "int8.model"), lt.load_model(tmp_path / "float.model")
    for each in (exports[0], lt.quantize(exports[1])):
        assert_array_equal(each.run({"ids": IDS})[0].data, expected)


def test_loading_a_state_dict_rounds_it():
    small, other = lt.quantize(lt.nn.Linear(64, 64, rng=0)), lt.nn.Linear(64, 64, rng=1)
    small(x := normal(2, 64))
    small.load_state_dict(other.state_dict())
    assert_array_equal(small(x), lt.quantize(other)(x))


def test_no_training_and_no_gpu():
    small, x = lt.quantize(lt.nn.GRU(64, 64, rng=0)), ragged([3], 64)
    for attempt in (
        lambda: lt.grad(lambda layer: lt.sum(layer(x)[1]))(small),
        lambda: lt.grad(lambda x: lt.sum(small(x)[1]))(x),
        lambda: lt.grad(lambda x: lt.sum(lt.linear(x, small.weight_ih_l0)))(x.data),
        lambda: lt.nn.Adam(small),
    ):
        with pytest.raises(TypeError, match="quantised"):
            attempt()
    with pytest.raises(ValueError, match='only on "cpu"'):
        small.to("cuda")
    d_head = lt.grad(lambda w: lt.sum(small(x)[0].rows() @ w))(np.ones(64, F))
    assert_allclose(d_head, small(x)[0].data.sum(axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model.onnx"], "load_model first"),
        ([lt.nn.Linear(64, 64, dtype=np.float64)], "weight is float64"),
        ([{"w": np.full((64, 64), np.inf, F)}], "w holds a NaN or an infinity"),
        ([lt.nn.Adam(lt.nn.Linear(64, 64))], "Pass only its model"),
        ([lt.nn.Linear(64, 64), ["wieght"]], "frozen must hold"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lt.quantize(*arguments)


def test_convolution_layers_keep_a_scale_for_each_filter():
    layer, x = lt.nn.Conv1d(32, 64, 3, rng=0), ragged([6, 0, 3], 32)
    sizes = np.logspace(-3, 3, 64, dtype=F)
    layer.weight.assign(layer.weight.data * sizes[:, None, None])
    layer.bias.assign(layer.bias * sizes)
    small = lt.quantize(layer)
    assert "int8 product" in lt.compile(small).explain(x)
    assert 1e-4 < error(small(x)[0] / sizes, layer(x)[0] / sizes) < 0.02


def test_a_dense_convolution_runs_in_int8():
    w, x = lt.quantize(normal(2, 2, 32, 40)), normal(1, 3, 2, 32, seed=1)
    expected = int8_product(np.stack([x[0, :2].ravel(), x[0, 1:].ravel()]), w.data.reshape(-1, 40))
    assert_array_equal(lt.conv(x, w).data[0, :, 0], expected)
    assert_array_equal(lt.compile(lt.conv)(x, w).data[0, :, 0], expected)


def test_generation_runs_in_int8(tmp_path):
    @lt.cell
    def step(p, token, h):
        h = lt.tanh(lt.embedding(token, p["weight"]) + h @ p["w"])
        return h @ p["w"], h

    def search(p, h):
        return step.beam_search(p, h, start=2, end=None, max_length=1, beam_size=1)[1]

    p = {"weight": lt.parameter(normal(64, 8).repeat(8, 1)), "w": lt.parameter(normal(64, 64) / 8)}
    small, h = lt.quantize(p), normal(3, 64, seed=1)
    state = np.tanh(small["weight"].data[2] + int8_product(h, small["w"]))
    logits = int8_product(state, small["w"])
    expected = logits.max(1) - np.log(np.exp(logits).sum(1))
    assert_allclose(search(small, h).data, expected, atol=1e-5)
    lt.export(tmp_path / "model", lambda h: search(p, h), h=h)
    (found,) = lt.quantize(lt.load_model(tmp_path / "model")).run({"h": h})
    assert_allclose(found.data, expected, atol=1e-5)
    assert "int8 product" in lt.quantize(lt.load_model(tmp_path / "model")).explain({"h": h})
