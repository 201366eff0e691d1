"""The worker threads, and how many of them kernels use."""

import atexit
import contextlib
import functools
import math
import operator
import os
import queue
import threading
from pathlib import Path

import numba
import numpy as np

from lodtensor.jit import cache
from lodtensor.jit.cpu import sharing
from lodtensor.jit.foreign import Native

MAX_THREADS = 256
# Python sees Ctrl-C only between native calls. This many multiply-adds take a tenth of a second.
INTERRUPTIBLE_WORK = 4_000_000_000


def _quota(group: Path) -> int:
    """The cores' worth of time that one cgroup may use, under v2 or v1."""
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
            quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
            if quota > 0:
                return math.ceil(quota / period)
    return MAX_THREADS


def container_limit(
    mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The smallest quota of this process's cgroup and of those above it."""
    groups = [mount, mount / "cpu"]
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = Path(path).parts[1:]
            for root in [mount / controllers, mount / "cpu"] if controllers else [mount]:
                # A container's mount may begin below the top of the hierarchy.
                tails = (names[at:] for at in range(len(names)))
                own = next((tail for tail in tails if root.joinpath(*tail).is_dir()), ())
                groups += [root.joinpath(*own[:depth]) for depth in range(len(own) + 1)]
    return min(map(_quota, groups))


# An array, since plans read it too.
COUNT = np.array([min(numba.config.NUMBA_NUM_THREADS, container_limit(), MAX_THREADS)], np.int64)


def get_num_threads() -> int:
    """How many threads kernels use; at first, the cores that this process may use."""
    return COUNT.item(0)


def set_num_threads(count: int) -> None:
    """Use up to `count` threads, the caller's included. Other libraries are not affected."""
    if not 1 <= operator.index(count) <= MAX_THREADS:
        raise ValueError(f"set_num_threads: count must be from 1 to {MAX_THREADS}, not {count}.")
    COUNT[0] = count


@functools.cache
def _native() -> tuple[int, Native]:
    serve = cache.compile_entry(sharing.serve, numba.int64, numba.int64)
    return cache.compile_address(sharing.share, 5), serve


def prepare() -> None:
    """Compile what threads need along with the first kernel, and not for the first large batch."""
    if COUNT[0] > 1:
        _native()


class Worker(threading.Thread):
    """Serves one part in native code, and sleeps when there has been no work for a while."""

    def __init__(self, pool: "Pool", part: int) -> None:
        super().__init__(name=f"lodtensor-{part}", daemon=True)
        self.pool, self.part = pool, part
        self.wanted, self.asleep = True, False
        self.alarm: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        serve = _native()[1]
        while not self.pool.closed:
            self.wanted = False
            serve(self.pool.address, self.part)
            self.asleep = True
            if not self.wanted:
                self.alarm.get()
            self.asleep = False

    def wake(self) -> None:
        self.wanted = True
        if self.asleep:
            self.asleep = False
            self.alarm.put(None)


class Pool:
    """The board, and the workers that watch it."""

    def __init__(self) -> None:
        self.board = np.zeros((1 + MAX_THREADS) * sharing.LINE, np.int64)
        self.address = self.board.ctypes.data
        self.workers: list[Worker] = []
        self.hiring = threading.Lock()
        self.closed = False

    def hire(self, count: int) -> None:
        self.board[sharing.SHARE] = _native()[0]
        with self.hiring:
            while len(self.workers) < count and not self.closed:
                worker = Worker(self, len(self.workers) + 1)
                try:
                    worker.start()
                except RuntimeError:  # no more threads are allowed: the caller does their parts
                    return
                self.workers.append(worker)

    def close(self) -> None:
        """Stop the workers, before the interpreter frees the code that they run."""
        self.closed = True
        for worker in self.workers:
            worker.alarm.put(None)
        for worker in self.workers:
            worker.join()


_pool = Pool()


def board_for(parts: int) -> int:
    """Alert the workers for `parts` parts, and return the address of their board."""
    pool = _pool
    if len(pool.workers) < parts - 1:
        pool.hire(parts - 1)
    for worker in pool.workers[: parts - 1]:
        worker.wake()
    return pool.address


def _start_afresh() -> None:
    global _pool
    _pool = Pool()


atexit.register(lambda: _pool.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
