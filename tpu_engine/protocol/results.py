"""The stages that run in the flow itself give these results. Their fields are keys of `result.json`."""

from typing import NotRequired, TypedDict


class Conversion(TypedDict):
    source: str
    revision: str | None
    directory: str


class GateCheck(TypedDict):
    passed: bool
    text: str


class Verdict(TypedDict):
    passed: bool
    reason: str | None
    checks: list[GateCheck]


class Publication(TypedDict):
    repo: str
    url: str
    commit: str
    tag: NotRequired[str]
