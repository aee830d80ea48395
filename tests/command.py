"""The `podtune` command, as a user runs it."""

import json
import subprocess
import sys
import time
from pathlib import Path

from tests.waiting import kill_tree

PODTUNE = Path(sys.executable).with_name("podtune")


def command_line(*words, settings=None):
    sets = [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={json.dumps(value)}")]
    return [str(word) for word in (PODTUNE, *words, *sets, "--json")]


def podtune(*words, settings=None, code=0, **options):
    """The JSON that it prints, with its stderr under that key."""
    done = subprocess.run(command_line(*words, settings=settings), capture_output=True, text=True, **options)
    return printed(done, code)


def printed(done, code):
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr or code == 1, done.stderr
    return {**json.loads(done.stdout), "stderr": done.stderr}


def killed_when(moment, *words):
    """Runs the command until `moment()` holds, then sends SIGKILL to all its processes."""
    flow = subprocess.Popen(command_line(*words), stdout=subprocess.DEVNULL)
    try:
        asked_at = time.thread_time()
        while not moment():
            assert flow.poll() is None
            time.sleep(0.005 + min(10 * (time.thread_time() - asked_at), 0.1))  # A costly look is taken less often.
            asked_at = time.thread_time()
    finally:
        kill_tree(flow)
