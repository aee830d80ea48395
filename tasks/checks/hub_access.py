"""Before anything is trained, this checks that the Hub will take the model."""

from typing import Any

from huggingface_hub import HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError

from tpu_engine.errors import BadInput
from tpu_engine.recipe.schema import Publish
from tpu_engine.storage.disk import size_text
from tpu_engine.storage.hub import within_rate_limit

REMEDY = "set HF_TOKEN to a token that may write, or run `hf auth login`"
FREE_PRIVATE_BYTES = 100 * 10**9
Account = dict[str, Any]
"""This is the Hub's answer to `whoami`. What it does not say is taken to be allowed."""


def check_access(settings: Publish) -> None:
    """Refuse what would make publishing fail, or show a private model to the world. This creates nothing."""
    account = _account()
    repo = settings.repo if "/" in settings.repo else f"{account.get('name', 'user')}/{settings.repo}"
    _check_token_scope(account, repo)
    info = _existing(repo)
    if info is None:
        _check_may_create(account, repo)
        return
    _check_may_write(repo)
    if settings.private and info.private is False:
        raise BadInput(f"publish: {repo} exists and is public; make it private, or set publish.private: false")


def storage_warning(settings: Publish, model_bytes: int) -> str | None:
    """Return a warning if the model may not fit a free account's private storage.

    Only its own repository's use is counted.
    """
    account = _account()
    owner = settings.repo.rpartition("/")[0] or account.get("name")
    if not settings.private or account.get("isPro", True) or owner != account.get("name"):
        return None
    repo = f"{owner}/{settings.repo.rpartition('/')[2]}"
    info = _existing(repo)
    used = (info.used_storage or 0) if info else 0
    if used + model_bytes <= FREE_PRIVATE_BYTES:
        return None
    return (
        f"Publishing may fail: a free Hub account has {size_text(FREE_PRIVATE_BYTES)} of private storage, old versions "
        f"included. The model takes at least {size_text(model_bytes)}, and {repo} holds {size_text(used)}. Squash "
        "that history, use a paid account, or set publish.private: false."
    )


def _account() -> Account:
    if not get_token():
        raise BadInput(f"publish: no Hub token; {REMEDY}")
    try:
        return within_rate_limit(HfApi().whoami)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise BadInput(f"publish: the Hub rejects the token; {REMEDY}") from None
        return {}  # Mirrors and proxies need not have this route.


def _existing(repo: str) -> ModelInfo | None:
    try:
        return within_rate_limit(lambda: HfApi().model_info(repo))
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 404):
            return None
        if error.response.status_code == 403:
            raise BadInput(f"publish: the token may not read {repo}; {REMEDY}") from None
        raise


def _check_token_scope(account: Account, repo: str) -> None:
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "read":
        raise BadInput(f"publish: the token is read-only; {REMEDY}")
    if "fineGrained" not in token:
        return
    scopes = token["fineGrained"].get("scoped", [])
    writable = {scope["entity"].get("name", "").lower() for scope in scopes if "repo.write" in scope["permissions"]}
    owner = repo.partition("/")[0]
    if not writable & {owner.lower(), repo.lower()}:
        raise BadInput(
            f"publish: the fine-grained token may not write to {repo}; in the Hub's settings, give it write access "
            f"to the repositories of {owner}"
        )


def _check_may_create(account: Account, repo: str) -> None:
    owner = repo.partition("/")[0]
    if "orgs" not in account or owner.lower() == account["name"].lower():
        return
    roles = {org["name"].lower(): org.get("roleInOrg") for org in account["orgs"]}
    if roles.get(owner.lower(), "read") == "read":
        raise BadInput(
            f"publish: {account['name']} may not create {repo}; ask for the right to write in {owner}, or set "
            f"publish.repo to {account['name']}/{repo.partition('/')[2]}"
        )


def _check_may_write(repo: str) -> None:
    try:
        within_rate_limit(lambda: HfApi().auth_check(repo, write=True))
    except HfHubHTTPError as error:  # Any other answer is no verdict: a mirror need not have this route.
        if error.response.status_code in (401, 403):
            raise BadInput(f"publish: the token may not write to {repo}; {REMEDY}") from None
