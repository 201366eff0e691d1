"""Softmax and logsumexp down the columns of each sequence. `peaks` and `totals` are scratch.

Each pass goes over a group of sequences, so that none waits for the pass before it.
"""

from math import inf

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.sharing import Span
from lodtensor.jit.cpu.simd import fold_add, keep, lanes, load, span, spread, store
from lodtensor.jit.foreign import Native, Number
from lodtensor.jit.kernel import columnwise
from lodtensor.jit.lanes import formula
from lodtensor.jit.sequence.columns import Pair, map_rows, max_rows, sum_rows
from lodtensor.jit.sequence.move import POOLED, RAGGED, group_end, past_single_rows, single_rows
from lodtensor.jit.sequence.pool import pad_empty

COST = 4  # of one element, relative to copying it

# exp(x - peak), but an infinite peak counts as 1, and a column of -inf as zeros.
weight_of = formula(lambda x, peak: x.equals(peak).select(peak > -inf, math.fading_exp(x - peak)))
share_of = formula(lambda weight, total: weight / total.select(total, 1))
unless_peak = formula(lambda weight: (weight < 1).select(weight, 0))
# Here the logarithm of a total near 1 would show the rounding of that total.
is_delicate = formula(lambda peak, total: (abs(peak) < 0.125) * (total < 1.125) * (total > 0))
# Here the rounding of a logsumexp would show in the weights.
is_coarse = formula(lambda out, _: (abs(out) < 16).select(0, 1))


@helper
def weight(x: Number, _: Number, peak: Number, __: Number) -> Number:
    return weight_of(x, peak)


@helper
def weight_beside_peak(x: Number, _: Number, peak: Number, __: Number) -> Number:
    return unless_peak(weight_of(x, peak))


@helper
def share(x: Number, _: Number, peak: Number, total: Number) -> Number:
    return share_of(weight_of(x, peak), total)


@helper
def scaled_weight(x: Number, _: Number, peak: Number, factor: Number) -> Number:
    return weight_of(x, peak) * factor


@helper
def product(d_y: Number, y: Number, _: Number, __: Number) -> Number:
    return y * d_y


@helper
def centred(d_y: Number, y: Number, total: Number, _: Number) -> Number:
    return y * (d_y - total)


@helper
def holds_anywhere(test: Native, own: Pair, first: int, stop: int) -> bool:
    width, count = own[0].shape[1], spread(own[0], 0.0)
    for at in range(first * width, stop * width, lanes(own[0])):
        left = stop * width - at
        count += keep(test(load(own[0], at, left), load(own[1], at, left)), left, 0.0)
    return bool(fold_add(count))


@columnwise("x")
def softmax(seqs: Span, offsets: Array, x: Array, peaks: Array, totals: Array, out: Array) -> None:
    (start, stop), width = span(seqs), x.shape[1]
    first = single_rows(offsets, start, stop)
    for at in range(offsets[start] * width, offsets[first] * width, lanes(x)):
        left = offsets[first] * width - at
        value = load(x, at, left)
        store(out, at, left, weight_of(value, value))
    while first < stop:
        end = group_end(offsets, width, first, stop)
        max_rows(first, end, offsets, x, peaks)
        sum_rows(weight, first, end, offsets, (x, x), (peaks, peaks), totals)
        map_rows(share, first, end, offsets, (x, x), (peaks, totals), out)
        first = end


@columnwise("y")
def softmax_gradient(
    seqs: Span, offsets: Array, d_y: Array, y: Array, totals: Array, d_x: Array
) -> None:
    (start, stop), width = span(seqs), y.shape[1]
    first = single_rows(offsets, start, stop)
    for at in range(offsets[start] * width, offsets[first] * width, lanes(y)):
        left = offsets[first] * width - at
        d_value, value = load(d_y, at, left), load(y, at, left)
        store(d_x, at, left, centred(d_value, value, value * d_value, 0))
    while first < stop:
        end = group_end(offsets, width, first, stop)
        sum_rows(product, first, end, offsets, (d_y, y), (totals, totals), totals)
        map_rows(centred, first, end, offsets, (d_y, y), (totals, totals), d_x)
        first = end


@columnwise("x")
def logsumexp(
    seqs: Span, offsets: Array, x: Array, pad: float, totals: Array, rests: Array, out: Array
) -> None:
    (first, stop), width = past_single_rows(seqs, offsets, x, RAGGED, out, POOLED), x.shape[1]
    while first < stop:
        end = group_end(offsets, width, first, stop)
        max_rows(first, end, offsets, x, out)
        sum_rows(weight, first, end, offsets, (x, x), (out, out), totals)
        has_rests = holds_anywhere(is_delicate, (out, totals), first, end)
        if has_rests:
            sum_rows(weight_beside_peak, first, end, offsets, (x, x), (out, out), rests)
        for at in range(first * width, end * width, lanes(x)):
            left = end * width - at
            peak, total = load(out, at, left), load(totals, at, left)
            excess = math.log(total)
            if has_rests:
                exact = math.log1p(load(rests, at, left))
                excess = math.where(is_delicate(peak, total), exact, excess)
            store(out, at, left, math.where(excess, peak + excess, peak))
        pad_empty(first, end, offsets, pad, out)
        first = end


@columnwise("x")
def logsumexp_gradient(
    seqs: Span, offsets: Array, d_out: Array, out: Array, x: Array, factors: Array, d_x: Array
) -> None:
    """d_out * exp(x - out). Where out is coarse, those weights are made to add up to 1."""
    (first, stop), width = span(seqs), x.shape[1]
    while first < stop:
        end, scales = group_end(offsets, width, first, stop), d_out
        if holds_anywhere(is_coarse, (out, out), first, end):
            sum_rows(weight, first, end, offsets, (x, x), (out, out), factors)
            for at in range(first * width, end * width, lanes(x)):
                left = end * width - at
                total = math.where(is_coarse(load(out, at, left), 0), load(factors, at, left), 1)
                store(factors, at, left, share_of(load(d_out, at, left), total))
            scales = factors
        map_rows(scaled_weight, first, end, offsets, (x, x), (out, scales), d_x)
        first = end
