"""Where the reference venv is. Only `make test-full` builds it, so a quick test may not use it, even if it is there."""

from pathlib import Path

import pytest

VENV = Path(__file__).parents[2] / ".venv-reference"
_in_quick_test = False


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    global _in_quick_test
    _in_quick_test = item.get_closest_marker("full") is None and item.nodeid.startswith("tests/")


def reference_python():
    assert not _in_quick_test, "a test that uses the reference venv must be marked `full`"
    python = VENV / "bin" / "python"
    assert python.exists(), "`make test-full` builds the reference venv"
    return python


def reference_packages():
    return next(reference_python().parents[1].glob("lib/*/site-packages"))


def trl_templates():
    """The folder of the publishers' chat templates that TRL ships."""
    return reference_packages() / "trl" / "chat_templates"
