"""Threads, forks, signals, and the disk cache, each in a process of its own."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import lodtensor as lt
from lodtensor.jit.cpu.threads import MAX_THREADS, container_limit

ROOT = Path(lt.__file__).parent.parent
PRELUDE = """
import os, sys, threading, time
import numpy as np
import lodtensor as lt
layer = lt.nn.LSTM(64, 64, rng=0)
x = lt.LoDTensor.from_lengths(np.sin(np.arange(2016 * 64.0)).reshape(-1, 64), range(64))
def result(*_):
    return float(layer(x)[0].data.sum(dtype=float))
"""
COUNT_COMPILES = """
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    print(result())
print(len(recorder.buffer))
"""


def start(script, root=ROOT, **environment):
    environment = {
        **os.environ,
        "PYTHONPATH": str(root),
        **{k: str(v) for k, v in environment.items()},
    }
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.Popen(command, env=environment, cwd=root, stdout=subprocess.PIPE, text=True)


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0
    return output.split()


def run(script, **options):
    return finish(start(script, **options))


@pytest.fixture(scope="module")
def expected():
    namespace = {}
    exec(PRELUDE, namespace)
    return str(namespace["result"]())


@pytest.fixture(scope="module")
def filled(tmp_path_factory, expected):
    """A cache that three processes filled at once, after a fourth was killed while compiling."""
    folder = tmp_path_factory.mktemp("cache")
    victim = start("result()", LODTENSOR_CACHE_DIR=folder)
    while victim.poll() is None and not list(folder.glob("*/*.bin")):
        time.sleep(0.02)
    victim.kill()
    victim.communicate()
    racers = [start("print(result())", LODTENSOR_CACHE_DIR=folder) for _ in range(3)]
    assert [finish(each) for each in racers] == [[expected]] * 3
    return folder


def test_the_next_process_compiles_nothing(filled, expected):
    assert run(COUNT_COMPILES, LODTENSOR_CACHE_DIR=filled) == [expected, "0"]
    assert all(each.stat().st_mode & 0o077 == 0 for each in filled.rglob("*"))


def test_damaged_cache_files_are_replaced(filled, expected, tmp_path):
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    for at, path in enumerate(sorted(tmp_path.glob("*/*.bin"))):
        content = path.read_bytes()
        path.write_bytes([b"", content[:999], content[:-9] + b"bit rot!!"][at % 3])
    assert run("print(result())", LODTENSOR_CACHE_DIR=tmp_path) == [expected]
    assert run(COUNT_COMPILES, LODTENSOR_CACHE_DIR=tmp_path) == [expected, "0"]


def test_a_cache_that_others_can_write_is_not_trusted(filled, tmp_path):
    shutil.copytree(filled, tmp_path, dirs_exist_ok=True)
    next(tmp_path.iterdir()).chmod(0o777)
    assert run("print(lt.jit.cache.folder())", LODTENSOR_CACHE_DIR=tmp_path) == ["None"]


def test_an_upgrade_that_changes_a_kernel_takes_effect(filled, expected, tmp_path):
    shutil.copytree(ROOT / "lodtensor", tmp_path / "lodtensor")
    source = tmp_path / "lodtensor/jit/math.py"
    source.write_text(source.read_text().replace("x.of(1) / scale", "x.of(0) / scale"))
    shutil.copytree(filled, tmp_path / "cache")
    assert run("print(result())", root=tmp_path, LODTENSOR_CACHE_DIR=tmp_path / "cache") == ["0.0"]


def test_eight_threads_and_a_fork_during_the_first_compile_with_nowhere_to_write(
    expected, tmp_path
):
    (tmp_path / "home").touch()  # nothing can be made below a file, even by root
    script = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(8) as pool:
            jobs = [pool.submit(result) for _ in range(32)]
            time.sleep(0.5)
            if (child := os.fork()) == 0:
                print(result(), flush=True)
                os._exit(0)
        os.waitpid(child, 0)
        print(*{job.result() for job in jobs})
    """
    places = dict.fromkeys(["LODTENSOR_CACHE_DIR", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"], "")
    assert run(script, HOME=tmp_path / "home", **places) == [expected] * 2


def test_fork_and_spawn_after_threaded_use(expected):
    script = """
        import multiprocessing
        lt.set_num_threads(2)
        result()
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as pool:
                print(*{float(y.data.sum(dtype=float)) for y, _ in pool.map(layer, [x] * 4)})
    """
    assert run(script) == [expected] * 2


def test_more_threads_than_cores_leave_other_libraries_alone(expected):
    script = """
        import torch
        torch.set_num_threads(3)
        wide, alone = lt.nn.LSTM(64, 512, rng=0), x[63:]
        before = wide(alone)[0].data
        lt.set_num_threads(32)
        print(result(), (wide(alone)[0].data == before).all(), torch.get_num_threads())
    """
    assert run(script) == [expected, "True", "3"]


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, MAX_THREADS),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, MAX_THREADS),
    ],
)
def test_a_containers_cpu_limit(files, limit, tmp_path):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert container_limit(tmp_path) == limit


def test_ctrl_c_stops_a_long_call(expected):
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        step = lt.cell(lambda w, x, h: ((), lt.tanh(h @ w + x)))
        w, start = lt.parameter(np.eye(2048, dtype="f")), np.zeros(2048)
        steps = lambda count: lt.LoDTensor.from_lengths(np.zeros(count, "f"), [count])
        step(w, steps(1), init=start)
        try:
            print("started", flush=True)
            step(w, steps(10**8), init=start)  # hours of work
        except KeyboardInterrupt:
            print(result())
    """
    process = start(script)
    assert process.stdout.readline() == "started\n"
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert finish(process) == [expected]


def test_streaming_keeps_memory_flat():
    script = """
        import resource
        state, row = None, np.ones((1, 64), "f")
        for count in (5_000, 100_000):
            for _ in range(count):
                _, state = layer.step(row, state)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    before, after = map(int, run(script))
    assert after - before < 1024


def test_vector_code_stays_inside_its_buffers():
    script = """
        import ctypes, mmap
        def fenced(shape, dtype=float):
            # An array with an unreadable page right behind it.
            size = int(np.prod(shape)) * np.dtype(dtype).itemsize
            room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
            fence = ctypes.c_void_p(pages.ctypes.data + room)
            assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
            return pages[room - size : room].view(dtype).reshape(shape)
        from lodtensor.jit.cpu import recycling
        recycling.LEAST_BYTES, recycling.aligned, recycling.zeros = 0, fenced, fenced
        for size in (1, 7, 19):
            layer = lt.nn.LayerNormLSTM(size, size, dtype=np.float64)
            vars(layer).update({k: fenced(v.shape) for k, v in layer.state_dict().items()})
            x = lt.LoDTensor.from_lengths(fenced((9, size)), [2, 7])
            def loss(layer, x):
                y = layer(x, (fenced((1, 2, size)),) * 2)[0] @ fenced((size, size))
                y = lt.sequence_reverse(lt.sequence_softmax(lt.tanh(y)))
                return lt.sum(lt.sequence_pool(y, "max") + lt.sequence_pool(y, "sum"))
            print(np.isfinite(lt.value_and_grad(loss, (0, 1))(layer, x)[0].item()))
    """
    assert run(script) == ["True"] * 3
