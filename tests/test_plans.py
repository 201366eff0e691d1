"""What the compiler makes of a function, read from its plans."""

import tracemalloc

import numpy as np
import pytest
from numba.core import event
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.compiler import patterns
from lodtensor.core.graph import Recorder
from lodtensor.jit import sizes
from lodtensor.jit.arena import Arena
from lodtensor.jit.cpu import interpreter, recycling
from lodtensor.jit.cpu.stages import stage_address
from lodtensor.jit.plan import Place, Product, views_of
from tests.helpers import (
    assert_trees_close,
    check_gradient,
    instructions,
    optimised_for,
    plans,
    ragged,
)


def temporaries(plan):
    """Those that pass through memory."""
    buffers = {view.buffer for each in plan.instructions for view in views_of(each)}
    return [each for each in buffers if each.is_temporary and each.place is Place.WHOLE]


@pytest.mark.parametrize("function", [lt.softmax, lt.log_softmax, lt.layer_norm])
def test_a_function_of_rows_is_one_stage(function, rng):
    x = rng.normal(size=(3, 5, 7))
    assert instructions(lambda x: function(x * 2), x) == ["Stage"]
    assert not temporaries(*plans(lambda x: function(x * 2), x))


VIEWS = {
    "reshape": lambda x: x.reshape(-1, x.shape[-1]),
    "slice": lambda x: x[1:, ::-2],
    "transpose": lambda x: x.T,
    "index": lambda x: x[-1, None, :, 0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_costs_nothing(name, rng):
    view, x = VIEWS[name], rng.normal(size=(3, 5, 7))
    assert instructions(view, x) == []
    assert instructions(lambda x: lt.tanh(view(x)), x) == ["Stage"]
    assert not temporaries(*plans(lambda x: lt.tanh(view(x)), x))
    for each in (x, x[::-1, ::2], x[:1]):
        assert_array_equal(lt.compile(view)(each), view(each))


def test_a_slice_of_one_broadcasts_in_native_code(rng):
    def since_start(x):
        return lt.sum((x - x[:, :1]) * x[-1:])

    x = rng.normal(size=(3, 5))
    for function in (since_start, lt.grad(since_start)):
        fast = lt.compile(function)
        executable = optimised_for(fast, x).executable
        assert_trees_close(executable.attempt([lt.LoDTensor(x)]), function(x))
        assert_trees_close(fast(x[:, :0]), function(x[:, :0]))


def test_a_result_is_no_view_of_a_weight(rng):
    w = lt.parameter(rng.normal(size=(9, 2)))
    fast = lt.compile(lambda x: (w * 2)[: x.shape[0]])
    fast(np.ones(3)).data[...] = 0
    assert_array_equal(fast(np.ones(3)), w.data[:3] * 2)


def test_the_producers_of_a_concat_write_side_by_side(rng):
    v, w = (lt.parameter(rng.normal(size=(7, width))) for width in (4, 9))
    (plan,) = plans(lambda x: lt.concat([x @ v, x @ w]), rng.normal(size=(5, 7)))
    left, right = (each for each in plan.instructions if each.writes)
    assert type(left) is type(right) is Product
    assert left.out.buffer is right.out.buffer
    assert (left.out.offset, right.out.offset, right.out.strides[-2]) == (0, 4, 13)


def test_the_arena_reuses_a_block_that_is_surely_large_enough():
    arena, n, m = Arena(), sizes.symbol("n"), sizes.symbol("m")
    arena.take("large", 128 * n), arena.take("kept", 64), arena.take("small", 64 * n)
    arena.release("large"), arena.release("small")
    places = [arena.take(*each) for each in [("a", 64 * m), ("b", 64 * n), ("c", 64 * n)]]
    assert [*places, arena.take("d", 64 * n)] == [192 * n + 64, 128 * n + 64, 0, 64 * n]
    arena.release("c"), arena.release("d")
    assert (arena.take("joined", 128 * n), arena.end) == (0, 192 * n + 64 * m + 64)


def peak_bytes(function, *arguments):
    function(*arguments)
    recycling.clear(), interpreter._spare_arenas.clear()
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_deep_model_needs_the_memory_of_a_shallow_one(rng):
    w, x = lt.parameter(np.eye(64)), rng.normal(size=(2000, 64))

    def deep(x):
        for _ in range(20):
            x = lt.tanh(x @ w)
        return x

    assert peak_bytes(lt.compile(deep), x) < 5 * x.nbytes


@pytest.mark.parametrize("prepare", [lt.compile, lambda function: function])
def test_a_batched_product_needs_little_more_than_its_result(prepare, rng):
    a, b = (rng.normal(size=shape).astype("f") for shape in [(8, 400, 64), (8, 64, 400)])
    assert_allclose(prepare(lt.matmul)(a, b), a @ b, atol=1e-4)
    assert peak_bytes(prepare(lt.matmul), a, b) < 1.5 * (a @ b).nbytes


@pytest.fixture
def model():
    table, lstm = lt.nn.Embedding(9, 8, rng=0), lt.nn.LSTM(8, 4, batch_first=True, rng=0)

    def attend(ids):
        y = lstm(table(ids))[0]
        heads = lt.transpose(y.reshape(*y.shape[:2], 2, -1), (0, 2, 1, 3))
        mixed = lt.softmax(heads @ lt.transpose(heads, (0, 1, 3, 2))) @ heads
        return lt.layer_norm(mixed[:, :, 1:] - mixed[:, :, :-1], eps=0.1) / ids.shape[1]

    return attend


def test_one_trace_serves_all_batches_and_lengths(model, rng):
    fast, traces = lt.compile(model), set()
    for shape in [(2, 2), (3, 5), (1, 1), (4, 1), (1, 8), (0, 3), (8, 4), (70, 33)]:
        ids = rng.integers(9, size=shape)
        assert_trees_close(fast(ids), model(ids), 1e-5)
        traces.add(fast.traced(ids))
    assert len(traces) == 1


@pytest.mark.parametrize("prepare", [lt.compile, lambda function: function])
def test_nothing_is_compiled_for_a_new_batch(prepare, model, rng):
    function = prepare(model)
    function(rng.integers(9, size=(3, 5)))
    stages = stage_address.cache_info().misses
    with event.install_recorder("numba:compile") as recorder:
        for shape in [(7, 9), (16, 32), (200, 40), (2, 4), (5, 5), (1, 6)]:
            function(rng.integers(9, size=shape))
    assert (stage_address.cache_info().misses, recorder.buffer) == (stages, [])


@pytest.mark.parametrize("function", [lt.softmax, lt.layer_norm])
def test_second_derivatives(function, rng):
    gradient = lt.grad(lambda x: lt.sum(function(x) ** 3))
    for x in (rng.normal(size=(3, 5)), ragged(rng, [2, 0, 1], 5)):
        check_gradient(gradient, x)
        check_gradient(lt.compile(gradient), x)


def test_the_matcher():
    def found(spelling, variable):
        matched = patterns.matches(patterns.spelt(spelling), variable, {})
        return ["".join(names[bound[key]] for key in sorted(bound)) for bound in matched]

    with Recorder() as trace:
        x, y, z = (trace.input(lt.LoDTensor(np.eye(2)).spec) for _ in range(3))
        names = {x: "x", y: "y", z: "z"}
        assert found(lambda a, b, c: a @ b + c, z + x @ y) == ["xyz"]
        assert found(lambda a, b: a * b, x * y) == ["xy", "yx"]
        assert found(lambda a, b, c: a + b + c * c, x + (z * z + y))[::2] == ["xyz", "yxz"]
        assert found(lambda a, b: (a @ b) | patterns.function("subtract", b, a), x - y) == ["yx"]
        assert found(lambda a: a @ a, x @ y) == found(lambda a, b, c: a @ b + c, x @ y - z) == []


def test_slices_of_slices_stay_quick_to_trace():
    def smooth(x):
        for _ in range(40):
            x = (x[1:] + x[:-1]) / 2
        for _ in range(8):
            x = lt.concat([x[::2], x[1::2]])[1:-1]
        return x

    assert plans(smooth, np.arange(99.0))


ODD_ARRAYS = {
    "half": np.arange(3, dtype=np.float16),
    "unaligned": np.frombuffer(bytes(9), offset=1).reshape(()),
    "swapped bytes": np.arange(3, dtype=">f4"),
    "repeated": np.broadcast_to(np.arange(3.0), (2, 3)),
}


@pytest.mark.parametrize("name", ODD_ARRAYS)
def test_odd_arrays(name):
    x = ODD_ARRAYS[name]
    assert_allclose(lt.compile(lambda x: lt.tanh(x * 2 + 1))(x), np.tanh(x * 2 + 1), atol=1e-3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_casts_to_integers(dtype):
    x = np.array([0.9, 1.5, 100.7, np.iinfo(dtype).max // 4 * 3, np.iinfo(dtype).min * 0.99] * 5)
    assert_array_equal(lt.compile(lambda x: x.astype(dtype))(x), x.astype(dtype))


def test_sizes_that_only_the_data_tell(rng):
    def scores(x):
        heads = x.rows().reshape(x.rows().shape[0], 2, -1)
        return heads[:, 0] @ heads[:, 1].T

    for lengths in ([2, 3], [0]):
        assert plans(scores, ragged(rng, lengths, 6))


def summary(x):
    while x.levels:
        x = lt.sequence_pool(x, "max")
    return lt.sum(lt.tanh(x), axis=0)


REGROUPED = {
    "concat": lambda x, at: lt.sequence_concat([x, x * 2]),
    "concat of three": lambda x, at: lt.sequence_concat([x, -x, lt.sequence_reverse(x)], level=-1),
    "list": lambda x, at: x[at],
    "one": lambda x, at: x[-2],
    "window": lambda x, at: x[1:-1],
    "strided": lambda x, at: x[::-2],
    "picked, then joined": lambda x, at: lt.sequence_concat([x[1:], x[:-1]]),
}


@pytest.mark.parametrize("name", REGROUPED)
@pytest.mark.parametrize("levels", [1, 2])
def test_sequences_are_joined_and_picked_within_one_run(name, levels, rng):
    def loss(x, at):
        return lt.sum(summary(REGROUPED[name](x, at)))

    both, at = lt.value_and_grad(loss), lt.LoDTensor([2, -1, 0, 2])
    fast = lt.compile(both)
    for outer in ([2, 0, 3, 1], [1, 4, 2, 2, 1, 3]):
        cuts = outer if levels == 1 else [outer, rng.integers(1, 5, sum(outer))]
        x = ragged(rng, cuts, 3)
        executable = optimised_for(fast, x, at).executable
        assert [type(step).__name__ for step in executable.steps] == ["Run", "HandOverOp"]
        assert_trees_close(list(executable.attempt([x, at])), list(both(x, at)))
        assert_trees_close(lt.compile(REGROUPED[name])(x, at), REGROUPED[name](x, at))


@pytest.mark.parametrize("key", [4, -5, np.array([0, 4]), np.array([-5])])
def test_a_plan_refuses_to_pick_a_sequence_that_is_not_there(key, rng):
    with pytest.raises(IndexError, match="out of range for 4 sequences"):
        lt.compile(lambda x: summary(x[key]))(ragged(rng, [2, 0, 3, 1], 3))
