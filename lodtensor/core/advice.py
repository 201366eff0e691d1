"""What to tell a user who gave a traced value to NumPy."""

import itertools
import linecache
import re
import sys
from types import TracebackType

from lodtensor.core.tensor import LoDTensor, Opaque
from lodtensor.jit.sizes import NUMPY

# NumPy's functions that we spell otherwise.
SPELLINGS = {
    "absolute": "lt.abs",
    "amax": "lt.max",
    "amin": "lt.min",
    "around": "lt.round",
    "concatenate": "lt.concat",
    "dot": "the operator @",
    "hstack": "lt.concat",
    "rint": "lt.round",
    "square": "x ** 2",
    "tensordot": "lt.einsum",
}


def instead_of(name: str) -> str:
    """A sentence that names our counterpart of a NumPy function, and only one that exists."""
    ours = sys.modules["lodtensor"]
    for prefix, module in ("lt", ours), ("lt.linalg", ours.linalg):
        if callable(getattr(module, name, None)):
            return f"Use {prefix}.{name}."
    if name in SPELLINGS or hasattr(LoDTensor, name):
        return f"Use {SPELLINGS.get(name, f'the method .{name}')}."
    return "Write it with operators and lodtensor's functions, such as lt.exp and lt.where."


def _called_name(place: TracebackType) -> str:
    """The name before the bracket of the call that failed, if its source can be found."""
    code = place.tb_frame.f_code
    line, _, column, _ = next(itertools.islice(code.co_positions(), place.tb_lasti // 2, None))
    text = linecache.getline(code.co_filename, line or 0).encode()[column:].decode(errors="ignore")
    return found[1] if (found := re.match(r"(?:\w+\.)*(\w+)\(", text)) else ""


class explaining_numpy_calls:
    """NumPy's own complaint about a tensor names neither the line nor the cure."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, place: TracebackType | None) -> None:
        if isinstance(error, AttributeError):
            if isinstance(error.obj, LoDTensor) and error.obj.spec == Opaque.SPEC:
                raise TypeError(
                    f"A generator that is an argument is traced, so it has no .{error.name}. Give "
                    "it to lt.normal, lt.uniform, lt.categorical, lt.bernoulli or lt.dropout, or "
                    "draw an array beforehand and pass that."
                ) from error
        elif isinstance(error, TypeError) and place and "__array_ufunc__" in str(error):
            while place.tb_next and not place.tb_next.tb_frame.f_code.co_filename.startswith(NUMPY):
                place = place.tb_next
            raise TypeError(
                f"{place.tb_frame.f_code.co_filename}, line {place.tb_lineno}: a NumPy ufunc "
                f"cannot take a tensor. {instead_of(_called_name(place))}"
            ) from error
