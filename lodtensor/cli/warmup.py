"""`lodtensor warmup`: compile ahead of time what a first call would."""

import itertools
from pathlib import Path

import numpy as np

import lodtensor as lt
from lodtensor.cli.progress import progress
from lodtensor.jit import cache
from lodtensor.jit.cpu import threads


def run(models: list[Path]) -> None:
    if cache.folder() is None:
        raise OSError(
            f"There is no private cache at {cache.root_folder()}. Set LODTENSOR_CACHE_DIR."
        )
    threads.board_for(2)
    for path in progress(models, "models"):
        model = lt.load_model(path)
        model.run(model.example_feeds())
    # Stages differ only in whether the width fills whole vectors.
    layers = [] if models else list(itertools.product((lt.nn.LSTM, lt.nn.GRU, lt.nn.RNN), (16, 7)))
    for kind, size in progress(layers, "layers"):
        layer, x = (
            kind(size, size),
            lt.LoDTensor.from_lengths(np.ones((3, size), np.float32), [2, 1]),
        )
        layer(x)
        lt.grad(lambda layer, x: lt.sum(layer(x)[0]), (0, 1))(layer, x)
    print(f"The cache is in {cache.folder()}")
