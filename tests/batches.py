"""Random batches for property tests, and a comparison with nested lists."""

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import lodtensor as lt

ROW_SHAPES = [(), (1,), (3,), (2, 4), (37,), (70,), (0,)]
generators = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def lengths(draw, levels=None, count=None):
    """The lengths of each level, with zeros at all of them."""
    count = draw(st.integers(0, 4)) if count is None else count
    levels, result = levels or draw(st.integers(1, 3)), []
    for level in range(levels):
        choices = [0, 1, 2, 3] + [9, 41] * (level == levels - 1)
        result.append(draw(st.lists(st.sampled_from(choices), min_size=count, max_size=count)))
        count = sum(result[-1])
    return result


def lengths_of(x):
    return [x.lengths(level).tolist() for level in range(x.levels)]


@st.composite
def batches(draw, levels=None, row_shape=None, dtype=np.float64, cuts=None):
    """A batch whose data is plain, read-only or strided, or a slice of a larger batch."""
    cuts = draw(lengths(levels)) if cuts is None else cuts
    row_shape = draw(st.sampled_from(ROW_SHAPES)) if row_shape is None else row_shape
    rng, form = draw(generators), draw(st.sampled_from(["plain", "read-only", "strided", "slice"]))
    if form == "slice":
        cuts = [[1, *level] for level in cuts]
    shape = (sum(cuts[-1]), *row_shape, 2)
    is_float = np.dtype(dtype).kind == "f"
    data = (rng.normal(size=shape) if is_float else rng.integers(0, 4, shape)).astype(dtype)[..., 0]
    data = data if form == "strided" else data.copy()
    data.setflags(write=form != "read-only")
    x = lt.LoDTensor(data, [np.cumsum([0, *level]) for level in cuts])
    return x[1:] if form == "slice" else x


def any_dtype(**options):
    dtypes = st.sampled_from([np.float64, np.float32, np.float16, np.int64, np.uint8, np.bool_])
    return dtypes.flatmap(lambda dtype: batches(dtype=dtype, **options))


def as_lists(x):
    """Nested lists, one for each level and one for the batch, of rows."""
    items = list(x.data)
    for offsets in reversed(x.lod):
        items = [items[offsets[at] : offsets[at + 1]] for at in range(len(offsets) - 1)]
    return items


def at_depth(depth, function, *lists):
    """Zip the lists down to a depth, and apply a function there."""
    if depth == 0:
        return function(*lists)
    return [at_depth(depth - 1, function, *items) for items in zip(*lists, strict=True)]


def each_sequence(function, *tensors):
    return at_depth(tensors[0].levels, function, *map(as_lists, tensors))


def assert_matches(x, expected, tolerance=1e-10):
    lt.LoDTensor(x.data, x.lod)  # the LoD is valid

    def compare(found, wanted):
        assert np.shape(found) == np.shape(wanted)
        assert_allclose(np.float64(found), np.float64(wanted), rtol=tolerance, atol=tolerance)

    at_depth(x.levels + 1, compare, as_lists(x), expected)
