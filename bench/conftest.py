"""Races between lodtensor and its peers, and the table of ratios that ends a run."""

import math
import statistics
from collections import defaultdict

import pytest

import lodtensor as lt
from bench.timing import turn

ROUNDS = 5

results = defaultdict(list)
notes = []


def lower_quartile(times):
    return sorted(times)[len(times) // 4]


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request):
    import torch

    before = lt.get_num_threads()
    lt.set_num_threads(request.param)
    torch.set_num_threads(request.param)
    yield request.param
    lt.set_num_threads(before)


@pytest.fixture
def race(benchmark):
    """race(group, case, ours, peers) times all in alternation, and returns the ratio.

    `peers` maps names to functions, or to objects that time their own `turn()`. A group is one
    row of targets, such as "LSTM forward (mean 2.2x, none under 1.5x)".
    """

    def run(group, case, ours, peers, flops=None):
        times = defaultdict(list)
        for _ in range(ROUNDS):
            for name, function in {"ours": ours, **peers}.items():
                times[name] += turn(function) if callable(function) else function.turn()
        best = {name: lower_quartile(each) for name, each in times.items()}
        own = best.pop("ours")
        peer = min(best, key=best.get)
        results[group].append((case, own, peer, best[peer], flops))
        benchmark.group = group
        benchmark.extra_info.update(seconds=own, peers=best, ratio=best[peer] / own)
        benchmark.pedantic(ours, rounds=3)
        return best[peer] / own

    return run


@pytest.fixture
def note():
    """Adds a line below the table."""
    return notes.append


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    write("| case | ours, us | fastest peer | its time, us | ratio | GFLOP/s |")
    write("| --- | --- | --- | --- | --- | --- |")
    for group, rows in results.items():
        ratios = [theirs / ours for _, ours, _, theirs, _ in rows]
        mean = math.exp(statistics.fmean(map(math.log, ratios)))
        write(f"| **{group}** | | | | **mean {mean:.2f}, least {min(ratios):.2f}** | |")
        for (case, ours, peer, theirs, flops), ratio in zip(rows, ratios, strict=True):
            rate = f"{flops / ours / 1e9:.0f}" if flops else ""
            times = f"{ours * 1e6:,.1f} | {peer} | {theirs * 1e6:,.1f}"
            write(f"| {case} | {times} | {ratio:.2f} | {rate} |")
    for line in notes:
        write(line)
