"""Holding the GPU to the CPU, whose own tests hold it to NumPy and PyTorch."""

import copy

import numpy as np
import pytest

import lodtensor as lt
from lodtensor.core import tree
from lodtensor.core.tensor import as_tensor
from tests.cuda import stand_in
from tests.helpers import assert_trees_close


def moved(values, device):
    return tree.map_leaves(lambda leaf: as_tensor(leaf).to(device), values)


def thorough(case):
    return pytest.param(case, marks=pytest.mark.thorough)


def is_float(leaf):
    return leaf.dtype.kind == "f"


def with_gradients(function, arguments, device):
    """A function's results on a device, and the gradients of its floating-point arguments."""
    leaves, structure = tree.flatten(arguments)

    def of_floats(floats):
        given = iter(floats)
        return function(
            *tree.unflatten(structure, [next(given) if is_float(x) else x for x in leaves])
        )

    result, pullback = lt.vjp(of_floats, list(filter(is_float, leaves)))
    rng = np.random.default_rng(1)

    def noise(y):
        return lt.LoDTensor(rng.normal(size=y.data.shape).astype(y.dtype), y.lod).to(device)

    return result, pullback(tree.map_leaves(noise, result))


def assert_same_on_gpu(function, *arguments, gradients=True, waits=0, tolerance=2e-5):
    """`waits` is how often the host may read from the GPU, which only the simulator counts."""

    def run(device):
        own = moved(copy.deepcopy(arguments), device)
        stand_in.reads.clear()
        return with_gradients(function, own, device) if gradients else function(*own)

    expected, found = run("cpu"), run("cuda")
    assert len(stand_in.reads) <= waits
    for ours, theirs in zip(tree.flatten(found)[0], tree.flatten(expected)[0], strict=True):
        assert (ours.device, ours.dtype) == ("cuda", theirs.dtype)
    assert_trees_close(moved(found, "cpu"), expected, tolerance)
