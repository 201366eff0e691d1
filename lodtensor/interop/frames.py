"""A model for one frame as a recurrent layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from lodtensor.compiler.cell import Cell
from lodtensor.compiler.compiled import explain
from lodtensor.compiler.dispatch import Dispatcher
from lodtensor.compiler.fusion.hoist import hoisted
from lodtensor.compiler.survey import Immutable
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, without_symbols
from lodtensor.core.lazy import lazy
from lodtensor.core.op import listed, recorder
from lodtensor.core.program import Program
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.tensor import LoDTensor, Shape, Spec, as_tensor
from lodtensor.interop.mapping import Untraceable, mapped, unrolled
from lodtensor.interop.model import Given, Network, Weights
from lodtensor.jit.arrays import Array
from lodtensor.nn.module import Module
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.join import concat, split
from lodtensor.ops.levels import add_levels, rows
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.recurrent.layout import Layout
from lodtensor.ops.recurrent.schedule import Schedule
from lodtensor.ops.sequence.pad import sequence_lengths
from lodtensor.ops.shape import ReshapeOp
from lodtensor.ops.values import cast, constant

Tensors: TypeAlias = list[LoDTensor]
Named: TypeAlias = Mapping[str, LoDTensor | ArrayLike]
Value: TypeAlias = LoDTensor | Array | None
Result: TypeAlias = tuple[Tensors, dict[str, LoDTensor]]
MOST_WRITTEN_OUT = 4  # steps of a recurrence inside a frame


def _row(shape: Shape) -> Shape:
    return shape[1:] if shape[:1] == (1,) else shape


def _as_rows(x: LoDTensor, shape: Shape) -> LoDTensor:
    return ReshapeOp(len(x.row_shape), shape)(x)  # type: ignore[arg-type]


class Frame(Immutable):
    """One frame's program: from the feeds, the state and shared tensors to outputs and state."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def fused(self, own: Tensors, shared: Tensors, feeds: int) -> Tensors:
        """Along ragged feeds, or for one step of dense ones."""
        if any(isinstance(op, RecurrentOp) for op in self.program.ops):
            raise Untraceable("its frames hold recurrences of their own")
        layout = "time_major" if own[0].levels else "step"
        try:
            call = one_frame.apply((self, shared), own[:feeds], own[feeds:], dense_layout=layout)
        except TypeError as error:
            raise Untraceable(f"its frame cannot be a step ({error})") from error
        if (refusal := hoisted(call.op.step_net, call.op.counts).refusal) is not None:
            raise Untraceable(str(refusal))
        outputs, state = call.run()
        return [*outputs, *state]

    def of_each(self, own: Tensors, shared: Tensors) -> Tensors:
        """For inputs that have an entry for each stream on a first axis."""
        values = dict(zip(self.program.inputs, [*own, *shared], strict=True))
        varying = set(self.program.inputs[: len(own)])
        for op in self.program.ops:
            operands, flags = [values[n] for n in op.inputs], [n in varying for n in op.inputs]
            results = mapped(op, operands, flags) if any(flags) else listed(op(*operands))
            values.update(zip(op.outputs, results, strict=True))
            varying.update(op.outputs if any(flags) else ())
        return [
            values[name] if name in varying else RepeatOp()(values[name], own[0])
            for name in self.program.outputs
        ]


@Cell
def one_frame(p: tuple[Frame, Tensors], feeds: Tensors, state: Tensors) -> tuple[Tensors, Tensors]:
    frame, shared = p
    results = frame.program(*feeds, *state, *shared)
    count = len(results) - len(state)
    return results[:count], results[count:]


