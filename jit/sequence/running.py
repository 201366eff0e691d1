"""Counting and adding up along each sequence."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel


@Kernel
def positions(seq: int, offsets: Array, out: Array) -> None:
    own = out[offsets[seq] : offsets[seq + 1]]
    for t in range(len(own)):
        own[t] = t


@Kernel
def cumsum(seq: int, offsets: Array, x: Array, reverse: int, totals: Array, out: Array) -> None:
    """`totals` is scratch of the widest dtype, with a row for each sequence."""
    start, length = offsets[seq], offsets[seq + 1] - offsets[seq]
    first, step = (start + length - 1, -1) if reverse else (start, 1)
    if x.shape[1] == 1:
        total = totals.dtype.type(0)
        for t in range(length):
            total += x[first + t * step, 0]
            out[first + t * step, 0] = total
        return
    for col in range(x.shape[1]):
        totals[seq, col] = 0
    for t in range(length):
        for col in range(x.shape[1]):
            totals[seq, col] += x[first + t * step, col]
            out[first + t * step, col] = totals[seq, col]
