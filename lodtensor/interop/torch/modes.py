"""Keeping PyTorch's compiler and tracers away from our kernels."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C import _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_dynamo_compiling

P = ParamSpec("P")
T = TypeVar("T")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compile` must not rewrite code that hands addresses to kernels.

    Switching the compiler off imports it, which takes seconds, so that is done only if it is on.
    """
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling() or get_eval_frame_callback() is not None:
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def refuse_tracers() -> None:
    """No tracer sees our kernels, so it would take their results for constants."""
    has_mode = _len_torch_dispatch_stack() or _len_torch_function_stack()
    if _is_tracing() or (has_mode and _mode_traces()):
        raise RuntimeError(
            "PyTorch cannot trace or export a lodtensor module. Load its state dict into "
            "torch.nn's layer of the same name, and export that."
        )


def _mode_traces() -> bool:
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))
    early = torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY)  # type: ignore[no-untyped-call]
    return any(modes) or early is not None
