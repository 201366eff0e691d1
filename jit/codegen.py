"""The numba source for one row of a stage, for any device.

The source holds the names of functions in `jit.math` and indices, but no sizes, and none of the
user's names or constants. So one compiled stage serves every width.

It expects `p0`, `p1`... to point at the row in each of the stage's views, `width0`... to hold
their widths, and `length` the length of the source. A device supplies the rest: `LANE`, `STEP`,
`load`, `store`, `spread`, `keep` and `fold_*`.
"""

import linecache
from collections.abc import Callable, Iterator
from typing import Any

from lodtensor.jit import cache, math
from lodtensor.jit.plan import Compute, Fold, Length, Load, Loop, Neutral, Stage, Store, View

NEUTRAL = {"add": "0.0", "maximum": "-inf", "minimum": "inf"}


def loop_sources(stage: Stage, lanes: int) -> list[list[str]]:
    """The lines of each loop. A row must have finished one before it begins the next."""
    views = {view: at for at, view in enumerate(stage.views)}
    return [_LoopWriter(loop, at, views, lanes).lines() for at, loop in enumerate(stage.loops)]


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def function_source(parameters: list[str], lines: list[str]) -> str:
    return "\n".join([f"def stage({', '.join(parameters)}):", *indented(lines)])


class _LoopWriter:
    def __init__(self, loop: Loop, number: int, views: dict[View, int], lanes: int) -> None:
        self.loop, self.prefix, self.views = loop, f"v{number}_", views
        self.is_matrix = loop.ragged and loop.width > 1
        if loop.width > 1:
            used = (s.view for s in loop.statements if isinstance(s, Load | Store))
            self.extent = f"width{next(views[v] for v in used if v.width == loop.width)}"
        else:
            self.extent = "length" if loop.ragged else "1"
        # A count that is known to fill the vector lets the compiler drop the masks.
        self.count = str(lanes) if loop.width % lanes == 0 else f"{self.extent} - col"

    def lines(self) -> list[str]:
        folds = [(at, s) for at, s in enumerate(self.loop.statements) if isinstance(s, Fold)]
        lines = [f"{self.prefix}{at} = spread(p0, {NEUTRAL[fold.combine]})" for at, fold in folds]
        lines += [
            f"for col in range(LANE, {self.extent}, STEP):",
            *indented(list(self.statements())),
        ]
        for at, fold in folds:
            total = f"{self.prefix}{at}_total"
            lines += [f"{total} = fold_{fold.combine}({self.prefix}{at})", "if LANE == 0:"]
            lines.append(f"    p{self.views[fold.view]}[{self.index(fold.view)}] = {total}")
        return ["for at in range(length):", *indented(lines)] if self.is_matrix else lines

    def varies(self, view: View) -> bool:
        """Whether the view has a value for each turn of the innermost loop."""
        return view.width > 1 if self.loop.width > 1 else view.buffer.ragged

    def index(self, view: View) -> str:
        by_position = self.is_matrix and view.buffer.ragged
        if self.varies(view):
            return f"at * {self.extent} + col" if by_position else "col"
        return "at" if by_position else "0"

    def load(self, view: View) -> str:
        pointer, index = f"p{self.views[view]}", self.index(view)
        if self.varies(view):
            return f"load({pointer}, {index}, {self.count})"
        return f"spread({pointer}, {pointer}[{index}])"

    def statements(self) -> Iterator[str]:
        for at, statement in enumerate(self.loop.statements):
            name = f"{self.prefix}{at}"
            match statement:
                case Load(view):
                    yield f"{name} = {self.load(view)}"
                case Compute(function, arguments):
                    values = ", ".join(f"{self.prefix}{each}" for each in arguments)
                    yield f"{name} = math.{function}({values})"
                case Neutral(combine):
                    yield f"{name} = spread(p0, {NEUTRAL[combine]})"
                case Length():
                    yield f"{name} = spread(p0, length)"
                case Store(view, value, combine):
                    new = f"{self.prefix}{value}"
                    new = f"math.{combine}({self.load(view)}, {new})" if combine else new
                    yield f"store(p{self.views[view]}, {self.index(view)}, {self.count}, {new})"
                case Fold(_, value, combine):
                    real = f"keep({self.prefix}{value}, {self.count}, {NEUTRAL[combine]})"
                    yield f"{name} = math.{combine}({name}, {real})"


def define(source: str, vocabulary: dict[str, Any], variant: str) -> Callable[..., Any]:
    """The function `stage` that the source defines, named after its content."""
    name = f"stage_{cache.digest(source + variant)}"
    file = f"<lodtensor {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    namespace = {"__name__": __name__, "math": math, "inf": float("inf"), **vocabulary}
    exec(compile(source, file, "exec"), namespace)
    function: Callable[..., Any] = namespace["stage"]
    function.__name__ = function.__qualname__ = name
    return function
