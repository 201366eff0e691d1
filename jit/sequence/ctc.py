"""Connectionist temporal classification, in log space and in float64 whatever the logits are.

A label of L ids has 2L + 1 states: its ids, with blanks around and between them. A row of scores
holds state s at MARGIN + s, with -inf on both sides, so that a step reads its neighbours freely.
"""

from math import inf, log

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import fold_add, fold_maximum, keep, lanes, load, spread, store
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.lanes import Lanes, formula
from lodtensor.jit.sequence.columns import fold_numbers
from lodtensor.jit.sequence.move import fill_words

MARGIN = 2
SKIPS, LATER, NOW, SHARES, EMITTED = range(5)  # the rows of a part's scratch; the last has two
SCRATCH_ROWS = 6
PEAK, LOG_TOTAL = range(2)  # what normalises a frame's logits


def _log1p(x: Lanes) -> Lanes:
    """For x from 0 to 2, as 2 atanh(s) of 1 + x or of its half."""
    is_large = x > 0.5
    s = (x - is_large) / (x + 2 + is_large)
    series = [2 / (2 * n + 1) for n in range(5 if x.info.bits == 32 else 12)]
    return math.polynomial(s * s, series).fma(s, is_large * log(2))


def _log_add(a: Lanes, b: Lanes, c: Lanes, bits: int) -> Lanes:
    """What the two smaller terms add to the largest is computed in floats of so many bits."""
    high, low = (a > b).select(a, b), (a > b).select(b, a)
    peak, middle = (c > high).select(c, high), (c > high).select(high, c)
    shift = peak.equals(-inf).select(0, peak)
    lower, upper = (math.fading_exp((x - shift).converted(bits)) for x in (low, middle))
    return peak + _log1p(lower + upper).converted(64)


log_add = formula(lambda a, b, c: _log_add(a, b, c, 64))
# These round no more than normalising a frame of float32 logits does.
quick_log_add = formula(lambda a, b, c: _log_add(a, b, c, 32))
quick_exp = formula(lambda x: math.exp(x.converted(32)).converted(64))


@helper
def normalise(logits: Array, norm: Array) -> None:
    peak = fold_maximum(fold_numbers(math.maximum, -inf, logits, 0, len(logits)))
    totals = spread(logits, 0.0)
    for col in range(0, len(logits), lanes(logits)):
        left = len(logits) - col
        totals += keep(math.exp(load(logits, col, left) - peak), left, 0.0)
    norm[PEAK], norm[LOG_TOTAL] = peak, math.log(norm.dtype.type(fold_add(totals)))
    if peak == -inf:  # no class is possible
        norm[PEAK] = norm[LOG_TOTAL] = 0


@helper
def advanced(before: Array, skips: Array, at: int, step: int, logits: Array) -> Number:
    """Stay, move on, or skip a blank. `step` is -1 to look at earlier states, 1 at later ones."""
    size = lanes(before)
    skip = load(before, at + 2 * step, size) + load(skips, at + 1 + step, size)
    stay, move = load(before, at, size), load(before, at + step, size)
    return quick_log_add(stay, move, skip) if logits.itemsize == 4 else log_add(stay, move, skip)


@helper
def emit(logits: Array, norms: Array, t: int, label: Array, blank: int, scratch: Array) -> None:
    """Note the log-probability of each state's class in frame t, if there is one.

    That is done a frame early, since a vector cannot be read at once from single stores.
    """
    if not 0 <= t < len(logits):
        return
    peak, log_total, frame = norms[t, PEAK], norms[t, LOG_TOTAL], t * logits.shape[1]
    at, state = (EMITTED + t % 2) * scratch.shape[1] + MARGIN, 0
    scratch.flat[at] = of_blank = (logits.flat[frame + blank] - peak) - log_total
    while state < len(label):
        scratch.flat[at + 1] = (logits.flat[frame + label.flat[state]] - peak) - log_total
        scratch.flat[at + 2] = of_blank
        at, state = at + 2, state + 1


