"""Importing an optional dependency when it is first needed."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}. Install lodtensor with its {extra} extra: in a checkout, "
            f'pip install ".[{extra}]".'
        ) from error
