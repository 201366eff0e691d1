"""What the native entry needs of the interpreter, through numba's and CPython's own functions."""

from numba import types
from numba.core.pythonapi import PythonAPI
from numba.extending import NativeValue, models, register_model, unbox

from lodtensor.jit.cpu.machine import I8, I64, intrinsic, on_words
from lodtensor.jit.foreign import (
    Builder,
    Context,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)
from lodtensor.jit.lanes import call_llvm


class PythonTuple(types.Opaque):  # type: ignore[misc]
    """A tuple of any length and content, which numba passes on as it is."""


TUPLE = PythonTuple("python_tuple")
register_model(PythonTuple)(models.OpaqueModel)
unbox(PythonTuple)(lambda kind, value, _: NativeValue(value))


def _item(api: PythonAPI, values: Values) -> Value:
    return call_llvm(api.builder, "PyTuple_GetItem", api.pyobj, *values[:2])


@intrinsic
def array_at(typing: Typing, items: NumbaType, index: NumbaType, record: NumbaType) -> Overload:
    """Fill in numba's record of the NumPy array at an index of a tuple."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        api = context.get_python_api(builder)
        api.numba_array_adaptor(_item(api, values), builder.inttoptr(values[2], I8.as_pointer()))

    return types.void(TUPLE, types.int64, types.int64), lower


@intrinsic
def integer_at(typing: Typing, items: NumbaType, index: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        api = context.get_python_api(builder)
        return api.long_as_longlong(_item(api, values))

    return types.int64(TUPLE, types.int64), lower


@intrinsic
def release_gil(typing: Typing) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        return builder.ptrtoint(context.get_python_api(builder).save_thread(), I64)

    return on_words(0, types.int64), lower


@intrinsic
def restore_gil(typing: Typing, thread: NumbaType) -> Overload:
    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        context.get_python_api(builder).restore_thread(builder.inttoptr(values[0], I8.as_pointer()))

    return on_words(1), lower
