"""Every op and its gradient on the GPU, with empty sequences, against the CPU."""

import functools
import importlib
import pkgutil
from unittest import mock

import numpy as np
import pytest

import lodtensor as lt
from lodtensor import jit
from lodtensor.jit.elementwise import ACTIVATIONS
from lodtensor.jit.kernel import Kernel
from lodtensor.ops.sequence.pool import KINDS
from tests.cuda.compare import assert_same_on_gpu
from tests.helpers import ragged

rng = np.random.default_rng(0)
LENGTHS = [3, 0, 6, 1, 2]


def floats(*row_shape, lengths=LENGTHS, dtype=np.float32):
    return ragged(rng, lengths, *row_shape, dtype=dtype)


def dense(*shape):
    return rng.normal(size=shape).astype(np.float32)


def ids(low, high, lengths=LENGTHS):
    return lt.LoDTensor.from_lengths(rng.integers(low, high, sum(lengths)), lengths)


def case(function, *arguments, **options):
    return functools.partial(assert_same_on_gpu, function, *arguments, **options)


def forward(function, *arguments, **options):
    return case(function, *arguments, gradients=False, **options)


def along_sequences(x):
    """The ops whose kernels treat rows of width 1, of a few lanes and of several turns apart."""
    row = x.row_shape
    return {
        **{f"pool {k}": case(lambda x, k=k: lt.sequence_pool(x, k, 7), x) for k in KINDS},
        "softmax": case(lt.sequence_softmax, x),
        "reverse": case(lt.sequence_reverse, x),
        "expand_as": case(lt.sequence_expand_as, dense(len(x), *row), x),
        "expand": case(lt.sequence_expand, x, floats(lengths=[2, 1, 0, 3, 1][: len(x)])),
        "concat": case(lambda a, b: lt.sequence_concat([a, b]), x, lt.sequence_reverse(x[::-1])),
        "pad": case(lambda x: lt.sequence_pad(x, -1.0), x),
        "enumerate": case(lambda x: lt.sequence_enumerate(x, 3, 2.0, -1), x),
        "row_conv": case(lt.row_conv, x, dense(3, *row)),
        "embedding": case(lambda i, t: lt.embedding(i, t, 1), ids(0, 4), dense(4, *row), waits=1),
    }


