"""How threads share a task without returning to Python.

A task is a function `task(frame, start, stop)` over a range of items. The caller posts it on the
board, works on it too, and takes back the part of any worker that has not started. So it waits
only for work in progress, never for a thread that is late, asleep or gone.
"""

from typing import NewType

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lodtensor.jit.cache import helper
from lodtensor.jit.cpu.machine import (
    I64,
    VOID,
    WORD,
    call,
    fetch_add,
    float_mode,
    intrinsic,
    observe,
    publish,
    set_float_mode,
    swap_if,
    wait_a_moment,
    word_at,
    words,
)
from lodtensor.jit.foreign import (
    Builder,
    Context,
    NumbaType,
    Overload,
    Signature,
    Typing,
    Value,
    Values,
)

Span = NewType("Span", object)  # consecutive items; `simd.span` tells which

# The board is made of lines of words, far enough apart that no two share a cache line.
LINE = 16
# The first line belongs to callers: the address of `share`, its lock, and how many of them are
# between two tasks of one kernel, where they could not wake a worker.
SHARE, LOCK, DEMAND = range(3)
# Each later one is the mailbox of a part, which holds its range of items.
STATE, TASK, FRAME, FLOAT_MODE, START, CHUNK, RANGES, UNCLAIMED, STOP = range(9)
IDLE, POSTED, TAKEN = range(3)

CHUNKS_PER_PART = 8
# Below this many elements a thread costs more than it saves.
WORK_PER_THREAD = 24_000
# Waking a thread costs about 100 microseconds, so one stays alert for a few times that.
IDLE_TURNS = 16_000


@helper
def mailbox_of(board: int, part: int) -> int:
    return board + (1 + part) * LINE * WORD


@helper
def work(board: int, part: int) -> None:
    """Run the part's own range, which the task before may have left in its cache, then help."""
    job = words(mailbox_of(board, part))
    task, frame, chunk, ranges = job[TASK], job[FRAME], job[CHUNK], job[RANGES]
    call(task, (frame, job[START], job[START] + chunk))
    for turn in range(ranges):
        owner = mailbox_of(board, (part + turn) % ranges)
        unclaimed, stop = owner + UNCLAIMED * WORD, words(owner)[STOP]
        while observe(unclaimed) < stop:
            start = fetch_add(unclaimed, chunk)
            if start < stop:
                call(task, (frame, start, min(start + chunk, stop)))


def share(board: int, parts: int, task: int, frame: int, count: int) -> None:
    """Run a task over `count` items on up to `parts` threads. No part may be left without one."""
    if not swap_if(board + LOCK * WORD, 0, 1):  # the workers are serving another caller
        call(task, (frame, 0, count))
        return
    chunk = max(1, count // (parts * CHUNKS_PER_PART))
    for part in range(parts):
        job, start = words(mailbox_of(board, part)), count * part // parts
        job[TASK], job[FRAME], job[FLOAT_MODE] = task, frame, float_mode()
        job[START], job[CHUNK], job[RANGES] = start, chunk, parts if count > parts else 0
        job[UNCLAIMED], job[STOP] = start + chunk, count * (part + 1) // parts
    for part in range(1, parts):
        publish(mailbox_of(board, part), POSTED)
    work(board, 0)
    for part in range(1, parts):
        mailbox, turn = mailbox_of(board, part), 0
        if observe(mailbox) == POSTED and swap_if(mailbox, POSTED, IDLE):
            work(board, part)
        while observe(mailbox) != IDLE:
            wait_a_moment(turn)
            turn += 1
    publish(board + LOCK * WORD, 0)


def serve(board: int, part: int) -> None:
    """Do what is posted for one part, and return when nothing has come for a while."""
    mailbox = mailbox_of(board, part)
    turn = 0
    while turn < IDLE_TURNS or observe(board + DEMAND * WORD):
        if observe(mailbox) == POSTED and swap_if(mailbox, POSTED, TAKEN):
            set_float_mode(words(mailbox)[FLOAT_MODE])
            work(board, part)
            publish(mailbox, IDLE)
            turn = 0
        wait_a_moment(turn)
        turn += 1


@intrinsic
def run_task(
    typing: Typing,
    board: NumbaType,
    parts: NumbaType,
    task: NumbaType,
    frame: NumbaType,
    count: NumbaType,
) -> Overload:
    """Call `share`, or with one part the task itself, in which case there need be no board."""

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> None:
        board, parts, task, frame, count = values

        def invoke(address: Value, *arguments: Value) -> None:
            function = ir.FunctionType(VOID, [I64] * len(arguments))
            builder.call(builder.inttoptr(address, function.as_pointer()), arguments)

        with builder.if_else(builder.icmp_signed(">", parts, I64(1))) as (shared, alone):
            with shared:
                invoke(builder.load(word_at(builder, board)), *values)
            with alone:
                invoke(task, frame, I64(0), count)

    return types.void(*[types.int64] * 5), lower


@intrinsic
def as_task(typing: Typing, body: NumbaType, arguments: NumbaType) -> Overload:
    """(task, frame) that call the jitted `body(item, *arguments)` for each item.

    A body whose first parameter is a `Span` is called once, with the task's start and stop.
    """
    takes_span = next(iter(body.dispatcher.py_func.__annotations__.values()), None) is Span
    items = types.UniTuple(types.int64, 2) if takes_span else types.int64
    body_signature = typing.resolve_function_type(body, (items, *arguments), {})

    def lower(context: Context, builder: Builder, signature: Signature, values: Values) -> Value:
        frame = cgutils.alloca_once_value(builder, values[1])
        name = builder.module.get_unique_name("task")
        task = ir.Function(builder.module, ir.FunctionType(VOID, [I64] * 3), name)
        task.linkage = "internal"
        inner = ir.IRBuilder(task.append_basic_block())
        unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(task.args[0], frame.type)))
        compiled = body.dispatcher.overloads[body_signature.args]
        context.add_linking_libs([compiled.library])

        def run(item: Value) -> None:
            status, _ = context.call_internal_no_propagate(
                inner, compiled.fndesc, compiled.signature, [item, *unpacked]
            )
            # A body can fail only under NUMBA_BOUNDSCHECK, and a worker has nowhere to raise.
            with inner.if_then(status.is_error, likely=False):
                message = f"index out of bounds in {compiled.fndesc.qualname}"
                context.get_python_api(inner).fatal_error(message)

        if takes_span:
            with inner.if_then(inner.icmp_signed("<", *task.args[1:])):
                run(context.make_tuple(inner, items, task.args[1:]))
        else:
            with cgutils.for_range_slice(inner, *task.args[1:], I64(1)) as (item, _):
                run(item)
        inner.ret_void()
        addresses = [builder.ptrtoint(task, I64), builder.ptrtoint(frame, I64)]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(body, arguments), lower
