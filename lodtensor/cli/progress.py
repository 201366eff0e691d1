"""A progress bar on standard error."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
WIDTH = 30


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """The items. A terminal shows one line that fills up; a log gets a line for each tenth."""
    start, shown, is_terminal = time.perf_counter(), -1, sys.stderr.isatty()
    for done, item in enumerate(items, 1):
        yield item
        mark = done * (100 if is_terminal else 10) // len(items)
        if mark > shown:
            shown, bar = mark, "#" * (done * WIDTH // len(items))
            line = (
                f"{label} [{bar:-<{WIDTH}}] {done}/{len(items)} {time.perf_counter() - start:.1f} s"
            )
            print(line, end="\r" if is_terminal and done < len(items) else "\n", file=sys.stderr)
