"""Training goes on from the newest whole checkpoint, or from that of `train.start_from`."""

from collections.abc import Callable
from typing import NamedTuple

from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.models.setup import Weights
from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.storage import runs
from tpu_engine.training.checkpoints import Checkpoints, DamagedCheckpoint, read_facts, read_item
from tpu_engine.training.metrics_file import lines_up_to
from tpu_engine.training.selection import Selection
from tpu_engine.training.step import TrainState, with_synced_reference

HeldOutScorer = Callable[[Weights], dict[str, float]]
"""Such a function gives the held-out scores of trained weights."""


class ResumePoint(NamedTuple):
    step: int
    state: TrainState | None  # It is None if training starts from the source model.
    selection: Selection
    earlier_steps: int = 0  # The runs that this one goes on from took so many steps.


def resume(job: TrainJob, checkpoints: Checkpoints, like: TrainState, steps: int, score: HeldOutScorer) -> ResumePoint:
    """Find the newest checkpoint that is whole and, under `keep_best`, whose best step is whole too.

    Later checkpoints are deleted, because their steps are about to be trained and saved again.
    """
    point = ResumePoint(0, None, Selection(job.recipe))
    damage = []
    for step in reversed(checkpoints.steps()):
        try:
            selection = _selection(job, checkpoints, step, like, steps, score)
            if selection.kept not in (None, step) and not _is_whole(checkpoints, selection.kept, like):
                _warn(f"The best checkpoint, of step {selection.kept}, is damaged, so it is trained again.")
                continue
            earlier_steps = read_facts(checkpoints.folder, step).earlier_steps
            point = ResumePoint(step, checkpoints.read(step, like), selection, earlier_steps)
            break
        except DamagedCheckpoint as error:
            damage.append(error)
            if len(damage) == len(checkpoints.steps()):
                raise PodtuneError(
                    f"{error}. No older one is left: delete {checkpoints.folder} to start again"
                ) from error
            _warn(f"{error}. Falling back to the checkpoint before it.")
    if point.state is None and job.recipe.train.start_from:
        point = _start_from(job.recipe.train.start_from, like, point.selection, job.recipe.train.keep_schedule)
        if point.step >= steps:
            raise BadInput(f"train.keep_schedule: the checkpoint is of step {point.step}, and the run has only {steps}")
    checkpoints.delete_after(point.step)
    checkpoints.earlier_steps = point.earlier_steps
    if point.state and point.step and point.step not in checkpoints.steps():
        _adopt(job.recipe.train.start_from or "", point.state, point, checkpoints)
    return point


def _adopt(uri: str, state: TrainState, point: ResumePoint, checkpoints: Checkpoints) -> None:
    """Save another run's checkpoint as this one's own, with that run's metrics up to there."""
    folder = uri.rpartition("/")[0]
    carried = read_facts(folder, point.step).unwritten_metrics
    checkpoints.save(point.step, state, point.selection, lines_up_to(point.step, folder.rpartition("/")[0], carried))
    checkpoints.wait()


def _start_from(uri: str, like: TrainState, selection: Selection, keeps_step: bool) -> ResumePoint:
    """Start with the state in another run's checkpoint: at its step, or at step 0."""
    folder, _, name = uri.rpartition("/")
    step = int(name)
    try:
        facts = read_facts(folder, step)
        weights = read_item(folder, step, "weights", like.weights)
        state = TrainState(weights, read_item(folder, step, "optimizer", like.optimizer), {})
        if like.reference and "reference" in facts.checksums:
            state = state._replace(reference=read_item(folder, step, "reference", like.reference))
        elif like.reference:
            state = with_synced_reference(state)
    except DamagedCheckpoint as error:
        raise BadInput(f"train.start_from: {error}") from error
    if keeps_step:
        return ResumePoint(step, state, selection, facts.earlier_steps)
    return ResumePoint(0, state, selection, facts.earlier_steps + step)


def _selection(
    job: TrainJob, checkpoints: Checkpoints, step: int, like: TrainState, steps: int, score: HeldOutScorer
) -> Selection:
    """Restore the selection as it was when `step` was saved."""
    saved = read_facts(checkpoints.folder, step).evaluations
    selection = Selection(job.recipe, saved)
    if saved is not None or not job.recipe.evaluate.selects:
        return selection
    # Format 1 has the scores in the metrics alone. If those are lost, the best step is still among the checkpoints.
    for row in runs.read_metrics(job.run_dir):
        if row["step"] <= step and "eval" in row:
            selection.add(row["step"], row["eval"])
    for kept in checkpoints.steps():
        if kept <= step and selection.is_due(kept, steps) and kept not in selection.scores:
            selection.add(kept, score(read_item(checkpoints.folder, kept, "weights", like.weights)))
    return selection


def _is_whole(checkpoints: Checkpoints, step: int, like: TrainState) -> bool:
    try:
        read_item(checkpoints.folder, step, "weights", like.weights)
    except DamagedCheckpoint:
        return False
    return True


def _warn(message: str) -> None:
    emit(LogEvent(level="warning", message=message))
