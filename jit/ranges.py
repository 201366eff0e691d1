"""Ranges of rows: where they begin, and the indices that they hold."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel


@Kernel
def count_up(seq: int, starts: Array, offsets: Array, out: Array) -> None:
    """Fill sequence `seq` of out with consecutive numbers from `starts[seq]`."""
    for row in range(offsets[seq], offsets[seq + 1]):
        out[row] = starts[seq] + row - offsets[seq]


@Kernel
def add_up(_: int, counts: Array, offsets: Array) -> None:
    """The offsets of sequences of these lengths."""
    offsets[0] = 0
    for seq in range(len(counts)):
        offsets[seq + 1] = offsets[seq] + counts[seq]