X, NESTED, TAGS = floats(5), floats(3, lengths=[[2, 0, 3], LENGTHS]), ids(0, 5)
COUNTS = np.array([2, 0, 4, 1, 0])
# `waits` counts one read for each check of ids and for each size that depends on values.
CASES = {
    **{f"{name}, width 5": each for name, each in along_sequences(X).items()},
    **{f"{name}, width 1": each for name, each in along_sequences(floats()).items()},
    # 257 is prime and above the size of a block, so that one lane takes whole rows.
    **{f"{n}, width 257": c for n, c in along_sequences(floats(257, lengths=[3, 0, 2])).items()},
    "pool, several turns": case(lambda x: lt.sequence_pool(x, "max"), floats(258, lengths=[3])),
    "pool, float64": case(lt.sequence_softmax, floats(2, dtype=np.float64), tolerance=1e-12),
    "pool, integers": forward(lambda x: [lt.sequence_pool(x, k, 9) for k in ("sum", "min")], TAGS),
    "pool, nested": case(lambda x: lt.sequence_pool(lt.sequence_pool(x, "sum"), "max"), NESTED),
    "pool, no rows": case(lambda x: lt.sequence_pool(x, "mean"), floats(5, lengths=[0, 0])),
    "pool, no sequences": case(lambda x: lt.sequence_pool(x, "max"), floats(5, lengths=[])),
    "pool, strided": case(lambda x: lt.sequence_pool(x[..., ::-2], "sum"), X),
    "concat, nested": case(lambda x: lt.sequence_concat([x, x]), NESTED),
    "expand, nested": case(lt.sequence_expand, NESTED, floats(lengths=[2, 1, 2])),
    "slice": case(lambda x: lt.sequence_slice(x, [1, 0, 2, 0, 2], COUNTS), X),
    "slice, counts on the GPU": case(lambda x, n: lt.sequence_slice(x, 0, n), X, COUNTS, waits=1),
    "reshape": case(lambda x: lt.sequence_reshape(x, 2), floats(4)),
    "unpad": case(lt.sequence_unpad, dense(5, 4, 3), COUNTS, waits=2),
    "mask": forward(lt.sequence_mask, COUNTS, waits=2),
    "lengths": case(lambda x: lt.sequence_pool(x, "sum") * lt.sequence_lengths(x), floats()),
    "positions": forward(lt.sequence_positions, X),
    "lod_reset": case(lambda x: lt.lod_reset(x, [[0, 5, 12]]), X),
    "strided_conv": case(lambda x, w: lt.sequence_conv(x, w, 0, 2, 2, 5), X, dense(3, 1, 10)),
    "dense_conv": case(
        lambda x, w: lt.conv(x, w, 2, 1, 1, 2), dense(2, 5, 4, 4), dense(3, 2, 2, 6)
    ),
    "conv": case(lt.sequence_conv, X, dense(3, 5, 2)),
    "scatter": case(lt.sequence_scatter, dense(5, 5, 2), TAGS, floats(2), waits=2),
    "embedding, ids on the host": case(lambda table: lt.embedding(TAGS, table), dense(5, 3)),
    "embedding, sparse": case(lambda t: lt.embedding(TAGS, t, 0, True), dense(5, 3), waits=1),
    "erase": forward(lambda x: lt.sequence_erase(x, [0, 3]), TAGS, waits=1),
    "ctc_align": forward(lt.ctc_align, TAGS, waits=1),
    "edit_distance": forward(lambda a, b: lt.edit_distance(a, b, True), TAGS, TAGS[::-1]),
    "crf_loss": case(lt.crf_loss, X, dense(7, 5), TAGS, waits=2),
    "crf_loss, huge scores": case(lt.crf_loss, X * 1e3, dense(7, 5) * 1e3, TAGS, waits=2),
    "crf_decode": forward(lt.crf_decode, X, dense(7, 5)),
    "ctc_loss": case(lt.ctc_loss, X, ids(1, 5, [1, 0, 3, 2, 1]), waits=4),
    **{name: case(getattr(lt, name), abs(X) + 0.1) for name in sorted(ACTIVATIONS)},
    "tanh, float64": case(lt.tanh, floats(2, dtype=np.float64), tolerance=1e-12),
    "tanh, several chunks": forward(lt.tanh, dense(4100)),
    "arithmetic": case(lambda x, b: (2 - x) * b / (abs(x) + 1) + abs(x) ** 1.5, X, dense(5)),
    "choices": case(lambda x: lt.where((x > 0) & ~(x > 1), lt.maximum(x, 0.5), lt.sign(x)), X),
    "casts": case(lambda x: lt.sqrt(x.astype(np.float64) ** 2) + lt.zeros_like(x), X),
    "reductions": case(lambda x: [lt.mean(x), lt.max(x, -1), lt.logsumexp(x, -1), lt.min(x)], X),
    "argmax": forward(lambda x: [lt.argmax(x), lt.argmin(x), lt.sum(x > 0)], X),
    "products": case(lambda x, w, b: lt.linear(x @ w, w, b), X, dense(5, 3), dense(5)),
    "products, batched": case(lt.matmul, dense(2, 1, 3, 4), dense(3, 4, 2)),
    "products, no rows": case(lt.matmul, floats(5, lengths=[0]), dense(5, 3)),
    "join": case(lambda x: lt.stack(lt.split(lt.concat([x, x * x]), 5), -1), X),
    "shapes": case(lambda x: lt.transpose(x.reshape(3, 4)), dense(2, 6)),
    "index": case(lambda x: [x[2], x[1:], x[[4, 0, 0]], x[..., 1:3], x[..., [4, -1, 0]]], X),
    "index, on the GPU": case(lambda x, at: [x[at], x[..., at]], X, COUNTS, waits=3),
    "einsum": case(lambda x, w: lt.einsum("btd,de,bte->bt", x, w, x), X, dense(5, 5)),
    "margins": case(lambda x: [lt.pad(x, (1, 2)), lt.pad(x, 2, "reflect"), lt.diag(x, 1)], X),
    "running": case(lambda x: [x.cumsum(-1), x.prod(-1), lt.sin(x) + lt.round(x)], X),
    "top_k": case(lambda x: lt.top_k(x, 2)[0], X, waits=1),
    "one_hot": forward(lambda ids: lt.one_hot(ids, 5), TAGS),
    "solve": case(lambda a, b: lt.linalg.solve(a, b), dense(2, 2, 2), dense(2)),
    "dense softmax": case(lambda x: [lt.softmax(x), lt.log_softmax(x)], X),
    "layer_norm": case(lt.layer_norm, X, dense(5), dense(5)),
    "cross_entropy": case(lt.cross_entropy, X, TAGS, waits=1),
    "squared_error": case(lt.squared_error, X, floats(5)),
}


