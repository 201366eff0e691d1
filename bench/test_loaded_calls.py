"""Small loaded models against ONNX Runtime: one frame, one word, and shapes never seen.

The thai2rom models come from the wheel of pythainlp, which pip fetches once.
"""

import itertools
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.fetching import fetched
from bench.inputs import ragged_lengths
from bench.peers import onnx_model, onnx_session, twins
from tests.onnx_models import DYNAMO, Classifier, Tagger, export, words_and_lengths

pytestmark = pytest.mark.usefixtures("short_turns")

GROUP = "Calls: a small loaded model (mean 1.5x, none under 1x)"
MODELS = {
    "packed tagger, hidden 16": lambda: (Tagger("LSTM", 16, 16, **DEEP), {}),
    "packed tagger, hidden 256": lambda: (Tagger("LSTM", 256, 256, **DEEP), {}),
    "GRU classifier": lambda: (Classifier("GRU"), {"opset_version": 14}),
    "LSTM classifier, dynamo": lambda: (Classifier("LSTM"), DYNAMO),
}
DEEP = {"num_layers": 2, "bidirectional": True}


def contenders(path, threads, feeds):
    """Our `run` and ONNX Runtime's, once they are seen to agree."""
    model, session = lt.load_model(path), onnx_session(onnx.load(path), threads)
    for found, expected in zip(model.run(feeds), session.run(None, feeds), strict=True):
        assert_allclose(found.data, expected, atol=1e-4)
    return model.run, lambda feeds: session.run(None, feeds)


@pytest.fixture
def race_on(race, threads):
    def run(case, path, feeds):
        ours, theirs = contenders(path, threads, feeds)
        peers = {"ONNX Runtime": lambda: theirs(feeds)}
        race(GROUP, f"{case}, {threads} thread(s)", lambda: ours(feeds), peers)

    return run


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    module, options = MODELS[request.param]()
    return request.param, export(module, tmp_path_factory.mktemp("onnx") / "model.onnx", **options)


@pytest.fixture(scope="module")
def thai2rom():
    names = (f"pythainlp/corpus/thai2rom_{part}.onnx" for part in ("encoder", "decoder"))
    return [fetched("pythainlp==5.4.1", name) for name in names]


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("hidden", [32, 128])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_one_frame(race_on, kind, hidden, tmp_path):
    states = ["h", "c"] if kind == "LSTM" else ["h"]
    onnx.save(onnx_model(twins(kind, hidden, hidden)[1], states), tmp_path / "model.onnx")
    feeds = {name: noise(1, 1, hidden) for name in ["x", *states]}
    race_on(f"one frame, {kind} {hidden}", tmp_path / "model.onnx", feeds)


def test_one_word(race_on, thai2rom):
    word = {"input_tensor": np.arange(4, 11)[None], "input_lengths": np.array([7], np.int32)}
    race_on("one word, thai2rom's encoder", thai2rom[0], word)
    step = {"decoder_input": np.array([[2]], np.int32), "decoder_hidden_1": noise(1, 1, 256)}
    step |= {"encoder_outputs": noise(1, 7, 256), "mask": np.ones((1, 7), np.float32)}
    race_on("one step, thai2rom's decoder", thai2rom[1], step)


def test_one_sentence(race_on, exported):
    race_on(f"one sentence, {exported[0]}", exported[1], words_and_lengths([9]))


def test_shapes_never_seen(race, note, exported, threads):
    """150 requests, no two of one shape, after a first that has none of those shapes."""
    name, path = exported
    runs = contenders(path, threads, words_and_lengths([2, 1]))
    requests = [
        words_and_lengths([steps, *np.minimum(ragged_lengths(batch, seed=steps), steps)[1:]])
        for batch, steps in itertools.product(range(1, 7), range(3, 28))
    ]
    np.random.default_rng(0).shuffle(requests)

    def seconds(run, feeds):
        start = time.perf_counter()
        run(feeds)
        return time.perf_counter() - start

    ours, theirs = (max(seconds(run, feeds) for feeds in requests) for run in runs)
    case = f"{name}, {threads} thread(s)"
    note(f"Slowest of 150 new shapes, {case}: {ours * 1e6:,.0f} us against {theirs * 1e6:,.0f} us")
    ours, theirs = (lambda run=run: [run(feeds) and None for feeds in requests] for run in runs)
    race(GROUP, f"150 changing shapes, {case}", ours, {"ONNX Runtime": theirs})
