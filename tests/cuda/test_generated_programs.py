"""Generated whole programs on the GPU, compiled, against op-by-op execution on the CPU."""

import copy

import pytest

import lodtensor as lt
from lodtensor.core.tensor import as_tensor
from tests import programs
from tests.programs import assert_same, generated, inputs_for, outcome

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_as_on_the_cpu(function, monkeypatch):
    batches = [list(map(as_tensor, inputs_for(*shape))) for shape in [(2, 3), (0, 2)]]
    results, fast = [outcome(function, inputs) for inputs in batches], lt.compile(function)
    monkeypatch.setattr(
        programs, "LAYERS", [copy.deepcopy(each).to("cuda") for each in programs.LAYERS]
    )
    for inputs, expected in zip(batches, results, strict=True):
        assert_same(outcome(fast, [x.to("cuda") for x in inputs]), expected)


@pytest.mark.parametrize(("seed", "part"), [(0, "run"), (1, "run"), (2, "run"), (3, "gradients")])
def test_a_program_gives_what_it_does_on_the_cpu(seed, part, monkeypatch):
    assert_as_on_the_cpu(getattr(generated(seed, length=6), part), monkeypatch)


@pytest.mark.thorough
@pytest.mark.parametrize("part", ["run", "gradients"])
@pytest.mark.parametrize("seed", range(4, 44))
def test_longer_programs(seed, part, monkeypatch):
    assert_as_on_the_cpu(getattr(generated(seed), part), monkeypatch)
