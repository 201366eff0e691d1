"""The LoD ("level of detail"): offsets that cut rows into sequences, and those into larger ones.

Level 0 is outermost. Offsets are relative: the last level counts rows, and every other level
counts the sequences of the next. Kernels check no bounds, so offsets are validated once, here,
and are read-only from then on.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lodtensor.jit import arrays, ranges
from lodtensor.jit.foreign import Argument
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.planned import Planned
from lodtensor.jit.sizes import Dim

Offsets = NDArray[np.int64]
LoD = tuple[Offsets, ...]

INT64 = np.dtype(np.int64)
LONGEST = 2**62
_running_sum = np.add.accumulate


def frozen(offsets: Offsets) -> Offsets:
    """Seal offsets that are known to be valid and that nothing else refers to."""
    if type(offsets) is Planned:
        offsets.total = offsets.planner.read(offsets[-1])
        return offsets
    offsets.setflags(write=False)
    return offsets[:]  # unlike its owner, a view cannot be made writable again


def computed(kernel: Kernel, count: Dim, *arguments: Argument) -> Offsets:
    """The offsets of `count` sequences from a kernel of `jit.ranges`. A refusal fails a plan."""
    like = arguments[0]
    if type(like) is Planned:
        planned = like.planner.empty((count + 1,), INT64)
        kernel(1, *arguments, planned)
        like.planner.require(planned[-1:] != ranges.REFUSED)
        return frozen(planned)
    offsets = np.empty(count + 1, INT64)
    kernel(1, *arguments, offsets)
    return frozen(offsets)


def integers(values: ArrayLike, what: str) -> Offsets:
    """A private int64 copy of a flat list of whole numbers."""
    array = np.asarray(arrays.to_host(values))
    if array.ndim != 1:
        raise ValueError(f"{what} must be a flat list of integers, but has shape {array.shape}.")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, but has dtype {array.dtype}.")
    return array.astype(np.int64)


def from_counts(counts: NDArray[np.integer]) -> Offsets:
    """The offsets of sequences whose lengths are known to be valid."""
    if type(counts) is Planned:
        return computed(ranges.add_up, counts.size, counts, LONGEST)
    offsets = np.zeros(len(counts) + 1, INT64)
    _running_sum(counts, 0, INT64, offsets[1:])
    return frozen(offsets)


def from_lengths(lengths: ArrayLike, what: str) -> Offsets:
    counts = integers(lengths, what)
    if counts.size and counts.min() < 0:
        at = int(np.argmax(counts < 0))
        raise ValueError(f"{what} must not be negative, but {what}[{at}] = {counts[at]}.")
    return from_counts(counts)


def lengths_of(offsets: Offsets) -> Offsets:
    return offsets[1:] - offsets[:-1]


def validated(levels: Iterable[ArrayLike], rows: int) -> LoD:
    """Check the levels that a user gave for `rows` rows, and return a sealed copy."""
    lod = []
    for depth, level in enumerate(levels):
        name = f"LoDTensor: lod[{depth}]"
        if np.ndim(level) == 0:
            raise TypeError(
                f"{name} is {level!r}, but a LoD is a list of levels, each a list of offsets. "
                "Write one level as lod=[[0, 2, 5]]."
            )
        lod.append(_validated_level(integers(level, name), name))
    for depth, offsets in enumerate(lod):
        innermost = depth == len(lod) - 1
        count = rows if innermost else len(lod[depth + 1]) - 1
        if offsets[-1] != count:
            below = f"data has {count} rows" if innermost else f"the next has {count} sequences"
            hint = "" if innermost else " Offsets are relative; see LoDTensor.from_absolute."
            raise ValueError(f"LoDTensor: lod[{depth}] ends at {offsets[-1]}, but {below}.{hint}")
    return tuple(lod)


def _validated_level(offsets: Offsets, name: str) -> Offsets:
    hint = "If these are lengths, use LoDTensor.from_lengths(data, lengths)."
    if offsets.size == 0 or offsets[0] != 0:
        found = f"starts at {offsets[0]}" if offsets.size else "is empty"
        raise ValueError(f"{name} {found}, but offsets must start at 0. {hint}")
    falls = offsets[1:] < offsets[:-1]
    if falls.any():
        at = int(falls.argmax()) + 1
        raise ValueError(
            f"{name}: offsets must never decrease, but offsets[{at}] = {offsets[at]} follows "
            f"offsets[{at - 1}] = {offsets[at - 1]}. {hint}"
        )
    return frozen(offsets)


def absolute(lod: LoD) -> LoD:
    """Every level as offsets of rows."""
    levels = list(lod)
    for depth in reversed(range(len(lod) - 1)):
        levels[depth] = frozen(levels[depth + 1].take(lod[depth], 0))
    return tuple(levels)


def relative(levels: Iterable[ArrayLike]) -> list[Offsets]:
    """The inverse of `absolute`. An empty sequence on a boundary goes to the earlier parent."""
    rows = [
        _validated_level(integers(level, f"lod[{depth}]"), f"lod[{depth}]")
        for depth, level in enumerate(levels)
    ]
    result = list(rows)
    for depth in range(len(rows) - 1):
        outer, inner = rows[depth : depth + 2]
        found = np.searchsorted(inner, outer, side="right") - 1
        if (stray := inner[found] != outer).any():
            raise ValueError(
                f"from_absolute: lod[{depth}] has a boundary at row {outer[stray][0]}, "
                f"but lod[{depth + 1}] has none there."
            )
        found[0] = 0
        result[depth] = found
    return result


def same(a: LoD, b: LoD) -> bool:
    return a is b or (len(a) == len(b) and all(map(_are_equal, a, b)))


def _are_equal(x: Offsets, y: Offsets) -> bool:
    """A plan goes on as if they were, and checks when it runs."""
    if x is y or not (planner := arrays.planner_of(x)):
        return x is y or (x.size == y.size and not np.count_nonzero(x != y))
    planner.check(x.size - y.size)
    planner.check(x.item(-1) - y.item(-1))
    planner.require_same(planner.array(x), planner.array(y))
    return True


def require_same(a: LoD, b: LoD, who: str) -> None:
    """Raise, naming the first difference, unless two operands are cut alike."""
    if same(a, b):
        return
    difference = f"one has {len(a)} levels and another {len(b)}"
    for depth, (x, y) in enumerate(zip(a, b, strict=True) if len(a) == len(b) else ()):
        if len(x) != len(y):
            difference = f"level {depth} has {len(x) - 1} sequences in one, {len(y) - 1} in another"
            break
        if (unequal := x != y).any():
            seq = int(unequal.argmax()) - 1
            difference = (
                f"sequence {seq} of level {depth} has length {x[seq + 1] - x[seq]} in one and "
                f"{y[seq + 1] - y[seq]} in another"
            )
            break
    raise ValueError(f"{who}: ragged operands must have the same LoD, but {difference}.")


def window(lod: LoD, start: Dim, stop: Dim) -> tuple[LoD, slice]:
    """The LoD and the rows of the outermost sequences from `start` to `stop`."""
    levels = []
    for offsets in lod:
        levels.append(frozen(offsets[start : stop + 1] - offsets[start]))
        start = (
            offsets.planner.read(offsets[start])
            if type(offsets) is Planned
            else int(offsets[start])
        )
        stop = start + levels[-1].item(-1)
    return tuple(levels), slice(start, stop)
