"""Where a block of the time loop keeps its temporaries, its states and its weights.

Memory is counted in words of eight bytes, so that a buffer of any dtype may follow any other.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.cuda import block, memory
from lodtensor.jit.cuda.block import SLOTS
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
    """A matrix in shared memory."""

    start: int
    pitch: int
    depth: int
    width: int


class Scratch:
    """Buffers of a fixed size lie in shared memory if they fit, and then the weights if those do.

    Ragged ones, whose size depends on a source, have a region of global memory to themselves.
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
        room = memory.card().shared_bytes // WORD.itemsize
        self.size = int(end)
        self.is_shared = self.size <= room
        self.resident: dict[View, Resident] = {}
        for product in instructions:
            if isinstance(product, Product) and product.weights not in self.resident:
                depth, width = int(product.x.shape[1]), int(product.out.shape[1])
                # Threads that share a column read different rows, which must be in other banks.
                pitch = width + (BANKS // block.sharers(depth, width) - width) % BANKS
                self.resident[product.weights] = Resident(int(end), pitch, depth, width)
                end += words(depth * pitch, product.weights.dtype)
        if end > room:
            self.resident, end = {}, self.size * self.is_shared
        self.shared_bytes = int(end) * WORD.itemsize

    def lay_out(self, buffers: Iterable[Buffer]) -> Dim:
        end: Dim = 0
        for each in buffers:
            self.starts[each] = end
            end += words(SLOTS * self.pitch(each), each.dtype)
        return end

    def pitch(self, buffer: Buffer) -> Dim:
        """The elements from one slot to the next."""
        return sizes.substitute(buffer.size, self.longest)
