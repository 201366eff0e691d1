"""Running a Plan on the GPU: what needs no state on all rows at once, then the time loop."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lodtensor.jit.arrays import Array
from lodtensor.jit.cuda import memory
from lodtensor.jit.cuda.time_loop import TimeLoop
from lodtensor.jit.plan import (
    Buffer,
    Fold,
    Length,
    Load,
    Place,
    Plan,
    Product,
    Stage,
    Store,
    View,
    Walk,
)


def is_row_wise(instruction: Product | Stage) -> bool:
    """Whether it can run on a row without knowing whose row that is."""
    places = Place.ROW, Place.WINDOW, Place.SHARED
    if any(view.place not in places or view.buffer.ragged for view in instruction.views):
        return False
    if isinstance(instruction, Product):
        return instruction.x.place is not Place.SHARED
    statements = (each for loop in instruction.loops for each in loop.statements)
    return not any(isinstance(each, Length) for each in statements)


def moved(instruction: Product | Stage, homes: Mapping[Buffer, Buffer]) -> Product | Stage:
    """The instruction with some of its buffers replaced."""

    def move(view: View) -> View:
        home = homes.get(view.buffer)
        return replace(view, buffer=home, place=home.place) if home else view

    if isinstance(instruction, Product):
        out, x, weights, *start = map(move, instruction.views)
        return Product(out, x, weights, start[0] if start else None)
    loops = []
    for loop in instruction.loops:
        statements = [
            each._replace(view=move(each.view)) if isinstance(each, Load | Store | Fold) else each
            for each in loop.statements
        ]
        loops.append(replace(loop, statements=statements))
    return Stage(loops)


def is_whole_window(view: View) -> bool:
    """Whether a view spans an array that the runner itself made for all rows."""
    return (view.buffer.operand or 0) < 0 and view == view.buffer.view


def summed_on_chip(instructions: Sequence[Product | Stage]) -> Iterator[Product | Stage]:
    """A product that would add to a hoisted one in place writes to scratch instead."""
    homes: dict[Buffer, Buffer] = {}
    for original in instructions:
        each = moved(original, homes)
        if isinstance(each, Product) and is_whole_window(each.out):
            home = homes[each.out.buffer] = Buffer(each.out.width, Place.SLOT)
            each = replace(each, out=home.view)
        yield each


def columns(operands: Sequence[Array], view: View) -> Array:
    array = operands[view.buffer.operand]  # type: ignore[index]
    # An output may be wider than its buffer, where both directions write into one array.
    is_matrix = array.ndim == 2 and array.shape[1] >= view.buffer.width
    rows = array if is_matrix else array.reshape(-1, view.buffer.width)
    return rows[:, view.offset : view.offset + view.width]


class Runner:
    def __init__(self, plan: Plan) -> None:
        self.dtype = plan.dtype
        count = len(list(itertools.takewhile(is_row_wise, plan.ahead)))
        used = (view.buffer for each in plan.ahead[:count] for view in each.views)
        # The window is the whole batch. Its buffers follow the operands, and count from the end.
        self.windows = list(dict.fromkeys(each for each in used if each.operand is None))
        homes = {
            each: Buffer(each.width, Place.ROW, at)
            for at, each in enumerate(self.windows, -len(self.windows))
        }
        instructions = [moved(each, homes) for each in (*plan.ahead, *plan.step)]
        self.hoisted = [
            each if isinstance(each, Product) else TimeLoop([each], [], plan.dtype)
            for each in instructions[:count]
        ]
        rest = list(summed_on_chip(instructions[count:]))
        self.loop = TimeLoop(rest, plan.memories, plan.dtype) if rest or plan.memories else None

    def run(
        self, walk: Walk, reverse: bool, given: tuple[Array, ...], source: Array | None = None
    ) -> None:
        """Fill in the outputs among the operands, all of which must have contiguous rows."""
        if walk.batch == 0:
            return
        rows = walk.batch * walk.steps if walk.offsets is None else int(walk.offsets[-1])
        windows = (memory.empty((rows, each.width), self.dtype) for each in self.windows)
        operands = [*given, *windows]
        for each in self.hoisted if rows else ():
            if isinstance(each, Product):
                self.multiply(each, operands)
            else:
                each(Walk(rows), False, operands)
        if self.loop:
            self.loop(walk, reverse, operands, source)

    def multiply(self, product: Product, operands: list[Array]) -> None:
        weights = operands[product.weights.buffer.operand]  # type: ignore[index]
        start = product.start and columns(operands, product.start)
        result = memory.multiply(columns(operands, product.x), weights, start)
        if is_whole_window(product.out):
            operands[product.out.buffer.operand] = memory.contiguous(result)  # type: ignore[index]
        else:
            columns(operands, product.out)[...] = result
