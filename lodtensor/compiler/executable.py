"""A Program as one generated function, which allocates its results and calls native code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from lodtensor.compiler.lowering import Operand, Run, lower
from lodtensor.compiler.source import Source, spelt
from lodtensor.core import devices
from lodtensor.core.lazy import lazy
from lodtensor.core.op import Op
from lodtensor.core.operands import listed
from lodtensor.core.parameter import Parameter, derived
from lodtensor.core.program import Program
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays, native, sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import interpreter, recycling
from lodtensor.jit.cpu.assembler import assemble
from lodtensor.jit.sizes import Size
from lodtensor.ops.matmul import PackOp


class Executable:
    """`is_parameter` has a flag for each input, and `on_gpu` names those that are there.

    With `aligns`, results start on a cache line.
    """

    def __init__(
        self,
        program: Program,
        is_parameter: Sequence[bool],
        aligns: bool = False,
        on_gpu: frozenset[str] = frozenset(),
    ) -> None:
        self.program, self.is_parameter, self.aligns = program, is_parameter, aligns
        self.on_gpu = on_gpu
        self.placed: dict[tuple[bool, ...], Executable] = {}

    def beside(self, inputs: Sequence[LoDTensor]) -> Executable:
        """The same program for the devices that these inputs are on."""
        if not arrays.gpu_in_use or not any(key := tuple([x.device == "cuda" for x in inputs])):
            return self
        if key not in self.placed:
            names = frozenset(itertools.compress(self.program.inputs, key))
            self.placed[key] = Executable(self.program, self.is_parameter, on_gpu=names)
        return self.placed[key]

    @lazy
    def steps(self) -> list[Run | Op]:
        return lower(self.program, self.on_gpu)

    @lazy
    def takes_array(self) -> list[bool]:
        """For each input, whether `function` takes its array and not the tensor."""
        program = self.program
        ops = (step for step in self.steps if isinstance(step, Op))
        whole = {*program.outputs, *(name for op in ops for name in op.inputs)}
        if self.on_gpu:  # only its tensor tells whether a value on the host may follow the others
            whole |= set(program.inputs) - self.on_gpu
        inputs = zip(program.inputs, program.input_specs, self.is_parameter, strict=True)
        return [not (name in whole or spec.levels or is_own) for name, spec, is_own in inputs]

    @lazy
    def function(self) -> Callable[..., tuple[LoDTensor, ...] | None]:
        """The results for inputs that are known to fit, or None if a check in native code fails."""
        return _Writer(self).written()

    def attempt(self, inputs: Sequence[LoDTensor]) -> Sequence[LoDTensor] | None:
        """Like `function`, for tensors on any device."""
        own = self.beside(inputs)
        pairs = zip(inputs, own.takes_array, strict=True)
        return own.function(*[x._data if is_array else x for x, is_array in pairs])


@functools.lru_cache(maxsize=1024)
def _folded(program: Program) -> Executable:
    return Executable(program, [True] * len(program.inputs), aligns=True)


class FoldedOp(Op):
    """A program of parameters, whose results are kept for as long as those stay as they are."""

    program: Program

    is_fused = True

    @lazy
    def executable(self) -> Executable:
        """Also the key of the kept results, which all traces with this program share."""
        return _folded(self.program)

    def infer(self, *parameters: LoDTensor) -> list[Spec]:
        return [self.program.specs[name] for name in self.program.outputs]

    def forward(self, *parameters: LoDTensor) -> list[LoDTensor]:
        return list(derived(self.executable, parameters, self.compute))

    def compute(self, *parameters: LoDTensor) -> list[LoDTensor]:
        results = self.executable.attempt(parameters) or self.program(*parameters)
        packed = {op.outputs[0] for op in self.program.ops if isinstance(op, PackOp)}
        # As a parameter, a matrix keeps its packed form for an op that runs in Python.
        pairs = zip(self.program.outputs, results, strict=True)
        return [y if name in packed else Parameter(y) for name, y in pairs]

    def __repr__(self) -> str:
        return "FoldedOp()"


def _strided(array: Array, shape: tuple[int, ...], offset: int, strides: tuple[int, ...]) -> Array:
    """A view, by bytes, of an array as a run saw it."""
    if 0 in shape:
        return np.empty(shape, array.dtype)
    return np.ndarray(shape, array.dtype, np.ascontiguousarray(array), offset, strides)


class _Writer(Source):
    def __init__(self, executable: Executable) -> None:
        super().__init__(failure="None")
        self.executable, self.program = executable, executable.program
        self.constants |= {"new": object.__new__, "LoDTensor": LoDTensor, "listed": listed}
        self.constants |= dict[str, object](wrap=wrap, empty=np.empty, aligned=recycling.aligned)
        if executable.on_gpu:
            self.constants |= dict[str, object](empty=arrays.gpu().empty, joined=devices.joined)
        else:
            self.constants |= {"enter": interpreter.entry(), "persist": interpreter.persist}
        self.constants["strided"] = _strided
        self.tensors: dict[str, str] = {}  # the local of each variable
        self.arrays: dict[str, str] = {}
        self.trusted = set(self.program.inputs)  # whose shapes are surely those of their specs
        self.bound: set[str] = set()
        self.on_gpu = set(executable.on_gpu)  # the variables that surely are

    def written(self) -> Callable[..., tuple[LoDTensor, ...] | None]:
        parameters = [f"x{at}" for at in range(len(self.program.inputs))]
        inputs = zip(self.program.inputs, parameters, self.executable.takes_array, strict=True)
        for name, own, is_array in inputs:
            (self.arrays if is_array else self.tensors)[name] = own
        for name, (shape, _, levels) in zip(
            self.program.inputs, self.program.input_specs, strict=True
        ):
            for axis, size in enumerate(shape):
                if (
                    isinstance(size, Size)
                    and size in self.program.sizes
                    and size.text not in self.bound
                ):
                    own = f"{self.array(name)}.shape[{axis - levels}]"
                    self.bind(
                        size, f"{self.tensors[name]}._lod[0].size - 1" if axis < levels else own
                    )
        for step in self.executable.steps:
            if isinstance(step, Run):
                self.run(step)
            else:
                self.call(step)
        return self.function(parameters, spelt([self.tensors[n] for n in self.program.outputs]))

    def bind(self, symbol: Size, expression: str) -> None:
        self.lines.append(f"{symbol.text} = {expression}")
        self.bound.add(symbol.text)

    def array(self, name: str) -> str:
        if name not in self.arrays:
            self.arrays[name] = self.local(f"{self.tensors[name]}._data")
        return self.arrays[name]

    def call(self, op: Op) -> None:
        inputs, own = (
            [self.tensors[name] for name in op.inputs],
            self.constant(op.wired((), ()).frozen()),
        )
        if symbols := sizes.symbols(*op.symbolic):
            own += f".bound(dict({', '.join(f'{name}={name}' for name in symbols)}))"
        results = f"listed({own}({', '.join(inputs)}))"
        if isinstance(op, FoldedOp):
            # This is `derived`, spelt out. What a parameter keeps is dropped when it changes.
            kept = self.local(f"{inputs[0]}.derived.get({self.constant(op.executable)})")
            versions = ", ".join(f"{each}.version" for each in inputs)
            holds = f"{kept} and {kept}[0] == [{versions}]" if inputs[1:] else kept
            results = f"{kept}[1] if {holds} else {results}"
            self.trusted.update(op.outputs)
        self.tensors.update(zip(op.outputs, self.locals(results, len(op.outputs)), strict=True))

    def operand(self, each: Operand) -> str:
        shape, dtype = spelt(list(map(sizes.text, each.shape))), self.constant(each.dtype)
        if each.name is None:
            is_small = f"{sizes.text(sizes.product(each.shape))} < {recycling.LEAST_BYTES // 4}"
            make = "aligned" if self.executable.aligns else f"(empty if {is_small} else aligned)"
            return self.local(f"{'empty' if self.on_gpu else make}({shape}, {dtype})")
        is_data = each.level is None
        own = (
            self.array(each.name)
            if is_data
            else self.local(f"{self.tensors[each.name]}._lod[{each.level}]")
        )
        if is_data and self.on_gpu and each.name not in self.on_gpu:
            own = self.local(f"joined({self.tensors[each.name]})")
            self.fail_if(f"{own} is None")
        for axis, size in enumerate(each.shape):
            for name in set(sizes.symbols(size)) - self.bound:
                self.bind(sizes.symbol(name), f"{own}.shape[{axis}]{'' if is_data else ' - 1'}")
        if each.name not in self.trusted:
            self.fail_if(f"{own}.shape != {shape} or {own}.dtype != {dtype}")
        return own

    def run(self, run: Run) -> None:
        operands = list(map(self.operand, run.operands))
        if self.on_gpu:
            given = ", ".join([*operands, *run.plan.symbols])
            self.fail_if(f"not {self.constant(native.assemble_for_gpu(run.plan))}({given})")
            self.on_gpu.update(each.name for each in run.results)
        elif run.plan.instructions:
            words, wants_threads = assemble(run.plan)
            given = self.local(spelt([self.constant(words), *operands, *run.plan.symbols]))
            status = self.local(f"enter({given}, None, False)")
            self.fail_if(f"{status} and not persist({status}, {given}, {wants_threads})")
        for name, at, view, is_whole, levels in run.results:
            data, shape = operands[at], spelt(list(map(sizes.text, view.shape)))
            if not is_whole:
                steps = [sizes.text(n * view.dtype.itemsize) for n in (view.offset, *view.strides)]
                data = self.local(f"strided({data}, {shape}, {steps[0]}, {spelt(steps[1:])})")
            elif view.shape != run.operands[at].shape:
                data = self.local(f"{data}.reshape({shape})")
            self.arrays[name], self.tensors[name] = data, (own := self.local("new(LoDTensor)"))
            self.lines.append(
                f"{own}._data, {own}._lod = {data}, {self.lod(run, levels, operands)}"
            )

    def lod(self, run: Run, levels: tuple[int, ...], operands: list[str]) -> str:
        """An input's very tuple where that is possible, since ops compare those first."""
        sources = [run.operands[at][:2] for at in levels]
        if sources and (name := sources[0][0]):
            whole = [(name, level) for level in range(self.program.specs[name].levels)]
            if sources == whole:
                return f"{self.tensors[name]}._lod"
        return spelt([operands[at] for at in levels])
