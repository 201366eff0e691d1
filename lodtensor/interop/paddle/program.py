"""Reading a ProgramDesc into a network, and checking that it holds together."""

from collections.abc import Iterable
from typing import NamedTuple

from lodtensor.core.tensor import Spec
from lodtensor.interop.paddle.layout import dtype_of
from lodtensor.interop.paddle.messages import Message, parse
from lodtensor.interop.paddle.network import Operation, PaddleNetwork
from lodtensor.interop.paddle.vocabulary import TRANSLATIONS

LOD_TENSOR = 7  # the kind of variable that holds a tensor
MOST_LEVELS = 32
# For each type of attribute, the field that holds its value. The others name blocks or variables.
VALUE_FIELDS = {
    **dict(enumerate(["i", "f", "s", "ints", "floats", "strings", "b", "bools"])),
    **{9: "l", 11: "longs", 12: "float64s", 15: "float64", 16: "scalar"},
}
SCALAR_FIELDS = {1: "b", 2: "i", 3: "r"}


class Contents(NamedTuple):
    network: PaddleNetwork
    parameters: dict[str, Spec]  # all that were saved, in the order of a combined file


def read_program(content: bytes) -> Contents:
    blocks = parse("ProgramDesc", content).blocks
    if not blocks:
        raise ValueError("the program is empty.")
    types = {_text(op.type) for block in blocks for op in block.ops}
    if unsupported := sorted(types - TRANSLATIONS.keys() - {"feed", "fetch"}):
        raise ValueError(f"these ops are not supported: {', '.join(map(repr, unsupported))}.")

    variables = _by_name(blocks[0].vars, "variable")
    tensors = {name: each for name, each in variables.items() if each.type.kind == LOD_TENSOR}
    parameters = {n: _declared(n, tensors[n]) for n in sorted(tensors) if tensors[n].persistable}
    ops = blocks[0].ops
    feeds, fetches = _columns(ops, "feed", "outputs"), _columns(ops, "fetch", "inputs")
    for name in feeds:
        if name not in tensors or name in parameters or feeds.count(name) > 1:
            raise ValueError(f"the feed {name!r} is not declared as a tensor of its own.")
    if not fetches:
        raise ValueError("the program fetches nothing, so it was not saved for inference.")

    operations = [_operation(op) for op in ops if _text(op.type) not in ("feed", "fetch")]
    _check_order(operations, {*feeds, *parameters}, fetches)
    specs = {name: _declared(name, tensors[name]) for name in feeds}
    return Contents(PaddleNetwork(operations, specs, fetches), parameters)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _by_name(messages: Iterable[Message], what: str) -> dict[str, Message]:
    named: dict[str, Message] = {}
    for message in messages:
        if (name := _text(message.name)) in named:
            raise ValueError(f"the {what} {name!r} appears twice.")
        named[name] = message
    return named


def _declared(name: str, variable: Message) -> Spec:
    """A variable's dtype and levels, and the shape of its data."""
    declared = variable.type.lod_tensor
    if not 0 <= declared.lod_level <= MOST_LEVELS:
        raise ValueError(f"the variable {name!r} claims {declared.lod_level} LoD levels.")
    shape = tuple(None if size < 0 else size for size in declared.tensor.dims)
    return Spec(shape, dtype_of(declared.tensor.data_type), declared.lod_level)


def _slots(messages: Iterable[Message]) -> dict[str, tuple[str, ...]]:
    slots = _by_name(messages, "slot").items()
    return {name: tuple(map(_text, slot.variables)) for name, slot in slots if slot.variables}


def _value(attribute: Message, fields: dict[int, str] = VALUE_FIELDS) -> object:
    """None, which no translation accepts, stands for a type that is not a plain value."""
    if attribute.type not in fields:
        return None
    value = getattr(attribute, fields[attribute.type])
    if fields[attribute.type] == "scalar":
        return _value(value, SCALAR_FIELDS)
    if isinstance(value, bytes):
        return _text(value)
    return value if isinstance(value, int | float) else tuple(value)


def _attributes(op: Message) -> dict[str, object]:
    return {name: _value(each) for name, each in _by_name(op.attrs, "attribute").items()}


def _columns(ops: Iterable[Message], op_type: str, side: str) -> tuple[str, ...]:
    """The variables that are fed or fetched, in the order of their `col`."""
    chosen = [op for op in ops if _text(op.type) == op_type]
    columns = {
        _attributes(op).get("col"): [n for each in _slots(getattr(op, side)).values() for n in each]
        for op in chosen
    }
    if any(len(columns.get(col, ())) != 1 for col in range(len(chosen))):
        raise ValueError(
            f"the {op_type} ops need one variable for each column, but have {columns}."
        )
    return tuple(columns[col][0] for col in range(len(chosen)))


def _operation(op: Message) -> Operation:
    translation, inputs, outputs = TRANSLATIONS[_text(op.type)], _slots(op.inputs), {}
    translation.check_slots(inputs)
    for slot, names in _slots(op.outputs).items():
        if slot in translation.outputs:  # the others are work buffers
            if len(names) > 1:
                raise ValueError(f"{translation.op_type}: the output {slot} names {list(names)}.")
            outputs[slot] = names[0]
    attributes = translation.checked_attributes(_attributes(op))
    return Operation(translation.op_type, inputs, outputs, attributes)


def _check_order(operations: list[Operation], known: set[str], fetches: tuple[str, ...]) -> None:
    def require_known(reader: str, names: tuple[str, ...]) -> None:
        if missing := [name for name in names if name not in known]:
            raise ValueError(
                f"{reader} reads {missing[0]!r}, which is no feed, no parameter and no result of "
                "an earlier op."
            )

    for operation in operations:
        require_known(operation.op_type, operation.reads)
        known.update(operation.outputs.values())
    require_known("fetch", fetches)
