"""Ragged feeds for a graph of padded batches: each sequence gets what it would get alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder
from lodtensor.core.program import Program
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.tensor import LoDTensor, Shape, Spec, as_tensor
from lodtensor.interop.mapping import Untraceable, varying_axis
from lodtensor.interop.model import Feeds, Weights
from lodtensor.interop.onnx.lengths import EXAMPLE, LONGEST, Lengths
from lodtensor.interop.onnx.lifting import Lifted, Lifting, line_of, shaped, step_shape
from lodtensor.interop.onnx.reading import Feed
from lodtensor.jit.sizes import Conditions, Dim, Size, equal
from lodtensor.ops.join import concat, stack
from lodtensor.ops.levels import lod_reset, rows
from lodtensor.ops.sequence.pad import sequence_lengths
from lodtensor.ops.shape import swapaxes, transpose

if TYPE_CHECKING:
    from lodtensor.interop.onnx.network import OnnxNetwork


class Axes(NamedTuple):
    """Where a feed or an output of the graph has its sequences and their steps."""

    batch: int | None
    time: int | None = None


def ragged_axes(feed: Feed, x: LoDTensor) -> Axes:
    """(batch, time, ...), unless the file declares no batch, or declares it second."""
    shape, names = feed.shape, feed.names
    if shape is not None and len(shape) == x.ndim - 1:
        return Axes(None, 0)
    if shape is not None and len(shape) > 1 and shape[0] is None:
        is_named = "batch" in names[1].lower() or names[1] in ("b", "B")
        if shape[1] == 1 or is_named:
            return Axes(1, 0)
    return Axes(0, 1)


def _first(x: LoDTensor, axis: int) -> LoDTensor:
    return transpose(x, [axis, *(at for at in range(x.ndim) if at != axis)])


def _placed(y: LoDTensor, batch: int | None) -> LoDTensor:
    """The stacked results of the sequences, which go onto the graph's batch axis."""
    return y if batch is None else swapaxes(y, 0, batch + 1)[0]


