"""Whole programs, written by a seeded generator.

A move takes a library (lodtensor or `NUMPY`), two earlier values and a number that picks its
options. The generator keeps the moves that run on inputs whose axes all differ in size. On other
sizes a program may raise, and must then do so when compiled too.
"""

import types
from typing import NamedTuple

import numpy as np
from numpy.testing import assert_allclose

import lodtensor as lt
from tests.helpers import data_of, lod_of, ragged

WIDTH, WORDS = 6, 11
DTYPES = [np.float64, np.float32, np.int64, np.int32, np.uint8, np.int8, bool]
BOUNDS = [None, None, None, 0, 1, 2, -1, -2, 4, 100, -100]
LAYERS = [
    lt.nn.LSTM(WIDTH, 3, bidirectional=True, dtype=np.float64, rng=0),
    lt.nn.GRU(WIDTH, WIDTH, dtype=np.float64, rng=0),
]
NUMPY = types.SimpleNamespace(
    **vars(np)
    | {"concat": np.concatenate, "transpose": np.transpose, "relu": lambda x: x * (x > 0)}
)


def pick(options, k):
    return options[k % len(options)]


def axis_of(x, k):
    """One that is not ragged, counted from the end."""
    levels = getattr(x, "levels", 0)
    return -1 - k % (x.ndim - levels - bool(levels))


def along(x, k, entry):
    return x[(..., entry, *[slice(None)] * (-1 - axis_of(x, k)))]


