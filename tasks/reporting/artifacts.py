"""What the stages show on a run's page in Prefect."""

import functools
from typing import Any

from prefect import artifacts

from tasks.reporting import server


def show_markdown(markdown: str, key: str) -> None:
    server.send(functools.partial(artifacts.create_markdown_artifact, markdown, key=key))


def show_link(url: str, key: str) -> None:
    server.send(functools.partial(artifacts.create_link_artifact, url, key=key))


class ProgressBar:
    """A progress artifact, created when it is first shown."""

    def __init__(self, description: str) -> None:
        self.description = description
        self.id: Any = None

    def show(self, percent: float) -> None:
        send = server.send if percent == 100 else server.send_if_idle
        send(functools.partial(self._update, percent))

    def _update(self, percent: float) -> None:
        if self.id:
            artifacts.update_progress_artifact(self.id, percent)
        else:
            self.id = artifacts.create_progress_artifact(percent, description=self.description)
