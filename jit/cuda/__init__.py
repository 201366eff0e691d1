"""The GPU back end: numba-cuda for kernels, and CuPy for memory, streams and cuBLAS."""

import numpy as np

# numba-cuda 0.30 registers this alias at its first compile, and NumPy 2.5 has dropped it.
vars(np).setdefault("row_stack", np.vstack)
