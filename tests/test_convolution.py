"""Convolutions against PyTorch's: values and gradients, dense, ragged and inside a step."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt

torch = pytest.importorskip("torch")
F = torch.nn.functional


def torch_conv(x, w, **settings):
    weight = w.permute(-1, -2, *range(w.ndim - 2))
    return getattr(F, f"conv{w.ndim - 2}d")(x.movedim(-1, 1), weight, **settings).movedim(1, -1)


def torch_conv_transpose(x, w, groups=1, **settings):
    by_group = w.unflatten(-1, (groups, -1)).permute(-2, -3, -1, *range(w.ndim - 2))
    function = getattr(F, f"conv_transpose{w.ndim - 2}d")
    y = function(x.movedim(-1, 1), by_group.flatten(0, 1), groups=groups, **settings)
    return y.movedim(1, -1)


def assert_like_torch(ours, theirs, x, w, rng):
    """`theirs` takes the rows of a ragged x."""
    leaves = [torch.tensor(each, requires_grad=True) for each in (lt.LoDTensor(x).data, w)]
    expected = theirs(*leaves)
    factor = rng.normal(size=expected.shape)
    (expected * torch.tensor(factor)).sum().backward()
    assert ours(x, w).data.shape == expected.shape
    assert_allclose(ours(x, w).data, expected.detach(), atol=1e-11)
    gradient = lt.grad(lambda x, w: lt.sum(ours(x, w).rows() * factor), argnums=(0, 1))
    for function in (gradient, lt.compile(gradient)):
        for found, leaf in zip(function(x, w), leaves, strict=True):
            assert_allclose(lt.LoDTensor(found).data, leaf.grad, atol=1e-11)


DENSE = [
    ((2, 9, 5), (3, 5, 7), {}),
    ((3, 40, 1), (16, 1, 70), {"stride": 8}),
    ((2, 11, 6), (4, 3, 10), {"stride": 3, "padding": 5, "dilation": 2, "groups": 2}),
    ((2, 8, 4), (3, 1, 8), {"padding": 1, "groups": 4, "stride": 2}),
    ((2, 7, 9, 3), (3, 2, 3, 19), {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3)}),
    ((1, 6, 8, 5), (3, 3, 1, 5), {"padding": 1, "groups": 5, "dilation": (2, 1)}),
    ((2, 5, 4, 6), (1, 1, 2, 3), {"groups": 3, "stride": 2}),
    ((2, 3, 4, 5, 2), (2, 2, 3, 2, 3), {"stride": (1, 2, 2)}),
]


@pytest.mark.parametrize(("shape", "kernel", "settings"), DENSE)
def test_conv_matches_torch(shape, kernel, settings, rng):
    x, w = rng.normal(size=shape), rng.normal(size=kernel)
    functions = (lambda x, w, f=f: f(x, w, **settings) for f in (lt.conv, torch_conv))
    assert_like_torch(*functions, x, w, rng)


@pytest.mark.parametrize(("shape", "kernel", "settings"), DENSE[2:])
def test_conv_transpose_matches_torch(shape, kernel, settings, rng):
    x, w = rng.normal(size=shape), rng.normal(size=kernel)
    settings = settings | {"output_padding": int(settings.get("stride") in (2, 3))}
    pair = lt.conv_transpose, torch_conv_transpose
    assert_like_torch(*(lambda x, w, f=f: f(x, w, **settings) for f in pair), x, w, rng)


@pytest.mark.parametrize("lengths", [[5, 0, 1, 12, 0], [0, 0]])
@pytest.mark.parametrize(
    ("size", "start", "stride", "dilation", "groups"),
    [(3, None, 1, 1, 1), (4, -3, 1, 1, 6), (3, None, 2, 2, 2), (2, 1, 3, 1, 6), (1, 0, 1, 1, 1)],
)
def test_sequence_conv_matches_torch(lengths, size, start, stride, dilation, groups, rng):
    x = lt.LoDTensor.from_lengths(rng.normal(size=(sum(lengths), 6)), lengths)
    w, first = rng.normal(size=(size, 6 // groups, 12)), -dilation if start is None else start
    settings = {"stride": stride, "dilation": dilation, "groups": groups}

    def each_alone(rows, w):
        padded = (F.pad(seq, (0, 0, 9, 19))[None, 9 + first :] for seq in rows.split(lengths))
        pairs = zip(padded, lengths, strict=True)
        return torch.cat([torch_conv(x, w, **settings)[0, : -(-n // stride)] for x, n in pairs])

    assert_like_torch(lambda x, w: lt.sequence_conv(x, w, start, **settings), each_alone, x, w, rng)
    counts = [-(-n // stride) for n in lengths]
    assert lt.sequence_conv(x, w, start, **settings).lengths().tolist() == counts


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("causal", [False, True])
def test_conv1d_takes_torchs_weights(causal, rng):
    padding = 0 if causal else "same"
    theirs = torch.nn.Conv1d(4, 6, 4, padding=padding, dilation=3, groups=2, dtype=torch.float64)
    layer = lt.nn.Conv1d(4, 6, 4, dilation=3, groups=2, causal=causal, dtype=np.float64)
    layer.load_state_dict(theirs.state_dict())
    x = rng.normal(size=(3, 11, 4))
    expected = theirs(F.pad(torch.tensor(x).mT, (9 * causal, 0))).mT.detach()
    assert_allclose(layer(x).data, expected, atol=1e-12)
    pads, weight = (9, 0) if causal else (4, 5), layer.weight.data.T
    assert_allclose((lt.conv(x, weight, 1, pads, 3, 2) + layer.bias).data, expected, atol=1e-12)
    assert_allclose(layer(lt.LoDTensor.from_sequences(list(x))).data, expected.flatten(0, 1))


def test_a_result_has_the_same_bits_in_any_batch(rng):
    sequences = [rng.normal(size=(n, 24)).astype(np.float32) for n in (700, 1, 7, 300)]
    for groups in (1, 24):
        layer = lt.nn.Conv1d(24, 72, 5, groups=groups, rng=0)
        together = layer(lt.LoDTensor.from_sequences(sequences))
        for at, each in enumerate(sequences):
            assert_array_equal(together[at].data, layer(lt.LoDTensor.from_sequences([each])).data)
            assert_array_equal(together[at].data, layer(each).data)


def test_one_native_trace_serves_all_sizes_with_the_bias_in_the_product(rng):
    w, b, traces = lt.parameter(rng.normal(size=(3, 3, 2, 5))), lt.parameter(np.arange(5.0)), []

    @lt.compile
    def model(x):
        traces.append(1)
        return lt.conv(x, w, stride=2, padding=1) + b

    for shape in itertools.product((2, 0), (5, 8), (3, 4), (2,)):
        x = rng.normal(size=shape)
        expected = torch_conv(torch.tensor(x), torch.tensor(w.data), stride=2, padding=1)
        assert_allclose(model(x).data, expected.numpy() + b.data, atol=1e-12)
    assert len(traces) == 1
    assert "fuse_bias x1\nRuns as: native [stage x" in model.explain(x)
    assert "Python" not in model.explain(x)


def test_a_convolutional_step_is_fused_and_trains(rng):
    def step(p, x, h, conv=lt.conv, tanh=lt.tanh):
        h = tanh(conv(x, p[0], padding=1, stride=2) + conv(h, p[1], padding=1, groups=4))
        h = conv(h, p[2], padding=1)
        return h, h

    shapes = (3, 3, 2, 4), (3, 3, 1, 4), (3, 3, 4, 4)
    p, lengths = [rng.normal(size=shape) / 4 for shape in shapes], [3, 0, 2]
    x = lt.LoDTensor.from_lengths(rng.normal(size=(5, 6, 5, 2)), lengths)
    cell, h0 = lt.cell(step), np.zeros((3, 3, 3, 4))
    loss, gradients = lt.value_and_grad(lambda p: lt.sum(cell(p, x, h0)[0] ** 2))(p)
    leaves, total = [torch.tensor(each, requires_grad=True) for each in p], 0
    for sequence in torch.tensor(x.data).split(lengths):
        h = torch.zeros(1, 3, 3, 4, dtype=torch.float64)
        for frame in sequence:
            h, _ = step(leaves, frame[None], h, torch_conv, torch.tanh)
            total = total + (h**2).sum()
    total.backward()
    assert_allclose(float(loss), total.item())
    for found, leaf in zip(gradients, leaves, strict=True):
        assert_allclose(found, leaf.grad, atol=1e-11)
    assert "gradient fused" in cell.explain(p, x, h0)


def test_convolutions_are_exported(tmp_path, rng):
    layer, w = lt.nn.Conv1d(3, 4, 3, stride=2, rng=0), lt.parameter(np.ones((3, 1, 2), np.float32))

    def model(x):
        return lt.conv_transpose(layer(x).reshape(4, 1), w, stride=2, padding=1)

    x = lt.LoDTensor.from_lengths(rng.normal(size=(9, 3)).astype(np.float32), [4, 5])
    lt.export(tmp_path / "model.safetensors", model, x=x)
    (found,) = lt.load_model(tmp_path / "model.safetensors").run({"x": x[1:]})
    assert_allclose(found.data, model(x[1:]).data, atol=1e-6)


X, W = np.ones((2, 5, 4)), np.ones((3, 4, 6))
RAGGED = lt.LoDTensor.from_sequences(list(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lt.conv(X.transpose(0, 2, 1), W), "channels last"),
        (lambda: lt.conv(RAGGED, W), "use sequence_conv"),
        (lambda: lt.conv(X, W[0]), r"must be \(\*kernel, D / groups, F\)"),
        (lambda: lt.conv(X, W, stride=0), "stride is .* at least 1"),
        (lambda: lt.conv(X, W, stride=(1, 1)), "have 1 entries"),
        (lambda: lt.conv(X, W, stride=1.5), "must be an integer"),
        (lambda: lt.conv(X, W, padding=-1), "must not be negative"),
        (lambda: lt.conv(X, W, 2, "same"), "with a stride of 1"),
        (lambda: lt.conv(X, W, dilation=4), r"spans \(9,\), but x has only \(5,\)"),
        (lambda: lt.conv(X, W[:, :1], groups=4), "multiples of groups=4"),
        (lambda: lt.conv_transpose(X, W[:, :3]), r"x has shape \(2, 5, 4\) and weight \(3, 3, 6\)"),
        (lambda: lt.sequence_conv(X, W), "must hold sequences"),
        (lambda: lt.sequence_conv(RAGGED, W, groups=0), "groups is 0"),
        (lambda: lt.nn.Conv1d(4, 6, 3, groups=4), "out_channels is 6"),
        (lambda: lt.nn.Conv1d(4, 6, 5, padding=1), "take 4 zeros in all"),
        (lambda: lt.nn.Conv1d(5, 6, 3)(X), "channels come last"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
