"""The Op base class. Calling an op runs it, or hands it to the latest trace among its inputs."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Sequence
from threading import get_ident
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    cast,
    dataclass_transform,
)

from lodtensor.core import devices
from lodtensor.core.active import open_tapes, recorder, watcher
from lodtensor.core.lazy import lazy
from lodtensor.core.operands import as_operand, listed
from lodtensor.core.quantized import moved
from lodtensor.core.scope import Scope
from lodtensor.core.tensor import LoDTensor, Opaque, Spec
from lodtensor.core.trace import Trace
from lodtensor.core.tracer import Tracer
from lodtensor.jit import arrays, sizes
from lodtensor.jit.planned import CannotLower
from lodtensor.jit.planner import Planner
from lodtensor.jit.sizes import Dim, Size, Values, user_line

MOST_OUTLINES = 256

T = TypeVar("T")
R = TypeVar("R", covariant=True)
Kind = TypeVar("Kind", bound="Op")

# In a method that subclasses override: tensors, whose number and kind each op states for itself.
Own: TypeAlias = Any


class _Giving(Protocol[R]):
    """An op whose `forward` returns R. So does a call of it."""

    @property
    def forward(self) -> Callable[..., R]: ...


@dataclass_transform(field_specifiers=(dataclasses.field,))
@dataclasses.dataclass(eq=False)
class Op:
    """An operation and its attributes, which subclasses declare as dataclass fields.

    Calling an op on tensors runs it, or records it while they are traced. Given the names of its
    `inputs` and `outputs`, it also runs on a Scope. An op with several results returns a list.
    """

    inputs: Sequence[str] = dataclasses.field(default=(), kw_only=True)
    outputs: Sequence[str] = dataclasses.field(default=(), kw_only=True)

    classes: ClassVar[dict[str, type[Op]]] = {}  # lodtensor's own, by the name that files use
    attribute_names: ClassVar[tuple[str, ...]] = ()
    is_random: ClassVar[bool] = False
    is_native: ClassVar[bool] = False  # whether `forward` also works on planned arrays
    is_cheap: ClassVar[bool] = False  # whether a gradient computes it again rather than save it
    only_moves: ClassVar[bool] = False  # whether its results are its inputs' values, rearranged
    indices: ClassVar[Container[int]] = ()  # inputs that may be on the host when the data is not
    passed: ClassVar[set[Hashable] | None] = None  # see `frozen`
    _worked_out: ClassVar[Container[str]] = ()

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(eq=False, repr=False)(cls)
        cls.attribute_names = tuple(field.name for field in dataclasses.fields(cls))[2:]
        cls._worked_out = {"passed", *(n for n in dir(cls) if type(getattr(cls, n)) is lazy)}
        if cls.__module__.startswith("lodtensor."):
            Op.classes[cls.__name__] = cls
        else:
            cls.is_native = False

    def infer(self, *inputs: Own) -> Spec | list[Spec]:
        """Check shapes and dtypes, and describe the results. Sizes may be symbols in a trace."""
        raise NotImplementedError

    def forward(self, *inputs: Own) -> Own:
        """Check what depends on offsets and values, then compute. `infer` has passed."""
        raise NotImplementedError

    def lower(self, planner: Planner, *inputs: LoDTensor) -> Own:
        """The results for tensors of planned arrays, or `CannotLower` to run in Python."""
        if not self.is_native:
            raise CannotLower("it has no native form")
        return self.forward(*inputs)

    def lower_positions(self, planner: Planner, *inputs: LoDTensor) -> Own:
        """Likewise in a step, where a ragged value is dense: (live, positions, ...)."""
        raise CannotLower("it has no fused form on a sub-sequence")

    def gradient(self, index: int, d_out: Own, out: Own, *inputs: Own) -> LoDTensor:
        """The gradient of one input, made of ops. For an unused result `d_out` holds None."""
        raise TypeError(f"{type(self).__name__} has no gradient for its input {index}.")

    def gradients(
        self, wanted: Sequence[bool], d_out: Own, out: Own, *inputs: Own
    ) -> Sequence[LoDTensor | None]:
        """All wanted gradients. Override this instead where they share work."""
        return [
            self.gradient(index, d_out, out, *inputs) if is_wanted else None
            for index, is_wanted in enumerate(wanted)
        ]

    def expand(self, *inputs: Own) -> Own:
        """The same results from simpler ops, which is how a fused op is differentiated."""
        return NotImplemented

    def reads(self, index: int) -> bool:
        """Whether an input's values count, and not merely its shape and LoD."""
        return True

    def passes_gradient(self, index: int) -> bool:
        return self.reads(index)

    def keeps(self, index: int, wanted: Sequence[bool]) -> bool:
        """Whether a result may be a view of an input, or the wanted gradients read its values."""
        return self.reads(index)

    def is_weight(self, index: int) -> bool:
        """Whether an input is one value for all sequences, with no axis for them."""
        return False

    def input_name(self, index: int) -> str:
        """What an error calls an input."""
        return f"input {index}"

    def in_step(self, step: Own, *inputs: Own) -> Own:
        """Apply the op to every sequence's own values at once. See `core.stepping`."""
        return step.apply_batched(self, inputs)

    def for_quantized(self, *inputs: Own) -> Callable[..., Own]:
        """What to call in its place when an input is a quantised weight."""
        return self

    def _call(self, *inputs: LoDTensor) -> Own:
        trace: Trace | None = recorder.get()
        # A later recorder captures the parameter itself, and hands it to an op afterwards.
        if (tape := watcher.get()) is not None and (trace is None or trace.depth < tape.depth):
            inputs = tuple(map(tape.aliases.get, inputs, inputs))
        passed, outlines = self.passed, []
        for value in inputs:
            if value.is_quantized and (other := self.for_quantized(*inputs)) is not self:
                return other(*inputs)
            if (own := value.trace) is None:
                if passed is not None:
                    outlines.append(value.outline)
            elif trace is None or own.depth > trace.depth:
                trace = own
        if trace is None:
            if passed is None:
                self.infer(*inputs)
            elif (key := tuple(outlines)) not in passed:
                self.infer(*inputs)
                if len(passed) >= MOST_OUTLINES:
                    passed.clear()
                passed.add(key)
            result = devices.forward(self, inputs) if arrays.gpu_in_use else self.forward(*inputs)
        elif trace.is_open:
            result = trace.process(self, inputs)
        else:
            raise RuntimeError(
                f"{user_line()}: this value escaped from a function that was traced or "
                "differentiated. Return it from that function instead (see has_aux)."
            )
        if self.only_moves and inputs[0].is_quantized and all(x.is_quantized for x in inputs):
            result = moved(self.key, inputs, result)
        if open_tapes:
            for reference in tuple(open_tapes):
                if (tape := reference()) and (tape.strays or tape.thread != get_ident()):
                    tape.note_strays(self.passes_gradient, inputs, result)
        return result

    if TYPE_CHECKING:

        def __call__(self: _Giving[R], *inputs: LoDTensor) -> R: ...
    else:
        __call__ = _call

    def infer_shape(self, scope: Scope) -> None:
        """Put a placeholder with each output's shape and dtype into the scope."""
        specs = listed(self.infer(*[as_operand(scope[name]) for name in self.inputs]))
        for name, spec in self._named(specs):
            scope[name] = Tracer(_NEVER_RUN, spec)

    def run(self, scope: Scope) -> None:
        """Read the inputs from the scope or its parents, and write the outputs into it."""
        results = listed(self(*[as_operand(scope[name]) for name in self.inputs]))
        for name, result in self._named(results):
            scope[name] = result.value if type(result) is Opaque else result

    def _named(self, results: list[T]) -> list[tuple[str, T]]:
        if len(results) != len(self.outputs):
            raise ValueError(
                f"{type(self).__name__} has {len(results)} results, but its outputs are named "
                f"{list(self.outputs)}."
            )
        return list(zip(self.outputs, results, strict=True))

    def wired(self, inputs: Sequence[str], outputs: Sequence[str]) -> Self:
        """A copy that reads and writes these variables."""
        op = copy.copy(self)
        op.inputs, op.outputs = tuple(inputs), tuple(outputs)
        return op

    @lazy
    def symbolic(self) -> list[Size]:
        """The symbolic sizes among the attributes."""
        found: list[Size] = []

        def note(size: Size) -> Size:
            found.append(size)
            return size

        for each in self.attributes.values():
            _resized(each, note)
        return found

    def resized(self, resize: Callable[[Size], Dim]) -> Self:
        op = copy.copy(self)
        vars(op).update({name: _resized(each, resize) for name, each in self.attributes.items()})
        return op

    def bound(self, values: Values) -> Self:
        """The op with values for the symbols in its attributes."""
        return self.resized(lambda size: sizes.substitute(size, values)) if self.symbolic else self

    def frozen(self) -> Self:
        """Promise that no attribute will change, so that each outline is checked only once."""
        vars(self)["passed"] = set()
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy leaves out what was worked out from the attributes, since they may change."""
        worked_out = self._worked_out
        return {name: value for name, value in vars(self).items() if name not in worked_out}

    def __copy__(self) -> Self:
        op = object.__new__(type(self))  # in under half the time that pickle's protocol takes
        op.__dict__ = self.__getstate__()
        return op

    @property
    def attributes(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self.attribute_names}

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for ops that compute the same function."""
        return type(self), *[_key_of(getattr(self, name)) for name in self.attribute_names]

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in self.attributes.items())
        return f"{type(self).__name__}({attributes})"


