"""Every sequence op against NumPy, PyTorch and Awkward, and against moving its bytes once.

Peers get their input in their own format, with any row indices worked out beforehand. Results
are checked before they are timed. A backward case times only that pass, on both sides.
"""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import awkward as ak
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose

import lodtensor as lt
from bench.inputs import ragged_lengths, sequences
from lodtensor.core.tape import Tape

pytestmark = pytest.mark.usefixtures("short_turns")

BATCHES = {
    "2048 ragged x 1": (ragged_lengths(2048), 1),
    "1024 ragged x 20": (ragged_lengths(1024), 20),
    "256 ragged x 512": (ragged_lengths(256), 512),
}
EXTREMES = {
    "a million of one row x 1": (np.ones(10**6, np.int64), 1),
    "one of a million rows x 1": (np.array([10**6]), 1),
}
NARROW = {"20,000 ragged x 5": (ragged_lengths(20000), 5)}
TINY = np.array([3, 1, 4, 2])
TAPS = 3


class Case(NamedTuple):
    """`ours(*inputs)`, PyTorch functions of the same inputs, and peers that only go forward."""

    ours: Any
    inputs: list
    in_torch: dict
    others: dict = {}  # noqa: RUF012
    reads: int | None = None  # bytes, where that is not all of the inputs


class Batch:
    """One batch in every contender's format."""

    def __init__(self, lengths, width):
        self.rng = np.random.default_rng(2)
        self.x, self.lengths, self.width = sequences(lengths, width), lengths, width
        self.data, self.offsets = self.x.data, self.x.lod[0].copy()
        self.starts, self.count = self.offsets[:-1], len(lengths)
        self.owners = np.repeat(np.arange(self.count), lengths)
        self.steps = np.arange(len(self.data)) - self.starts[self.owners]
        self.mask = np.arange(lengths.max()) < lengths[:, None]
        self.nested = ak.unflatten(self.data, lengths)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def ids(self, low, high):
        return lt.LoDTensor(self.rng.integers(low, high, len(self.data)), self.x.lod)


def taking(ours, x, rows, others=None, reads=None):
    """A case that peers do by picking rows."""
    indices = torch.from_numpy(rows)
    others = {"NumPy": lambda: x.data.take(rows, axis=0), **(others or {})}
    return Case(ours, [x], {"PyTorch": lambda t: t.index_select(0, indices)}, others, reads)


def pool(kind, b):
    ours = functools.partial(lt.sequence_pool, kind=kind)
    if kind == "last":
        return taking(ours, b.x, b.offsets[1:] - 1, reads=b.count * b.width * 4)
    offsets, rows = torch.from_numpy(b.offsets), torch.arange(len(b.data))
    in_torch = {
        "segment_reduce": lambda t: torch.segment_reduce(t, kind, offsets=offsets, unsafe=True),
        "embedding_bag": lambda t: F.embedding_bag(rows, t, offsets[:-1], mode=kind),
    }
    ufunc = np.maximum if kind == "max" else np.add
    divisors = b.lengths[:, None].astype(np.float32)

    def in_numpy():
        out = ufunc.reduceat(b.data, b.starts)
        return out / divisors if kind == "mean" else out

    others = {"NumPy": in_numpy}
    if b.width == 1:
        flat = b.nested[:, :, 0]
        others["Awkward"] = lambda: getattr(ak, kind)(flat, axis=1)
    return Case(ours, [b.x], in_torch, others)


