"""The user's tools, environment and graders are tried on this machine, in a process of their own, before any lease."""

import os
import subprocess
import sys

from tasks.dispatch.targets import TARGETS
from tpu_engine.errors import BadInput
from tpu_engine.methods.trial import EXIT_OF_THE_MACHINE, Trial
from tpu_engine.methods.user_imports import sampling_code
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.credentials import redacted
from tpu_engine.storage.model_files import PinnedModel


def try_user_code(job: TrainJob, model: PinnedModel) -> list[str]:
    """Refuse code that fails. If the hosts may have what this machine lacks, return a warning instead."""
    if not (job.train_data and sampling_code(job.recipe)) or job.finished():
        return []
    return _try(Trial(recipe=job.recipe, code=job.code, tokenizer_folder=str(model.side_folder()), rows=job.train_data))


def try_filters(recipe: Recipe, names: list[str], questions: str, runs_here: bool) -> list[str]:
    """Try the user's graders on the first of a generating source's questions, in the same way."""
    return _try(Trial(recipe=recipe, code=recipe.code, rows=questions, filters=names), runs_here)


def _try(trial: Trial, runs_here: bool = False) -> list[str]:
    compute = trial.recipe.compute
    runs_elsewhere = (TARGETS[compute.target].is_remote or compute.python) and not runs_here
    tried = subprocess.run(
        [sys.executable, "-P", "-m", "tpu_engine.methods.trial"],
        input=trial.model_dump_json(),
        env={**compute.env, **os.environ} if runs_elsewhere else {**os.environ, **compute.env},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    if tried.returncode == 0:
        return []
    problem = redacted(tried.stdout.strip() or tried.stderr.strip()[-1000:], compute.secrets)
    if runs_elsewhere and tried.returncode != BadInput.exit_code:
        return [f"Your code could not be tried on this machine, so the hosts are the first to run it: {problem}"]
    remedy = ". Install or provide what it needs" if tried.returncode == EXIT_OF_THE_MACHINE else ""
    raise BadInput(f"in a trial before training, {problem}{remedy}")
