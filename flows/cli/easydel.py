"""The flags of EasyDeL's fine-tuning scripts become recipe keys."""

import math
import re
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from tasks.reporting.warnings import warn
from tpu_engine.errors import BadInput

SYSTEM = "Reason inside <think></think>, then give only the final number inside <answer></answer>."
GSM8K = {"source": "openai/gsm8k", "config": "main"}
REWARDS = {"correctness_reward": 2.0, "xml_reward": 0.125, "xml_full_match_reward": 0.5, "xml_full_match_reject": 0.0}
KEYS = {
    "repo_id": "model.source",
    "attn_mechanism": "model.attention",
    "dataset_split": "data.train.0.split",
    "max_prompt_length": "data.max_prompt_length",
    "max_completion_length": "data.max_completion_length",
    "packing": "data.packing",
    "total_batch_size": "train.batch_size",
    "learning_rate": "train.learning_rate",
    "learning_rate_end": "train.learning_rate_end",
    "num_train_epochs": "train.epochs",
    "shuffle_train_dataset": "train.shuffle",
    "optimizer": "train.optimizer",
    "scheduler": "train.schedule",
    "save_steps": "train.save_every",
    "reference_model_repo_id": "dpo.reference",
    "beta": "{method}.beta",
    "loss_type": "{method}.loss",
    "temperature": "grpo.temperature",
    "top_p": "grpo.top_p",
    "top_k": "grpo.top_k",
    "num_return_sequences": "grpo.group_size",
    "kv_cache_quantization": "grpo.int8_cache",
}
RENAMED: dict[str, dict[Any, Any]] = {
    "attn_mechanism": dict.fromkeys(("flash_attn2", "cuda_flash_attn2", "cudnn"), "flash"),
    "scheduler": {"none": "constant"},
    "top_k": {0: None},
    "kv_cache_quantization": {"8bit": True, "int8": True, "none": False},
}
ONLY_FOR = {
    "beta": ("dpo", "orpo", "grpo"),
    "loss_type": ("dpo", "grpo"),
    "dataset_text_field": ("sft",),
    "sync_ref_model": ("dpo",),
    **dict.fromkeys(REWARDS, ("grpo",)),
    **{flag: (key.partition(".")[0],) for flag, key in KEYS.items() if key.startswith(("dpo.", "grpo."))},
}
ALWAYS = {
    "auto_shard_states": "optimizer state is sharded like the weights; --sharding_axis -1,1,1,1 replicates both",
    "do_last_save": "the export is made from the last checkpoint",
}
SYNC_STEPS = 64


@Parameter(name="*", group=Group("EasyDeL's flags", sort_key=9), show_default=False)
@dataclass(frozen=True, kw_only=True)
class Flags:
    repo_id: str | None = None
    """The model: a Hub id or a folder."""
    dataset_name: str | None = None
    """A Hub data set or a file."""
    dataset_split: str | None = None
    """Such as train[:90%]."""
    dataset_text_field: str | None = None
    """The column of text or messages."""
    reference_model_repo_id: Annotated[str | None, Parameter(alias="--refrence-model-repo-id")] = None
    attn_mechanism: str | None = None
    sharding_axis: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    """dp,fsdp,tp,sp, such as 1,-1,1,1."""
    beta: float | None = None
    loss_type: str | None = None
    max_length: int | None = None
    max_sequence_length: int | None = None
    max_prompt_length: int | None = None
    max_completion_length: int | None = None
    packing: bool | None = None
    """Off unless it is asked for, so that a batch counts examples."""
    sync_ref_model: bool | None = None
    ref_model_sync_steps: int | None = None
    """Acts only with --sync_ref_model."""
    total_batch_size: int | None = None
    learning_rate: float | None = None
    learning_rate_end: float | None = None
    log_steps: int | None = None
    """Steps between updates of the terminal."""
    report_steps: int | None = None
    """Steps between rows in metrics.jsonl and W&B."""
    shuffle_train_dataset: bool | None = None
    progress_bar_type: Literal["tqdm", "rich", "json"] | None = None
    num_train_epochs: int | None = None
    auto_shard_states: bool | None = None
    optimizer: str | None = None
    scheduler: str | None = None
    do_last_save: bool | None = None
    save_steps: int | None = None
    use_wandb: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    num_return_sequences: int | None = None
    xml_reward: float | None = None
    """For each of the four think and answer tags."""
    xml_full_match_reward: float | None = None
    xml_full_match_reject: float | None = None
    correctness_reward: float | None = None
    kv_cache_quantization: Literal["none", "8bit", "int8"] | None = None


