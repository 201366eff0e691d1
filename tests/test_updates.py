"""What reaches an optimizer, what it makes of it, and what a checkpoint keeps."""

import contextlib
import operator
import random
import signal
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.core.sparse import SparseRows

IDS = lt.LoDTensor.from_sequences([[1, 3, 1], [0]])
both_ways = pytest.mark.parametrize("prepare", [lambda f: f, lt.compile], ids=["eager", "compiled"])


@pytest.mark.parametrize("kind", [lt.nn.SGD, lt.nn.Adam, lt.nn.AdamW])
@pytest.mark.parametrize("decay", [0.0, 0.1, 10.0])
def test_an_infinite_weight_stays(kind, decay):
    w, finite = lt.parameter([-np.inf, 1.0, np.inf]), torch.ones(1, dtype=torch.float64)
    optimizer = kind(w, 0.1, weight_decay=decay, clip_norm=5.0)
    peer = getattr(torch.optim, kind.__name__)([finite], 0.1, weight_decay=decay)
    for _ in range(3):
        finite.grad = torch.ones_like(finite)
        optimizer.step(np.array([0.0, 1.0, 0.0]))
        peer.step()
    assert_allclose(w, [-np.inf, finite.item(), np.inf])


def test_each_parameter_counts_its_own_steps(rng, tmp_path):
    shapes = [(3,), (), (2, 0), (130, 130), *[(90, 90)] * 5, (2, 2)]
    ours = [lt.parameter(rng.normal(size=shape)) for shape in shapes]
    ours[-1] = lt.parameter(ours[-1].data.astype(np.float32))
    theirs = [torch.tensor(w.data) for w in ours]
    optimizer, peer = lt.nn.Adam(ours, 0.1), torch.optim.Adam(theirs, 0.1)
    for step in range(30):
        share = 1 if step < 3 or step > 25 else 0.5
        gradients = [rng.normal(size=s) if rng.random() < share else None for s in shapes]
        for w, g in zip(theirs, gradients, strict=True):
            w.grad = None if g is None else torch.tensor(g, dtype=w.dtype)
        optimizer.step(gradients)
        peer.step()
        if step == 15:
            lt.save(tmp_path / "run", (ours, optimizer))
            ours, optimizer = lt.load(tmp_path / "run")
    for w, expected in zip(ours, theirs, strict=True):
        assert_allclose(w, expected, atol=1e-12 if w.dtype == float else 1e-5)


def test_version_1_resumes_with_its_one_count():
    path = Path(__file__).parent / "fixtures" / "version_1" / "tree.safetensors"
    for saved in lt.load(path), lt.load(path, like=lt.load(path)):
        optimizer = saved["optimizer"]
        assert set(map(int, optimizer.counts.values())) == {1}
        state = {k: v for k, v in optimizer.state_dict().items() if not k.startswith("counts")}
        optimizer.load_state_dict(state | {"steps": np.array(7)})
        assert set(map(int, optimizer.counts.values())) == {7}


def test_your_own_update_sees_each_parameter_alone():
    class Normalised(lt.nn.SGD):
        def update(self, weights, gradient, scale, lr, *moments):
            return super().update(weights, gradient / np.linalg.norm(gradient, 2), scale, lr)

    weights = [lt.parameter(np.zeros((2, 2))) for _ in range(2)]
    Normalised(weights, 1.0).step([np.eye(2) * 3, np.eye(2) * 5])
    assert_allclose(weights, [-np.eye(2)] * 2)


def table():
    return lt.nn.Embedding(5, 2, sparse=True, rng=0, dtype=float)


def read(table):
    return lt.sum(table(IDS))


COUNTS = np.array([[1.0], [2], [0], [1], [0]]).repeat(2, 1)


def test_edits_to_a_sparse_gradient_count():
    model = table()
    before, gradient = model.weight.data, lt.grad(read)(model)
    assert lt.sum(gradient.weight).item() == 8
    gradient.weight.values *= 2
    gradient.weight.data[4] = 7
    row = gradient.weight.data[1]
    with pytest.raises(ValueError, match="read-only"):
        gradient.weight.values *= 2
    row[:] = 0
    lt.nn.SGD(model, 1.0).step(gradient)
    assert_allclose(before - model.weight.data, [[2, 2], [0, 0], [0, 0], [2, 2], [7, 7]])