@helper
def forward(
    logits: Array, label: Array, blank: int, norms: Array, scores: Array, scratch: Array
) -> Number:
    """The label's log-probability. `scores[t % len(scores)]` gets the states after t frames."""
    states, size, skips, now = 2 * len(label) + 1, lanes(scores), scratch[SKIPS], scores[0]
    for row in range(SCRATCH_ROWS):
        fill_words(scratch[row], 0, states + 2 * MARGIN + size, -inf)
    fill_words(now, 0, states + 2 * MARGIN + size, -inf)
    for at in range(1, len(label)):
        if label[at] != label[at - 1]:
            skips[MARGIN + 2 * at + 1] = 0
    now[MARGIN] = place = 0
    for t in range(len(logits)):  # on their own, frames overlap in the pipeline
        normalise(logits[t], norms[t])
    emit(logits, norms, 0, label, blank, scratch)
    for t in range(len(logits)):
        emit(logits, norms, t + 1, label, blank, scratch)
        place = place + 1 if place + 1 < len(scores) else 0
        before, now, emitted = now, scores[place], scratch[EMITTED + t % 2]
        now[0] = now[1] = -inf
        for at in range(MARGIN, MARGIN + states, size):
            store(now, at, size, advanced(before, skips, at, -1, logits) + load(emitted, at, size))
    return log_add(now[MARGIN + states - 1], now[MARGIN + states - 2], -inf)


@Kernel
def loss(
    part: int,
    offsets: Array,
    logits: Array,
    label_offsets: Array,
    labels: Array,
    blank: int,
    norms: Array,
    scores: Array,
    scratch: Array,
    out: Array,
) -> None:
    for seq in range(part, len(out), len(scratch)):
        rows = slice(offsets[seq], offsets[seq + 1])
        label = labels[label_offsets[seq] : label_offsets[seq + 1]]
        out[seq] = 0 - forward(logits[rows], label, blank, norms[rows], scores[part], scratch[part])


@Kernel
def loss_gradient(
    part: int,
    offsets: Array,
    logits: Array,
    label_offsets: Array,
    labels: Array,
    blank: int,
    norms: Array,
    scores: Array,
    scratch: Array,
    d_loss: Array,
    d_logits: Array,
) -> None:
    """Each frame's softmax, less the share of the label's paths that go through each class."""
    classes, size, real = logits.shape[1], lanes(scores), logits.dtype.type
    own = scratch[part]
    skips, shares = own[SKIPS], own[SHARES]
    for seq in range(part, len(d_loss), len(scratch)):
        start, stop, scale = offsets[seq], offsets[seq + 1], d_loss[seq]
        frames, own_norms = logits[start:stop], norms[start:stop]
        label = labels[label_offsets[seq] : label_offsets[seq + 1]]
        total = forward(frames, label, blank, own_norms, scores[part], own)
        if total == -inf:
            fill_words(d_logits, start * classes, (stop - start) * classes, 0)
            continue
        states, later, now = 2 * len(label) + 1, own[LATER], own[NOW]
        later[MARGIN + states - 1] = 0
        for row in range(start, stop):
            peak, factor = real(norms[row, PEAK]), real(math.exp(-norms[row, LOG_TOTAL]) * scale)
            for col in range(0, classes, lanes(logits)):
                at, left = row * classes + col, classes - col
                store(d_logits, at, left, math.exp(load(logits, at, left) - peak) * factor)
        for t in range(stop - start - 1, -1, -1):
            arrived, emitted = scores[part, t + 1], own[EMITTED + t % 2]
            emit(frames, own_norms, t - 1, label, blank, own)
            for at in range(MARGIN, MARGIN + states, size):
                rest = advanced(later, skips, at, 1, logits)
                store(now, at, size, rest + load(emitted, at, size))
                paths = load(arrived, at, size) + rest - total
                share = quick_exp(paths) if logits.itemsize == 4 else math.exp(paths)
                store(shares, at, size, share * scale)
            of_blank, frame, state = shares[MARGIN], (start + t) * classes, 0
            while state < len(label):
                d_logits.flat[frame + label.flat[state]] -= shares.flat[MARGIN + 2 * state + 1]
                of_blank += shares.flat[MARGIN + 2 * state + 2]
                state += 1
            d_logits.flat[frame + blank] -= of_blank
            later, now = now, later
