"""Where the temporaries of a plan lie. One takes over the block of another that has ended."""

from collections.abc import Callable

from lodtensor.jit import sizes
from lodtensor.jit.cpu.target import CACHE_LINE
from lodtensor.jit.sizes import Dim


def whole_lines(size: Dim) -> Dim:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


class Arena:
    """Offsets and sizes count bytes. `short` abbreviates a size."""

    def __init__(self, short: Callable[[Dim], Dim] = lambda size: size) -> None:
        self.short = short
        self.end: Dim = 0
        self.blocks: dict[object, tuple[Dim, Dim]] = {}  # offset and size, by owner
        self.free: list[tuple[Dim, Dim]] = []

    def take(self, owner: object, size: Dim) -> Dim:
        """The block that fits best for all sizes, and of those the warmest."""
        spare = [(block[1] - size, at) for at, block in reversed(list(enumerate(self.free)))]
        fitting = [pair for pair in spare if sizes.never_negative(pair[0])]
        if fitting:
            _, at = min(fitting, key=lambda pair: sum(sizes.terms_of(pair[0]).values()))
            self.blocks[owner] = self.free.pop(at)
        else:
            self.blocks[owner] = self.end, size
            self.end = self.short(self.end + whole_lines(size))
        return self.blocks[owner][0]

    def release(self, owner: object) -> None:
        self.free.append(self.blocks.pop(owner))
