"""Element-wise functions, written once for every device, vector width and precision.

Inside a kernel each takes floats or vectors. Functions that NumPy also has carry NumPy's names.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lodtensor.jit.lanes import Lanes, formula

# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
LN2 = {32: (0.693359375, -2.12194440e-4), 64: (6.93147180369123816490e-1, 1.9082149292705877e-10)}

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2: a least-squares fit, and the Taylor series.
EXP_SERIES = {
    32: [0.5, 0.166665438, 0.0416663675, 0.00836649969, 0.00139402241],
    64: [1 / math.factorial(n) for n in range(2, 14)],
}

# tanh(x) / x on [-9, 9] as a ratio of polynomials in x**2, within 2e-8.
TANH_NUMERATOR = [1.0, 0.133839805, 3.49899632e-3, 2.06612668e-5, 1.34198281e-8]
TANH_DENOMINATOR = [1.0, 0.46717302, 2.58902073e-2, 3.29103878e-4, 7.80473183e-7]

add = formula(lambda a, b: a + b)
subtract = formula(lambda a, b: a - b)
gap = formula(lambda a, b: a.equals(b).select(0, a - b))  # 0 for equal infinities too
multiply = formula(lambda a, b: a * b)
divide = formula(lambda a, b: a / b)
negative = formula(lambda x: -x)
absolute = formula(lambda x: abs(x))
sqrt = formula(lambda x: x.sqrt())
sign = formula(lambda x: (x > 0).select(1, (x < 0).select(-1, x)))
less = formula(lambda a, b: a < b)
less_equal = formula(lambda a, b: a <= b)
equal = formula(lambda a, b: a.equals(b))
not_equal = formula(lambda a, b: a.equals(b).select(0, 1))
logical_not = formula(lambda x: x.select(0, 1))
logical_and = formula(lambda a, b: a.select(b.select(1, 0), 0))
logical_or = formula(lambda a, b: a.select(1, b.select(1, 0)))
where = formula(lambda condition, a, b: condition.select(a, b))
# A NaN on either side comes through, as in NumPy.
maximum = formula(lambda a, b: b.equals(b).select((a < b).select(b, a), b))
minimum = formula(lambda a, b: b.equals(b).select((a > b).select(b, a), b))
relu = formula(lambda x: (x < 0).select(0, x))


def clamp(x: Lanes, low: float, high: float) -> Lanes:
    """Limit x, keeping NaN."""
    x = (x > high).select(high, x)
    return (x < low).select(low, x)


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.of(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def split_exp(x: Lanes, shift: Lanes | float = 0) -> tuple[Lanes, Lanes]:
    """(scale, rest) with exp(x) * 2**shift == scale * (1 + rest), where scale is a power of two."""
    info = x.info
    # Adding this rounds to a whole number and leaves it, with the exponent's bias, in the low bits.
    rounder = 1.5 * 2.0**info.nmant + (info.maxexp - 1)
    rounded = x.fma(1 / math.log(2), rounder)
    n = rounded - rounder
    high, low = LN2[info.bits]
    r = n.fma(-low, n.fma(-high, x))
    rest = polynomial(r, EXP_SERIES[info.bits]).fma(r * r, r)
    return (rounded + shift if shift else rounded).low_bits_to_exponent(), rest


@formula
def exp(x: Lanes) -> Lanes:
    # Scaling in two steps lets results overflow to infinity and fade to zero as they should.
    limit = (x.info.maxexp + 56) * math.log(2)
    negative = x < 0
    scale, rest = split_exp(clamp(x, -limit, limit), negative.select(64, -64))
    return scale.fma(rest, scale) * negative.select(2.0**-64, 2.0**64)


@formula
def expm1(x: Lanes) -> Lanes:
    scale, rest = split_exp(clamp(x, -80, 80))
    return (x > 80).select(exp(x), scale.fma(rest, scale - 1))


@formula
def sigmoid(x: Lanes) -> Lanes:
    # At the upper limit the scale is infinite, which gives an exact zero.
    scale, rest = split_exp(clamp(-x, -80, x.info.maxexp * math.log(2)))
    return x.of(1) / scale.fma(rest + 1, 1)


@formula
def tanh(x: Lanes) -> Lanes:
    if x.info.bits == 64:
        scale, rest = split_exp(clamp(abs(x) * 2, 0, 80))
        grown = scale.fma(rest, scale - 1)
        return (grown / (grown + 2)).with_sign_of(x)
    x = clamp(x, -9, 9)
    square = x * x
    return clamp(
        x * polynomial(square, TANH_NUMERATOR) / polynomial(square, TANH_DENOMINATOR), -1, 1
    )


@formula
def log(x: Lanes) -> Lanes:
    info = x.info
    subnormal = x < float(info.tiny)
    mantissa, exponent = subnormal.select(x * 2.0**64, x).frexp()
    large = mantissa > math.sqrt(2)
    mantissa = large.select(mantissa * 0.5, mantissa)
    exponent = exponent + large - subnormal.select(info.maxexp + 63, info.maxexp - 1)
    # log(m) = 2 atanh(s), whose series converges fast because |s| < 0.172.
    s = (mantissa - 1) / (mantissa + 1)
    series = polynomial(s * s, [2 / (2 * n + 1) for n in range(5 if info.bits == 32 else 11)])
    high, low = LN2[info.bits]
    finite = (x < math.inf).select(exponent.fma(high, exponent.fma(low, s * series)), x)
    return (x > 0).select(finite, x.equals(0).select(-math.inf, math.nan))


@formula
def log1p(x: Lanes) -> Lanes:
    total = x + 1
    lost = (x - (total - 1)) / total  # what rounding the sum cost, to first order
    return log(total) + lost.equals(lost).select(lost, 0)


@formula
def softplus(x: Lanes) -> Lanes:
    return relu(x) + log1p(exp(-abs(x)))


@functools.cache
def erf_series(bits: int) -> tuple[float, list[float], list[Any]]:
    """Where erf reaches 1; erf(x) / x in x**2 up to 1; and from there log(erfc(x)) on [-1, 1]."""
    limit, terms, degree = (4.0, 11, 9) if bits == 32 else (6.0, 19, 26)
    near = [(-1) ** n / (math.factorial(n) * (n + 0.5) * math.sqrt(math.pi)) for n in range(terms)]
    tail = np.vectorize(lambda t: math.log(math.erfc(1 + (t + 1) * (limit - 1) / 2)))
    far = np.polynomial.Chebyshev.interpolate(tail, degree)
    far += np.polynomial.Chebyshev.interpolate(lambda t: tail(t) - far(t), degree)  # its rounding
    return limit, near, far.convert(kind=np.polynomial.Polynomial).coef.tolist()


@formula
def erf(x: Lanes) -> Lanes:
    limit, near, far = erf_series(x.info.bits)
    t = (clamp(abs(x), 1, limit) - 1).fma(2 / (limit - 1), -1)
    large = (x.of(1) - exp(polynomial(t, far))).with_sign_of(x)
    return (abs(x) < 1).select(x * polynomial(x * x, near), large)
