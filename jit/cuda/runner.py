"""Running a scan's body on the GPU: what needs no state on all rows at once, then the time loop."""

import itertools
import weakref
from collections.abc import Sequence

from lodtensor.jit import views
from lodtensor.jit.arrays import Array
from lodtensor.jit.cuda import memory
from lodtensor.jit.cuda.nests import symbols_of
from lodtensor.jit.cuda.scalars import INT64
from lodtensor.jit.cuda.time_loop import TimeLoop
from lodtensor.jit.plan import (
    Body,
    Buffer,
    Convolution,
    Place,
    Product,
    Stage,
    View,
    Walk,
    views_of,
)


def is_row_wise(instruction: Product | Stage) -> bool:
    """Whether it can run on a row without knowing whose row that is."""
    places = Place.ROW, Place.WINDOW, Place.WHOLE
    if any(view.buffer.place not in places for view in views_of(instruction)):
        return False
    if isinstance(instruction, Product):
        x = instruction.x
        return x.buffer.place is not Place.WHOLE and (x.strides[1] == 1 or x.shape[1] == 1)
    return not any(map(symbols_of, instruction.nests))


def array_of(operands: Sequence[Array], view: View) -> Array:
    assert view.buffer.operand is not None
    return operands[view.buffer.operand]


def columns(operands: Sequence[Array], view: View) -> Array:
    return array_of(operands, view)[:, view.offset : view.offset + view.shape[1]]


def multiply(product: Product, operands: list[Array]) -> None:
    out, x = product.out, product.x
    weights = array_of(operands, product.weights).reshape(x.shape[1], out.shape[1])
    start = product.start and columns(operands, product.start)
    result = memory.multiply(columns(operands, x), weights, start)
    if (at := out.buffer.operand or 0) < 0 and views.is_whole(out):
        operands[at] = memory.contiguous(result)
    else:
        columns(operands, out)[...] = result


class Runner:
    def __init__(self, body: Body) -> None:
        if any(isinstance(each, Convolution) for each in (*body.ahead, *body.step)):
            raise NotImplementedError(
                'A convolution inside a step does not run on "cuda". Convolve all rows before the '
                'cell, or stay on "cpu".'
            )
        count = len(list(itertools.takewhile(is_row_wise, body.ahead)))
        used = (view.buffer for each in body.ahead[:count] for view in views_of(each))
        # The window is the whole batch. Its buffers follow the operands, and count from the end.
        self.windows = list(dict.fromkeys(each for each in used if each.is_temporary))
        homes = {
            each: Buffer(each.dtype, each.size, Place.ROW, at)
            for at, each in enumerate(self.windows, -len(self.windows))
        }
        instructions = [
            each.moved(lambda view: view._replace(buffer=homes.get(view.buffer, view.buffer)))
            for each in (*body.ahead, *body.step)
        ]
        hoisted, rest = instructions[:count], instructions[count:]
        self.hoisted = [x if isinstance(x, Product) else TimeLoop([x]) for x in hoisted]
        self.loop = TimeLoop(rest, body.carries, body.lengths) if rest or body.carries else None
        self.requires = any(
            isinstance(x, TimeLoop) and x.requires for x in (*self.hoisted, self.loop)
        )

    def run(
        self, walk: Walk, reverse: bool, given: Sequence[Array], sources: Sequence[Array]
    ) -> bool:
        rows = walk.batch * walk.steps if walk.offsets is None else int(walk.offsets[-1])
        operands = [*given, *(memory.empty((rows, x.size), x.dtype) for x in self.windows)]
        failed = memory.zeros((1,), INT64) if self.requires else memory.empty((0,), INT64)
        for each in self.hoisted if rows else ():
            if isinstance(each, Product):
                multiply(each, operands)
            else:
                each(Walk(rows), False, operands, (), failed)
        if self.loop:
            self.loop(walk, reverse, operands, sources, failed)
        return not (self.requires and memory.download(failed)[0])


_runners: weakref.WeakKeyDictionary[Body, Runner] = weakref.WeakKeyDictionary()


def run(
    body: Body, walk: Walk, reverse: bool, operands: Sequence[Array], sources: Sequence[Array]
) -> bool:
    """Fill in the results among the operands, which are contiguous matrices.

    It returns whether all that the body requires held. Only a body that requires something waits.
    """
    if body not in _runners:
        _runners[body] = Runner(body)
    return walk.batch == 0 or _runners[body].run(walk, reverse, operands, sources)
