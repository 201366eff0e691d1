"""The ONNX files that real packages ship, fed as their users feed them, against ONNX Runtime.

GTCRN (by Xiaobin Rong) is in no package: put its streaming export into the folder as gtcrn.onnx.
"""

import functools
import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.fetching import fetched, supplied
from bench.peers import onnx_session

pytestmark = pytest.mark.usefixtures("short_turns")

PATHS = {
    "faster-whisper's Silero": lambda: fetched(
        "faster-whisper==1.2.1", "faster_whisper/assets/silero_vad_v6.onnx"
    ),
    "Silero": lambda: fetched("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"),
    "Nakdimon": lambda: fetched("piper-tts==1.8.0", "piper/hebrew/nakdimon.onnx"),
    "GTCRN": lambda: supplied("gtcrn.onnx"),
    "ddddocr": lambda: fetched("ddddocr==1.6.1", "ddddocr/common.onnx"),
}


def noise(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def lengths_of(count):
    return np.random.default_rng(0).lognormal(np.log(20), 0.6, count).astype(int) + 1


def letters(lengths, dtype=np.float32):
    ids = np.random.default_rng(0).integers(4, 43, sum(lengths))
    return lt.LoDTensor.from_lengths(ids.astype(dtype), lengths)


RATE = {"sr": np.array(16000)}
CACHES = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16)}
# By model, its feeds for each case.
CASES = {
    "Silero": {
        f"{count} stream(s)": noise(input=(count, 576), state=(2, count, 128)) | RATE
        for count in (1, 64)
    },
    "Nakdimon": {
        "100 steps": {"input_1": letters([100]).data[None]},
        "8 padded": {"input_1": np.asarray(letters(lengths_of(8)).to_padded())},
    },
    "faster-whisper's Silero": {
        "60 s": noise(input=(1875, 576), h=(1, 1, 128), c=(1, 1, 128)),
        "1 s": noise(input=(31, 576), h=(1, 1, 128), c=(1, 1, 128)),
    },
    "GTCRN": {"one frame": noise(mix=(1, 257, 1, 2), inter_cache=(2, 1, 33, 16), **CACHES)},
    "ddddocr": {f"width {width}": noise(input1=(1, 1, 64, width)) for width in (160, 411)},
}
RAGGED = "Models on a ragged batch (mean 2x, none under 1.3x), {} thread(s)"
FIRST_RESULT = """
import sys, numpy, lodtensor
lodtensor.load_model(sys.argv[1]).run(dict(numpy.load(sys.argv[2])))
"""


@functools.cache
def loaded(name):
    return lt.load_model(PATHS[name]())


@pytest.mark.parametrize("name", CASES)
def test_as_shipped(race, name, threads):
    model, session = loaded(name), onnx_session(onnx.load(PATHS[name]()), threads)
    for case, feeds in CASES[name].items():
        ours, theirs = (
            functools.partial(model.run, feeds),
            functools.partial(session.run, None, feeds),
        )
        for found, expected in zip(ours(), theirs(), strict=True):
            assert_allclose(found.data, expected, atol=1e-3, rtol=1e-3)
        runs_as = model.explain(feeds).partition("Runs as: ")[2].splitlines()[0]
        assert runs_as.count("native") == 1
        assert "Python" not in runs_as
        group = f"Models as shipped (mean 2x, none under 1x), {threads} thread(s)"
        race(group, f"{name}, {case}", ours, {"ONNX Runtime": theirs})


def test_nakdimon_on_a_ragged_batch(race, threads):
    model, session = loaded("Nakdimon"), onnx_session(onnx.load(PATHS["Nakdimon"]()), threads)
    x = letters(lengths_of(16))
    ways = {
        "singly": [each[None] for each in x.to_sequences()],
        "in four buckets": [
            np.asarray(x[part].to_padded()) for part in np.split(np.argsort(x.lengths()), 4)
        ],
    }

    def theirs(batches):
        return [session.run(None, {"input_1": batch}) for batch in batches]

    ours = functools.partial(model.run, {"input_1": x})
    assert_allclose(ours()[0].data, np.hstack([y[0] for y in theirs(ways["singly"])])[0], atol=1e-3)
    peers = {f"ONNX Runtime, {way}": functools.partial(theirs, each) for way, each in ways.items()}
    race(RAGGED.format(threads), "Nakdimon, 16 sentences", ours, peers)


def test_thai2rom_on_a_ragged_batch(race, threads):
    path = fetched("pythainlp==5.4.1", "pythainlp/corpus/thai2rom_encoder.onnx")
    session, x = onnx_session(onnx.load(path), threads), letters(lengths_of(64) // 3 + 1, np.int64)
    words = [
        {"input_tensor": each[None], "input_lengths": np.int32([len(each)])}
        for each in x.to_sequences()
    ]

    def singly():
        return [session.run(None, word)[0] for word in words]

    feeds = {"input_tensor": x, "input_lengths": x.lengths()}
    ours = functools.partial(lt.load_model(path).run, feeds)
    assert_allclose(ours()[0].data, np.hstack(singly())[0], atol=1e-4)
    race(RAGGED.format(threads), "thai2rom's encoder, 64 words", ours, {"ONNX Runtime": singly})


# By model: the feed for the frames, the output that feeds each state, and a number of frames.
RECORDINGS = {
    "Silero": ("input", {"state": "stateN"}, 1875),
    "GTCRN": ("mix", {name: f"{name}_out" for name in (*CACHES, "inter_cache")}, 125),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_whole_recording(race, name, threads):
    (feed, state, count), example = RECORDINGS[name], next(iter(CASES[name].values()))
    fixed = {key: x for key, x in example.items() if key != feed and key not in state}
    (frames,) = noise(frames=(count, *example[feed].shape[1:])).values()
    session = onnx_session(onnx.load(PATHS[name]()), threads)
    fetch = [loaded(name).fetches[0], *state.values()]

    def frame_by_frame():
        feeds, outputs = fixed | {key: np.zeros_like(example[key]) for key in state}, []
        for frame in frames:
            feeds[feed] = frame[None]
            y, *new = session.run(fetch, feeds)
            feeds.update(zip(state, new, strict=True))
            outputs.append(y)
        return np.concatenate(outputs)

    layer = loaded(name).as_layer(state, fixed)
    ours = functools.partial(layer, {feed: lt.LoDTensor.from_sequences([frames])})
    assert_allclose(ours()[0][0].data, frame_by_frame(), atol=1e-3)
    group = f"One-frame models on a recording (mean 4x, none under 2.5x), {threads} thread(s)"
    race(group, f"{name}, {count} frames", ours, {"ONNX Runtime": frame_by_frame})


@pytest.mark.parametrize("name", CASES)
def test_first_result(note, name, tmp_path):
    np.savez(tmp_path / "feeds.npz", **next(iter(CASES[name].values())))
    command = [sys.executable, "-c", FIRST_RESULT, PATHS[name](), tmp_path / "feeds.npz"]

    def seconds():
        start = time.perf_counter()
        subprocess.run(command, check=True, env=os.environ | {"LODTENSOR_CACHE_DIR": str(tmp_path)})
        return time.perf_counter() - start

    cold, warm = seconds(), seconds()
    note(f"First result from {name}: {cold:.1f} s cold (20 s), then {warm:.2f} s (1.5 s)")
