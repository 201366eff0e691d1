"""`einsum` means what NumPy's does, on dense and ragged tensors and inside a step."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import lodtensor as lt

SIZES = {"i": 2, "j": 3, "k": 4, "h": 5, "v": 6, "d": 3, "e": 4}
CASES = """i,i i,j ij,jk ij,kj->ki ij,j i,ij hk,hkv->hv hkv,hk->hv hk,hv->hkv hik,hjk->hij ii ii->i
    iji->j ij-> ij->ji ij,jk,kh->ih i,ij,j ijk,jkh->hi ij,ij->i ,i ij,kh->hi hij,hj,hi->h
    ij,vhj->ivh""".split()  # noqa: SIM905


def operands(subscripts, rng, before=()):
    names = subscripts.partition("->")[0].split(",")
    return [rng.normal(size=(*before, *(SIZES[c] for c in name))) for name in names]


@pytest.mark.parametrize("subscripts", CASES)
def test_values_and_gradients_match_torch(subscripts):
    xs = operands(subscripts, np.random.default_rng(0))
    theirs = [torch.tensor(x, requires_grad=True) for x in xs]
    wanted = torch.einsum(subscripts, *theirs)
    wanted.square().sum().backward()
    assert_allclose(lt.einsum(subscripts, *xs), wanted.detach())
    gradients = lt.grad(lambda xs: (lt.einsum(subscripts, *xs) ** 2).sum())(xs)
    for ours, each in zip(gradients, theirs, strict=True):
        assert_allclose(ours, each.grad)


@pytest.mark.parametrize("subscripts", CASES)
@pytest.mark.parametrize("shared", [None, 0, 1])
def test_a_step_sees_one_row(subscripts, shared):
    xs = operands(subscripts, np.random.default_rng(0), before=(3,))
    weight = None if shared is None or len(xs) == 1 else xs[shared][0]

    def chosen(row, weight):
        return [weight if at == shared and weight is not None else x for at, x in enumerate(row)]

    step = lt.cell(lambda w, row, h: (lt.einsum(subscripts, *chosen(row, w)), h), fuse=False)
    y, _ = step(weight, [lt.LoDTensor.from_lengths(x, [2, 1]) for x in xs], init=0.0)
    rows = zip(*xs, strict=True)
    assert_allclose(y.data, [np.einsum(subscripts, *chosen(row, weight)) for row in rows])


@pytest.mark.parametrize(
    "subscripts",
    "btd,de->bte bthk,hkv->bthv btd,bte->bde btd,bte->de btd,bd->bt btd,btd->bt".split(),  # noqa: SIM905
)
def test_ragged_operands_in_one_native_trace(subscripts):
    rng, compiled = np.random.default_rng(0), lt.compile(lambda *xs: lt.einsum(subscripts, *xs))
    names = subscripts.partition("->")[0].split(",")
    for lengths in [3, 0, 4, 2, 1, 1, 1], [5, 2] * 4:
        sizes = SIZES | {"b": len(lengths), "t": max(lengths)}
        xs = [rng.normal(size=[sizes[c] for c in name]) for name in names]
        xs = [
            lt.LoDTensor.from_padded(x, lengths) if "t" in name else lt.parameter(x)
            for name, x in zip(names, xs, strict=True)
        ]
        wanted = np.einsum(subscripts, *(x.to_padded() if x.levels else x.data for x in xs))
        for y in compiled(*xs), lt.einsum(subscripts, *xs):
            assert_allclose(y.to_padded() if y.levels else y, wanted)
        assert "in Python" not in compiled.explain(*xs)


def test_a_step_attends_over_its_context():
    def step(p, x, h, source):
        weights = lt.softmax(lt.einsum("sd,d->s", source, x))
        return lt.einsum("s,sd->d", weights, source), h

    rng = np.random.default_rng(0)
    x, source = rng.normal(size=(2, 3)), rng.normal(size=(4, 3))
    batch, context = (lt.LoDTensor.from_sequences([each]) for each in (x, source))
    weights = np.exp(x @ source.T)
    y, _ = lt.cell(step)(None, batch, init=0.0, context=context)
    assert_allclose(y.data, weights / weights.sum(1, keepdims=True) @ source)


def test_ellipses_broadcast_and_integers_stay_exact():
    a, b = np.arange(6).reshape(2, 1, 1, 3) + 2**55, np.arange(24).reshape(4, 3, 2)
    wanted = np.einsum("...ij,...jk", a, b)
    assert_array_equal(lt.einsum("...ij,...jk", a, b), wanted, strict=True)
    assert_allclose(lt.einsum("...ij,...jk", a * 1.0, b), wanted)


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij,ij", "'i' has sizes 2 and 3"),
        ("i,jk", "operand 0 has shape"),
        ("ij", "is for 1 operands"),
        ("ij,jk->ix", "each letter of the result"),
        ("i j;jk", "must be letters"),
    ],
)
def test_bad_subscripts_name_the_line(subscripts, message):
    with pytest.raises(ValueError, match=f"test_einsum.py.*{message}"):
        lt.einsum(subscripts, np.ones((2, 3)), np.ones((3, 4)))


def test_ragged_operands_must_be_cut_alike():
    a, b = (lt.LoDTensor.from_lengths(np.ones((3, 2)), each) for each in ([1, 2], [2, 1]))
    with pytest.raises(ValueError, match="LoD"):
        lt.einsum("btd,btd->bt", a, b)
    with pytest.raises(ValueError, match="sequence_attention"):
        lt.einsum("bsd,btd->bst", a, a)
