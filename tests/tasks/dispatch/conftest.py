import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.waiting import kill_tree

# Its events go to stderr, which pytest shows for a failed test, and so do its threads' stacks if it seems to hang.
ORCHESTRATOR = """
import faulthandler, sys
from tasks.dispatch import lease
from tpu_engine.protocol.stages import parse_job

faulthandler.dump_traceback_later(200)
jobs = [parse_job(text) for text in sys.argv[1:]]
with lease(jobs[0].recipe, jobs[0].run_dir) as workers:
    for job in jobs:
        workers.run(job, lambda event: event.event == "step" or print(repr(event), file=sys.stderr))
"""


@pytest.fixture
def orchestrator():
    """Runs jobs under one lease, in a process that a test can kill. Ask for it last, so that it ends first."""
    flows = []

    def start(*jobs):
        flows.append(subprocess.Popen([sys.executable, "-c", ORCHESTRATOR, *(job.model_dump_json() for job in jobs)]))
        return flows[-1]

    yield start
    for flow in flows:
        kill_tree(flow)


@pytest.fixture
def pool():
    """It does not wait for its threads, so that a failed test ends, and takes their hosts away."""
    threads = ThreadPoolExecutor()
    yield threads
    from tasks.dispatch import stop_local_jobs

    stop_local_jobs()
    threads.shutdown(wait=False)
