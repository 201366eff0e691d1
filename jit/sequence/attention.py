"""Attention within sequences, a block of scores at a time, with a running softmax.

Queries lie along the lanes. So keys and values are read where they are, as the rows of the tile,
and the softmax never folds a vector. q, k and v are (rows, heads, width).
"""

from math import inf, log

from lodtensor.jit import arrays, math
from lodtensor.jit.arrays import Array
from lodtensor.jit.cache import helper
from lodtensor.jit.cpu import product
from lodtensor.jit.cpu.machine import address_of, call, fetch_add, reserve
from lodtensor.jit.cpu.packing import padded_width
from lodtensor.jit.cpu.product import describe, fill_frame
from lodtensor.jit.cpu.simd import (
    fold_add,
    keep,
    lanes,
    load,
    spread,
    store,
    store_all,
    transpose_square,
)
from lodtensor.jit.cpu.tile import PANEL_BYTES, PANEL_VECTORS
from lodtensor.jit.foreign import Number
from lodtensor.jit.kernel import Kernel
from lodtensor.jit.lanes import Lanes, formula
from lodtensor.jit.sizes import Dim, most

KEYS = 96  # in a block, which has one panel of queries

# The areas of a part's scratch. Most have a row for each column or key, and a lane for each query.
# Those named `_ROWS` have a row for each query, and are packed as weights.
Q, Q_ROWS, SCORES, SUMS, TOTALS, D_OUT, D_OUT_ROWS, D_SCORES = range(8)
FORWARD_AREAS, BACKWARD_AREAS = 5, 8


