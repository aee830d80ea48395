"""The examples of docs/extending.md, taken from that page so that what is tested is what users copy."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/extending.md"
MUON = "muon.py:muon"
SIMPO = "simpo.py:SIMPO"


def write_examples(folder):
    """Write each Python block whose first line is a comment with its file's name."""
    for source, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        Path(folder, name).write_text(source)
