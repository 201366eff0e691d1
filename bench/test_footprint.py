"""Start-up time and memory."""

import os
import subprocess
import sys
import time
import tracemalloc

import pytest

import lodtensor as lt
from bench.inputs import sequences
from lodtensor.jit.cpu import recycling

TRIVIAL = """
import numba, numpy as np
@numba.njit(cache=True)
def first(x):
    return x[0]
first(np.ones(1))
"""
LSTM = """
import numpy as np, lodtensor as lt
x = lt.LoDTensor.from_lengths(np.ones((1500, 128), np.float32), [30] * 50)
lt.nn.LSTM(128, 128, rng=0)(x)
"""
NEW_CELL = """
@lt.cell
def step(w, x, state):
    i, f, g, o = lt.split(lt.layer_norm(x @ w + state[0] @ w), 4)
    c = lt.sigmoid(f) * state[1] + lt.sigmoid(i) * lt.tanh(g)
    h = lt.sigmoid(o) * lt.tanh(c)
    return h, (h, c)
step(np.ones((128, 512), np.float32), x, init=(np.zeros(128),) * 2)
"""


def test_start_up(note, tmp_path):
    def seconds(script):
        path = tmp_path / f"script_{len(script)}.py"
        if not path.exists():  # numba's cache notices a rewritten file
            path.write_text(script)
        start = time.perf_counter()
        environment = os.environ | {"LODTENSOR_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.getcwd()}
        subprocess.run([sys.executable, path], env=environment, check=True)
        return time.perf_counter() - start

    cold, new_cell = seconds(LSTM), seconds(LSTM + NEW_CELL)
    rounds = [(seconds(TRIVIAL), seconds(LSTM)) for _ in range(6)]
    trivial, warm = map(min, zip(*rounds, strict=True))
    note(f"A script with one trivial cached numba function: {trivial:.2f} s")
    note(f"To the first LSTM result: {warm:.2f} s (target {trivial + 0.5:.2f} s)")
    note(f"With an empty cache: {cold:.1f} s (target 8 s)")
    note(f"A new cell adds {new_cell - warm:.1f} s (target 2 s)")


def extra_bytes(function):
    """The peak of memory during a call, less its results. Kernels allocate only through NumPy."""
    function()
    recycling.clear()
    tracemalloc.start()
    results = function()
    recycling.clear()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del results
    return peak - kept


@pytest.mark.parametrize("work", ["inference", "training"])
def test_memory(note, work):
    layer = lt.nn.LSTM(128, 128, rng=0)
    run = layer if work == "inference" else lambda x: lt.grad(lambda m: lt.sum(m(x)[0]))(layer)
    for longest in (1_000, 10_000, 100_000):
        x = sequences([longest] + [10] * 63, 128)
        size = extra_bytes(lambda x=x: run(x))
        note(f"Memory for {work}, {len(x.data):,} rows: {size / 2**20:.2f} MiB")
