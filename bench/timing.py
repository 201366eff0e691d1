"""One contender's turn in a race. The Paddle peer uses this too, from its own environment."""

import time

TURN_SECONDS = 0.04
SETTLE_SECONDS = 0.03  # for the previous contender's threads to stop spinning
MOST_SETTLES = 100


def settle():
    """Sleep until no thread of this process is busy. ONNX Runtime's spin for longer than most."""
    for _ in range(MOST_SETTLES):
        before = time.process_time()
        time.sleep(SETTLE_SECONDS)
        if time.process_time() - before < SETTLE_SECONDS / 5:
            return


def _times(function, seconds):
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times


def turn(function):
    """The times of as many calls as fit into one turn, after some that warm caches and cores."""
    settle()
    _times(function, SETTLE_SECONDS)
    return _times(function, TURN_SECONDS)
