"""Process 0 alone sends a logged step to metrics.jsonl, the orchestrator and the trackers."""

from collections.abc import Sequence
from typing import Any

import jax

from tpu_engine.methods.registry import training_figure
from tpu_engine.protocol.events import LogEvent, StepEvent, emit
from tpu_engine.recipe import Recipe
from tpu_engine.storage import runs
from tpu_engine.storage.rollouts import Episode
from tpu_engine.training.episode_log import log_episodes
from tpu_engine.training.metrics_file import MetricsFile
from tpu_engine.training.trackers import trackers_for


class Metrics:
    def __init__(self, recipe: Recipe, run_dir: str, resumed_at: int, steps: int, carried: Sequence[str] = ()) -> None:
        """`carried` is what `unwritten` gave when the checkpoint was saved."""
        self.recipe = recipe
        self.run_dir = run_dir
        self.steps = steps
        is_first = jax.process_index() == 0
        self.file = MetricsFile(run_dir, resumed_at, carried) if is_first else None
        self.trackers = trackers_for(recipe, run_dir, resumed_at) if is_first else []

    def log(self, row: runs.MetricsRow) -> None:
        if not self.file:
            return
        self.file.append(row)
        figure = training_figure(self.recipe, row)
        shown: dict[str, Any] = {} if figure == "loss" else {"shown_figure": figure}
        emit(StepEvent(steps=self.steps, **shown, **row))
        values = {f"train/{name}": value for name, value in row.items() if isinstance(value, int | float)}
        values |= {f"eval/{name}": value for name, value in row.get("eval", {}).items()}
        for tracker in self.trackers:
            tracker.log(row["step"], values)

    def log_episodes(self, step: int, episodes: Sequence[Episode]) -> None:
        if logged := log_episodes(self.run_dir, step, self.steps, episodes):
            for tracker in self.trackers:
                tracker.log_episodes(step, logged)

    def unwritten(self) -> list[str]:
        """Return the lines that a checkpoint must carry, so that none exists without its rows."""
        return self.file.unwritten() if self.file else []

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.finish()
        if self.file:
            self.file.close()

    def __enter__(self) -> "Metrics":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None:
                raise
            # The job's own error says more, and a stop must not pass for a crash.
            message = f"metrics.jsonl lacks its last rows until the run is resumed: {failure}"
            emit(LogEvent(level="warning", message=message[:1000]))
