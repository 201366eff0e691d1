"""Which parameter each of an export's examples goes to, and exports that cannot be read back."""

import numpy as np
import pytest

import lodtensor as lt

ONE = np.ones(1)


class Forwarding:
    def __init__(self, forward):
        self.forward = forward

    def __call__(self, *args, **kwargs):
        return self.forward(*args, **kwargs)


@pytest.mark.parametrize("wrap", [lambda f: f, Forwarding, lt.compile])
@pytest.mark.parametrize(("names", "left"), [("ab", "a"), ("ba", "a"), ("xy", "x"), ("xb", "x")])
def test_examples_go_by_name_or_else_in_order(wrap, names, left, tmp_path):
    lt.export(tmp_path / "m", wrap(lambda a, b: a - b), **dict.fromkeys(names, ONE))
    feeds = {name: ONE * (5 if name == left else 2) for name in names}
    assert lt.load_model(tmp_path / "m").run(feeds)[0].item() == 3


@pytest.mark.parametrize(
    "function", [lambda a, b, /: a - b, lambda x, *, b: x - b, lambda **k: k["a"] - k["b"]]
)
def test_every_kind_of_parameter_gets_its_own_example(function, tmp_path):
    lt.export(tmp_path / "m", function, b=ONE, a=ONE)
    assert lt.load_model(tmp_path / "m").run({"a": 5 * ONE, "b": 2 * ONE})[0].item() == 3


@pytest.mark.parametrize("wrap", [lambda f: f, Forwarding])
@pytest.mark.parametrize("names", ["bx", "xa"])
def test_a_name_in_anothers_place_is_refused(wrap, names, tmp_path):
    with pytest.raises(TypeError, match="Name each example after its parameter"):
        lt.export(tmp_path / "m", wrap(lambda a, b: a - b), **dict.fromkeys(names, ONE))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, None] * x[:, :, None], "load_model would refuse"),
        (lambda x: {"a.b": x, "a": {"b": -x}}, "different names"),
    ],
)
def test_an_export_that_would_not_load_is_not_written(function, message, tmp_path):
    (tmp_path / "m").write_text("old")
    with pytest.raises(ValueError, match=message):
        lt.export(tmp_path / "m", function, x=np.ones((1, 5000)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
