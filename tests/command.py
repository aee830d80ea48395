"""The `podtune` command, as a user runs it."""

import json
import subprocess
import sys
from pathlib import Path

PODTUNE = Path(sys.executable).with_name("podtune")


def command_line(*words, settings=None):
    sets = [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={json.dumps(value)}")]
    return [str(word) for word in (PODTUNE, *words, *sets, "--json")]


def podtune(*words, settings=None, code=0, **options):
    """The JSON that it prints, with its stderr under that key."""
    done = subprocess.run(command_line(*words, settings=settings), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr or code == 1, done.stderr
    return {**json.loads(done.stdout), "stderr": done.stderr}
