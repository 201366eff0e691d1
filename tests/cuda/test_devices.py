"""Moving tensors and modules, and the errors around it."""

import gc
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from lodtensor.jit import arrays
from tests.helpers import assert_trees_close, ragged


@pytest.fixture
def x(rng):
    return ragged(rng, [2, 0, 3], 3, dtype=np.float32)


def output_of(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_a_tensor_goes_there_and_back(x):
    there = x.to("cuda")
    assert (x.device, there.device) == ("cpu", "cuda")
    assert there.to("cuda") is there
    assert x.to("cpu") is x
    assert there.lod is x.lod
    assert_trees_close(there.to("cpu"), x, 0)
    assert_trees_close(pickle.loads(pickle.dumps(there)).to("cpu"), x, 0)
    assert repr(there) == repr(x).replace("3],\n", '3], device="cuda",\n', 1)
    assert float(lt.sum(there)) == pytest.approx(x.data.sum(), abs=1e-5)


def test_arrays_on_the_gpu_are_shared(x):
    rows = x.to("cuda").data
    assert lt.LoDTensor(rows, x.lod).data is rows
    assert lt.LoDTensor.from_lengths(rows, arrays.beside(rows, x.lengths())).data is rows
    assert lt.tanh(rows).device == "cuda"


def test_conversions_stay_on_the_gpu(x):
    there = x.to("cuda")
    padded = there.to_padded(-1)
    assert_array_equal(padded.get(), x.to_padded(-1))
    from_padded = lt.LoDTensor.from_padded(padded, x.lengths())
    for again in (from_padded, lt.LoDTensor.from_sequences(there.to_sequences())):
        assert again.device == "cuda"
        assert_trees_close(again.to("cpu"), x, 0)


def test_a_module_moves_in_place(x):
    model = lt.nn.Module()
    model.layers = [lt.nn.LSTM(3, 4, rng=0)]
    model.tied, model.mask = model.layers[0].weight_hh_l0, (np.ones(4, np.float32),)
    layer, weight, state = model.layers[0], model.tied, model.state_dict()
    expected = layer(x)[0].data
    assert model.to("cuda") is model
    assert (model.layers[0], model.tied.device) == (layer, "cuda")
    assert model.tied is weight is layer.weight_hh_l0
    assert_allclose((layer(x.to("cuda"))[0] * model.mask[0]).to("cpu").data, expected, atol=1e-6)
    model.load_state_dict({name: value * 2 for name, value in state.items()})
    assert weight.device == "cuda"
    assert_array_equal(model.state_dict()["mask.0"], 2)
    assert not np.allclose(layer(x.to("cuda"))[0].to("cpu").data, expected)
    model.load_state_dict(state)
    assert_array_equal(model.to("cpu").layers[0](x)[0].data, expected)


def test_a_parameter_keeps_a_private_copy():
    rows = lt.LoDTensor(np.ones(2)).to("cuda").data
    weight = lt.parameter(rows)
    rows[...] = 5
    weight.assign(weight * 2)
    assert type(weight.to("cpu")) is lt.Parameter
    assert_array_equal(weight.to("cpu"), [2, 2])


@pytest.mark.parametrize(
    "call",
    [
        lambda here, there: here + there,
        lambda here, there: there @ np.ones((3, 3), np.float32),
        lambda here, there: lt.sequence_concat([there, here]),
        lambda here, there: lt.embedding(lt.argmax(there), here.rows()),
        lambda here, there: lt.nn.GRU(3, 4)(there),
        lambda here, there: lt.nn.GRU(3, 4).to("cuda")(here),
        lambda here, there: lt.nn.GRU(3, 4).to("cuda")(there, np.zeros((1, 3, 4), np.float32)),
        lambda here, there: lt.compile(lambda a, b: a * b)(here, there),
        lambda here, there: lt.nn.SGD(lt.parameter(here.data)).step(there.data),
    ],
)
def test_mixed_devices_raise(call, x):
    with pytest.raises(ValueError, match=r'is on "c\w+", but .* is on "c\w+".*\.to\("cuda"\)'):
        call(x, x.to("cuda"))


def test_numpy_gets_no_silent_copy(x):
    with pytest.raises(TypeError, match=r'Use \.to\("cpu"\)'):
        np.asarray(x.rows().to("cuda"))


def test_an_unknown_device_raises(x):
    with pytest.raises(ValueError, match="device is 'cuda:1', but must be one of"):
        x.to("cuda:1")


def test_offsets_are_sent_once_and_freed_with_the_tensor(rng, simulated):
    kept = arrays.gpu()._kept
    x = ragged(rng, [2, 0, 3], 3, dtype=np.float32).to("cuda")
    gc.collect()
    before = len(kept)
    lt.sequence_reverse(lt.sequence_softmax(x))
    assert simulated.writes == [15, 4]
    del x
    assert len(kept) == before


def test_a_kernel_comes_back_from_disk(simulated):
    from lodtensor.jit.cuda import draws, items, launch
    from tests.cuda import assembly

    kinds = (np.dtype(np.uint64), 0), (np.dtype(np.uint64), 0), (np.dtype(bool), 1)
    first = items._kernel(draws.draw.body, kinds)
    second = launch.GpuKernel(first.function, first.signature)
    assert assembly.ptx_of(first) == assembly.ptx_of(second)
    assert second.compiled.type_annotation is None  # which only compiling leaves


def test_the_cpu_needs_nothing_of_cuda():
    code = """
        import sys, numpy, lodtensor as lt
        lt.nn.Linear(2, 2).to("cpu").weight.to("cpu") + 1
        print([name for name in sys.modules if name.startswith(("cupy", "numba.cuda", "cuda"))
               or name.startswith("lodtensor.jit.cuda")])
    """
    assert output_of(code) == "[]\n"


def test_a_missing_extra_and_a_missing_driver_say_what_to_do():
    code = """
        import sys
        from unittest import mock
        import lodtensor as lt

        class NoDriver(RuntimeError):
            pass

        driverless = mock.Mock()
        driverless.cuda.runtime.CUDARuntimeError = NoDriver
        driverless.cuda.Device.side_effect = NoDriver("cudaErrorInsufficientDriver")
        for sys.modules["cupy"] in (None, driverless):
            try:
                lt.LoDTensor([1.0]).to("cuda")
            except Exception as error:
                print(type(error).__name__, error)
    """
    extra, driver = output_of(code).splitlines()
    assert extra.startswith("ImportError")
    assert 'pip install ".[cuda]"' in extra
    assert driver.startswith("RuntimeError")
    assert "cudaErrorInsufficientDriver. Check that nvidia-smi" in driver
