"""Checking a kernel's arguments while they are unboxed, in a tenth of the time Python takes."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import DataModelManager
from numba.core.pythonapi import _UnboxContext
from numba.extending import NativeValue, make_attribute_wrapper, models, register_model, unbox
from numpy import ndarray

from lodtensor.jit.cpu.machine import I8, I32, I64
from lodtensor.jit.foreign import Argument, NumbaType, Value

POINTER = I8.as_pointer()
# NumPy's PyArrayObject_fields, which follow the object's header.
FIELDS = ir.LiteralStructType([POINTER, I32, POINTER, POINTER, POINTER, POINTER, I32])
RANK, DTYPE, FLAGS = 1, 5, 6
C_CONTIGUOUS = 1


def described(values: Sequence[Argument]) -> tuple[object, ...]:
    """The type of each value, and then its dtype if it is an array."""
    return tuple(y for x in values for y in (type(x), x.dtype if type(x) is ndarray else None))


class Checked(types.Type):  # type: ignore[misc]
    """A tuple of `values`, from a pair of it and what is `described` of those compiled for.

    `fit` says whether they are alike, and `largest` is the size of the largest array.
    """

    def __init__(self, values: NumbaType) -> None:
        self.values = values
        super().__init__(f"checked {values}")


@register_model(Checked)
class CheckedModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: DataModelManager, kind: Checked) -> None:
        members = [("fit", types.boolean), ("largest", types.int64), ("values", kind.values)]
        super().__init__(manager, kind, members)


for _name in ("fit", "largest", "values"):
    make_attribute_wrapper(Checked, _name, _name)


def _checks_of_array(c: _UnboxContext, array: Value, dtype: Value, rank: int) -> list[Value]:
    builder = c.builder
    start = builder.gep(builder.bitcast(array, POINTER), [I64(object.__basicsize__)])
    fields = builder.load(builder.bitcast(start, FIELDS.as_pointer()))
    order = builder.and_(builder.extract_value(fields, FLAGS), I32(C_CONTIGUOUS))
    return [
        builder.icmp_unsigned("==", builder.extract_value(fields, RANK), I32(rank)),
        builder.icmp_unsigned("==", builder.extract_value(fields, DTYPE), dtype),
        builder.icmp_unsigned("!=", order, I32(0)),
    ]


def _unbox(kind: Checked, pair: Value, c: _UnboxContext) -> NativeValue:
    builder, api = c.builder, c.pyapi
    result = cgutils.create_struct_proxy(kind)(c.context, builder)
    has_failed = cgutils.alloca_once_value(builder, cgutils.false_bit)
    given, expected = api.tuple_getitem(pair, 0), api.tuple_getitem(pair, 1)
    end = builder.append_basic_block()

    def require(condition: Value) -> None:
        rest = builder.append_basic_block()
        builder.cbranch(condition, rest, end)
        builder.position_at_end(rest)

    require(builder.icmp_signed("==", api.tuple_size(given), I64(len(kind.values))))
    values, largest = [], I64(0)
    for at, own in enumerate(kind.values):
        item = api.tuple_getitem(given, at)
        require(
            builder.icmp_unsigned("==", api.get_type(item), api.tuple_getitem(expected, 2 * at))
        )
        if isinstance(own, types.Array):
            for each in _checks_of_array(
                c, item, api.tuple_getitem(expected, 2 * at + 1), own.ndim
            ):
                require(each)
        native = c.unbox(own, item)
        builder.store(native.is_error, has_failed)
        require(builder.not_(native.is_error))
        values.append(native.value)
        if isinstance(own, types.Array):
            size = c.context.make_array(own)(c.context, builder, native.value).nitems
            largest = builder.select(builder.icmp_signed(">", size, largest), size, largest)
    result.fit, result.largest = cgutils.true_bit, largest
    result.values = c.context.make_tuple(builder, kind.values, values)
    builder.branch(end)
    builder.position_at_end(end)
    return NativeValue(result._getvalue(), is_error=builder.load(has_failed))


unbox(Checked)(_unbox)
