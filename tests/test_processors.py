"""One source for every vector width: run where this machine can, and emitted where it cannot."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lodtensor.jit.cpu import target

ROOT = Path(__file__).parent.parent
SELECTION = [
    *("tests/test_layers.py", "tests/test_dense_ops.py", "tests/test_cell.py", "-k"),
    "(states and True-float32) or (test_gradients and LSTM) or any_size or (dot and fused)",
]

only_on_avx512 = pytest.mark.skipif("avx512f" not in target.FEATURES, reason="as in all tests")


def run_tests(arguments, root=ROOT, **environment):
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *arguments]
    assert subprocess.run(command, env=os.environ | environment, cwd=root).returncode == 0


@pytest.mark.parametrize(
    ("name", "features"),
    [
        pytest.param("haswell", "+avx,+avx2,+fma", marks=only_on_avx512),
        pytest.param("x86-64-v2", "+sse4.2", marks=pytest.mark.thorough),
    ],
)
def test_narrower_processors(name, features):
    if not set(features.replace("+", "").split(",")) <= target.FEATURES:
        pytest.skip(f"this processor cannot run code for {name}")
    run_tests(SELECTION, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


@pytest.mark.skipif("avx512f" in target.FEATURES, reason="all tests run on AVX-512 here")
def test_the_shapes_of_avx512(tmp_path):
    """LLVM splits wide vectors, so any machine can run the widest tiles and masks."""
    for folder in ("lodtensor", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "lodtensor/jit/cpu/target.py").open("a") as source:
        source.write("VECTOR_BYTES, VECTOR_REGISTERS = 64, 32\n")
    run_tests(SELECTION, root=tmp_path)


def test_no_kernel_indexes_out_of_bounds():
    files = [str(path) for path in ROOT.glob("tests/**/test_sequence*.py")]
    run_tests([*files, "-k", "not gradient"], NUMBA_BOUNDSCHECK="1")


# Catches the LLVM modules of an LSTM's kernels before numba builds them for this machine.
EMIT = """
import sys
import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import codegen

triple, cpu, features, vector_bytes = sys.argv[1:]
modules = []
add = codegen.CPUCodeLibrary.add_ir_module
codegen.CPUCodeLibrary.add_ir_module = lambda self, m: (modules.append(str(m)), add(self, m))

import importlib.util, pathlib
spec = importlib.util.spec_from_file_location("lodtensor.jit.cpu.target", "jit/cpu/target.py")
target = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(target)
target.VECTOR_BYTES, target.VECTOR_REGISTERS = int(vector_bytes), 32

import lodtensor as lt
from lodtensor.jit import cache
from lodtensor.jit.cpu import interpreter, machine, time_loop
cache.folder = interpreter.entry = lambda: None
time_loop.address = lambda: 0
lt.set_num_threads(1)  # the workers' code is lowered for this machine; its parts follow below
try:
    lt.nn.LSTM(3, 7)(np.zeros((1, 1, 3)))
except TypeError:  # the loop and the entry were not built
    pass

module = ir.Module()
module.triple = triple
function = ir.Function(module, ir.FunctionType(machine.VOID, [machine.I64]), "modes")
builder = ir.IRBuilder(function.append_basic_block())
for each in (machine.wait_a_moment, machine.set_float_mode, machine.float_mode):
    count = each._defn.__code__.co_argcount
    each._defn(*[None] * count)[1](None, builder, None, function.args)
builder.ret_void()

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
emitter = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
for text in [*modules, str(module)]:
    parsed = llvm.parse_assembly(text.replace("internal ", ""))
    parsed.triple, parsed.data_layout = triple, str(emitter.target_data)
    passes = llvm.create_pass_builder(emitter, llvm.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(parsed, passes)
    print(emitter.emit_assembly(parsed))
"""


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (["aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", "16"], ["fmla\tv", "FPCR", "yield"]),
        (
            ["x86_64-unknown-linux-gnu", "icelake-server", "", "64"],
            ["vfmadd231ps", "%zmm27", "{%k"],
        ),
    ],
    ids=["neon", "avx512"],
)
def test_code_is_emitted_for(machine, expected):
    command = [sys.executable, "-c", EMIT, *machine]
    assembly = subprocess.run(
        command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert all(each in assembly for each in expected)
