"""The PyTorch modules and converters, against PyTorch itself."""

import copy
import gc
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lodtensor as lt
from lodtensor.core import tree
from lodtensor.interop import torch as ours
from lodtensor.interop.torch.autograd import TorchCall
from lodtensor.nn import cells
from tests.helpers import assert_trees_close, ragged

LENGTHS = [3, 1, 6, 3]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pair(kind, *args, **options):
    """Our module and PyTorch's, from the same seed."""
    modules = []
    for source in (ours, torch.nn):
        torch.manual_seed(1)
        modules.append(getattr(source, kind)(*args, **options))
    return modules


def packed(lengths=LENGTHS, width=5, dtype=torch.float32):
    is_sorted = lengths == sorted(lengths, reverse=True)
    return pack_sequence([torch.randn(n, width, dtype=dtype) for n in lengths], is_sorted)


def rows_of(x):
    return x.data if isinstance(x, PackedSequence) else x


def results_and_gradients(module, x, *state):
    y, last = module(x, *state)
    outputs = [rows_of(y), *tree.flatten(last)[0]]
    loss = sum((each * torch.arange(each.numel()).view(each.shape).cos()).sum() for each in outputs)
    inputs = [rows_of(x), *tree.flatten(state)[0], *module.parameters()]
    return y, last, torch.autograd.grad(loss, inputs)


