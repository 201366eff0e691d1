"""The passes, in their order: from a traced Program to an Executable."""

import functools
from typing import NamedTuple

from lodtensor.compiler.executable import Executable
from lodtensor.compiler.fusion.hoist import CellOp
from lodtensor.compiler.passes import attention, dense, loops, step, tables
from lodtensor.compiler.passes.constants import fold_constants
from lodtensor.compiler.rewriting import apply_rules
from lodtensor.core.gradients import HandOverOp
from lodtensor.core.program import Program

RULES = [
    step.absorb_transpose,
    dense.fuse_bias,
    loops.drop_unread_outlinks,
    loops.project_in_loop,
    tables.project_table_of_loop,
    tables.project_table,
]


class Optimised(NamedTuple):
    """`program` still computes what was traced with plain ops, so it can say why a run failed."""

    program: Program
    fired: list[str]  # the name of a rule for each time it fired
    cells: list[CellOp]
    executable: Executable


@functools.lru_cache(maxsize=512)
def optimise(program: Program, is_parameter: tuple[bool, ...]) -> Optimised:
    # Folding would not pay for a weight whose gradient is taken, since that is about to change.
    trained = {name for op in program.ops if isinstance(op, HandOverOp) for name in op.inputs}
    inputs = zip(program.inputs, is_parameter, strict=True)
    kinds, fired = [int(name in trained or not is_own) for name, is_own in inputs], list[str]()
    program = apply_rules(
        program, [*RULES[:2], attention.fuse_attention_lstm, *RULES[2:]], kinds, fired
    )
    cells = [op for op in program.ops if isinstance(op, CellOp)]
    program = apply_rules(program, [loops.fuse_loop], kinds, fired)
    last_rules = [attention.expand_attention_lstm, loops.drop_unread_outlinks, loops.fuse_loop]
    lowered = apply_rules(
        program, [*last_rules, loops.as_scan, loops.search_as_scan, dense.pack_weights], kinds
    )
    return Optimised(
        program, fired, cells, Executable(fold_constants(lowered, kinds), is_parameter)
    )
