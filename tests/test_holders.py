"""Whatever holds a parameter is trained and saved, or the call raises and names its path."""

import collections
import copy
import dataclasses
import functools
import json
import types

import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import lodtensor as lt

X = np.array([[1.0, 2.0]])


def linear(seed):
    return lt.nn.Linear(2, 2, bias=False, rng=seed, dtype=float)


class Plain:
    def __init__(self, layer):
        self.layer, self.log, self.lock = layer, [], object()

    def __call__(self, x):
        return self.layer(x)


class Slotted:
    __slots__ = ("__layer", "unset")

    def __init__(self, layer):
        self.__layer = layer

    def __call__(self, x):
        return self.__layer(x)


class SlottedModule(lt.nn.Module):
    __slots__ = ("layer",)
    __init__, __call__ = lambda self, layer: setattr(self, "layer", layer), Plain.__call__


class Looped(lt.nn.Module):
    def __init__(self, layer):
        self.run, self.method, self.layer = lambda x: self.method(x), self.apply, layer

    def apply(self, x):
        return self.layer(x)

    def __call__(self, x):
        return self.run(x)


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class Fields:
    size: int = 2


def with_attribute(base, *arguments):
    kind = type("Holder", (base,), {"__call__": Plain.__call__})

    def hold(layer):
        holder = kind(*arguments)
        holder.layer = layer
        return holder

    return hold


def first(layers, x):
    return layers[0](x)


def through_a_cell(layer):
    cell = lt.cell(lambda p, x, h: (layer(x), h))
    return functools.partial(lambda cell, x: cell.step(None, x, init=0.0)[0], cell)


HOLDERS = {
    "compiled": lt.compile,
    "plain": Plain,
    "slots": Slotted,
    "module with slots": SlottedModule,
    "cycle": Looped,
    "method": lambda layer: layer.__call__,
    "closure": lambda layer: lambda x: layer(x),
    "default": lambda layer: lambda x, layer=layer: layer(x),
    "partial": lambda layer: functools.partial(lt.linear, weight=layer.weight),
    "cell": through_a_cell,
    "deque": lambda layer: functools.partial(first, collections.deque([layer], 3)),
    "UserList": lambda layer: functools.partial(first, collections.UserList([layer])),
    "defaultdict": lambda layer: functools.partial(
        lambda held, x: held[0](x) + len(held["new"]),
        collections.defaultdict(list, {0: layer, "new": []}),
    ),
    "dotted": lambda layer: functools.partial(lambda held, x: held.a(x), Dotted(a=layer)),
    "dict": with_attribute(dict, {"layer": 1}),
    "list": with_attribute(list, [1]),
    "tuple": with_attribute(tuple, [1]),
    "named tuple": with_attribute(collections.namedtuple("Pair", "a b"), 1, 2),
    "dataclass": with_attribute(Fields),
}
each_holder = pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)


class Outer(lt.nn.Module):
    def __init__(self, inner):
        self.inner, self.scale = inner, lt.parameter(1.0)

    def __call__(self, x):
        return self.inner(x) * self.scale


def loss(model):
    return lt.sum(model(X))


@each_holder
@pytest.mark.parametrize("prepare", [lambda f: f, lt.compile], ids=["eager", "compiled"])
def test_it_is_trained(hold, prepare):
    layer = linear(0)
    model, weight, gradient = Outer(hold(layer)), layer.weight.data, prepare(lt.grad(loss))
    optimizer = lt.nn.SGD(model, 0.5, frozen=model.scale)
    for _ in range(2):
        optimizer.step(lt.tree_map(lambda a, b: a + b, gradient(model), gradient(model)))
    assert_allclose(layer.weight, weight - 2 * X)
    assert_allclose(prepare(loss)(model), np.sum(X @ (weight - 2 * X).T))


@each_holder
@pytest.mark.parametrize("outer", [Outer, lambda inner: inner], ids=["inside", "alone"])
def test_it_is_saved(hold, outer, tmp_path):
    lt.save(tmp_path / "model", outer(hold(linear(0))))
    like = outer(hold(linear(1)))
    assert_allclose(lt.load(tmp_path / "model", like=like)(X), X @ linear(0).weight.data.T)
    assert_allclose(like(X), X @ linear(1).weight.data.T)


@each_holder
def test_it_is_in_the_state_dict(hold):
    model = Outer(hold(linear(1))).to("cpu")
    model.load_state_dict(Outer(hold(linear(0))).state_dict())
    assert_allclose(model(X), X @ linear(0).weight.data.T)


@pytest.mark.filterwarnings("error")
def test_a_cell_over_a_closure_is_traced_once_for_its_gradient():
    layer = linear(0)
    cell = lt.cell(lambda p, x, h: (layer(x), h))
    gradient = lt.grad(lambda cell: lt.sum(cell.step(None, X, init=0.0)[0]))
    for _ in range(4):
        assert_array_equal(gradient(cell).function.__closure__[0].cell_contents.weight, [*X, *X])


def test_an_object_keeps_its_other_arrays_as_they_are():
    holder = Plain(linear(0))
    holder.names, holder.sizes = np.array(["a"]), np.array([1])
    fast = lt.compile(lambda holder: holder(X)[:, : holder.sizes.item()])
    assert fast(holder).shape == (1, 1)


def test_a_copy_of_a_module_keeps_its_slots():
    assert_array_equal(copy.deepcopy(SlottedModule(linear(0)))(X), linear(0)(X))


def test_an_object_of_plain_arrays_is_saved(tmp_path):
    lt.save(tmp_path / "model", Plain(np.ones(2)))
    assert lt.load(tmp_path / "model", like=Plain(np.zeros(2))).layer.tolist() == [1, 1]


