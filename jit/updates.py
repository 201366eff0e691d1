"""One optimizer step on flat arrays, in one pass. `rates` holds the scalars in their dtype."""

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu.simd import lanes, load, store
from lodtensor.jit.kernel import CHUNK, columnwise
from lodtensor.jit.lanes import formula

# An infinite weight, such as a forbidden transition, stays as it is under any decay.
decayed = formula(lambda w, rate: (w - w).equals(0).select(w * rate, 0))


@columnwise("out")
def adam(
    chunk: int,
    rates: Array,
    weights: Array,
    gradient: Array,
    out: Array,
    mean: Array,
    square: Array,
) -> None:
    scale, decay, shrink, step = rates[0], rates[1], rates[2], rates[3]
    new_mean, new_square, correction, eps = rates[4], rates[5], rates[6], rates[7]
    stop = min(out.size, (chunk + 1) * CHUNK)
    for at in range(chunk * CHUNK, stop, lanes(out)):
        count = stop - at
        w, m, v = load(weights, at, count), load(mean, at, count), load(square, at, count)
        g = load(gradient, at, count) * scale + decayed(w, decay)
        m, v = m + (g - m) * new_mean, v + (g * g - v) * new_square
        store(mean, at, count, m)
        store(square, at, count, v)
        w = w - decayed(w, shrink)
        store(out, at, count, w - m * step / (math.sqrt(v) * correction + eps))


@columnwise("out")
def sgd(
    chunk: int, rates: Array, weights: Array, gradient: Array, out: Array, velocity: Array
) -> None:
    """With no momentum, `velocity` is never touched."""
    scale, decay, momentum, step, is_nesterov = rates[0], rates[1], rates[2], rates[3], rates[4]
    stop = min(out.size, (chunk + 1) * CHUNK)
    for at in range(chunk * CHUNK, stop, lanes(out)):
        count = stop - at
        w, g = load(weights, at, count), load(gradient, at, count) * scale
        g = g + decayed(w, decay)
        if momentum:
            v = load(velocity, at, count) * momentum + g
            store(velocity, at, count, v)
            g = g + v * momentum if is_nesterov else v
        store(out, at, count, w - g * step)
