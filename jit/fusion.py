"""From one nest for each operation to few passes over memory."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from lodtensor.jit import staging, views
from lodtensor.jit.plan import (
    LIVE,
    Buffer,
    Check,
    Compute,
    Fold,
    Instruction,
    Load,
    Nest,
    Read,
    Require,
    Statement,
    Store,
    View,
    inputs_of,
)
from lodtensor.jit.relocation import without_copies

MOST_STATEMENTS = 400  # in one nest, since LLVM's time grows faster than they do


def fused(instructions: list[Instruction]) -> list[Instruction]:
    """The same results from stages, with no nest left alone."""
    (result,) = fused_in_turn([instructions])
    return result


def fused_in_turn(phases: Sequence[list[Instruction]]) -> list[list[Instruction]]:
    """Likewise for lists that run one after another, and between which no work may move."""
    borders: list[Instruction] = [Check(0) for _ in phases]
    flat = [each for phase, end in zip(phases, borders, strict=True) for each in (*phase, end)]
    flat = without_copies(pruned(flat), of_nests=False)
    flat = without_copies(pruned(_Fusion(flat, borders).run()), of_nests=True)
    flat = staging.staged(pruned(flat))
    ends = [flat.index(each) for each in borders]
    return [flat[start + 1 : stop] for start, stop in zip([-1, *ends], ends, strict=False)]


def _renumbered(statement: Statement, numbers: dict[int, int]) -> Statement:
    if isinstance(statement, Compute):
        return statement._replace(arguments=tuple(numbers[each] for each in statement.arguments))
    if isinstance(statement, Load):
        return Load(statement.view, *(numbers[each] for each in inputs_of(statement)))
    return statement._replace(value=numbers[statement.value])


def _pruned_nest(nest: Nest, is_wanted: Collection[Buffer]) -> Nest:
    needed: set[int] = set()
    for at, each in reversed(list(enumerate(nest.statements))):
        writes = isinstance(each, Store | Fold) and (
            each.view.buffer in is_wanted or not each.view.buffer.is_temporary
        )
        if writes or at in needed or isinstance(each, Require):
            needed.update((at, *inputs_of(each)))
    numbers = {old: new for new, old in enumerate(sorted(needed))}
    statements = [_renumbered(nest.statements[at], numbers) for at in numbers]
    folds = any(isinstance(each, Fold) for each in statements)
    return Nest(nest.shape, statements, nest.reduced if folds else ())


def pruned(instructions: list[Instruction]) -> list[Instruction]:
    """Without the work whose results nothing reads."""
    wanted: set[Buffer] = set()
    kept: list[Instruction] = []
    for each in reversed(instructions):
        if isinstance(each, Nest):
            each = _pruned_nest(each, wanted)
            is_needed = bool(each.statements)
        else:
            buffers = [view.buffer for view in each.writes]
            is_needed = not buffers or any(b in wanted or not b.is_temporary for b in buffers)
        if is_needed:
            kept.append(each)
            wanted.update(view.buffer for view in each.reads)
    return kept[::-1]


def merged(nests: Sequence[Nest]) -> Nest:
    """Nests of one shape as one, in which a value that an earlier one stores needs no load."""
    statements: list[Statement] = []
    known: dict[Statement, int] = {}  # the values so far
    for nest in nests:
        numbers: dict[int, int] = {}
        for at, original in enumerate(nest.statements):
            each = _renumbered(original, numbers)
            is_value = isinstance(each, Load | Compute)
            numbers[at] = known.setdefault(each, len(statements)) if is_value else len(statements)
            if numbers[at] == len(statements):
                statements.append(each)
            if isinstance(each, Store) and each.combine is None:
                known[Load(each.view)] = each.value
    return Nest(nests[0].shape, statements, max(nest.reduced for nest in nests))


def _sums_rows(nest: Nest) -> bool:
    """Such a nest runs across its rows, which would be a poor order for any other work."""
    return 0 in nest.reduced and nest.shape[0] != LIVE


class _Fusion:
    """A nest whose readers could all compute it waits until the first of them pulls it in.

    That one then joins the earliest nest that can hold it. So a value passes through memory only
    if it crosses nests.
    """

    def __init__(self, instructions: list[Instruction], borders: Collection[Instruction]) -> None:
        self.instructions, self.borders = instructions, borders
        self.readers: dict[Buffer, list[Instruction]] = defaultdict(list)
        for each in instructions:
            for buffer in dict.fromkeys(view.buffer for view in each.reads):
                self.readers[buffer].append(each)
        self.placed: list[Instruction] = []
        self.writers: dict[Buffer, set[int]] = defaultdict(set)  # by position among the placed
        self.users: dict[Buffer, set[int]] = defaultdict(set)
        self.waiting: dict[Buffer, tuple[int, Nest, int]] = {}  # with its turn and its weight
        self.barrier = 0  # nothing moves above what may fail or define a size

    def run(self) -> list[Instruction]:
        for turn, each in enumerate(self.instructions):
            if each in self.borders:
                while self.waiting:
                    self.place(self.waiting.popitem()[1][1])
            if not isinstance(each, Nest):
                self.put(each, len(self.placed))
                self.barrier = len(self.placed) if isinstance(each, Check | Read) else self.barrier
                continue
            pulled = {view.buffer for view in each.reads} & self.waiting.keys()
            weight = len(each.statements) + max((self.waiting[b][2] for b in pulled), default=0)
            if weight < MOST_STATEMENTS and self.can_wait(each):
                self.waiting[each.writes[0].buffer] = turn, each, weight
            else:
                self.place(each)
        return self.placed

    def can_wait(self, nest: Nest) -> bool:
        last = nest.statements[-1]
        if not isinstance(last, Store) or not views.is_whole(last.view):
            return False
        buffer = last.view.buffer
        return (buffer.is_temporary and not buffer.is_rewritten) and all(
            isinstance(reader, Nest) and not _sums_rows(reader) and _reads_just(reader, last.view)
            for reader in self.readers[buffer]
        )

    def place(self, nest: Nest) -> None:
        pulled, stack = [], [nest]
        while stack:
            for view in stack.pop().reads:
                if entry := self.waiting.pop(view.buffer, None):
                    pulled.append(entry)
                    stack.append(entry[1])
        nest = merged([*(entry[1] for entry in sorted(pulled)), nest])
        needs = [view.buffer for view in nest.reads]
        needs += [view.buffer for view in nest.writes if view.buffer.is_rewritten]
        last = max((at for buffer in needs for at in self.writers[buffer]), default=-1)
        related = {at for view in (*nest.reads, *nest.writes) for at in self.users[view.buffer]}
        for at in sorted(related):
            host = self.placed[at]
            if at >= max(last, self.barrier) and isinstance(host, Nest) and _can_join(host, nest):
                return self.put(merged([host, nest]), at)
        self.put(nest, len(self.placed))

    def put(self, instruction: Instruction, at: int) -> None:
        self.placed[at : at + 1] = [instruction]
        for view in instruction.writes:
            self.writers[view.buffer].add(at)
        for view in (*instruction.reads, *instruction.writes):
            self.users[view.buffer].add(at)


def _reads_just(nest: Nest, view: View) -> bool:
    """Whether a nest reads a buffer only through this view, each element at its own turn."""
    loads = (each for each in nest.statements if isinstance(each, Load))
    return all(each == Load(view) for each in loads if each.view.buffer is view.buffer)


def _can_join(host: Nest, nest: Nest) -> bool:
    if host.shape != nest.shape or len(host.statements) + len(nest.statements) > MOST_STATEMENTS:
        return False
    if host.reduced != nest.reduced and (
        (host.reduced and nest.reduced) or _sums_rows(host) or _sums_rows(nest)
    ):
        return False
    read, written = ({view.buffer for view in each} for each in (nest.reads, nest.writes))
    for each in host.statements:
        if isinstance(each, Store | Fold):
            buffer, is_plain = each.view.buffer, each.combine is None
            if buffer in read and not (is_plain and _reads_just(nest, each.view)):
                return False
            if buffer.is_rewritten and buffer in read | written:
                return False
    return True