def softmax(is_pooled, b):
    offsets, owners = torch.from_numpy(b.offsets), torch.from_numpy(b.owners)

    def in_torch(t):
        peaks = torch.segment_reduce(t.detach(), "max", offsets=offsets, unsafe=True)
        weights = (t - peaks.index_select(0, owners)).exp()
        totals = torch.segment_reduce(weights, "sum", offsets=offsets, unsafe=True)
        return peaks + totals.log() if is_pooled else weights / totals.index_select(0, owners)

    def in_numpy():
        peaks = np.maximum.reduceat(b.data, b.starts)
        weights = np.exp(b.data - peaks.repeat(b.lengths, axis=0))
        totals = np.add.reduceat(weights, b.starts)
        return peaks + np.log(totals) if is_pooled else weights / totals.repeat(b.lengths, axis=0)

    peers = {"PyTorch": in_torch}
    if b.mask.all():
        dense = torch.logsumexp if is_pooled else torch.softmax
        peers["PyTorch, dense"] = lambda t: dense(t.view(b.count, -1, b.width).squeeze(2), 1)
    ours = (lambda x: lt.sequence_pool(x, "logsumexp")) if is_pooled else lt.sequence_softmax
    return Case(ours, [b.x], peers, {"NumPy": in_numpy})


def expand_as(b):
    x = lt.LoDTensor(b.normal(b.count, b.width))
    others = {"NumPy repeat": lambda: x.data.repeat(b.lengths, axis=0)}
    return taking(lambda x: lt.sequence_expand_as(x, b.x), x, b.owners, others)


def expand(b):
    like = lt.LoDTensor.from_lengths(np.zeros(2 * b.count), np.full(b.count, 2))
    rows = np.argsort(np.tile(b.owners, 2), kind="stable") % len(b.data)
    return taking(lambda x: lt.sequence_expand(x, like), b.x, rows)


def reverse(b):
    rows = b.offsets[1:][b.owners] - 1 - b.steps
    return taking(lt.sequence_reverse, b.x, rows)


def slice_(b):
    start = b.lengths // 4
    length = b.lengths - start
    rows = np.flatnonzero(b.steps >= start[b.owners])
    return taking(
        lambda x: lt.sequence_slice(x, start, length), b.x, rows, None, len(rows) * b.width * 4
    )


def concat(b):
    rows = np.argsort(np.tile(b.owners, 2), kind="stable")
    indices, y = torch.from_numpy(rows), b.x * 2
    nested = ak.unflatten(y.data, b.lengths)
    others = {
        "NumPy": lambda: np.concatenate([b.data, y.data]).take(rows, axis=0),
        "Awkward": lambda: ak.concatenate([b.nested, nested], axis=1),
    }
    in_torch = {"PyTorch": lambda *ts: torch.cat(ts).index_select(0, indices)}
    return Case(lambda *xs: lt.sequence_concat(xs), [b.x, y], in_torch, others)


def pad(b):
    places = np.flatnonzero(b.mask)
    indices = torch.from_numpy(places)

    def in_numpy():
        out = np.zeros((b.mask.size, b.width), np.float32)
        out[places] = b.data
        return out

    in_torch = {"PyTorch": lambda t: t.new_zeros(b.mask.size, b.width).index_copy_(0, indices, t)}
    return Case(lt.sequence_pad, [b.x], in_torch, {"NumPy": in_numpy})


def unpad(b):
    padded, places = lt.sequence_pad(b.x), np.flatnonzero(b.mask)
    indices = torch.from_numpy(places)
    in_torch = {"PyTorch": lambda t: t.flatten(0, 1).index_select(0, indices)}
    others = {"NumPy": lambda: padded.data.reshape(-1, b.width).take(places, axis=0)}
    return Case(
        lambda p: lt.sequence_unpad(p, b.lengths), [padded], in_torch, others, b.data.nbytes
    )


def embedding(b):
    table, ids = lt.LoDTensor(b.normal(5000, b.width)), b.ids(0, 5000)
    return taking(lambda table: lt.embedding(ids, table), table, ids.data, None, b.data.nbytes)


def scatter(b):
    ids, x = b.ids(0, b.width), lt.LoDTensor(b.normal(b.count, b.width))
    updates = lt.LoDTensor(b.normal(len(b.data)), b.x.lod)
    places = torch.from_numpy(b.owners * b.width + ids.data)
    in_torch = {"PyTorch": lambda t, u: t.flatten().index_add(0, places, u)}
    return Case(lambda x, u: lt.sequence_scatter(x, ids, u), [x, updates], in_torch)


