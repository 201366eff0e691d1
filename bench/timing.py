"""One contender's turn in a race. The Paddle peer uses this too, from its own environment."""

import time

TURN_SECONDS = 0.04
SETTLE_SECONDS = 0.03  # for the previous contender's threads to stop spinning


def turn(function):
    """The times of as many calls as fit into one turn, after one that warms the caches."""
    time.sleep(SETTLE_SECONDS)
    function()
    times, end = [], time.perf_counter() + TURN_SECONDS
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return times
