"""Which items each step takes, and moving items between steps and tensors."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from lodtensor.core import lod as lods
from lodtensor.core.tensor import LoDTensor, Spec, wrap
from lodtensor.jit import arrays
from lodtensor.jit.plan import Dims, Walk
from lodtensor.ops.select import take


class Schedule:
    """Sequences run longest first, so that the live ones are always a prefix of `order`."""

    def __init__(self, walk: Walk, reverse: bool) -> None:
        stride = walk.batch if walk.time_major else 1
        if walk.offsets is None:
            lengths = np.full(walk.batch, walk.steps)
            starts = np.arange(walk.batch) * (1 if walk.time_major else walk.steps)
        else:
            lengths, starts = lods.lengths_of(walk.offsets), walk.offsets[:-1]
        self.order = np.argsort(-lengths, kind="stable")
        lengths, starts = lengths[self.order], starts[self.order]
        if reverse:
            starts, stride = starts + (lengths - 1) * stride, -stride
        live = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0)))
        self.steps = [starts[:count] + t * stride for t, count in enumerate(live)]

    def concat_outputs(self, pieces: Sequence[LoDTensor], spec: Spec, x: LoDTensor) -> LoDTensor:
        """Each step's values as one tensor in the order of x's items. `spec` is a step's."""
        if not pieces:
            lod = (lods.from_counts(np.zeros(0, np.int64)),) * spec.levels
            shape = cast(Dims, (0, *spec.shape[spec.levels + 1 :]))
            return wrap(arrays.zeros(x.data, shape, spec.dtype), lod)
        return take(join(pieces), np.argsort(np.concatenate(self.steps)))

    def in_callers_order(self, x: LoDTensor) -> LoDTensor:
        return take(x, np.argsort(self.order))


def join(batches: Sequence[LoDTensor]) -> LoDTensor:
    """Batches one after another."""
    levels = zip(*[map(lods.lengths_of, batch.lod) for batch in batches], strict=True)
    lod = tuple(lods.from_counts(np.concatenate(lengths)) for lengths in levels)
    return wrap(np.concatenate([batch.data for batch in batches]), lod)


def entries(x: LoDTensor, start: int, stop: int) -> LoDTensor:
    lod, rows = lods.window(x.lod, start, stop)
    return wrap(x.data[rows], lod)
