"""The batches that benchmarks run on."""

import numpy as np

import lodtensor as lt


def ragged_lengths(batch, seed=0):
    """Log-normal lengths with median 20 and sigma 0.6."""
    lengths = np.random.default_rng(seed).lognormal(np.log(20), 0.6, batch)
    return np.maximum(lengths.round(), 1).astype(np.int64)


def sequences(lengths, width, dtype=np.float32, seed=1):
    data = np.random.default_rng(seed).standard_normal((int(np.sum(lengths)), width))
    return lt.LoDTensor.from_lengths(data.astype(dtype), lengths)
