"""LSTM, GRU and RNN against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import lodtensor as lt
from lodtensor.core import tree
from tests.helpers import assert_trees_close, ragged

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

TOLERANCE = {np.float32: 1e-5, np.float64: 1e-12}
CASES = [
    ("LSTM", (5, 7), {}),
    ("LSTM", (1, 1), {}),
    ("LSTM", (33, 100), {"num_layers": 2, "bidirectional": True}),
    ("LSTM", (8, 32), {"bias": False}),
    ("LSTM", (6, 19), {"proj_size": 5, "num_layers": 2, "bidirectional": True}),
    ("GRU", (5, 7), {"num_layers": 3}),
    ("GRU", (16, 48), {"bidirectional": True, "bias": False}),
    ("RNN", (3, 17), {"bidirectional": True}),
    ("RNN", (3, 17), {"nonlinearity": "relu", "num_layers": 2}),
]
each_case = pytest.mark.parametrize(("kind", "sizes", "options"), CASES)


def twins(kind, sizes, options, dtype=np.float64):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*sizes, **options).to(getattr(torch, dtype.__name__))
    unseen = {k: v for k, v in options.items() if k in ("nonlinearity", "batch_first")}
    return getattr(lt.nn, kind).from_state_dict(theirs.state_dict(), **unseen), theirs


def random_state(layer, batch, rng):
    count = layer.num_layers * (1 + layer.bidirectional)
    state = [rng.normal(size=(count, batch, n)).astype(layer.dtype) for n in layer.state_sizes]
    return tuple(state) if len(state) > 1 else state[0]


def leaves(values):
    return tree.flatten(values)[0]


def run_torch(module, rows, lengths, state):
    y, last = module(pack_sequence(rows.split(lengths), enforce_sorted=False), state)
    return torch.cat(unpack_sequence(y)), last


@each_case
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("has_state", [False, True])
def test_outputs_and_states(kind, sizes, options, dtype, has_state, rng):
    ours, theirs = twins(kind, sizes, options, dtype)
    lengths = rng.integers(1, 30, 23).tolist()
    x = ragged(rng, lengths, sizes[0], dtype=dtype)
    state = random_state(ours, 23, rng) if has_state else None
    with torch.no_grad():
        expected = run_torch(
            theirs, torch.tensor(x.data), lengths, tree.map_leaves(torch.tensor, state)
        )
    y, last = ours(x, state)
    assert y.lod is x.lod
    assert y.dtype == dtype
    for found, wanted in zip(leaves((y, last)), leaves(expected), strict=True):
        assert_allclose(found.data, wanted, rtol=0, atol=TOLERANCE[dtype])


@each_case
def test_gradients(kind, sizes, options, rng):
    ours, theirs = twins(kind, sizes, options)
    lengths = [4, 9, 1, 6, 9, 2, 3]
    x, state = ragged(rng, lengths, sizes[0]), random_state(ours, 7, rng)

    def loss(layer, x, state):
        return sum(lt.sum(lt.tanh(each + 0.3)) for each in leaves(layer(x, state)))

    d_layer, *d_inputs = lt.grad(loss, argnums=(0, 1, 2))(ours, x, state)
    rows, start = tree.map_leaves(lambda a: torch.tensor(a, requires_grad=True), (x.data, state))
    results = run_torch(theirs, rows, lengths, start)
    sum((each + 0.3).tanh().sum() for each in leaves(results)).backward()
    for name, weight in theirs.named_parameters():
        assert_allclose(getattr(d_layer, name).data, weight.grad, atol=1e-10)
    for found, wanted in zip(leaves(d_inputs), leaves((rows, start)), strict=True):
        assert_allclose(found.data, wanted.grad, atol=1e-10)


@pytest.mark.parametrize("batch_first", [False, True])
def test_dense_input(batch_first, rng):
    options = {"bidirectional": True, "num_layers": 2, "batch_first": batch_first}
    ours, theirs = twins("LSTM", (5, 7), options)
    x = rng.normal(size=(4, 9, 5))
    with torch.no_grad():
        expected = theirs(torch.tensor(x))
    assert_trees_close(ours(x), expected, 1e-12)
    assert_trees_close(lt.vjp(ours, x)[0], expected, 1e-12)


@each_case
def test_the_general_path_gives_the_same_bits_as_the_direct_one(kind, sizes, options, rng):
    layer, _ = twins(kind, sizes, options)
    x, state = ragged(rng, [[2, 0, 2], [3, 0, 5, 1]], sizes[0]), random_state(layer, 4, rng)
    assert_trees_close(layer(x, state, rng=rng), layer(x, state), 0)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_steps_equal_the_whole_sequence(kind, rng):
    layer = getattr(lt.nn, kind)(5, 7, num_layers=2, rng=0)
    x = rng.normal(size=(6, 3, 5))
    whole, last = layer(x)
    state = None
    for t in range(6):
        y, state = layer.step(x[t], state)
        assert_array_equal(y, whole[t])
    assert_trees_close(state, last, 0)


def test_input_is_cast_to_the_layers_dtype():
    layer = lt.nn.GRU(2, 3, rng=0)
    counts = lt.LoDTensor.from_sequences([[[1, 2], [3, 4]]])
    assert layer(counts)[0].dtype == np.float32
    assert_trees_close(layer(counts), layer(counts.astype(np.float64)), 0)


def test_state_dict_goes_back_into_pytorch():
    ours, theirs = twins("LSTM", (6, 19), {"proj_size": 5, "bidirectional": True})
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_trees_close(ours.state_dict(), theirs.state_dict(), 0)
    assert lt.nn.LSTM.from_state_dict(dict(theirs.named_parameters())).proj_size == 5


def test_dropout_between_layers_needs_a_generator(rng):
    layer, x = lt.nn.GRU(5, 7, 2, dropout=1.0, rng=0), ragged(rng, [3, 2], 5)
    top = {k.replace("l1", "l0"): v for k, v in layer.state_dict().items() if "l1" in k}
    on_zeros = lt.nn.GRU.from_state_dict(top)(lt.LoDTensor(np.zeros((5, 7)), x.lod))[0]
    assert_trees_close(layer(x, rng=rng)[0], on_zeros, 0)
    assert not np.allclose(layer(x)[0].data, on_zeros.data)


@pytest.mark.parametrize(
    ("x", "state", "message"),
    [
        (np.zeros((4, 5)), None, r"from_sequences.*\.step"),
        (np.zeros((4, 2, 6)), None, "width 6, but input_size is 5"),
        (np.zeros((4, 2, 5)), (np.zeros((1, 3, 7)),) * 2, r"\(1, 3, 7\).*\(1, 2, 7\)"),
        (np.zeros((4, 2, 5)), (np.zeros((1, 1, 7)),) * 2, r"\(1, 1, 7\).*\(1, 2, 7\)"),
        (np.zeros((4, 2, 5)), np.zeros((2, 1, 2, 7)), "a tuple of 2 arrays"),
        (lt.LoDTensor.from_sequences([[1.0, 2.0, 3.0, 4.0, 5.0]]), None, "ragged"),
    ],
)
def test_bad_input(x, state, message):
    with pytest.raises(ValueError, match=message):
        lt.nn.LSTM(5, 7)(x, state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("bias_hh_l0"), r"missing \['bias_hh_l0'\]"),
        (lambda d: d.pop("weight_ih_l0"), "weight_ih_l0 is missing"),
        (lambda d: d.update(extra=np.zeros(1)), r"unknown keys \['extra'\]"),
        (lambda d: d.update(weight_hh_l0=np.zeros((28, 6))), r"weight_hh_l0 has shape \(28, 6\)"),
    ],
)
def test_bad_state_dict(change, message):
    state = lt.nn.LSTM(5, 7).state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        lt.nn.LSTM.from_state_dict(state)


def test_a_bidirectional_layer_cannot_step():
    with pytest.raises(ValueError, match="whole sequences"):
        lt.nn.GRU(5, 7, bidirectional=True).step(np.zeros((1, 5)))
