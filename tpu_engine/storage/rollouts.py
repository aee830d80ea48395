"""A run's `rollouts/STEP.jsonl` has some of the episodes that were sampled at that step, one on each line."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NotRequired, TypedDict

from tpu_engine.storage import store


class Episode(TypedDict):
    """An episode is a prompt with what the model answered, and the reward for that."""

    messages: list[Any]  # The prompt's messages are followed by the model's, and by its tools' results.
    reward: float | None  # It is None if every reward gave that.
    rewards: dict[str, float | None]  # Each reward is here under its name, before it is weighted.
    group: int  # The answers to one prompt share this number, which counts from 0 in each step.
    finish_reason: str  # It is "length" if the answer was cut off.
    extras: NotRequired[dict[str, str]]  # The rewards logged these with `log_extra`.


def transcript(messages: Sequence[Any], shorten: Callable[[str], str] = str) -> str:
    """Write messages as plain text, with a label before each part."""
    parts = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            parts.append(("reasoning", reasoning))
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if message["content"] or not calls:
            parts.append((message["role"], message["content"]))
        parts += [("call", f"{call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}") for call in calls]
    return "\n".join(f"[{label}] {shorten(text)}" for label, text in parts)


def write_episodes(run_dir: str, step: int, episodes: Sequence[Episode]) -> None:
    store.write_bytes(_path(run_dir, step), "".join(json.dumps(episode) + "\n" for episode in episodes).encode())


def logged_steps(run_dir: str) -> list[int]:
    names = store.files(store.join(run_dir, "rollouts"))
    return sorted(int(name.removesuffix(".jsonl")) for name in names if re.fullmatch(r"\d+\.jsonl", name))


def read_episodes(run_dir: str, step: int) -> list[Episode]:
    """Read a step's episodes. A line that a fault has broken is left out."""
    rows = []
    for line in store.read_bytes(_path(run_dir, step)).splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and row.keys() >= Episode.__required_keys__]  # type: ignore[misc]


def _path(run_dir: str, step: int) -> str:
    return store.join(run_dir, "rollouts", f"{step}.jsonl")
