"""Small parameters laid end to end, so that an optimizer updates many in one pass."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lodtensor.core.parameter import Parameter, adopt_pieces
from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array

MOST_ELEMENTS = 2**15  # beyond this, joining arrays takes longer than a pass of their own

_data_of = operator.attrgetter("_data")


class Trained(NamedTuple):
    """A parameter and its state. `places` are where it lies among the leaves of the model."""

    parameter: Parameter
    name: str
    places: list[int]
    moments: list[Array]
    updates: list[Array]  # their count, as one array with no axes


class Bucket:
    """Parameters of one dtype, device and count. Their state becomes views of the bucket's."""

    def __init__(self, members: list[Trained], positions: list[int]) -> None:
        self.positions = positions
        self.parameters = [each.parameter for each in members]
        self.dtype = self.parameters[0].dtype
        self.moments = [
            self.joined(column) for column in zip(*[each.moments for each in members], strict=True)
        ]
        self.counts = np.array([each.updates[0] for each in members], np.int64)
        self.pieces: list[tuple[slice, tuple[int, ...]]] = []
        start = 0
        for at, each in enumerate(members):
            data = each.parameter._data
            piece, start = slice(start, start + data.size), start + data.size
            self.pieces.append((piece, data.shape))
            each.updates[0] = self.counts[at, ...]
            if len(members) > 1:
                each.moments[:] = [whole[piece].reshape(data.shape) for whole in self.moments]

    def holds(self) -> bool:
        """Loading a state dict can make the counts differ, and moving a module the devices."""
        is_even = len(set(self.counts.tolist())) == 1
        return is_even and (not arrays.gpu_in_use or len({x.device for x in self.parameters}) == 1)

    def joined(self, parts: Sequence[Array]) -> Array:
        """One array for each member as one array. That of a lone member keeps its shape."""
        whole = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=None)
        return whole if whole.dtype == self.dtype else whole.astype(self.dtype)

    def weights(self) -> Array:
        return self.joined(list(map(_data_of, self.parameters)))

    def adopt(self, weights: Array) -> None:
        if len(self.parameters) == 1:
            self.parameters[0].adopt(weights)
        else:
            adopt_pieces(self.parameters, weights, self.pieces)


def bucketed(members: Iterable[tuple[int, Trained, bool]]) -> list[Bucket]:
    """Each member comes with its position, and with whether it may share a bucket."""
    groups: list[dict[int, Trained]] = []
    unfilled: dict[Hashable, tuple[dict[int, Trained], int]] = {}
    for position, each, may_share in members:
        size = each.parameter._data.size
        is_small = may_share and size <= MOST_ELEMENTS // 2
        kind = each.parameter.dtype, each.parameter.device, int(each.updates[0])
        group, filled = unfilled.get(key := kind if is_small else position, ({}, 0))
        if not group or filled + size > MOST_ELEMENTS:
            group, filled = {}, 0
            groups.append(group)
        group[position] = each
        unfilled[key] = group, filled + size
    return [Bucket(list(group.values()), list(group)) for group in groups]
