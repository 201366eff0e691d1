"""Compiling a kernel as a launch would, with no driver, and reading what the assembler says."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import numba
from cuda.bindings import nvjitlink
from numba.cuda import codegen, dispatcher
from numba.cuda.cudadrv.libs import get_cudalib

from lodtensor.jit.cuda import launch, memory

TARGETS = 80, 90

real_launch = launch.GpuKernel.__call__
checked = set()


@contextlib.contextmanager
def no_driver():
    """Lets the product's own route run, and gives the call that would start the kernel."""
    capability = divmod(int(memory.card().capability), 10)
    device, loaded = SimpleNamespace(compute_capability=capability), mock.Mock()
    library = codegen.CUDACodeLibrary
    with (
        mock.patch.object(dispatcher, "get_current_device", return_value=device),
        mock.patch.object(dispatcher._Kernel, "bind"),
        mock.patch.object(library, "_ensure_cc", return_value=capability),
        mock.patch.object(library, "get_cufunc", return_value=loaded),
        mock.patch.object(launch, "driver", mock.Mock()),
        mock.patch.object(launch, "_stream"),
        mock.patch.object(launch, "LaunchConfig"),
        mock.patch.object(launch, "launch") as start,
    ):
        yield start


def ptx_of(kernel):
    with no_driver():
        return kernel.compiled.library.get_asm_str()


def assemble(ptx, target):
    """The assembler's report."""
    options, code = [f"-arch=sm_{target}", "-Xptxas=-v", "-no-cache"], ptx.encode()
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), "kernel")
        if "cudaCGSynchronize" in ptx:
            runtime = get_cudalib("cudadevrt", static=True)
            nvjitlink.add_file(linker, nvjitlink.InputType.LIBRARY, runtime)
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return log.decode()


def check(kernel, *configuration):
    """Everything about a launch short of running it, once for each kernel."""
    if kernel in checked:
        return
    with no_driver() as start:
        real_launch(kernel, *configuration)
    ptx = ptx_of(kernel)
    # A Python integer goes as a pointer.
    sizes = [{int: 8, bool: 1}.get(type(v)) or v.itemsize for v in start.call_args.args[3:]]
    header = re.search(r"\.entry[^)]*", ptx)[0]
    assert sizes == [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+) ", header)]
    targets = [each for each in TARGETS if each >= int(memory.card().capability)]
    assert_lean(kernel, ptx, [assemble(ptx, each) for each in targets])
    checked.add(kernel)


def assert_lean(kernel, ptx, reports):
    if numba.types.CPointer(numba.float64) not in kernel.signature:
        assert not re.findall(r".*\.f64.*", ptx), "float64 in a kernel that has no such array"
    for report in reports:
        assert set(re.findall(r"(\d+) bytes (?:stack|spill)", report)) == {"0"}, report
