"""Softmax and logsumexp down the columns of each sequence. `peaks` and `totals` are scratch."""

from math import inf

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import fold_add, lanes, load, spread, store
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import columnwise
from lodtensor.jit.lanes import formula
from lodtensor.jit.sequence.columns import map_rows, max_rows, sum_rows
from lodtensor.jit.sequence.pool import fill_row

COST = 4  # of one element, relative to copying it

# exp(x - peak), but an infinite peak counts as 1, and a column of -inf as zeros.
weight = formula(lambda x, _, peak: x.equals(peak).select(peak > -inf, math.exp(x - peak)))
share = formula(lambda weight, _, total: weight / (total < 1).select(1, total))
# Here the logarithm of a total near 1 would show the rounding of that total.
is_delicate = formula(lambda peak, total: (abs(peak) < 0.125) * (total < 1.125) * (total > 0))
unless_peak = formula(lambda weight: (weight < 1).select(weight, 0))
product = formula(lambda y, d_y, _: y * d_y)
centred = formula(lambda y, d_y, total: y * (d_y - total))


@helper
def weigh(seq: int, offsets: Array, x: Array, peaks: Array, totals: Array, out: Array) -> None:
    width, length = x.shape[1], offsets[seq + 1] - offsets[seq]
    max_rows(x, offsets[seq] * width, length, width, peaks, seq * width)
    map_rows(weight, seq, offsets, x, x, peaks, out)
    sum_rows(out, offsets[seq] * width, length, width, totals, seq * width)


@columnwise("x")
def softmax(seq: int, offsets: Array, x: Array, totals: Array, out: Array) -> None:
    if x.shape[1] == 1 and offsets[seq + 1] - offsets[seq] == 1:
        value = x.flat[offsets[seq]]
        out.flat[offsets[seq]] = value > -inf if value == value else value
        return
    weigh(seq, offsets, x, totals, totals, out)
    map_rows(share, seq, offsets, out, out, totals, out)


@helper
def sum_beside_peak(weights: Array, start: int, stop: int, col: int) -> Number:
    width, total = weights.shape[1], spread(weights, 0.0)
    for row in range(start, stop):
        total = math.add(total, unless_peak(load(weights, row * width + col, width - col)))
    return total


@columnwise("x")
def logsumexp(
    seq: int, offsets: Array, x: Array, pad: float, totals: Array, weights: Array, out: Array
) -> None:
    width, length = x.shape[1], offsets[seq + 1] - offsets[seq]
    if length == 0:
        fill_row(out, seq, pad)
    elif width == 1 and length == 1:
        out.flat[seq] = x.flat[offsets[seq]]
    else:
        weigh(seq, offsets, x, out, totals, weights)
        for col in range(0, width, lanes(x)):
            at, left = seq * width + col, width - col
            peak, total = load(out, at, left), load(totals, at, left)
            excess, delicate = math.log(total), is_delicate(peak, total)
            if fold_add(delicate):
                rest = sum_beside_peak(weights, offsets[seq], offsets[seq + 1], col)
                excess = math.where(delicate, math.log1p(rest), excess)
            store(out, at, left, peak + excess)


@columnwise("y")
def softmax_gradient(
    seq: int, offsets: Array, d_y: Array, y: Array, totals: Array, d_x: Array
) -> None:
    width, start, length = y.shape[1], offsets[seq], offsets[seq + 1] - offsets[seq]
    if width == 1 and length == 1:
        d_x.flat[start] = centred(y.flat[start], d_y.flat[start], y.flat[start] * d_y.flat[start])
        return
    map_rows(product, seq, offsets, y, d_y, totals, d_x)
    sum_rows(d_x, start * width, length, width, totals, seq * width)
    map_rows(centred, seq, offsets, y, d_y, totals, d_x)
