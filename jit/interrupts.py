"""Holding Ctrl-C back from code that cannot survive an exception."""

# `signal` takes microseconds to find that a handler is no enum, which an optimizer's step notices.
import _signal as signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a SIGINT only after the block. It also decorates functions, and may be nested.

    LLVM calls back into Python while it compiles and loads, and crashes if that raises.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield  # no exception can arrive here
        return
    arrivals: list[FrameType | None] = []
    try:
        signal.signal(signal.SIGINT, lambda number, frame: arrivals.append(frame))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrivals:
            handler(signal.SIGINT, arrivals[0])