def with_switches_joined(words: list[str]) -> list[str]:
    """Those scripts took `--use_wandb False`, where the second word would be read as the recipe here."""
    switches = {f"--{field.name}" for field in fields(Flags) if field.type == bool | None}
    joined: list[str] = []
    for word in words:
        is_value = word.lower() in ("true", "false", "yes", "no", "1", "0")
        if is_value and joined and joined[-1][:2] + joined[-1][2:].replace("-", "_") in switches:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def starting_values(command: str, method: str, flags: Flags) -> dict[str, Any]:
    """Make the values that stand in for a recipe file."""
    source = {"source": flags.dataset_name} if flags.dataset_name or command != "gsm8k_grpo" else GSM8K
    if not (flags.repo_id and source["source"]):
        raise BadInput(f"podtune {command} needs a RECIPE, or --repo_id and --dataset_name")
    model = re.sub(r"[^\w.-]", "_", flags.repo_id.rstrip("/").rpartition("/")[2])[:90]
    values = {"name": f"{model}-{method}", "data": {"train": [source], "packing": False}}
    if method not in ONLY_FOR["correctness_reward"]:  # Only a method with rewards needs a prompt that earns them.
        return values
    data = {"train": [source | {"template": {"system": SYSTEM}}]}
    return values | {"data": data, "grpo": {"rewards": _rewards(REWARDS)}}


def overrides(method: str, flags: Flags, written: dict[str, Any] | None) -> dict[str, Any]:
    """Return the recipe keys that the flags set. `written` holds the keys of the RECIPE, if there is one."""
    given = {flag: value for flag, value in vars(flags).items() if value is not None}
    for flag, value in given.items():
        if method not in ONLY_FOR.get(flag, (method,)) and value is not False:
            raise BadInput(f"--{flag} does not apply to {method}, only to {', '.join(ONLY_FOR[flag])}")
        if flag in ALWAYS and not value:
            raise BadInput(f"--{flag} cannot be turned off: {ALWAYS[flag]}")
        if flag.endswith("_steps") and value < 1:
            raise BadInput(f"--{flag} is 1 or more (got {value})")
    found: dict[str, Any] = {"data.train": [{"source": flags.dataset_name}]} if written and flags.dataset_name else {}
    for flag in filter(KEYS.__contains__, given):
        found[KEYS[flag].format(method=method)] = RENAMED.get(flag, {}).get(given[flag], given[flag])
    if flags.dataset_text_field:
        found["data.train.0.columns.text"] = flags.dataset_text_field
    if flags.sharding_axis is not None:
        found["compute.mesh"] = _mesh(flags.sharding_axis)
    if limits := [given[flag] for flag in ("max_length", "max_sequence_length") if flag in given]:
        found["data.max_length"] = min(limits)
    elif flags.max_prompt_length and flags.max_completion_length:
        found["data.max_length"] = flags.max_prompt_length + flags.max_completion_length
    if flags.log_steps or flags.report_steps:
        found["train.log_every"] = math.gcd(flags.log_steps or 0, flags.report_steps or 0)
    if flags.use_wandb is False:
        found["wandb"] = None
    elif flags.use_wandb and (written or {}).get("wandb") is None:
        found["wandb"] = {}
    if flags.sync_ref_model is not None and method in ONLY_FOR["sync_ref_model"]:
        found["dpo.reference_sync_every"] = (flags.ref_model_sync_steps or SYNC_STEPS) if flags.sync_ref_model else None
    if flags.ref_model_sync_steps and not flags.sync_ref_model:
        warn("--ref_model_sync_steps acts only with --sync_ref_model, so the reference stays fixed.")
    if given.keys() & REWARDS:
        found["grpo.rewards"] = _rewards(REWARDS | given)
    return found


def _mesh(text: str) -> dict[str, int]:
    sizes = [part.strip() for part in text.strip("()[] ").split(",")]
    if len(sizes) != 4 or not all(re.fullmatch(r"-?[0-9]{1,6}", size) for size in sizes):
        raise BadInput(f"--sharding_axis takes four numbers, dp,fsdp,tp,sp, such as 1,-1,1,1 (got {text})")
    return dict(zip(("dp", "fsdp", "tp", "sp"), map(int, sizes), strict=True))


def _rewards(values: dict[str, Any]) -> list[dict[str, Any]]:
    """An advantage is relative to its group, so only the gap between a match's reward and a miss's counts."""
    weights = {
        "gsm8k": values["correctness_reward"],
        "xml_tags": values["xml_reward"],
        "xml_format": values["xml_full_match_reward"] - values["xml_full_match_reject"],
    }
    return [{"builtin": name, "weight": weight} for name, weight in weights.items() if weight]
