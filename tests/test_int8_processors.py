"""Every processor sums the same integers: run where this machine can, and emitted for Arm."""

import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from lodtensor.jit.cpu import target
from tests.test_processors import ROOT, run_tests

ARM = "aarch64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("name", "features"),
    [("haswell", "+avx,+avx2,+fma"), ("haswell", "+avx,+avx2,+avxvnni"), ("x86-64-v2", "+sse4.2")],
    ids=["pairs", "fours", "no instruction"],
)
def test_narrower_processors(name, features):
    if not set(features.replace("+", "").split(",")) <= target.FEATURES:
        pytest.skip(f"this processor cannot run code with {features}")
    selection = ["tests/test_int8.py", "-k", "exactly_the_defined_bits"]
    run_tests(selection, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


def test_arm_s_dot_products_are_found_by_the_processor_s_name():
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert target.has_dot_products(ARM, "neoverse-n1", "+neon")
    assert not target.has_dot_products(ARM, "cortex-a72", "+neon")


EMIT = f"""
import importlib.util, sys
import llvmlite.binding as llvm
from llvmlite import ir

spec = importlib.util.spec_from_file_location("lodtensor.jit.cpu.target", "jit/cpu/target.py")
target = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(target)
target.VECTOR_BYTES, target.VECTOR_REGISTERS, target.FEATURES = 16, 32, {{"neon", "dotprod"}}

from lodtensor.jit.cpu import int8, tile
tile._define(module := ir.Module(), "sweep", int8.WORDS, 7)
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
emitter = llvm.Target.from_triple("{ARM}").create_target_machine("neoverse-n1")
print(emitter.emit_assembly(llvm.parse_assembly(str(module).replace("internal ", ""))))
"""


def test_code_is_emitted_for_arm():
    assert "sdot\tv" in subprocess.check_output([sys.executable, "-c", EMIT], cwd=ROOT, text=True)
