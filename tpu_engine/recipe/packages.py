"""The entries of `compute.packages` must be safe to store, and to put in a requirements file."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from pydantic import AfterValidator, ValidationInfo

from tpu_engine import paths
from tpu_engine.recipe.section import anchored

MAX_LENGTH = 1000
MAX_PARENTHESES = 20  # The parser of markers recurses.
FORMS = "write NAME, NAME==1.2, NAME @ URL, or the path of a wheel"
LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}


def applies_on_hosts(requirement: Requirement, extra: str = "") -> bool:
    """Say whether a requirement's marker holds on a host, which runs Linux and this version of Python."""
    return requirement.marker is None or requirement.marker.evaluate({**LINUX, "extra": extra})


def local_wheel(requirement: Requirement) -> Path | None:
    """Return the wheel on this machine that a requirement names, if it names one."""
    url = urlsplit(requirement.url or "")
    if url.scheme != "file" or not url.path.endswith(".whl"):
        return None
    return Path(url2pathname(url.path))


def _checked(text: str, info: ValidationInfo) -> str:
    """Return the requirement in its standard spelling. No message here quotes it, since it may hold a password."""
    text = text.strip()
    if text.endswith(".whl") and paths.is_local(text):
        text = _wheel_requirement(anchored(text, info))
    if len(text) > MAX_LENGTH or text.count("(") > MAX_PARENTHESES:
        raise ValueError("it is too long for a requirement")
    try:
        requirement = Requirement(text)
        applies_on_hosts(requirement)  # A marker can parse, and still have no meaning.
    except (ValueError, SyntaxError, KeyError):
        raise ValueError(f"it is not a requirement; {FORMS}") from None
    if requirement.url:
        _check_url(requirement.url)
    if (wheel := local_wheel(requirement)) and not re.fullmatch(r"[\w.+!-]+", wheel.name):
        raise ValueError("the wheel's file must keep the name that it was built with")
    spelled = str(requirement)
    # In a requirements file these would expand a variable, join lines, or begin a comment or an option.
    if not spelled.isprintable() or re.search(r"\$\{|\\| #| -", text + spelled):
        raise ValueError(f"it holds a variable, an option, a comment or a control character; {FORMS}")
    return spelled


def _wheel_requirement(path: str) -> str:
    if not paths.is_local(path):
        raise ValueError("a wheel must be on this machine; give its absolute path")
    name, *_ = parse_wheel_filename(Path(path).name)
    return f"{name} @ {Path(path).as_uri()}"


def _check_url(text: str) -> None:
    try:
        url = urlsplit(text)
        url.port  # noqa: B018  A password with a slash in it is read as a port, which raises.
    except ValueError:
        raise ValueError("its URL is malformed") from None
    if not url.scheme:
        raise ValueError(f"its URL has no scheme; {FORMS}")
    is_ssh_login = url.scheme.endswith("ssh") and url.password is None
    if url.query or (url.username is not None and not is_ssh_login):
        raise ValueError(
            "a login or a query in its URL would be stored with the run. For a private package, make its wheel here "
            "with `pip wheel --no-deps`, and list that file: it is sent to the hosts"
        )


Package = Annotated[str, AfterValidator(_checked)]
"""A package is a requirement as pip takes it. A wheel's path becomes `NAME @ file:///PATH`."""
