"""A user's code is made of its files, the modules beside those, and the wheels that they import."""

import ast
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tpu_engine.errors import BadInput
from tpu_engine.generation.graders.loading import load_graders
from tpu_engine.methods.registry import agent_of, method_of
from tpu_engine.methods.user_method import summarise
from tpu_engine.protocol.job import Wheels
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.packages import local_wheel
from tpu_engine.recipe.user_code import CodeSummary, is_users
from tpu_engine.storage import store
from tpu_engine.storage.user_modules import UserFile


def user_functions(recipe: Recipe) -> list[str]:
    """List each FILE.py:NAME that the recipe's jobs run: its metrics, `sampling_code`, its method and its optimizer."""
    return [*filter(is_users, recipe.evaluate.metrics), *sampling_code(recipe), *recipe.training_code().values()]


def sampling_code(recipe: Recipe) -> list[str]:
    """List the FILE.py:NAME of each reward, of each tool and of the environment."""
    agent = agent_of(recipe)
    return [*filter(is_users, method_of(recipe).graders(recipe)), *(agent.agent_code if agent else [])]


def load_sampling_code(recipe: Recipe) -> dict[str, Any]:
    """Return what each reward, each tool and the environment stand for."""
    return load_graders([*method_of(recipe).graders(recipe), *sampling_code(recipe)], recipe)


def filter_code(recipe: Recipe) -> list[str]:
    """List the FILE.py:NAME of each grader that chooses among generated answers."""
    return list(filter(is_users, recipe.filters()))


def read_wheels(recipe: Recipe, code: dict[str, str]) -> Wheels:
    """Return the wheels of `compute.packages`, if the recipe's functions import one, or its own harness tasks may."""
    libraries = {name for file in _named_files(recipe, code) for name in file.libraries}
    has_own_tasks = bool(recipe.evaluate.tasks and recipe.evaluate.task_folder)
    if not (libraries or has_own_tasks):
        return {}
    wheels: Wheels = {}
    for requirement in map(Requirement, recipe.compute.packages):
        if path := local_wheel(requirement):
            wheels[canonicalize_name(requirement.name)] = _wheel_files(path)
    return wheels if has_own_tasks or _provides(wheels, libraries) else {}


def _wheel_files(path: Path) -> dict[str, int]:
    """List what a wheel installs. Its own bytes would not do, since they differ each time that it is built."""
    try:
        with zipfile.ZipFile(path) as wheel:
            members = wheel.infolist()
    except (OSError, zipfile.BadZipFile) as error:
        raise BadInput(f"compute.packages: cannot read {path}: {getattr(error, 'strerror', error)}") from None
    return {file.filename: file.CRC for file in members if not (file.is_dir() or ".dist-info/" in file.filename)}


def _provides(wheels: Wheels, libraries: set[str]) -> bool:
    top_level = {name.partition("/")[0].partition(".")[0] for files in wheels.values() for name in files}
    return not top_level.isdisjoint(libraries)


def code_digests(recipe: Recipe, code: dict[str, str], wheels: Wheels) -> dict[str, str]:
    """Give each named file a digest of all that it runs. One wheel may import another, so they count together."""
    digests = {}
    for file in _named_files(recipe, code):
        used_wheels = wheels if _provides(wheels, file.libraries) else {}
        is_alone = not (file.neighbours or used_wheels)  # Stored runs are named by such a file's own digest.
        digests[file.path] = store.digest(file.source if is_alone else [file.source, file.neighbours, used_wheels])
    return digests


def summarise_code(recipe: Recipe, wheels: Wheels) -> CodeSummary:
    """Note what a run must remember of the user's method and optimizer in a pinned recipe."""
    by_path = code_digests(recipe, recipe.code, wheels)
    digests = {key: by_path[name.rpartition(":")[0]] for key, name in recipe.training_code().items()}
    method = summarise(method_of(recipe), recipe) if is_users(recipe.method) else None
    return CodeSummary(digests=digests, method=method)


def _named_files(recipe: Recipe, code: dict[str, str]) -> list[UserFile]:
    return [
        UserFile(function.rpartition(":")[0], code.get) for function in user_functions(recipe) + filter_code(recipe)
    ]


def certain_imports(function: str, code: dict[str, str]) -> list[str]:
    """List the libraries that FILE.py:FUNCTION imports at the top of its body, its file or that file's neighbours.

    An import under `try` or `if` does not count, since the code may do without it.
    """
    path, _, name = function.rpartition(":")

    def unconditional(file: str, tree: ast.Module) -> Iterable[ast.AST]:
        yield from tree.body
        for node in tree.body:
            if file == path and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                yield from node.body

    return sorted(UserFile(path, code.get, unconditional).libraries)
