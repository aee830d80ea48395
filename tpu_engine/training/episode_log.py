"""Process 0 logs all the episodes of step 1, and a few of some later steps.

What is logged depends on the step alone, and is written before that step's checkpoint. So a resumed run ends with the
same files as an unbroken one.
"""

import math
from collections.abc import Sequence

import jax

from tpu_engine.protocol.events import LogEvent, emit
from tpu_engine.storage.rollouts import Episode, write_episodes

LATER_STEPS = 20  # At most so many later steps are logged, evenly spaced up to the last.
LATER_GROUPS = 4


def log_episodes(run_dir: str, step: int, steps: int, episodes: Sequence[Episode]) -> list[Episode]:
    """Write and return those of a step's episodes that are logged. Training goes on if the store refuses them."""
    is_due = step == 1 or (steps - step) % math.ceil(steps / LATER_STEPS) == 0
    if not (episodes and is_due and jax.process_index() == 0):
        return []
    chosen = [each for each in episodes if step == 1 or each["group"] < LATER_GROUPS]
    try:
        write_episodes(run_dir, step, chosen)
    except Exception as error:
        emit(LogEvent(level="warning", message=f"The answers of step {step} could not be logged: {error}"[:1000]))
    return chosen
