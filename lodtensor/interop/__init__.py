"""Paddle, ONNX, PyTorch, Arrow and our own files. Every foreign layout and gate order ends here."""

from typing import Any

from lodtensor.core.tensor import operators


def _layer_from_onnx(*arguments: Any) -> Any:
    from lodtensor.interop.onnx import layer_from_onnx  # only now, to keep start-up short

    return layer_from_onnx(*arguments)


operators["layer_from_onnx"] = _layer_from_onnx

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """`lt.interop.paddle` is imported when it is first used."""
    if name == "paddle":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
