"""Compiling a stage for the CPU, on explicit vectors."""

import functools
from typing import Any

import numba
import numpy as np

from lodtensor.jit import cache, codegen
from lodtensor.jit.cpu import frame, machine, simd, target
from lodtensor.jit.plan import Stage


def stage_address(stage: Stage, dtype: np.dtype[Any]) -> int:
    """The address of a task that runs the stage on rows."""
    return _compiled(source_of(stage, dtype), dtype)


def source_of(stage: Stage, dtype: np.dtype[Any]) -> str:
    head = ["job = words(frame)", f"views = words(job[{frame.VIEWS}])"]
    row = [f"entry = words(table + row * {frame.ENTRY_BYTES})", f"length = entry[{frame.LENGTH}]"]
    for at, view in enumerate(stage.views):
        for name, word in (
            ("address", frame.ADDRESS),
            ("stride", frame.STRIDE),
            ("width", frame.WIDTH),
        ):
            head.append(f"{name}{at} = views[{at * frame.VIEW_WORDS + word}]")
        row.append(f"p{at} = pointer(address{at} + stride{at} * entry[{view.place:d}], real)")
    head += [
        f"table, count, shares = job[{frame.TABLE}], job[{frame.COUNT}], job[{frame.SHARES}]",
        "for row in range(count * start // shares, count * stop // shares):",
    ]
    row += codegen.row_source(stage, target.lanes(dtype))
    body = codegen.indented([*head, *codegen.indented(row)])
    return "\n".join(["def stage(frame, start, stop):", *body])


@functools.cache
def _compiled(source: str, dtype: np.dtype[Any]) -> int:
    names = ("load", "store", "spread", "keep", "fold_add", "fold_maximum", "fold_minimum")
    vocabulary = {name: getattr(simd, name) for name in names}
    vocabulary |= {"words": machine.words, "pointer": machine.pointer, "sync": _sync}
    vocabulary |= {"real": numba.from_dtype(dtype), "LANE": 0, "STEP": target.lanes(dtype)}
    return cache.compile_address(codegen.define(source, vocabulary, dtype.name), 3)


@machine.intrinsic
def _sync(typing: Any) -> Any:
    """One thread runs all the loops of a row, so there is nothing to wait for."""
    return numba.void(), lambda *_: None
