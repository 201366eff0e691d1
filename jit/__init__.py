"""numba kernels on plain arrays, the math they share, code generation and the disk cache."""
