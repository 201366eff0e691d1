"""A nest as a device function, which some threads run together on the row of one sequence."""

import functools
from collections.abc import Callable, Iterator, Sequence

from lodtensor.jit import cache, sizes, typed
from lodtensor.jit.cuda import scalars
from lodtensor.jit.cuda.scalars import BOOL, literal, stored
from lodtensor.jit.cuda.source import define, function_source, indented
from lodtensor.jit.cuda.threads import WARP, across, split
from lodtensor.jit.plan import Compute, DType, Fold, Load, Nest, Require, Store, View, views_of


class NestFunction:
    """`function(lane, lanes, *symbols, *rows)`, where `lanes` is a multiple of a warp.

    `rows` has a pointer for each of `views`, to the sequence's row of that view's buffer. If the
    nest `requires` something, a pointer to the flag of failure comes last.
    """

    def __init__(self, nest: Nest) -> None:
        self.nest, self.requires = nest, any(isinstance(x, Require) for x in nest.statements)
        rows = {(v.buffer, v.dtype): v for v in views_of(nest) if not v.buffer.is_virtual}
        self.views = list(rows.values())
        self.pointers = {key: f"p{at}" for at, key in enumerate(rows)}
        self.symbols = symbols_of(nest)
        self.operations: dict[str, Callable[..., object]] = {}
        parameters = ["lane", "lanes", *self.symbols, *self.pointers.values()]
        source = function_source(parameters + ["failed"] * self.requires, self.lines())
        self.function = _defined(source, **self.operations)

    def lines(self) -> Iterator[str]:
        nest = self.nest
        kept = [axis for axis in range(1, len(nest.shape)) if axis not in nest.reduced]
        if not nest.reduced:
            return self.loop(kept, "lane", "lanes", self.statements())
        # Either way, neighbouring threads read neighbouring elements.
        team = "WARP" if len(nest.shape) - 1 in nest.reduced else "1"
        return self.loop(kept, f"lane // {team}", f"lanes // {team}", self.reduction(team))

    def loop(
        self, axes: Sequence[int], first: str, step: str, body: Iterator[str]
    ) -> Iterator[str]:
        """One loop over several axes. What is left of its counter is the index of the first."""
        extents = [sizes.text(self.nest.shape[axis]) for axis in axes]
        own = f"i{axes[0] if axes else 0}"
        count = sizes.text(sizes.product(self.nest.shape[axis] for axis in axes))
        # numba's `range` would divide to find its length.
        yield f"at{own} = int64({first})"
        yield f"while at{own} < {count}:"
        yield f"    {own} = at{own}"
        for axis, extent in zip(axes[:0:-1], extents[:0:-1], strict=True):
            yield f"    {own}, i{axis} = split({own}, {extent})"
        yield from indented(body)
        yield f"    at{own} += {step}"

    def reduction(self, team: str) -> Iterator[str]:
        """What `team` threads do for one index of the axes that stay."""
        folds = [(at, x) for at, x in enumerate(self.nest.statements) if isinstance(x, Fold)]
        for at, (view, _, combine) in folds:
            yield f"v{at} = {literal(typed.neutral(combine, view.dtype), view.dtype)}"
        yield from self.loop(self.nest.reduced, f"lane % {team}", team, self.statements())
        for at, fold in folds:
            total = f"v{at}"
            if team != "1":
                wide = total if fold.view.dtype.itemsize >= 4 else f"int32({total})"  # to shuffle
                total = f"total{at}"
                yield f"{total} = across({self.combining(fold)}, {wide}, {team})"
            yield f"if lane % {team} == 0:"
            yield f"    {self.store(fold.view, total)}"

    def operation(self, function: str, dtypes: tuple[DType, ...], result: DType) -> str:
        operation = scalars.operation(function, dtypes, result)
        self.operations[operation.__name__] = operation
        return operation.__name__

    def combining(self, statement: Store[View] | Fold[View]) -> str:
        dtype = statement.view.dtype
        return self.operation(str(statement.combine), (dtype, dtype), dtype)

    def position(self, view: View, index: int | None = None) -> str:
        strides = [(axis, step) for axis, step in enumerate(view.strides) if axis and step != 0]
        terms = [f"i{axis}" + f" * ({sizes.text(step)})" * (step != 1) for axis, step in strides]
        terms += [] if index is None else [f"v{index}"]
        return " + ".join(
            terms if terms and view.offset == 0 else [sizes.text(view.offset), *terms]
        )

    def element(self, view: View, index: int | None = None) -> str:
        return f"{self.pointers[view.buffer, view.dtype]}[{self.position(view, index)}]"

    def load(self, view: View, index: int | None = None) -> str:
        if view.buffer.number is not None:
            return literal(view.buffer.number, view.dtype)
        if view.buffer.counts:
            return f"{view.dtype.name}({self.position(view, index)})"
        return self.element(view, index) + " != 0" * (view.dtype == BOOL)

    def store(self, view: View, value: str) -> str:
        value = f"{stored(BOOL).name}({value})" if view.dtype == BOOL else value
        return f"{self.element(view)} = {value}"

    def dtype(self, value: int) -> DType:
        statement = self.nest.statements[value]
        assert not isinstance(statement, Require)
        return statement.dtype if isinstance(statement, Compute) else statement.view.dtype

    def statements(self) -> Iterator[str]:
        for at, each in enumerate(self.nest.statements):
            match each:
                case Load(view, index):
                    yield f"v{at} = {self.load(view, index)}"
                case Compute(function, arguments, dtype):
                    name = self.operation(function, tuple(map(self.dtype, arguments)), dtype)
                    yield f"v{at} = {name}({', '.join(f'v{own}' for own in arguments)})"
                case Store(view, value, None):
                    yield self.store(view, f"v{value}")
                case Store(view, value):
                    yield self.store(view, f"{self.combining(each)}({self.load(view)}, v{value})")
                case Fold(_, value):
                    yield f"v{at} = {self.combining(each)}(v{at}, v{value})"
                case Require(value):
                    yield from (f"if not v{value}:", "    failed[0] = 1")


def symbols_of(nest: Nest) -> list[str]:
    """The lengths of sources that the nest depends on."""
    used = [*nest.shape[1:]]
    for view in views_of(nest):
        used += [view.offset, *view.strides[1:]]
        used += [view.buffer.number] if isinstance(view.buffer.number, sizes.Size) else []
    return sizes.symbols(*used)


@functools.cache
def _defined(source: str, **operations: Callable[..., object]) -> Callable[..., None]:
    vocabulary = {
        **scalars.VOCABULARY,
        **operations,
        "across": across,
        "split": split,
        "WARP": WARP,
    }
    return cache.helper(define(source, vocabulary))
