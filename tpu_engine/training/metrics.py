"""Where a logged step goes: metrics.jsonl, the orchestrator and W&B, from process 0 alone."""

import json
import os
import time
from typing import Any

import jax

from tpu_engine.protocol.background import Outbox
from tpu_engine.protocol.events import LogEvent, StepEvent, emit
from tpu_engine.recipe import Recipe
from tpu_engine.storage import runs, store

UPLOAD_EVERY_SECONDS = 30
WANDB_PATIENCE_SECONDS = 30


class Metrics:
    def __init__(self, recipe: Recipe, run_dir: str, resumed_at: int, steps: int) -> None:
        self.path = store.join(run_dir, "metrics.jsonl")
        self.steps = steps
        self.active = jax.process_index() == 0
        # Steps after the checkpoint are about to run again.
        earlier = [row for row in runs.read_metrics(run_dir) if row["step"] <= resumed_at]
        self.lines = [json.dumps(row) + "\n" for row in earlier]
        self.uploaded = 0.0
        self.wandb = WandbRun(recipe, run_dir) if self.active and recipe.wandb else None
        self._rewrite()

    def log(self, row: runs.MetricsRow) -> None:
        if not self.active:
            return
        self.lines.append(json.dumps(row) + "\n")
        if store.is_local(self.path):
            with open(self.path, "a") as file:
                file.write(self.lines[-1])
        elif time.monotonic() - self.uploaded > UPLOAD_EVERY_SECONDS:
            self._rewrite()
        emit(StepEvent(steps=self.steps, **row))
        if self.wandb:
            numbers = {f"train/{name}": value for name, value in row.items() if isinstance(value, int | float)}
            self.wandb.log(numbers | {f"eval/{name}": value for name, value in row.get("eval", {}).items()})

    def flush(self) -> None:
        """Call before a checkpoint, so that none exists without its rows."""
        if not store.is_local(self.path):
            self._rewrite()

    def close(self) -> None:
        self.flush()
        if self.wandb:
            self.wandb.finish()

    def _rewrite(self) -> None:
        if self.active:
            store.write_bytes(self.path, "".join(self.lines).encode())
            self.uploaded = time.monotonic()


class WandbRun:
    """The run in W&B. It is written from the background, so a service that fails or hangs costs only a warning."""

    def __init__(self, recipe: Recipe, run_dir: str) -> None:
        self.outbox = Outbox(WANDB_PATIENCE_SECONDS)
        self.run: Any = None
        self.has_warned = False
        self.outbox.send(lambda: self._start(recipe, run_dir))

    def log(self, values: dict[str, float]) -> None:
        self.outbox.send(lambda: self.run.log(values))
        self._warn_once()

    def finish(self) -> None:
        self.outbox.send(lambda: self.run.finish())
        self.outbox.flush()
        self._warn_once()

    def _start(self, recipe: Recipe, run_dir: str) -> None:
        import wandb

        assert recipe.wandb
        self.run = wandb.init(
            **recipe.wandb.model_dump(),
            id=store.digest(run_dir),
            resume="allow",
            name=recipe.name,
            config=recipe.model_dump(mode="json"),
            dir=os.environ.get("WANDB_DIR") or (run_dir if store.is_local(run_dir) else store.cache_dir("wandb")),
            settings=wandb.Settings(console="off", silent=True),
        )
        # W&B drops steps lower than its last, and a resume repeats some: so the step is a metric of ours.
        self.run.define_metric("*", step_metric="train/step")

    def _warn_once(self) -> None:
        if not self.has_warned and (problem := self.outbox.take_problem()):
            self.has_warned = True
            emit(LogEvent(level="warning", message=f"W&B may lack steps ({problem}); metrics.jsonl has them all."))
