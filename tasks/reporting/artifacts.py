"""The stages show these artifacts on a run's page in Prefect."""

import functools
from typing import Any

from prefect import artifacts

from tasks.reporting import server

DESCRIPTIONS = {  # Each artifact's key has a description.
    "converted-model": "The source model, and where its converted weights are.",
    "data-audit": "What will be trained on, and what was dropped.",
    "plan": "Whether the run fits its slice, and with which settings.",
    "bench": "The training step, timed on the workers",
    "training": "The loss and the speed at some of the steps.",
    "export": "The exported files, as they were read back and checked.",
    "evaluation": "Scores and answers, before and after.",
    "judge": "The judge's verdicts on the tuned model's answers.",
    "gate": "Each of the gate's checks.",
    "published-model": "The model on the Hub.",
    "report": "The verdict, the curves and the scores of the whole run.",
    "sweep": "The sweep's runs by rank, with their curves.",
}


def show_markdown(markdown: str, key: str) -> None:
    server.send(functools.partial(artifacts.create_markdown_artifact, markdown, key=key, description=DESCRIPTIONS[key]))


def show_link(url: str, key: str) -> None:
    server.send(functools.partial(artifacts.create_link_artifact, url, key=key, description=DESCRIPTIONS[key]))


class ProgressBar:
    """This progress artifact is created when it is first shown."""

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
