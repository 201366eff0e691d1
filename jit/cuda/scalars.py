"""Typed values in generated source: their literals, and the functions of `jit.typed` on them."""

import functools

import numba
import numpy as np
from numba.core import cgutils

from lodtensor.jit import typed
from lodtensor.jit.cpu.machine import intrinsic
from lodtensor.jit.foreign import (
    Builder,
    Context,
    Native,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)
from lodtensor.jit.plan import DType
from lodtensor.jit.sizes import Size

BOOL, BYTE, INT64 = map(np.dtype, (bool, np.uint8, np.int64))
DTYPES = [np.dtype(np.dtype(code).name) for code in "?bhiqBHIQfd"]
# What literals and casts are spelt with.
VOCABULARY = {"inf": np.inf, "nan": np.nan, **{each.name: each.type for each in DTYPES}}


def stored(dtype: DType) -> DType:
    """What a pointer to such values points to, as numba cannot index one to booleans."""
    return BYTE if dtype == BOOL else dtype


def literal(number: float | Size, dtype: DType) -> str:
    text = number.text if isinstance(number, Size) else np.array(number).astype(dtype).item()
    return f"{dtype.name}({text})"


def _whole(builder: Builder, value: Value, source: DType, target: DType) -> Value:
    """NVVM lacks the saturating conversion of `typed.cast`, but a GPU's plain one saturates."""
    real = builder.select(builder.fcmp_ordered("==", value, value), value, value.type(0))
    convert = builder.fptoui if target == np.uint64 else builder.fptosi
    return typed.cast(builder, convert(real, typed.element_type(INT64)), INT64, target)


@functools.cache
def operation(function: str, dtypes: tuple[DType, ...], result: DType) -> Native:
    """A function of `jit.typed` for kernels to call. It converts its arguments to these dtypes."""

    def lower(context: Context, builder: Builder, signature: Signature, packed: Values) -> Value:
        given = zip(cgutils.unpack_tuple(builder, *packed), *signature.args, dtypes, strict=True)
        values = [context.cast(builder, x, kind, numba.from_dtype(own)) for x, kind, own in given]
        if function == "cast" and dtypes[0].kind == "f" and result.kind in "iu":
            return _whole(builder, values[0], dtypes[0], result)
        return typed.apply(builder, function, dtypes[-1], result, *values)

    def call(typing: Typing, *kinds: NumbaType) -> Overload:
        return numba.from_dtype(result)(numba.types.StarArgTuple.from_types(kinds)), lower

    call.__name__ = "_".join([function, *(each.name for each in (*dtypes, result))])
    vars(call)["dtypes"] = *dtypes, result
    return intrinsic(call)
