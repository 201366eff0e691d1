"""Letting a temporary lie where it would be copied to: in a result, or beside its neighbours."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

from lodtensor.jit import sizes, views
from lodtensor.jit.plan import (
    Buffer,
    Fold,
    Instruction,
    Launch,
    Load,
    Nest,
    Place,
    Product,
    Scan,
    Store,
    View,
    views_of,
)


def _copies(nest: Nest) -> Iterator[tuple[View, View]]:
    """Pairs of views that end up with the same values, of which the second is written here."""
    stores = [each for each in nest.statements if isinstance(each, Store) and not each.combine]
    for store in stores:
        value = nest.statements[store.value]
        if isinstance(value, Load) and value.index is None:
            yield value.view, store.view
        yield from ((own.view, store.view) for own in stores if own.value == store.value)


def _as_home(source: View, target: View) -> View | None:
    """The target as a flat array or a matrix, if the source's buffer could lie there."""
    own, other = source.buffer, target.buffer
    if own is other or not (own.is_temporary and views.is_whole(source)) or other.is_rewritten:
        return None
    if own.dtype != target.dtype or (own.place is Place.WINDOW and other.place is not Place.ROW):
        return None
    pair = source, target
    cuts = [axis + 1 for axis in range(len(source.shape) - 1) if not views.can_merge(pair, axis)]
    if target.shape and target.strides[-1] != 1:
        cuts.append(len(target.shape))
    if not cuts:
        return views.reshaped(target, (sizes.product(target.shape),))
    matrix = tuple(map(sizes.product, (target.shape[: cuts[0]], target.shape[cuts[0] :])))
    return None if cuts[1:] else views.reshaped(target, matrix)


def _moved(instruction: Instruction, buffer: Buffer, home: View) -> Instruction | None:
    homes = {v: views.rehoused(v, home) for v in views_of(instruction) if v.buffer is buffer}
    for old, new in homes.items():
        is_rigid = isinstance(instruction, Launch) or (
            isinstance(instruction, Scan) and old in instruction.parted
        )
        if new is None or (is_rigid and new.strides != old.strides):
            return None
        # A gather's offsets, a product's columns and a scan's rows assume the old strides.
        if isinstance(instruction, Nest):
            loads = (each for each in instruction.statements if isinstance(each, Load))
            if len(home.shape) > 1 and any(x.view == old and x.index is not None for x in loads):
                return None
        elif new.strides[-1:] != old.strides[-1:]:
            return None
    return instruction.moved(lambda view: homes.get(view) or view)


def _users(instructions: list[Instruction]) -> dict[Buffer, set[int]]:
    users: dict[Buffer, set[int]] = defaultdict(set)
    for at, each in enumerate(instructions):
        for view in views_of(each):
            users[view.buffer].add(at)
    return users


def without_copies(instructions: list[Instruction], of_nests: bool) -> list[Instruction]:
    """Unless `of_nests`, only what a nest cannot compute in the reader's place is moved."""
    result = list(instructions)
    users = _users(result)
    movable: set[Buffer] = set()
    for each in result:
        if of_nests or not isinstance(each, Nest) or isinstance(each.statements[-1], Fold):
            movable.update(view.buffer for view in each.writes)
    for at in range(len(result)):
        nest = result[at]
        for turn in range(len(list(_copies(nest))) if isinstance(nest, Nest) else 0):
            source, target = list(_copies(cast(Nest, result[at])))[turn]
            home = _as_home(source, target) if source.buffer in movable else None
            if home is None:
                continue
            moved = {own: _moved(result[own], source.buffer, home) for own in users[source.buffer]}
            if all(moved.values()):
                for own, instruction in moved.items():
                    result[own] = instruction or result[own]
                users[target.buffer] |= users.pop(source.buffer)
                target.buffer.is_rewritten = source.buffer.is_rewritten
                movable.add(target.buffer)
    return [_without_idle_stores(each) if isinstance(each, Nest) else each for each in result]


def _without_idle_stores(nest: Nest) -> Nest:
    """A store of what is there already becomes a load, which nothing reads."""
    statements, done = list(nest.statements), set()
    for at, each in enumerate(statements):
        if isinstance(each, Store) and not each.combine:
            if each in done or statements[each.value] == Load(each.view):
                statements[at] = Load(each.view)
            done.add(each)
    return Nest(nest.shape, statements, nest.reduced)


def summed_in_place(instructions: Sequence[Instruction]) -> list[Instruction]:
    """A product overwrites its start if nothing else reads that, which halves the traffic."""
    result = list(instructions)
    readings = Counter(view.buffer for each in result for view in each.reads)
    users = _users(result)
    for at in range(len(result)):
        each = result[at]
        if not (isinstance(each, Product) and each.start):
            continue
        start, out = each.start, each.out
        are_free = all(view.buffer.is_temporary and views.is_whole(view) for view in (start, out))
        if are_free and readings[start.buffer] == 1:
            home, readings[start.buffer] = (
                views.dense(start.buffer, (out.buffer.size,)),
                readings[out.buffer],
            )
            for own in users[out.buffer]:
                result[own] = _moved(result[own], out.buffer, home) or result[own]
    return result
