"""The linear-chain CRF. Scores are float64 whatever the emissions are, so long sums stay exact.

A step of the forward algorithm is a product with exp(transitions), scaled so that nothing
overflows. A tag whose sum underflows there is redone in log space, so no magnitude is too large.

Rows of scores have a `span` of whole vectors. `moves` is the (K + 2, span) transitions, with -inf
in the padding; `ceilings[to]` is the largest of a column; `factors` is exp(moves - ceilings).
"""

import sys
from math import inf

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import fold_add, fold_maximum, lanes, load, spread, store
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel, columnwise
from lodtensor.jit.lanes import formula

START, END, FROM = range(3)  # the rows of `moves`
WEIGHTS, SUMS, MARGINALS, RATIOS = range(4)  # the rows of a part's scratch
SCRATCH_ROWS = 4
LOWEST = -sys.float_info.max
TINY = 1e-200  # a sum above this has lost nothing that matters to underflow

fma = formula(lambda a, b, c: a.fma(b, c))
larger = formula(lambda a, b: (a > b).select(a, b))


@Kernel
def widen(row: int, transitions: Array, moves: Array) -> None:
    for to in range(moves.shape[1]):
        moves[row, to] = transitions[row, to] if to < transitions.shape[1] else -inf


@columnwise("factors")
def exponentiate(_: int, moves: Array, ceilings: Array, factors: Array) -> None:
    (tags, span), size = factors.shape, lanes(factors)
    for to in range(0, span, size):
        ceiling = spread(moves, LOWEST)
        for tag in range(tags):
            ceiling = math.maximum(ceiling, load(moves, (FROM + tag) * span + to, size))
        store(ceilings, to, size, ceiling)
        for tag in range(tags):
            move = load(moves, (FROM + tag) * span + to, size)
            store(factors, tag * span + to, size, math.exp(move - ceiling))


@helper
def weigh(scores: Array, weights: Array) -> Number:
    """weights = exp(scores - peak). Returns the peak."""
    size = lanes(scores)
    peaks = spread(scores, -inf)
    for tag in range(0, len(scores), size):
        peaks = math.maximum(peaks, load(scores, tag, size))
    peak = fold_maximum(peaks)
    for tag in range(0, len(scores), size):
        store(weights, tag, size, math.exp(load(scores, tag, size) - peak))
    return peak


@helper
def mix(weights: Array, factors: Array, sums: Array) -> None:
    """sums = weights @ factors."""
    (tags, span), size = factors.shape, lanes(factors)
    strips = span - span % (4 * size)
    for to in range(0, strips, 4 * size):
        a = b = c = d = spread(factors, 0.0)
        for tag in range(tags):
            at, weight = tag * span + to, weights.flat[tag]
            a = fma(load(factors, at, size), weight, a)
            b = fma(load(factors, at + size, size), weight, b)
            c = fma(load(factors, at + 2 * size, size), weight, c)
            d = fma(load(factors, at + 3 * size, size), weight, d)
        store(sums, to, size, a)
        store(sums, to + size, size, b)
        store(sums, to + 2 * size, size, c)
        store(sums, to + 3 * size, size, d)
    for to in range(strips, span, size):
        even = odd = spread(factors, 0.0)
        for tag in range(0, tags - 1, 2):
            even += load(factors, tag * span + to, size) * weights.flat[tag]
            odd += load(factors, (tag + 1) * span + to, size) * weights.flat[tag + 1]
        if tags % 2:
            even += load(factors, (tags - 1) * span + to, size) * weights.flat[tags - 1]
        store(sums, to, size, even + odd)


@helper
def arrival(scores: Array, moves: Array, to: int) -> tuple[float, float]:
    """The logsumexp of all ways into a tag, as the peak and the log of the rest."""
    peak, total = -inf, 0.0
    for tag in range(len(moves) - FROM):
        peak = max(peak, scores[tag] + moves[FROM + tag, to])
    for tag in range(len(moves) - FROM):
        score = scores[tag] + moves[FROM + tag, to]
        if score > -inf:
            total += math.exp(score - peak)
    return peak, math.log(total)


@helper
def forward(
    emissions: Array,
    labels: Array,
    moves: Array,
    ceilings: Array,
    factors: Array,
    scores: Array,
    scratch: Array,
) -> Number:
    """One sequence's loss, leaving the weights of the last tags in the scratch.

    `scores[t % len(scores)]` gets the logsumexp of all paths to each tag of step t, less the
    score of the labelled path, so that no large terms are left to cancel at the end.
    """
    (tags, span), size = factors.shape, lanes(factors)
    weights, sums = scratch[WEIGHTS], scratch[SUMS]
    for t in range(len(labels)):
        now, before, label = scores[t % len(scores)], scores[(t - 1) % len(scores)], labels[t]
        move = moves[FROM + labels[t - 1] if t else START, label]
        emission = scores.dtype.type(emissions[t, label])
        if move == -inf or emission == -inf:
            return inf
        if t == 0:
            for to in range(span):
                now[to] = moves[START, to] - move
        else:
            peak = weigh(before, weights)
            mix(weights, factors, sums)
            for to in range(0, span, size):
                logs = math.log(load(sums, to, size))
                store(now, to, size, (load(ceilings, to, size) - move + peak) + logs)
            for to in range(tags):
                if sums[to] < TINY:
                    high, rest = arrival(before, moves, to)
                    now[to] = (high - move) + rest
        for to in range(tags):
            now[to] += emissions[t, to] - emission
    last, move = scores[(len(labels) - 1) % len(scores)], moves[END, labels[-1]]
    if move == -inf:
        return inf
    for to in range(span):
        sums[to] = last[to] + (moves[END, to] - move)
    peak, total = weigh(sums, weights), 0.0
    for to in range(tags):
        total += weights[to]
    for to in range(span):
        weights[to] /= total
    return peak + math.log(total)


