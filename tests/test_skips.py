import subprocess
import sys
from pathlib import Path

SKIPPING = """
import pytest

def test_listed():
    pytest.skip("libtpu is not installed")

@pytest.mark.skipif(True, reason="it is slow")
def test_unlisted():
    pass
"""


def test_only_a_listed_skip_passes(tmp_path):
    (tmp_path / "test_some.py").write_text(SKIPPING)
    (tmp_path / "test_none.py").write_text("import pytest\npytest.importorskip('no_such_library')")
    options = ["-p", "tests.skips", "--disable-plugin-autoload", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options, "--rootdir", tmp_path, "-c", "/dev/null", tmp_path]
    shown = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout
    assert "1 skipped, 2 errors" in shown and "not listed in tests/skips.py: it is slow" in shown, shown
