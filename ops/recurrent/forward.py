"""RecurrentOp: segment the inputs, run the step net in a scope per step, join the outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

from lodtensor.core import lod as lods
from lodtensor.core.graph import general_spec, record, without_symbols
from lodtensor.core.op import Op, Own
from lodtensor.core.program import Program
from lodtensor.core.scope import Scope, StepScopes
from lodtensor.core.shapes import agree, shapes_agree
from lodtensor.core.stepping import batched_spec
from lodtensor.core.tensor import LoDTensor, Opaque, Spec, wrap
from lodtensor.jit.arrays import filled
from lodtensor.jit.plan import LIVE
from lodtensor.ops.recurrent.layout import Layout
from lodtensor.ops.recurrent.schedule import Schedule, entries, join
from lodtensor.ops.select import take

T = TypeVar("T")
Kind = TypeVar("Kind", bound="RecurrentOp")


class Link(NamedTuple):
    """A variable of the outer scope, and the name of its part in a step's scope."""

    external: str
    internal: str


class Memory(NamedTuple):
    """A step's `var` is the next step's `pre_var`; the first takes the outer `boot_var`."""

    var: str
    pre_var: str
    boot_var: str
    final_var: str | None = None


@functools.lru_cache(maxsize=256)
def specialised(step_net: Program, specs: tuple[Spec, ...]) -> Program:
    """The step net with the specs of all its variables, for inputs of these specs."""
    is_traced = step_net.input_outlines == specs
    return step_net if is_traced else record(step_net, specs)


@functools.lru_cache(maxsize=256)
def with_int8(step_net: Program, quantized: tuple[int, ...]) -> Program:
    return record(step_net, step_net.input_specs, quantized)


def _are_alike(a: Spec, b: Spec) -> bool:
    return shapes_agree(a.shape, b.shape) and a[1:] == b[1:]


