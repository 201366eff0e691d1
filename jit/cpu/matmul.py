"""x @ weights on whole matrices, in blocks of rows and shares of the columns."""

from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import product, threads
from lodtensor.jit.cpu.machine import address_of, call, reserve
from lodtensor.jit.cpu.product import describe, fill_frame
from lodtensor.jit.kernel import Kernel

BLOCK = 96  # rows that pass over the weights together
WORK_PER_ELEMENT = 32  # multiply-adds that take as long as copying one element


@Kernel
def multiply_block(
    item: int, task: int, shares: int, x: Array, packed: Array, start: Array, out: Array
) -> None:
    """`start` has a row for each of x, one for all, or none."""
    first, share, size = item // shares * BLOCK, item % shares, x.itemsize
    job, views, depth, width = reserve(8), reserve(16), x.shape[1], out.shape[1]
    fill_frame(job, views, min(BLOCK, len(x) - first), shares, size)
    describe(views, product.X, address_of(x) + first * depth * size, depth * size, depth)
    describe(views, product.WEIGHTS, address_of(packed), 0, 0)
    describe(views, product.OUT, address_of(out) + first * width * size, width * size, width)
    stride = width * size if len(start) > 1 else 0
    address = address_of(start) + first * stride if len(start) else 0
    describe(views, product.START, address, stride, width)
    call(task, (job, share, share + 1))


def multiply(x: Array, packed: Array, start: Array | None, out: Array) -> None:
    """out = start + x @ weights, where start is one row or has a row for each of x."""
    start, work = out[:0] if start is None else start, len(x) * packed.size
    if work > threads.INTERRUPTIBLE_WORK and len(x) > 2 * BLOCK:
        half = -(-len(x) // (2 * BLOCK)) * BLOCK
        for rows in (slice(half), slice(half, None)):
            multiply(x[rows], packed, start[rows] if len(start) > 1 else start, out[rows])
        return
    blocks, count = -(-len(x) // BLOCK), threads.get_num_threads()
    # Too few blocks would not divide evenly, so then each thread takes some columns of each.
    shares = 1 if blocks >= 4 * count else max(1, min(count, len(packed) // 2))
    operands = product.product_address(x.dtype), shares, x, packed, start, out
    multiply_block(blocks * shares, *operands, work=work // WORK_PER_ELEMENT)
