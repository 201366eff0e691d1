import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import lodtensor as lt

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/cuda on a card, not simulated")
    parser.addoption("--no-pool", action="store_true", help="with --gpu, allocate each array apart")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def threads():
    """Sets the number of threads for one test."""
    before = lt.get_num_threads()
    yield lt.set_num_threads
    lt.set_num_threads(before)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c():
    """A background job ignores it, and the tests that press it would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