def scratch_for(v: Array, widths: tuple[Dim, Dim], parts: Dim, areas: int) -> Array:
    height = most(KEYS, padded_width(most(*widths), v.dtype))
    return arrays.aligned(v, (parts, areas, height, PANEL_BYTES // v.itemsize))


@formula
def weight(score: Lanes, peak: Lanes) -> Lanes:
    """exp(score - peak) for a score that is no higher. What would be subnormal is zero."""
    x = score - peak
    scale, rest = math.split_exp(x)
    return (x < (x.info.minexp + 1) * log(2)).select(0, scale.fma(rest, scale))


higher = formula(lambda a, b: (a > b).select(a, b))  # a NaN shows in its weight anyway


@helper
def multiply(
    task: int,
    out: tuple[int, int, int, bool],
    x: tuple[int, int, int, int, int],
    weights: Array,
) -> None:
    """out is (address, stride, width, whether to add); x (address, rows, stride, depth, step)."""
    job, views = reserve(8), reserve(16)
    describe(views, product.OUT, out[0], out[1], out[2])
    describe(views, product.START, out[0] * out[3], out[1] * out[3], out[2])
    describe(views, product.X, x[0], x[2], x[3])
    describe(views, product.WEIGHTS, address_of(weights), 0, 0)
    fill_frame(job, views, x[1], 1, x[4])
    call(task, (job, 0, 1))


@helper
def address(x: Array, row: int, head: int) -> int:
    start: int = address_of(x)
    return start + row * x.strides[0] + head * x.strides[1]


@helper
def score(
    task: int, x: Array, row: int, keys: int, head: int, by: Array, span: int, out: Array
) -> None:
    """out[key, query] = x[key] @ by[:, query]."""
    rows = address(x, row, head), keys, x.strides[0], x.shape[2], x.itemsize
    multiply(task, (address_of(out), PANEL_BYTES, span, False), rows, by)


@helper
def mix(
    task: int, x: Array, row: int, keys: int, head: int, by: Array, span: int, out: Array, add: bool
) -> None:
    """out[:, query] = by[:, query] @ x[keys]."""
    columns = address(x, row, head), x.shape[2], x.itemsize, keys, x.strides[0]
    multiply(task, (address_of(out), PANEL_BYTES, span, add), columns, by)


@helper
def hand_back(
    task: int, by: Array, queries: int, rows: Array, out: Array, row: int, keys: int, head: int
) -> None:
    """out[key] += by[key] @ rows."""
    shares = address_of(by), keys, PANEL_BYTES, queries, by.itemsize
    multiply(task, (address(out, row, head), out.strides[0], out.shape[2], True), shares, rows)


@helper
def to_lanes(
    x: Array, row: int, count: int, head: int, factor: float, rows: Array, out: Array
) -> None:
    """Some rows of one head times a factor, packed in `rows` and transposed in `out`."""
    size, width = lanes(x), x.shape[2]
    panel, span = PANEL_VECTORS * size, count + size - 1 & -size
    for query in range(count):
        first = ((row + query) * x.shape[1] + head) * width
        for col in range(0, width, size):
            value = load(x, first + col, width - col) * spread(x, factor)
            store_all(rows, (col // panel * count + query) * panel + col % panel, value)
    for col in range(0, width, size):
        at = col // panel * count * panel + col % panel
        for lane in range(0, span, size):
            transpose_square(rows, out, (at + lane * panel, panel, col * panel + lane, panel))


@helper
def from_lanes(sums: Array, rows: Array, out: Array, row: int, count: int, head: int) -> None:
    size, width = lanes(out), out.shape[2]
    panel, pitch = PANEL_VECTORS * size, width + size - 1 & -size
    for lane in range(0, count, size):
        for col in range(0, width, size):
            transpose_square(sums, rows, (col * panel + lane, panel, col, pitch))
        for query in range(min(size, count - lane)):
            first = ((row + lane + query) * out.shape[1] + head) * width
            for col in range(0, width, size):
                store(out, first + col, width - col, load(rows, query * pitch + col, size))


@helper
def clear(x: Array, start: int, stop: int, head: int) -> None:
    width = x.shape[2]
    for row in range(start, stop):
        for col in range(0, width, lanes(x)):
            store(x, (row * x.shape[1] + head) * width + col, width - col, spread(x, 0))


@helper
def wipe(area: Array) -> None:
    """Lanes past the last query are computed and never read. Stray bits would make that slow."""
    for at in range(0, area.size, lanes(area)):
        store_all(area, at, spread(area, 0))


@helper
def hide_future(scores: Array, keys: int, count: int, lead: int) -> None:
    """`lead` is the position of the first key less that of the first query."""
    size = lanes(scores)
    for key in range(max(1 - lead, 0), keys):
        for lane in range(0, min(count, key + lead), size):
            at, hidden = key * PANEL_VECTORS * size + lane, key + lead - lane
            flags = keep(spread(scores, 1), hidden, 0)
            store_all(scores, at, math.where(flags, -inf, load(scores, at, size)))


@helper
def run_softmax(own: Array, keys: int, count: int, width: int, is_first: bool) -> None:
    """Turn scores into weights, and scale the sums so far down to any new peak."""
    scores, sums, totals, size = own[SCORES], own[SUMS], own[TOTALS], lanes(own)
    panel = PANEL_VECTORS * size
    for lane in range(0, count, size):
        before = spread(own, -inf) if is_first else load(totals, lane, size)
        peak = other = before
        for key in range(0, keys, 2):
            peak = higher(load(scores, key * panel + lane, size), peak)
            other = higher(load(scores, min(key + 1, keys - 1) * panel + lane, size), other)
        peak, total = higher(peak, other), spread(own, 0)
        store_all(totals, lane, peak)
        peak = math.where(math.equal(peak, -inf), 0, peak)
        for at in range(lane, keys * panel, panel):
            share = weight(load(scores, at, size), peak)
            store_all(scores, at, share)
            total += share
        if not is_first:
            fade = weight(before, peak)
            total += load(totals, panel + lane, size) * fade
            for at in range(lane, width * panel, panel):
                store_all(sums, at, load(sums, at, size) * fade)
        store_all(totals, panel + lane, total)


@helper
def normalise(own: Array, count: int, width: int) -> None:
    """Divide the sums by their totals, and leave the logarithm of each in place of its peak."""
    sums, totals, size = own[SUMS], own[TOTALS], lanes(own)
    panel = PANEL_VECTORS * size
    for lane in range(0, count, size):
        total = load(totals, panel + lane, size)
        factor = math.where(total, spread(own, 1) / total, 0)
        for at in range(lane, width * panel, panel):
            store_all(sums, at, load(sums, at, size) * factor)
        store_all(totals, lane, math.where(total, load(totals, lane, size) + math.log(total), 0))


@Kernel
def attend(
    part: int,
    task: int,
    tickets: Array,
    q_offsets: Array,
    k_offsets: Array,
    q: Array,
    k: Array,
    v: Array,
    causal: int,
    scale: float,
    scratch: Array,
    out: Array,
    log_totals: Array,
) -> None:
    """Parts take turns at panels of queries, in the order of their tickets."""
    own, panel = scratch[part], scratch.shape[3]
    wipe(own[Q_ROWS])
    turn, ticket = -1, fetch_add(address_of(tickets), 1)
    for seq in range(len(q_offsets) - 1):
        start, stop, first_key = q_offsets[seq], q_offsets[seq + 1], k_offsets[seq]
        for head in range(q.shape[1]):
            for row in range(start, stop, panel):
                # One ticket serves all heads of a short sequence, which share lines of cache.
                turn += head == 0 or stop - start > panel
                if turn > ticket:
                    ticket = fetch_add(address_of(tickets), 1)
                if turn != ticket:
                    continue
                count, seen = min(panel, stop - row), k_offsets[seq + 1] - first_key
                seen = min(seen, row - start + count) if causal else seen
                span = count + lanes(q) - 1 & -lanes(q)
                to_lanes(q, row, count, head, scale, own[Q_ROWS], own[Q])
                for done in range(0, max(seen, 1), KEYS):
                    key, keys = first_key + done, min(KEYS, seen - done)
                    score(task, k, key, keys, head, own[Q], span, own[SCORES])
                    if causal:
                        hide_future(own[SCORES], keys, count, done - (row - start))
                    run_softmax(own, keys, count, v.shape[2], done == 0)
                    mix(task, v, key, keys, head, own[SCORES], span, own[SUMS], done > 0)
                normalise(own, count, v.shape[2])
                from_lanes(own[SUMS], own[SCORES], out, row, count, head)
                for query in range(count):
                    log_totals[row + query, head] = own[TOTALS, 0, query]


@helper
def dot(a: Array, b: Array, row: int, head: int) -> Number:
    width, total = a.shape[2], spread(a, 0)
    for col in range(0, width, lanes(a)):
        at = (row * a.shape[1] + head) * width + col
        total += load(a, at, width - col) * load(b, at, width - col)
    return fold_add(total)


@helper
def differentiate_softmax(own: Array, keys: int, count: int) -> None:
    """Scores become weights, and the gradient of the weights that of the scores."""
    scores, d_scores, totals, size = own[SCORES], own[D_SCORES], own[TOTALS], lanes(own)
    panel = PANEL_VECTORS * size
    for lane in range(0, count, size):
        log_total, mean = load(totals, lane, size), load(totals, panel + lane, size)
        for at in range(lane, keys * panel, panel):
            share = weight(load(scores, at, size), log_total)
            store_all(scores, at, share)
            store_all(d_scores, at, share * (load(d_scores, at, size) - mean))


@Kernel
def attend_gradient(
    part: int,
    task: int,
    tickets: Array,
    q_offsets: Array,
    k_offsets: Array,
    q: Array,
    k: Array,
    v: Array,
    causal: int,
    scale: float,
    scratch: Array,
    out: Array,
    log_totals: Array,
    d_out: Array,
    d_q: Array,
    d_k: Array,
    d_v: Array,
) -> None:
    """A ticket is for one head of one sequence. The weights are computed again."""
    own, panel, size = scratch[part], scratch.shape[3], lanes(q)
    heads, batch = q.shape[1], len(q_offsets) - 1
    together = heads if batch >= 8 * len(scratch) else 1
    for area in (Q_ROWS, D_OUT_ROWS, TOTALS):
        wipe(own[area])
    while True:
        seq, first_head = divmod(fetch_add(address_of(tickets), together), heads)
        if seq >= batch:
            return
        start, stop, first_key = q_offsets[seq], q_offsets[seq + 1], k_offsets[seq]
        for head in range(first_head, first_head + together):
            clear(d_k, first_key, k_offsets[seq + 1], head)
            clear(d_v, first_key, k_offsets[seq + 1], head)
            for row in range(start, stop, panel):
                count, seen = min(panel, stop - row), k_offsets[seq + 1] - first_key
                seen = min(seen, row - start + count) if causal else seen
                span = count + size - 1 & -size
                to_lanes(q, row, count, head, scale, own[Q_ROWS], own[Q])
                to_lanes(d_out, row, count, head, 1.0, own[D_OUT_ROWS], own[D_OUT])
                for query in range(count):
                    own[TOTALS, 0, query] = log_totals[row + query, head]
                    own[TOTALS, 1, query] = dot(out, d_out, row + query, head)
                for done in range(0, max(seen, 1), KEYS):
                    key, keys = first_key + done, min(KEYS, seen - done)
                    score(task, k, key, keys, head, own[Q], span, own[SCORES])
                    score(task, v, key, keys, head, own[D_OUT], span, own[D_SCORES])
                    if causal:
                        hide_future(own[SCORES], keys, count, done - (row - start))
                    differentiate_softmax(own, keys, count)
                    hand_back(task, own[SCORES], count, own[D_OUT_ROWS], d_v, key, keys, head)
                    hand_back(task, own[D_SCORES], count, own[Q_ROWS], d_k, key, keys, head)
                    mix(task, k, key, keys, head, own[D_SCORES], span, own[SUMS], done > 0)
                for lane in range(0, count, size):
                    for at in range(lane, q.shape[2] * panel, panel):
                        store_all(own[SUMS], at, load(own[SUMS], at, size) * spread(q, scale))
                from_lanes(own[SUMS], own[SCORES], d_q, row, count, head)
