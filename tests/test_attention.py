"""Ragged attention, positions and running sums, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt
from tests.helpers import assert_trees_close, check_gradient, plans, ragged

LENGTHS = [3, 0, 17, 210, 1, 33, 4]
OTHERS = [5, 2, 0, 101, 40, 200, 1]


def in_torch(x):
    return torch.tensor(x.data, dtype=torch.float64, requires_grad=True)


def by_torch(function, *inputs):
    """The rows that a function of one sequence gives, and the gradients of their sine's sum."""
    rows = list(map(in_torch, inputs))
    parts = [data.split(x.lengths().tolist()) for data, x in zip(rows, inputs, strict=True)]
    out = torch.cat([function(*each) for each in zip(*parts, strict=True)])
    out.sin().sum().backward()
    return [out.detach().numpy(), *(each.grad.numpy() for each in rows)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("keys", "heads", "width", "v_width", "scale"),
    [(LENGTHS, 2, 16, 16, None), (OTHERS, 3, 5, 37, 0.7), (OTHERS, 1, 130, 1, None)],
)
def test_attention_matches_torch(rng, dtype, causal, keys, heads, width, v_width, scale):
    q, k = (ragged(rng, each, heads, width, dtype=dtype) for each in (LENGTHS, keys))
    v = ragged(rng, keys, heads, v_width, dtype=dtype)

    def alone(*qkv):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*(x.transpose(0, 1) for x in qkv), is_causal=causal, scale=scale).transpose(
            0, 1
        )

    out, pullback = lt.vjp(lambda *qkv: lt.sequence_attention(*qkv, causal, scale), q, k, v)
    found = out, *pullback(lt.LoDTensor(np.cos(out.data), out.lod))
    for own, expected in zip(found, by_torch(alone, q, k, v), strict=True):
        assert own.dtype == dtype
        assert_allclose(own.data, expected, atol=3e-5 if dtype == np.float32 else 1e-12)


def test_a_sequence_does_not_depend_on_its_batch_or_the_threads(rng, threads):
    x = ragged(rng, LENGTHS * 3, 2, 24, dtype=np.float32)
    x.data[0] = np.nan
    threads(3)
    together = lt.sequence_attention(x, x, x).to_sequences()
    threads(1)
    for rows, found in zip(x.to_sequences()[1:], together[1:], strict=True):
        alone = lt.LoDTensor.from_lengths(rows, [len(rows)])
        assert_array_equal(lt.sequence_attention(alone, alone, alone).data, found)
        assert np.isfinite(found).all()


def test_large_scores_do_not_overflow(rng):
    x = ragged(rng, [150], 1, 8, dtype=np.float32)
    best = (x.data[:, 0] @ x.data[:, 0].T).argmax(1)
    assert_allclose(lt.sequence_attention(x, x, x, scale=1e6).data, x.data[best])


@pytest.mark.parametrize("lengths", [[], [0, 0], [[2, 0, 1], [3, 0, 2]]])
def test_empty_and_nested_batches(rng, lengths):
    check_gradient(lt.sequence_attention, *(ragged(rng, lengths, 2, 3) for _ in "qkv"))


@pytest.mark.parametrize("options", [{}, {"kdim": 5, "vdim": 7}, {"bias": False}])
def test_the_layer_takes_the_weights_of_torchs(rng, options):
    theirs = torch.nn.MultiheadAttention(12, 3, dtype=torch.float64, **options)
    for each in theirs.parameters():
        torch.nn.init.normal_(each, std=0.3)
    ours = lt.nn.MultiheadAttention(12, 3, dtype=np.float64, **options)
    ours.load_state_dict(theirs.state_dict())
    widths = options.get("kdim", 12), options.get("vdim", 12)
    inputs = ragged(rng, [4, 9], 12), *(ragged(rng, [6, 2], width) for width in widths)
    out, pullback = lt.vjp(lambda layer: layer(*inputs), ours)
    (gradient,) = pullback(lt.LoDTensor(np.cos(out.data), out.lod))
    assert_allclose(out.data, by_torch(lambda *qkv: theirs(*qkv)[0], *inputs)[0], atol=1e-12)
    for name, each in theirs.named_parameters():
        assert_allclose(gradient.state_dict()[name], each.grad, atol=1e-12)


def test_an_encoder_is_one_native_call_and_exports(rng, tmp_path):
    layer, table = lt.nn.MultiheadAttention(8, 2, dtype=np.float64, rng=0), rng.normal(size=(9, 8))

    def encode(x):
        x = lt.sequence_cumsum(x) + lt.embedding(lt.sequence_positions(x), table)
        return layer(x, causal=True)

    x, other = ragged(rng, [3, 0, 5], 8), ragged(rng, [9, 1], 8)
    assert len(plans(encode, x)) == 1
    runs = lt.compile(lt.grad(lambda x: lt.sum(encode(x)))).explain(x).partition("Runs as:")[2]
    assert runs.count("native") == 1
    assert "GradientOp" not in runs
    lt.export(tmp_path / "encoder.lt", encode, x=x)
    assert_trees_close(lt.load_model(tmp_path / "encoder.lt").run({"x": other}), [encode(other)])


def test_bad_input_is_named(rng):
    x = ragged(rng, [2, 3], 2, 4)
    for inputs, message in [
        ((x.data, x, x), "q is dense"),
        ((x, x.reshape(8), x), r"k has shape .* \.reshape\(heads"),
        ((x, x.reshape(4, 2), x), "same levels and heads"),
        ((x, x, ragged(rng, [3, 2], 2, 4)), "k and v"),
        ((ragged(rng, [5], 2, 4), x, x), "q has 1 sequences and k has 2"),
    ]:
        for attend in (lt.sequence_attention, lt.compile(lt.sequence_attention)):
            with pytest.raises(ValueError, match=message):
                attend(*inputs)
    with pytest.raises(ValueError, match="multiple of 3 heads"):
        lt.nn.MultiheadAttention(8, 3)
    with pytest.raises(ValueError, match=r"query has shape .* must be ragged"):
        lt.nn.MultiheadAttention(8, 2)(np.zeros((2, 3, 8)))


@pytest.mark.parametrize("row_shape", [(), (2, 9)])
def test_positions_and_running_sums(rng, row_shape):
    x = ragged(rng, LENGTHS, *row_shape)
    assert lt.sequence_positions(x).data.tolist() == [t for n in LENGTHS for t in range(n)]
    for each in (x, x > 0):
        expected = [np.cumsum(rows, 0) for rows in each.to_sequences()]
        assert_array_equal(lt.sequence_cumsum(each).data, np.concatenate(expected))
    check_gradient(lt.sequence_cumsum, x)
    check_gradient(lambda x: lt.sequence_cumsum(x, reverse=True), x)
