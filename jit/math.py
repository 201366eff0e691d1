"""Element-wise functions, written once for every device, vector width and precision.

Inside a kernel each takes floats or vectors. Functions that NumPy also has carry NumPy's names.
"""

import functools
import math
from collections.abc import Sequence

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

# pi / 2 in three parts, and the angle up to which they reduce it to full precision.
HALF_PI = {
    32: (1.5707962512969971, 7.5497894158615964e-8, 5.3903029534742384e-15),
    64: (1.5707963267948966, 6.123233995736757e-17, 8.478427660368898e-32),
}
LARGEST_ANGLE = {32: 105615.0, 64: 2.0**31}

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


def fading_exp(x: Lanes) -> Lanes:
    """`exp` where x is known not to be positive, in fewer steps."""
    limit = -(x.info.maxexp + 56) * math.log(2)
    scale, rest = split_exp((x < limit).select(limit, x), 64)
    return scale.fma(rest, scale) * 2.0**-64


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
    above, below = polynomial(square, TANH_NUMERATOR), polynomial(square, TANH_DENOMINATOR)
    return clamp(x * above / below, -1, 1)


def split_log(x: Lanes) -> tuple[Lanes, Lanes]:
    """(mantissa, exponent) of a positive number, with the mantissa within sqrt(2) of 1."""
    info = x.info
    subnormal = x < float(info.tiny)
    mantissa, exponent = subnormal.select(x * 2.0**64, x).frexp()
    large = mantissa > math.sqrt(2)
    exponent = exponent + large - subnormal.select(info.maxexp + 63, info.maxexp - 1)
    return large.select(mantissa * 0.5, mantissa), exponent


def log_or_limit(x: Lanes, finite: Lanes) -> Lanes:
    finite = (x < math.inf).select(finite, x)
    return (x > 0).select(finite, x.equals(0).select(-math.inf, math.nan))


@formula
def log(x: Lanes) -> Lanes:
    info, (mantissa, exponent) = x.info, split_log(x)
    # log(m) = 2 atanh(s), whose series converges fast because |s| < 0.172.
    s = (mantissa - 1) / (mantissa + 1)
    series = polynomial(s * s, [2 / (2 * n + 1) for n in range(5 if info.bits == 32 else 11)])
    high, low = LN2[info.bits]
    return log_or_limit(x, exponent.fma(high, exponent.fma(low, s * series)))


@formula
def log1p(x: Lanes) -> Lanes:
    total = x + 1
    lost = (x - (total - 1)) / total  # what rounding the sum cost, to first order
    return log(total) + lost.equals(lost).select(lost, 0)


@formula
def softplus(x: Lanes) -> Lanes:
    return relu(x) + log1p(exp(-abs(x)))


@functools.cache
def erf_series(bits: int) -> tuple[float, list[float], list[float]]:
    """Where erf reaches 1; erf(x) / x in x**2 up to 1; and from there log(erfc(x)) on [-1, 1]."""
    limit, terms, degree = (4.0, 11, 9) if bits == 32 else (6.0, 19, 26)
    near = [(-1) ** n / (math.factorial(n) * (n + 0.5) * math.sqrt(math.pi)) for n in range(terms)]
    tail = np.vectorize(lambda t: math.log(math.erfc(1 + (t + 1) * (limit - 1) / 2)))
    far = np.polynomial.Chebyshev.interpolate(tail, degree)
    far += np.polynomial.Chebyshev.interpolate(lambda t: tail(t) - far(t), degree)  # its rounding
    return limit, near, list(map(float, far.convert(kind=np.polynomial.Polynomial).coef))


@formula
def erf(x: Lanes) -> Lanes:
    limit, near, far = erf_series(x.info.bits)
    t = (clamp(abs(x), 1, limit) - 1).fma(2 / (limit - 1), -1)
    large = (x.of(1) - exp(polynomial(t, far))).with_sign_of(x)
    return (abs(x) < 1).select(x * polynomial(x * x, near), large)


@formula
def rint(x: Lanes) -> Lanes:
    whole = 2.0**x.info.nmant  # from here on, a float has no fraction
    return (abs(x) < whole).select((abs(x) + whole - whole).with_sign_of(x), x)


@formula
def floor(x: Lanes) -> Lanes:
    nearest = rint(x)
    return nearest - (nearest > x)


ceil = formula(lambda x: -floor(-x))


def is_odd(whole: Lanes) -> Lanes:
    return not_equal(rint(whole * 0.5) * 2, whole)


def has_minus(x: Lanes) -> Lanes:
    """Like x < 0, but true of -0.0."""
    return x.of(1).with_sign_of(x) < 0