@pytest.mark.parametrize("second", ["plain", "cell"])
@both_ways
def test_a_table_that_is_read_twice_keeps_a_sparse_gradient(prepare, second):
    cell = lt.cell(lambda table, at, h: (table(at), h))
    again = read if second == "plain" else lambda t: lt.sum(cell(t, IDS, init=0.0)[0])
    model = table()
    before = model.weight.data
    gradient = prepare(lt.grad(lambda table: read(table) + 2 * again(table) + read(table)))(model)
    assert isinstance(gradient.weight, SparseRows)
    assert_array_equal(gradient.weight, 4 * COUNTS)
    lt.nn.AdamW(model, 0.1).step(gradient)
    assert_array_equal((model.weight.data != before), COUNTS > 0)


@both_ways
@pytest.mark.parametrize(
    "function",
    [operator.add, lambda a, b: (2 * a - b) / 4, lambda a, b: a * b, lambda a, b: -a + 1],
)
def test_tree_map_keeps_gradients_sparse(prepare, function):
    a, b = lt.grad(read)(table()), lt.grad(lambda t: lt.sum(t([4, 1])))(table())
    found = prepare(lambda a, b: lt.tree_map(function, a, b))(a, b).weight
    assert isinstance(found, SparseRows)
    assert_array_equal(found, function(COUNTS, np.array([[0], [1], [0], [0], [1]])))


def test_adding_sparse_gradients_costs_only_their_rows():
    gradient = SparseRows(np.array([5]), np.ones((1, 4)), 10**7)
    lt.tree_map(operator.add, gradient, gradient)
    tracemalloc.start()
    mean = lt.tree_map(lambda a, b: (a + b) / 2, gradient, gradient)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (mean.values.tolist(), peak < 10**7) == ([[1] * 4], True)


def test_tree_map_over_plain_trees():
    w = lt.parameter(1.0)
    assert lt.tree_map(operator.add, {"a": 1, "b": [2.0]}, {"b": [3], "a": 4}) == {"a": 5, "b": [5]}
    tied = lt.tree_map(lt.parameter, [w, w])
    assert tied[0] is tied[1] is not w
    for other in [w], [w, w]:
        with pytest.raises(ValueError, match="tree 2"):
            lt.tree_map(operator.add, [w, None], other)


def test_gradients_and_maps_work_in_a_step_and_an_export(tmp_path):
    def step(p, x, h):
        w = lt.tree_map(lambda w: w * 2, p)
        h = h + lt.grad(lambda x: lt.sum(x * x * w))(x) + lt.grad(lambda w: lt.sum(w * w))(p)
        return h, h

    cell, w = lt.cell(step), lt.parameter([1.0, 2.0])
    x = lt.LoDTensor.from_sequences([[[1.0, 1.0], [2.0, 2.0]]])
    assert cell(w, x, init=np.zeros(2))[1].data.tolist() == [[16, 32]]
    assert "not fused" not in cell.explain(w, x, init=np.zeros(2))
    assert lt.grad(lambda w: lt.sum(cell(w, x, init=np.zeros(2))[1]))(w).data.tolist() == [16, 16]
    lt.export(tmp_path / "model", lambda x: lt.tree_map(lt.tanh, [x]), x=X)
    assert_allclose(lt.load_model(tmp_path / "model").run({"x": X})[0], np.tanh(X))


X = np.ones((2, 2))


@both_ways
def test_gradients_share_no_memory(prepare, rng):
    lstm, x = lt.nn.LSTM(2, 3, rng=0), rng.normal(size=(2, 1, 2))
    found = prepare(lt.grad(lambda m, a, b: lt.sum(m(a + b)[0]), (0, 1, 2)))(lstm, x, x)
    held = [each.data for each in (*vars(found[0]).values(), *found[1:]) if hasattr(each, "lod")]
    assert len(held) == 6
    for at, each in enumerate(held):
        assert each.flags.writeable
        assert not any(np.shares_memory(each, other) for other in [x, *held[:at]])


