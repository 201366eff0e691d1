"""`call`, and the table of translations behind it.

A translation is a function whose signature is the op's definition: its positional parameters are
the input slots and its keyword-only ones the attributes, with Paddle's names and defaults.
"""

import inspect
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import TypeGuard, TypeVar, get_args

import numpy as np

from lodtensor.core.operands import Results, listed
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor

Function = TypeVar("Function", bound=Callable[..., Results])
Integers = tuple[int, ...]
Slot = TensorLike | list[LoDTensor] | tuple[LoDTensor, ...]

# These choose a device, a schedule or a parameter server, or are bookkeeping.
WITHOUT_EFFECT = {
    *("op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "with_quant_attr"),
    *("use_cudnn", "use_mkldnn", "use_seq", "is_test", "data_format", "fix_seed", "seed"),
    *("is_sparse", "is_distributed", "remote_prefetch", "grad_inplace", "trainer_id", "slot"),
    *("entry", "entry_config", "epmap", "height_sections", "table_class", "table_names"),
    *("force_fp32_output", "@ALL_KERNELS_MUST_COMPUTE_RUNTIME_SHAPE@"),
}
# These have no effect only at the given value. Most belong to quantised models.
NEUTRAL_VALUES: dict[str, object] = {
    **dict.fromkeys(["scale_x", "scale_out", "Scale_x", "Scale_y", "Scale_out", "Scale_data"], 1),
    **dict.fromkeys(["scale_y", "Scale_weights"], (1,)),
    **dict.fromkeys(["x_data_format", "y_data_format"], ""),
    "Shift_data": 0,
    "mkldnn_data_type": "float32",
    "use_quantizer": False,
}


class PaddleOp:
    """One of Paddle's ops, as a function of ours."""

    def __init__(self, op_type: str, function: Callable[..., Results], outputs: tuple[str, ...]):
        self.op_type, self.function, self.outputs = op_type, function, outputs
        parameters = inspect.signature(function).parameters.values()
        self.slots = {p.name: p for p in parameters if p.kind is not p.KEYWORD_ONLY}
        self.attributes = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}

    def check_slots(self, given: Collection[str]) -> None:
        self._check_names("input slot", given, self.slots)

    def checked_attributes(self, attrs: Mapping[str, object]) -> dict[str, object]:
        """The attributes that the function takes. Any other must be known to change nothing."""
        values = {name: _plain(value) for name, value in attrs.items()}
        for name in values.keys() - self.attributes.keys():
            if name in NEUTRAL_VALUES and values[name] != NEUTRAL_VALUES[name]:
                raise ValueError(
                    f"{self.op_type}: the attribute {name} is {values[name]!r}, but only "
                    f"{NEUTRAL_VALUES[name]!r} is supported."
                )
            if name in NEUTRAL_VALUES or name in WITHOUT_EFFECT:
                del values[name]
        self._check_names("attribute", values, self.attributes)
        for name, value in values.items():
            kind = self.attributes[name].annotation
            if not _fits(value, kind):
                expected = (
                    "a list of int32" if kind == Integers else getattr(kind, "__name__", kind)
                )
                raise TypeError(
                    f"{self.op_type}: the attribute {name} is {value!r}, but must be "
                    f"{'int32' if kind is int else expected}."
                )
        return values

    def _check_names(
        self, what: str, given: Collection[str], known: dict[str, inspect.Parameter]
    ) -> None:
        if unknown := [name for name in given if name not in known]:
            raise ValueError(
                f"{self.op_type}: the {what} {unknown[0]!r} is not supported. "
                f"The op takes {list(known) or 'none'}."
            )
        for name, parameter in known.items():
            if parameter.default is parameter.empty and name not in given:
                raise ValueError(f"{self.op_type}: the {what} {name!r} is missing.")

    def _slot_value(self, name: str, value: Slot) -> LoDTensor | list[LoDTensor]:
        if self.slots[name].annotation == list[LoDTensor]:
            if not isinstance(value, list | tuple):
                raise TypeError(
                    f"the slot {name} takes a list of tensors, as in {{{name!r}: [x]}}."
                )
            return [as_tensor(each) for each in value]
        if isinstance(value, list | tuple) and isinstance(value[0], LoDTensor | np.ndarray):
            if len(value) > 1:
                raise ValueError(f"the slot {name} takes one tensor, but got {len(value)}.")
            value = value[0]
        return as_tensor(value)

    def __call__(
        self, inputs: Mapping[str, Slot | None], attrs: Mapping[str, object]
    ) -> dict[str, LoDTensor]:
        given = {name: value for name, value in inputs.items() if _is_given(value)}
        self.check_slots(given)
        attributes = self.checked_attributes(attrs)
        try:
            slots = {name: self._slot_value(name, value) for name, value in given.items()}
            results = listed(self.function(**slots, **attributes))
        except (IndexError, TypeError, ValueError) as error:
            if not str(error).startswith(f"{self.op_type}:"):
                error.args = (f"{self.op_type}: {error}",)
            raise
        return dict(zip(self.outputs, results, strict=True))


TRANSLATIONS: dict[str, PaddleOp] = {}


def translates(op_type: str, *outputs: str) -> Callable[[Function], Function]:
    """Enter a function that returns the named output slots, by default the one `Out`."""

    def enter(function: Function) -> Function:
        TRANSLATIONS[op_type] = PaddleOp(op_type, function, outputs or ("Out",))
        return function

    return enter


def _is_given(value: Slot | None) -> TypeGuard[Slot]:
    return value is not None and (not isinstance(value, list | tuple) or bool(value))


def _plain(value: object) -> object:
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _fits(value: object, kind: type) -> bool:
    if kind == Integers:
        return isinstance(value, tuple) and all(_fits(each, int) for each in value)
    if kind is int:
        return isinstance(value, int) and -(2**31) <= value < 2**31
    if kind is bool:
        return isinstance(value, int) and value in (0, 1)
    if kind is float:
        return isinstance(value, numbers.Real)
    return isinstance(value, get_args(kind) or kind)


def call(
    op_type: str, inputs: Mapping[str, Slot | None], attrs: Mapping[str, object] | None = None
) -> dict[str, LoDTensor]:
    """Run one of Paddle's ops, with Paddle's slots, attributes and layouts.

    `inputs` holds a tensor for each slot, or a list for a list slot. The result has the output
    slots, less Paddle's work buffers. The call can be differentiated and compiled. An attribute
    that could change the result and is not supported raises.

    >>> x = lt.LoDTensor.from_sequences([[[1.0], [2.0]], [[5.0]]])
    >>> call("sequence_pool", {"X": x}, {"pooltype": "SUM"})["Out"].data.tolist()
    [[3.0], [5.0]]
    """
    if op_type not in TRANSLATIONS:
        raise ValueError(
            f"Paddle's op {op_type!r} is not supported. These are: "
            f"{', '.join(sorted(TRANSLATIONS))}."
        )
    return TRANSLATIONS[op_type](inputs, attrs or {})
