"""Between the rows of sequences end to end, and step by step as PyTorch packs them."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.kernel import Kernel

BAD_SIZES, BAD_ORDER = -1, -2


@Kernel
def permutations(_: int, sizes: Array, order: Array, offsets: Array, rows: Array) -> None:
    """`sizes` counts the sequences at each step, and `order` names them, longest first.

    `rows[0]` gets each row's place when packed, and `rows[1]` the inverse. `offsets` starts as
    zeros, and for bad input its first is set to what was bad.
    """
    total = 0
    for t in range(len(sizes)):
        if sizes[t] < 1 or sizes[t] > (sizes[t - 1] if t else rows.shape[1]):
            offsets[0] = BAD_SIZES
            return
        total += sizes[t]
    if total != rows.shape[1] or total == 0:
        offsets[0] = BAD_SIZES
        return
    length = len(sizes)
    if len(order) != sizes[0]:
        offsets[0] = BAD_ORDER
        return
    for rank in range(len(order)):
        seq = order[rank]
        if seq < 0 or seq >= len(order) or offsets[seq + 1]:
            offsets[0] = BAD_ORDER
            return
        while sizes[length - 1] <= rank:
            length -= 1
        offsets[seq + 1] = length
    for seq in range(len(order)):
        offsets[seq + 1] += offsets[seq]
    place = 0
    for t in range(len(sizes)):
        for rank in range(sizes[t]):
            row = offsets[order[rank]] + t
            rows[0, row], rows[1, place] = place, row
            place += 1
