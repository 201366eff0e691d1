"""Gathering nests that share their rows into stages, so that a row is finished while in cache."""

from collections import Counter

from lodtensor.jit import sizes, views
from lodtensor.jit.plan import LIVE, Buffer, Instruction, Load, Nest, Place, Stage, View, views_of
from lodtensor.jit.sizes import Dim


def can_merge(nest: Nest, axis: int) -> bool:
    is_alike = (axis in nest.reduced) == (axis + 1 in nest.reduced)
    is_free = nest.shape[0] != LIVE or (axis > 0 and sizes.is_static(nest.shape[axis : axis + 2]))
    return is_alike and is_free and views.can_merge(list(views_of(nest)), axis)


def merge(nest: Nest, axis: int) -> Nest:
    """One axis in place of this one and the next."""
    shape = (*nest.shape[:axis], nest.shape[axis] * nest.shape[axis + 1], *nest.shape[axis + 2 :])
    moved = nest.moved(
        lambda v: v._replace(shape=shape, strides=v.strides[:axis] + v.strides[axis + 1 :])
    )
    return Nest(shape, moved.statements, tuple({at - (at > axis): 0 for at in nest.reduced}))


def _by_rows(nest: Nest) -> dict[Dim, Nest]:
    """The nest with more and more of its first axes as its rows, by their number."""
    if len(nest.reduced) == len(nest.shape):
        shape = 1, *nest.shape
        statements = nest.moved(lambda view: views.broadcast(view, shape)).statements
        nest = Nest(shape, statements, tuple(axis + 1 for axis in nest.reduced))
    axis = nest.row_axis
    forms = {nest.shape[axis]: nest}
    while axis + 1 < len(nest.shape) and can_merge(nest, axis):
        nest = merge(nest, axis)
        forms[nest.shape[axis]] = nest
    return forms


def _with_few_axes(nest: Nest) -> Nest:
    for axis in reversed(range(len(nest.shape) - 1)):
        if axis != nest.row_axis and can_merge(nest, axis):
            nest = merge(nest, axis)
    return nest


def _follows_by_row(earlier: list[Nest], nest: Nest) -> bool:
    """Whether the nest needs of the earlier ones, for each of its rows, only that row."""
    if nest.shape[0] == LIVE:
        return True
    gathered = [s.view for s in nest.statements if isinstance(s, Load) and s.index is not None]
    needs = [*nest.reads, *(view for view in nest.writes if view.buffer.is_rewritten)]
    pairs = [(w, v) for each in earlier for w in each.writes for v in needs if w.buffer is v.buffer]
    are_rows_first = not any(each.row_axis for each in (*earlier, nest))
    return (bool(pairs) and are_rows_first) and all(
        written.strides[0] == read.strides[0]
        and views.stays_within(written, 0)
        and views.stays_within(read, 0)
        and read not in gathered
        for written, read in pairs
    )


def staged(instructions: list[Instruction]) -> list[Instruction]:
    result: list[Instruction] = []
    ways: dict[Dim, list[Nest]] = {}  # to make the last stage, by the number of its rows
    for each in instructions:
        if not isinstance(each, Nest):
            result.append(each)
            ways = {}
            continue
        forms = _by_rows(each)
        ways = {
            rows: [*nests, forms[rows]]
            for rows, nests in ways.items()
            if rows in forms and len(nests) < 24 and _follows_by_row(nests, forms[rows])
        }
        if ways:
            result.pop()
        ways = ways or {rows: [form] for rows, form in forms.items()}
        result.append(Stage(list(map(_with_few_axes, list(ways.values())[-1]))))
    uses = Counter(b for each in result for b in {view.buffer for view in views_of(each)})
    return [_with_locals(each, uses) if isinstance(each, Stage) else each for each in result]


def _with_locals(stage: Stage, uses: Counter[Buffer]) -> Stage:
    """What only this stage uses needs room for just the rows that it works on at a time."""
    homes: dict[Buffer, Buffer] = {}
    for view in stage.writes:
        buffer, width = view.buffer, view.strides[0]
        is_private = buffer.is_temporary and buffer.place is Place.WHOLE and uses[buffer] == 1
        if is_private and width * stage.rows == buffer.size:
            homes.setdefault(buffer, Buffer(buffer.dtype, width, Place.LOCAL))

    def move(view: View) -> View:
        return view._replace(buffer=homes.get(view.buffer, view.buffer))

    return stage.moved(move)
