"""Where the temporaries of a plan lie. One takes over the block of another that has ended."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from lodtensor.jit import sizes
from lodtensor.jit.cpu.target import CACHE_LINE
from lodtensor.jit.sizes import Dim


def whole_lines(size: Dim) -> Dim:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


class Block(NamedTuple):
    offset: Dim
    size: Dim
    owner: object = None
    freed: int = 0  # when


class Arena:
    """Offsets and sizes count bytes. `short` abbreviates a size."""

    def __init__(self, short: Callable[[Dim], Dim] = lambda size: size) -> None:
        self.short, self.clock = short, itertools.count()
        self.end: Dim = 0
        self.offsets: dict[object, Dim] = {}  # by owner
        self.blocks: list[Block] = []  # end to end

    def take(self, owner: object, size: Dim) -> Dim:
        """From the block that fits best for all sizes, and of those the warmest."""
        size, blocks = whole_lines(size), self.blocks
        spare = {at: each.size - size for at, each in enumerate(blocks) if each.owner is None}
        if fitting := [at for at in spare if sizes.never_negative(spare[at])]:
            at = min(fitting, key=lambda at: (_weight(spare[at]), -blocks[at].freed))
            offset, rest = blocks[at].offset, spare[at]
            left = [blocks[at]._replace(offset=self.short(offset + size), size=rest)] * (rest != 0)
            blocks[at : at + 1] = [Block(offset, size, owner), *left]
        else:
            can_grow = len(blocks) - 1 in spare and sizes.never_negative(-spare[len(blocks) - 1])
            offset = blocks.pop().offset if can_grow else self.end
            blocks.append(Block(offset, size, owner))
            self.end = self.short(offset + size)
        return self.offsets.setdefault(owner, offset)

    def release(self, owner: object) -> None:
        del self.offsets[owner]
        blocks = self.blocks
        at = next(at for at, each in enumerate(blocks) if each.owner is owner)
        first = at - (at > 0 and blocks[at - 1].owner is None)
        last = at + (at + 1 < len(blocks) and blocks[at + 1].owner is None)
        size = sum(each.size for each in blocks[first : last + 1])
        blocks[first : last + 1] = [Block(blocks[first].offset, size, None, next(self.clock))]


def _weight(size: Dim) -> int:
    return sum(sizes.terms_of(size).values())