INPUTS = {
    "packed": lambda: packed(dtype=torch.float64),
    "sorted": lambda: packed([6, 3, 3, 1], dtype=torch.float64),
    "dense": lambda: torch.randn(5, 4, 4, dtype=torch.float64).permute(1, 2, 0),
    "one": lambda: torch.randn(6, 5, dtype=torch.float64),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 3, "batch_first": True}),
        ("GRU", {"num_layers": 2, "bias": False, "batch_first": True}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_values_and_gradients_match_pytorch(kind, options, form, has_state):
    module, peer = pair(kind, 5, 7, dtype=torch.float64, **options)
    assert_close(module.state_dict(), peer.state_dict(), rtol=0, atol=0)
    assert repr(module) == repr(peer)
    x = INPUTS[form]()
    rows_of(x).requires_grad_()
    state = tree.map_leaves(lambda each: torch.randn_like(each).requires_grad_(), peer(x)[1])
    arguments = (x, state) if has_state else (x,)
    expected = results_and_gradients(peer, *arguments)
    assert_close(results_and_gradients(module, *arguments), expected, rtol=1e-10, atol=1e-10)
    with torch.inference_mode():
        assert_close(module(*arguments), expected[:2], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_training_loop_gives_the_same_losses(kind):
    def losses(rnn):
        torch.manual_seed(2)
        table, out = torch.nn.Embedding(9, 5), torch.nn.Linear(16, 9)
        weights = [*table.parameters(), *rnn.parameters(), *out.parameters()]
        optimizer = torch.optim.SGD(weights, lr=1.0, momentum=0.9)
        for _ in range(30):
            words = pack_sequence([torch.randint(9, (n,)) for n in LENGTHS], enforce_sorted=False)
            y, _ = rnn(words._replace(data=table(words.data)))
            loss = torch.nn.functional.cross_entropy(out(y.data), words.data)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 0.2)
            optimizer.step()
            yield loss.item()

    found, expected = (list(losses(m)) for m in pair(kind, 5, 8, 2, bidirectional=True))
    assert found == pytest.approx(expected, rel=1e-4)
    assert found[-1] < 0.7 * found[0]


def test_no_two_gradients_share_memory():
    module = ours.LSTM(5, 7)
    module(packed())[0].data.sum().backward()
    before = module.bias_hh_l0.grad.clone()
    module.bias_ih_l0.grad.zero_()
    assert before.any()
    assert_close(module.bias_hh_l0.grad, before)


@pytest.mark.parametrize(
    "update",
    [
        lambda m: m.weight_hh_l0.data.mul_(2),
        lambda m: m.weight_hh_l0.detach().numpy().fill(0.1),
        lambda m: setattr(m.weight_hh_l0, "data", m.weight_hh_l0.data * 2),
        lambda m: setattr(m, "weight_hh_l0", torch.nn.Parameter(m.weight_hh_l0 * 2)),
        lambda m: torch.nn.utils.parametrize.register_parametrization(
            m, "weight_hh_l0", torch.nn.Sigmoid()
        ),
    ],
)
def test_every_update_of_a_weight_is_seen(update):
    (module, peer), x = pair("LSTM", 5, 7), packed()
    module(x)
    update(module), update(peer)
    assert_close(module(x), peer(x))


@pytest.mark.parametrize("changed", ["weight", "input", "state"])
def test_a_stale_gradient_raises(changed):
    module, x, h = ours.GRU(5, 7), torch.randn(3, 2, 5), torch.randn(1, 2, 7)
    loss = module(x, h)[0].sum()
    with torch.no_grad():
        {"weight": module.weight_hh_l0, "input": x, "state": h}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_output_may_be_changed_in_place():
    x = torch.randn(3, 2, 5)
    found, expected = (
        torch.autograd.grad(m(x)[0].mul_(3).sum(), m.weight_hh_l0) for m in pair("GRU", 5, 7)
    )
    assert_close(found, expected)


def test_backward_frees_the_call_unless_the_graph_is_retained():
    def calls():
        gc.collect()
        return sum(type(each) is TorchCall for each in gc.get_objects())

    module, before = ours.LSTM(5, 7), calls()
    loss = module(packed())[1][1].sum()
    loss.backward(retain_graph=True)
    assert calls() == before + 1
    once = module.weight_ih_l0.grad.clone()
    loss.backward()
    assert_close(module.weight_ih_l0.grad, 2 * once)
    assert calls() == before
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_second_derivative_raises():
    module, x = ours.GRU(5, 7), torch.randn(3, 2, 5, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(module(x)[0].sum(), x, create_graph=True)


def test_dropout_follows_the_mode_and_pytorchs_seed():
    (module, peer), x = pair("LSTM", 5, 7, 2, dropout=0.5), packed()
    torch.manual_seed(3)
    first, second = module(x)[0].data, module(x)[0].data
    torch.manual_seed(3)
    assert torch.equal(module(x)[0].data, first)
    assert not torch.equal(first, second)
    assert_close(module.eval()(x), peer.eval()(x))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: pickle.loads(pickle.dumps(m))(x),
        lambda m, x: copy.deepcopy(m)(input=x, hx=None),
        lambda m, x: checkpoint(m, x, use_reentrant=False),
        lambda m, x: torch.compile(m, backend="eager")(x),
        lambda m, x: torch.func.functional_call(m, dict(m.named_parameters()), x),
        lambda m, x: torch.autocast("cpu")(m)(x.bfloat16()),
    ],
)
def test_a_module_works_under_pytorchs_tools(call):
    (module, peer), x = pair("GRU", 5, 7), torch.randn(3, 2, 5).bfloat16().float().requires_grad_()
    y, expected = call(module, x)[0], peer(x)[0]
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(torch.ones(3, 2, 4)), RuntimeError, "input_size"),
        (lambda m: m(torch.ones(5)), ValueError, "one 2-D sequence"),
        (lambda m: m(torch.ones(3, 2, 5).double()), ValueError, "dtype"),
        (lambda m: m(torch.ones(3, 2, 5), torch.ones(1, 3, 7)), RuntimeError, "hidden size"),
        (lambda m: m(torch.ones(3, 2, 5, device="meta")), ValueError, "on the CPU only"),
        (lambda m: m.half()(torch.ones(3, 2, 5).half()), TypeError, "float32 or float64"),
        (lambda m: torch.jit.trace(m, torch.ones(3, 2, 5)), RuntimeError, "cannot trace"),
        (lambda m: m(PackedSequence(torch.ones(3, 5), torch.tensor([2, 2]))), ValueError, "add up"),
        (lambda m: m(packed()._replace(sorted_indices=torch.arange(3))), ValueError, "once"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call(ours.GRU(5, 7))


@pytest.mark.parametrize("form", INPUTS)
def test_a_wrapped_cell_matches_the_layer_it_spells(form):
    peer = torch.nn.LSTM(5, 7, dtype=torch.float64)
    p = {name.removesuffix("_l0"): value for name, value in peer.state_dict().items()}
    module = ours.Recurrent(cells.lstm, p, init=(np.zeros(7), np.zeros(7)))
    assert list(module.state_dict()) == list(p)
    x = INPUTS[form]()
    rows_of(x).requires_grad_()
    y, (h, c), gradients = results_and_gradients(peer, x)
    found = results_and_gradients(pickle.loads(pickle.dumps(module)), x)
    assert_close(found, (y, (h[0], c[0]), gradients))


@lt.cell
def attending(p, x, h, context):
    h = lt.tanh(p["table"][x["word"]] * x["gain"] + h @ p["w"] + lt.sum(context, axis=0))
    return {"h": lt.dropout(h, 0.5, p["rng"]), "best": lt.argmax(h)}, h


def test_a_wrapped_cell_takes_trees_context_resets_and_a_learned_start(rng):
    p = {"table": rng.normal(size=(9, 5)), "w": rng.normal(size=(5, 5)), "rng": rng}
    module = ours.Recurrent(attending, p, torch.nn.Parameter(torch.randn(5).double())).eval()
    words = lt.LoDTensor.from_lengths(rng.integers(9, size=13), LENGTHS)
    x = {"word": words, "gain": ragged(rng, LENGTHS, 1)}
    given = {"context": ragged(rng, [2, 4, 1, 1], 5), "reset": words > 6}
    torch_x, torch_given = tree.map_leaves(ours.to_packed, (x, given))

    def run(init):
        return attending(p | {"rng": None}, x, init=init, reverse=True, **given)

    init = module.init.detach().numpy()
    y, h = module(torch_x, reverse=True, **torch_given)
    assert_trees_close(({k: ours.from_packed(v) for k, v in y.items()}, h.detach()), run(init))
    h.sum().backward()
    assert_trees_close(module.init.grad, lt.grad(lambda init: lt.sum(run(init)[1]))(init))
    assert (module.train()(torch_x, **torch_given)[0]["h"].data == 0).any()


class Encoded(torch.utils.data.Dataset):
    def __init__(self, module):
        self.module, self.batches = module, [packed([40] * n, 64) for n in (30, 2, 17)]

    def __getitem__(self, at):
        with torch.no_grad():
            return self.module(self.batches[at])[0].data


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_module_runs_in_data_loader_workers(start, threads):
    threads(2)
    data = Encoded(ours.LSTM(64, 64))
    expected = [data[at] for at in range(3)]  # our threads are running before the fork
    loader = torch.utils.data.DataLoader(
        data, None, sampler=range(3), num_workers=2, multiprocessing_context=start, timeout=200
    )
    assert_close(list(loader), expected, rtol=0, atol=0)


def train(module, seeds):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        for seed in seeds:
            torch.manual_seed(10 * step + seed)
            (module(packed())[0].data.square().sum() / len(seeds)).backward()
        optimizer.step()


def train_one_rank(rank, folder, finished):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    module = pair("LSTM", 5, 7)[0]
    module.weight_hh_l0.data.add_(rank)  # the first rank's weights must replace these
    train(torch.nn.parallel.DistributedDataParallel(module), [rank])
    torch.save(module.state_dict(), folder / f"{rank}.pt")
    finished.wait()
    # Gloo's threads outlive their group, and abort a process if they free a tensor while the
    # interpreter shuts down. That happens with PyTorch's own layers too.
    os._exit(0)


def test_distributed_data_parallel_equals_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    finished = torch.multiprocessing.get_context("spawn").Barrier(2)
    torch.multiprocessing.spawn(train_one_rank, (tmp_path, finished), nprocs=2)
    peer = pair("LSTM", 5, 7)[1]
    train(peer, [0, 1])
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), peer.state_dict())


