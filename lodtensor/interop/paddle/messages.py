"""The part of Paddle's protobuf schema that inference needs."""

import functools
from types import ModuleType
from typing import Any, TypeAlias

from lodtensor.interop.extras import require

# A field is "name type", with * after the type if it repeats. Text is read as bytes, because
# protobuf's backends disagree about invalid UTF-8.
SCHEMA = {
    "ProgramDesc": {1: "blocks BlockDesc*"},
    "BlockDesc": {3: "vars VarDesc*", 4: "ops OpDesc*"},
    "OpDesc": {1: "inputs Slot*", 2: "outputs Slot*", 3: "type bytes", 4: "attrs Attr*"},
    "Slot": {1: "name bytes", 2: "variables bytes*"},
    "Attr": {
        1: "name bytes",
        2: "type int32",
        3: "i int32",
        4: "f float",
        5: "s bytes",
        6: "ints int32*",
        7: "floats float*",
        8: "strings bytes*",
        10: "b bool",
        11: "bools bool*",
        13: "l int64",
        15: "longs int64*",
        16: "float64s double*",
        19: "float64 double",
        20: "scalar Scalar",
    },
    "Scalar": {1: "type int32", 2: "b bool", 3: "i int64", 4: "r double"},
    "VarDesc": {1: "name bytes", 2: "type VarType", 3: "persistable bool"},
    "VarType": {1: "kind int32", 3: "lod_tensor LoDTensorDesc"},
    "LoDTensorDesc": {1: "tensor TensorDesc", 2: "lod_level int32"},
    "TensorDesc": {1: "data_type int32", 2: "dims int64*"},
}

Message: TypeAlias = Any  # of protobuf, whose classes are made from SCHEMA


def _protobuf(module: str) -> ModuleType:
    return require(f"google.protobuf.{module}", "paddle")


@functools.cache
def _pool() -> Any:
    file = _protobuf("descriptor_pb2").FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, text in fields.items():
            field_name, kind = text.rstrip("*").split()
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if text.endswith("*") else field.LABEL_OPTIONAL
            if kind in SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = _protobuf("descriptor_pool").DescriptorPool()  # our own, so as not to clash with Paddle
    pool.Add(file)
    return pool


@functools.cache
def message_class(name: str) -> Message:
    return _protobuf("message_factory").GetMessageClass(_pool().FindMessageTypeByName(name))


def parse(name: str, content: bytes) -> Message:
    kind, decode_error = message_class(name), _protobuf("message").DecodeError
    try:
        return kind.FromString(content)
    except decode_error as error:
        raise ValueError(f"the {name} is truncated or corrupt.") from error
