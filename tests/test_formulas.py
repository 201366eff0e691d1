"""Trigonometry, rounding, powers and division are as accurate as NumPy's, edge cases included."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodtensor as lt

EDGES = [
    0.0,
    1.0,
    0.5,
    1.5,
    2.5,
    2.0,
    3.0,
    0.1,
    1e-30,
    1e6,
    2.0**23 + 1,
    1e22,
    3e38,
    np.inf,
    np.nan,
]
EDGES += [-each for each in EDGES]
DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def assert_within(ulps, got, wanted):
    """`wanted` may be more precise."""
    rounded = wanted.astype(got.dtype)
    special = ~np.isfinite(rounded) | (rounded == 0)
    assert_array_equal(got[special], rounded[special])
    assert_array_equal(np.signbit(got[rounded == 0]), np.signbit(rounded[rounded == 0]))
    assert (abs(got - wanted) <= ulps * np.spacing(abs(rounded)))[~special].all()


@DTYPES
@pytest.mark.parametrize(
    ("name", "ulps"), [("sin", 2), ("cos", 2), ("tan", 4), ("floor", 0), ("ceil", 0), ("round", 0)]
)
def test_a_function_of_one_number(name, ulps, dtype):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=20000) * 10 ** rng.uniform(-3, 11, 20000)
    x = np.concatenate([EDGES, spread, np.arange(20000) * (np.pi / 2)]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_within(ulps, getattr(lt, name)(x).data, getattr(np, name)(x.astype(np.float64)))


@DTYPES
@pytest.mark.parametrize(
    ("name", "ulps"), [("arctan2", 3), ("power", 1), ("remainder", 0), ("floor_divide", 0)]
)
def test_a_function_of_two_numbers(name, ulps, dtype):
    rng = np.random.default_rng(0)
    spread = rng.normal(size=(2, 20000)) * 10 ** rng.uniform(-2, 2, (2, 20000))
    a, b = np.hstack([np.reshape(np.meshgrid(EDGES, EDGES), (2, -1)), spread]).astype(dtype)
    with np.errstate(all="ignore"):
        wide = np.float64 if ulps else dtype
        wanted = getattr(np, name)(a.astype(wide), b.astype(wide))
        assert_within(ulps, getattr(lt, name)(a, b).data, wanted)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_integers_divide_and_rise_exactly_in_native_code(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, -1, -7, 1, 2, 7, 100]).astype(dtype)
    a, b = np.meshgrid(values, values[values != 0])

    def function(a, b):
        return a // b, a % b, a ** (b % 70)

    compiled = lt.compile(function)
    with np.errstate(all="ignore"):
        assert_array_equal([each.data for each in compiled(a, b)], function(a, b))
    assert "Python" not in compiled.explain(a, b)
    with pytest.raises(ZeroDivisionError):
        compiled(a, b * 0)


def test_an_integer_has_no_negative_power():
    with pytest.raises(ValueError, match="negative"):
        lt.compile(lambda a, b: a**b)(np.arange(3), np.arange(3) - 1)


@pytest.mark.parametrize("decimals", [-2, -1, 0, 2])
def test_rounding_to_decimals(decimals):
    for x in np.arange(-260, 260, 5), np.linspace(-300, 300, 77):
        assert_array_equal(lt.round(x, decimals), np.round(x, decimals), strict=True)
