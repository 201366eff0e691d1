"""A progress bar on standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Sequence[T], label: str) -> Iterable[T]:
    """The items. A log gets far fewer updates than a terminal."""
    return tqdm(items, label, disable=not items, mininterval=0.1 if sys.stderr.isatty() else 10)
