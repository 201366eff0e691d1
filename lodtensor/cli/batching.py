"""Whether a model gives the same answers on pieces of its input as on the whole."""

from lodtensor.core.graph import general_spec, record
from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.interop.model import Model
from lodtensor.jit.sizes import is_static
from lodtensor.ops.broadcast import RepeatOp
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.join import ConcatOp, SplitOp
from lodtensor.ops.levels import AddLevelsOp
from lodtensor.ops.matmul import MatMulOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.reduce import ReduceOp
from lodtensor.ops.select import SelectOp
from lodtensor.ops.sequence.pool import SequenceExpandAsOp
from lodtensor.ops.shape import ReshapeOp
from lodtensor.ops.values import CastOp, StopGradientOp

# On dense values, these treat each entry of axis 0 on its own, provided that the axis remains.
ENTRYWISE = AddLevelsOp, CastOp, MatMulOp, ReduceOp, RepeatOp, SequenceExpandAsOp, StopGradientOp


def _has_only_the_batch_free(spec: Spec) -> bool:
    return not is_static(spec.shape[:1]) and is_static(spec.shape[spec.levels + 1 :])


def _keeps_entries_apart(op: Op, inputs: dict[int, Spec]) -> bool:
    """`inputs` has those that depend on the feeds, by position."""
    ranks = {len(spec.shape) for spec in inputs.values()}
    if any(map(op.is_weight, inputs)) or isinstance(op, SelectOp):
        return False
    if all(spec.levels for spec in inputs.values()) or isinstance(op, ENTRYWISE):
        return True
    if isinstance(op, RecurrentOp):
        return 0 in inputs and (inputs[0].levels > 0 or op.dense_layout == "step")
    if isinstance(op, ConcatOp | SplitOp | ReshapeOp):
        return (op.axes if isinstance(op, ReshapeOp) else -op.axis) < min(ranks)
    return isinstance(op, ElementwiseOp) and len(ranks) == 1


def is_per_sequence(model: Model, feeds: dict[str, LoDTensor], fetch: list[str] | None) -> bool:
    """False in any doubt. Only a ragged feed says for sure which axis is the batch."""
    if len({x.shape[:1] for x in feeds.values()}) != 1 or not all(x.levels for x in feeds.values()):
        return False
    program = record(
        lambda *values: model.run(dict(zip(feeds, values, strict=False)), fetch),
        map(general_spec, feeds.values()),
    )
    varying = set(program.inputs[: len(feeds)])
    for op in program.ops:
        inputs = {at: program.specs[name] for at, name in enumerate(op.inputs) if name in varying}
        if inputs and not _keeps_entries_apart(op, inputs):
            return False
        varying.update(op.outputs if inputs else ())
    is_free = all(_has_only_the_batch_free(program.specs[name]) for name in varying)
    return is_free and varying.issuperset(program.outputs)
