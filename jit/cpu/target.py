"""What the processor that numba compiles for can do."""

import numpy as np
from llvmlite import binding
from numba import config
from numba.core import codegen

_SUM_OF_BYTE_PRODUCTS = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @sum(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}"""


def has_dot_products(triple: str, name: str, features: str) -> bool:
    """LLVM knows that from an Arm processor's name, but leaves it out of the host's features."""
    machine = binding.Target.from_triple(triple).create_target_machine(name, features)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_SUM_OF_BYTE_PRODUCTS))


_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = {name[1:] for name in _features.split(",") if name.startswith("+")}
if (_triple := binding.get_process_triple()).startswith(("aarch64", "arm64")):
    FEATURES.add("neon")  # every one has it, also where LLVM reports no features
    codegen.initialize_llvm()
    if has_dot_products(_triple, config.CPU_NAME or binding.get_host_cpu_name(), _features):
        FEATURES.add("dotprod")

VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
VECTOR_REGISTERS = 32 if FEATURES & {"avx512f", "neon"} else 16
CACHE_LINE = 64
# The share of a core's own cache that weights can count on keeping.
WEIGHT_CACHE_BYTES = 384 * 1024


def lanes(dtype: np.dtype) -> int:
    return VECTOR_BYTES // dtype.itemsize