class Wiring(Immutable):
    """Which of a network's feeds are its state, and which never change."""

    def __init__(self, network: Network, state: Mapping[str, str], fixed: Named) -> None:
        for what, names, known in (
            ("state", state, network.feeds),
            ("fixed", fixed, [name for name in network.feeds if name not in state]),
            ("state", state.values(), network.fetches),
        ):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(
                    f"as_layer: {what} names {unknown}, but can name only {list(known)} there. It "
                    "is state={feed: output, ...} and fixed={feed: value, ...}."
                )
        self.network, self.state = network, dict(state)
        self.fixed = {name: Given.of(network.checked(name, x).data) for name, x in fixed.items()}
        self.feeds = tuple(n for n in network.feeds if n not in state and n not in fixed)
        self.fetches = tuple(name for name in network.fetches if name not in state.values())
        if not self.feeds:
            raise ValueError("as_layer: every feed is in state or fixed, so none takes the frames.")
        self.too_deep: set[tuple[Shape, ...]] = set()  # rows whose frames cannot be a fused step

    @lazy
    def stepper(self) -> Dispatcher:
        return Dispatcher(_step)

    @lazy
    def runner(self) -> Dispatcher:
        return Dispatcher(_whole)

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if not isinstance(v, Dispatcher)}

    def spec_for(self, name: str, x: LoDTensor | None) -> Spec:
        """For one frame of one stream. A size that the file leaves open is 1, or the row's."""
        shape, dtype, _ = self.network.feed_spec(name)
        if x is None:
            return Spec(tuple(n or 1 for n in shape), dtype)
        row = without_symbols(Spec(x.row_shape, dtype)).shape  # an export leaves some sizes open
        for each in ((1, *row), row):
            if shapes_agree(each, shape) and x.ndim:
                return Spec(tuple(a or b or 1 for a, b in zip(each, shape, strict=True)), dtype)
        raise ValueError(
            f"{name!r} has shape {x.shape}, but each of its rows must be the model's feed for one "
            f"frame without its leading 1: {_row(tuple(n or 1 for n in shape[:1]) + shape[1:])}. "
            "Its first axis counts the streams, and is no part of a row."
        )

    @isolated
    def frame(self, weights: Weights, specs: Sequence[Spec]) -> tuple[Frame, Tensors]:
        fetch, count = (*self.fetches, *self.state.values()), len(self.feeds)
        with Recorder() as trace:
            inputs = [trace.input(spec) for spec in specs]
            own = {
                n: trace.input(w.spec, w.is_parameter, w.is_quantized) for n, w in weights.items()
            }
            feeds = dict(zip([*self.feeds, *self.state], inputs, strict=True))
            fixed = {name: x.array() for name, x in self.fixed.items()}
            results = self.network.outputs(own, feeds | fixed, fetch)
            for name, before, after in zip(
                self.state, inputs[count:], results[len(self.fetches) :], strict=True
            ):
                if (before.shape, before.dtype) != (after.shape, after.dtype):
                    raise ValueError(
                        f"as_layer: the state {name!r} is {before.spec}, but the output "
                        f"{self.state[name]!r} that feeds it is {after.spec}."
                    )
            program = trace.program([*inputs, *own.values()], results)
            given = [*inputs, *own.values(), *trace.captured.values()]
            program = trace.program(
                [*inputs, *own.values()], unrolled(program, given, MOST_WRITTEN_OUT)
            )
        return Frame(program), [*weights.values(), *trace.captured]

    def prepared(
        self, weights: Weights, values: Sequence[LoDTensor | None], anchor: LoDTensor
    ) -> tuple[Frame, Tensors, Tensors]:
        """The frame, its shared tensors, and the feeds and the state with rows that fit it."""
        names, own = [*self.feeds, *self.state], []
        specs = list(map(self.spec_for, names, values))
        for name, x, (shape, dtype, _) in zip(names, values, specs, strict=True):
            x = RepeatOp()(constant(0, dtype, shape), anchor) if x is None else x  # type: ignore[arg-type]
            if not agree(x.shape[0], anchor.shape[0]):
                raise ValueError(
                    f"{name!r} has shape {x.shape}, but needs an entry for each of the "
                    f"{anchor.shape[0]} streams."
                )
            if not np.can_cast(x.dtype, dtype, "same_kind"):
                raise ValueError(f"{name!r} is {x.spec}, but the model takes {dtype}.")
            own.append(_as_rows(cast(x, dtype), shape))
        return *self.frame(weights, specs), own

    def result(self, values: Sequence[LoDTensor]) -> Result:
        values = [_as_rows(y, _row(y.row_shape)) for y in values]
        count = len(self.fetches)
        return values[:count], dict(zip(self.state, values[count:], strict=True))


def _step(wiring: Wiring, weights: Weights, *values: LoDTensor | None) -> Result:
    assert values[0] is not None
    if any(x is not None and (x.levels or not x.ndim) for x in values):
        raise ValueError("step: each feed must be dense, (B, ...). For recordings, call the layer.")
    frame, shared, own = wiring.prepared(weights, values, values[0])
    try:  # as a step of the cell, it gives the very bits that a whole recording does
        return wiring.result(frame.fused(own, shared, len(wiring.feeds)))
    except Untraceable:
        return wiring.result(frame.of_each(own, shared))


def _whole(wiring: Wiring, weights: Weights, *values: LoDTensor | None) -> Result:
    assert values[0] is not None
    frame, shared, own = wiring.prepared(weights, values, sequence_lengths(values[0]))
    return wiring.result(frame.fused(own, shared, len(wiring.feeds)))


