"""Whether a model gives the same answers on pieces of its input as on the whole."""

from lodtensor.cli.columns import declared
from lodtensor.compiler.fusion.search import SearchOp
from lodtensor.core.graph import Recorder
from lodtensor.core.op import Op
from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.interop.model import Model
from lodtensor.interop.onnx.network import OnnxNetwork
from lodtensor.jit.sizes import Size, is_static, product
from lodtensor.nn.losses import LabelsOp
from lodtensor.ops.broadcast import BroadcastOp, RepeatOp
from lodtensor.ops.convolution import ConvOp
from lodtensor.ops.cumulative import CumsumOp
from lodtensor.ops.elementwise import ElementwiseOp
from lodtensor.ops.index import EVERYTHING, IndexOp, TakeOp
from lodtensor.ops.join import ConcatOp, SplitOp
from lodtensor.ops.levels import AddLevelsOp
from lodtensor.ops.margins import MarginOp
from lodtensor.ops.matmul import BatchedMatMulOp, MatMulOp
from lodtensor.ops.picking import TakeAlongOp, TopIndicesOp
from lodtensor.ops.recurrent import RecurrentOp
from lodtensor.ops.reduce import ReduceOp
from lodtensor.ops.select import SelectOp
from lodtensor.ops.sequence.lookup import EmbeddingOp, SequenceScatterOp
from lodtensor.ops.sequence.pad import SequenceMaskOp, SequenceUnpadOp
from lodtensor.ops.sequence.pool import SequenceExpandAsOp
from lodtensor.ops.sequence.rearrange import SequenceSliceOp
from lodtensor.ops.shape import ReshapeOp, TransposeOp
from lodtensor.ops.values import CastOp, ConstantOp, StopGradientOp, ZerosLikeOp

# These treat each entry of the batch on its own, provided that its axis remains, and only once.
ENTRYWISE = (
    AddLevelsOp | BatchedMatMulOp | BroadcastOp | CastOp | ConcatOp | ElementwiseOp | EmbeddingOp
    | LabelsOp | MarginOp | MatMulOp | ReduceOp | RepeatOp | SequenceExpandAsOp | SequenceMaskOp
    | SplitOp | StopGradientOp | TopIndicesOp | TransposeOp | ZerosLikeOp
)  # fmt: skip


def _batch_axis(spec: Spec, batch: Size) -> int | None:
    """None unless there is just one, and no other size depends on the batch."""
    if spec.levels:
        return 0 if is_static(spec.shape[spec.levels + 1 :]) else None
    free = [at for at, size in enumerate(spec.shape) if not is_static([size])]
    return free[0] if len(free) == 1 and spec.shape[free[0]] in (batch, None) else None


def _keeps_entries_apart(op: Op, inputs: dict[int, Spec], out: Spec, batch: Size) -> bool:
    """`inputs` has those that have the batch's axis, by position."""
    if isinstance(op, ConstantOp):
        return not isinstance(op.value, Size)
    if not inputs or any(map(op.is_weight, inputs)) or isinstance(op, SelectOp):
        return False
    if all(spec.levels for spec in inputs.values()):
        return True
    x = inputs[min(inputs)]
    axis = _batch_axis(x, batch) or 0
    match op:
        case RecurrentOp():
            return 0 in inputs and axis == int(not x.levels and op.dense_layout == "time_major")
        case ReshapeOp():
            ahead = out.shape[: _batch_axis(out, batch)]
            return product(x.shape[:axis]) == product(ahead)  # type: ignore[arg-type]
        case IndexOp():
            key = [EVERYTHING] * len(x.shape) + [each for each in op.index if each is not None]
            return key[axis - len(x.shape)] in (EVERYTHING, (0, None, None), (0, None, 1))
        case ConcatOp() | SplitOp() | CumsumOp() | TakeOp() | TakeAlongOp():
            return op.axis != axis - len(x.shape)
        case ConvOp():
            return axis == 0
        case SearchOp() if isinstance(op.max_length, Size):
            return False
        case SearchOp() | SequenceScatterOp() | SequenceSliceOp() | SequenceUnpadOp():
            return all(_batch_axis(each, batch) == 0 for each in inputs.values())
    return isinstance(op, ENTRYWISE)


def obstacle(
    model: Model, feeds: dict[str, LoDTensor], split: set[str], fetch: list[str] | None
) -> str | None:
    """Why the feeds in `split` cannot be cut along their first axis. Any doubt is a reason."""
    if isinstance(model.network, OnnxNetwork) and any(x.levels for x in feeds.values()):
        # It gives each ragged sequence what that would get alone, so only dense feeds are in doubt.
        for name, x in feeds.items():
            shape = declared(model, name).shape
            fits = shape[:1] in ((), (1,), (None,)) if name in split else x.shape == shape
            if not (x.levels or fits):
                return f"the first axis of its feed {name!r} is not the batch"
        return None
    with Recorder() as trace:
        batch = trace.conditions.new(max(len(feeds[min(split)]), 2))
        given = {}
        for name, x in feeds.items():
            shape = (batch, *x.shape[1:]) if name in split else x.shape
            given[name] = trace.input(Spec(shape, x.dtype, x.levels), False, False)
        try:
            program = trace.program(list(given.values()), model.run(given, fetch))
        except (TypeError, ValueError):
            return "it does not take batches of other sizes"
    if trace.conditions.bound:
        return "it does not take batches of other sizes"
    varying = {each for each, name in zip(program.inputs, feeds, strict=False) if name in split}
    for op in program.ops:
        inputs = {at: program.specs[name] for at, name in enumerate(op.inputs) if name in varying}
        specs = [program.specs[name] for name in op.outputs]
        counts = isinstance(op, ConstantOp) and isinstance(op.value, Size)
        if inputs or counts or any(batch in spec.shape for spec in specs):
            has_axis = all(_batch_axis(spec, batch) is not None for spec in specs)
            if not (has_axis and _keeps_entries_apart(op, inputs, specs[0], batch)):
                return f"its {type(op).__name__} may let one entry affect another"
            varying.update(op.outputs)
    for name, each in zip(fetch or model.fetches, program.outputs, strict=True):
        if each not in varying or _batch_axis(program.specs[each], batch) != 0:
            return f"the first axis of its output {name!r} is not the batch; see --fetch"
    return None
