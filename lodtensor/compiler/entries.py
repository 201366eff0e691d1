"""An entry: one generated function that recognises the arguments of a kept trace, and runs it.

It does for one tree what flattening it and looking it up do for any, in straight-line code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from lodtensor.compiler.source import Source, spelt
from lodtensor.compiler.specialisation import Specialisation, free_axes, general_outline
from lodtensor.compiler.traces import Kept
from lodtensor.core import tree
from lodtensor.core.active import open_tapes, recorder
from lodtensor.core.forms import Form, form_of
from lodtensor.core.parameter import Parameter, is_concrete
from lodtensor.core.tensor import LoDTensor, Opaque, wrap

MISS = object()  # what an entry returns for arguments that are not its own


def entry_for(
    kept: Kept[Specialisation], structure: tree.Branch, inputs: Sequence[LoDTensor]
) -> Callable[..., object]:
    """`inputs` are the leaves of one call, and then what the function captured."""
    return _EntryWriter(kept, inputs).entry(structure)


def _differs(a: object, b: object) -> bool:
    return type(a) is not type(b) or a != b or repr(a) != repr(b)  # as -0.0 does from 0.0


def _parameter_check(parameters: Sequence[LoDTensor]) -> tuple[Callable[..., bool], list[object]]:
    """Whether others are like these, and the versions of the last that were."""
    outline, passed = general_outline(parameters), list[object]([None])
    kinds = [type(x._data) for x in parameters]

    def fit(versions: object, *others: Parameter) -> bool:
        if not all(map(is_concrete, others)) or [type(x._data) for x in others] != kinds:
            return False
        passed[0] = versions if (is_alike := general_outline(others) == outline) else passed[0]
        return is_alike

    return fit, passed


class _EntryWriter(Source):
    def __init__(self, kept: Kept[Specialisation], inputs: Sequence[LoDTensor]) -> None:
        super().__init__(failure="MISS")
        self.constants |= {
            "MISS": MISS,
            "LoDTensor": LoDTensor,
            "wrap": wrap,
        }
        self.kept, self.inputs, self.traced = kept, inputs, kept.result
        self.executable = self.traced.op.optimised.executable.beside(inputs)
        self.symbols = iter(self.traced.symbols)
        self.operands: list[str] = []

    def entry(self, structure: tree.Branch) -> Callable[..., object]:
        self.fail_if(f"{self.constant(open_tapes)} or {self.constant(recorder.get)}()")
        arguments = [f"x{at}" for at in range(len(structure[2]))]
        for argument, part in zip(arguments, structure[2], strict=True):
            self.branch(argument, part, [])
        for reference in self.kept.references:
            self.captured(self.local(f"{self.constant(reference)}()"))
        self.parameters()
        for condition in self.traced.required:
            self.fail_if(f"not ({condition})")
        self.fail_on_errors()
        self.fail_if(f"not {self.constant(self.kept.guard.holds)}()")
        results = self.local(
            f"{self.constant(self.executable.function)}({', '.join(self.operands)})"
        )
        self.fail_if(f"{results} is None")
        output, count = self.traced.output, len(self.traced.program.outputs)
        if all(_is_literal(part) for _, part in tree.walk(output)):
            return self.function(arguments, self.literal(output, iter(self.locals(results, count))))
        return self.function(
            arguments, f"{self.constant(tree.unflatten)}({self.constant(output)}, {results})"
        )

    def branch(self, own: str, part: tree.Structure, above: list[str]) -> None:
        if part is tree.LEAF:
            return self.leaf(own)
        if isinstance(part, tree.Back):
            return self.fail_if(f"{own} is not {above[-1 - part]}")
        if isinstance(part, tree.Fixed):
            return self.fixed(own, part.value)
        kind, keys, parts = part
        form = form_of(kind)
        assert form
        self.require(
            f"type({own})" if isinstance(kind, type) else f"{self.constant(tree.kind_of)}({own})",
            kind,
        )
        children = own
        if keys is not None:
            if kind is not dict:
                is_plain = type(form) is Form and form.is_vars
                children = self.local(
                    f"{own}.__dict__" if is_plain else f"{self.constant(form.read)}({own})"
                )
            self.require_equal(f"[*{children}]", list(keys))
            children += ".values()"
        above = [*above, own] if form.is_mutable else above
        for name, child in zip(self.locals(children, len(parts)), parts, strict=True):
            self.branch(name, child, above)

    def fixed(self, own: str, value: object) -> None:
        if value is None or type(value) is bool:
            self.fail_if(f"{own} is not {value}")
        elif type(value) in tree.PLAIN:
            same = self.constant(value)
            self.fail_if(f"{own} is not {same} and {self.constant(_differs)}({own}, {same})")
        else:  # the guard fails once it is gone, so no other can pass for it
            self.require_equal(f"id({own})", id(value))

    def leaf(self, own: str) -> None:
        example = self.inputs[len(self.operands)]
        if example.is_parameter:
            return self.operands.append(own)
        if isinstance(example, Opaque):
            self.require(f"type({own})", type(example.value))
            return self.operands.append(f"{self.constant(Opaque)}({own})")
        symbols = [next(self.symbols) for _ in free_axes(example)]
        if example.levels:
            self.fail_if(f"type({own}) is not LoDTensor or len({own}._lod) != {example.levels}")
            data = self.local(f"{own}._data")
            self.require_equal(f"{data}.shape[1:]", example.row_shape)
            self.lines.append(f"{symbols[0]} = {own}._lod[0].size - 1")
        else:
            data = self.local(
                f"{own}._data if type({own}) is LoDTensor and not {own}._lod else {own}"
            )
            self.lines.append(f"{spelt(symbols)} = {data}.shape")
        dtype = self.constant(example.dtype)
        self.require(f"type({data})", type(example._data))
        self.fail_if(f"{data}.dtype is not {dtype} and {data}.dtype != {dtype}")
        is_array = self.executable.takes_array[len(self.operands)]
        self.operands.append(data if is_array else f"wrap({own}) if {own} is {data} else {own}")

    def captured(self, own: str) -> None:
        self.operands.append(
            f"{own}._data" if self.executable.takes_array[len(self.operands)] else own
        )

    def parameters(self) -> None:
        """A version stands for one state of one parameter, so those that passed need no check."""
        found = {at: x for at, x in enumerate(self.inputs) if x.is_parameter}
        if found:
            names, (fit, passed) = (
                [self.operands[at] for at in found],
                _parameter_check([*found.values()]),
            )
            versions = self.local(spelt([f"{each}.version" for each in names]))
            check = f"{self.constant(fit)}({versions}, {', '.join(names)})"
            self.fail_if(f"{versions} != {self.constant(passed)}[0] and not {check}")

    def literal(self, part: tree.Structure, results: Iterator[str]) -> str:
        if not isinstance(part, tuple):
            return self.constant(part.value) if isinstance(part, tree.Fixed) else next(results)
        kind, keys, parts = part
        items = [self.literal(each, results) for each in parts]
        if keys is None:
            return spelt(items) if kind is tuple else f"[{', '.join(items)}]"
        return (
            f"{{{', '.join(f'{self.constant(k)}: {v}' for k, v in zip(keys, items, strict=True))}}}"
        )


def _is_literal(part: tree.Structure) -> bool:
    return (
        part[0] in (tuple, list, dict) if isinstance(part, tuple) else type(part) is not tree.Back
    )