def test_an_attribute_that_is_no_field_counts(tmp_path):
    @dataclasses.dataclass
    class Weights:
        w: object
        scale = 1.0

    def scaled(p):
        return p.w * p.scale

    p = Weights(lt.parameter(2.0))
    fast = lt.compile(scaled)
    assert fast(p).item() == 2
    p.scale = 5
    assert (fast(p).item(), lt.grad(scaled)(p).w.item()) == (10, 5)
    lt.save(tmp_path / "p", p)
    assert scaled(lt.load(tmp_path / "p", like=Weights(lt.parameter(0.0)))).item() == 10


def test_a_cached_property_is_worked_out_again():
    class Cached(lt.nn.Module):
        w = None
        double = functools.cached_property(lambda self: self.w * 2)

    model = Cached()
    model.w = lt.parameter(1.0)
    assert model.double.item() == 2
    assert lt.grad(lambda model: model.double)(model).w.item() == 2


GLOBAL = linear(0)


@pytest.mark.parametrize(
    "inner",
    [
        {linear(0)},
        frozenset([linear(0).weight]),
        types.MappingProxyType({"a": linear(0)}),
        functools.cache(linear(0)),
        lambda x: GLOBAL(x),
        lt.compile(lambda x: GLOBAL(x)),
        type("Shared", (lt.nn.Module,), {"w": lt.parameter(1.0)})(),
    ],
    ids=["set", "frozenset", "proxy", "cache", "global", "compiled global", "class"],
)
def test_what_cannot_be_reached_is_named(inner, tmp_path):
    model = Outer(inner)
    for call in (
        lambda: lt.save(tmp_path / "model", model),
        lambda: lt.grad(lambda model: model.scale)(model),
        lambda: lt.nn.Adam(model),
        lambda: model.to("cpu"),
        model.state_dict,
    ):
        with pytest.raises(TypeError, match=": inner "):
            call()


def test_a_global_cannot_follow_a_loaded_model(tmp_path):
    model = [GLOBAL, lambda x: GLOBAL(x)]
    lt.save(tmp_path / "model", model)
    with pytest.raises(ValueError, match="the file: 1 is not stored"):
        lt.load(tmp_path / "model", like=model)


def as_version_1(path, *absent):
    with safetensors.safe_open(path, "numpy") as file:
        content = json.loads(file.metadata()["content"])
    for key in absent:
        content["items"][content["keys"].index(key)] = {"type": "absent"}
    metadata = {"format": "lodtensor", "version": "1", "kind": "tree"}
    save_file(load_file(path), path, metadata | {"content": json.dumps(content)})


def test_callables_that_version_1_left_out_use_the_loaded_weights(tmp_path):
    lt.save(path := tmp_path / "model", Looped(linear(0)))
    as_version_1(path, "run", "method")
    assert_array_equal(lt.load(path, like=Looped(linear(1)))(X), linear(0)(X))
    lt.save(path, Outer(lt.compile(linear(0))))
    as_version_1(path, "inner")
    with pytest.raises(ValueError, match="inner is not stored"):
        lt.load(path, like=Outer(lt.compile(linear(1))))


@pytest.mark.parametrize("prepare", [lambda f: f, lt.compile], ids=["eager", "compiled"])
def test_an_optimizer_does_not_train_the_model_from_before_a_load(prepare, tmp_path):
    old = linear(0)
    earlier = lt.nn.SGD(old, 1.0)
    lt.save(tmp_path / "model", old)
    lt.save(tmp_path / "optimizer", earlier)
    model = lt.load(tmp_path / "model", like=old)
    gradient = prepare(lt.grad(loss))(model)
    for optimizer in earlier, lt.load(tmp_path / "optimizer", like=earlier):
        for given in gradient, lt.tree_map(lambda g: g / 2, gradient):
            with pytest.raises(ValueError, match="weight was taken for another model"):
                optimizer.step(given)
    earlier.step(lt.grad(loss)(old))
    earlier.model = model
    earlier.step(gradient)
    assert_allclose(model.weight, linear(0).weight.data - X)


def test_a_replica_gives_gradients_while_it_is_kept_up_to_date():
    model, replica = linear(0), linear(0)
    optimizer = lt.nn.SGD(model, 1.0)
    for _ in range(3):
        replica.load_state_dict(model.state_dict())
        optimizer.step(lt.grad(loss)(replica))
    with pytest.raises(ValueError, match="another model"):
        optimizer.step(lt.grad(loss)(replica))


def test_layers_that_are_added_or_replaced_are_trained_afresh(tmp_path):
    def step(layers, optimizer):
        before = [layer.weight.data for layer in layers]
        optimizer.step(lt.grad(lambda layers: sum(map(loss, layers)))(layers))
        return [
            round(np.mean(old - new.weight.data), 6)
            for old, new in zip(before, layers, strict=True)
        ]

    layers = [linear(0), linear(1), linear(2)]
    optimizer = lt.nn.SGD(layers, 1.0, momentum=0.5, frozen={layers[0]})
    assert step(layers, optimizer) == [0, 1.5, 1.5]
    layers[2] = linear(3)
    layers.insert(0, linear(4))
    assert step(layers, optimizer) == [1.5, 0, 2.25, 1.5]
    lt.save(tmp_path / "both", (layers, optimizer))
    layers, optimizer = lt.load(tmp_path / "both")
    layers.append(linear(5))
    assert step(layers, optimizer) == [2.25, 0, 2.625, 2.25, 1.5]


def test_a_gradient_with_a_layer_that_the_model_lacks_is_refused():
    model = Outer(linear(0))
    gradient = lt.grad(loss)(model)
    gradient.extra = gradient.inner
    with pytest.raises(ValueError, match="extra"):
        lt.nn.SGD(model).step(gradient)
