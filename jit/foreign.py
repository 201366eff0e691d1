"""Names for what comes from llvmlite and numba, which have no types that mypy could read."""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import base, typing

Value: TypeAlias = ir.Value
LlvmType: TypeAlias = ir.Type
Builder: TypeAlias = ir.IRBuilder

NumbaType: TypeAlias = types.Type
Signature: TypeAlias = typing.Signature
Typing: TypeAlias = typing.Context  # which an intrinsic is given, before its arguments' types
Context: TypeAlias = base.BaseContext  # which a lowering is given

Values: TypeAlias = tuple[Value, ...]
Lowering: TypeAlias = Callable[[Context, Builder, Signature, Values], Value | None]
Overload: TypeAlias = tuple[Signature, Lowering]  # what an intrinsic returns

# Takes and gives whatever it was compiled for: a kernel's entry, an intrinsic or a formula.
Native: TypeAlias = Callable[..., Any]

# In a kernel, where numba infers the types. A number may be of any dtype, or a vector of them.
Number: TypeAlias = Any
Pointer: TypeAlias = Any
Argument: TypeAlias = Any  # an array or a number
