"""How the steps of the sequences lie in a tensor. The entry for one step is an item."""

import functools
from typing import NamedTuple

from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Shape, Spec, wrap
from lodtensor.jit.arrays import Array
from lodtensor.jit.plan import Walk
from lodtensor.jit.sizes import Dim
from lodtensor.ops.levels import add_levels, drop_levels

# ragged (B, None, ...); dense (T, B, ...) and (B, T, ...); and one step, (B, ...).
KINDS = ("lod", "time_major", "batch_major", "step")


def merge_axes(data: Array) -> Array:
    return data.reshape(data.shape[0] * data.shape[1], *data.shape[2:])


class MergeAxesOp(Op):
    """The first two axes of a dense tensor as one."""

    is_native = is_cheap = True

    def infer(self, x: LoDTensor) -> Spec:
        if x.levels or x.ndim < 2:
            raise ValueError(f"MergeAxesOp needs two dense axes, but got shape {x.shape}.")
        return Spec((None, *x.shape[2:]), x.dtype)

    def forward(self, x: LoDTensor) -> LoDTensor:
        return wrap(merge_axes(x.data))

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return UnmergeAxesOp()(d_out, x)


class UnmergeAxesOp(Op):
    """The first axis of x as the first two of `like`."""

    is_native = is_cheap = True

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        if x.levels:
            raise ValueError("A step has a ragged output, so its input must be ragged too.")
        return Spec((*like.shape[:2], *x.shape[1:]), x.dtype)

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        return wrap(x.data.reshape(*like.data.shape[:2], *x.data.shape[1:]))

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return MergeAxesOp()(d_out)


class Layout(NamedTuple):
    """One of `KINDS`, and for "lod" how many levels lie above the items."""

    kind: str
    levels: int = 0

    @staticmethod
    def of(x: LoDTensor, dense: str, level: int = -1) -> "Layout":
        """The layout of an input. `dense` is the kind to assume if it has no LoD."""
        if (levels := x.levels) and dense != "step":
            if not -levels <= level < levels:
                raise ValueError(f"There is no level {level} in an input of shape {x.shape}.")
            return _of_levels(level % levels + 1)
        if dense not in KINDS[1:] or level != -1 or x.ndim < (1 if dense == "step" else 2):
            expected = (
                "(B, ...)" if dense == "step" else "ragged, or dense (T, B, ...) with no level"
            )
            raise ValueError(
                f"A recurrence's input must be {expected}, but has shape {x.shape}. "
                "For one sequence, use LoDTensor.from_sequences([x])."
            )
        return Layout(dense)

    @property
    def axes(self) -> int:
        """How many axes lie above an item."""
        return self.levels + 1 if self.kind == "lod" else 1 if self.kind == "step" else 2

    def batch(self, x: LoDTensor) -> Dim | None:
        """The number of sequences, if it is known."""
        if self.levels > 1:
            return None if x.trace else x.lod[self.levels - 1].size - 1
        return x.shape[self.kind == "time_major"]

    def item_spec(self, x: LoDTensor) -> Spec:
        return Spec(x.shape[self.axes :], x.dtype, x.levels - self.levels)

    def outer_shape(self, x: LoDTensor) -> Shape:
        return x.shape[: self.axes]

    def outer_data_shape(self, x: LoDTensor) -> tuple[int, ...]:
        """The leading axes of an array with a row for each item."""
        return (x.lod[self.levels - 1].item(-1),) if self.levels else x.data.shape[: self.axes]

    def items(self, x: LoDTensor) -> LoDTensor:
        """All items along one axis."""
        return MergeAxesOp()(x) if self.kind.endswith("major") else drop_levels(x, self.levels)

    def restore(self, items: LoDTensor, like: LoDTensor) -> LoDTensor:
        """The inverse of `items`."""
        if self.kind.endswith("major"):
            return UnmergeAxesOp()(items, like)
        return add_levels(items, like, self.levels)

    def walk(self, x: LoDTensor) -> Walk:
        if self.kind == "lod":
            offsets = x.lod[self.levels - 1]
            return Walk(offsets.size - 1, 0, offsets)
        if self.kind == "step":
            return Walk(x.lod[0].size - 1 if x.levels else x.data.shape[0])
        first, second = x.data.shape[:2]
        return Walk(second, first, None, True) if self.kind == "time_major" else Walk(first, second)


_of_levels = functools.cache(functools.partial(Layout, "lod"))
