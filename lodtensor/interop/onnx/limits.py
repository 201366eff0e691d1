"""Refusing results that are out of all proportion, so that no file can exhaust the memory."""

import contextlib
from collections.abc import Iterator, Sequence

from lodtensor.core.active import Recording, recorder
from lodtensor.core.graph import Recorder
from lodtensor.core.op import Op
from lodtensor.core.operands import Results, listed
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.jit import sizes
from lodtensor.jit.plan import Dims
from lodtensor.jit.sizes import Dim, Size

ALWAYS_ALLOWED = 2**26  # elements in one result, however small the model and its feeds


class Limit:
    """A bound on the elements of any one result, in which an empty axis counts as one."""

    def __init__(self, elements: Dim) -> None:
        self.elements = sizes.most(elements, ALWAYS_ALLOWED)
        self.example = sizes.example(self.elements)
        self.varying: dict[Dims, None] = {}

    def check(self, spec: Spec) -> None:
        """For the call that is being traced."""
        shape = tuple(n for n in spec.shape if n is not None and sizes.has_example(n))
        count = sizes.product(sizes.example(n) or 1 for n in shape)
        if count > self.example:
            raise ValueError(
                f"a result of {spec} is out of all proportion to the model and its feeds."
            )
        if count > ALWAYS_ALLOWED or not sizes.is_static(shape):
            self.varying[tuple(map(sizes.settled, shape))] = None

    def impose(self) -> None:
        """Let the trace serve only calls that would pass the same checks.

        Every call pays for each condition, so the sum of all results stands for them if it can.
        """
        bounds = {
            sizes.product(n + 1 if type(n) is Size else n or 1 for n in shape)
            for shape in self.varying
        }
        if sizes.example(total := sum(bounds)) <= self.example:
            counts = [total]
        else:
            counts = [sizes.product(sizes.most(n, 1) for n in shape) for shape in self.varying]
        for count in counts:
            sizes.may_hold(self.elements - count, ">=")


@contextlib.contextmanager
def recording(trace: Recording | None) -> Iterator[None]:
    token = recorder.set(trace)
    try:
        yield
    finally:
        recorder.reset(token)


class Bounded(Recorder):
    """Passes each op on to another trace, or runs it, once its results are of a credible size."""

    def __init__(self, limit: Limit, outer: Recording | None) -> None:
        super().__init__()
        self.limit, self.outer = limit, outer

    def process(self, op: Op, inputs: Sequence[LoDTensor]) -> LoDTensor | list[LoDTensor]:
        with recording(self.outer):
            for spec in listed(op.infer(*inputs)):
                self.limit.check(spec)
            results: Results = op(*inputs)
            return results
