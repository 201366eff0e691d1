"""A progress bar on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def bar(total: int, label: str, items: Iterable[T] | None = None) -> tqdm:
    """A log gets far fewer updates than a terminal."""
    return tqdm(
        items, label, total, disable=not total, mininterval=0.1 if sys.stderr.isatty() else 10
    )


def progress(items: Sequence[T], label: str) -> Iterable[T]:
    shown: Iterable[T] = bar(len(items), label, items)
    return shown