class RecurrentOp(Op):
    """Run a step net along sequences. See `linked` for building one by hand.

    The inputs are the in-links, the boot memories, the contexts and the shared values. The step
    net reads their parts for the live sequences in the same order, and returns the out-links and
    then the next memories. The results are the out-links, the last memories and, with
    `keep_scopes`, the scope of every step.
    """

    step_net: Program
    inlinks: int
    memories: int
    contexts: int = 0
    dense_layout: str = "time_major"
    level: int = -1
    reverse: bool = False
    shared_boot: bool = False  # whether one boot value serves all sequences
    keep_scopes: bool = False

    @classmethod
    def linked(
        cls,
        step_net: Program,
        inlinks: Sequence[tuple[str, str]],
        outlinks: Sequence[tuple[str, str]],
        memories: Sequence[Memory | tuple[str, str, str]],
        contexts: Sequence[tuple[str, str]] = (),
        step_scopes: str = "step_scopes",
        **attributes: Own,
    ) -> Self:
        """The op wired by `Link`s and `Memory`s. The net's other inputs come from the scope."""
        states = [Memory(*memory) for memory in memories]
        links = [*inlinks, *((each.boot_var, each.pre_var) for each in states), *contexts]
        linked = {internal for _, internal in links}
        links += [(name, name) for name in step_net.inputs if name not in linked]
        written = [*(internal for _, internal in outlinks), *(each.var for each in states)]
        finals = [each.final_var or f"{each.var}@FINAL" for each in states]
        return cls(
            Program(step_net.ops, [internal for _, internal in links], written),
            *(len(inlinks), len(states), len(contexts)),
            keep_scopes=True,
            inputs=[external for external, _ in links],
            outputs=[*(external for external, _ in outlinks), *finals, step_scopes],
            **attributes,
        )

    def recast(self, kind: type[Kind], **changes: Own) -> Kind:
        """This recurrence as an op of another class, or with other attributes."""
        names = RecurrentOp.attribute_names
        return kind(**{name: getattr(self, name) for name in names} | changes)

    def roles(self, values: Sequence[T]) -> tuple[Sequence[T], ...]:
        """The inputs, or the step net's, as (in-links, memories, contexts, shared)."""
        a, b = self.inlinks, self.inlinks + self.memories
        return values[:a], values[a:b], values[b : b + self.contexts], values[b + self.contexts :]

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.inlinks, self.memories, self.contexts

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return any(op.is_random for op in self.step_net.ops)

    @property
    def outlinks(self) -> int:
        return len(self.step_net.outputs) - self.memories

    def layout(self, x: LoDTensor) -> Layout:
        return Layout.of(x, self.dense_layout, self.level)

    def net_for(self, *inputs: LoDTensor) -> Program:
        """The step net, specialised to these inputs."""
        if not self.inlinks or len(inputs) != len(self.step_net.inputs):
            raise ValueError(
                f"The step net reads {list(self.step_net.inputs)}, of which at least one must be "
                f"an in-link, but the recurrence got {len(inputs)} inputs."
            )
        inlinks, boots, contexts, shared = self.roles(inputs)
        layout, skipped = self.layout(inputs[0]), 0 if self.shared_boot else 1
        own = [
            *(layout.item_spec(x) for x in inlinks),
            *(Spec(boot.shape[skipped:], boot.dtype, boot.levels) for boot in boots),
            *(Spec(each.shape[1:], each.dtype, each.levels) for each in contexts),
        ]
        specs = *map(batched_spec, own), *map(general_spec, shared)
        return specialised(self.step_net, tuple(map(without_symbols, specs)))

    def for_quantized(self, *inputs: LoDTensor) -> RecurrentOp:
        if getattr(self, "is_fused", False):
            return self
        shared, net = self.roles(range(len(inputs)))[3], self.net_for(*inputs)
        new = with_int8(net, tuple(at for at in shared if inputs[at].is_quantized))
        return self if new == net else dataclasses.replace(self, step_net=new)

    def check_batch(self, *inputs: LoDTensor) -> None:
        """Check that all inputs have the same sequences, as far as shapes can tell."""
        (first, *inlinks), boots, contexts, _ = self.roles(inputs)
        layout = self.layout(first)
        for x in inlinks:
            outer = layout.outer_shape(x), layout.outer_shape(first)
            if min(x.levels, layout.axes - 1) != layout.levels or not shapes_agree(*outer):
                raise ValueError(
                    f"The inputs of a recurrence must have the same steps, but have shapes "
                    f"{first.shape} and {x.shape}. Pass what is per sequence as context=."
                )
        batch = layout.batch(first)
        named = [("state", () if self.shared_boot else boots), ("context", contexts)]
        for name, x in ((name, x) for name, values in named for x in values):
            if not x.ndim or not agree(x.shape[0], batch):
                hint = " To start all sequences alike, pass init=." if name == "state" else ""
                raise ValueError(
                    f"The {name} has shape {x.shape}, but needs an entry for each of the input's "
                    f"{batch} sequences.{hint}"
                )

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        self.check_batch(*inputs)
        net, x = self.net_for(*inputs), inputs[0]
        specs = [net.specs[name] for name in net.outputs]
        before, after = self.roles(net.input_specs)[1], specs[self.outlinks :]
        if not all(map(_are_alike, before, after)) or any(spec.levels for spec in after):
            raise ValueError(
                f"Memories must be dense and keep their shape and dtype, but a step turns "
                f"{', '.join(map(str, before))} into {', '.join(map(str, after))}."
            )
        if any(spec.shape[:1] != (LIVE,) for spec in specs):
            raise ValueError("Every out-link must have a row for each live sequence.")
        return self.result_specs(net, x) + [Opaque.SPEC] * self.keep_scopes

    def result_specs(self, net: Program, x: LoDTensor) -> list[Spec]:
        layout = self.layout(x)
        specs = [without_symbols(net.specs[name]) for name in net.outputs]
        outer, batch = layout.outer_shape(x), layout.batch(x)
        return [
            *(
                Spec((*outer, *spec.shape[1:]), spec.dtype, layout.levels + spec.levels)
                for spec in specs[: self.outlinks]
            ),
            *(Spec((batch, *spec.shape[1:]), spec.dtype) for spec in specs[self.outlinks :]),
        ]

    def check_steps(self, inlinks: Sequence[LoDTensor], layout: Layout) -> None:
        lod = inlinks[0].lod
        for x in inlinks[1:]:
            if x.lod is not lod:
                lods.require_same(lod[: layout.levels], x.lod[: layout.levels], "recurrence")

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        inlinks, boots, contexts, shared = self.roles(inputs)
        net, layout = self.step_net, self.layout(inputs[0])
        self.check_steps(inlinks, layout)
        walk = layout.walk(inputs[0])
        schedule = Schedule(walk, self.reverse)
        items = [layout.items(x) for x in inlinks]
        if self.shared_boot:
            boots = [wrap(filled(boot.data, (walk.batch, *boot.data.shape))) for boot in boots]
        states = [take(boot, schedule.order) for boot in boots]
        contexts = [take(context, schedule.order) for context in contexts]
        parent = Scope(dict(zip(self.roles(net.inputs)[3], shared, strict=True)))

        scopes = StepScopes()
        steps: list[list[LoDTensor]] = []
        finished: list[list[LoDTensor]] = []
        for rows in schedule.steps:
            live = len(rows)
            finished.append([entries(state, live, len(state)) for state in states])
            own = [take(x, rows) for x in items] + [entries(x, 0, live) for x in states + contexts]
            scope = Scope(dict(zip(net.inputs, own, strict=False)), parent)
            net.run(scope)
            results = [scope[name] for name in net.outputs]
            steps.append(results[: self.outlinks])
            states = results[self.outlinks :]
            scopes += [scope] * self.keep_scopes

        traced = self.net_for(*inputs)
        outputs = [
            schedule.concat_outputs([step[at] for step in steps], traced.specs[name], inputs[0])
            for at, name in enumerate(traced.outputs[: self.outlinks])
        ]
        finals = zip(states, *reversed(finished), strict=True)
        return [
            *(layout.restore(output, inputs[0]) for output in outputs),
            *(schedule.in_callers_order(join(pieces)) for pieces in finals),
            *[Opaque(scopes)] * self.keep_scopes,
        ]

    def input_name(self, index: int) -> str:
        names = "x", "init" if self.shared_boot else "the state", "the context", "a weight"
        roles = self.roles(range(index + 1))
        return next(name for name, role in zip(names, roles, strict=True) if index in role)

    def is_weight(self, index: int) -> bool:
        is_boot = self.inlinks <= index < self.inlinks + self.memories
        return (
            self.shared_boot if is_boot else index >= self.inlinks + self.memories + self.contexts
        )

    def expand(self, *inputs: LoDTensor) -> Own:
        if self.keep_scopes:
            return NotImplemented
        return dataclasses.replace(self, keep_scopes=True)(*inputs)[:-1]

    def gradients(
        self,
        wanted: Sequence[bool],
        d_out: list[LoDTensor | None],
        out: list[LoDTensor],
        *inputs: LoDTensor,
    ) -> list[LoDTensor | None]:
        # Imported late, since the gradient is built on this class.
        from lodtensor.ops.recurrent.backward import recurrent_gradients

        return recurrent_gradients(self, wanted, d_out[:-1], out[-1], inputs)

    def __repr__(self) -> str:
        counts = f"inlinks={self.inlinks}, memories={self.memories}, contexts={self.contexts}"
        return f"{type(self).__name__}({counts}{', reverse' if self.reverse else ''})"
