"""Connectionist temporal classification, in log space and in float64 whatever the logits are.

A label of L ids has 2L + 1 states: its ids, with blanks around and between them. A row of scores
holds state s at MARGIN + s, with -inf on both sides, so that a step reads its neighbours freely.
"""

from math import inf

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import fold_add, fold_maximum, keep, lanes, load, spread, store
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.lanes import Lanes, formula
from lodtensor.jit.sequence.columns import fold_numbers

MARGIN = 2
SKIPS, LATER, NOW, SHARES = range(4)  # the rows of a part's scratch
SCRATCH_ROWS = 4
PEAK, LOG_TOTAL = range(2)  # what normalises a frame's logits


@formula
def log_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    high, low = (a > b).select(a, b), (a > b).select(b, a)
    peak, middle = (c > high).select(c, high), (c > high).select(high, c)
    shift = peak.equals(-inf).select(0, peak)
    return peak + math.log(math.exp(low - shift) + math.exp(middle - shift) + 1)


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
def clear(scores: Array, start: int, stop: int) -> None:
    for at in range(start, stop):
        scores.flat[at] = -inf


@helper
def advance(before: Array, skips: Array, states: int, step: int, now: Array) -> None:
    """Stay, move on, or skip a blank. `step` is -1 to look at earlier states, 1 at later ones."""
    size = lanes(before)
    for at in range(MARGIN, MARGIN + states, size):
        skip = load(before, at + 2 * step, size) + load(skips, at + 1 + step, size)
        store(now, at, size, log_add(load(before, at, size), load(before, at + step, size), skip))
    clear(now, 0, MARGIN)
    clear(now, MARGIN + states, MARGIN + states + MARGIN + size)


@helper
def emit(logits: Array, norm: Array, label: Array, blank: int, scores: Array) -> None:
    """Add to each state the log-probability of its class."""
    peak, log_total = norm[PEAK], norm[LOG_TOTAL]
    of_blank = (logits[blank] - peak) - log_total
    scores.flat[MARGIN] += of_blank
    for at in range(len(label)):
        scores.flat[MARGIN + 2 * at + 1] += (logits.flat[label[at]] - peak) - log_total
        scores.flat[MARGIN + 2 * at + 2] += of_blank


@helper
def forward(
    logits: Array, label: Array, blank: int, norms: Array, scores: Array, skips: Array
) -> Number:
    """The label's log-probability. `scores[t % len(scores)]` gets the states after t frames."""
    states = 2 * len(label) + 1
    reach = states + 2 * MARGIN + lanes(skips)
    clear(skips, 0, reach)
    for at in range(1, len(label)):
        if label[at] != label[at - 1]:
            skips[MARGIN + 2 * at + 1] = 0
    now = scores[0]
    clear(now, 0, reach)
    now[MARGIN] = 0
    for t in range(len(logits)):  # on their own, frames overlap in the pipeline
        normalise(logits[t], norms[t])
    for t in range(len(logits)):
        before, now = now, scores[(t + 1) % len(scores)]
        advance(before, skips, states, -1, now)
        emit(logits[t], norms[t], label, blank, now)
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
        label, skips = labels[label_offsets[seq] : label_offsets[seq + 1]], scratch[part, SKIPS]
        out[seq] = 0 - forward(logits[rows], label, blank, norms[rows], scores[part], skips)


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
    skips, shares = scratch[part, SKIPS], scratch[part, SHARES]
    for seq in range(part, len(d_loss), len(scratch)):
        start, stop, scale = offsets[seq], offsets[seq + 1], d_loss[seq]
        label = labels[label_offsets[seq] : label_offsets[seq + 1]]
        total = forward(logits[start:stop], label, blank, norms[start:stop], scores[part], skips)
        if total == -inf:
            for at in range(start * classes, stop * classes):
                d_logits.flat[at] = 0
            continue
        states, later, now = 2 * len(label) + 1, scratch[part, LATER], scratch[part, NOW]
        clear(later, 0, states + 2 * MARGIN + size)
        later[MARGIN + states - 1] = 0
        for row in range(stop - 1, start - 1, -1):
            advance(later, skips, states, 1, now)
            arrived = scores[part, row - start + 1]
            for at in range(MARGIN, MARGIN + states, size):
                paths = load(arrived, at, size) + load(now, at, size)
                store(shares, at, size, math.exp(paths - total) * scale)
            peak, factor = real(norms[row, PEAK]), real(math.exp(-norms[row, LOG_TOTAL]) * scale)
            for col in range(0, classes, lanes(logits)):
                at, left = row * classes + col, classes - col
                store(d_logits, at, left, math.exp(load(logits, at, left) - peak) * factor)
            of_blank = shares[MARGIN]
            for at in range(len(label)):
                d_logits[row, label[at]] -= shares[MARGIN + 2 * at + 1]
                of_blank += shares[MARGIN + 2 * at + 2]
            d_logits[row, blank] -= of_blank
            emit(logits[row], norms[row], label, blank, now)
            later, now = now, later
