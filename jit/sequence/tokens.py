"""Filtering and comparing sequences of ids.

A filter packs what it keeps at the start of the sequence's own place in `kept`, and counts it.
"""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.kernel import Kernel

FEW = 4  # up to this many tokens, comparing with each beats a binary search


@helper
def contains(ordered: Array, token: int) -> bool:
    low, size = 0, len(ordered)
    if size <= FEW:
        found = False
        for at in range(FEW):
            if at < size:
                found |= ordered.flat[at] == token
        return found
    while size > 1:
        half = size >> 1
        low += half * (ordered.flat[low + half] <= token)
        size -= half
    is_found: bool = ordered.flat[low] == token
    return is_found


@Kernel
def erase(seq: int, offsets: Array, ids: Array, ordered: Array, kept: Array, counts: Array) -> None:
    at = offsets[seq]
    for row in range(offsets[seq], offsets[seq + 1]):
        kept.flat[at] = token = ids.flat[row]
        at += not contains(ordered, token)
    counts[seq] = at - offsets[seq]


@Kernel
def collapse(
    seq: int, offsets: Array, ids: Array, blank: int, merge: bool, kept: Array, counts: Array
) -> None:
    at, previous = offsets[seq], blank
    for row in range(offsets[seq], offsets[seq + 1]):
        kept.flat[at] = token = ids.flat[row]
        at += (token != blank) & (token != previous)
        previous = token if merge else blank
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
