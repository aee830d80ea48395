from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def pool():
    """It does not wait for its threads, so that a failed test ends, and takes their hosts away."""
    threads = ThreadPoolExecutor()
    yield threads
    from tasks.dispatch import stop_local_jobs

    stop_local_jobs()
    threads.shutdown(wait=False)
