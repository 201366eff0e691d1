"""Cutting a step along the axes on which nothing mixes, such as heads and value columns.

Each cut puts an axis in front of every nest, which counts the strips. A strip has its own small
copy of the states and temporaries, so only operands move along that axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lodtensor.jit import sizes
from lodtensor.jit.cpu import target
from lodtensor.jit.cpu.resident.phases import Phases
from lodtensor.jit.plan import Buffer, Load, Nest, View, views_of
from lodtensor.jit.sizes import Dim

STRIP_BYTES = 8 * 1024
CHAINS = 4  # vectors in a strip's row, so that sums down its columns hide each other's latency


class Mixes(Exception):
    """Some value depends on several indices of the axis."""


class Cut(NamedTuple):
    """An axis of `size` indices, with its place in each nest and its stride in each buffer."""

    size: Dim
    nests: dict[Nest, tuple[Nest, int]]
    strides: dict[Buffer, Dim]


def _with_axis(nest: Nest, view: View, stride: Dim, size: Dim, first: int) -> tuple[Nest, int]:
    """The nest with an axis of this size and stride in the view, which may be part of its own."""
    for axis in range(first, len(nest.shape)):
        step, count = view.strides[axis], nest.shape[axis]
        if step > 0 and stride % step == 0 and count * step % (stride * size) == 0:
            break
    else:
        raise Mixes
    if axis in nest.reduced:
        raise Mixes
    inner = stride // step
    shape = *nest.shape[:axis], count // (inner * size), size, inner, *nest.shape[axis + 1 :]

    def split(each: View) -> View:
        before, own, after = each.strides[:axis], each.strides[axis], each.strides[axis + 1 :]
        return each._replace(
            shape=shape, strides=(*before, own * inner * size, own * inner, own, *after)
        )

    reduced = tuple(at + 2 * (at > axis) for at in nest.reduced)
    return Nest(shape, nest.moved(split).statements, reduced), axis + 1


def _keeps_to_its_index(view: View, axis: int, stride: Dim) -> bool:
    period = stride * view.shape[axis]
    others = [
        pair for at, pair in enumerate(zip(view.shape, view.strides, strict=True)) if at != axis
    ]
    inner = [(size - 1) * step for size, step in others if step % period]
    return min(inner, default=0) >= 0 and view.offset % period + sum(inner) < stride


def _follow(nests: Sequence[Nest], state: Buffer, stride: Dim, size: Dim, first: int) -> Cut:
    """Follow an axis of a state through all that the step both writes and reads."""
    written, read = (
        {v.buffer for n in nests for v in getattr(n, way)} for way in ("writes", "reads")
    )
    cut, uncut = Cut(size, {}, {state: stride}), set[Buffer]()
    for buffer in (pending := [state]):
        for nest in nests:
            view = next((view for view in views_of(nest) if view.buffer is buffer), None)
            if view is None or nest in cut.nests:
                continue
            cut.nests[nest] = split, axis = _with_axis(nest, view, cut.strides[buffer], size, first)
            gathered = [
                s.view for s in split.statements if isinstance(s, Load) and s.index is not None
            ]
            for each in views_of(split):
                own, step = each.buffer, each.strides[axis]
                if own not in written or (own.operand is not None and own not in read):
                    continue
                if step == 0:
                    uncut.add(own)
                    continue
                pending += [] if own in cut.strides else [own]
                if cut.strides.setdefault(own, step) != step or each in gathered:
                    raise Mixes
                if step < 0 or not _keeps_to_its_index(each, axis, step):
                    raise Mixes
    # Every strip repeats the other nests, which must not add to what another strip has written.
    repeated = (view.buffer for nest in nests if nest not in cut.nests for view in nest.writes)
    if uncut & cut.strides.keys() or any(
        b.is_rewritten and b.operand is not None for b in repeated
    ):
        raise Mixes
    return cut


def _narrowed(nest: Nest, cut: Cut, width: int) -> Nest:
    nest, axis = cut.nests.get(nest, (nest, -1))
    own = (width if at == axis else size for at, size in enumerate(nest.shape))
    shape = cut.size // width, *own

    def move(view: View) -> View:
        if view.buffer.operand is not None or view.buffer not in cut.strides:
            shift = view.strides[axis] * width if axis >= 0 else 0
            return view._replace(shape=shape, strides=(shift, *view.strides))
        period = cut.strides[view.buffer] * cut.size

        def shrunk(step: Dim) -> Dim:
            return step // period * (period // cut.size * width) + step % period

        strides = 0, *map(shrunk, view.strides)
        return view._replace(offset=shrunk(view.offset), shape=shape, strides=strides)

    return Nest(shape, nest.moved(move).statements, tuple(at + 1 for at in nest.reduced))


def work_of(nest: Nest, cuts: int) -> int:
    """For one strip."""
    return sizes.product(nest.shape[cuts:]) * len(nest.statements)


def _width(size: int, whole_bytes: int, unit: int) -> int:
    """The divisor of an axis's size that brings a strip closest to its ideal bytes."""
    widths = [n for n in range(unit, size, unit) if size % n == 0]
    return min([size, *widths], key=lambda n: abs(math.log(whole_bytes * n / size / STRIP_BYTES)))


def in_strips(parts: list[Phases]) -> tuple[list[Phases], int]:
    """Loops that share their buffers, cut along their largest state, and the number of cuts."""
    cuts = 0
    state = max((nest.writes[0] for nest in parts[0].carry), key=lambda v: sizes.product(v.shape))
    shape = list(state.shape)
    for axis, size in enumerate(state.shape):
        itemsize, stride = state.dtype.itemsize, sizes.product(shape[axis + 1 :])
        unit = max(1, CHAINS * target.VECTOR_BYTES // itemsize) if stride == 1 else 1
        width = _width(int(size), sizes.product(shape) * itemsize, unit)
        nests = [nest for phases in parts for nest in phases.nests()]
        try:
            cut = _follow(nests, state.buffer, stride, size, cuts) if width < size else None
        except Mixes:
            continue
        if cut is None:
            continue
        repeated = sum(work_of(nest, cuts) for nest in nests if nest not in cut.nests)
        if 4 * repeated * (size // width) <= sum(work_of(nest, cuts) for nest in nests):
            parts = [Phases(*([_narrowed(n, cut, width) for n in p] for p in own)) for own in parts]
            shape[axis], cuts = width, cuts + 1
    return parts, cuts
