"""`Size` against Python's integers."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lodtensor as lt
from lodtensor.jit import sizes

M, N = sizes.symbol("m"), sizes.symbol("n")
POINTS = [{"m": m, "n": n} for m in (0, 1, 2, 7) for n in (0, 1, 3, 7, 20)]
# Each function on sizes, and on integers.
FUNCTIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul)),
    (sizes.FUNCTIONS["//"], operator.floordiv),
    (sizes.least, min),
    (sizes.most, max),
]
expressions = st.recursive(
    st.sampled_from(["m", "n"]) | st.integers(-3, 4),
    lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=7,
)


def value_of(expression, point=None):
    if isinstance(expression, tuple):
        functions, a, b = expression
        return functions[point is not None](value_of(a, point), value_of(b, point))
    return (point or {"m": M, "n": N}).get(expression, expression)


@settings(max_examples=300)
@given(expressions)
def test_arithmetic(expression):
    size = value_of(expression)
    for point in POINTS:
        try:
            expected = value_of(expression, point)
        except ZeroDivisionError:
            continue
        assert sizes.evaluate(size, point) == eval(sizes.text(size), dict(point)) == expected
        assert expected >= 0 or not sizes.never_negative(size)


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_slices(step):
    for start, stop in itertools.product([None, 0, 2, -1, -4, M, M - 2, 2**63, -(2**63)], repeat=2):
        first, length = sizes.slice_of(N, start, stop, step)
        for point in POINTS:
            a, b = (None if each is None else sizes.evaluate(each, point) for each in (start, stop))
            expected = range(point["n"])[a:b:step]
            assert sizes.evaluate(length, point) == len(expected)
            assert not expected or sizes.evaluate(first, point) == expected[0]


def test_equal_lengths_are_spelt_alike():
    def length(size, start, stop):
        return sizes.slice_of(size, start, stop, 1)[1]

    assert sizes.text(length(N, 1, None)) == sizes.text(length(N, None, -1))
    assert sizes.text(length(length(N, 1, None), None, -1)) == sizes.text(length(N, 2, None))
    assert sizes.text(length(N, None, N // 2) + length(N, N // 2, None)) == "n"


NUMBERS = {
    "root": lambda n: math.sqrt(n),
    "fraction": lambda n: n / 2 + 2.0**n + np.float32(2) * n,
    "signs": lambda n: +n + abs(2 - n) + ~n,
    "division": lambda n: divmod(n, 2)[1] + 7 // n + 7 % n + math.ceil(n) + math.trunc(n),
    "bits": lambda n: (n | 1) + (n ^ 1) + (n & 6) + (1 << n) + (64 >> n) + n.bit_length(),
    "comparisons": lambda n: (n == 3.0) + 2 * (n < 3.5) + 4 * (n in (1, 12)) + 8 * (n <= 4),
    "key": lambda n: {3: 1}.get(n, 2) + len(f"{n}") + len(str(n)),
    "array": lambda n: n * np.ones(2, np.int32),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_size_is_a_number_to_a_compiled_function(name):
    def scaled(x):
        return lt.sum(x, 0).astype(np.int32) * NUMBERS[name](x.shape[0])

    fast = lt.compile(scaled)
    for rows in (3, 12, 1, 3):
        found, expected = fast(np.ones((rows, 2))), scaled(np.ones((rows, 2)))
        assert (found.dtype, found.data.tolist()) == (expected.dtype, expected.data.tolist())


def test_dividing_by_an_empty_size_raises():
    fast = lt.compile(lambda x: x * (6 // x.shape[0]))
    assert fast(np.ones(2)).data.tolist() == [3, 3]
    with pytest.raises(ZeroDivisionError):
        fast(np.ones(0))
