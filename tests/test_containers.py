"""To and from Arrow and Awkward."""

import sys

import awkward as ak
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lodtensor as lt
from tests.helpers import assert_trees_close, ragged

rows = st.lists(st.integers(0, 9), min_size=2, max_size=2)
documents = st.lists(st.lists(st.lists(rows, max_size=3), max_size=3), max_size=6)


@given(documents, st.integers(0, 6), st.integers(0, 6))
def test_sliced_chunked_and_nested(nested, start, cut):
    whole = pa.array(nested, pa.list_(pa.large_list(pa.list_(pa.int32(), 2))))
    x = lt.LoDTensor.from_arrow(pa.chunked_array([whole[start:][:cut], whole[start:][cut:]]))
    assert (x.shape[1:], x.dtype) == ((None, None, 2), np.int32)
    assert [[s.tolist() for s in document] for document in x.to_sequences()] == nested[start:]
    assert x.to_arrow().to_pylist() == x.to_awkward().tolist() == nested[start:]
    assert_trees_close(lt.LoDTensor.from_awkward(ak.from_arrow(whole)[start:][::-1]), x[::-1], 0)


@pytest.mark.parametrize("library", ["arrow", "awkward"])
def test_memory_is_shared(library, rng):
    x = ragged(rng, [2, 0, 3], 4)
    back = getattr(lt.LoDTensor, f"from_{library}")(getattr(x, f"to_{library}")()[1:])
    assert_trees_close(back, x[1:], 0)
    assert np.shares_memory(back.data, x.data)


@pytest.mark.parametrize(
    "convert",
    [
        lambda lists, *levels: lt.LoDTensor.from_arrow(pa.array(lists), *levels),
        lambda lists, *levels: lt.LoDTensor.from_awkward(ak.Array(lists), *levels),
    ],
    ids=["arrow", "awkward"],
)
def test_rows_as_lists_and_bad_values(convert):
    assert convert([[[1, 2]], [], [[3, 4], [5, 6]]], 1).shape == (3, None, 2)
    assert convert([[], []]).lengths().tolist() == [0, 0]
    with pytest.raises(ValueError, match="one width"):
        convert([[[1, 2], [3]]], 1)
    for lists in ([[1.0], None], [[1.0, None]]):
        with pytest.raises(ValueError, match="null|None"):
            convert(lists)
    for lists in ([["a"]], [[{"a": 1}]]):
        with pytest.raises(TypeError, match="numbers"):
            convert(lists)


def test_a_missing_extra_gives_the_install_command(monkeypatch, rng):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r'pip install ".\[arrow\]"'):
        ragged(rng, [1]).to_arrow()
