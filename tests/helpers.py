"""Inputs and checks that many tests share."""

import numpy as np
from numpy.testing import assert_allclose

import lodtensor as lt
from lodtensor.compiler.executable import FoldedOp
from lodtensor.compiler.lowering import Run
from lodtensor.core import tree


def ragged(rng, lengths, *row_shape, dtype=np.float64):
    """Random sequences; `lengths` is a list, or a list for each level."""
    innermost = lengths[-1] if len(lengths) and np.ndim(lengths[0]) else lengths
    data = rng.normal(size=(int(np.sum(innermost)), *row_shape)).astype(dtype)
    return lt.LoDTensor.from_lengths(data, lengths)


def data_of(value):
    return value.data if isinstance(value, lt.LoDTensor) else np.asarray(value)


def lod_of(value):
    return [level.tolist() for level in getattr(value, "lod", ())]


def assert_trees_close(actual, expected, tolerance=1e-10):
    """Compare the tensors of two trees, LoDs included."""
    leaves = tree.flatten(actual)[0], tree.flatten(expected)[0]
    for found, wanted in zip(*leaves, strict=True):
        assert lod_of(found) == lod_of(wanted)
        assert data_of(found).shape == data_of(wanted).shape
        assert_allclose(data_of(found), data_of(wanted), rtol=tolerance, atol=tolerance)


def check_gradient(function, *arguments, tolerance=1e-6):
    """Compare the pullback with central differences, along a random direction for each leaf."""
    rng = np.random.default_rng(1)

    def noise(value):
        return lt.LoDTensor(rng.normal(size=data_of(value).shape), lod_of(value))

    def dot(a, b):
        pairs = zip(tree.flatten(a)[0], tree.flatten(b)[0], strict=True)
        return sum(np.vdot(data_of(x), data_of(y)) for x, y in pairs)

    result, pullback = lt.vjp(function, *arguments)
    weights = tree.map_leaves(noise, result)
    leaves, structure = tree.flatten(arguments)
    gradients = tree.flatten(pullback(weights))[0]
    for at, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True)):
        assert lod_of(gradient) == lod_of(leaf)
        assert (gradient.dtype, gradient.data.shape) == (np.float64, data_of(leaf).shape)
        direction, sides = noise(leaf), []
        for step in (1e-6, -1e-6):
            moved = [*leaves[:at], leaf + direction * step, *leaves[at + 1 :]]
            sides.append(dot(function(*tree.unflatten(structure, moved)), weights))
        slope = (sides[0] - sides[1]) / 2e-6
        assert_allclose(dot(gradient, direction), slope, rtol=tolerance, atol=tolerance)


def assert_fused(cell, *arguments, **options):
    """Check that a call and its gradient both run in the fused loop."""
    forward, backward = cell.explain(*arguments, **options).splitlines()[-2:]
    assert forward.startswith("fused:"), backward
    assert backward.startswith("gradient fused:"), backward


def optimised_for(fast, *arguments):
    """What the passes make of a compiled function."""
    return fast.traced(*arguments).op.optimised


def plans(function, *arguments):
    """The native runs of a function, once its results are seen to hold. None runs in Python."""
    fast = lt.compile(function)
    assert_trees_close(fast(*arguments), function(*arguments))
    steps = optimised_for(fast, *arguments).executable.steps
    assert all(isinstance(step, Run | FoldedOp) for step in steps), steps
    return [step.plan for step in steps if isinstance(step, Run)]


def instructions(function, *arguments):
    """The kinds of work in a function's one plan."""
    (plan,) = plans(function, *arguments)
    return [type(each).__name__ for each in plan.instructions if each.writes]
