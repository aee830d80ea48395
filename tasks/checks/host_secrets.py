"""This checks that the hosts will have the secrets that the recipe needs, as far as this machine can tell."""

import ast

from tasks.checks.pinning import Pinned
from tasks.dispatch.launch.tokens import require_secrets, withheld_secrets
from tasks.dispatch.targets import TARGETS
from tpu_engine.errors import BadInput


def check_secrets(pinned: Pinned) -> list[str]:
    """Refuse a listed secret that is missing, and code of the user's that reads one which is not listed.

    Hosts that last may have been given a variable by hand, so for those the second is a warning, which is returned.
    """
    compute = pinned.recipe.compute
    require_secrets(compute)
    withheld = set(withheld_secrets(compute))
    problems = [
        f"{path} reads {name}, which is set on this machine and not sent to the hosts: list it in compute.secrets"
        for path, source in pinned.code.items()
        for name in sorted(withheld & _possible_variables(source))
    ]
    target = TARGETS[compute.target]
    has_lasting_hosts = target.is_remote and not target.is_replaceable
    if problems and not has_lasting_hosts:
        raise BadInput("\n".join(problems))
    return problems


def _possible_variables(source: str) -> set[str]:
    """Return every string in a file that reads the environment, since a name may be kept in a constant first."""
    if "environ" not in source and "getenv" not in source:
        return set()
    constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return {value for value in constants if isinstance(value, str)}
