"""A user's function brings the modules beside it, and all that it is made of counts in the keys."""

import sys
import zipfile

import pytest

from tasks.checks.pinning import pin_recipe
from tests import tiny
from tests.engine import Engine
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.errors import BadInput
from tpu_engine.generation.graders import functions as graders
from tpu_engine.methods.user_imports import certain_imports
from tpu_engine.protocol.stages.evaluate import EvaluateJob
from tpu_engine.recipe import load_recipe
from tpu_engine.worker.readiness import check_ready

NOTE = {"prompt": "", "answer": None, "columns": {}}
WHEEL = "lucky-1.0-py3-none-any.whl"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def scoring(imports, value):
    return f"{imports}\ndef score(completions):\n    return [{value}]\n"


def pinned_code(folder, *functions):
    return pin_recipe(load_recipe(tiny.write_project(folder, evaluate={"metrics": list(functions)}))).code


def write_wheel(folder, number):
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("lucky.py", f"NUMBER = {number}\n")
        wheel.writestr("lucky-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: lucky\nVersion: 1.0\n")


@pytest.mark.parametrize(
    ("imports", "value"),
    [
        ("import helper", "helper.N"),
        ("from helper import *", "N"),
        ("from . import helper", "helper.N"),
        ("import kit.inner.deep", "kit.inner.deep.N"),
        ("from kit.inner import deep as d", "d.N"),
        ("import importlib", "importlib.import_module('named_in_a_string').N"),
        ("import yaml, json", "yaml.N * json.loads('1')"),
    ],
)
def test_neighbours_travel_in_the_job(tmp_path, imports, value):
    files = {
        "metric.py": scoring(imports, value),
        "helper.py": "from kit import N",
        "named_in_a_string.py": "N = 7",
        "kit/__init__.py": "from .base import N",
        "kit/base.py": "N = 7",
        "kit/inner/deep.py": "from ..base import N",
        "yaml.py": "N = 7",
        "json.py": "raise SystemExit",
        "unused.py": "a secret",
    }
    write(tmp_path, files)
    code = pinned_code(tmp_path, "metric.py:score")
    write(tmp_path, dict.fromkeys(files, "raise SystemExit"))
    assert graders.load(f"{tmp_path}/metric.py:score", code)([NOTE], [Reply("")]) == [7]
    assert f"{tmp_path}/unused.py" not in code and hasattr(sys.modules["yaml"], "safe_load")


def test_each_file_has_its_own_neighbours_and_may_be_named_as_a_library(tmp_path):
    for number in (1, 2):
        source = scoring("import helper, numpy", "numpy.sum(helper.N)")
        write(
            tmp_path / f"f{number}", {"numpy.py": source.replace("score", f"s{number}"), "helper.py": f"N = {number}"}
        )
    functions = [f"{tmp_path}/f{number}/numpy.py:s{number}" for number in (1, 2)]
    code = pinned_code(tmp_path, *functions)
    assert [graders.load(function, code)([NOTE], [Reply("")]) for function in functions] == [[1], [2]]


def test_the_libraries_of_neighbours_are_known_before_anything_runs(tmp_path):
    write(tmp_path, {"metric.py": scoring("import helper", 0), "helper.py": "import sympy\nif False: import absent"})
    assert certain_imports(f"{tmp_path}/metric.py:score", pinned_code(tmp_path, "metric.py:score")) == ["sympy"]


def test_neighbours_and_wheels_count_in_the_keys_where_they_are_imported(tmp_path):
    sections = {"evaluate": {"metrics": ["metric.py:score"]}, "compute": {"packages": [f"./{WHEEL}"]}}
    recipe = tiny.write_alignment(tmp_path, "grpo", **sections)

    def keys(helper=1, wheel=1):
        write(tmp_path, {"helper.py": f"import lucky\nN = {helper}"})
        write_wheel(tmp_path, wheel)
        job = Engine(recipe).train_job
        return job.run_dir, str(EvaluateJob.of(job).key())

    write(tmp_path, {"metric.py": scoring("import numpy", 0)})
    alone = keys()
    assert keys(helper=2, wheel=2) == alone

    write(tmp_path, {"metric.py": scoring("import helper", 0)})
    names, evaluations = zip(keys(), keys(helper=2), keys(wheel=2), keys(), strict=True)
    assert set(names) == {alone[0]} and len(set(evaluations)) == 3

    write(tmp_path, {"rewards.py": f"import helper\n{tiny.REWARDS}"})
    assert len({keys()[0], keys(helper=2)[0], keys(wheel=2)[0], keys()[0]}) == 3


def test_another_build_of_a_wheel_than_the_listed_one_does_not_score(tmp_path, monkeypatch):
    write(tmp_path, {"metric.py": scoring("import lucky", "lucky.NUMBER")})
    write_wheel(tmp_path, 1)
    zipfile.ZipFile(tmp_path / WHEEL).extractall(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    recipe = tiny.write_project(
        tmp_path, evaluate={"metrics": ["metric.py:score"]}, compute={"packages": [f"./{WHEEL}"]}
    )
    check_ready(Engine(recipe).job("evaluate"))
    write_wheel(tmp_path, 2)
    with pytest.raises(BadInput, match=r"lucky\.py in .* is not that of the listed wheel"):
        check_ready(Engine(recipe).job("evaluate"))
