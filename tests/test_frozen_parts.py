"""The ways to say which parameters an optimizer or `quantize` leaves alone."""

import pytest

import lodtensor as lt

SPELLINGS = {
    "modules and names": lambda m: [m["a"], "b.weight"],
    "set": lambda m: {"a.weight", "b.weight"},
    "keys": lambda m: dict.fromkeys(["a.weight", "b.weight"]).keys(),
    "generator of names": lambda m: (f"{key}.weight" for key in "ab"),
    "generator that filters": lambda m: (m[key].weight for key in m if key != "c"),
}


@pytest.fixture
def model():
    layers = {key: lt.nn.Linear(64, 64, bias=False, rng=0) for key in "abc"}
    layers["a"].note = "a setting, not a name"
    return layers


@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_exactly_what_is_listed_is_frozen(model, spelling):
    assert lt.nn.SGD(model, frozen=spelling(model)).frozen == ("a.weight", "b.weight")
    small = lt.quantize(model, frozen=spelling(model))
    assert [layer.weight.is_quantized for layer in small.values()] == [False, False, True]


def test_a_wrong_name_beside_a_module_is_refused(model):
    with pytest.raises(ValueError, match=r"full names as in \['a.weight'"):
        lt.nn.SGD(model, frozen=[model["a"], "b"])
