"""Generation, running sums and the losses' options on the GPU."""

import numpy as np
import pytest

import lodtensor as lt
from tests.cuda.compare import assert_same_on_gpu
from tests.helpers import ragged


def step(p, last, h):
    h = lt.tanh(lt.embedding(last, p["table"]) + h)
    return h @ p["out"], h


decoder, unfused = lt.cell(step), lt.cell(step, fuse=False)


def test_a_search_reads_each_steps_scores(rng):
    def search(p, h):
        options = {"start": 0, "end": 1, "max_length": 3}
        ids = decoder.generate(p, init=h[0], **options)
        return (
            ids,
            unfused.generate(p, h, **options),
            decoder.beam_search(p, h, beam_size=2, **options),
        )

    p = {"table": rng.normal(size=(5, 4)), "out": rng.normal(size=(4, 5))}
    assert_same_on_gpu(search, p, rng.normal(size=(2, 4)), gradients=False, waits=27)


def test_running_sums_and_positions(rng):
    x = ragged(rng, [3, 0, 2], 2)
    assert_same_on_gpu(lambda x: lt.sequence_cumsum(x) * lt.sequence_positions(x)[..., None], x)


def test_the_options_of_the_losses(rng):
    def loss(x, labels, weight):
        options = {"ignore_index": -1, "weight": weight, "label_smoothing": 0.1}
        return lt.cross_entropy(x, labels, **options) + lt.binary_cross_entropy(x, x > 0)

    assert_same_on_gpu(loss, ragged(rng, [2, 1], 3), np.array([2, -1, 0]), rng.random(3), waits=1)


def test_attention_says_that_it_needs_the_cpu(rng):
    x = ragged(rng, [2], 1, 2).to("cuda")
    with pytest.raises(NotImplementedError, match="only on the CPU"):
        lt.sequence_attention(x, x, x)
