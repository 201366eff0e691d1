"""The GPU of these tests: a card with --gpu, and otherwise the simulator.

In the simulator, every kernel that is launched is also compiled and assembled for real cards.
"""

import sys
from unittest import mock

import pytest

from lodtensor.jit import arrays
from tests.cuda import stand_in

if sys.platform == "darwin":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def is_simulated(request):
    return not request.config.getoption("--gpu")


@pytest.fixture(scope="package", autouse=True)
def gpu(is_simulated, request):
    if not is_simulated:
        try:
            arrays.gpu()
        except (ImportError, RuntimeError) as error:
            pytest.exit(str(error), returncode=1)
        if request.config.getoption("--no-pool"):  # a pool hides overruns from the sanitizer
            sys.modules["cupy"].cuda.set_allocator(None)
        yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", stand_in)
        arrays.gpu()
        from lodtensor.jit.cuda.launch import GpuKernel
        from tests.cuda import assembly, simulator

        def launch(kernel, *configuration):
            assembly.check(kernel, *configuration)
            simulator.launch(kernel, *configuration)

        patch.setattr("lodtensor.jit.cuda.scratch.THREADS", simulator.SMALL[0])
        patch.setattr(GpuKernel, "__call__", launch)
        patch.setattr(GpuKernel, "widest_grid", property(simulator.widest_grid))
        yield
    arrays.gpu.cache_clear()
    arrays.gpu_in_use = False


@pytest.fixture
def simulated(is_simulated):
    """The stand-in for CuPy, with no transfers noted yet, for tests that look inside it."""
    if not is_simulated:
        pytest.skip("only the simulator can show this")
    stand_in.reads.clear()
    stand_in.writes.clear()
    return stand_in


@pytest.fixture
def on_a_card(is_simulated):
    if is_simulated:
        pytest.skip("too slow for the simulator")


@pytest.fixture
def loops():
    """Lists the time loops that have been launched."""
    from lodtensor.jit.cuda.time_loop import TimeLoop

    with mock.patch.object(
        TimeLoop, "__call__", autospec=True, side_effect=TimeLoop.__call__
    ) as spy:
        yield lambda: [each.args[0] for each in spy.call_args_list if each.args[0].carries]
