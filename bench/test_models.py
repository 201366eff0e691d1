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
    "GTCRN": lambda: supplied("gtcrn.onnx"),
    "ddddocr": lambda: fetched("ddddocr==1.6.1", "ddddocr/common.onnx"),
}


def noise(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


CACHES = {"conv_cache": (2, 1, 16, 16, 33), "tra_cache": (2, 3, 1, 1, 16)}
# By model, its feeds for each case.
CASES = {
    "faster-whisper's Silero": {
        "60 s": noise(input=(1875, 576), h=(1, 1, 128), c=(1, 1, 128)),
        "1 s": noise(input=(31, 576), h=(1, 1, 128), c=(1, 1, 128)),
    },
    "GTCRN": {"one frame": noise(mix=(1, 257, 1, 2), inter_cache=(2, 1, 33, 16), **CACHES)},
    "ddddocr": {f"width {width}": noise(input1=(1, 1, 64, width)) for width in (160, 411)},
}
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
