"""`einsum`, as views, products and sums. Its plan follows from the subscripts and not the sizes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container, Sequence
from typing import NamedTuple, NoReturn

from lodtensor.core.shapes import broadcast_size
from lodtensor.core.stepping import PerSequence
from lodtensor.core.tensor import LoDTensor, TensorLike, as_tensor
from lodtensor.jit import sizes
from lodtensor.jit.arrays import Array
from lodtensor.jit.sizes import Dim, user_line
from lodtensor.ops import reduce
from lodtensor.ops.diagonals import diagonal
from lodtensor.ops.levels import add_levels, rows
from lodtensor.ops.matmul import linear, matmul
from lodtensor.ops.rowwise import RowWiseOp, own_axes
from lodtensor.ops.sequence.pool import sequence_expand_as, sequence_pool
from lodtensor.ops.shape import ReshapeOp, drop_axis, insert_axis, last_sizes, reshape, transpose
from lodtensor.ops.values import cast, promoted

SPARE = "".join(map(chr, range(256, 256 + 64)))  # letters for the axes of an ellipsis
TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class SameLoDOp(RowWiseOp):
    """x, once it is known to be cut as `like` is."""

    def compute(self, x: Array, like: Array) -> Array:
        return x

    def reads(self, index: int) -> bool:
        return index == 0

    def gradient(self, index: int, d_out: LoDTensor, *others: LoDTensor) -> LoDTensor:
        return d_out

    def __repr__(self) -> str:
        return "einsum"


class Term(NamedTuple):
    """A tensor with a letter for each axis. Ragged axes come first, and never move."""

    x: LoDTensor
    letters: str

    @property
    def outer(self) -> str:
        """The letters of the axes that run over sequences and their rows."""
        return self.letters[: self.x.ndim - own_axes(self.x)]

    def arranged(self, letters: str) -> LoDTensor:
        return transpose(self.x, [self.letters.index(each) for each in letters])

    def spread(self, letters: str) -> LoDTensor:
        """In this order, with axes of size 1 for the letters that it lacks."""
        x = self.arranged(_among(letters, self.letters))
        first = next((at for at, each in enumerate(letters) if each in self.letters), len(letters))
        for axis in range(-1, first - len(letters), -1):
            x = x if letters[axis] in self.letters else insert_axis(x, axis)
        return x

    def sizes_of(self, letters: str) -> list[Dim]:
        return [self.x.shape[self.letters.index(each)] for each in letters]  # type: ignore[misc]

    def summed_to(self, kept: Container[str]) -> Term:
        axes = [axis for axis, each in enumerate(self.letters) if each not in kept]
        x = cast(reduce.sum(self.x, axes), self.x.dtype) if axes else self.x
        return Term(x, _among(self.letters, kept))


def _among(letters: str, chosen: Container[str]) -> str:
    return "".join(each for each in letters if each in chosen)


def _without(letters: str, others: Container[str]) -> str:
    return "".join(each for each in letters if each not in others)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"{user_line()}: einsum: {reason}")


def _parse(subscripts: str, tensors: Sequence[LoDTensor]) -> tuple[list[Term], str]:
    if not re.fullmatch(f"{TERM}(,{TERM})*(->{TERM})?", text := subscripts.replace(" ", "")):
        _refuse(f"subscripts must be letters, as in 'ij,jk->ik', but are {subscripts!r}.")
    left, arrow, output = text.partition("->")
    if len(names := left.split(",")) != len(tensors):
        _refuse(f"{subscripts!r} is for {len(names)} operands, but there are {len(tensors)}.")
    terms = []
    for at, (name, x) in enumerate(zip(names, tensors, strict=True)):
        spare = SPARE[: max(x.ndim - len(name) + 3, 0)][::-1]
        terms.append(Term(x, name.replace("...", spare)))
        if len(terms[-1].letters) != x.ndim:
            _refuse(f"operand {at} has shape {x.shape}, but its subscripts are {name!r}.")
    used = "".join(term.letters for term in terms)
    spare = _among(SPARE, used)[::-1]
    if not arrow:
        return terms, spare + "".join(
            sorted(c for c in _without(used, spare) if used.count(c) == 1)
        )
    output = output.replace("...", spare)
    if _without(output, used) or len(set(output)) < len(output):
        _refuse(
            f"in {subscripts!r}, each letter of the result must appear once, and in an operand."
        )
    return terms, output


def _broadcast(terms: list[Term]) -> list[Term]:
    """Check the sizes, and drop the axes of size 1 that stand for longer ones."""
    found: dict[str, Dim | None] = {}
    for x, letters in terms:
        for letter, size in zip(letters, x.shape, strict=True):
            if (both := broadcast_size(found.get(letter, size), size)) == -1:
                shapes = " and ".join(str(term.x.shape) for term in terms)
                name = "..." if letter in SPARE else letter
                _refuse(f"{name!r} has sizes {found[letter]} and {size}, in shapes {shapes}.")
            found[letter] = both
    result = []
    for x, letters in terms:
        axes = [at for at in range(-own_axes(x), 0) if x.shape[at] == 1 != found[letters[at]]]
        kept = "".join(each for at, each in enumerate(letters, -x.ndim) if at not in axes)
        result.append(Term(drop_axis(x, *axes) if axes else x, kept))
    return result


def _diagonals(term: Term) -> Term:
    x, letters = term
    for letter in letters:
        if letters.count(letter) > 1:
            first = letters.index(letter)
            x = diagonal(x, 0, first, letters.index(letter, first + 1))
            return _diagonals(Term(x, letters.replace(letter, "", 2) + letter))
    return term


def _regrouped(x: LoDTensor, axes: int, *groups: Sequence[Dim]) -> LoDTensor:
    """x with its last axes as one for each group of sizes."""
    merged = [sizes.product(group) for group in groups]
    new = tuple(-1 if sizes.is_unknown(size) else size for size in merged)
    return x if new == last_sizes(x, axes) else ReshapeOp(axes, new)(x)


def _product(a: Term, b: Term, batch: str, inner: str) -> Term:
    left, right = _without(a.letters, b.letters), _without(b.letters, a.letters)
    depth, heights, widths = b.sizes_of(inner), a.sizes_of(left), b.sizes_of(right)
    merged = heights if batch else []
    groups = [heights, depth] if batch else [depth]
    x = _regrouped(a.arranged(batch + left + inner), len(merged) + len(inner), *groups)
    if not batch and b.letters == right + inner:
        y = linear(x, _regrouped(b.x, b.x.ndim, widths, depth))
    else:
        y = matmul(
            x, _regrouped(b.arranged(batch + inner + right), len(inner + right), depth, widths)
        )
    return Term(_regrouped(y, len(groups), *zip(merged + widths)), batch + left + right)


def _contracted(a: Term, b: Term, kept: str) -> Term:
    a, b = a.summed_to(kept + b.letters), b.summed_to(kept + a.letters)
    # The right side is the one that is packed, so it should be the weight.
    if _is_weight(a.x) > _is_weight(b.x) or not _without(b.letters, a.letters):
        a, b = (a, b) if isinstance(a.x, PerSequence) > isinstance(b.x, PerSequence) else (b, a)
    both = _among(a.letters, b.letters)
    batch, inner = _among(both, kept), _without(both, kept)
    is_product = inner and _without(b.letters, both) and a.x.dtype.kind == "f"
    is_own = isinstance(b.x, PerSequence) or (isinstance(a.x, PerSequence) and batch)
    if is_product and not is_own and not _among(a.outer, both):
        return _product(a, b, batch, inner)
    longer = max(a.letters, b.letters, key=len)
    order = (a.outer or b.outer) + (longer + a.letters + b.letters if inner else kept)
    letters = _among("".join(dict.fromkeys(order)), a.letters + b.letters)
    return Term(a.spread(letters) * b.spread(letters), letters).summed_to(kept)


def _is_weight(x: LoDTensor) -> tuple[bool, bool]:
    return not isinstance(x, PerSequence), x.is_parameter


def _evaluated(terms: list[Term], output: str) -> LoDTensor:
    def needed(pair: tuple[int, int]) -> str:
        others = "".join(term.letters for at, term in enumerate(terms) if at not in pair)
        own = terms[pair[0]].letters + terms[pair[1]].letters
        return _among("".join(dict.fromkeys(output + others)), own)

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        first, second = pair = min(pairs, key=lambda each: len(needed(each)))
        terms[first] = _contracted(terms[first], terms[second], needed(pair))
        del terms[second]
    return terms[0].summed_to(output).arranged(output)


def _over_rows(terms: list[Term], output: str, ragged: Term) -> LoDTensor:
    """Outside a step, the rows of all sequences are one axis."""
    outer, like, row = ragged.outer, ragged.x, ragged.outer[-1]
    flat = []
    for term in terms:
        x, letters = term
        if not x.levels and like.levels == 1 and outer[0] in letters:
            letters = outer[0] + _without(letters, outer[0])
            x, letters = sequence_expand_as(term.arranged(letters), like), outer + letters[1:]
        if x.levels and x is not like:
            x = SameLoDOp()(x, like)
        flat.append(Term(rows(x), letters[len(outer) - 1 :] if x.levels else letters))
    if not (kept := _among(output, outer)):
        return _evaluated(flat, output)
    y = add_levels(_evaluated(flat, row + output[len(kept) :]), like, like.levels)
    for _ in outer[len(kept) :]:
        y = sequence_pool(y, "sum")
    return y


def einsum(subscripts: str, *operands: TensorLike, optimize: object = True) -> LoDTensor:
    """Sums of products, in NumPy's notation. Operands are always contracted in pairs.

    A ragged operand has a letter for each entry of its shape. The result keeps those of its
    sequences and rows in front, or sums over the innermost of them.

    >>> x = lt.LoDTensor.from_lengths(np.ones((5, 2, 3)), [1, 4])
    >>> einsum("bthk,hkv->bthv", x, np.ones((2, 3, 7))).shape
    (2, None, 2, 7)
    """
    if not isinstance(subscripts, str):
        raise TypeError(
            f"{user_line()}: einsum: subscripts come first, as a string like 'ij,j->i'."
        )
    terms, output = _parse(subscripts, promoted(*operands) if operands else [])
    terms = [_diagonals(term) for term in _broadcast(terms)]
    ragged = next((term for term in terms if term.x.levels), None)
    if ragged is None:
        return _evaluated(terms, output)
    outer, kept = ragged.outer, _among(output, ragged.outer)
    is_in_step = isinstance(ragged.x, PerSequence)
    ragged_only = outer[not is_in_step and len(outer) == 2 :]
    fits = (t.outer == outer if t.x.levels else not _among(t.letters, ragged_only) for t in terms)
    if not (all(fits) and output.startswith(kept) and outer.startswith(kept)):
        _refuse(
            f"in {subscripts!r}, the letters for the sequences and rows of shape {ragged.x.shape} "
            "must lead every ragged operand and the result, and no dense operand can have the "
            "rows'. To mix the rows of a sequence, see sequence_attention and sequence_pad."
        )
    return _evaluated(terms, output) if is_in_step else _over_rows(terms, output, ragged)


def outer(a: TensorLike, b: TensorLike) -> LoDTensor:
    """a[i] * b[j] at [i, j]. Like NumPy it flattens both; of a ragged tensor, each row."""
    a, b = (reshape(as_tensor(x), -1) for x in (a, b))
    return insert_axis(a, -1) * insert_axis(b, -2)
