"""These values are left out of the names of runs and the keys of their stages.

A stored name is a digest of the settings that differ from this table, so no entry may ever change. The schema's
defaults are free: a changed one differs from the table, and gives a new run. A new key gets as its entry the value
under which podtune does what it did without that key, and so renames nothing.
"""

from collections.abc import Collection
from typing import Any

from tpu_engine.recipe.section import Section

_NO_AGENT: dict[str, Any] = {"tools": [], "environment": None, "max_turns": None, "tool_timeout": 60.0}
FROZEN_DEFAULTS: dict[str, dict[str, Any]] = {
    "Model": {
        "add_tokens": [],
        "dtype": "auto",
        "lora": None,
        "quantize": None,
        "config": {},
        "from_scratch": False,
        "vision": "frozen",
    },
    "Lora": {
        "rank": 16,
        "alpha": 32.0,
        "rslora": False,
        "dropout": 0.0,
        "targets": ["all-linear"],
        "gate_up_rank": None,
        "also_train": [],
    },
    "Train": {
        "batch_size": 16,
        "epochs": 1,
        "steps": None,
        "start_from": None,
        "keep_schedule": False,
        "shuffle": True,
        "optimizer": "adamw",
        "betas": None,
        "learning_rate": 2e-05,
        "learning_rate_end": 0.0,
        "schedule": "cosine",
        "warmup_steps": 0,
        "warmup_ratio": 0.0,
        "warmup_start": 0.0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
    },
    "Dpo": {
        "beta": 0.1,
        "loss": "sigmoid",
        "label_smoothing": 0.0,
        "reference": None,
        "reference_revision": None,
        "reference_sync_every": None,
    },
    "Orpo": {"beta": 0.1, "nll_on_prompt": False},
    "Kto": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "Reward": {"margin": 0.0, "center": 0.0},
    "Grpo": {
        "rewards": [],
        "group_size": 4,
        "loss": "dapo",
        "beta": 0.0,
        "ratio": "token",
        "baseline": "group",
        "mask_truncated": False,
        "epsilon": 0.2,
        "epsilon_high": None,
        "iterations": 1,
        "scale_rewards": True,
        "temperature": 1.0,
        "top_k": None,
        "top_p": 1.0,
        "int8_cache": False,
        "reward_timeout": 600.0,
        "resample": 0,
        "mismatch_limit": 2.0,  # It guards against rounding, which no name holds. So stored runs resume with it.
        "mismatch_masks": "token",
        **_NO_AGENT,
    },
    "RewardSource": {
        "builtin": None,
        "function": None,
        "model": None,
        "revision": None,
        "weight": 1.0,
        "takes": "text",
    },
    "Distill": {
        "teacher": None,
        "teacher_revision": None,
        "quantize": None,
        "beta": 0.5,
        "temperature": 1.0,
        "on_policy": False,
        **_NO_AGENT,
    },
    "Export": {"dtype": "auto", "shard_gb": 4.0},
    "Evaluate": {
        "prompts": [],
        "shown_answers": 3,  # No score depends on them, so a run that was scored without them is not scored again.
        "max_new_tokens": 128,
        "metrics": [],
        "max_generated": 500,
        "tasks": [],
        "task_folder": None,
        "task_limit": None,
        "samples": None,
        "temperature": 1.0,
        "apply_chat_template": False,
        "num_fewshot": None,
        "think_end_token": None,
    },
    "Gate": {"min": {}, "max": {}, "base": None, "champion": None},
    "Publish": {"private": True, "license": None},
}
"""The table is keyed by the name of a section's class."""


def stated_settings(section: Section, exclude: Collection[str] = ()) -> dict[str, Any]:
    """Return the section's keys that differ from the table, at every depth."""
    frozen = FROZEN_DEFAULTS.get(type(section).__name__, {})
    values = {key: value for key, value in section if key not in exclude}
    return {key: _stated(value) for key, value in values.items() if key not in frozen or value != frozen[key]}


def _stated(value: Any) -> Any:
    if isinstance(value, Section):
        return stated_settings(value)
    if isinstance(value, list):
        return [_stated(item) for item in value]
    return value
