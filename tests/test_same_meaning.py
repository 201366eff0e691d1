"""Scalars, masks, counters and reused buffers mean under a transform what they do plainly."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.core.snapshots import Snapshots
from lodtensor.ops.elementwise import GRADIENTS, ElementwiseOp

X = np.arange(1, 4, dtype=np.float32)


class Scaled(lt.nn.Module):
    def __init__(self, k):
        self.w, self.k = lt.parameter(X), k

    def __call__(self, x):
        return x * self.w * self.k


def test_a_numpy_float_as_an_argument_is_a_python_float():
    compiled = lt.compile(lambda x, k: x * k if k > 0 else x)
    for k in 1 / np.sqrt([3, 3, 3, 5]):
        assert_array_equal(compiled(X, k), X * float(k), strict=True)
    assert_array_equal(compiled(X, np.float64(-1)), X)
    assert float(lt.grad(lambda k: k * k)(np.float64(3))) == 6


def test_a_numpy_float_as_an_attribute_is_a_python_float(tmp_path):
    model, twin = Scaled(1 / np.sqrt(3)), Scaled(3**-0.5)
    assert lt.compile(model)(X).dtype == np.float32
    for each in model, twin:
        loss, gradient = lt.value_and_grad(lambda m: lt.sum(m(X)))(each)
        assert loss.dtype == np.float32
        lt.nn.SGD(each, lr=0.1).step(gradient)
    assert_allclose(model.w, twin.w)
    lt.save(tmp_path / "model.lt", model)
    loaded = lt.load(tmp_path / "model.lt", like=Scaled(np.float64(0)))
    assert_array_equal(lt.compile(loaded)(X), model(X), strict=True)


def test_a_numpy_float_that_was_stored_as_an_array_comes_back_as_a_number(tmp_path):
    lt.save(tmp_path / "model.lt", Scaled(np.array(0.5)))
    k = lt.load(tmp_path / "model.lt", like=Scaled(np.float64(0))).k
    assert (type(k), k) == (np.float64, 0.5)


def test_a_masked_array_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match="scores is a masked array"):
        lt.save(tmp_path / "masked.lt", {"scores": np.ma.array(X, mask=[0, 1, 0])})
    assert not list(tmp_path.iterdir())


class Counting(lt.nn.GRU):
    def __init__(self):
        super().__init__(3, 2, rng=0)
        self.calls, self.log, self.gain = 0, [], 1.0

    def __call__(self, x):
        self.calls += 1
        y, h = super().__call__(x)
        if self.calls % 2:
            self.log.append(y)
        return y, h

    def through_layers(self, x, *rest):
        print("traced")
        return super().through_layers(self.amplified(x), *rest)

    def amplified(self, x):
        return x * self.gain

    def double(self):
        self.gain *= 2


def test_a_layer_that_counts_and_logs_is_traced_once(capsys):
    layer, plain, x = Counting(), lt.nn.GRU(3, 2, rng=0), X.reshape(1, 1, 3)
    for _ in range(12):
        assert_array_equal(layer(x)[0], plain(x)[0])
    assert (layer.calls, len(layer.log), capsys.readouterr().out) == (12, 6, "traced\n")
    layer.double()
    assert_array_equal(layer(x)[0], plain(2 * x)[0])


def test_a_layer_whose_trace_reads_a_changing_attribute_warns_once():
    layer, other, x = Counting(), lt.nn.GRU(3, 2, rng=0), X.reshape(1, 1, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for turn in range(18):
            layer.gain = 0.5 + turn
            assert_array_equal(layer(x)[0], other(x * layer.gain)[0])
    assert [(each.category, each.filename) for each in caught] == [
        (lt.PerformanceWarning, __file__)
    ]
    assert "Counting is traced on every call" in str(caught[0].message)


@pytest.mark.parametrize("name", [*(name for name in GRADIENTS if name != "where"), "matmul"])
def test_a_gradient_sees_what_each_argument_held(name, rng):
    op, count = (lt.matmul, 2) if name == "matmul" else (ElementwiseOp(name), len(GRADIENTS[name]))
    values = rng.uniform(0.2, 0.9, (count, 2, 2))

    def gradient(at, overwrites):
        own = [lt.LoDTensor(each.copy()) for each in values]
        y, pullback = lt.vjp(lambda x: op(*own[:at], x, *own[at + 1 :]), own[at])
        for each in own if overwrites else ():
            each.data[...] = -7
        return y, pullback(np.ones((2, 2)))[0]

    for at in range(count):
        for found, expected in zip(gradient(at, True), gradient(at, False), strict=True):
            assert_array_equal(found, expected)


def test_an_argument_that_no_gradient_reads_is_not_copied(monkeypatch):
    copied, w = [], lt.parameter(np.eye(3, dtype=np.float32))
    monkeypatch.setattr(
        Snapshots, "of", lambda self, x, of=Snapshots.of: copied.append(x) or of(self, x)
    )
    x = lt.LoDTensor(X)
    lt.grad(lambda x: lt.sum(lt.tanh(x) + (x + x) + x * 2.0 + x @ w))(x)
    assert [each.shape for each in copied if each.trace is None] == [()]
