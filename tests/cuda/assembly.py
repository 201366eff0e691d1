"""Compiling a kernel as a launch would, with no driver, and reading what the assembler says."""

import functools
import re
from types import SimpleNamespace
from unittest import mock

import numba
from cuda.bindings import nvjitlink
from numba.cuda import codegen, dispatcher

from lodtensor.jit.cuda import launch

TARGETS = "sm_80", "sm_90"
OLDEST = 8, 0


def ptx_of(kernel):
    """The product's own route, up to the point where the code would be loaded on a card."""
    device, loaded = SimpleNamespace(compute_capability=OLDEST), SimpleNamespace(handle=0)
    library = codegen.CUDACodeLibrary
    with (
        mock.patch.object(dispatcher, "get_current_device", return_value=device),
        mock.patch.object(dispatcher._Kernel, "bind"),
        mock.patch.object(library, "_ensure_cc", return_value=OLDEST),
        mock.patch.object(library, "get_cufunc", return_value=loaded),
        mock.patch.object(launch, "driver"),
    ):
        return kernel.compiled.library.get_asm_str()


def assemble(ptx, target):
    """The assembler's report."""
    options, code = [f"-arch={target}", "-Xptxas=-v", "-no-cache"], ptx.encode()
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, code, len(code), "kernel")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return log.decode()


@functools.cache
def check(kernel):
    ptx = ptx_of(kernel)
    if numba.types.CPointer(numba.float64) not in kernel.signature:
        assert not re.findall(r".*\.f64.*", ptx), "float64 in a kernel that has no such array"
    for target in TARGETS:
        report = assemble(ptx, target)
        assert set(re.findall(r"(\d+) bytes (?:stack|spill)", report)) == {"0"}, report