def spaced(b):
    """The rows with zeros between the sequences, so that one dense convolution serves all."""
    places = torch.from_numpy(np.arange(len(b.data)) + (b.owners + 1) * (TAPS - 1))
    height = len(b.data) + (b.count + 1) * (TAPS - 1)
    return places, lambda t: t.new_zeros(height, b.width).index_copy_(0, places, t)


def conv(b):
    weight = lt.LoDTensor(b.normal(TAPS, b.width, min(b.width, 64)) / b.width)
    places, spread = spaced(b)
    windows = (places[:, None] + torch.arange(TAPS)).flatten()
    in_torch = {
        "conv1d": lambda t, w: F.conv1d(spread(t).T, w.permute(2, 1, 0)).T.index_select(0, places),
        "matmul": lambda t, w: (
            spread(t).index_select(0, windows).view(len(t), -1) @ w.flatten(0, 1)
        ),
    }
    return Case(lambda x, w: lt.sequence_conv(x, w, start=0), [b.x, weight], in_torch)


def row_conv(b):
    places, spread = spaced(b)

    def in_torch(t, w):
        rows = spread(t)
        total = rows[: 1 - TAPS] * w[0]
        for k in range(1, TAPS):
            total = total.addcmul(rows[k : k + len(total)], w[k])
        return total.index_select(0, places)

    return Case(lt.row_conv, [b.x, lt.LoDTensor(b.normal(TAPS, b.width))], {"PyTorch": in_torch})


def crf_scores(b):
    """A function that pads emissions, time first; the mask for that; and transitions."""
    places = torch.from_numpy(b.steps * b.count + b.owners)

    def padded(t):
        return (
            t.new_zeros(b.mask.size, b.width).index_copy_(0, places, t).view(-1, b.count, b.width)
        )

    return padded, torch.from_numpy(b.mask.T.copy()), lt.LoDTensor(b.normal(b.width + 2, b.width))


def crf_loss(b):
    (padded, mask, transitions), labels = crf_scores(b), b.ids(0, b.width)
    tags, owners = torch.from_numpy(labels.data), torch.from_numpy(b.owners)
    sources = torch.from_numpy(np.where(b.steps, np.roll(labels.data, 1) + 2, 0))
    last = tags[b.offsets[1:] - 1]

    def in_torch(t, moves):
        first, *steps = padded(t).unbind()
        scores, factors = moves[0] + first, moves[2:].exp()
        for step, live in zip(steps, mask[1:, :, None], strict=True):
            peak = scores.detach().amax(1, keepdim=True)
            scores = torch.where(
                live, ((scores - peak).exp() @ factors).log() + peak + step, scores
            )
        path = t.gather(1, tags[:, None])[:, 0] + moves[sources, tags]
        return (scores + moves[1]).logsumexp(1) - moves[1, last].index_add(0, owners, path)

    return Case(lambda x, t: lt.crf_loss(x, t, labels), [b.x, transitions], {"PyTorch": in_torch})


def crf_decode(b):
    (_, _, transitions), order = crf_scores(b), np.argsort(-b.lengths)
    moves, starts, live = transitions.data, b.starts[order], b.mask.sum(axis=0)

    def in_numpy():
        scores, pointers = moves[0] + b.data[starts], []
        for t, count in enumerate(live[1:], 1):
            ways = scores[:count, None, :] + moves[2:].T
            pointers.append(ways.argmax(2))
            best = np.take_along_axis(ways, pointers[-1][..., None], 2)[..., 0]
            scores[:count] = best + b.data[starts[:count] + t]
        tags, out = (scores + moves[1]).argmax(1), np.empty(len(b.data), np.int64)
        for t, count in reversed(list(enumerate(live))):
            out[starts[:count] + t] = tags[:count]
            if t:
                tags[:count] = pointers[t - 1][np.arange(count), tags[:count]]
        return out

    return Case(lambda: lt.crf_decode(b.x, transitions), [], {}, {"NumPy": in_numpy})


