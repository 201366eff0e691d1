"""Ranges of rows: where they begin, and the indices that they hold.

A kernel that makes offsets takes them last. If it refuses its input, it ends them with `REFUSED`.
"""

from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel

REFUSED = -1


@Kernel
def count_up(seq: int, starts: Array, offsets: Array, out: Array) -> None:
    """Fill sequence `seq` of out with consecutive numbers from `starts[seq]`."""
    for row in range(offsets[seq], offsets[seq + 1]):
        out[row] = starts[seq] + row - offsets[seq]


@Kernel
def add_up(_: int, counts: Array, most: int, out: Array) -> None:
    """The offsets of sequences of these lengths, which must be from 0 to `most`."""
    out[0] = total = signs = 0
    for seq in range(len(counts)):
        count = counts.flat[seq]
        signs |= count | most - count
        out.flat[seq + 1] = total = total + count
    if signs < 0:
        out[-1] = REFUSED


@Kernel
def cut(_: int, offsets: Array, starts: Array, counts: Array, sources: Array, out: Array) -> None:
    """The offsets of a part of each sequence, and in `sources` the row where each part begins."""
    out[0] = total = signs = 0
    for seq in range(len(counts)):
        start, count = starts.flat[seq], counts.flat[seq]
        sources.flat[seq] = source = offsets.flat[seq] + start
        rest = offsets.flat[seq + 1] - source
        signs |= start | count | rest | rest - count
        out.flat[seq + 1] = total = total + count
    if signs < 0:
        out[-1] = REFUSED


@Kernel
def repeat(_: int, offsets: Array, copies: Array, out: Array) -> None:
    """The offsets of `copies[seq + 1] - copies[seq]` copies of each sequence."""
    out[0] = total = at = 0
    for seq in range(len(offsets) - 1):
        length, stop = offsets.flat[seq + 1] - offsets.flat[seq], copies.flat[seq + 1]
        while at < stop:
            at += 1
            out.flat[at] = total = total + length
