"""A finding is the outcome of one check.

`podtune pod doctor` lists findings, and a run acts on them before it asks for hosts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tpu_engine.errors import BadInput
from tpu_engine.protocol.events import LogEvent, OnEvent


@dataclass(frozen=True)
class Finding:
    where: str
    check: str
    ok: bool  # If true, a run can go ahead.
    detail: str
    is_warning: bool = False  # If true, the run goes ahead at some cost or risk.

    @classmethod
    def warning(cls, where: str, check: str, detail: str) -> "Finding":
        return cls(where, check, True, detail, is_warning=True)

    def __str__(self) -> str:
        return f"{self.where}, {self.check}: {self.detail}"


def act_on(findings: Sequence[Finding], on_event: OnEvent) -> None:
    """Report the findings, and refuse to go on after a failure."""
    for finding in findings:
        if finding.ok:
            on_event(LogEvent(level="warning" if finding.is_warning else "info", message=str(finding)))
    if failures := [str(finding) for finding in findings if not finding.ok]:
        raise BadInput("\n".join(failures))
