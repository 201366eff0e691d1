"""PyTorch's tensors and modules on the GPU."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

import lodtensor as lt
from lodtensor.interop import torch as modules
from lodtensor.interop.torch import autograd, data
from lodtensor.jit import arrays


@pytest.fixture
def device(is_simulated, monkeypatch):
    """With no card, PyTorch keeps its tensors on the host and our side sees them on the GPU."""
    if not is_simulated:
        return "cuda"
    from tests.cuda.stand_in import ndarray

    monkeypatch.setattr(autograd, "array_of", lambda x: ndarray(x.numpy(force=True), base=x))
    monkeypatch.setattr(autograd, "torch_context", lambda _: data.torch_memory(torch.device("cpu")))
    return "cpu"


@pytest.fixture
def side_stream(is_simulated):
    """PyTorch on a stream of its own, where work on any other would run ahead of its inputs."""
    if is_simulated:
        pytest.skip("needs PyTorch on a card")
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


def results(module, x):
    """Outputs, last states and all gradients, on the host."""
    is_packed = isinstance(x, tuple)
    rows = (x.data if is_packed else x).requires_grad_()
    y, (h, c) = module(x)
    y = y.data if is_packed else y
    assert y.device == rows.device
    gradients = torch.autograd.grad(y.square().sum() + c.sum(), [rows, *module.parameters()])
    return [each.detach().cpu() for each in (y, h, c, *gradients)]


def twins():
    torch.manual_seed(0)
    theirs, ours = torch.nn.LSTM(3, 4), modules.LSTM(3, 4)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def packed():
    generator = torch.Generator().manual_seed(0)
    return pack_sequence([torch.randn(n, 3, generator=generator) for n in (1, 3, 2)], False)


@pytest.mark.parametrize("make", [packed, lambda: torch.linspace(-1, 1, 12).reshape(2, 2, 3)])
def test_a_module_matches_pytorch(make, device):
    ours, theirs = twins()
    assert_close(results(ours.to(device), make().to(device)), results(theirs, make()))


@pytest.mark.parametrize("records", [False, True])
def test_results_and_gradients_have_storage_of_pytorchs_own(records, device):
    module, x = twins()[0].to(device), packed().to(device)
    with torch.set_grad_enabled(records):
        y, states = module(x)
    gradients = torch.autograd.grad(y.data.sum(), list(module.parameters())) if records else ()
    # Borrowed memory, such as DLPack's, cannot be resized.
    assert all(each.untyped_storage().resizable() for each in (y.data, *states, *gradients))


def test_a_module_runs_on_the_callers_stream(side_stream):
    ours, theirs = twins()
    ours, x = ours.cuda(), packed().to("cuda")
    results(ours, x)  # compiling would hide a race
    x = torch.linspace(-1, 1, 12).reshape(2, 2, 3)
    late = x.cuda()
    torch.cuda._sleep(200_000_000)
    assert_close(results(ours, late * 2), results(theirs, x * 2))


def test_tensors_come_and_go_with_no_copy(side_stream):
    rows = torch.arange(6.0, device="cuda").reshape(3, 2)
    x = lt.LoDTensor.from_lengths(rows, [1, 2])
    assert arrays.gpu().address(x.data) == rows.data_ptr()
    assert x.to_jagged().values().data_ptr() == rows.data_ptr()
    assert lt.LoDTensor.from_packed(x.to_packed()).device == "cuda"
    total = torch.from_dlpack(lt.sequence_pool(x, "sum").data)
    assert np.array_equal(total.cpu(), [[0, 1], [6, 8]])
