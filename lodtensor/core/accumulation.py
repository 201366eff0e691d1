"""Adding up the terms of a gradient, which stays sparse where they all are."""

from collections.abc import Hashable
from typing import TypeVar

from lodtensor.core.graph import Variable
from lodtensor.core.op import Op, common
from lodtensor.core.sparse import SparseRows
from lodtensor.core.tensor import LoDTensor, Spec

Key = TypeVar("Key", bound=Hashable)


class AccumulateOp(Op):
    """The sum of two gradients of one table, which is sparse if both turn out to be."""

    sparse = True

    def infer(self, a: LoDTensor, b: LoDTensor) -> Spec:
        return a.spec

    def forward(self, a: LoDTensor, b: LoDTensor) -> LoDTensor:
        return _added(a, b)

    def gradient(self, index: int, d_out: LoDTensor, *values: LoDTensor) -> LoDTensor:
        return d_out


def _may_be_sparse(x: LoDTensor) -> bool:
    return isinstance(x, Variable) and getattr(x.op, "sparse", False)


def _added(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    """The sum of two gradients. An op whose result may be sparse has a true `sparse`."""
    if isinstance(a, SparseRows) and isinstance(b, SparseRows):
        return a.joined(b)
    return common(AccumulateOp)(a, b) if _may_be_sparse(a) and _may_be_sparse(b) else a + b


def accumulate(gradients: dict[Key, LoDTensor], key: Key, term: LoDTensor) -> None:
    gradients[key] = _added(gradients[key], term) if key in gradients else term
