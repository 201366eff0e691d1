"""Bodies of scans that no built-in cell has, against NumPy or the CPU."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.jit import arrays, fusion, math, native, scans, sizes, typed, views
from lodtensor.jit.lanes import Lanes
from lodtensor.jit.plan import LIVE, Body, Buffer, Place, Walk
from lodtensor.jit.planned import Planned
from lodtensor.jit.planner import Planner, StepPlanner
from tests.cuda import stand_in
from tests.cuda.compare import assert_same_on_gpu
from tests.cuda.test_cells import dense, floats

OFFSETS = np.array([0, 2, 2, 5])


class Writer(StepPlanner):
    """Writes a body with no state. Its one result is operand 0, and the arguments follow."""

    require = Planner.require

    def __init__(self, is_ahead):
        super().__init__()
        self.is_ahead, self.place = is_ahead, Place.WINDOW if is_ahead else Place.SLOT

    def given(self, operand, shape, dtype):
        is_rows = isinstance(shape[0], sizes.Size)
        size, place = sizes.product(shape[is_rows:]), Place.ROW if is_rows else Place.WHOLE
        buffer = Buffer(np.dtype(dtype), size, place, operand)
        return Planned(self, views.dense(buffer, shape))

    def body(self, value):
        out = self.given(0, value.shape, value.dtype)
        out[...] = value
        phases = (self.instructions, []) if self.is_ahead else ([], self.instructions)
        return Body(*fusion.fused_in_turn(phases), [], [], [(value.shape[1:], out.where.buffer)])


def run(body, *matrices):
    """Whether the body's requirements held, its result, and how often the run waited."""
    memory, planner = arrays.gpu(), native.planner_for("cuda")
    given = [planner.operand(each.shape, each.dtype) for each in matrices]
    walk = Walk(3, offsets=planner.operand(OFFSETS.shape, OFFSETS.dtype, total=5))
    planner.result(y := scans.run(body, walk, False, given[0], given, [])[0])
    out = memory.empty(y.shape, y.dtype)
    stand_in.reads.clear()
    holds = native.assemble_for_gpu(planner.finish([]))(*map(memory.upload, matrices), OFFSETS, out)
    waits = len(stand_in.reads)
    return holds, out.get().reshape(5, -1), waits


@pytest.mark.parametrize("is_ahead", [False, True])
def test_a_gather_fails_the_run_if_an_index_is_out_of_range(is_ahead, rng):
    writer, table = Writer(is_ahead), dense(rng, 4, 3)
    at = writer.given(1, (LIVE, 2), np.int32)
    body = writer.body(writer.take(writer.given(2, (4, 3), np.float32), at, 0))
    indices = rng.integers(-4, 4, (5, 2), dtype=np.int32)
    holds, found, _ = run(body, indices, table.reshape(1, -1))
    assert holds
    assert_array_equal(found, table[indices].reshape(5, 6))
    indices[3, 1] = 4
    assert not run(body, indices, table.reshape(1, -1))[0]


@pytest.mark.parametrize(
    ("dtype", "combine", "axes"),
    [(bool, "maximum", (2,)), (np.int8, "minimum", (1, 3)), (np.uint64, "add", (1, 2))],
)
def test_a_reduction_of_a_strided_view(dtype, combine, axes, rng):
    writer, x = Writer(is_ahead=False), rng.integers(-2, 3, (5, 11, 3, 4)).astype(dtype)
    view = writer.given(1, (LIVE, 11, 3, 4), dtype)[:, :, ::-1, 1::2].transpose((0, 3, 2, 1))
    holds, found, waits = run(writer.body(writer.reduce(combine, view, axes)), x.reshape(5, -1))
    expected = getattr(np, combine).reduce(x[:, :, ::-1, 1::2].transpose(0, 3, 2, 1), axes)
    assert (holds, waits) == (True, 0)
    assert_array_equal(found, expected.reshape(5, -1))


def every_function(dtype, a, b):
    """Of one or two numbers. A formula is a function of nothing but `Lanes`."""
    functions = inspect.getmembers(math, inspect.isfunction)
    counts = {n: f.__code__.co_argcount for n, f in functions if f.__module__ == math.__name__}
    names = [n for n, f in functions if n in counts and set(f.__annotations__.values()) <= {Lanes}]
    wanted = [name for name in names if counts[name] < 3 and typed.is_supported(name, dtype)]
    values = [a.planner.map(name, *[a, b][: counts[name]]).astype(dtype) for name in wanted]
    return [a.planner.concatenate(values, 1)]


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.int32)], ids=str)
def test_every_function_of_a_stage_runs(dtype, rng, monkeypatch):
    # A float32 power goes through float64, and the sine of a huge angle needs a stack.
    monkeypatch.setattr("tests.cuda.assembly.assert_lean", lambda *_: None)
    writer, matrices = Writer(is_ahead=False), (rng.normal(size=(2, 5, 2)) * 3).astype(dtype)
    (value,) = every_function(dtype, *(writer.given(at, (LIVE, 2), dtype) for at in (1, 2)))
    (expected,) = native.run(every_function, dtype, *matrices)
    assert expected.shape[1] > 20
    assert_allclose(run(writer.body(value), *matrices)[1], expected, rtol=1e-5, atol=1e-6)


def test_states_of_any_dtype_and_two_sources(rng, loops):
    @lt.cell
    def cell(p, x, state, context):
        (h, count, seen), (a, b) = state, context
        near = lt.sequence_pool(a * x, "mean") + lt.sequence_pool(b + h, "max")
        count = count + lt.argmax(near) + (x[0] * 3).astype(np.int64)
        h = lt.where(seen, lt.tanh(near @ p), h)
        return (h, count), (h, count, seen | (x > 0))

    def run(p, x, state, context):
        return cell(p, x, state, context=context)

    state = dense(rng, 3, 3), np.array([5, -1, 0]), dense(rng, 3, 3) > 0
    context = floats(rng, [2, 9, 0], 3), floats(rng, [1, 3, 4], 3)
    x = floats(rng, [3, 1, 2], 3)
    assert_same_on_gpu(run, dense(rng, 3, 3), x, state, context, gradients=False)
    assert [len(each.lengths) for each in loops()] == [2]
