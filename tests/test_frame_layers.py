"""`Model.as_layer`, against ONNX Runtime called frame by frame."""

import copy
import pickle
import wave

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from examples import silero
from tests.onnx_text import is_native, opened, parsed

# The file fixes its batch at 1. Its GRU runs over the frame's `bands`.
FRAME = """g (float[1, {bands}, 3] x, float[1, 1, 4] h, float gain)
    => (float[1, 1, 4] next, float[1, 4] y) {{
    scaled = Mul(x, gain)
    steps = Transpose <perm = [1, 0, 2]> (scaled)
    all, next = GRU <hidden_size = 4> (steps, w, r, "", "", h)
    y = ReduceMax <axes = [0, 1], keepdims = 0> (all)
}}"""
LENGTHS = [3, 0, 6, 1]


@pytest.fixture(params=[1, 7], ids=["one step", "a recurrence inside"])
def case(request, rng):
    weights = {name: rng.normal(size=(1, 12, n)).astype("f4") for name, n in (("w", 3), ("r", 4))}
    model, session = opened(FRAME.format(bands=request.param), **weights)
    frames = rng.normal(size=(sum(LENGTHS), request.param, 3)).astype("f4")
    layer = model.as_layer(state={"h": "next"}, fixed={"gain": 0.5})
    return layer, session, lt.LoDTensor.from_lengths(frames, LENGTHS)


def frame_by_frame(session, frames):
    h, outputs = np.zeros((1, 1, 4), np.float32), []
    for frame in frames:
        h, y = session.run(None, {"x": frame[None], "h": h, "gain": np.array(0.5, np.float32)})
        outputs.append(y[0])
    return np.reshape(outputs, (-1, 4)), h[0]


def test_whole_recordings(case):
    layer, session, x = case
    (y,), state = layer({"x": x})
    for seq, frames in enumerate(x.to_sequences()):
        outputs, h = frame_by_frame(session, frames)
        assert_allclose(y[seq].data, outputs, atol=1e-5)
        assert_allclose(state["h"].data[seq], h, atol=1e-5)
    assert is_native(layer.explain({"x": x})) == (x.shape[2] == 1)
    (none,), same = layer({"x": lt.sequence_slice(x, 0, 0)}, state)
    assert none.data.shape == (0, 4)
    assert np.array_equal(same["h"].data, state["h"].data)


def test_streams_go_on_from_recordings(case):
    layer, session, x = case
    x = x[[0, 2]]
    _, state = layer({"x": lt.sequence_slice(x, 0, 2)})
    third = {"x": np.stack([frames[2] for frames in x.to_sequences()])}
    (y,), _ = layer.step(third, state)
    expected = [frame_by_frame(session, frames)[0][2] for frames in x.to_sequences()]
    assert_allclose(y.data, expected, atol=1e-5)
    assert np.array_equal(y.data, layer({"x": x})[0][0].data[[2, 5]])
    assert is_native(layer.explain(third, state))


def test_fine_tuning_follows_the_differences(case, rng):
    layer, _, x = case

    def loss(layer):
        return lt.sum(layer({"x": x})[0][0] ** 2)

    gradient, weight = lt.grad(loss)(layer).weights["r"], layer.weights["r"]
    start, way, ends = np.array(weight.data), rng.normal(size=weight.shape).astype("f4"), []
    for step in (1e-3, -1e-3):
        weight.assign(start + np.float32(step) * way)
        ends.append(float(loss(layer)))
    assert (gradient.data * way).sum() == pytest.approx((ends[0] - ends[1]) / 2e-3, rel=3e-2)


def test_exports_and_copies(case, tmp_path):
    layer, _, x = case
    (expected,), _ = layer({"x": x})
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert np.array_equal(other({"x": x})[0][0].data, expected.data)
    step = {"x": x.data[:2], "h": np.ones((2, 1, 4), np.float32)}
    lt.export(tmp_path / "step.lt", lambda x, h: layer.step({"x": x}, {"h": h}), **step)
    (y,), _ = layer.step({"x": step["x"]}, {"h": step["h"]})
    assert_allclose(lt.load_model(tmp_path / "step.lt").run(step)[0].data, y.data, atol=1e-6)
    if x.shape[2] > 1:
        with pytest.raises(TypeError, match="cannot be compiled or exported"):
            lt.export(tmp_path / "layer.lt", lambda x: layer({"x": x})[0], x=x)
        return
    lt.export(tmp_path / "layer.lt", lambda x: layer({"x": x})[0], x=x)
    assert_allclose(lt.load_model(tmp_path / "layer.lt").run({"x": x})[0].data, expected.data)


def test_mistakes_are_named(case):
    layer, _, x = case
    model, frames = lt.interop.model.Model(layer.wiring.network, layer.weights), x.data
    mistakes = {
        r"state names \['next'\]": lambda: model.as_layer({"next": "h"}),
        "the output 'y' that feeds it": lambda: model.as_layer({"h": "y"}, {"gain": 1.0})({"x": x}),
        r"dict of the feeds \['x'\], not a LoDTensor": lambda: layer(x),
        "must be ragged": lambda: layer({"x": frames}),
        "must be dense": lambda: layer.step({"x": x}),
        "without its leading 1": lambda: layer.step({"x": frames[..., :2]}),
        "each of the 10 streams": lambda: layer.step({"x": frames}, {"h": np.zeros((2, 1, 4))}),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


LOUDNESS = """g (float[b, n] input, float[2, b, 128] state, int64 sr)
    => (float[b, 1] output, float[2, b, 128] stateN) {
    output = ReduceMax <axes = [1]> (input)
    stateN = Identity(state)
}"""


def test_the_silero_example_with_a_stand_in_that_hears_loudness(tmp_path, capsys):
    onnx.save(parsed(LOUDNESS), tmp_path / "vad.onnx")
    samples = np.zeros((3 * 8000, 2), "<i2")
    samples[8000:16000] = 30000
    with wave.open(str(tmp_path / "a.wav"), "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    silero.main(tmp_path / "vad.onnx", tmp_path / "a.wav")
    _, start, end = capsys.readouterr().out.split("\t")
    assert (float(start), float(end)) == pytest.approx((1, 2), abs=0.04)
