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


@pytest.mark.parametrize("seed", range(9))
def test_values(seed):
    check(generated(seed).run, SHAPES)


@pytest.mark.parametrize("seed", range(3))
def test_gradients(seed):
    check(generated(seed).gradients, SHAPES[::2])


@pytest.mark.parametrize("seed", range(3))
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


@pytest.mark.parametrize("seed", range(3))
def test_neighbours_change_no_bit(seed):
    program, inputs = generated(seed, by_sequence=True), inputs_for(40, 9)
    for function in (program.run, lt.compile(program.run)):
        whole = function(*inputs)
        for part in (slice(0, 1), slice(3, 4), slice(7, 12)):
            results = function(*inputs[:9], *[x[part] for x in inputs[9:]])
            for own, y in zip(results, whole, strict=True):
                assert_array_equal(own.data, y[part].data)