@helper
def step_back(scores: Array, moves: Array, factors: Array, scratch: Array, d_moves: Array) -> None:
    """Turn the next step's marginals into this one's, and count the moves between the two."""
    (tags, span), size = factors.shape, lanes(factors)
    weights, sums = scratch[WEIGHTS], scratch[SUMS]
    marginals, ratios = scratch[MARGINALS], scratch[RATIOS]
    weigh(scores, weights)
    mix(weights, factors, sums)
    for to in range(span):
        ratios[to] = 0.0 if sums[to] < TINY else marginals[to] / sums[to]
    for tag in range(tags):
        total, weight = spread(factors, 0.0), weights[tag]
        for to in range(0, span, size):
            pairs = load(factors, tag * span + to, size) * load(ratios, to, size)
            at = (FROM + tag) * span + to
            store(d_moves, at, size, fma(pairs, weight, load(d_moves, at, size)))
            total += pairs
        weights[tag] = fold_add(total) * weight
    for to in range(tags):
        if sums[to] < TINY and marginals[to] != 0:
            high, rest = arrival(scores, moves, to)
            for tag in range(tags):
                pair = marginals[to] * math.exp(scores[tag] + moves[FROM + tag, to] - high - rest)
                d_moves[FROM + tag, to] += pair
                weights[tag] += pair
    for tag in range(tags):
        marginals[tag] = weights[tag]


@Kernel
def loss(
    part: int,
    offsets: Array,
    emissions: Array,
    labels: Array,
    moves: Array,
    ceilings: Array,
    factors: Array,
    scores: Array,
    scratch: Array,
    out: Array,
) -> None:
    for seq in range(part, len(out), len(scratch)):
        rows = slice(offsets[seq], offsets[seq + 1])
        out[seq] = 0
        if rows.start < rows.stop:
            out[seq] = forward(
                emissions[rows], labels[rows], moves, ceilings, factors, scores[part], scratch[part]
            )


@Kernel
def loss_gradient(
    part: int,
    offsets: Array,
    emissions: Array,
    labels: Array,
    moves: Array,
    ceilings: Array,
    factors: Array,
    scores: Array,
    scratch: Array,
    d_loss: Array,
    d_emissions: Array,
    d_moves: Array,
) -> None:
    """Expected counts less the labels' counts, into gradients that start as zeros."""
    tags, own, counts = len(factors), scratch[part], d_moves[part]
    marginals = own[MARGINALS]
    for seq in range(part, len(d_loss), len(scratch)):
        start, stop, scale = offsets[seq], offsets[seq + 1], d_loss[seq]
        rows = slice(start, stop)
        if start == stop:
            continue
        if (
            forward(emissions[rows], labels[rows], moves, ceilings, factors, scores[part], own)
            == inf
        ):
            continue
        for tag in range(len(marginals)):
            marginals[tag] = own[WEIGHTS, tag] * scale
            counts[END, tag] += marginals[tag]
        counts[END, labels[stop - 1]] -= scale
        for row in range(stop - 1, start - 1, -1):
            for tag in range(tags):
                d_emissions[row, tag] = marginals[tag]
            d_emissions[row, labels[row]] = marginals[labels[row]] - scale
            counts[FROM + labels[row - 1] if row > start else START, labels[row]] -= scale
            if row > start:
                step_back(scores[part, row - start - 1], moves, factors, own, counts)
        for tag in range(tags):
            counts[START, tag] += marginals[tag]


@helper
def best_tag(scores: Array, moves: Array, at: int, stride: int) -> int:
    """The lowest tag with the largest scores[tag] + moves.flat[at + tag * stride]."""
    best, peak = 0, -inf
    for tag in range(len(moves) - FROM):
        score = scores.flat[tag] + moves.flat[at + tag * stride]
        if score > peak:
            best, peak = tag, score
    return best


@Kernel
def decode(
    part: int, offsets: Array, emissions: Array, moves: Array, scores: Array, out: Array
) -> None:
    """Viterbi with no back-pointers: only the one on the best path is worked out, going back."""
    tags, span, size, own = emissions.shape[1], moves.shape[1], lanes(moves), scores[part]
    for seq in range(part, len(offsets) - 1, len(scores)):
        start, length = offsets[seq], offsets[seq + 1] - offsets[seq]
        for t in range(length):
            for to in range(0, span, size):
                best = spread(moves, -inf) if t else load(moves, START * span + to, size)
                for tag in range(tags if t else 0):
                    move = load(moves, (FROM + tag) * span + to, size)
                    best = larger(move + own.flat[(t - 1) * span + tag], best)
                store(own, t * span + to, size, best)
            for to in range(tags):
                own[t, to] += emissions[start + t, to]
        at, stride = END * span, 1
        for t in range(length - 1, -1, -1):
            out[start + t] = best_tag(own[t], moves, at, stride)
            at, stride = FROM * span + out[start + t], span
