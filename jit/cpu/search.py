"""Generating ids: greedily, by sampling, or with a beam. Like the time loop, it knows no cell.

A thread has a few beams, and fills a free one with the next source. A beam has a row for each of
its hypotheses. The step runs through a table of those rows, in which a hypothesis names its
source's context and its parent's state, so neither is copied. The step's output is a score for each
id, which is at most 0. An `item` is a row within a beam times the vocabulary, plus an id.
"""

from math import inf, nan

from lodtensor.jit import math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import time_loop, walks
from lodtensor.jit.cpu.frame import ENTRY_BYTES, IS_FIRST
from lodtensor.jit.cpu.machine import (
    Words,
    address_of,
    fetch_add,
    float_mode,
    flush_to_zero,
    observe,
    set_float_mode,
    words,
)
from lodtensor.jit.cpu.simd import fold_add, keep, lanes, load, spread, store
from lodtensor.jit.kernel import Kernel

# The counts of a beam: its source, the steps taken, and its running and finished hypotheses.
SOURCE, STEPS, LIVE, DONE = range(4)
COUNT_WORDS = 8  # a line of cache
# The rows of a beam's `totals`, and the columns of `endings`.
RUNNING, FINISHED = range(2)
LENGTH, ITEM, IS_SOUND = range(3)


@helper
def make_room(keys: Array, count: int, key: float) -> int:
    """Put a key among `count` falling ones, behind its equals, and return its place.

    If they are full, the caller has seen that it beats the last, which it replaces.
    """
    at = min(count, len(keys) - 1)
    while at and keys[at - 1] < key:
        keys[at] = keys[at - 1]
        at -= 1
    keys[at] = key
    return at


@helper
def gather_best(
    scores: Array, base: float, first: int, keys: Array, items: Array, count: int
) -> int:
    """Merge one hypothesis's continuations into the best so far, and return their number."""
    bar = keys[count - 1] if count == len(keys) else -inf
    for token in range(len(scores)):
        if base + scores[token] > bar:
            at, count = make_room(keys, count, base + scores[token]), min(count + 1, len(keys))
            for later in range(count - 1, at, -1):
                items[later] = items[later - 1]
            items[at] = first + token
            bar = keys[count - 1] if count == len(keys) else -inf
    return count


@helper
def sample(scores: Array, temperature: float, draw: float, keys: Array, items: Array) -> int:
    """Make one drawn id the only candidate. `keys` has room for the ids that take part."""
    if len(keys) < len(scores):
        count = gather_best(scores, 0.0, 0, keys, items, 0)
    else:
        count = len(scores)
        for token in range(count):
            keys[token], items[token] = scores[token], token
    totals = spread(keys, 0)
    for at in range(0, count, lanes(keys)):
        weights = keep(math.exp(load(keys, at, count - at) / temperature), count - at, 0)
        store(keys, at, count - at, weights)
        totals += weights
    left, chosen = draw * fold_add(totals), -1
    for at in range(count):
        if keys[at] > 0:
            left, chosen = left - keys[at], items[at]
            if left < 0:
                break
    keys[0], items[0] = 0.0, chosen
    return int(chosen >= 0)


@helper
def finish(count: Array, keys: Array, endings: Array, key: float, ending: tuple[int, ...]) -> None:
    if count[DONE] < len(keys) or key > keys[-1]:
        at, count[DONE] = make_room(keys, count[DONE], key), min(count[DONE] + 1, len(keys))
        for field in range(3):
            for later in range(count[DONE] - 1, at, -1):
                endings[later, field] = endings[later - 1, field]
            endings[at, field] = ending[field]


@helper
def advance(
    count: Array,
    totals: Array,
    endings: Array,
    trail: Array,
    candidates: tuple[Array, Array],
    vocabulary: int,
    end: int,
    penalty: float,
) -> None:
    """Let the best candidates run on. One that ends counts only if it is within the beam."""
    (keys, items), t, (limit, size) = candidates, count[STEPS], trail.shape
    divisor, best_divisor = (t + 1.0) ** penalty, max((t + 2.0) ** penalty, limit**penalty)
    live = 0
    for rank in range(len(keys)):
        has_ended = items[rank] % vocabulary == end
        if has_ended or t + 1 == limit:
            if rank < size:
                ending = t + 1 - has_ended, items[rank], 1
                finish(count, totals[FINISHED], endings, keys[rank] / divisor, ending)
        elif live < size:
            totals[RUNNING, live], trail[t, live] = keys[rank], items[rank]
            live += 1
    # Scores only fall, so a hypothesis that cannot reach the finished ones is dropped.
    while live and count[DONE] == size:
        if totals[RUNNING, live - 1] / best_divisor > totals[FINISHED, -1]:
            break
        live -= 1
    count[STEPS], count[LIVE] = t + 1, live