class Batch:
    """The feeds of one call, of which some are ragged."""

    def __init__(
        self, network: OnnxNetwork, weights: Weights, feeds: Feeds, fetch: tuple[str, ...]
    ) -> None:
        self.network, self.weights, self.fetch = network, weights, fetch
        self.given = {name: x for name, x in feeds.items() if not isinstance(x, LoDTensor)}
        tensors = {name: x for name, x in feeds.items() if isinstance(x, LoDTensor)}
        self.ragged = {name: network.checked(name, x) for name, x in tensors.items() if x.levels}
        self.axes = {name: ragged_axes(network.inputs[name], x) for name, x in self.ragged.items()}
        name, first = next(iter(self.ragged.items()))
        feed, axis, self.count = network.inputs[name], self.axes[name].batch, first.shape[0]
        self.batch_name = feed.names[axis] if feed.names and axis is not None else ""
        self.is_fixed = axis is None or (feed.shape is not None and feed.shape[axis] is not None)
        self.feeds = dict(self.ragged)
        for name, x in feeds.items():
            if name not in self.ragged:
                self.axes[name] = Axes(axis := self.batch_axis(name, as_tensor(x)))
                if name in tensors or axis is not None:
                    self.feeds[name] = network.checked(name, x, axis)
            axis = 0 if name in self.ragged else self.axes[name].batch
            if axis is not None and not agree(x.shape[axis], self.count):
                raise ValueError(
                    f"The feed {name!r} has shape {x.shape}, but its axis {axis} needs an entry "
                    f"for each of the {self.count} sequences."
                )

    def batch_axis(self, name: str, x: LoDTensor) -> int | None:
        """Of a dense feed. With none, all sequences share it."""
        _, shape, names = self.network.inputs[name]
        shape = (None,) * x.ndim if shape is None else shape
        if len(shape) != x.ndim:
            return None
        if self.batch_name and self.batch_name in names:
            return names.index(self.batch_name)
        free = [at for at, n in enumerate(shape) if n is None]
        if self.is_fixed and (ones := [at for at, n in enumerate(shape) if n == 1]):
            if len(shape) == 1 and name not in self.given:
                return 0
            if grown := [at for at in ones if not equal(x.shape[at], 1)]:  # type: ignore[arg-type]
                return grown[0]
        return free[0] if free and not self.is_fixed else None

    def shape_of(self, name: str, count: int, length: Dim) -> Shape:
        """A feed's shape for some sequences of one length."""
        x, (batch, time) = self.feeds[name], self.axes[name]
        if time is None:
            return tuple(count if at == batch else int(n) for at, n in enumerate(x.shape))  # type: ignore[arg-type]
        outer = [length] if batch is None else [count, length][:: 1 if time else -1]
        return *outer, *x.row_shape

    @isolated
    def traced(self, count: int, length: int | None) -> tuple[Program, list[LoDTensor], Conditions]:
        """For a symbol as each length if none is given. Its inputs: the feeds, then the tensors."""
        shapes = {n: self.shape_of(n, count, 0) for n in self.feeds if n not in self.ragged}
        with Recorder() as trace:
            for name in self.ragged:
                shapes[name] = self.shape_of(name, count, length or trace.conditions.new(EXAMPLE))
            feeds = {
                name: trace.input(Spec(shapes[name], x.dtype)) for name, x in self.feeds.items()
            }
            weights = {
                name: trace.input(w.spec, w.is_parameter, w.is_quantized)
                for name, w in self.weights.items()
            }
            outputs = self.network.evaluate(weights, self.given | feeds, self.fetch)
            program = trace.program([*feeds.values(), *weights.values()], outputs)
        return program, [*self.weights.values(), *trace.captured], trace.conditions

    def axes_that_grow(self, count: int, length: int) -> list[list[int]] | None:
        """For each output, against one sequence of the example's length, if shapes can tell."""
        with contextlib.suppress(ValueError):
            programs = self.traced(1, EXAMPLE)[0], self.traced(count, length)[0]
            small, large = ([each.specs[name].shape for name in each.outputs] for each in programs)
            return [
                [at for at, (m, n) in enumerate(zip(a, b, strict=True)) if m != n]
                for a, b in zip(small, large, strict=True)
            ]
        return None

    def batch_axes(self, shapes: Sequence[Shape]) -> Iterator[int | None]:
        """For the outputs of one sequence."""
        declared = [self.network.output_axes.get(name, ()) for name in self.fetch]
        has_batch = any(each.batch is not None for n, each in self.axes.items() if n in self.ragged)
        is_named = bool(self.batch_name) and all(self.batch_name in each for each in declared)
        is_plain = all(shape[:1] == (1,) and shape.count(1) == 1 for shape in shapes)
        grown = None if is_named or is_plain or not has_batch else self.axes_that_grow(2, EXAMPLE)
        for at, (shape, names) in enumerate(zip(shapes, declared, strict=True)):
            axes = [names.index(self.batch_name)] if is_named else range(len(shape))
            if grown is not None:
                axes = grown[at]
            elif not has_batch and any(type(n) is not int for n in shape):
                axes = []
            yield next((axis for axis in axes if shape[axis : axis + 1] == (1,)), None)

    def at_once(self) -> list[LoDTensor]:
        if not self.given.keys().isdisjoint(self.feeds):
            raise Untraceable("a feed of each sequence decides a shape or a branch")
        try:
            program, shared, conditions = self.traced(1, None)
        except Untraceable:
            raise
        except ValueError as error:
            raise Untraceable(f"it does not take every length ({error})") from error
        counts = [sequence_lengths(x) for x in self.ragged.values()]
        lengths = Lengths(conditions, counts)
        specs = [spec.resized(lengths.simplest) for spec in program.input_specs]
        likes: dict[Size, LoDTensor] = {}
        for x, spec in zip(self.ragged.values(), specs, strict=False):
            likes.setdefault(line_of(spec), x)  # type: ignore[arg-type]
        lifting, inputs = Lifting(lengths, likes), []
        for (name, x), spec in zip(self.feeds.items(), specs, strict=False):
            if (batch := self.axes[name].batch) is not None and not x.levels:
                x = _first(x, batch)
            elif not x.levels:
                inputs.append(Lifted(x, spec, False))
                continue
            inputs.append(Lifted(shaped(rows(x), step_shape(spec)), spec))
        for name, own in lengths.lengths.items():
            low, high = lengths.served.start, lengths.served[-1]
            if (leader := lengths.leaders[name]) != name:
                lifting.checks.append(own == lengths.lengths[leader])
            elif low > 1 or high < LONGEST:
                lifting.checks.append(((own >= low) & (own <= high)) | (own == 0))
        inputs += [
            Lifted(x, spec, False) for x, spec in zip(shared, specs[len(inputs) :], strict=True)
        ]
        results, outputs = lifting.run(program, inputs), []
        for y, batch in zip(results, self.batch_axes([y.spec.shape for y in results]), strict=True):
            if (time := varying_axis(y.spec.shape)) is None:
                outputs.append(_placed(lifting.own(y), batch))
                continue
            if y.spec.shape[time] != line_of(y.spec):
                raise Untraceable("an output has several entries for each step")
            row = [n for at, n in enumerate(y.spec.shape) if type(n) is int and at != batch]
            outputs.append(shaped(lifting.ragged(y), row))
        return list(map(lifting.checked, outputs))

    def alone(self, seq: int) -> dict[str, object]:
        feeds: dict[str, object] = dict(self.given)
        for name, x in self.feeds.items():
            batch, time = self.axes[name]
            if batch is not None:
                x = x[*[slice(None)] * batch, seq : seq + 1] if time is None else x[seq][None]
            feeds[name] = swapaxes(x, 0, 1) if batch and time == 0 else x[seq] if x.levels else x
        return feeds

    def singly(
        self,
        run: Callable[[Mapping[str, object]], list[LoDTensor]],
        known: dict[object, list[Axes]],
    ) -> list[LoDTensor]:
        """One call for each sequence. `known` keeps the axes of the outputs."""
        if not self.count:
            raise ValueError("This model runs one sequence at a time, so it needs at least one.")
        results = list(zip(*[run(self.alone(seq)) for seq in range(self.count)], strict=True))
        if (key := (self.fetch, *self.axes.values())) not in known:
            known[key] = self.output_axes(results)
        outputs = []
        for name, pieces, (batch, time) in zip(self.fetch, results, known[key], strict=True):
            if time is not None:
                pieces = [_first(y, time) for y in pieces]  # type: ignore[assignment]
            if not all(
                shapes_agree(y.shape[time is not None :], pieces[0].shape[time is not None :])
                for y in pieces
            ):
                raise ValueError(
                    f"The output {name!r} has shapes such as {pieces[0].shape}, which differ "
                    "between sequences in more than a time axis. Leave it out with fetch=."
                )
            if time is None:
                outputs.append(_placed(stack(pieces), batch))
                continue
            y = concat(pieces, 0)
            y = y if batch is None else y[*[slice(None)] * (batch + (batch < time)), 0]
            outputs.append(lod_reset(y, [np.cumsum([0, *map(len, pieces)])]))
        return outputs

    def output_axes(self, results: Sequence[Sequence[LoDTensor]]) -> list[Axes]:
        grown = self.axes_that_grow(1, 2 * EXAMPLE + 6)
        if grown is None:  # then only these results can tell
            lengths = tuple(next(iter(self.ragged.values())).lengths())
            grown = []
            for pieces in results:
                extents = enumerate(zip(*(y.shape for y in pieces), strict=False))
                grown.append([at for at, n in extents if n == lengths or len(set(n)) > 1][-1:])
        times = [each[0] if each else None for each in grown]
        shapes = [
            tuple(None if at == time else n for at, n in enumerate(pieces[0].shape))
            for pieces, time in zip(results, times, strict=True)
        ]
        return list(map(Axes, self.batch_axes(shapes), times))
