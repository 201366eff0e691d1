"""The series of `tests.recurrences` as one would write them by hand for numba."""

import numpy as np
from numba import njit, prange


def over_sequences(one, is_parallel):
    one = njit(one, error_model="numpy")

    @njit(parallel=is_parallel)
    def run(x, offsets, *weights):
        y = np.empty(len(x))
        for seq in prange(len(offsets) - 1):
            start, stop = offsets[seq], offsets[seq + 1]
            one(x[start:stop], y[start:stop], weights)
        return y

    return run


@njit(inline="always")
def multiply(a, b, out):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            total = 0.0
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j]
            out[i, j] = total


def kalman(x, y, weights):
    f, h, q, r = weights[0], weights[1], np.exp(weights[2]), np.exp(weights[3])
    mean, moved, cov, half = np.zeros((4, 1)), np.empty((4, 1)), np.eye(4), np.empty((4, 4))
    seen, cross, s, gain = np.empty((2, 1)), np.empty((4, 2)), np.empty((2, 2)), np.empty((4, 2))
    for t in range(len(x)):
        multiply(f, mean, moved), multiply(f, cov, half), multiply(half, f.T, cov)
        for i in range(4):
            cov[i, i] += q[i]
        multiply(h, moved, seen), multiply(cov, h.T, cross), multiply(h, cross, s)
        a, b, c, d = s[0, 0] + r[0], s[0, 1], s[1, 0], s[1, 1] + r[1]
        det, u, v = a * d - b * c, x[t, 0] - seen[0, 0], x[t, 1] - seen[1, 0]
        s[0, 0], s[0, 1], s[1, 0], s[1, 1] = d / det, -b / det, -c / det, a / det
        y[t] = u * (s[0, 0] * u + s[0, 1] * v) + v * (s[1, 0] * u + s[1, 1] * v) + np.log(det)
        multiply(cross, s, gain), multiply(gain, cross.T, half)
        for i in range(4):
            mean[i, 0] = moved[i, 0] + gain[i, 0] * u + gain[i, 1] * v
            for j in range(4):
                cov[i, j] -= half[i, j]


def hmm(x, y, weights):
    moves, means = weights
    alpha, new = np.zeros(len(means)), np.empty(len(means))
    for t in range(len(x)):
        for j in range(len(means)):
            peak, total = -np.inf, 0.0
            for i in range(len(means)):
                peak = max(peak, alpha[i] + moves[i, j])
            for i in range(len(means)):
                total += np.exp(alpha[i] + moves[i, j] - peak)
            new[j] = peak + np.log(total) - 0.5 * (x[t] - means[j]) ** 2
        alpha, new, y[t] = new, alpha, new[0]


def garch(x, y, weights):
    (a, b, c), variance = weights[0], 1.0
    for t in range(len(x)):
        y[t] = np.log(variance) + x[t] * x[t] / variance
        variance = a + b * x[t] * x[t] + c * variance


def holt_winters(x, y, weights):
    (a, b, c), level, trend, seasons, at = weights[0], 0.0, 0.0, np.zeros(12), 0
    for t in range(len(x)):
        season = seasons[at]
        y[t] = x[t] - level - trend - season
        new = a * (x[t] - season) + (1 - a) * (level + trend)
        level, trend = new, b * (new - level) + (1 - b) * trend
        seasons[at], at = c * (x[t] - new) + (1 - c) * season, at + 1 if at < 11 else 0


def iir(x, y, weights):
    (b0, b1, b2, a1, a2), first, second = weights[0], 0.0, 0.0
    for t in range(len(x)):
        y[t] = out = b0 * x[t] + first
        first, second = b1 * x[t] - a1 * out + second, b2 * x[t] - a2 * out


def returns(x, y, weights):
    discount, total = weights[0][0], 0.0
    for t in range(len(x)):
        y[t] = total = x[t] + discount * total
