import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NEVER = {
    "deployments": set(),
    "flows": {"deployments", "jax", "torch"},
    "tasks": {"deployments", "flows", "jax", "torch"},
    "tpu_engine": {"deployments", "flows", "tasks", "prefect", "torch"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_imports_point_down():
    found = {(path, name) for folder in NEVER for path in (ROOT / folder).rglob("*.py") for name in imports(path)}
    wrong = {(path, name) for path, name in found if name in NEVER[path.relative_to(ROOT).parts[0]]}
    # The one exception: the reader of .bin checkpoints.
    assert not {
        (path, name) for path, name in wrong if not (name == "torch" and "weights_only=True" in path.read_text())
    }


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("tpu_engine.recipe", {"jax", "prefect", "transformers"}),
        ("flows.cli", {"jax", "prefect", "transformers", "numpy"}),
        ("flows.finetune, flows.stages", {"jax", "transformers", "datasets"}),
        ("tpu_engine.worker.handlers", {"prefect", "torch", "transformers"}),
    ],
)
def test_an_import_loads_nothing_heavy_and_opens_no_connection(modules, absent):
    program = f"""
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("network")
        raise OSError
sys.addaudithook(refuse)
import {modules}
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"network", *absent} & set(loaded.split())
