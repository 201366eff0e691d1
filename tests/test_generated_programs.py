"""Plans against op-by-op execution, on the whole programs that tests/programs.py writes."""

import pytest
from numpy.testing import assert_array_equal

import lodtensor as lt
from tests.programs import assert_same, generated, inputs_for, outcome

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning", "ignore::lodtensor.PerformanceWarning"
)

# Batch and length: ordinary, equal by chance, one, none, and strided.
SHAPES = [(5, 7), (6, 6), (1, 3), (3, 1), (0, 2), (2, 0), (9, 4, True)]


def check(function, shapes):
    fast = lt.compile(function)
    for shape in shapes:
        inputs = inputs_for(*shape)
        expected = outcome(function, inputs)
        for _ in range(2):  # the second call takes the generated entry
            assert_same(outcome(fast, inputs), expected)


@pytest.mark.parametrize("seed", range(14))
def test_values(seed):
    check(generated(seed).run, SHAPES)


@pytest.mark.parametrize("seed", range(4))
def test_gradients(seed):
    check(generated(seed).gradients, SHAPES[::2])


@pytest.mark.parametrize("seed", range(4))
def test_threads_change_no_bit(seed, threads):
    program, inputs, results = generated(seed), inputs_for(150, 101), []
    fast = lt.compile(program.run)
    for count in (1, 2, 3):
        threads(count)
        results.append(outcome(fast, inputs))
    assert_same(results[0], outcome(program.run, inputs))
    for alone, *shared in zip(*filter(None, results), strict=True):
        for each in shared:
            assert_array_equal(each.data, alone.data)
