"""Eager, grad, compile, cell and export agree with NumPy on random trees, also after changes."""

import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lodtensor as lt
from lodtensor.core import tree

pytestmark = pytest.mark.filterwarnings("ignore::lodtensor.PerformanceWarning")


class Listed(list):
    pass


class Keyed(collections.OrderedDict):
    pass


class Module(lt.nn.Module):
    pass


class Plain:
    pass


class Slotted:
    __slots__ = ("left", "right", "scale")


@dataclasses.dataclass
class Data:
    left: object
    right: object
    scale = 1.0  # no field


class Term:
    """`scale * (left + tanh(right))` as the test's own record, and as a user's `value`."""

    def __init__(self, rng, left, right):
        self.left, self.right, self.scale = left, right, 1.0
        kind = rng.choice([Listed, Keyed, Module, Plain, Slotted, Data, types.SimpleNamespace])
        self.holder = holder = Data(None, None) if kind is Data else kind()
        if kind is Listed:
            holder += [None, None]
        self.set(left=left, right=right, scale=rng.uniform(0.5, 1.5))
        self.value = [
            holder,
            lambda x: evaluate(holder, x),
            functools.partial(evaluate, holder),
            types.MethodType(evaluate, holder),
            lt.compile(functools.partial(evaluate, holder)),
        ][rng.choice(5, p=[0.6, 0.1, 0.1, 0.1, 0.1])]

    def set(self, **changes):
        vars(self).update(changes)
        for name, new in changes.items():
            if name == "scale" or not isinstance(self.holder, list | dict):
                setattr(self.holder, name, getattr(new, "value", new))
            else:
                self.holder[int(name == "right")] = new.value

    def nodes(self):
        return [self, *self.left.nodes(), *self.right.nodes()]

    def expected(self, x):
        return self.scale * (self.left.expected(x) + np.tanh(self.right.expected(x)))


class Weight:
    def __init__(self, rng):
        self.array = rng.normal(size=2)
        self.value = lt.parameter(self.array)

    def nodes(self):
        return [self]

    def expected(self, x):
        return x * self.array


def evaluate(part, x):
    if isinstance(part, lt.LoDTensor):
        return x * part
    if callable(part):
        return part(x)
    is_container = isinstance(part, list | dict)
    left, right = (part[0], part[1]) if is_container else (part.left, part.right)
    return part.scale * (evaluate(left, x) + lt.tanh(evaluate(right, x)))


def grown(rng, weights, depth):
    """Weights come from a small pool, so some are shared."""
    if depth == 0:
        return weights[rng.integers(len(weights))]
    return Term(rng, *(grown(rng, weights, rng.integers(depth)) for _ in range(2)))


def change(rng, root, weights):
    nodes = root.nodes()
    node = nodes[rng.integers(len(nodes))]
    if isinstance(node, Weight):
        node.array = rng.normal(size=2)
        node.value.assign(node.array)
    elif rng.random() < 0.5:
        node.set(scale=rng.uniform(0.5, 1.5))
    else:
        weights.append(Weight(rng))
        node.set(**{rng.choice(["left", "right"]): grown(rng, weights, rng.integers(2))})


def slope(root, weight, x):
    """Of the sum of the result, by a complex step. Each column has its own element."""
    real, weight.array = weight.array, weight.array + 1e-20j
    found = root.expected(x).imag.sum(axis=0) * 1e20
    weight.array = real
    return found


@pytest.mark.parametrize("seed", range(25))
def test_every_transform_means_what_the_plain_function_does(seed, tmp_path):
    rng = np.random.default_rng(seed)
    weights, x = [Weight(rng) for _ in range(3)], rng.normal(size=(3, 2))
    root = grown(rng, weights, 3)
    model = root.value

    def captured(x):
        return evaluate(model, x)

    def exported():
        lt.export(tmp_path / "model", captured, x=x)
        return lt.load_model(tmp_path / "model").run({"x": x})[0]

    def loss(own, x):
        return lt.sum(evaluate(own, x))

    step = lt.cell(lambda p, x, h: (evaluate(p, x) + captured(x), h), fuse=False)
    runs = [
        functools.partial(captured, x),
        functools.partial(lt.compile(captured), x),
        functools.partial(lt.compile(evaluate), model, x),
        lambda: step.step(model, x, init=())[0] / 2,
        exported,
    ]
    closed = lambda own, x: lt.sum(captured(x))  # noqa: E731
    gradients = [
        each
        for f in (loss, closed)
        for each in (lt.grad(f), lt.compile(lt.grad(f)), lt.grad(lt.compile(f)))
    ]
    for _ in range(4):
        for run in runs:
            assert_allclose(run(), root.expected(x), atol=1e-12)
        slopes = {w.value: slope(root, w, x) for w in root.nodes() if isinstance(w, Weight)}
        leaves = tree.flatten(model)[0]
        assert set(leaves) == set(slopes)
        for gradient in gradients:
            found = [d for d in tree.flatten(gradient(model, x))[0] if d.ndim]  # not a scale's
            assert_allclose(found, [slopes[leaf] for leaf in leaves], atol=1e-12)
        change(rng, root, weights)
