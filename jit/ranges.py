"""Expanding ranges into the indices that they hold."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel


@Kernel
def count_up(seq: int, starts: Array, offsets: Array, out: Array) -> None:
    """Fill sequence `seq` of out with consecutive numbers from `starts[seq]`."""
    for row in range(offsets[seq], offsets[seq + 1]):
        out[row] = starts[seq] + row - offsets[seq]
