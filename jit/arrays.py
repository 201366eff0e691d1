"""Making arrays on the device that holds another one."""

from typing import Any

import numpy as np

# A NumPy array, or one on a GPU that NumPy's functions dispatch to.
Array = Any


def empty(beside: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """An uninitialised C-contiguous array, with the dtype of `beside` unless one is given."""
    return np.empty(shape, dtype or beside.dtype)


def zeros(beside: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    return np.zeros(shape, dtype or beside.dtype)
