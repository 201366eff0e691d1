"""Writing the interpreter's code: sizes become arithmetic on registers, and frames runs of them."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lodtensor.jit import sizes
from lodtensor.jit.cpu import interpreter as vm
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.sizes import Atom, Dim, Size

OPERATIONS = {"//": vm.DIVIDE, "min": vm.LEAST, "max": vm.MOST}


def content(register: int) -> Size:
    return sizes.symbol(f"register{register}")


class Registers:
    """All arithmetic comes before the calls that were asked for with it; `flush` places those."""

    def __init__(self, ranks: Sequence[int], symbols: Sequence[str]) -> None:
        self.ranks, self.symbols = ranks, symbols
        first_symbol = vm.FIRST_ARRAY + len(ranks)
        self.values = [0] * (first_symbol + len(symbols))
        self.named = {name: at for at, name in enumerate(symbols, first_symbol)}
        self.constants = {0: vm.ZERO}
        self.results: dict[tuple[int, int, int], int] = {}
        self.operations: list[tuple[int, ...]] = []
        self.calls: list[tuple[int, ...]] = []

    def new(self, value: int = 0) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def operate(self, kind: int, a: int, b: int = vm.ZERO, own: int = vm.ZERO) -> None:
        self.operations.append((kind, own, a, b, vm.ZERO))

    def result(self, kind: int, a: int, b: int) -> int:
        if (kind, a, b) not in self.results:
            self.results[kind, a, b] = self.new()
            self.operate(kind, a, b, self.results[kind, a, b])
        return self.results[kind, a, b]

    def of(self, size: Dim) -> int:
        """A register that holds a size."""
        if not isinstance(size, Size):
            if size not in self.constants:
                self.constants[size] = self.new(size)
            return self.constants[size]
        terms = []
        for atoms, factor in size.terms.items():
            factors = [*map(self.of_atom, atoms), *[self.of(factor)] * (factor != 1 or not atoms)]
            terms.append(functools.reduce(functools.partial(self.result, vm.MULTIPLY), factors))
        return functools.reduce(functools.partial(self.result, vm.ADD), reversed(terms))

    def of_atom(self, atom: Atom) -> int:
        if atom.function and atom.text not in self.named:
            arguments = map(self.of, atom.arguments)
            self.named[atom.text] = self.result(OPERATIONS[atom.function], *arguments)
        return self.named.get(atom.text) or int(atom.text.removeprefix("register"))

    def short(self, size: Dim) -> Dim:
        """The same value as one symbol, so that sums of many sizes do not grow."""
        return content(self.of(size)) if isinstance(size, Size) else size

    def read(self, name: str, address: Dim) -> None:
        source, self.named[name] = self.of(address), self.new()
        self.operate(vm.READ, source, own=self.named[name])

    def frame(self, words: Sequence[Dim]) -> Dim:
        """The address of some words."""
        sources = [self.of(each) if isinstance(each, Size) else None for each in words]
        first = len(self.values)
        for value, source in zip(words, sources, strict=True):
            own = self.new(0 if isinstance(value, Size) else value)
            if source is not None:
                self.operate(vm.ADD, source, own=own)
        address: Dim = content(vm.BASE) + first * WORD
        return address

    def call(self, task: int, frame: Dim, count: Dim, parts: Dim) -> None:
        self.calls.append((vm.CALL, *map(self.of, (task, frame, count, parts))))

    def flush(self, arena_bytes: Dim, threads: Dim, work: Dim) -> None:
        """Place the calls so far, behind a check that the run has what they need."""
        self.operate(vm.NEED, *map(self.of, (arena_bytes, work, threads)))
        self.operations += self.calls
        self.calls = []

    def code(self) -> NDArray[np.int64]:
        header = len(self.ranks), len(self.symbols), len(self.values), len(self.operations)
        operations = (word for each in self.operations for word in each)
        return np.array([*header, *self.ranks, *self.values, *operations], np.int64)
