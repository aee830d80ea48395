"""podtune outside its checkout."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


@pytest.mark.full
@pytest.mark.usefixtures("prefect_server")
@pytest.mark.long
def test_the_quickstart_runs_from_a_wheel_beside_a_tasks_py(tmp_path):
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "venv"], check=True)
    install = [UV, "pip", "install", "--quiet", "--no-deps", "--python", tmp_path / "venv"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    # It borrows this venv's libraries, but not its link to the checkout. The bare-host test installs them for real.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (tmp_path / "tasks.py").write_text("raise SystemExit('shadowed')")
    few = tmp_path / "few.jsonl"
    few.write_text("".join((ROOT / "deployments/data/tickets.eval.jsonl").read_text().splitlines(True)[:3]))
    command = [tmp_path / "venv/bin/podtune", "run", "quickstart", "--json", "--set", "train.steps=3"]
    command += ["--set", f"data.eval={few}"]
    clean = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_COMPILATION_CACHE_DIR")
    }
    result = json.loads(subprocess.run(command, cwd=tmp_path, env=clean, stdout=subprocess.PIPE, check=True).stdout)
    assert result["eval"]["tuned"]["loss"] < result["eval"]["base"]["loss"]
    assert Path(result["model_dir"]).is_relative_to(tmp_path / "podtune-store")
