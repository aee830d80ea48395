"""This checks that the hosts will have the libraries that the recipe needs, as far as this machine can tell."""

from importlib import metadata

from packaging.utils import canonicalize_name

from tasks.checks.pinning import Pinned
from tasks.dispatch import check_target
from tasks.dispatch.launch.libraries import extras_for, installation_files, pinned_versions
from tasks.dispatch.targets import target_for
from tpu_engine.errors import BadInput
from tpu_engine.methods.user_imports import certain_imports
from tpu_engine.recipe.user_code import is_users
from tpu_engine.storage import store
from tpu_engine.worker.installed import unmet_requirements


def check_libraries(pinned: Pinned, functions: list[str]) -> None:
    """Check for hosts that are to run these functions. They check for themselves too, but only once they are billed."""
    recipe = pinned.recipe
    compute = check_target(recipe)
    target = target_for(compute)
    if not target.is_remote or compute.python:
        return
    extras = extras_for(recipe)
    installation_files(compute, extras)  # It reads the wheels.
    pins = pinned_versions(extras)
    if conflicts := unmet_requirements(compute.packages, pins):
        raise BadInput(
            "compute.packages: hosts get podtune's own libraries at this machine's versions, and it does not meet "
            f"{', '.join(conflicts)}. Install that version here too, or ask for none"
        )
    if not target.is_replaceable:  # Hosts that last may have been given more by hand.
        return
    if not compute.packages and "PYTHONPATH" not in compute.env:  # What a package provides is not known until then.
        _check_imports(pinned, functions, set(pins))
    folder = recipe.evaluate.task_folder
    if recipe.evaluate.tasks and store.is_local(folder or ""):
        from tpu_engine.evaluation.harness_tasks import find_tasks

        find_tasks(recipe.evaluate, folder)


def _check_imports(pinned: Pinned, functions: list[str], installed: set[str]) -> None:
    for function in filter(is_users, functions):
        modules = certain_imports(function, pinned.code)
        providers = metadata.packages_distributions() if modules else {}
        for module in modules:
            packages = [canonicalize_name(name) for name in providers.get(module, [])]
            if installed.isdisjoint(packages):
                entry = f"{packages[0]}=={metadata.version(packages[0])}" if packages else "its package"
                raise BadInput(f"{function} imports {module}, which the hosts lack: list {entry} in compute.packages")
