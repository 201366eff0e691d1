"""Constant folding: what depends only on parameters is computed once, until they change."""

from lodtensor.compiler.executable import FoldedOp
from lodtensor.compiler.rewriting import Graph, recorded
from lodtensor.core.context import isolated
from lodtensor.core.graph import Recorder, Variable, between, crossing, dependants
from lodtensor.core.program import Program
from lodtensor.jit.sizes import is_static


def _by_parameters(constants: list[Variable]) -> dict[frozenset[Variable], list[Variable]]:
    """Groups that have no parameter in common.

    A change to one parameter then recomputes one group, and traces for other shapes share the rest.
    """
    groups: dict[frozenset[Variable], list[Variable]] = {}
    for constant in constants:
        used, members = frozenset(crossing([constant], lambda x: x.call is None)), [constant]
        for other in [each for each in groups if each == used or each & used]:
            used, members = used | other, groups.pop(other) + members
        groups[used] = members
    return groups


@isolated
def fold_constants(program: Program, kinds: list[int]) -> Program:
    """`kinds` is zero for the inputs that are parameters."""
    with Recorder() as trace:
        graph = Graph.of(program, trace, kinds)

        sized = (y for call in graph.calls if call.op.symbolic for y in call.results)
        varying, of_inputs = dependants(sized, graph.calls), dependants(graph.inputs, graph.calls)

        def is_constant(x: Variable) -> bool:
            is_plain = not x.levels and x.dtype.kind != "O" and is_static(x.shape)
            is_derived = x.call is not None and x in of_inputs and x not in varying
            return is_derived and is_plain and not graph.kind(x)

        # An output is the caller's to change, so it is never one of the kept values.
        outputs = recorded(y.copy() if is_constant(y) else y for y in graph.outputs)
        copies = set(outputs) - set(graph.outputs)
        roots = [*graph.draws, *outputs]
        replaced: dict[Variable, Variable] = {}
        groups = _by_parameters(crossing(roots, lambda x: x not in copies and is_constant(x)))
        for used, constants in groups.items():
            parameters = [x for x in graph.inputs if x in used]
            folded = FoldedOp(between(parameters, constants))(*parameters)
            replaced.update(zip(constants, recorded(folded), strict=True))
        return between(graph.inputs, outputs, graph.draws, replaced)
