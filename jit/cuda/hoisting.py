"""Splitting a scan for the GPU: what needs no state runs on all rows at once, before the loop."""

import dataclasses
import itertools
import weakref

from lodtensor.jit.cuda.nests import symbols_of
from lodtensor.jit.cuda.time_loop import TimeLoop
from lodtensor.jit.plan import LIVE, Body, Buffer, Place, Product, Scan, Stage, View, views_of
from lodtensor.jit.sizes import Dim


def is_row_wise(instruction: Product | Stage) -> bool:
    """Whether it can run on a row without knowing whose row that is."""
    places = Place.ROW, Place.WINDOW, Place.WHOLE
    if any(view.buffer.place not in places for view in views_of(instruction)):
        return False
    return isinstance(instruction, Product) or not any(map(symbols_of, instruction.nests))


class Split:
    """The window is the whole batch. Its buffers follow the operands, and count from the end."""

    def __init__(self, body: Body) -> None:
        count = len(list(itertools.takewhile(is_row_wise, body.ahead)))
        used = (view.buffer for each in body.ahead[:count] for view in views_of(each))
        self.windows = list(dict.fromkeys(each for each in used if each.is_temporary))
        homes = {
            each: Buffer(each.dtype, each.size, Place.ROW, at)
            for at, each in enumerate(self.windows, -len(self.windows))
        }
        instructions = [
            each.moved(lambda view: view._replace(buffer=homes.get(view.buffer, view.buffer)))
            for each in (*body.ahead, *body.step)
        ]
        self.hoisted, rest = instructions[:count], instructions[count:]
        self.loop = TimeLoop(rest, body.carries, body.lengths) if rest or body.carries else None


_splits: weakref.WeakKeyDictionary[Body, Split] = weakref.WeakKeyDictionary()


def split_of(body: Body) -> Split:
    return _splits.get(body) or _splits.setdefault(body, Split(body))


def hoisted(scan: Scan) -> list[Product | Stage | Scan]:
    """Instructions of a plan, and then the scan with its windows as further operands."""
    split, operands = split_of(scan.body), list(scan.operands)
    for each in split.windows:
        whole = Buffer(each.dtype, scan.rows * each.size)
        operands.append(View(whole, each.dtype, 0, (scan.rows, each.size), (each.size, 1)))

    def on_all_rows(view: View) -> View:
        step: Dim = 0
        if (at := view.buffer.operand) is not None:
            matrix = operands[at]
            step = matrix.strides[0] if view.buffer.place is Place.ROW else 0
            view = view._replace(buffer=matrix.buffer, offset=matrix.offset + view.offset)
        if view.shape[:1] != (LIVE,):
            return view
        return view._replace(shape=(scan.rows, *view.shape[1:]), strides=(step, *view.strides[1:]))

    before: list[Product | Stage | Scan] = []
    for instruction in split.hoisted:
        before.append(moved := instruction.moved(on_all_rows))
        for nest in moved.nests if isinstance(moved, Stage) else ():
            nest.shape = scan.rows, *nest.shape[1:]
    return before + [dataclasses.replace(scan, operands=operands)] * (split.loop is not None)
