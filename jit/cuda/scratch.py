"""Where a block of the time loop keeps its temporaries, its states and its weights.

Memory is counted in words of eight bytes, so that a buffer of any dtype may follow any other.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.cuda import block, memory
from lodtensor.jit.cuda.block import SLOTS
from lodtensor.jit.cuda.threads import WIDE
from lodtensor.jit.plan import Buffer, Carry, DType, Product, Stage, View, views_of
from lodtensor.jit.sizes import Dim, Size

WORD = np.dtype(np.uint64)
BANKS = 32  # of shared memory


def longest(length: Size) -> Size:
    """The symbol for the greatest length in a source."""
    return sizes.symbol(f"most_{length.text}")


def words(count: Dim, dtype: DType) -> Dim:
    return (count * dtype.itemsize + WORD.itemsize - 1) // WORD.itemsize


class Resident(NamedTuple):
    """A matrix in shared memory. Each member of a team has `share` of its columns."""

    start: int
    pitch: int
    depth: int
    width: int
    share: int


def _shares(products: list[Product], members: int, end: int) -> tuple[dict[View, Resident], int]:
    """The matrices as one member of a team lays them out from a word on, and where they end."""
    resident = {}
    for product in {each.weights: each for each in products}.values():
        depth, width = int(product.x.shape[1]), int(product.out.shape[1])
        share = _rounded(-(-width // members), 4)
        # Threads that share columns read different rows, which must lie in other banks. They do if
        # the pitch is an odd multiple of what the threads of one row read together.
        count = block.sharers(depth, max(share, 1))
        together = max(BANKS // count, 4)
        is_apart = count == 1 or share <= together
        pitch = share if is_apart else (-(-share // together) | 1) * together
        start = _rounded(end, WIDE // WORD.itemsize)
        resident[product.weights] = Resident(start, pitch, depth, width, share)
        end = start + int(words(depth * pitch, product.weights.dtype))
    return resident, end


def _rounded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


class Scratch:
    """The weights and the buffers of a fixed size lie in shared memory if all of them fit.

    Otherwise the weights are split over the fewest blocks that can hold them, the `members` of a
    team, which has its buffers in global memory. Weights too large even for that stay there.
    Ragged buffers, whose size depends on a source, have a region of global memory to themselves.
    """

    def __init__(
        self,
        instructions: Sequence[Product | Stage],
        carries: Sequence[Carry],
        lengths: Sequence[Size],
    ) -> None:
        self.longest = {each.text: longest(each) for each in lengths}
        self.starts: dict[Buffer, Dim] = {}
        used = dict.fromkeys(view.buffer for each in instructions for view in views_of(each))
        own = [each for each in used if each.is_temporary]
        self.ragged_size = self.lay_out(each for each in own if isinstance(each.size, Size))
        end = self.lay_out(each for each in own if each not in self.starts)
        for each in carries:  # the two copies of a state swap roles at every step
            self.starts[each.previous] = self.starts[each.next] = end
            end += words(2 * SLOTS * each.previous.size, each.previous.dtype)
        self.size, card = int(end), memory.card()
        room = card.shared_bytes // WORD.itemsize
        products = [each for each in instructions if isinstance(each, Product)]
        choices = [(1, True), *((n, False) for n in range(1, card.processors + 1) if products)]
        for self.members, self.is_shared in choices:
            self.resident, end = _shares(products, self.members, self.size * self.is_shared)
            if end <= room:
                break
        else:
            self.members, self.is_shared, self.resident = 1, self.size <= room, {}
            end = self.size * self.is_shared
        self.shared_bytes = end * WORD.itemsize

    def lay_out(self, buffers: Iterable[Buffer]) -> Dim:
        end: Dim = 0
        for each in buffers:
            self.starts[each] = end
            end += words(SLOTS * self.pitch(each), each.dtype)
        return end

    def pitch(self, buffer: Buffer) -> Dim:
        """The elements from one slot to the next."""
        return sizes.substitute(buffer.size, self.longest)
