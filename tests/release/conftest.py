import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.release import archive
from tests.release.outcome import outcome


@dataclass
class Project:
    """A release's models, data, recipes and store, and what `make.py` recorded of them."""

    folder: Path
    expected: dict

    def recipe(self, name):
        return str(self.folder / f"{name}.yaml")

    def stored_recipe(self, name):
        return str(self.run_dir(name) / "recipe.yaml")

    def run_dir(self, name):
        return self.folder / "store/runs" / self.expected["runs"][name]

    def costly_files(self):
        """When each file that took a stage to make was written."""
        patterns = ["converted/**/*", "runs/*/*/scores.json"]
        patterns += [f"runs/*/*/{folder}/**/*" for folder in ("checkpoints", "model", "adapter")]
        paths = [path for pattern in patterns for path in (self.folder / "store").glob(pattern)]
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file() and path.suffix != ".lock"}

    def assert_ends_as_the_unbroken_run(self):
        unbroken = load_file(self.folder / "unbroken.safetensors")
        resumed = outcome(self.run_dir("stopped"))
        assert resumed.keys() == unbroken.keys()
        for name in unbroken:  # A step moves a weight by about 0.01, and another CPU's rounding by far less.
            np.testing.assert_allclose(resumed[name], unbroken[name], rtol=0, atol=2e-5, err_msg=name)


@pytest.fixture(params=archive.RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def project(release, tmp_path):
    archive.unpack(release, tmp_path)
    return Project(tmp_path, json.loads((tmp_path / "expected.json").read_text()))
