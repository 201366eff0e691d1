"""Gradients as users get them: in memory of their own, and sparse where they can be."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from lodtensor.core import tree
from lodtensor.core.active import recorder
from lodtensor.core.forms import Tree
from lodtensor.core.op import Op, common
from lodtensor.core.operands import as_operand
from lodtensor.core.parameter import Parameter, is_concrete
from lodtensor.core.sparse import LinearRows, SparseRows
from lodtensor.core.stepping import Stepping
from lodtensor.core.tensor import LoDTensor, Spec, as_tensor, wrap
from lodtensor.jit.arrays import filled, memory_of

_trace_of = operator.attrgetter("trace")


class _SameValuesOp(Op):
    """Its first `count` inputs. It settles how they are stored, which a trace does not know."""

    count: int

    indices = range(2**31)  # any input may be on any device

    def infer(self, *inputs: LoDTensor) -> list[Spec]:
        return [each.spec for each in inputs[: self.count]]

    def expand(self, *inputs: LoDTensor) -> list[LoDTensor]:
        return list(inputs[: self.count])

    def in_step(self, step: Stepping, *inputs: LoDTensor) -> list[LoDTensor]:
        return self.expand(*inputs)

    def gradients(
        self, wanted: Sequence[bool], d_out: list[LoDTensor | None], *values: LoDTensor
    ) -> list[LoDTensor | None]:
        return d_out + [None] * (len(wanted) - self.count)


class HandOverOp(_SameValuesOp):
    """Gradients, then their variables. Each result can be edited, and nothing else changes."""

    def forward(self, *inputs: LoDTensor) -> list[LoDTensor]:
        variables = inputs[self.count :]
        taken = {memory_of(each._data) for each in variables if type(each) is LoDTensor}
        results: list[LoDTensor] = []
        for gradient, variable in zip(inputs, variables):  # noqa: B905
            ids, data = (
                gradient.parts() if isinstance(gradient, SparseRows) else (None, gradient._data)
            )
            if (memory := memory_of(data)) in taken or not getattr(data.flags, "writeable", True):
                data = filled(data, data.shape)
            else:
                taken.add(memory)
            own = wrap(data, gradient._lod) if ids is None else SparseRows(ids, data, len(gradient))
            if is_concrete(variable):
                own.gradient_of = variable
            results.append(own)
        return results


def handed_over(gradients: list[LoDTensor], variables: list[LoDTensor]) -> list[LoDTensor]:
    op, inputs = common(HandOverOp, len(gradients)), gradients + variables
    is_traced = recorder.get() or any(map(_trace_of, inputs))
    return op(*inputs) if is_traced else op.forward(*inputs)


class MappedOp(_SameValuesOp):
    """What `tree_map` made of some leaves, then those. It is sparse if all of them are."""

    def forward(self, result: LoDTensor, *leaves: LoDTensor) -> list[LoDTensor]:
        if result.is_parameter or result.levels or result.shape != leaves[0].shape:
            return [result]
        source = next(filter(lambda each: each is not None, map(source_of, leaves)), None)
        if isinstance(result, SparseRows):
            result = SparseRows(result.ids, result.values.copy(), result.height)
        elif len(ids := [x.ids for x in leaves if isinstance(x, SparseRows)]) == len(leaves):
            result = SparseRows.of(result.data, ids)
        elif source is not None:
            result = wrap(result.data)
        if source is not None:
            result.gradient_of = source
        return [result]


def source_of(gradient: object) -> Parameter | None:
    """The parameter that a gradient was taken for, if that is known."""
    return getattr(gradient, "gradient_of", None)


def _mapped(function: Callable[..., Tree], leaves: Sequence[Tree]) -> Tree:
    are_tensors = all(isinstance(each, LoDTensor) and not each.is_parameter for each in leaves)
    is_traced = bool(recorder.get()) or any(getattr(each, "trace", None) for each in leaves)
    are_sparse = all(isinstance(each, SparseRows) for each in leaves)
    is_linear = are_sparse and not is_traced
    result = function(
        *[LinearRows(x.ids, x.values, x.height) for x in leaves] if is_linear else leaves
    )
    if are_sparse and type(result) is np.ndarray and result.shape == leaves[0].shape:
        result = as_tensor(result)
    if not isinstance(result, LoDTensor) or not isinstance(leaves[0], LoDTensor):
        return result
    if is_traced or result.trace:
        is_table = are_tensors and result.ndim and not result.levels
        return MappedOp(1)(result, *map(as_operand, leaves))[0] if is_table else result
    return MappedOp(1).forward(result, *leaves)[0]


def tree_map(function: Callable[..., Tree], /, *trees: Tree) -> Tree:
    """A tree like the first, with `function` of the tensors or numbers at each place in all.

    Where all are sparse gradients, so is a result of their shape. Tied parameters stay tied.

    >>> total = tree_map(lambda a, b: a + b, {"w": np.ones(2)}, {"w": np.arange(2.0)})
    >>> total["w"]
    array([1., 2.])
    """
    if not trees:
        raise TypeError("tree_map needs a function and at least one tree.")
    leaves, structure = tree.flatten(trees[0], numbers=(int, float))
    columns = [leaves]
    for number, other in enumerate(trees[1:], 2):
        columns.append(tree.leaves_like(structure, other, f"tree_map: tree {number}"))
        if unmatched := _unmatched(other, columns[-1]):
            raise ValueError(
                f"tree_map: tree {number} has a tensor at {unmatched}, but the first has none."
            )
    results, tied = [], {}
    for at, place in enumerate(zip(*columns, strict=True)):
        is_shared = isinstance(place[0], LoDTensor) and (
            place[0].is_parameter or source_of(place[0]) is not None
        )
        key = tuple(map(id, place)) if is_shared else at
        if key not in tied:
            is_generator = isinstance(place[0], np.random.Generator)
            tied[key] = place[0] if is_generator else _mapped(function, place)
        results.append(tied[key])
    return tree.unflatten(structure, results)


def _unmatched(other: object, matched: list[Tree]) -> str | None:
    leaves, structure = tree.flatten(other)
    spare = Counter(map(id, leaves)) - Counter(map(id, tree.flatten(matched)[0]))
    named = zip(tree.paths(structure), leaves, strict=True) if spare else ()
    return {id(leaf): path or "its root" for path, leaf in named}.get(next(iter(spare), 0))
