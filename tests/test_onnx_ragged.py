"""Ragged feeds: each sequence must get what ONNX Runtime gives for it alone."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import lodtensor as lt
from tests.onnx_models import Classifier, LastStep, Tagger, export
from tests.onnx_text import is_native, opened, runs_as

KERAS = Path(__file__).parent / "fixtures/keras"
LENGTHS = [5, 3, 9, 3]


def assert_as_alone(model, session, feeds, batch_axes=None):
    found = model.run(feeds)
    for seq in range(len(next(iter(feeds.values())))):
        alone = {name: np.asarray(x[seq])[None] for name, x in feeds.items()}
        for at, (ours, theirs) in enumerate(zip(found, session.run(None, alone), strict=True)):
            axis = (batch_axes or {}).get(at, 0)
            own = ours[seq].data if ours.levels else ours.data.take(seq, axis)
            expected = theirs.take(0, axis)
            expected = expected.swapaxes(0, 1) if expected.ndim == 3 else expected  # an image
            assert own.shape == expected.shape
            assert_allclose(own, expected, atol=2e-5)


def ragged(rng, width, lengths=LENGTHS):
    return lt.LoDTensor.from_lengths(rng.normal(size=(sum(lengths), width)).astype("f4"), lengths)


def words(rng, lengths=LENGTHS, dtype=np.int64):
    return lt.LoDTensor.from_lengths(rng.integers(6, size=sum(lengths), dtype=dtype), lengths)


@pytest.mark.parametrize("name", ["gru", "masked_lstm", "bilstm"])
def test_keras_models(name, rng):
    model, session = opened(KERAS / f"keras3_{name}.onnx")
    for lengths in LENGTHS, [1]:
        x = ragged(rng, 3, lengths) if name == "gru" else words(rng, lengths, np.int32)
        assert_as_alone(model, session, {"x": x})
    assert is_native(model.explain({"x": x}))
    assert sum(map(len, model.network.dispatcher.traces.kept.values())) == 1


def test_empty_sequences_and_batches(rng):
    model, x = lt.load_model(KERAS / "keras3_gru.onnx"), ragged(rng, 3, [0, 2, 0])
    (y,), (alone,) = model.run({"x": x}), model.run({"x": x[1:2]})
    assert y.lengths().tolist() == [0, 2, 0]
    assert np.array_equal(y.data, alone.data)
    assert model.run({"x": x[:0]})[0].shape == (0, None, 2)


MODULES = {
    "tagger": lambda: Tagger("LSTM", bidirectional=True),
    "classifier": lambda: Classifier("GRU"),
    "last step": LastStep,
}


@pytest.mark.parametrize("name", MODULES)
def test_pytorch_models_with_a_feed_of_lengths(name, rng, tmp_path):
    export(MODULES[name](), path := tmp_path / "m.onnx", opset_version=14)
    (model, session), x = opened(path), words(rng)
    feeds, batch_axes = {"words": x, "lengths": x.lengths()}, {1: int(name == "tagger")}
    assert_as_alone(model, session, feeds, batch_axes)
    assert is_native(model.explain(feeds))
    with pytest.raises(ValueError, match="an entry for each of the 4 sequences"):
        model.run(feeds | {"lengths": x.lengths()[:3]})
    if name == "tagger":
        with pytest.warns(lt.PerformanceWarning, match="disagree on its length"):
            assert_as_alone(model, session, feeds | {"lengths": x.lengths() - 1}, batch_axes)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.table = function, torch.nn.Parameter(torch.randn(100, 4))
        self.same, self.valid = torch.nn.Conv1d(4, 4, 3, padding=1), torch.nn.Conv1d(4, 4, 3)
        self.strided = torch.nn.Conv1d(4, 4, 3, 2, 1)

    def forward(self, x):
        return self.function(self, x)


FUNCTIONS = {
    "convolutions": lambda m, x: m.strided(m.same(x.transpose(1, 2)).relu()).transpose(1, 2),
    "a convolution with no padding": lambda m, x: m.valid(x.transpose(1, 2)).amax(2),
    "a causal convolution": lambda m, x: m.valid(F.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2),
    "pools": lambda m, x: F.avg_pool1d(F.max_pool1d(x.transpose(1, 2), 3, 1, 1), 2).transpose(1, 2),
    "an image": lambda m, x: F.conv2d(x[:, None], m.table[:6, :3].reshape(2, 1, 3, 3), None, 2, 2),
    "every other step": lambda m, x: x[:, 1::2],
    "attentive pooling": lambda m, x: ((x @ m.table[0, :, None]).softmax(1) * x).sum(1),
    "centring": lambda m, x: (x - x.mean(1, keepdim=True)).cumsum(1),
    "positions": lambda m, x: x + m.table[: x.shape[1]],
    "differences": lambda m, x: (x[:, 1:] - x[:, :-1]).flip(1) + x[:, :1],
    "merged axes": lambda m, x: x.reshape(-1, 2).softmax(-1).reshape(x.shape) / x.shape[1],
    "attention": lambda m, x: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "a peak's place": lambda m, x: x.argmax(1),
}
SINGLY = "attention", "a peak's place"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_work_along_the_time_axis(name, rng, tmp_path):
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "time"}}}
    module = Function(FUNCTIONS[name])
    torch.onnx.export(module, (torch.zeros(2, 5, 4),), tmp_path / "m.onnx", dynamo=False, **names)
    (model, session), feeds = opened(tmp_path / "m.onnx"), {"x": ragged(rng, 4)}
    assert_as_alone(model, session, feeds)
    way = runs_as(model.explain(feeds))
    assert ("one sequence at a time" in way) == (name in SINGLY)


TIME_MAJOR = """g (float[time, batch, 3] x, float[time, batch, 1] mask, float[1, batch, 4] h)
    => (float[time, 1, batch, 4] y, float[1, batch, 4] last) {
    masked = Mul(x, mask)
    y, last = GRU <hidden_size = 4> (masked, w, r, "", "", h)
}"""


def test_time_first_with_a_mask_and_a_state_in_a_compiled_function(rng):
    weights = {name: rng.normal(size=(1, 12, n)).astype("f4") for name, n in (("w", 3), ("r", 4))}
    model, session = opened(TIME_MAJOR, **weights)
    x, mask, h = ragged(rng, 3), ragged(rng, 1), rng.normal(size=(1, 4, 4)).astype("f4")
    y, last = lt.compile(model.run)({"x": x, "mask": mask, "h": h})
    for seq in range(4):
        alone = {"x": x[seq].data[:, None], "mask": mask[seq].data[:, None], "h": h[:, [seq]]}
        theirs = session.run(None, alone)
        assert_allclose(y[seq].data, theirs[0][:, :, 0], atol=1e-5)
        assert_allclose(last.data[:, seq], theirs[1][:, 0], atol=1e-5)
    with pytest.warns(lt.PerformanceWarning), pytest.raises(ValueError, match="do not broadcast"):
        model.run({"x": x, "mask": ragged(rng, 1, LENGTHS[::-1]), "h": h})


def test_a_model_is_fine_tuned_and_exported(rng, tmp_path):
    model, x = lt.load_model(KERAS / "keras3_gru.onnx"), ragged(rng, 3)
    whole = lt.grad(lambda m: lt.sum(m.run({"x": x})[0] ** 2))(model)
    singly = lt.grad(
        lambda m: sum(lt.sum(m.run({"x": each[None]})[0] ** 2) for each in x.to_sequences())
    )(model)
    for name, gradient in whole.weights.items():
        assert_allclose(gradient.data, singly.weights[name].data, atol=1e-4)
    lt.nn.SGD(model, lr=0.1).step(whole)
    lt.export(tmp_path / "tuned.lt", lambda x: model.run({"x": x}), x=x)
    other = {"x": ragged(rng, 3, [2, 6])}
    (found,) = lt.load_model(tmp_path / "tuned.lt").run(other)
    assert_allclose(found.data, model.run(other)[0].data, atol=1e-6)


def test_a_wrong_ragged_feed_is_named(rng):
    model = lt.load_model(KERAS / "keras3_gru.onnx")
    with pytest.raises(ValueError, match=r"The feed 'x' must be .*3"):
        model.run({"x": ragged(rng, 4)})
    with pytest.raises(ValueError, match="one LoD level"):
        model.run({"x": lt.LoDTensor(np.zeros((2, 3), np.float32), [[0, 1], [0, 2]])})
