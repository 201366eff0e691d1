"""What the formats of `lodtensor run` have in common."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from lodtensor.core.tensor import LoDTensor, Spec
from lodtensor.interop.model import Model

Column: TypeAlias = Any  # as its file gave it: a tensor, a NumPy array or an Arrow column


class Piece(NamedTuple):
    """Some entries of a file: the model's feeds or outputs, and the columns that pass through."""

    tensors: dict[str, LoDTensor]
    others: dict[str, Column]


class Source(Protocol):
    count: int  # of entries
    is_table: bool  # whether an output must have as many
    split: set[str]  # the feeds that have a row for each entry; every piece has the rest whole
    apart: dict[str, Column]  # other columns that have no row for each entry

    def pieces(self, size: int) -> Iterator[Piece]:
        """At least one, each of at most `size` entries."""

    def whole(self) -> Piece: ...


def require_feeds(path: Path, found: Sequence[str], model: Model) -> None:
    if missing := [name for name in model.feeds if name not in found]:
        raise ValueError(f"The model needs the feeds {missing}, but {path} holds only {found}.")


def declared(model: Model, name: str) -> Spec:
    """What a feed must be. An ONNX file need not say, and then it counts as dense, with no axes."""
    try:
        return model.network.feed_spec(name)
    except ValueError:
        return Spec((), np.dtype(np.float32))


def note(text: str) -> None:
    print(f"lodtensor: {text}", file=sys.stderr)


def leave_out(name: str, reason: object) -> None:
    note(f"the input's {name!r} is not copied: {reason}")