def ctc_loss(b):
    sizes = b.lengths // 3
    labels = lt.LoDTensor.from_lengths(b.rng.integers(1, b.width, sizes.sum()), sizes)
    places = torch.from_numpy(b.steps * b.count + b.owners)
    rest = [torch.from_numpy(each) for each in (labels.data, b.lengths, sizes)]

    def in_torch(t):
        padded = t.new_zeros(b.mask.size, b.width).index_copy_(0, places, t.log_softmax(1))
        return F.ctc_loss(padded.view(-1, b.count, b.width), *rest, reduction="none")

    return Case(lambda x: lt.ctc_loss(x, labels), [b.x], {"PyTorch": in_torch})


def filtering(ours, b, ids, is_kept):
    def in_numpy():
        kept = is_kept(ids.data)
        np.add.reduceat(kept, b.starts, dtype=np.int64).cumsum()  # the offsets
        return ids.data.compress(kept)

    return Case(ours, [ids], {}, {"NumPy": in_numpy})


def erase(b):
    ours = functools.partial(lt.sequence_erase, tokens=np.array([2, 5]))
    return filtering(ours, b, b.ids(0, 10), lambda ids: (ids != 2) & (ids != 5))


def ctc_align(b):
    is_first = b.steps == 0
    return filtering(
        lt.ctc_align, b, b.ids(0, 4), lambda ids: (ids != 0) & (is_first | (ids != np.roll(ids, 1)))
    )


def enumerate_(b):
    ids = b.ids(0, 100)
    rows = np.arange(len(b.data))[:, None] + np.arange(TAPS)
    rows[rows >= b.offsets[1:][b.owners, None]] = len(b.data)
    others = {"NumPy": lambda: np.append(ids.data, 0).take(rows)}
    return Case(lambda ids: lt.sequence_enumerate(ids, TAPS), [ids], {}, others)


def mask(b):
    others = {"NumPy": lambda: np.arange(b.lengths.max()) < b.lengths[:, None]}
    return Case(lt.sequence_mask, [lt.LoDTensor(b.lengths)], {}, others)


def edit_distance(b):
    pair = b.ids(0, 5), b.ids(0, 5)
    order, live = np.argsort(-b.lengths), b.mask.sum(axis=0)
    left, right = (each.to_padded()[order].astype(np.int32) for each in pair)
    steps = np.arange(right.shape[1] + 1, dtype=np.int32)

    def in_numpy():
        costs, out = np.tile(steps, (b.count, 1)), np.empty(b.count, np.int64)
        for t, count in enumerate(live):
            rows = costs[:count]
            swaps = rows[:, :-1] + (left[:count, t, None] != right[:count])
            rows += 1
            np.minimum(rows[:, 1:], swaps, out=rows[:, 1:])
            rows[:] = np.minimum.accumulate(rows - steps, axis=1) + steps
        out[order] = costs[np.arange(b.count), b.lengths[order]]
        return out

    return Case(lambda: lt.edit_distance(*pair), [], {}, {"NumPy": in_numpy})


STREAMING = {
    **{kind: functools.partial(pool, kind) for kind in ("sum", "max")},
    "softmax": functools.partial(softmax, False),
    "expand_as": expand_as,
    "reverse": reverse,
    "concat": concat,
}
ON_ROWS = {
    **STREAMING,
    **{kind: functools.partial(pool, kind) for kind in ("mean", "last")},
    "logsumexp": functools.partial(softmax, True),
    "slice": slice_,
    **{f.__name__: f for f in (expand, pad, unpad, embedding, scatter, conv, row_conv)},
}
ON_IDS = {
    "enumerate": enumerate_,
    **{f.__name__: f for f in (mask, erase, ctc_align, edit_distance)},
}
ON_SCORES = {f.__name__: f for f in (crf_loss, crf_decode, ctc_loss)}
COMPUTE_BOUND = [*ON_SCORES, "conv", "edit_distance"]
OPS = ON_ROWS | ON_IDS | ON_SCORES
SHAPES = NARROW | {
    **BATCHES,
    **EXTREMES,
    **{f"64 ragged x {k}": (ragged_lengths(64), k) for k in (5, 57)},
}
CASES = [
    *[(op, shape) for op in ON_ROWS for shape in BATCHES],
    *[(op, shape) for op in STREAMING for shape in EXTREMES],
    *[(op, shape) for op in ("sum", "concat") for shape in NARROW],
    *[(op, "2048 ragged x 1") for op in ON_IDS],
    *[(op, shape) for op in ON_SCORES for shape in ("64 ragged x 5", "64 ragged x 57")],
]


