"""Program: ops in running order, joined by the names of their variables."""

from __future__ import annotations

import copy
import textwrap
from collections.abc import Hashable, Iterable, Mapping, Sequence

from lodtensor.core.lazy import lazy
from lodtensor.core.op import Op
from lodtensor.core.operands import Operand, as_operands, listed
from lodtensor.core.scope import Scope
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.jit.sizes import Dim, Size, is_unknown

Step = tuple[Op, Sequence[str], Sequence[str], list[str]]


class Program:
    """A list of wired ops. Call it like a function, or run it on a Scope.

    `inputs` defaults to the variables that are read before they are written. Programs with the
    same ops, names and specs are equal.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        inputs: Iterable[str] | None = None,
        outputs: Iterable[str] = (),
        specs: Mapping[str, Spec] | None = None,
    ) -> None:
        self.ops = tuple(ops)
        self.outputs = tuple(outputs)
        self.inputs = tuple(self._free_variables() if inputs is None else inputs)
        self.specs = dict(specs or {})

    def _free_variables(self) -> list[str]:
        free: dict[str, None] = {}
        written: set[str] = set()
        for op in self.ops:
            free.update((name, None) for name in op.inputs if name not in written)
            written.update(op.outputs)
        free.update((name, None) for name in self.outputs if name not in written)
        return list(free)

    def infer_shape(self, scope: Scope) -> None:
        """Check every op, and leave a placeholder for each variable in the scope."""
        for op in self.ops:
            op.infer_shape(scope)

    def run(self, scope: Scope) -> None:
        """Run every op, and leave all variables in the scope."""
        # Ops that were wired by hand are their owner's to change, so they are checked every time.
        for op in [step[0] for step in self._steps] if self.specs else self.ops:
            op.run(scope)

    @lazy
    def _steps(self) -> list[Step]:
        """Each op, its inputs and outputs, and the variables that nothing needs after it."""
        last = {name: at for at, op in enumerate(self.ops) for name in (*op.inputs, *op.outputs)}
        steps: list[Step] = [(copy.copy(op).frozen(), op.inputs, op.outputs, []) for op in self.ops]
        for name in last.keys() - self.outputs:
            steps[last[name]][-1].append(name)
        return steps

    def __call__(self, *inputs: Operand) -> list[LoDTensor]:
        """The outputs for these inputs. Each value is freed after its last use."""
        if len(inputs) != len(self.inputs):
            raise TypeError(f"The program reads {list(self.inputs)}, but got {len(inputs)} values.")
        values = dict(zip(self.inputs, as_operands(inputs)))  # noqa: B905
        read, known = values.__getitem__, self.sizes_for(values) if self._is_sized else None
        for op, reads, writes, spent in self._steps:
            results = (op.bound(known) if known else op)(*map(read, reads))
            if type(results) is list or len(writes) != 1:
                values.update(zip(writes, listed(results), strict=True))
            else:
                values[writes[0]] = results
            del results
            for name in spent:
                del values[name]
        return list(map(read, self.outputs))

    @lazy
    def _is_sized(self) -> bool:
        return any(op.symbolic for op in self.ops)

    @lazy
    def sizes(self) -> list[Size]:
        """The symbols that are sizes of the inputs, from which all others follow that are known."""
        found = (n for spec in self.input_specs for n in spec.shape if type(n) is Size)
        return [n for n in dict.fromkeys(found) if n.text.isidentifier() and not is_unknown(n)]

    def sizes_for(self, inputs: Mapping[str, LoDTensor]) -> dict[str, Dim]:
        """The value of each symbol that is the size of an input."""
        shapes = ((self.specs[name].shape, x.shape) for name, x in inputs.items())
        pairs = (pair for own, given in shapes for pair in zip(own, given, strict=True))
        return {
            own.text: given
            for own, given in pairs
            if type(own) is Size and own.text.isidentifier() and given is not None
        }

    @property
    def input_specs(self) -> list[Spec]:
        return [self.specs[name] for name in self.inputs]

    @lazy
    def input_outlines(self) -> tuple[Spec | None, ...]:
        """The specs of the inputs, with None for an unknown size, whose symbol is its own."""
        specs = map(self.specs.get, self.inputs)
        return tuple(x and x.resized(lambda n: None if is_unknown(n) else n) for x in specs)

    @lazy
    def _key(self) -> tuple[int, Hashable]:
        ops = tuple((op.key, tuple(op.inputs), tuple(op.outputs)) for op in self.ops)
        key = ops, self.inputs, self.outputs, self.input_outlines
        return hash(key), key

    def __hash__(self) -> int:
        return self._key[0]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self.ops, self.inputs, self.outputs, self.specs)

    def __repr__(self) -> str:
        return f"<Program of {len(self.ops)} ops>"

    def _declared(self, names: Iterable[str]) -> str:
        return ", ".join(f"{n}: {self.specs[n]}" if n in self.specs else n for n in names)

    def __str__(self) -> str:
        lines = [f"inputs {self._declared(self.inputs)}"]
        for op in self.ops:
            lines.append(f"{self._declared(op.outputs)} = {op} <- {', '.join(op.inputs)}")
            nets = [value for value in op.attributes.values() if isinstance(value, Program)]
            lines += [textwrap.indent(str(net), "    | ") for net in nets]
        return "\n".join([*lines, f"outputs {', '.join(self.outputs)}"])

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with fused ops filled in."""
        lines = ["digraph {", "  node [shape=box];"]
        writers = {}
        for at, name in enumerate(self.inputs):
            writers[name] = f"in{at}"
            lines.append(f"  in{at} [shape=ellipse, label={_quoted(self._declared([name]))}];")
        for at, op in enumerate(self.ops):
            mark = ", style=filled, fillcolor=gold" if getattr(op, "is_fused", False) else ""
            lines.append(f"  op{at} [label={_quoted(type(op).__name__)}{mark}];")
            lines += [f"  {writers[name]} -> op{at} [label={_quoted(name)}];" for name in op.inputs]
            writers.update(dict.fromkeys(op.outputs, f"op{at}"))
        for at, name in enumerate(self.outputs):
            lines.append(f"  out{at} [shape=ellipse, label={_quoted(self._declared([name]))}];")
            lines.append(f"  {writers[name]} -> out{at};")
        return "\n".join([*lines, "}"])


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
