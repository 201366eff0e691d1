"""What tells kernels apart, Ctrl-C while they load, and the cores that they may use."""

import signal
import types

import numba
import numpy as np
import pytest

from lodtensor.jit import cache
from lodtensor.jit.cpu.threads import MAX_THREADS, container_limit
from lodtensor.jit.fingerprint import fingerprint
from lodtensor.jit.kernel import Kernel


def filling(value):
    def body(item, out):
        out[item] = value

    return Kernel(body)


def filled(kernel):
    out = np.zeros(1)
    kernel(1, out)
    return out[0]


def test_closures_of_one_name_run_their_own_code():
    assert [filled(filling(value)) for value in (2.0, 3.0, 2.0)] == [2, 3, 2]


def test_a_fingerprint_follows_all_that_is_frozen():
    def defined(body, value):
        settings = types.ModuleType("settings")
        settings.value = value
        names = {"value": value, "settings": settings, "inner": numba.njit(lambda: value)}
        return fingerprint(eval(f"lambda: {body}", names))

    bodies = ["value", "-value", "settings.value", "inner()", "(lambda: value)()"]
    values = [1, 1.0, 0.0, -0.0, np.float32(1), (1, 2), np.zeros(2000), np.eye(1, 2000, 999)[0]]
    first, second = ([defined(b, v) for b in bodies for v in values] for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_ctrl_c_waits_until_code_has_loaded(monkeypatch):
    load, finished = cache.DiskCache.load_overload, []

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        finished.append(load(*arguments))
        return finished[-1]

    before, kernel = signal.signal(signal.SIGINT, signal.default_int_handler), filling(2.0)
    monkeypatch.setattr(cache.DiskCache, "load_overload", interrupted)
    with pytest.raises(KeyboardInterrupt):
        filled(kernel)
    monkeypatch.undo()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert finished
    assert filled(kernel) == 2


V1 = {"cpu/job/cpu.cfs_quota_us": "250000", "cpu/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/a/b", {"a/b/cpu.max": "200000 100000", "a/cpu.max": "max 100000"}, 2),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "c/cpu.max": "50000 100000"}, MAX_THREADS),
        ("5:memory:/x\n4:cpu,cpuacct:/job\n0::/", V1, 3),
        ("4:cpu:/docker/1f/job", V1, 3),
        ("4:cpuset:/job", V1, MAX_THREADS),
    ],
)
def test_a_quota_counts_on_any_cgroup_above_the_process(tmp_path, membership, files, limit):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_limit(tmp_path, tmp_path / "membership") == limit
