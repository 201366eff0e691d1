"""Dropping and attaching levels of a LoD. The rows stay as they are."""

import sys
from collections.abc import Iterable
from typing import NoReturn

from lodtensor.core import lod as lods
from lodtensor.core.op import Op, common
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Spec, TensorLike, as_tensor, wrap
from lodtensor.jit import arrays
from lodtensor.ops.rowwise import size_of


class DropLevelsOp(Op):
    """x without its `count` outermost levels."""

    count: int

    is_native = is_cheap = True

    def infer(self, x: LoDTensor) -> Spec:
        if not 0 < self.count <= x.levels:
            raise ValueError(f"Cannot drop {self.count} levels from shape {x.shape}.")
        return Spec((None, *x.shape[self.count + 1 :]), x.dtype, x.levels - self.count)

    def forward(self, x: LoDTensor) -> LoDTensor:
        return wrap(x.data, x.lod[self.count :])

    def gradient(self, index: int, d_out: LoDTensor, out: LoDTensor, x: LoDTensor) -> LoDTensor:
        return common(AddLevelsOp, self.count)(d_out, x)

    def in_step(self, step: Stepping, x: LoDTensor) -> NoReturn:
        raise TypeError("A step cannot drop the LoD of its sub-sequence, whose length varies.")


class AddLevelsOp(Op):
    """x under the `count` outermost levels of `like`, which must group all its entries."""

    count: int

    is_native = is_cheap = True

    def infer(self, x: LoDTensor, like: LoDTensor) -> Spec:
        if not (0 < self.count <= like.levels and x.ndim):
            raise ValueError(f"Cannot put {self.count} levels of {like.shape} over {x.shape}.")
        return Spec((*like.shape[: self.count + 1], *x.shape[1:]), x.dtype, x.levels + self.count)

    def forward(self, x: LoDTensor, like: LoDTensor) -> LoDTensor:
        outer = like.lod[: self.count]
        if not arrays.are_equal(x.data, outer[-1].item(-1), size_of(x, 0)):
            raise ValueError(f"The LoD ends at {outer[-1][-1]}, but there are {len(x)} rows.")
        return wrap(x.data, outer + x.lod)

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return common(DropLevelsOp, self.count)(d_out)


class OffsetsOp(Op):
    """A tensor of empty rows whose LoD is given by the values of its inputs, one per level."""

    indices = range(1, sys.maxsize)

    def infer(self, rows: LoDTensor, *levels: LoDTensor) -> Spec:
        return Spec((None, *[None] * len(levels), 0), rows.dtype, len(levels))

    def forward(self, rows: LoDTensor, *levels: LoDTensor) -> LoDTensor:
        lod = lods.validated([level.data for level in levels], len(rows))
        return wrap(rows.data.reshape(len(rows), -1 if rows.data.size else 0)[:, :0], lod)

    def reads(self, index: int) -> bool:
        return index > 0


def drop_levels(x: LoDTensor, count: int) -> LoDTensor:
    return common(DropLevelsOp, count)(x) if count else x


def add_levels(x: LoDTensor, like: LoDTensor, count: int) -> LoDTensor:
    return common(AddLevelsOp, count)(x, like) if count else x


def rows(x: LoDTensor) -> LoDTensor:
    return drop_levels(x, x.levels)


def lod_reset(x: TensorLike, lod: LoDTensor | Iterable[TensorLike]) -> LoDTensor:
    """The rows of x under another LoD: a list of levels of offsets, or that of a tensor.

    >>> lod_reset(np.arange(3), [[0, 1, 3]]).lengths()
    array([1, 2])
    """
    data = rows(as_tensor(x))
    if not isinstance(lod, LoDTensor):
        levels = [as_tensor(level) for level in lod]
        if not levels:
            return data
        lod = OffsetsOp()(data, *levels)
    return add_levels(data, lod, lod.levels)
