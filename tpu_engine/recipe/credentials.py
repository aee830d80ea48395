"""Recipes, logs and episodes are stored and shown, so secrets are recognised here, to be refused or masked."""

import os
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

TOKENS = ("HF_TOKEN", "WANDB_API_KEY")  # The hosts get these without being listed.
SHORTEST_MASKED = 8  # A shorter value would be found in ordinary text, which would give it away.
_SECRET_NAME = re.compile(
    r"(TOKEN|KEY|SECRET|PASSWORD|PASSWD|PASSPHRASE|(^|_)PASS|_PWD|_PAT)(_?\d+)?$", flags=re.IGNORECASE
)
_IS_GIVEN = r"""(["']?\s{0,9}=|["']\s{0,9}:|: )\s{0,9}["']?"""  # This matches `a=b`, `"a": "b"` and `a: b`.
_FORMS = {
    "a login": [
        r"https?://[^\s/@]{1,2000}@",  # A token may stand for the user.
        r"://[^\s/:@]{0,200}:(?!\d+/)\S{1,500}@",
        r"(^|[\s=,;])[\w.-]{1,200}:[^\s/@]{1,500}@(?!sha256:)\w",
    ],
    "a password": [
        rf"(password|passwd|passphrase|secret|(?<![a-z])(pass|pwd)){_IS_GIVEN}[^\s\"';&]",
        r"--(password|passwd|secret|token|api-?key) +[^\s-]",
    ],
    "a token": [
        r"[?&;#]([\w.-]{0,50}(token|key|signature|credential)|sig|auth|code)=[^\s&]",
        # A short value, or one that is no plain word, is a setting: `eos_token=</s>`, `sort_key=name`.
        rf"(token|key|credentials?|authorization|auth){_IS_GIVEN}[\w+][\w+/.=~-]{{7}}",
        r"\b(bearer|basic) +[\w+/.=~-]{8}",
        r"(?<![\w/.-])(?-i:hf_[A-Za-z0-9]{30}|gh[opsu]_\w{30}|github_pat_|glpat-|sk-[\w-]{20}|xox[abp]-)",
        r"(?<![\w/.-])(?-i:AKIA[A-Z0-9]{16}|AIza[\w-]{35}|ya29\.)",
        r"hooks\.slack\.com/services/|discord\.com/api/webhooks/",
    ],
    "a private key": [r"PRIVATE KEY-----"],
}


def secret_in(text: str) -> str | None:
    """Name the kind of secret that the text holds, such as "a login", if its spelling gives one away."""
    for kind, patterns in _FORMS.items():
        if any(re.search(pattern, text, flags=re.IGNORECASE) for pattern in patterns):
            return kind
    return None


def secret_of_variable(name: str, value: str) -> str | None:
    """Name the kind of secret that an environment variable holds, going by its name or by its value."""
    return "a secret" if _SECRET_NAME.search(name) else secret_in(value)


def redacted(text: str, secrets: Sequence[str]) -> str:
    """Replace the tokens and the named secrets in a text with their names, since a library may print one in an error.

    Output comes a line at a time, so each line of a value is looked for alone. One value may hold another, so the
    longest goes first.
    """
    names = {line.strip(): name for name in (*secrets, *TOKENS) for line in os.environ.get(name, "").splitlines()}
    for line in sorted(names, key=len, reverse=True):
        if len(line) >= SHORTEST_MASKED:
            text = text.replace(line, f"<{names[line]}>")
    return text


def _only_a_name(text: str) -> str:
    """Refuse anything but a variable's name. The message does not quote it, since it may be the secret itself."""
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", text) or secret_in(text):
        raise ValueError("give only the variable's name, and keep its value in the environment or in a Secret block")
    return text


SecretName = Annotated[str, AfterValidator(_only_a_name)]
"""A secret's name is that of the environment variable which holds it."""
