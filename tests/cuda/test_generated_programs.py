"""Generated whole programs on the GPU, compiled, against op-by-op execution on the CPU."""

import pytest

import lodtensor as lt
from tests.programs import assert_same, generated, inputs_for, outcome


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("seed", "part"), [(0, "run"), (1, "run"), (2, "run"), (3, "gradients")])
def test_a_program_gives_what_it_does_on_the_cpu(seed, part):
    function = getattr(generated(seed, length=6), part)
    fast = lt.compile(function)
    for shape in [(2, 3), (0, 1)]:
        inputs = [x if isinstance(x, lt.LoDTensor) else lt.LoDTensor(x) for x in inputs_for(*shape)]
        assert_same(outcome(fast, [x.to("cuda") for x in inputs]), outcome(function, inputs))
