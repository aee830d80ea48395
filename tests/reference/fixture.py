import os
import pickle
import subprocess
from pathlib import Path

import pytest

from tests.reference.environment import reference_python

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def reference():
    python = reference_python()
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # Its idle threads spin, which starves tests that run beside it.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([python, "-m", "tests.reference"], cwd=ROOT, env=env, **pipes) as server:

        def call(name, /, **arguments):
            server.stdin.write(pickle.dumps((name, arguments)))
            server.stdin.flush()
            error, result = pickle.load(server.stdout)
            assert error is None, error
            return result

        yield call
