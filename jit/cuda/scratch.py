"""How many blocks run the time loop together, and where they keep temporaries, states and weights.

Memory is counted in words of eight bytes, so that a buffer of any dtype may follow any other.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from lodtensor.jit import sizes
from lodtensor.jit.cuda import memory, slots
from lodtensor.jit.cuda.product import Tiling
from lodtensor.jit.cuda.threads import THREADS, WIDE
from lodtensor.jit.plan import Buffer, Carry, DType, Product, Stage, View, views_of
from lodtensor.jit.sizes import Dim, Size

WORD = np.dtype(np.uint64)
SLOTS_PER_MEMBER, MOST_SLOTS = 4, 32
CLUSTERS = 2, 4, 8  # larger ones do not run on all cards that have clusters


def longest(length: Size) -> Size:
    """The symbol for the greatest length in a source."""
    return sizes.symbol(f"most_{length.text}")


def words(count: Dim, dtype: DType) -> Dim:
    """Rounded up, so that what follows is aligned for wide loads."""
    return (count * dtype.itemsize + WIDE - 1) // WIDE * (WIDE // WORD.itemsize)


class Share(NamedTuple):
    """Each member of a team has `columns` of a matrix, from a word of its shared memory on."""

    start: int | None  # None if they stay in global memory
    columns: int
    width: int
    tiling: Tiling


class Scratch:
    """The weights and the buffers of a fixed size lie in shared memory if all of them fit.

    Otherwise the weights are split over enough blocks to hold them, the `members` of a team, which
    has its buffers in global memory. Weights too large even for the whole card stay there too.
    Ragged buffers, whose size depends on a source, have a region of global memory to themselves.
    """

    def __init__(
        self,
        instructions: Sequence[Product | Stage],
        carries: Sequence[Carry],
        lengths: Sequence[Size],
    ) -> None:
        self.longest = {each.text: longest(each) for each in lengths}
        self.products = [each for each in instructions if isinstance(each, Product)]
        used = dict.fromkeys(view.buffer for each in instructions for view in views_of(each))
        self.temporaries, self.carries = [each for each in used if each.is_temporary], carries
        card = memory.card()
        clusters = [n for n in CLUSTERS if card.has_clusters and n <= card.processors]
        # As many members as leave no processor idle, for each number of teams.
        even = sorted({card.processors // teams for teams in range(1, card.processors + 1)})
        teams = [*clusters, *(n for n in even if n > max(clusters, default=1))]
        choices = [(1, True, True), (1, False, True)]
        choices += [(n, False, True) for n in teams if self.products]
        choices += [(card.processors, False, False)]
        for self.members, self.is_shared, self.is_resident in choices:
            self.lay_out()
            if self.shared_bytes <= card.shared_bytes:
                break
        self.is_cluster = self.members in clusters

    def lay_out(self) -> None:
        self.slots = min(self.members * SLOTS_PER_MEMBER, MOST_SLOTS)
        self.starts: dict[Buffer, Dim] = {}
        self.ragged_size = self.place(x for x in self.temporaries if isinstance(x.size, Size))
        end = self.place(each for each in self.temporaries if each not in self.starts)
        for each in self.carries:  # the two copies of a state swap roles at every step
            self.starts[each.previous] = self.starts[each.next] = end
            end += words(2 * self.slots * each.previous.size, each.previous.dtype)
        self.size = int(end)

        # Shared memory has the table, these buffers, the products' two spaces, and the weights.
        self.first = int(words(slots.COLUMNS * self.slots, WORD))
        self.shares: dict[View, Share] = {}
        for product in self.products:
            depth, width = int(product.x.shape[1]), int(product.out.shape[1])
            columns = -(-width // (4 * self.members)) * 4
            self.shares[product.weights] = Share(
                None, columns, width, Tiling.of(depth, columns, THREADS)
            )
        tilings = [(share.tiling, view.dtype) for view, share in self.shares.items()]
        self.staged = self.first + self.size * self.is_shared
        self.sums = self.staged + max((int(words(x.rows_size, t)) for x, t in tilings), default=0)
        end = self.sums + max((int(words(x.sums_size, t)) for x, t in tilings), default=0)
        for view, share in self.shares.items() if self.is_resident else ():
            self.shares[view] = share._replace(start=end)
            end += int(words(share.tiling.depth * share.columns, view.dtype))
        self.shared_bytes = end * WORD.itemsize

    def place(self, buffers: Iterable[Buffer]) -> Dim:
        end: Dim = 0
        for each in buffers:
            self.starts[each] = end
            end += words(self.slots * self.pitch(each), each.dtype)
        return end

    def pitch(self, buffer: Buffer) -> Dim:
        """The elements from one slot to the next."""
        return sizes.substitute(buffer.size, self.longest)
