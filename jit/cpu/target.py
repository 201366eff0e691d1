"""What the processor that numba compiles for can do."""

from typing import Any

import numpy as np
from numba import config
from numba.core import codegen

_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = {name[1:] for name in _features.split(",") if name.startswith("+")}

VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
VECTOR_REGISTERS = 32 if FEATURES & {"avx512f", "neon"} else 16
CACHE_LINE = 64
# The share of a core's own cache that weights can count on keeping.
WEIGHT_CACHE_BYTES = 384 * 1024


def lanes(dtype: np.dtype[Any]) -> int:
    return VECTOR_BYTES // dtype.itemsize
