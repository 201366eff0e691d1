"""Paddle, ONNX, PyTorch, Arrow and our own files. Every foreign layout and gate order ends here."""

import importlib
from types import ModuleType
from typing import Any


def __getattr__(name: str) -> ModuleType:
    """A format is imported when it is first used, to keep start-up short."""
    if name in ("onnx", "paddle", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
