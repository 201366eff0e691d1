"""What every native loop over sequences knows of them: where they lie, and whose turn is next."""

from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.machine import WORD, Words, reserve, words

# The first words of a job: the sequences, its memory, and the threads that it may use.
BATCH, STEPS, ROWS, OFFSETS, TIME_MAJOR, REVERSE = range(6)
SCRATCH, PART_BYTES, WORK, THREADS, BOARD, CANCELLED = range(6, 12)
LONGEST = 12  # which `begin` works out
WORDS = 13

# The scratch area starts with the count of claims. The sequences' order and the parts follow.
HEADER_BYTES = 128
BUCKETS = 256
WORK_PER_THREAD = 600_000  # in multiply-adds


@helper
def sort_longest_first(job: Words) -> None:
    """By counting, which is exact up to `BUCKETS` steps and close enough beyond."""
    offsets, order, batch = words(job[OFFSETS]), words(job[SCRATCH] + HEADER_BYTES), job[BATCH]
    longest = shift = 0
    for seq in range(batch):
        longest = max(longest, offsets[seq + 1] - offsets[seq])
    while longest >> shift >= BUCKETS:
        shift += 1
    starts, top, total = words(reserve(BUCKETS)), longest >> shift, 0
    for bucket in range(top + 1):
        starts[bucket] = 0
    for seq in range(batch):
        starts[top - (offsets[seq + 1] - offsets[seq] >> shift)] += 1
    for bucket in range(top + 1):
        starts[bucket], total = total, total + starts[bucket]
    for seq in range(batch):
        bucket = top - (offsets[seq + 1] - offsets[seq] >> shift)
        order[starts[bucket]] = seq
        starts[bucket] += 1
    job[LONGEST] = longest


@helper
def begin(job: Words) -> None:
    words(job[SCRATCH])[0], job[LONGEST] = 0, job[STEPS]
    if job[OFFSETS]:
        sort_longest_first(job)


@helper
def part_of(job: Words, part: int) -> int:
    """The address of one thread's memory."""
    return job[SCRATCH] + HEADER_BYTES + (job[BATCH] * WORD + 63 & -64) + part * job[PART_BYTES]


@helper
def row_step(job: Words) -> int:
    return (job[BATCH] if job[TIME_MAJOR] else 1) * (-1 if job[REVERSE] else 1)


@helper
def sequence_at(job: Words, turn: int) -> tuple[int, int, int]:
    """The number, the first row to run and the steps of the sequence whose turn it is."""
    seq, steps = turn, job[STEPS]
    start = seq if job[TIME_MAJOR] else seq * steps
    if job[OFFSETS]:
        seq = words(job[SCRATCH] + HEADER_BYTES)[turn]
        start = words(job[OFFSETS])[seq]
        steps = words(job[OFFSETS])[seq + 1] - start
    return seq, start - (steps - 1) * row_step(job) if job[REVERSE] else start, steps
