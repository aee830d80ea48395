"""The model card is made from a run. It holds no data rows and no paths, because a card may become public."""

from pathlib import PurePosixPath

import yaml
from huggingface_hub import EvalResult, ModelCardData

from tasks.release.run_result import RunResult
from tasks.reporting.markdown import card_text, fenced, table
from tasks.reporting.score_tables import score_table, scores_heading
from tpu_engine.data.audit.records import scores_training_data
from tpu_engine.evaluation.score_names import is_of_a_task
from tpu_engine.methods.registry import method_of
from tpu_engine.protocol.stages.evaluate import numbers
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.user_code import short_name
from tpu_engine.storage import exports
from tpu_engine.storage.model_files import is_hub_id

VLLM_DEFAULT_RANK = 16
VLLM_RANKS = (32, 64, 128, 256, 320, 512)  # Above its default, `--max-lora-rank` takes only these.


def model_card(recipe: Recipe, result: RunResult) -> str:
    scores = numbers(result["eval"].get("tuned", {}))
    weights = f"The weights are {result['export']['dtype']}. They were read back and compared with the trainer's."
    if exports.lora_folder(recipe.model) == exports.ADAPTER:
        weights += " The LoRA update is merged in, and is also in `adapter/` for PEFT."
    elif recipe.model.lora:
        weights += " The LoRA update is merged in."
    indexed = scores
    if scores_training_data(result["data"]):  # The Hub shows its index as results on a test set.
        indexed = {name: value for name, value in scores.items() if is_of_a_task(recipe, name)}
    parts = [
        f"---\n{_metadata(recipe, indexed).to_yaml()}\n---",
        f"# {card_text(recipe.name)}",
        _origin(recipe, result),
        weights,
    ]
    if scores:
        parts += [f"## {scores_heading(result['data'])}", table(*score_table(result["eval"]), escape=card_text)]
    parts += ["## In vLLM", *_vllm_usage(recipe, result["export"]["dtype"])]
    shown = {"method": True, "seed": True, "model": {"lora", "add_tokens", "quantize"}, "train": True}
    settings = recipe.model_dump(mode="json", include=shown)  # type: ignore[arg-type]
    settings["method"] = PurePosixPath(recipe.method).name
    settings["train"]["optimizer"] = PurePosixPath(recipe.train.optimizer).name
    if recipe.train.start_from:
        settings["train"]["start_from"] = _checkpoint_name(recipe.train.start_from)
    parts += ["## Settings", fenced(yaml.safe_dump(settings, sort_keys=False), "yaml")]
    return "\n\n".join(parts) + "\n"


def _vllm_usage(recipe: Recipe, dtype: str) -> list[str]:
    """Give the settings without which vLLM would round the weights to 16 bits, or refuse the adapter."""
    assert recipe.publish
    parts = [
        "If vLLM knows this family of models, this serves the weights in their own type:",
        fenced(f"vllm serve {recipe.publish.repo} --dtype {dtype}", "sh"),
    ]
    lora = recipe.model.lora
    if lora and exports.lora_folder(recipe.model) == exports.ADAPTER:
        rank = max(lora.rank, lora.gate_up_rank or 0)
        if rank > VLLM_RANKS[-1]:
            parts.append(f"It cannot load `adapter/`, whose rank is above {VLLM_RANKS[-1]}.")
        elif rank > VLLM_DEFAULT_RANK:
            allowed = min(each for each in VLLM_RANKS if each >= rank)
            parts.append(f"To load `adapter/` on its base instead, it needs `--max-lora-rank {allowed}`.")
    return parts


def _metadata(recipe: Recipe, scores: dict[str, float]) -> ModelCardData:
    assert recipe.publish
    task = "text-classification" if method_of(recipe).trains_classifier else "text-generation"
    held_out = _public((recipe.data.eval or recipe.data.train)[0].source)
    results = []
    for name, value in scores.items():
        data_set = name.partition("/")[0] if "/" in name else held_out  # A score may be SET/SCORE or TASK/METRIC.
        results.append(EvalResult(task, data_set, data_set, name.rpartition("/")[2], value))
    return ModelCardData(
        model_name=recipe.publish.repo.rpartition("/")[2],
        eval_results=results or None,
        library_name="transformers",
        pipeline_tag=task,
        license=recipe.publish.license,
        base_model=recipe.model.source if is_hub_id(recipe.model.source) else None,
        datasets=[entry.source for entry in recipe.data.train if is_hub_id(entry.source)] or None,
        tags=["podtune", short_name(recipe.method)],
    )


def _origin(recipe: Recipe, result: RunResult) -> str:
    base = card_text(_public(recipe.model.source))
    if recipe.model.revision:
        base += f" at {recipe.model.revision}"
    if recipe.model.adapter:
        base += f" with the adapter {card_text(_public(recipe.model.adapter))}"
    data = result["data"]["train"]
    assert data
    sources = ", ".join(card_text(_public(entry.source)) for entry in recipe.data.train)
    others = [
        f" Its {other.role} model was {card_text(_public(other.source))}."
        for other in method_of(recipe).other_models(recipe)
    ]
    for settings in recipe.data.generations.values():
        others.append(f" {card_text(_public(settings.model or recipe.model.source))} generated answers for it.")
    return (
        f"{base}, fine-tuned with podtune for {result['train']['steps']:,} steps on {data['rows_used']:,} rows "
        f"({data['supervised_tokens']:,} supervised tokens) of {sources}.{''.join(others)}"
    )


def _public(source: str) -> str:
    return source if is_hub_id(source) else PurePosixPath(source).name


def _checkpoint_name(uri: str) -> str:
    """Name a checkpoint by its place in its store or, if the run was copied out, by its folder and step."""
    return uri.rpartition("/runs/")[2] if "/runs/" in uri else "/".join(uri.split("/")[-3:])
