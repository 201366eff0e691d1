"""Random flags drawn on the GPU, each from a hash of a seed and its own position."""

import numpy as np

from lodtensor.jit.arrays import Array
from lodtensor.jit.cuda import memory
from lodtensor.jit.kernel import Kernel

# SplitMix64 (Steele, Lea and Flood 2014).
GAP, FIRST, SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
BITS = 32  # of each draw


@Kernel
def draw(at: int, seed: np.uint64, limit: np.uint64, out: Array) -> None:
    bits = seed + np.uint64(at) * GAP
    bits = (bits ^ (bits >> np.uint64(30))) * FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * SECOND
    out[at] = (bits ^ (bits >> np.uint64(31))) >> np.uint64(64 - BITS) < limit


def bernoulli(rng: np.random.Generator, rate: float, shape: tuple[int, ...]) -> Array:
    """Flags that are True with probability `rate`. The generator gives only the seed."""
    out: Array = memory.empty(shape, np.dtype(bool))
    seed = rng.integers(2**64, dtype=np.uint64)
    draw(out.size, seed, np.uint64(round(rate * 2**BITS)), out.reshape(-1))
    return out