@functools.cache
def batch_of(shape):
    return Batch(*SHAPES[shape])


def as_numpy(result):
    flat = ak.flatten(result, axis=None) if isinstance(result, ak.Array) else result
    return np.ravel(flat.data if isinstance(flat, lt.LoDTensor) else np.asarray(flat))


def mover(read, written):
    """A copy with as much traffic as reading and writing these bytes once."""
    source = np.ones((read + written) // 2, np.uint8)
    return source.copy


def backward_pass(case, batch):
    """The backward half of `lt.grad`. A pullback of `lt.vjp` would first copy its argument."""
    with Tape() as tape:
        inputs = [tape.watch(x) for x in case.inputs]
        out = case.ours(*inputs)
    value = tape.unwrap(out)
    d_out = lt.LoDTensor(batch.normal(*value.data.shape), value.lod)
    return functools.partial(tape.pull_back, [out], [d_out], inputs), d_out


def report(race, direction, op, shape, threads, ours, peers, moved):
    copy = None if op in COMPUTE_BOUND else mover(*moved)
    group = f"Sequence ops, {direction} (2x, or 1.25 copies), {threads} thread(s)"
    race(group, f"{op}, {shape}", ours, peers, copy=copy)


@pytest.mark.parametrize(("op", "shape"), CASES)
def test_forward(op, shape, threads, race):
    case = OPS[op](batch_of(shape))
    tensors = [torch.from_numpy(x.data) for x in case.inputs]
    peers = {name: functools.partial(f, *tensors) for name, f in case.in_torch.items()}
    peers |= case.others
    ours = functools.partial(case.ours, *case.inputs)
    for peer in peers.values():
        assert_allclose(as_numpy(ours()), as_numpy(peer()), rtol=2e-3, atol=2e-3)
    read = case.reads or sum(x.data.nbytes for x in case.inputs)
    moved = read, ours().data.nbytes
    report(race, "forward", op, shape, threads, ours, peers, moved)


@pytest.mark.parametrize(("op", "shape"), [c for c in CASES if c[0] not in [*ON_IDS, "crf_decode"]])
def test_backward(op, shape, threads, race):
    batch = batch_of(shape)
    case = OPS[op](batch)
    (ours, d_out), peers = backward_pass(case, batch), {}
    for name, function in case.in_torch.items():
        tensors = [torch.from_numpy(x.data).requires_grad_() for x in case.inputs]
        result = function(*tensors)
        weights = torch.from_numpy(d_out.data).view(result.shape)
        peers[name] = functools.partial(
            torch.autograd.grad, result, tensors, weights, retain_graph=True
        )
        for own, theirs in zip(ours(), peers[name](), strict=True):
            assert_allclose(as_numpy(own), as_numpy(theirs), rtol=2e-3, atol=2e-2)
    written = sum(x.data.nbytes for x in case.inputs)
    moved = written if op == "pad" else d_out.data.nbytes, written  # padding is never read
    report(race, "backward", op, shape, threads, ours, peers, moved)


@pytest.mark.parametrize("op", OPS)
def test_tiny_batch(op, race):
    case = OPS[op](Batch(TINY, 4))
    ours = functools.partial(case.ours, *case.inputs)
    race(
        "A sequence op on a tiny batch (8 us)",
        op,
        ours,
        {"the target": SimpleNamespace(turn=lambda: [8e-6])},
    )
