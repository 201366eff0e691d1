"""Telling the user that something gives the right result, but slowly."""

import sys
import warnings

from lodtensor.jit.sizes import PACKAGE


class PerformanceWarning(UserWarning):
    """A function is traced on every call, or a step runs in Python. The message gives a way out."""


def warn_slow(message: str) -> None:
    """Warn at the line of the innermost caller outside this library."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)
