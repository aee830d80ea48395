"""W&B and TensorBoard draw a run's curves, and show its logged episodes."""

import math
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any, Protocol

from tpu_engine.protocol.background import Outbox
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.recipe import Recipe
from tpu_engine.storage import store
from tpu_engine.storage.rollouts import Episode, transcript

PATIENCE_SECONDS = 30
COPY_EVERY_SECONDS = 30


class Tracker(Protocol):
    name: str

    def start(self) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def log_episodes(self, step: int, episodes: list[Episode]) -> None: ...

    def finish(self) -> None: ...


class WandbTracker:
    name = "W&B"

    def __init__(self, recipe: Recipe, run_dir: str) -> None:
        self.recipe = recipe
        self.run_dir = run_dir
        self.run: Any = None

    def start(self) -> None:
        import wandb

        assert self.recipe.wandb
        folder = self.run_dir if store.is_local(self.run_dir) else store.cache_dir("wandb")
        self.run = wandb.init(
            **self.recipe.wandb.model_dump(),
            id=store.digest(self.run_dir),
            resume="allow",
            name=self.recipe.name,
            config=self.recipe.model_dump(mode="json", exclude={"compute": {"env"}}),  # Not every secret can be told.
            dir=os.environ.get("WANDB_DIR") or folder,
            settings=wandb.Settings(console="off", silent=True),
        )
        # W&B drops steps lower than its last, and a resume repeats some: so the step is a metric of ours.
        self.run.define_metric("*", step_metric="train/step")

    def log(self, step: int, values: dict[str, float]) -> None:
        self.run.log(values)

    def log_episodes(self, step: int, episodes: list[Episode]) -> None:
        import wandb

        rows = [[step, each["group"], each["reward"], transcript(each["messages"])] for each in episodes]
        table = wandb.Table(columns=["step", "group", "reward", "conversation"], data=rows)
        self.run.log({"episodes": table, "train/step": step})

    def finish(self) -> None:
        self.run.finish()


class TensorBoardTracker:
    """Each try writes an event file on its host, and copies it into the run, since a bucket cannot be appended to."""

    name = "TensorBoard"

    def __init__(self, run_dir: str, resumed_at: int) -> None:
        self.target = store.join(run_dir, "tensorboard")
        self.resumed_at = resumed_at
        self.copied_at = -math.inf

    def start(self) -> None:
        from tensorboardX import SummaryWriter

        self.folder = tempfile.mkdtemp()
        # TensorBoard then forgets the steps that an earlier try logged after its last checkpoint.
        self.writer = SummaryWriter(self.folder, purge_step=self.resumed_at + 1, filename_suffix=f".{os.getpid()}")

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        if time.monotonic() - self.copied_at > COPY_EVERY_SECONDS:
            self.writer.flush()
            self._copy()

    def log_episodes(self, step: int, episodes: list[Episode]) -> None:
        """TensorBoard reads text as Markdown, in which indented lines stay as they are."""
        blocks = []
        for each in episodes:
            lines = "\n".join(f"    {line}" for line in transcript(each["messages"]).splitlines())
            blocks.append(f"Group {each['group']}, reward {each['reward']}\n\n{lines}")
        self.writer.add_text("episodes", "\n\n".join(blocks), step)

    def finish(self) -> None:
        self.writer.close()
        self._copy()
        shutil.rmtree(self.folder)

    def _copy(self) -> None:
        self.copied_at = time.monotonic()
        for file in Path(self.folder).iterdir():
            store.write_bytes(store.join(self.target, file.name), file.read_bytes())


class BackgroundTracker:
    """This calls a tracker from another thread, so that one that fails or hangs costs only a warning."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.outbox = Outbox(PATIENCE_SECONDS)
        self.has_warned = False
        self.outbox.send(tracker.start)

    def log(self, step: int, values: dict[str, float]) -> None:
        self.outbox.send(lambda: self.tracker.log(step, values))
        self._warn_once()

    def log_episodes(self, step: int, episodes: list[Episode]) -> None:
        self.outbox.send(lambda: self.tracker.log_episodes(step, episodes))

    def finish(self) -> None:
        self.outbox.send(self.tracker.finish)
        self.outbox.flush()
        self._warn_once()

    def _warn_once(self) -> None:
        if not self.has_warned and (problem := self.outbox.take_problem()):
            self.has_warned = True
            message = f"{self.tracker.name} may lack steps ({problem}); metrics.jsonl has them all."
            emit(LogEvent(level="warning", message=message))


def trackers_for(recipe: Recipe, run_dir: str, resumed_at: int) -> list[BackgroundTracker]:
    trackers: list[Tracker] = []
    if recipe.wandb:
        trackers.append(WandbTracker(recipe, run_dir))
    if recipe.tensorboard:
        trackers.append(TensorBoardTracker(run_dir, resumed_at))
    return [BackgroundTracker(tracker) for tracker in trackers]
