"""Races between lodtensor and its peers, and the table of ratios that ends a run."""

import statistics
from collections import defaultdict
from typing import NamedTuple

import pytest

import lodtensor as lt
from bench import timing

ROUNDS = 5


class Result(NamedTuple):
    case: str
    own: float
    peer: str
    theirs: float
    flops: float | None
    copy: float | None  # the time to move the case's bytes once

    @property
    def ratio(self):
        return self.theirs / self.own

    def __str__(self):
        rate = f"{self.flops / self.own / 1e9:.0f} GFLOP/s" if self.flops else ""
        rate = f"{self.own / self.copy:.2f} copies" if self.copy else rate
        times = f"{self.own * 1e6:,.1f} | {self.peer} | {self.theirs * 1e6:,.1f}"
        return f"| {self.case} | {times} | {self.ratio:.2f} | {rate} |"


results = defaultdict(list)
notes = []


@pytest.fixture(params=[1, 2], ids=["1thread", "2threads"])
def threads(request):
    import torch

    before = lt.get_num_threads()
    lt.set_num_threads(request.param)
    torch.set_num_threads(request.param)
    yield request.param
    lt.set_num_threads(before)


@pytest.fixture
def short_turns(monkeypatch):
    """For hundreds of races whose calls mostly take well under a millisecond."""
    monkeypatch.setitem(globals(), "ROUNDS", 3)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0.01)
    monkeypatch.setattr(timing, "SETTLE_SECONDS", 0.01)


@pytest.fixture
def race(benchmark):
    """race(group, case, ours, peers) times all in alternation, and returns the ratio.

    `peers` maps names to functions, or to objects that time their own `turn()`. A group is one
    row of targets, such as "LSTM forward (mean 2.2x, none under 1.5x)".
    """

    def run(group, case, ours, peers, flops=None, copy=None):
        contenders = {"ours": ours, **peers, **({"copy": copy} if copy else {})}
        times = defaultdict(list)
        for _ in range(ROUNDS):
            for name, each in contenders.items():
                times[name] += timing.turn(each) if callable(each) else each.turn()
        quartiles = {name: sorted(each)[len(each) // 4] for name, each in times.items()}
        peer = min(peers, key=quartiles.get)
        own, theirs, copied = map(quartiles.get, ("ours", peer, "copy"))
        results[group].append(Result(case, own, peer, theirs, flops, copied))
        if not benchmark.extra_info:  # the fixture takes one function for each test
            benchmark.group = group
            benchmark.pedantic(ours, rounds=1)
        benchmark.extra_info[case] = quartiles
        return theirs / own

    return run


@pytest.fixture
def note():
    """Adds a line below the table."""
    return notes.append


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    write("| case | ours, us | fastest peer | its time, us | ratio | our rate |")
    write("| --- | --- | --- | --- | --- | --- |")
    for group, rows in results.items():
        ratios = [row.ratio for row in rows]
        summary = f"mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
        met = sum(row.ratio >= 2 or row.own <= 1.25 * (row.copy or 0) for row in rows)
        count = f"{met} of {len(rows)} meet it" if any(row.copy for row in rows) else ""
        write(f"| **{group}** | | | | **{summary}** | {count} |")
        for row in rows:
            write(str(row))
    for line in notes:
        write(line)
