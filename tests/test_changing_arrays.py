"""An op sees what an array held when the op was called, under every transform."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import lodtensor as lt

pytestmark = pytest.mark.filterwarnings("error::lodtensor.PerformanceWarning")

W = np.array([1.0, 10.0, 100.0])
BUFFER = np.zeros(3)
SPELLINGS = {
    "array": lambda buffer: buffer,
    "view": lambda buffer: buffer[::-1],
    "tensor": lt.LoDTensor,
}


@pytest.fixture(params=[(s, c) for s in SPELLINGS for c in ("own", "captured")], ids=str)
def picks(request):
    """Adds up the elements of w, each through a one-hot that is written over afterwards."""
    spell, is_own = SPELLINGS[request.param[0]], request.param[1] == "own"

    def function(w):
        buffer, total = np.zeros(3) if is_own else BUFFER, 0.0
        operand = spell(buffer)
        for at in range(3):
            buffer[:] = 0
            buffer[at] = 1
            total += lt.sum(w * operand)
        return total

    return function


def test_gradients(picks):
    for gradient in (lt.grad(picks), lt.compile(lt.grad(picks)), lt.grad(lt.compile(picks))):
        assert_array_equal([gradient(W) for _ in range(3)], np.ones((3, 3)))
    assert_array_equal(lt.vjp(picks, W)[1](1.0)[0], np.ones(3))


def test_traces(picks, tmp_path):
    fast, cell = lt.compile(picks), lt.cell(lambda p, x, h: (picks(x), h))
    assert [fast(W).item() for _ in range(3)] == [111] * 3
    assert [cell.step(None, W[None], init=())[0].item() for _ in range(3)] == [111] * 3
    lt.export(tmp_path / "model", picks, w=W)
    assert lt.load_model(tmp_path / "model").run({"w": W})[0].item() == 111


def test_an_argument_that_is_changed_through_a_closure():
    def function(w):
        first = lt.sum(w * w)
        buffer[:] = 2
        return first + lt.sum(w * w)

    value, gradient = lt.value_and_grad(function)(buffer := np.ones(1))
    assert (value.item(), gradient.item()) == (5, 6)


def test_a_large_array_is_copied_only_when_it_has_changed():
    table = np.ones((500, 500))

    def loss(w):
        for _ in range(20):
            w = (w @ table) / 500
        table[0, 0] = 501
        return lt.sum(w) + lt.sum(w @ table)

    lt.grad(loss)(np.ones(500))
    table[0, 0] = 1
    tracemalloc.start()
    gradient = lt.grad(loss)(np.ones(500))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.allclose(gradient, 502)
    assert peak < 8 * table.nbytes


def test_changing_a_result_changes_no_later_one():
    fast = lt.compile(lambda x: (np.arange(2.0), lt.reshape(np.arange(2.0), (2, 1))))
    for _ in range(3):
        for result in fast(W):
            assert result.data.ravel().tolist() == [0, 1]
            result.data[:] = 7


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("p", [None, np.float32([1])])
@pytest.mark.parametrize("start", [{"state": np.array([[1.7e9]])}, {"init": np.array([1.7e9])}])
def test_a_float64_state_stays_float64(start, p, fuse):
    cell = lt.cell(lambda p, x, h: (x, h + (x if p is None else x * p)), fuse=fuse)
    y, total = cell(p, np.ones((5, 1, 1), np.float32), **start)
    assert (y.dtype, total.dtype, total.item()) == (np.float32, np.float64, 1.7e9 + 5)


def test_a_float64_clock_runs_beside_a_float32_state():
    cell = lt.cell(lambda w, x, s: (s[0], (s[0] @ w + x, s[1] + x)))
    w, x = np.float32([[0.5]]), np.ones((3, 1, 1), np.float32)
    h, clock = cell(w, x, init=(np.zeros(1), np.array([1.7e9])))[1]
    assert (h.dtype, h.item(), clock.item()) == (np.float32, 1.75, 1.7e9 + 3)


@pytest.mark.parametrize("asks", [lambda n: n == 1, lambda n: n != 1, lambda n: n in (1, 2)])
def test_a_free_size_is_never_taken_for_another(asks):
    fast = lt.compile(lambda x: x if asks(x.shape[0]) else -x)
    for count in (1, 3, 2, 1, 4):
        ragged = lt.LoDTensor.from_sequences([[1.0]] * count)
        for x in (ragged, ragged.data):
            assert fast(x).data.tolist() == [1 if asks(count) else -1] * count


def test_a_users_op_is_not_ours_of_the_same_name(tmp_path):
    lt.export(tmp_path / "model", lambda x: x.astype(np.float32), x=W)

    class CastOp(lt.Op):
        to: str

        def infer(self, x):
            return x.spec

        def forward(self, x):
            return -x

    assert_array_equal(lt.load_model(tmp_path / "model").run({"x": W})[0], W)
    with pytest.raises(TypeError, match="cannot hold.*CastOp"):
        lt.export(tmp_path / "other", lambda x: CastOp("float32")(x), x=W)
