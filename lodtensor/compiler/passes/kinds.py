"""What a value in a step can depend on, besides what is shared."""

from lodtensor.ops.recurrent import RecurrentOp

SEQUENCE, ROW, STATE = 1, 2, 4


def input_kinds(op: RecurrentOp) -> list[int]:
    roles = op.roles(op.step_net.inputs)
    return [kind for kind, role in zip((ROW, STATE, SEQUENCE, 0), roles, strict=True) for _ in role]
