"""Reshaping, broadcasting and slicing a view, which move no data."""

from collections.abc import Iterable, Sequence

from lodtensor.jit import sizes
from lodtensor.jit.plan import Buffer, Dims, Place, View
from lodtensor.jit.sizes import Dim


def dense_strides(shape: Dims) -> Dims:
    """Those of a C-contiguous array. An axis of size 1 has stride 0, so equal views are equal."""
    strides: list[Dim] = []
    step: Dim = 1
    for size in reversed(shape):
        strides.append(0 if size == 1 else step)
        step = step * size
    return tuple(reversed(strides))


def dense(buffer: Buffer, shape: Dims) -> View:
    return View(buffer, buffer.dtype, 0, shape, dense_strides(shape))


def is_contiguous(view: View) -> bool:
    return not view.buffer.is_virtual and view.strides == dense_strides(view.shape)


def is_whole(view: View) -> bool:
    """Whether a view has every element of its buffer once, in order."""
    own = view.shape if view.buffer.place is Place.WHOLE else view.shape[1:]
    return view.offset == 0 and is_contiguous(view) and sizes.product(own) == view.buffer.size


def inner_axis(view: View) -> int | None:
    """The last axis along which elements are adjacent, unless the view has no order to speak of."""
    steps = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size != 1]
    if view.buffer.is_virtual or len(steps) < 2 or 0 in steps:
        return None
    return max((axis for axis, stride in enumerate(view.strides) if stride == 1), default=None)


def with_axes(view: View, axes: Iterable[int]) -> View:
    """Only these axes, in this order."""
    axes = list(axes)
    shape, strides = (tuple(each[axis] for axis in axes) for each in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)


def in_memory_order(view: View) -> View:
    """With its axes in the order that makes it contiguous, if there is one."""
    left, order = list(range(len(view.shape))), list[int]()
    step: Dim = 1
    while found := [at for at in left if view.strides[at] == step or view.shape[at] == 1]:
        at = min(found, key=lambda at: view.shape[at] != 1)
        order, step = [at, *order], step * view.shape[at]
        left.remove(at)
    return view if left or is_contiguous(view) else with_axes(view, order)


def broadcast(view: View, shape: Dims) -> View:
    """For a shape that is known to fit."""
    return view._replace(shape=shape, strides=(0,) * (len(shape) - len(view.shape)) + view.strides)


def can_merge(views: Sequence[View], axis: int) -> bool:
    """Whether an axis and the next one step through each view as one would."""
    return all(v.strides[axis] == v.strides[axis + 1] * v.shape[axis + 1] for v in views)


def runs_of(view: View) -> list[tuple[Dim, Dim]]:
    """The size and stride of each group of axes that step as one. There is at least one."""
    runs: list[tuple[Dim, Dim]] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size != 1 and runs and runs[-1][1] == stride * size:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    return runs or [(1, 0)]


def reshaped(view: View, shape: Dims) -> View | None:
    """The same elements in another shape, if strides can express that."""
    if 0 in shape:
        return view._replace(shape=shape, strides=dense_strides(shape))
    runs = [run for run in runs_of(view) if run[0] != 1]
    strides: list[Dim] = []
    for size in reversed(shape):
        if size == 1:
            strides.append(0)
            continue
        if not runs or (left := sizes.exact_quotient(runs[-1][0], size)) is None:
            return None
        strides.append(runs.pop()[1])
        runs += [] if left == 1 else [(left, strides[-1] * size)]
    return None if runs else view._replace(shape=shape, strides=tuple(reversed(strides)))


def stays_within(view: View, axis: int) -> bool:
    """Whether the elements at index i of an axis all lie in the i-th stretch of its stride."""
    others = [at for at in range(len(view.shape)) if at != axis]
    last = view.offset + sum((view.shape[at] - 1) * view.strides[at] for at in others)
    steps = [view.offset, view.strides[axis] - 1 - last, *(view.strides[at] for at in others)]
    return all(map(sizes.never_negative, steps))


def rehoused(view: View, home: View) -> View | None:
    """The view, once its buffer's elements lie in `home`, which is (rows, columns) or flat."""
    moved = view._replace(buffer=home.buffer)
    if len(home.shape) == 1:
        return moved._replace(offset=view.offset + home.offset)
    width, pitch = home.shape[1], home.strides[0]
    row = sizes.exact_quotient(view.offset, width)
    if row is None and not sizes.is_static((view.offset, width)):
        return None
    row = view.offset // width if row is None else row
    first = last = column = view.offset - row * width
    strides = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if (rows := sizes.exact_quotient(stride, width)) is None:
            first += sizes.least((size - 1) * stride, 0)
            last += sizes.most((size - 1) * stride, 0)
        strides.append(stride if rows is None else rows * pitch)
    if not (sizes.never_negative(first) and sizes.never_negative(width - 1 - last)):
        return None
    return moved._replace(offset=home.offset + row * pitch + column, strides=tuple(strides))