def truncated_remainder(a: Lanes, b: Lanes) -> Lanes:
    """C's fmod, which is exact."""
    top, bottom = abs(a), abs(b)
    times = floor(top / bottom)  # one too many if the division rounded up to a whole number
    times = times - ((-times).exact_fma(bottom, top) < 0)
    rest = (-times).exact_fma(bottom, top).with_sign_of(a)
    is_ordinary = (times < 2.0**a.info.nmant) * (bottom < math.inf)
    return logical_not(is_ordinary).rarely(lambda: a.library("fmod", b), rest)


@formula
def remainder(a: Lanes, b: Lanes) -> Lanes:
    rest = truncated_remainder(a, b)
    return rest.select((rest < 0).equals(b < 0).select(rest, rest + b), rest.with_sign_of(b))


@formula
def floor_divide(a: Lanes, b: Lanes) -> Lanes:
    rest = truncated_remainder(a, b)
    times = rint((a - rest) / b) - rest.select(not_equal(rest < 0, b < 0), 0)
    return b.select(times.with_sign_of(a / b), a / b)


def by_pairs(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """A polynomial of odd degree, in a chain of half the length."""
    square = x * x
    return polynomial(square, coefficients[1::2]).fma(x, polynomial(square, coefficients[::2]))


def narrow_power(a: Lanes, b: Lanes) -> Lanes:
    """Of float32, in float64 and base 2, with just the terms that keep whole results exact."""
    mantissa, exponent = split_log(a)
    mantissa, exponent = mantissa.converted(64), log_or_limit(a, exponent).converted(64)
    s = (mantissa - 1) / (mantissa + 1)
    series = by_pairs(s * s, [2 / math.log(2) / (2 * n + 1) for n in range(6)])
    t = clamp(series.fma(s, exponent) * b.converted(64), -200, 200)
    rounder = 1.5 * 2.0**52 + 1023
    rounded = t + rounder
    rest = by_pairs(
        t - (rounded - rounder), [math.log(2) ** n / math.factorial(n) for n in range(10)]
    )
    return (rest * rounded.low_bits_to_exponent()).converted(32)


@formula
def power(a: Lanes, b: Lanes) -> Lanes:
    if a.info.bits == 64:  # the logarithm needs more precision than the result
        return a.library("pow", b)
    size = narrow_power(abs(a), b)
    size = (b.equals(0) + (abs(a).equals(1) * b.equals(b)) + a.equals(1)).select(1, size)
    is_whole = rint(b).equals(b)
    signed = (is_whole * is_odd(b)).select(size.with_sign_of(a), size)
    return ((a < 0) * (a > -math.inf) * logical_not(is_whole)).select(math.nan, signed)


def quarter_turns(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """(n, sin(r), cos(r)) with x == n * pi / 2 + r and |r| <= pi / 4."""
    n, r = rint(x * (2 / math.pi)), x
    for part in HALF_PI[x.info.bits]:
        r = n.exact_fma(-part, r)
    terms, square = range(1, 5 if x.info.bits == 32 else 9), r * r
    odd = polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    even = polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in (0, *terms, terms.stop)])
    return n, x.select(odd.fma(square * r, r), x), even


def sine_of_turns(n: Lanes, sine: Lanes, cosine: Lanes) -> Lanes:
    quadrant = floor(n * 0.25).fma(-4, n)
    size = (quadrant.equals(1) + quadrant.equals(3)).select(cosine, sine)
    return (quadrant > 1).select(-size, size)


def unless_huge(name: str, x: Lanes, result: Lanes) -> Lanes:
    return (abs(x) > LARGEST_ANGLE[x.info.bits]).rarely(lambda: x.library(name), result)


@formula
def sin(x: Lanes) -> Lanes:
    return unless_huge("sin", x, sine_of_turns(*quarter_turns(x)))


@formula
def cos(x: Lanes) -> Lanes:
    n, sine, cosine = quarter_turns(x)
    return unless_huge("cos", x, sine_of_turns(n + 1, sine, cosine))


@formula
def tan(x: Lanes) -> Lanes:
    n, sine, cosine = quarter_turns(x)
    odd = is_odd(n)
    return unless_huge("tan", x, odd.select(-cosine, sine) / odd.select(sine, cosine))


@formula
def arctan2(y: Lanes, x: Lanes) -> Lanes:
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    t = low.equals(high).select(low > 0, low / high)  # also for two zeros or two infinities
    is_large = t > math.tan(math.pi / 8)
    t = is_large.select((t - 1) / (t + 1), t)
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 10 if x.info.bits == 32 else 21)]
    angle = polynomial(t * t, series).fma(t * t * t, t) + is_large.select(math.pi / 4, 0)
    angle = (abs(y) > abs(x)).select(x.of(math.pi / 2) - angle, angle)
    return has_minus(x).select(x.of(math.pi) - angle, angle).with_sign_of(y)
