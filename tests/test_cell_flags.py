"""Flags in a cell: those of `reset=`, and Python's in a state."""

import numpy as np
import pytest

import lodtensor as lt

ragged = lt.LoDTensor.from_sequences
X = ragged([np.array([1.0, 2, 3]), np.array([4.0, 5])])


@lt.cell
def total(p, x, s):
    return s + x, s + x


@lt.cell
def outer(p, row, s):
    return total.step(p, row[0], s, init=lt.zeros_like(s), reset=row[1])


def test_a_column_of_flags_resets_a_state_of_any_rank():
    flags = (X == 2)[..., None]
    for y, _ in total(None, X, init=0.0, reset=flags), outer(None, (X, flags), init=0.0):
        assert y.data.tolist() == [1, 2, 5, 4, 9]


def test_a_flag_for_each_head_is_refused():
    flags, start = lt.stack([X == 2, X == 3], -1), np.zeros((2, 2))
    with pytest.raises(ValueError, match=r"one flag for each row of x, but has shape \(2,\)"):
        total(None, X, init=start, reset=flags)
    with pytest.raises(ValueError, match="one flag for each row"):
        outer(None, (X, flags), init=start)


def test_a_state_may_hold_true_and_false():
    @lt.cell
    def seen(p, x, state):
        is_first, has_two = state
        return is_first, (False, has_two | (x == 2))

    def run(x):
        return seen(None, x, init=(True, False), reset=x == 5)

    for y, (_, has_two) in run(X), lt.compile(run)(X):
        assert y.data.tolist() == [True, False, False, True, True]
        assert has_two.dtype == bool
        assert has_two.data.tolist() == [True, False]


def test_assignment_names_the_line_and_the_cure():
    @lt.cell
    def assigning(p, x, s):
        s[0] = x
        return x, s

    with pytest.raises(TypeError, match=r"test_cell_flags.py, line \d+: .*lt.where"):
        assigning(None, X, init=np.zeros(2))
