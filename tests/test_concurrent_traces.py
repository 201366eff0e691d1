"""Traces that are open at the same time, in several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.testing import assert_array_equal

import lodtensor as lt
from lodtensor.core.graph import Recorder
from lodtensor.core.tensor import Spec


def test_each_trace_keeps_its_own_symbols():
    turn, both_open = threading.Lock(), threading.Barrier(2, timeout=60)

    def stacked(_):
        with Recorder() as trace:
            x = trace.input(Spec((trace.conditions.new(2, is_free=True), 37), np.dtype("f")))
            try:
                with turn:
                    return lt.stack([x, x]).shape[::2]
            finally:
                both_open.wait()

    with ThreadPoolExecutor(2) as pool:
        assert_array_equal(list(pool.map(stacked, range(2))), [(2, 37)] * 2)