def _resized(value: object, resize: Callable[[Size], Dim]) -> object:
    if type(value) is tuple:
        return tuple([_resized(each, resize) for each in value])
    return resize(value) if type(value) is Size else value


def _key_of(value: object) -> object:
    if isinstance(value, (float, list)):  # as text, NaN equals itself and -0.0 differs from 0.0
        return repr(value)
    return value.key if isinstance(value, Op) else value


@functools.lru_cache(maxsize=1024, typed=True)
def _kept(kind: Callable[..., Op], *attributes: Hashable) -> Op:
    return kind(*attributes).frozen()


def _common(kind: Callable[..., Op], *attributes: Hashable) -> Op:
    op = _kept(kind, *attributes)
    # A kept op's symbols may be those of another thread's trace, which have the same names.
    return kind(*attributes).frozen() if op.symbolic else op


class _Common(Protocol):
    def __call__(self, kind: Callable[..., Kind], /, *attributes: Hashable) -> Kind: ...


# One frozen op for all calls with these attributes.
common = cast(_Common, _common)


class _NeverRun(Trace):
    def process(self, op: Op, inputs: Sequence[LoDTensor]) -> Own:
        raise RuntimeError(
            f"An input of {type(op).__name__} has only its shape, from infer_shape. "
            "Run the op that writes it first."
        )


_NEVER_RUN = _NeverRun()
