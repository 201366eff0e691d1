"""Compiling a stage for the CPU, on explicit vectors."""

import functools
from typing import Any

import numba
import numpy as np

from lodtensor.jit import cache, codegen
from lodtensor.jit.cpu import frame, machine, simd, target
from lodtensor.jit.plan import Loop, Stage

# Each loop runs on this many rows before the next, so that their reductions overlap in time.
GROUP = 8
VIEW_FIELDS = {"address": frame.ADDRESS, "stride": frame.STRIDE, "width": frame.WIDTH}


def stage_address(stage: Stage, dtype: np.dtype[Any]) -> int:
    """The address of a task that runs the stage on rows."""
    return _compiled(source_of(stage, dtype), dtype)


def source_of(stage: Stage, dtype: np.dtype[Any]) -> str:
    lines = ["job = words(frame)", f"views = words(job[{frame.VIEWS}])"]
    for at in range(len(stage.views)):
        for name, word in VIEW_FIELDS.items():
            lines.append(f"{name}{at} = views[{at * frame.VIEW_WORDS + word}]")
    lines += [
        f"table, count, shares = job[{frame.TABLE}], job[{frame.COUNT}], job[{frame.SHARES}]",
        "last = count * stop // shares",
        f"for first in range(count * start // shares, last, {GROUP}):",
    ]
    for loop, body in zip(
        stage.loops, codegen.loop_sources(stage, target.lanes(dtype)), strict=True
    ):
        header = f"for row in range(first, min(first + {GROUP}, last)):"
        lines += codegen.indented([header, *codegen.indented(_pointers(stage, loop) + body)])
    return codegen.function_source(["frame", "start", "stop"], lines)


def _pointers(stage: Stage, loop: Loop) -> list[str]:
    """The lines that find one row in the views that a loop uses."""
    used = {stage.views[0], *Stage([loop]).views}  # the first also tells the type
    lines = [f"entry = words(table + row * {frame.ENTRY_BYTES})", f"length = entry[{frame.LENGTH}]"]
    return lines + [
        f"p{at} = pointer(address{at} + stride{at} * entry[{view.place:d}], real)"
        for at, view in enumerate(stage.views)
        if view in used
    ]


@functools.cache
def _compiled(source: str, dtype: np.dtype[Any]) -> int:
    names = ("load", "store", "spread", "keep", "fold_add", "fold_maximum", "fold_minimum")
    vocabulary = {name: getattr(simd, name) for name in names}
    vocabulary |= {"words": machine.words, "pointer": machine.pointer}
    vocabulary |= {"real": numba.from_dtype(dtype), "LANE": 0, "STEP": target.lanes(dtype)}
    return cache.compile_address(codegen.define(source, vocabulary, dtype.name), 3)
