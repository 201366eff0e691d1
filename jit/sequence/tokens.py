"""Filtering and comparing sequences of ids.

A filter packs what it keeps at the start of the sequence's own place in `kept`, and counts it.
"""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.simd import (
    chosen,
    count_bits,
    differing,
    keep,
    lanes,
    load,
    rotated,
    spread,
    store,
)
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel

FEW = 32  # up to this many tokens, comparing with each beats a binary search


@helper
def contains(ordered: Array, token: int) -> bool:
    low, size = 0, len(ordered)
    while size > 1:
        half = size >> 1
        low += half * (ordered.flat[low + half] <= token)
        size -= half
    is_found: bool = ordered.flat[low] == token
    return is_found


@helper
def append(tokens: Number, bits: int, left: int, kept: Array, at: int) -> int:
    """Store those of the `left` tokens whose bits are set, and return where they end."""
    bits &= (1 << min(left, lanes(kept))) - 1
    store(kept, at, left, chosen(tokens, bits))
    end: int = at + count_bits(bits)
    return end


@Kernel
def erase(seq: int, offsets: Array, ids: Array, erased: Array, kept: Array, counts: Array) -> None:
    """More than a `FEW` erased tokens must be in order."""
    at = row = offsets[seq]
    stop = offsets[seq + 1]
    while row < stop:
        tokens, bits, turn = load(ids, row, stop - row), -1, 0
        if len(erased) <= FEW:
            while turn < len(erased) and bits:
                bits &= differing(tokens, spread(ids, erased.flat[turn]))
                turn += 1
        else:
            for lane in range(min(lanes(ids), stop - row)):
                bits ^= contains(erased, ids.flat[row + lane]) << lane
        at = append(tokens, bits, stop - row, kept, at)
        row += lanes(ids)
    counts[seq] = at - offsets[seq]


@Kernel
def collapse(
    seq: int, offsets: Array, ids: Array, blank: int, merge: bool, kept: Array, counts: Array
) -> None:
    at = row = offsets[seq]
    stop, size, previous = offsets[seq + 1], lanes(ids), spread(ids, blank)
    while row < stop:
        tokens = load(ids, row, stop - row)
        bits, later = differing(tokens, spread(ids, blank)), rotated(tokens, size - 1)
        if merge:
            bits &= differing(tokens, keep(previous, 1, later))
        at = append(tokens, bits, stop - row, kept, at)
        row, previous = row + size, later
    counts[seq] = at - offsets[seq]


@Kernel
def edit_distance(
    seq: int, a_offsets: Array, a: Array, b_offsets: Array, b: Array, costs: Array, out: Array
) -> None:
    """`costs`, scratch like b, holds the cost of turning a prefix of a into each prefix of b."""
    start, stop = b_offsets[seq], b_offsets[seq + 1]
    for at in range(start, stop):
        costs.flat[at] = at - start + 1
    cost = stop - start
    for done in range(a_offsets[seq + 1] - a_offsets[seq]):
        token, diagonal, cost = a.flat[a_offsets[seq] + done], done, done + 1
        for at in range(start, stop):
            above = costs.flat[at]
            cost = min(cost + 1, min(above + 1, diagonal + (token != b.flat[at])))
            costs.flat[at], diagonal = cost, above
    out[seq] = cost