class FrameLayer(Module):
    """What `Model.as_layer` returns. It shares the model's `weights`."""

    def __init__(self, wiring: Wiring, weights: Weights) -> None:
        self.wiring, self.weights = wiring, weights

    def __call__(self, feeds: Named, state: Named | None = None) -> Result:
        """Whole recordings, (B, None, ...): the outputs for each frame, and the last state."""
        wiring, values = self.wiring, self._values(feeds, state)
        frames = [as_tensor(feeds[name]) for name in wiring.feeds]
        for name, x in zip(wiring.feeds, frames, strict=True):
            if x.levels != 1:
                raise ValueError(
                    f"{name!r} has shape {x.shape}, but must be ragged, (B, None, ...). Use "
                    "LoDTensor.from_sequences([frames]) for one recording, or .step for one frame."
                )
        if (key := tuple(x.row_shape for x in frames)) not in wiring.too_deep or recorder.get():
            try:
                return wiring.runner(_whole, wiring, self.weights, *values)
            except Untraceable as reason:
                if recorder.get() is not None:
                    raise TypeError(
                        f"A call of this layer cannot be compiled or exported, as {reason}. Its "
                        ".step can."
                    ) from None
                wiring.too_deep.add(key)
        return self._frame_by_frame(frames, values[len(frames) :])

    def step(self, feeds: Named, state: Named | None = None) -> Result:
        """The next frame of each live stream, (B, ...): its outputs, and the new state."""
        wiring = self.wiring
        return wiring.stepper(_step, wiring, self.weights, *self._values(feeds, state))

    def explain(self, feeds: Named, state: Named | None = None) -> str:
        """The program of a call for ragged feeds, or else that of a step."""
        wiring, values = self.wiring, self._values(feeds, state)
        road = (
            (wiring.runner, _whole) if getattr(values[0], "levels", 0) else (wiring.stepper, _step)
        )
        try:
            return explain(*road, wiring, self.weights, *values)
        except Untraceable as reason:
            return f"Runs as: one step for each frame, as {reason}"

    def _values(self, feeds: Named, state: Named | None) -> list[Value]:
        wiring, values = self.wiring, list[Value]()
        for what, given, names in (("feeds", feeds, wiring.feeds), ("state", state, wiring.state)):
            if given is None and what == "state":
                return [*values, *[None] * len(names)]
            is_mapping = type(given) is dict or isinstance(given, Mapping)
            if not (is_mapping and len(given) == len(names) and all(n in given for n in names)):  # type: ignore[arg-type, operator]
                found = list(given) if is_mapping else f"a {type(given).__name__}"  # type: ignore[arg-type]
                raise ValueError(
                    f"The layer needs a dict of the {what} {list(names)}, not {found}. "
                    "A feed that never changes goes into as_layer's fixed=."
                )
            for name in names:
                values.append(x if type(x := given[name]) is np.ndarray else as_tensor(x))  # type: ignore[index]
        return values

    def _frame_by_frame(self, frames: Tensors, given: Sequence[Value]) -> Result:
        """All recordings advance together, longest first, in one native call for each frame."""
        wiring, first = self.wiring, frames[0]
        if not all(np.array_equal(x.lengths(), first.lengths()) for x in frames):
            raise ValueError(f"The feeds {list(wiring.feeds)} must have the same lengths.")
        schedule = Schedule(Layout("lod", 1).walk(first), False)
        state, count = [], len(first)
        for name, x in zip(wiring.state, given, strict=True):
            shape, dtype, _ = wiring.spec_for(name, None)
            x = constant(0, dtype, (count, *_row(shape))) if x is None else as_tensor(x)  # type: ignore[arg-type]
            if x.shape[:1] != (count,):
                raise ValueError(f"{name!r} has shape {x.shape}, but there are {count} recordings.")
            state.append(x[schedule.order])
        steps, ended = [], list[Tensors]()
        places = schedule.steps or [np.zeros(0, np.int64)]
        in_turn, counts = np.concatenate(places), list(map(len, places))
        by_step = [split(rows(x)[in_turn], counts, 0) for x in frames]
        for live, *frame in zip(counts, *by_step, strict=True):
            if live < count:
                ended.append([x[live:] for x in state])
                state, count = [x[:live] for x in state], live
            outputs, new = wiring.stepper(_step, wiring, self.weights, *frame, *state)
            steps.append(outputs)
            state = list(new.values())
        by_row, by_recording = np.argsort(in_turn), np.argsort(schedule.order)
        outputs = [add_levels(concat(y, 0)[by_row], first, 1) for y in zip(*steps, strict=True)]
        last = [concat(x, 0)[by_recording] for x in zip(state, *ended[::-1], strict=True)]
        return outputs, dict(zip(wiring.state, last, strict=True))

    def __repr__(self) -> str:
        wiring = self.wiring
        return f"FrameLayer(feeds={list(wiring.feeds)}, state={list(wiring.state)})"
