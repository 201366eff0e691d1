"""`compile`: trace a function to a Program, rewrite it, and run that natively."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from lodtensor.compiler.dispatch import Dispatcher, Found
from lodtensor.compiler.executable import Executable, FoldedOp
from lodtensor.compiler.fusion.hoist import report
from lodtensor.compiler.lowering import Run
from lodtensor.compiler.specialisation import Specialisation
from lodtensor.compiler.traces import Reduced, reduced
from lodtensor.core import tree
from lodtensor.core.program import Program
from lodtensor.jit.plan import Convolution, Instruction, Launch, Product, Scan, Stage

INSTRUCTIONS = {
    Product: "product",
    Convolution: "product",
    Stage: "stage",
    Launch: "kernel",
    Scan: "scan",
}

R = TypeVar("R", covariant=True)


class Compiled(tree.Wrapper, Generic[R]):
    """A function that runs as an optimised Program. See `compile`."""

    def __init__(self, function: Callable[..., R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.dispatcher = function, Dispatcher(function)

    def __call__(self, *args: object, **kwargs: object) -> R:
        return self.dispatcher(self._plain, args, kwargs)

    def _plain(self, args: tuple[object, ...], kwargs: dict[str, object]) -> R:
        return self.function(*args, **kwargs)

    def traced(self, *args: object, **kwargs: object) -> Specialisation:
        """The trace that serves these arguments."""
        return _found(self.dispatcher, self._plain, args, kwargs).traced

    def program(self, *args: object, **kwargs: object) -> Program:
        """The optimised Program for these arguments."""
        return self.traced(*args, **kwargs).op.optimised.program

    def explain(self, *args: object, **kwargs: object) -> str:
        """The program before and after the passes, what was fused, and what was not and why."""
        return explain(self.dispatcher, self._plain, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, it takes its module as the first argument."""
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> Reduced:
        return reduced(self, Compiled, self.function)


def _found(dispatcher: Dispatcher, function: Callable[..., object], *arguments: object) -> Found:
    if (found := dispatcher.find(function, arguments)) is None:
        raise TypeError("With these arguments, the function is not compiled on its own.")
    return found


def explain(dispatcher: Dispatcher, function: Callable[..., object], *arguments: object) -> str:
    dispatcher.traces.warnings = []
    traced, _, inputs, _ = _found(dispatcher, function, *arguments)
    program, fired, cells, executable = traced.op.optimised
    rewrites = ", ".join(f"{name} x{count}" for name, count in Counter(fired).items())
    lines = ["Before:", str(traced.program), "", "After:", str(program), ""]
    lines += [f"Rewrites: {rewrites or 'none'}", f"Runs as: {_outline(executable.beside(inputs))}"]
    lines += [f"{op} {'; '.join(report(op, backward=False))}" for op in cells]
    return "\n".join(lines + dispatcher.traces.warnings)


def _kind(instruction: Instruction) -> str | None:
    kind = INSTRUCTIONS.get(type(instruction))
    loop = instruction.scan if isinstance(instruction, Launch) else instruction
    body = loop.body if isinstance(loop, Scan) else None
    parts = [*body.ahead, *body.step] if body else [instruction]
    if not any(isinstance(each, Product) and each.is_int8 for each in parts):
        return kind
    return f"{kind} with int8 products" if body else "int8 product"


def _outline(executable: Executable) -> str:
    parts = []
    for step in executable.steps:
        if isinstance(step, Run):
            kinds = Counter(_kind(each) for each in step.plan.instructions)
            parts.append(f"native [{', '.join(f'{k} x{n}' for k, n in kinds.items() if k)}]")
        elif not isinstance(step, FoldedOp):
            parts.append(f"{type(step).__name__} in Python")
    return ", ".join(parts)


def compile(function: Callable[..., R]) -> Compiled[R]:
    """Trace a function of tensors, fuse its ops, fold its constants, and run it as native code.

    One trace serves all lengths and batch sizes. Whatever the function captures is read on every
    call. Python's side effects happen only while tracing.

    >>> w = lt.parameter(np.eye(2))
    >>> fast = compile(lambda x: lt.relu(x @ w + 1))
    >>> fast(np.array([[1.0, -2.0]])).data
    array([[2., 0.]])
    """
    return Compiled(function)