@pytest.mark.parametrize("lengths", [[1], [4, 4], LENGTHS])
@pytest.mark.parametrize("row_shape", [(), (2, 3)])
def test_packed_sequences_convert_both_ways(lengths, row_shape, rng):
    x = ragged(rng, lengths, *row_shape)
    sequences = list(map(torch.from_numpy, x.to_sequences()))
    assert_close(unpack_sequence(ours.to_packed(x)), sequences, rtol=0, atol=0)
    assert_trees_close(ours.from_packed(pack_sequence(sequences, enforce_sorted=False)), x, 0)


@pytest.mark.parametrize("lengths", [[2, 0, 5], [0], []])
def test_jagged_tensors_share_their_rows(lengths, rng):
    x = ragged(rng, lengths, 3)
    jagged = ours.to_jagged(x)
    assert jagged.offsets().diff().tolist() == lengths
    assert_trees_close(back := ours.from_jagged(jagged), x, 0)
    assert np.shares_memory(back.data, x.data) or not x.data.size


def test_a_jagged_tensor_with_gaps_is_copied():
    padded, starts, lengths = torch.randn(2, 5, 3), torch.tensor([1, 0]), torch.tensor([2, 4])
    x = ours.from_jagged(torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged))
    assert x.lengths().tolist() == [2, 4]
    assert_array_equal(x.data, torch.cat([padded[0, 1:3], padded[1, :4]]))


def test_read_only_rows_are_not_handed_to_pytorch():
    weights = lt.parameter(np.ones((3, 2)))
    ours.to_jagged(lt.LoDTensor.from_lengths(weights.data, [1, 2])).values().zero_()
    assert weights.data.all()


def test_converters_refuse_what_does_not_fit(rng):
    with pytest.raises(ValueError, match="sequence 1 is empty"):
        ours.to_packed(ragged(rng, [2, 0]))
    with pytest.raises(ValueError, match="exactly one level"):
        ours.to_jagged(ragged(rng, [[2], [1, 2]]))
    with pytest.raises(ValueError, match="ragged in axis 1"):
        ours.from_jagged(ours.to_jagged(ragged(rng, [1, 2], 3)).transpose(1, 2))
    with pytest.raises(TypeError, match="layout=torch.jagged"):
        ours.from_jagged(torch.ones(2, 3))
    with pytest.raises(TypeError, match="must be a PackedSequence"):
        ours.from_packed(torch.ones(2, 3))
