"""Writing a Python function. A user's objects enter it as constants, and never as source text."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any


@functools.lru_cache(maxsize=512)
def _compiled(text: str) -> types.CodeType:
    module = compile(text, "<lodtensor>", "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))


class Source:
    """The body of a function, as it is written. Arguments and results are Python expressions."""

    def __init__(self, failure: str) -> None:
        self.failure = failure  # what it returns when a check fails
        self.lines: list[str] = []
        self.constants: dict[str, object] = {}

    def constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def local(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {expression}")
        return name

    def locals(self, expression: str, count: int) -> list[str]:
        """A name for each item of a sequence."""
        names = [f"v{len(self.lines)}_{at}" for at in range(count)]
        self.lines.append(f"{spelt(names)} = {expression}")
        return names

    def fail_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return {self.failure}")

    def require(self, expression: str, value: object) -> None:
        self.fail_if(f"{expression} is not {self.constant(value)}")

    def require_equal(self, expression: str, value: object) -> None:
        self.fail_if(f"{expression} != {self.constant(value)}")

    def fail_on_errors(self) -> None:
        """In the lines so far, an error means that something is gone or has another form."""
        body = [f"    {line}" for line in self.lines or ["pass"]]
        self.lines = ["try:", *body, f"except Exception: return {self.failure}"]

    def function(self, parameters: Sequence[str], result: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in (*self.lines, f"return {result}"))
        code = _compiled(f"def generated({', '.join(parameters)}):\n{body}")
        # Each gets its own copy of the code, as Python tunes that to the namespace.
        return types.FunctionType(code.replace(), self.constants)


def spelt(items: Sequence[str]) -> str:
    """A tuple."""
    return f"({''.join(f'{each}, ' for each in items)})"