@helper
def trace_back(ending: Array, trail: Array, vocabulary: int, end: int, out: Array) -> None:
    length, item = ending[LENGTH], ending[ITEM]
    if length and (item % vocabulary == end or not ending[IS_SOUND]):
        item = trail[length - 1, item // vocabulary]
    for t in range(length - 1, -1, -1):
        out[t] = item % vocabulary
        item = trail[t - 1, item // vocabulary] if t else 0


@helper
def fill_entry(job: Words, entry: Words, row: int, parent: int, source: int, t: int) -> None:
    """The scratch has a slot and a window for each row. A slot starts with two states."""
    size, state = (
        job[time_loop.SLOT_BYTES] + job[time_loop.WINDOW_BYTES],
        job[time_loop.STATE_BYTES],
    )
    slot = job[walks.SCRATCH] + row * size
    entry[0], entry[time_loop.AT_SLOT] = 0, slot + 2 * state
    entry[time_loop.AT_PREVIOUS] = job[walks.SCRATCH] + parent * size + t % 2 * state
    entry[time_loop.AT_NEXT] = slot + (1 - t % 2) * state
    entry[time_loop.AT_WINDOW] = slot + job[time_loop.SLOT_BYTES]
    entry[time_loop.AT_ROW], entry[time_loop.AT_SEQUENCE], entry[IS_FIRST] = row, source, t == 0


@Kernel
def search(
    part: int,
    job_at: int,
    end: int,
    is_beam: int,
    knob: Array,
    starts: Array,
    draws: Array,
    tickets: Array,
    counts: Array,
    totals: Array,
    endings: Array,
    trails: Array,
    keys: Array,
    items: Array,
    table: Array,
    parents: Array,
    tokens: Array,
    scores: Array,
    ids: Array,
    lengths: Array,
    likelihoods: Array,
) -> None:
    """Run the step of a job on `tokens`, which gives `scores`, until all sources are done.

    With no job it returns where it would run the step, and the next call goes on from there.
    `knob` is the penalty of a beam, or the temperature if there are `draws`.
    """
    job, parts, (beams, limit, size), vocabulary = (
        words(job_at),
        len(keys),
        trails.shape,
        scores.shape[1],
    )
    own = range(beams * part // parts, beams * (part + 1) // parts)
    entries, penalty = address_of(table[own.start * size :]), knob[0] if is_beam else 0.0
    mode, turn, remain = float_mode(), 0, True
    if job_at:
        job[time_loop.HELPERS] = job[walks.THREADS] if parts == 1 and job[walks.BOARD] else 1
    set_float_mode(mode | flush_to_zero())
    while True:
        rows = 0
        for beam in own:
            count, first = counts[beam], beam * size
            source, t, found = count[SOURCE], count[STEPS], 0
            for slot in range(count[LIVE]):
                row = scores[first + slot]
                if draws.shape[1] and knob[0] > 0:
                    found = sample(row, knob[0], draws[source, t], keys[part], items[part])
                else:
                    base = totals[beam, RUNNING, slot]
                    found = gather_best(
                        row, base, slot * vocabulary, keys[part], items[part], found
                    )
                if row[0] != row[0] or not (found or is_beam):
                    ending = t, slot * vocabulary, 0
                    finish(count, totals[beam, FINISHED], endings[beam], -inf, ending)
            if count[LIVE]:
                best = keys[part, :found], items[part, :found]
                advance(
                    count, totals[beam], endings[beam], trails[beam], best, vocabulary, end, penalty
                )
                for at in range(0 if count[LIVE] else count[DONE]):
                    ending, key = endings[beam, at], totals[beam, FINISHED, at]
                    trace_back(ending, trails[beam], vocabulary, end, ids[source, at])
                    terms = min(ending[LENGTH] + 1.0, limit)
                    lengths[source, at] = ending[LENGTH] + 1
                    likelihoods[source, at] = key * terms**penalty if ending[IS_SOUND] else nan
            while remain and not count[LIVE]:
                source = fetch_add(address_of(tickets), 1)
                remain = source < len(starts)
                if remain:
                    count[SOURCE], count[STEPS], count[LIVE], count[DONE] = source, 0, limit > 0, 0
                    totals[beam, RUNNING, 0] = likelihoods[source, 0] = 0.0
                    lengths[source, 0] = limit == 0
            t = count[STEPS]
            for slot in range(count[LIVE]):
                parent, token = 0, starts[source]
                if t:
                    parent, token = divmod(trails[beam, t - 1, slot], vocabulary)
                parents[first + slot], tokens[first + slot] = first + parent, token
                if job_at:
                    entry = words(entries + rows * ENTRY_BYTES)
                    fill_entry(job, entry, first + slot, first + parent, source, t)
                    rows += 1
        if rows == 0 or observe(job[walks.CANCELLED]):
            break
        time_loop.link_carries(job, entries, rows, IS_FIRST)
        time_loop.execute(job, time_loop.AHEAD, entries, rows, turn & 1)
        time_loop.execute(job, time_loop.STEP, entries, rows, turn & 1)
        turn += 1
    set_float_mode(mode)


@Kernel
def close_up(
    _: int, lengths: Array, limit: int, ids: Array, scores: Array, outer: Array, inner: Array
) -> None:
    """Move the hypotheses together. `lengths` counts the start too, so it is 0 where none is."""
    outer[0] = inner[0] = count = 0
    for source in range(len(lengths)):
        for at in range(lengths.shape[1]):
            if lengths[source, at]:
                own = source * lengths.shape[1] + at
                for t in range(lengths[source, at] - 1):
                    ids[inner[count] + t] = ids[own * limit + t]
                scores[count], inner[count + 1] = (
                    scores[own],
                    inner[count] + lengths[source, at] - 1,
                )
                count += 1
        outer[source + 1] = count
