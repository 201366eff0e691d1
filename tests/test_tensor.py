"""LoDTensor, its LoD and its indexing, against nested lists."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import lodtensor as lt
from tests.helpers import assert_trees_close, check_gradient, lod_of, ragged

documents = st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=3), max_size=5)


def as_lists(x):
    return [as_lists(each) for each in x] if x.levels else x.data.tolist()


def test_offsets_lengths_and_shape():
    x = lt.LoDTensor(np.zeros((6, 4)), lod=[[0, 2, 3], [0, 1, 3, 6]])
    assert (x.shape, len(x), x.row_shape) == ((2, None, None, 4), 2, (4,))
    assert [x.lengths(0).tolist(), x.lengths().tolist()] == [[2, 1], [1, 2, 3]]
    assert [level.tolist() for level in x.absolute_lod()] == [[0, 3, 6], [0, 1, 3, 6]]
    assert lod_of(lt.LoDTensor.from_absolute(x.data, x.absolute_lod())) == lod_of(x)
    assert lod_of(lt.LoDTensor.from_lengths(x.data, [[2, 1], [1, 2, 3]])) == lod_of(x)
    assert "shape=(2, None, None, 4), dtype=float64, lengths=[[2, 1], [1, 2, 3]]" in repr(x)


@given(documents, st.data())
def test_indexing_follows_nested_lists(nested, data):
    x = lt.LoDTensor.from_sequences(nested, levels=2, dtype=int)
    assert as_lists(x) == nested
    assert [[s.tolist() for s in d] for d in x.to_sequences()] == nested
    window = data.draw(st.slices(len(nested)))
    assert as_lists(x[window]) == nested[window]
    order = data.draw(st.lists(st.integers(-len(nested), len(nested) - 1))) if nested else []
    assert as_lists(x[order]) == [nested[at] for at in order]
    mask = np.arange(len(nested)) % 2 == 0
    assert as_lists(x[mask]) == nested[::2]


def test_indexing_within_rows(rng):
    x = ragged(rng, [2, 3], 4, 2)
    assert_array_equal(x[..., 1].data, x.data[..., 1])
    assert_array_equal(x[:, :, 1:3, None].data, x.data[:, 1:3, None])
    assert_array_equal(x[1, -1, 2], x.data[4, 2])
    assert_array_equal(x[1:, :, [3, 0]].data, x.data[2:, [3, 0]])
    for key in (np.s_[:, 0], np.s_[2], np.s_[[0, -3]], np.s_[..., 2], np.s_[[True]]):
        with pytest.raises(IndexError):
            x[key]


@pytest.mark.parametrize(
    "key", [1, np.s_[1:], np.s_[::-1], [2, 0, 2], np.s_[..., ::2], np.s_[0, 1], np.s_[..., [1, 1]]]
)
def test_indexing_is_differentiable(key, rng):
    check_gradient(lambda x: x[key], ragged(rng, [2, 0, 3], 4))
    check_gradient(lambda x: x[key], rng.normal(size=(3, 2, 4)))


def test_data_is_shared_and_offsets_are_owned():
    data, offsets = np.zeros((3, 2))[:, ::-1], np.array([0, 1, 3])
    x = lt.LoDTensor(data, [offsets])
    offsets[1] = 99
    assert x.data is data
    for each in (x, x[1:], x[[1]], pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert each.lod[0].dtype == np.int64
        assert each.lod[0][1] < 3
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.lod[0].flags.writeable = True


def test_padding_both_ways(rng):
    x = ragged(rng, [2, 0, 3], 4)
    padded = x.to_padded(-1)
    assert_array_equal(padded[0], np.vstack([x[0], -np.ones(4)]))
    assert_trees_close(lt.LoDTensor.from_padded(padded, [2, 0, 3]), x, 0)
    assert_trees_close(lt.LoDTensor.from_padded(padded.swapaxes(0, 1), [2, 0, 3], False), x, 0)
    nested = lt.LoDTensor.from_sequences([[[1], [2, 3]], []], levels=2)
    assert nested.to_padded().tolist() == [[[1, 0], [2, 3]], [[0, 0], [0, 0]]]


def test_from_resets():
    assert lod_of(lt.LoDTensor.from_resets(np.arange(5), [0, 0, 1, 1, 0])) == [[0, 2, 3, 5]]
    assert lod_of(lt.LoDTensor.from_resets(np.arange(0), [])) == [[0]]


def test_empty_sequences_decide_neither_dtype_nor_width():
    x = lt.LoDTensor.from_sequences([[], np.zeros((0, 9)), np.ones((2, 3), np.int32)])
    assert (x.shape, x.dtype) == ((3, None, 3), np.int32)
    assert lt.LoDTensor.from_sequences([np.zeros((0, 9)), []]).shape == (2, None, 9)


def test_only_a_dense_tensor_is_an_array(rng):
    dense = lt.LoDTensor(np.eye(2))
    assert dense.lod == ()
    assert np.asarray(dense) is dense.data
    assert isinstance(np.eye(2) @ dense, lt.LoDTensor)
    with pytest.raises(TypeError, match=r"\.data.*\.to_padded"):
        np.asarray(ragged(rng, [1]))


def test_big_endian_data_computes_like_native():
    assert_array_equal(lt.tanh(np.arange(3, dtype=">f4")), lt.tanh(np.arange(3, dtype="<f4")))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: lt.LoDTensor(d, [[0, 3, 1, 4]]), r"offsets\[2\] = 1 follows offsets\[1\] = 3"),
        (lambda d: lt.LoDTensor(d, [[1, 3]]), "start at 0.*from_lengths"),
        (lambda d: lt.LoDTensor(d, [[]]), "is empty"),
        (lambda d: lt.LoDTensor(d, [[0, 3]]), "ends at 3, but data has 4 rows"),
        (lambda d: lt.LoDTensor(d, [[0, 4], [0, 1, 4]]), "relative"),
        (lambda d: lt.LoDTensor(d, [0, 4]), "list of levels"),
        (lambda d: lt.LoDTensor(d, [[0, 1.5, 4]]), "must be integers"),
        (lambda d: lt.LoDTensor(d.astype(str)), "real numbers"),
        (lambda d: lt.LoDTensor.from_lengths(d, [5, -1]), "must not be negative"),
        (lambda d: lt.LoDTensor.from_lengths(d, [1, 1]), "add up to 2, but data has 4"),
        (lambda d: lt.LoDTensor.from_lengths(d, [2**63 - 1, 2**63 - 1, 6]), "never decrease"),
        (lambda d: lt.LoDTensor.from_absolute(d, [[0, 2, 4], [0, 1, 4]]), "boundary at row 2"),
        (lambda d: lt.LoDTensor.from_padded(d, [1, 1, 1, 3]), "do not fit"),
        (lambda d: lt.LoDTensor.from_resets(d, [1]), "a flag for each of 4 rows"),
        (lambda d: lt.LoDTensor.from_sequences([d, d.T]), r"sequence 1 has rows of shape \(4,\)"),
        (lambda d: lt.LoDTensor.from_sequences([[[1], [2, 3]]]), "levels=2"),
        (lambda d: lt.LoDTensor.from_sequences([1, 2]), "not a sequence"),
    ],
)
def test_bad_construction(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(np.zeros((4, 2)))
