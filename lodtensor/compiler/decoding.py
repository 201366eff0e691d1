"""From the arguments of `Cell.generate` and `Cell.beam_search` to the op that searches."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lodtensor.compiler.fusion.search import DrawsOp, SearchOp
from lodtensor.compiler.recurrence import Kinds, Recurrence, with_kinds
from lodtensor.core import tree
from lodtensor.core.active import recorder
from lodtensor.core.operands import as_operand
from lodtensor.core.shapes import agree
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, Opaque, as_tensor
from lodtensor.jit.sizes import Dim, Size
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.sequence import checks
from lodtensor.ops.values import FLOAT64, cast, constant


class Request(NamedTuple):
    """Checked arguments. Numbers that often change are arrays, so that one trace serves all."""

    who: str
    state: object
    init: object
    kinds: Kinds | None
    context: object
    start: LoDTensor | ArrayLike
    end: int | None
    room: NDArray[np.float64] | Dim  # the greatest length, or an array of that length
    beam_size: int
    top_k: int | None
    knob: NDArray[np.float64] | float  # the temperature or the length penalty
    rng: np.random.Generator | LoDTensor | None


def require_count(who: str, name: str, value: object, least: int) -> int:
    if type(value) is not int and (type(value) is bool or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{who}: {name} is {value!r}, but must be an integer.")
    if not least <= (count := int(value)) < 2**31:
        raise ValueError(f"{who}: {name} is {value}, but must be from {least} to 2**31 - 1.")
    return count


def request(
    who: str,
    state: object,
    init: object,
    context: object,
    start: LoDTensor | ArrayLike,
    end: int | None,
    max_length: Dim,
    knob: float,
    beam_size: int = 0,
    top_k: int | None = None,
    rng: np.random.Generator | LoDTensor | None = None,
) -> Request:
    name = "length_penalty" if beam_size else "temperature"
    knob = float(checks.as_number(knob, who, name))
    if not math.isfinite(knob) or (knob < 0 and not beam_size):
        raise ValueError(
            f"{who}: {name} is {knob}, but must be finite{'' if beam_size else ' and 0 or more'}."
        )
    if rng is None and not beam_size and (knob not in (0, 1) or top_k not in (None, 1)):
        raise ValueError(
            f"{who}: temperature and top_k are for sampling, but there is no rng. "
            "Pass rng=np.random.default_rng(seed)."
        )
    if (
        rng is not None
        and getattr(rng, "spec", None) != Opaque.SPEC
        and not isinstance(rng, np.random.Generator)
    ):
        raise TypeError(
            f"{who}: rng is {rng!r}, but must be a NumPy Generator. Make "
            "np.random.default_rng(seed) once and pass that."
        )
    end = None if end is None else require_count(who, "end", end, 0)
    top_k = None if top_k is None else require_count(who, "top_k", top_k, 1)
    if type(max_length) is not Size:
        max_length = require_count(who, "max_length", max_length, 0)
    init, kinds = (None, None) if init is None else with_kinds(init)
    if recorder.get():
        return Request(
            who, state, init, kinds, context, start, end, max_length, beam_size, top_k, knob, rng
        )
    start = start if isinstance(start, LoDTensor) else np.asarray(start)
    room = np.empty((max_length, 0))
    return Request(
        who, state, init, kinds, context, start, end, room, beam_size, top_k, np.array(knob), rng
    )


def _starts(given: Request) -> LoDTensor:
    """An id for each source. With no state and no context to count those, there is one."""
    start = checks.as_counts(given.start)
    if start.dtype.kind not in "iu" or start.levels or start.ndim > 1:
        raise TypeError(
            f"{given.who}: start is {start.spec}, but must be one integer id, or one for each "
            "sequence. To go on from a prompt, run the cell on all but its last id first."
        )
    start = cast(start, checks.INT64)
    named = {"start": start, "the state": given.state, "the context": given.context}
    leaves = [(name, as_tensor(x)) for name, own in named.items() for x in tree.flatten(own)[0]]
    counted = [(name, x) for name, x in leaves if x.ndim]
    if any(isinstance(x, PerSequence) for _, x in leaves):
        raise TypeError(f"{given.who} cannot run inside a cell's step. Call it on the whole batch.")
    if not counted:
        return start[None]
    first, like = counted[0]
    for name, x in counted:
        if not agree(x.shape[0], like.shape[0]):
            raise ValueError(
                f"{given.who}: {first} has shape {like.shape} and {name} {x.shape}, but the first "
                "axis of each must count the sequences. A layer's state, (layers, B, H), needs "
                "lt.transpose(state, (1, 0, 2))."
            )
    return start if start.ndim else RepeatOp()(start, like)


def searched(cell: Recurrence, p: object, given: Request) -> list[LoDTensor]:
    """The results of `SearchOp`. This is traced."""
    who, starts = given.who, _starts(given)
    applied = cell.apply(
        p, starts, given.state, given.init, given.context, dense_layout="step", kinds=given.kinds
    )
    step, net = applied.op, applied.op.step_net
    specs = [net.specs[name] for name in net.outputs[: step.outlinks]]
    specs = [each._replace(shape=each.shape[1:]) for each in specs]
    if len(specs) != 1 or len(specs[0].shape) != 1 or specs[0].levels or specs[0].dtype.kind != "f":
        raise TypeError(
            f"{who}: the step's output is {', '.join(map(str, specs)) or None}, but must be one "
            "vector of floats, with a logit for each id."
        )
    length = given.room if isinstance(given.room, int | Size) else given.room.shape[0]
    settings = given.end, length, given.beam_size, given.top_k, cell.fuse
    op = SearchOp(net, step.memories, step.contexts, step.shared_boot, *settings)
    if given.end is not None and given.end >= op.vocabulary:
        raise ValueError(
            f"{who}: end is {given.end}, but the step has logits only for the ids below "
            f"{op.vocabulary}. For no end, pass None."
        )
    if cell.fuse and op.refusal:
        cell.warn(op.refusal.located(applied.lines))
    knob = constant(given.knob, FLOAT64) if type(given.knob) is float else as_tensor(given.knob)
    draws = [] if given.rng is None else [DrawsOp(length)(as_operand(given.rng), starts)]
    return op(*applied.inputs, knob, *draws)