@functools.cache
def kernels_of(name):
    """Run a case once, and say which kernels it launched."""
    from lodtensor.jit.cuda import items

    with mock.patch.object(items, "launch", wraps=items.launch) as launch:
        CASES[name]()
    return {call.args[0] for call in launch.call_args_list}


@pytest.mark.parametrize("name", CASES)
def test_op_matches_the_cpu(name):
    kernels_of(name)


def test_the_cases_reach_every_sequence_kernel():
    package = importlib.import_module(f"{jit.__name__}.sequence")
    names = [each.name for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    values = [value for name in names for value in vars(importlib.import_module(name)).values()]
    missing = {value for value in values if isinstance(value, Kernel)}
    assert len(missing) > 30
    for name in CASES:
        missing -= kernels_of(name) if missing else set()
    # Attention is refused on a GPU, and the other two work on offsets, which stay on the host.
    on_the_host = {"attend", "attend_gradient", "count_windows", "permutations"}
    assert {each.body.__name__ for each in missing} == on_the_host


def test_softmax_needs_no_new_kernel_for_a_new_width(simulated):
    from tests.cuda import assembly

    counts = []
    for width in (5, 2, 37, 300):
        assert_same_on_gpu(lambda x: [lt.softmax(x), lt.log_softmax(x)], dense(2, width))
        counts.append(len(assembly.checked))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("rate", [0.25, 1.0])
def test_dropout_is_drawn_on_the_gpu_and_follows_its_generator(rate):
    x = lt.LoDTensor(np.ones((40, 10), np.float32)).to("cuda")
    generator = np.random.default_rng(3)
    first, second, again = (
        lt.dropout(x, rate, each).to("cpu").data
        for each in (generator, generator, np.random.default_rng(3))
    )
    assert np.mean(first == 0) == pytest.approx(rate, abs=0.07)
    assert np.array_equal(first, again)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(rate**2, abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, tags: lt.embedding(tags - 1, x.rows()), r"ids holds -1 at position \d+, but"),
        (lambda x, tags: lt.cross_entropy(x, tags + 5), r"label \d is out of range for 5"),
        (lambda x, tags: lt.ctc_loss(x, tags * 0), "holds the blank, 0, at position 0"),
        (lambda x, tags: x[..., [5]], "out of bounds"),
        (lambda x, tags: x[tags.rows() + 5], "out of range for 5 sequences"),
    ],
)
def test_ids_out_of_range_raise(call, message):
    with pytest.raises((IndexError, ValueError), match=message):
        call(X.to("cuda"), TAGS.to("cuda"))
