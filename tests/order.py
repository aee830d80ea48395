"""Tests that are marked `long` start first, so that a run does not end with one worker busy and the rest idle."""

import os

import pytest


@pytest.hookimpl(trylast=True)  # By then, `-m` has left out the tests that will not run.
def pytest_collection_modifyitems(items):
    """pytest-xdist gives each worker an equal run of the tests. Each run begins with its share of the long ones."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    long = [item for item in items if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    ordered = []
    for worker in range(workers):
        first = long[worker::workers]
        others = max((len(items) - len(ordered)) // (workers - worker) - len(first), 0)
        ordered += first + rest[:others]
        rest = rest[others:]
    items[:] = ordered
