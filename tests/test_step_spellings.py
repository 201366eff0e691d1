"""Whatever its spelling, a step fuses, and one that cannot says where."""

import warnings

import numpy as np
import pytest

import lodtensor as lt
from lodtensor.core import tree
from tests.helpers import assert_fused, assert_trees_close, ragged

HEADS, SIZE, LENGTHS = 3, 12, [3, 0, 4]


def assert_fused_and_right(step, p, x, state, context=None):
    def run(cell):
        def call(given):
            return cell(*given[:3], context=given[3])

        result, pullback = lt.vjp(call, (p, x, state, context))
        return result, pullback(tree.map_leaves(lt.tanh, result))

    assert_fused(lt.cell(step), p, x, state, context=context)
    assert_trees_close(run(lt.cell(step)), run(lt.cell(step, fuse=False)), 1e-9)


BLOCKS = {
    "einsum": lambda w, h: lt.einsum("hk,hkj->hj", h, w),
    "rows": lambda w, h: (h[:, None, :] @ w)[:, 0],
    "columns": lambda w, h: (w.swapaxes(1, 2) @ h[:, :, None])[..., 0],
    "sum": lambda w, h: (h[:, :, None] * w).sum(1),
    "one matrix": lambda w, h: h @ w[0],
    "from the left": lambda w, h: (w[0] @ h.T).T,
}


@pytest.mark.parametrize("name", BLOCKS)
def test_weights_for_each_head_become_products(name):
    def step(w, x, h):
        h = lt.tanh(x + BLOCKS[name](w, h))
        return h, h

    rng = np.random.default_rng(0)
    w, h = rng.normal(size=(HEADS, SIZE, SIZE)) / SIZE, rng.normal(size=(3, HEADS, SIZE))
    x = ragged(rng, LENGTHS, HEADS, SIZE)
    assert_fused_and_right(step, w, x, h)
    assert lt.cell(step).explain(w, x, h).count(f"product {SIZE}x{SIZE}") == 2 * HEADS


ATTENTIONS = {
    "sums": lambda q, s: (lt.softmax((s * q).sum(-1), 0)[:, :, None] * s).sum(0),
    "einsum": lambda q, s: lt.einsum("sh,shd->hd", lt.softmax(lt.einsum("shd,hd->sh", s, q), 0), s),
    "a list": lambda q, s: lt.stack(
        [lt.softmax(s[:, at] @ q[at]) @ s[:, at] for at in range(HEADS)]
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_with_heads_over_two_contexts(name):
    def step(w, x, h, sources):
        read = sum(ATTENTIONS[name](h, (each @ w).reshape(-1, HEADS, SIZE)) for each in sources)
        return read, lt.tanh(x + read)

    rng = np.random.default_rng(0)
    sources = ragged(rng, [2, 5, 0], 4), ragged(rng, [4, 1, 3], 4)
    w, h = rng.normal(size=(4, HEADS * SIZE)) / 4, rng.normal(size=(3, HEADS, SIZE))
    assert_fused_and_right(step, w, ragged(rng, LENGTHS, HEADS, SIZE), h, sources)


def test_traced_indices_into_weights_and_into_the_state():
    def step(moves, x, scores):
        best, worst = lt.argmax(scores), lt.argmin(x)
        return moves[best, worst] * scores[worst], moves[best] + x[[2, 0, 1]] - scores[-1 - best]

    rng = np.random.default_rng(0)
    moves, x, start = rng.normal(size=(3, 3)), ragged(rng, [4], 3), rng.normal(size=(1, 3))
    assert_fused_and_right(step, moves, x, start)
    scores = start[0]
    for row in x.data:
        scores = moves[scores.argmax()] + row[[2, 0, 1]] - scores[-1 - scores.argmax()]
    assert_trees_close(lt.cell(step)(moves, x, start)[1], scores[None])


class Sort(lt.Op):
    def infer(self, x):
        return x.spec

    def forward(self, x):
        return lt.LoDTensor(np.sort(x.data), x.lod)


def test_a_step_that_falls_back_warns_once_with_its_line():
    def step(p, x, h):
        h = Sort()(h + x)
        return h, h

    cell, rng = lt.cell(step), np.random.default_rng(0)
    with pytest.warns(lt.PerformanceWarning, match=r"line \d+: h = Sort\(\)\(h \+ x\).*fuse=False"):
        cell(None, ragged(rng, [2], 3), init=np.zeros(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cell(None, ragged(rng, [2], 4), init=np.zeros(4))
        lt.cell(step, fuse=False)(None, ragged(rng, [2], 4), init=np.zeros(4))