def some_axes(x, k):
    return tuple({axis_of(x, k // 7**at) for at in range(1 + k // 1000 % 3)})


def shuffled(m, x, k):
    return m.transpose(x, np.random.default_rng(k).permutation(x.ndim).tolist())


def swapped(m, x):
    return m.transpose(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def merged(x, k):
    at = k % (x.ndim - 1)
    return x.reshape(*x.shape[:at], x.shape[at] * x.shape[at + 1], *x.shape[at + 2 :])


def sliced(x, k):
    step = pick([1, 1, 1, 2, 3, -1, -2], k // 7)
    return along(x, k, slice(pick(BOUNDS, k // 50), pick(BOUNDS, k // 600), step))


def halves(x, k):
    half = x.shape[axis_of(x, k)] // 2
    return along(x, k, slice(half, None)), along(x, k, slice(half))


def size_of(x, k):
    return x.shape[axis_of(x, k)]


def floats(x):
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def reduction(name):
    return lambda m, a, b, k: getattr(m, name)(a, some_axes(a, k), keepdims=k // 5 % 2 == 0)


def recurrence(a, k):
    y, state = pick(LAYERS, k)(floats(a))
    return y if k // 2 % 3 else state[0]


# These mean the same in NumPy.
COMMON = {
    "add": lambda m, a, b, k: a + b,
    "subtract": lambda m, a, b, k: a - b,
    "multiply": lambda m, a, b, k: a * b,
    "divide": lambda m, a, b, k: a / (floats(b) * b + 1),
    "maximum": lambda m, a, b, k: m.maximum(a, b),
    "where": lambda m, a, b, k: m.where(a > 0.123, b, a * 0.5),
    "compare": lambda m, a, b, k: (a > 0.123) | ~(b < 0.3),
    "scale": lambda m, a, b, k: floats(a) * pick([2, -0.5, 1.0], k) + pick([0, 1, 0.25], k // 3),
    "tanh": lambda m, a, b, k: m.tanh(floats(a)),
    "relu": lambda m, a, b, k: m.relu(floats(a) - 0.123),
    "abs": lambda m, a, b, k: m.abs(-a),
    "cast": lambda m, a, b, k: (m.abs(a) + 0.123).astype(pick(DTYPES, k)),
    "copy": lambda m, a, b, k: a * 1,
    "zeros": lambda m, a, b, k: m.zeros_like(a),
    "new axis": lambda m, a, b, k: along(a, k, None),
    "last axis": lambda m, a, b, k: a[..., None],
    "flatten": lambda m, a, b, k: a.reshape(-1),
    "merge": lambda m, a, b, k: merged(a, k),
    "unmerge": lambda m, a, b, k: a.reshape(*a.shape[:-1], pick([2, 3], k), -1),
    "reshape like": lambda m, a, b, k: a.reshape(b.shape),
    "transpose": lambda m, a, b, k: shuffled(m, a, k),
    "slice": lambda m, a, b, k: sliced(a, k),
    "slice twice": lambda m, a, b, k: sliced(sliced(a, k), k // 3),
    "index": lambda m, a, b, k: along(a, k, pick([0, -1, 1], k // 5)),
    "shift": lambda m, a, b, k: along(a, k, slice(1, None)) * along(a, k, slice(-1)),
    "from the end": lambda m, a, b, k: a - along(a, k, pick([slice(1), slice(-1, None)], k // 5)),
    "roll": lambda m, a, b, k: m.concat(halves(a, k), axis_of(a, k)),
    "concat": lambda m, a, b, k: m.concat([a, b, a][: 2 + k // 5 % 2], axis_of(a, k)),
    "stack": lambda m, a, b, k: m.stack([a, b], axis_of(a, k)),
    "split": lambda m, a, b, k: m.split(a, 2 + k // 5 % 2, axis_of(a, k))[k // 10 % 2],
    "take": lambda m, a, b, k: along(a, k, [0, -1, 0, 1]),
    **{name: reduction(name) for name in ("sum", "mean", "max", "min")},
    "total": lambda m, a, b, k: m.sum(a),
    "centre": lambda m, a, b, k: a - m.mean(a, axis_of(a, k), keepdims=True),
    "argmax": lambda m, a, b, k: pick([m.argmax, m.argmin], k // 5)(a, axis_of(a, k)),
    "product": lambda m, a, b, k: floats(a) @ floats(b),
    "product onto": lambda m, a, b, k: floats(a) @ floats(b) + m.tanh(floats(a)),
    "gram": lambda m, a, b, k: floats(a) @ swapped(m, floats(b)),
    "outer": lambda m, a, b, k: swapped(m, floats(a)) @ floats(b),
    "size": lambda m, a, b, k: floats(a) / (size_of(b, k) + 1) + size_of(a, k) % 3,
}
OWN = {
    "softmax": lambda m, a, b, k: lt.softmax(a, axis_of(a, k)),
    "logsumexp": lambda m, a, b, k: lt.logsumexp(a, some_axes(a, k)),
    "layer norm": lambda m, a, b, k: lt.layer_norm(a, eps=0.1),
    "gelu": lambda m, a, b, k: lt.gelu(a),
    "linear": lambda m, a, b, k: lt.linear(a, b, b[:, 0]),
    "embedding": lambda m, a, b, k: lt.embedding(a, b),
    "gather": lambda m, a, b, k: along(b, k, a),
    "recurrence": lambda m, a, b, k: recurrence(a, k),
}
SEQUENCE = {
    "pool": lambda m, a, b, k: lt.sequence_pool(a, pick(["sum", "mean", "max", "last"], k)),
    "expand": lambda m, a, b, k: lt.sequence_expand_as(b, a),
    "reverse": lambda m, a, b, k: lt.sequence_reverse(a),
    "weigh": lambda m, a, b, k: lt.sequence_softmax(a),
    "pad": lambda m, a, b, k: lt.sequence_pad(a),
    "unpad": lambda m, a, b, k: lt.sequence_unpad(lt.sequence_pad(a) * 2, lt.sequence_lengths(a)),
    "lengths": lambda m, a, b, k: lt.sequence_lengths(a),
    "mask": lambda m, a, b, k: lt.sequence_mask(lt.sequence_lengths(a)),
    "windows": lambda m, a, b, k: lt.sequence_enumerate(a, 2),
    "join": lambda m, a, b, k: lt.sequence_concat([a, b]),
    "rows": lambda m, a, b, k: a.rows(),
    "rows again": lambda m, a, b, k: lt.lod_reset(a.rows()[::-1], a),
    "choose": lambda m, a, b, k: a[::-1],
    "look ahead": lambda m, a, b, k: lt.row_conv(a, b),
}
MOVES = COMMON | OWN | SEQUENCE
# These give the most work to the passes that decide where values lie.
LAYOUT = [
    *("add", "tanh", "merge", "unmerge", "transpose", "slice", "index", "shift", "roll", "concat"),
    *("concat", "stack", "split", "take", "sum", "centre", "softmax", "product", "product onto"),
    *("gram", "linear", "recurrence"),
]
# These compute with sizes, which a trace refuses for those that follow from a LoD.
SIZED = {"merge", "reshape like", "roll", "size", "split"}
MIXING = {"choose", "rows again"}


def inputs_for(batch, steps, is_strided=False):
    """Arguments for any program. The first three are parameters."""
    rng, lengths = (
        np.random.default_rng(batch + steps),
        (np.arange(batch) * 3 + steps) % (steps + 1),
    )

    def normal(*shape, dtype=np.float64):
        if is_strided:
            return rng.normal(size=(*shape[::-1], 2)).astype(dtype)[::-1, ..., 0].T
        return rng.normal(size=shape).astype(dtype)

    return [
        *(lt.parameter(normal(*s) / 2) for s in [(WIDTH, WIDTH), (WIDTH,), (WORDS, WIDTH)]),
        normal(batch, steps, WIDTH),
        normal(batch, steps, WIDTH, dtype=np.float32),
        normal(batch, WIDTH),
        normal(batch, steps),
        rng.integers(WORDS, size=(batch, steps)),
        rng.integers(-3, 3, steps).astype(np.int32),
        lt.LoDTensor.from_lengths(normal(int(lengths.sum()), WIDTH), lengths),
        lt.LoDTensor.from_lengths(rng.integers(WORDS, size=lengths.sum()), lengths),
        ragged(rng, lengths[::-1] // 2, WIDTH),
    ]


class Program(NamedTuple):
    """Each move names its operands by their positions among the inputs and the results so far."""

    moves: list[tuple[str, int, int, int]]
    outputs: list[int]
    fixes_sizes: bool = False

    def run(self, *inputs):
        values = [x if isinstance(x, lt.LoDTensor) else lt.LoDTensor(x) for x in inputs]
        for x in values if self.fixes_sizes else ():
            [int(size) for size in x.shape if not x.levels]
        for name, a, b, k in self.moves:
            values.append(MOVES[name](lt, values[a], values[b], k))
        return [values[at] for at in self.outputs]

    def loss(self, *inputs):
        terms = [*self.run(*inputs), inputs[1]]
        return sum(lt.sum(lt.tanh(floats(y) * 0.1 + 0.3)) for y in terms)

    def gradients(self, *inputs):
        wanted = tuple(at for at, x in enumerate(inputs) if x.dtype.kind == "f")
        loss, gradients = lt.value_and_grad(self.loss, wanted)(*inputs)
        return [loss, *gradients]


def generated(seed, length=10, by_sequence=False):
    """A program. On the way, each move that NumPy has too is held to NumPy's result.

    With `by_sequence`, every value has an entry for each sequence, which depends on no other.
    """
    rng, moves = np.random.default_rng(seed), []
    values = [x if isinstance(x, lt.LoDTensor) else lt.LoDTensor(x) for x in inputs_for(5, 7)]
    first, names = len(values), pick([list(COMMON | OWN), list(MOVES), LAYOUT], seed)

    uneven = {at for at, x in enumerate(values) if x.levels}

    def operand(others=(0, 1, 2)):
        recent = len(values) - int(rng.geometric(0.5))
        pool = [*others, *sorted(uneven)] if by_sequence else range(len(values))
        return recent if recent >= first and rng.random() < 0.8 else int(rng.choice(pool))

    while len(moves) < length:
        name = names[rng.integers(len(names))]
        for _ in range(8):
            move = name, operand(()), operand(), int(rng.integers(10**5))
            is_uneven = not uneven.isdisjoint(move[1:3])
            if is_uneven and name in SIZED:
                continue
            y = _tried(name, values[move[1]], values[move[2]], move[3])
            if y is not None and not (by_sequence and (name in MIXING or not y.levels)):
                uneven.update([len(values)] * is_uneven)
                values.append(y)
                moves.append(move)
                break
    read = {a for _, a, _, _ in moves}
    unread = [at for at in range(first, len(values)) if at not in read]
    return Program(moves, [*unread, operand(())], fixes_sizes=seed % 5 == 4)


def _tried(name, a, b, k):
    if name in SEQUENCE and not a.levels:
        return None
    try:
        y = MOVES[name](lt, a, b, k)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        return None
    if name in COMMON and not (a.levels or b.levels):
        assert_allclose(y.data * 1.0, MOVES[name](NUMPY, a.data, b.data, k) * 1.0, 1e-4, 1e-4)
    return y if 0 < y.data.size <= 4000 and y.ndim <= 5 else None


def outcome(function, inputs):
    """The results, or None if the program does not fit these sizes."""
    try:
        return function(*inputs)
    except (ValueError, IndexError):
        return None


def assert_same(found, expected):
    assert (found is None) == (expected is None)
    for x, y in zip(found or (), expected or (), strict=True):
        x, y = x.to("cpu"), y.to("cpu")
        assert (x.dtype, x.data.shape, lod_of(x)) == (y.dtype, y.data.shape, lod_of(y))
        scale = np.abs(data_of(y) * 1.0).max(initial=1)
        assert_allclose(data_of(x), data_of(y), rtol=0, atol=2e-4 * np.nan_to_num(scale, nan=1))
