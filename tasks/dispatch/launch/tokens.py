"""Tokens and `compute.secrets` come from the environment or from Prefect Secret blocks.

They go to the hosts, and into no log.
"""

import contextlib
import json
import netrc
import os
import re
from collections.abc import Sequence

from tasks.reporting import server
from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.compute import Compute
from tpu_engine.recipe.credentials import TOKENS, secret_of_variable

SETTINGS = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "WANDB_BASE_URL", "WANDB_MODE", "WANDB_ENTITY")
OWN_ACCESS = re.compile(r"(?i).*_proxy|FSSPEC_GCS.*")  # A host has its own way to the network and to the bucket.


def block_name(variable: str) -> str:
    """Name the Secret block for a variable, in the few characters that Prefect allows."""
    return variable.lower().replace("_", "-")


def load_tokens(secrets: Sequence[str]) -> None:
    """Put in this process's environment, from Secret blocks, the tokens and the named secrets that it lacks.

    The Hub's client, datasets, W&B and the jobs each look for them there.
    """
    from prefect.blocks.system import Secret

    if server.is_silent():  # It has gone since a chain's first run, which loaded them.
        return
    for variable in (*TOKENS, *secrets):
        with contextlib.suppress(ValueError):  # There is no such block.
            if not os.environ.get(variable):
                value = Secret.load(block_name(variable)).get()  # type: ignore[union-attr]
                os.environ[variable] = value if isinstance(value, str) else json.dumps(value)  # A block may hold JSON.


def tokens(secrets: Sequence[str] = ()) -> dict[str, str]:
    """Return the tokens and the named secrets that this machine has, including the token that `hf auth login` left."""
    from huggingface_hub import get_token

    found = {name: os.environ.get(name) for name in (*TOKENS, *secrets)} | {"HF_TOKEN": get_token()}
    return {name: value for name, value in found.items() if value}


def require_secrets(compute: Compute) -> None:
    """Refuse a recipe that lists a secret which this machine does not have."""
    found = tokens(compute.secrets) if compute.secrets else {}
    problems = [
        f"compute.secrets: {name} has no value. Set it in the environment of the command or the Prefect worker, or "
        f"make a Secret block named {block_name(name)}"
        for name in compute.secrets
        if name not in found
    ]
    if problems:
        raise BadInput("\n".join(problems))


def withheld_secrets(compute: Compute) -> list[str]:
    """Name this machine's variables that look like secrets, and that hosts or a rehearsal of them do not get."""
    if not compute.is_for_hosts:
        return []
    given = {*TOKENS, *SETTINGS, *compute.secrets, *compute.env}
    others = {name: value for name, value in os.environ.items() if not (name in given or OWN_ACCESS.fullmatch(name))}
    return sorted(name for name, value in others.items() if value and secret_of_variable(name, value))


def with_secrets_hint(message: str, compute: Compute) -> str:
    """Add the remedy to a job's error, if that names a secret which the job did not get."""
    words = set(re.findall(r"\w+", message))
    named = ", ".join(name for name in withheld_secrets(compute) if name in words)
    if not named:
        return message
    return f"{message}\nHosts and their rehearsals get this machine's {named} only if it is listed in compute.secrets."


def host_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in SETTINGS if name in os.environ}


def load_wandb_key(recipe: Recipe) -> None:
    """If the recipe needs a key and the environment has none, put there the one that `wandb login` left."""
    if not recipe.wandb or os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").rpartition("//")[2].strip("/")
    try:
        logged_in = netrc.netrc(os.environ.get("NETRC")).authenticators(host)
    except (OSError, netrc.NetrcParseError):
        logged_in = None
    if not logged_in:
        raise BadInput("wandb: no API key; set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline")
    _, _, key = logged_in
    os.environ["WANDB_API_KEY"] = key  # Remote hosts get their tokens from the environment.