@both_ways
def test_a_stored_padding_row_is_read_but_not_trained(prepare):
    ours, theirs = lt.nn.Embedding(5, 16, 1), torch.nn.Embedding(5, 16, 1)
    torch.nn.init.normal_(theirs.weight)
    ours.load_state_dict(theirs.state_dict())
    head = lt.nn.Linear(16, 3)
    rows = theirs(torch.tensor(IDS.data))
    expected = rows.detach().numpy() @ head.weight.data.T + head.bias.data
    assert_allclose(prepare(lambda ids: head(ours(ids)))(IDS).data, expected, atol=1e-5)
    rows.sum().backward()
    assert_array_equal(prepare(lt.grad(read))(ours).weight, theirs.weight.grad)


def test_a_schedule_in_the_template_is_kept(tmp_path):
    w = lt.parameter(0.0)
    lt.save(tmp_path / "run", (w, lt.nn.SGD(w, 0.5)))
    w, optimizer = lt.load(tmp_path / "run", like=(w, lt.nn.SGD(w, lambda step: 3.0)))
    optimizer.step(1.0)
    assert w.item() == -3


@pytest.mark.parametrize("kind", ["tree", "model"])
def test_no_flipped_bit_goes_unnoticed(kind, tmp_path):
    path, w = tmp_path / "file", lt.parameter([1.0, 2.0])
    if kind == "tree":
        lt.save(path, {"w": w, "ids": IDS, "é": 1.5})
    else:
        lt.export(path, lambda x: x * w, x=X)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for bit in at % 8, (at + 3) % 8:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :])
            with pytest.raises(ValueError, match="file"):
                lt.load(path) if kind == "tree" else lt.load_model(path)


@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
def test_a_bfloat16_state_dict_loads(library):
    state = torch.nn.GRU(2, 3).bfloat16().state_dict()
    expected = {name: each.float().numpy() for name, each in state.items()}
    if library == "ml_dtypes":
        state = {k: v.astype(pytest.importorskip(library).bfloat16) for k, v in expected.items()}
    for name, found in lt.nn.GRU.from_state_dict(state).state_dict().items():
        assert_array_equal(found, expected[name], strict=True)


def interrupted(action, handler):
    """Run an action again and again, until a signal arrives at a random moment."""
    before = signal.signal(signal.SIGALRM, handler)
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-4))
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            action()
        time.sleep(0.01)  # the signal may still be on its way
    signal.signal(signal.SIGALRM, before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("how", ["assign", "dense", "sparse"])
def test_an_exception_anywhere_leaves_no_stale_weights(how):
    layer, x = lt.nn.RNN(2, 2, bias=False, dtype=float, rng=0), np.ones((1, 2))
    w, g = layer.weight_ih_l0, np.full((2, 2), 1e-6)
    optimizer = lt.nn.SGD([w, layer.weight_hh_l0], 1.0)
    gradient = SparseRows(np.arange(2), g, 2) if how == "sparse" else g

    def update():
        w.assign(w.data - g) if how == "assign" else optimizer.step([gradient, g])

    update()
    for _ in range(1500):
        expected = x @ w.data.T
        assert np.abs(lt.linear(x, w).data - expected).max() < 1e-12
        assert np.abs(layer.step(x)[0].data - np.tanh(expected)).max() < 1e-12
        interrupted(update, signal.default_int_handler)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_a_step_whole_or_undone():
    weights = [lt.parameter(np.zeros(shape)) for shape in (2, 3, (2, 2))]
    gradients = [np.ones(2), np.ones(3), SparseRows(np.arange(2), np.ones((2, 2)), 2)]
    optimizer = lt.nn.SGD(weights, 1.0, momentum=1.0)
    optimizer.step(gradients)
    for _ in range(1500):
        interrupted(
            lambda: optimizer.step(gradients), lambda *_: signal.raise_signal(signal.SIGINT)
        )
        steps = int(optimizer.steps)
        assert {each for w in weights for each in w.data.flat} == {-steps * (steps + 1) / 2}
        assert set(map(int, optimizer.counts.values())) == {steps}
